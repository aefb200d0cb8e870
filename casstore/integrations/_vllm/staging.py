"""A local copy of the served step's weights, to which the next step's patches are applied.

A patch needs the old bytes as they were stored. The engine has fused, sliced and cast its own, and
a copy in memory would double the model. A file costs only disk and evictable page cache.
"""

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

import torch

from casstore._core import (
    Branch,
    Descriptor,
    Memory,
    Request,
    allocate_on_host,
    load_tree,
    read_exactly,
    write_all,
)
from casstore.checkpoints._shards import slices_of
from casstore.integrations._vllm.workers import Workers
from casstore.interop._models import StoredModel

BATCH_BYTES = 256 << 20  # enough chunks to keep a bucket's connections busy


def batches_of(model: StoredModel) -> list[list[str]]:
    """Group the weights' names, in order. Only a batch of one weight exceeds `BATCH_BYTES`."""
    batches: list[list[str]] = []
    room = -1
    for name, node in model.weights.items():
        if (size := node.spec.nbytes) > room:
            batches.append([])
            room = BATCH_BYTES
        batches[-1].append(name)
        room -= size
    return batches


class _Part(NamedTuple):
    """A weight or one of its shards, in memory."""

    corner: tuple[int, ...]
    """The index in the weight at which the part starts."""
    position: int
    """The part's offset in the file."""
    memory: Memory
    tensor: torch.Tensor


class StagingFile:
    """A file without a name, which the workers of one host share. The constructor is collective.

    Nothing in the file is trusted: every read is verified, and fetches what is wrong or absent.
    """

    def __init__(self, folder: str | None, workers: Workers) -> None:
        token, *_ = workers.run(lambda: os.urandom(16).hex())
        name = f"casstore-{token}-{socket.gethostname()}"
        path = os.path.join(folder or tempfile.gettempdir(), name)

        def sign_in() -> None:
            os.close(os.open(path, os.O_CREAT | os.O_NOFOLLOW, 0o600))
            self._file = Descriptor(path, os.O_RDWR)
            os.pwrite(self._file.fd, b"\1", workers.rank)

        try:
            workers.run(sign_in)
        finally:
            with suppress(FileNotFoundError):  # so that not even a killed worker leaves it behind
                os.unlink(path)
        # The file starts with a byte for each worker, which shows those that have opened it.
        signatures = os.pread(self._file.fd, workers.count, 0)
        self._share = slice(sum(signatures[: workers.rank]), None, sum(signatures))
        self._start = workers.count

    def update(self, model: StoredModel) -> None:
        """Bring this worker's share of the file to the model's weights."""
        positions = self._positions_of(model)
        for names in batches_of(model)[self._share]:
            self._write(self._load(model, names, positions))

    def read(self, model: StoredModel) -> Iterator[tuple[str, torch.Tensor]]:
        positions = self._positions_of(model)
        for names in batches_of(model):
            parts = self._load(model, names, positions)
            for name in names:
                yield name, _joined(parts.pop(name), model.weights[name].spec.shape)

    def close(self) -> None:
        self._file.release()

    def _positions_of(self, model: StoredModel) -> dict[str, int]:
        names = sorted(model.weights)
        sizes = (model.weights[name].spec.nbytes for name in names)
        return dict(zip(names, accumulate(sizes, initial=self._start), strict=False))

    def _load(
        self, model: StoredModel, names: list[str], positions: dict[str, int]
    ) -> dict[str, list[_Part]]:
        """Read weights from the file, and take from the store only what they lack."""
        parts: dict[str, list[_Part]] = {name: [] for name in names}
        root, into = Branch("list", {}), list[torch.Tensor]()
        for name in names:
            node, position = model.weights[name], positions[name]
            for corner, shard in node.shards or [((), node)]:  # a patch applies to a shard
                memory, finish = allocate_on_host("torch", shard.spec, {})
                memory[read_exactly(self._file.fd, memory, position) :] = 0
                parts[name].append(part := _Part(corner, position, memory, finish()))
                root.children[len(into)] = shard
                into.append(part.tensor)
                position += memory.size
        load_tree(model.snapshot, root, Request(into=into, incremental=True))
        return parts

    def _write(self, weights: dict[str, list[_Part]]) -> None:
        for part in (part for parts in weights.values() for part in parts):
            os.lseek(self._file.fd, part.position, os.SEEK_SET)
            write_all(self._file.fd, [part.memory.data])


def _joined(parts: list[_Part], shape: tuple[int, ...]) -> torch.Tensor:
    if len(parts) == 1:
        return parts[0].tensor
    whole = parts[0].tensor.new_empty(shape)
    for part in parts:
        whole[slices_of(part.corner, part.tensor.shape)] = part.tensor
    return whole
