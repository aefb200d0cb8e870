"""The load pipeline: manifests, then memory, then every chunk of every name in parallel."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

from casstore._arrays.base import DeviceSpan
from casstore._arrays.reads import Read, plan_reads
from casstore._engine.parts import Parts
from casstore._engine.rebuild import Assembly
from casstore._engine.requests import Request
from casstore._engine.selecting import Selected
from casstore._engine.targets import make_targets
from casstore._format.manifest import Manifest
from casstore._format.tree import Chunk, Node
from casstore._runtime import task
from casstore._runtime.budget import Lender, scratch
from casstore._runtime.memory import Data, Memory, as_memory
from casstore._runtime.pages import FreshMemory
from casstore._runtime.threads import (
    compute_width,
    parallel_map,
    shielded_from_interrupts,
)
from casstore._storage.content import Content
from casstore._storage.files import File
from casstore._storage.manifests import check_version
from casstore._storage.objects import MissingChunkError, Objects
from casstore.errors import ConflictError, CorruptError

R = TypeVar("R")

_ATTEMPTS = 8
_PROBED_FROM_READS = 16


def load_many(parts: Parts, wanted: Sequence[str], request: Request) -> list[Any]:
    def attempt(seen: list[Manifest]) -> list[Any]:
        width = max(compute_width(), parts.storage.min_width)
        loads = parallel_map(partial(_start_load, parts, request), wanted, width)
        seen += (load.manifest for load in loads)
        _fill(parts.chunks, loads)
        return [load.finish() for load in loads]

    return rereading(parts, attempt)


def rereading(parts: Parts, attempt: Callable[[list[Manifest]], R]) -> R:
    """Readers take no lock, so a value can be replaced and collected under one. Start again then.

    `attempt` adds the manifests that it reads from to the list that it is given.
    """
    refetched = False
    for _ in range(_ATTEMPTS):
        seen: list[Manifest] = []
        try:
            return attempt(seen)
        except CorruptError as error:
            unchanged = (parts.manifests.is_at(each.name, each.version) for each in seen)
            if isinstance(error, MissingChunkError) and not all(unchanged):
                continue
            chunks = (chunk for each in seen for chunk in each.chunks)
            if not refetched and (refetched := parts.chunks.drop_damaged_copies(error, chunks)):
                continue
            hit = [m.name for m in seen if any(c.digest in str(error) for c in m.chunks)]
            if not hit:
                raise
            raise CorruptError(f"{hit[0]!r} is damaged: {error}") from None
    raise ConflictError(f"the value was replaced and collected {_ATTEMPTS} times while being read")


def load_tree(parts: Parts, manifest: Manifest, inline: Data, root: Node, request: Request) -> Any:
    """Load a tree made of a manifest's tensors, whatever its name holds by now."""
    load = _Load(manifest, inline, root, request)
    _fill(parts.chunks, [load])
    return load.finish()


def _start_load(parts: Parts, request: Request, name: str) -> "_Load":
    manifest, inline = parts.manifests.whole(name, verify=parts.verify)
    check_version(manifest, request.if_version)
    return _Load(manifest, inline, manifest.value, request)


class _Load:
    def __init__(self, manifest: Manifest, inline: Data, root: Node, request: Request) -> None:
        self.manifest = manifest
        self.in_place = request.in_place
        selected = Selected(manifest.name, root, request)
        self._assembly = Assembly(root, request.template, selected, request.argument)
        targets = make_targets(self._assembly.tensors, selected, request)
        self._finishers = {tensor: target.finish for tensor, target in targets.items()}
        self.on_host: list[Read[Memory]] = []
        self.on_gpus: list[Read[DeviceSpan]] = []
        small = as_memory(inline)
        for tensor, target in targets.items():
            selection = selected.slices.get(tensor)
            if isinstance(target.memory, DeviceSpan):
                self.on_gpus += plan_reads(tensor, small, selection, target.memory)
            elif target.memory is not None:
                for read in plan_reads(tensor, small, selection, target.memory):
                    if isinstance(read.content, Chunk):
                        self.on_host.append(read)
                    else:
                        _deliver(read.content, read)

    def finish(self) -> Any:
        self.on_host.clear()  # with no view left, `bytes` need no copy
        return self._assembly.build(lambda tensor: self._finishers.pop(tensor)())


def fill_on_host(chunks: Objects, reads: list[Read[Memory]], *, fresh: bool = False) -> None:
    """`fresh` says that the targets have just been allocated."""
    pages = FreshMemory([read.target for read in reads] if fresh else [])

    cached = _are_cached(chunks, reads)
    cores = Lender(object, compute_width())

    def fill(read: Read[Memory]) -> None:
        assert isinstance(read.content, Chunk)
        with chunks.open(*read.content) as content:
            if cached is False and isinstance(content.file, File):
                content.file.prefetch()
            # Many threads may wait for the disk, but as many hashing would starve an event loop.
            with cores.borrow() if cached is False else nullcontext():
                pages.prepare(read.target)
                _read_chunk(content, read, chunks.verify)
        task.advance(content.size)

    width = max(_width_for(cached), chunks.storage.min_width)
    _past_damaged_copies(chunks, reads, partial(parallel_map, fill, reads, width))


def fill_on_gpu(chunks: Objects, gpu: int, reads: list[Read[DeviceSpan]]) -> None:
    from casstore._gpu import load

    fill = partial(load.fill_on_gpu, chunks, gpu, reads)
    _past_damaged_copies(chunks, reads, partial(shielded_from_interrupts, fill))


def _past_damaged_copies(
    chunks: Objects, reads: Sequence[Read[Any]], fill: Callable[[], object]
) -> None:
    try:
        fill()
    except CorruptError as error:
        wanted = (read.content for read in reads if isinstance(read.content, Chunk))
        if not chunks.drop_damaged_copies(error, wanted):
            raise
        fill()


def _fill(chunks: Objects, loads: list[_Load]) -> None:
    on_host = [read for load in loads for read in load.on_host]
    by_gpu: dict[int, list[Read[DeviceSpan]]] = defaultdict(list)
    for load in loads:
        for read in load.on_gpus:
            by_gpu[read.target.device].append(read)
    fill_on_host(chunks, on_host, fresh=not any(load.in_place for load in loads))
    for gpu, reads in by_gpu.items():
        fill_on_gpu(chunks, gpu, reads)


def _are_cached(chunks: Objects, reads: list[Read[Memory]]) -> bool | None:
    """Going by a few of them. None if there is no telling, or too little to gain."""
    if len(reads) < _PROBED_FROM_READS or chunks.storage.is_remote:
        return None
    sample = (reads[number * (len(reads) - 1) // 3].content for number in range(4))
    paths = [at.path for c in sample if isinstance(c, Chunk) for at in chunks.present(c.digest)]
    found = set(map(chunks.storage.is_cached, paths))
    return False if False in found else True if found == {True} else None


def _width_for(cached: bool | None) -> int:
    """More threads than cores keep a disk busy, and otherwise only crowd the CPU's cache."""
    cores = compute_width()
    return cores if cached else max(4, cores if cached is None else cores + min(cores, 8))


def _read_chunk(content: Content, read: Read[Memory], verify: bool) -> None:
    if read.cuts is None:
        content.read_into(read.target, verify=verify)
    else:
        with scratch(content.size) as whole:
            content.read_into(whole, verify=verify)
            _deliver(whole, read)


def _deliver(content: Memory, read: Read[Memory]) -> None:
    if read.cuts is None:
        read.target[:] = content
    for cut in read.cuts or ():
        cut.copy(content, read.target[cut.target : cut.target + cut.size])
