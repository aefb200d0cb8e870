"""Commits a manifest under a lease, so that no collector on any host removes its chunks."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from casstore._backends.base import ABSENT, Check, Fence, Payload, Writer
from casstore._backends.lease_files import LeaseFile
from casstore._format import datasets
from casstore._format.chunks import Chunk
from casstore._format.manifest import Manifest
from casstore._repository.leases import Lease, lapsed
from casstore._repository.manifests import Manifests
from casstore._repository.objects.chunks import Chunks
from casstore.errors import ConflictError


class Dependencies(NamedTuple):
    """The chunks and child manifests that a new manifest starts to reference."""

    chunks: Sequence[Chunk] = ()
    children: Sequence[str] = ()
    """The names of the child manifests, if a dataset's root takes over existing generations."""

    @property
    def generations(self) -> list[str]:
        return sorted({child.partition("/")[0] for child in self.children})


class LeasedCommit(NamedTuple):
    """Replaces one manifest in `tree`, for a writer that holds a lease."""

    writer: Writer
    lease: Lease
    chunks: Chunks
    tree: Manifests
    manifest: Manifest
    needs: Dependencies

    def secure(self) -> None:
        """Check that all dependencies exist and will stay. Call this before the flush."""
        self.lease.claim(generations := self.needs.generations)
        is_there = not any(map(self.lease.announced, generations)) and self._has_children()
        if not (is_there and all(self.chunks.secure(self.writer, self.needs.chunks))):
            raise ConflictError(
                f"{self.manifest.name!r} is not saved: gc is removing data that it references. "
                "Write it again"
            )

    def make(self, payload: Payload, path: str, check: Check | None) -> None:
        """Pin the dependencies and replace the manifest."""
        keys = sorted({chunk.digest for chunk in self.needs.chunks}) + self.needs.generations
        pins: list[LeaseFile] = []
        fences: list[Fence] = []

        def pin(fence: Fence) -> None:
            self.lease.settle(pins)  # earlier attempts were refused
            if (note := self.lease.pin(keys, fence)) is None:
                raise lapsed(self.manifest.name)
            pins.append(note)
            fences.append(fence)

        try:
            self.writer.replace(payload, path, check, pin)
        except ConflictError:
            self.lease.settle(pins)
            raise
        except FileNotFoundError:
            if self.lease.holds():
                raise
            raise lapsed(self.manifest.name) from None  # a collector stopped this commit
        self.lease.settle(pins)
        if self.tree.backend.requests_may_arrive_late:
            self._confirm(pins[-1], keys if fences[-1].token == ABSENT else [])

    def _confirm(self, pin: LeaseFile, unfenced: list[str]) -> None:
        """Raise if the commit may have taken effect after a collector removed its pin.

        `unfenced` has the keys of a commit that created a new name, which no collector could stop.
        """
        if pin.exists(self.tree.backend):
            return
        name, digests = self.manifest.name, [chunk.digest for chunk in self.needs.chunks]
        # Read the sweeps before looking for the chunks. A later sweep will see the manifest.
        is_announced = self.lease.is_being_swept(unfenced)
        if not is_announced and self._has_children() and all(map(self.chunks.present, digests)):
            raise lapsed(name, "may not be saved")
        with suppress(ConflictError, OSError):
            is_ours = partial(self.tree.check_condition, name, True, self.manifest.version)
            self.writer.delete(self.tree.path_of(name), is_ours)
        raise lapsed(name)

    def _has_children(self) -> bool:
        children = Manifests(backend := self.tree.backend, datasets.TREE)
        return all(backend.parallel_map(children.exists, self.needs.children))
