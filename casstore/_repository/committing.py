"""Commits a manifest under a lease, so that no collector on any host removes its chunks."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from casstore._backends.base import ABSENT, ANY, Check, Fence, Payload, Writer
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
        pins: list[tuple[LeaseFile, Fence]] = []

        def pin(fence: Fence) -> None:
            note = self.lease.pin(self._keys(), fence)
            if note is not None:
                pins.append((note, fence))
            if note is None or (self.lease.may_reappear and not self._will_stay()):
                raise lapsed(self.manifest.name)

        try:
            self.writer.replace(payload, path, check, pin)
        except FileNotFoundError:
            if self.lease.holds():
                raise
            raise lapsed(self.manifest.name) from None  # a collector stopped this commit
        finally:
            if path not in self.writer.unanswered:
                self.lease.settle(note for note, _ in pins)
        if self.tree.backend.requests_may_arrive_late:
            note, fence = pins[-1]
            self._confirm(note, is_fenced=fence.token not in (ABSENT, ANY))

    def _keys(self) -> list[str]:
        return sorted({chunk.digest for chunk in self.needs.chunks}) + self.needs.generations

    def _confirm(self, pin: LeaseFile, *, is_fenced: bool) -> None:
        """Raise if the commit may have taken effect after a collector removed its pin.

        A fenced commit cannot have done so, unless an offline collector removed the pin.
        """
        if pin.exists(self.tree.backend):
            return
        name = self.manifest.name
        if self._will_stay(may_be_announced=is_fenced):
            raise lapsed(name, "may not be saved")
        with suppress(ConflictError, OSError):
            is_ours = partial(self.tree.check_condition, name, True, self.manifest.version)
            self.writer.delete(self.tree.path_of(name), is_ours)
        raise lapsed(name)

    def _will_stay(self, *, may_be_announced: bool = False) -> bool:
        """Return whether all dependencies exist outside any sweep, without relying on the lease.

        A pin or the manifest must reference them already, so that a later sweep keeps them.
        """
        # Read the sweeps before looking at the files.
        announced = self.lease.being_swept([] if may_be_announced else self._keys())

        def has_file(chunk: Chunk) -> bool:
            return any(at.path not in announced for at in self.chunks.present(chunk.digest))

        has_chunks = all(self.tree.backend.parallel_map(has_file, self.needs.chunks))
        return has_chunks and announced.isdisjoint(self.needs.generations) and self._has_children()

    def _has_children(self) -> bool:
        children = Manifests(backend := self.tree.backend, datasets.TREE)
        return all(backend.parallel_map(children.exists, self.needs.children))
