"""A transfer with `delete=True`, which ends by removing what only the target has."""

from contextlib import suppress

from casstore._repository import blobs
from casstore._repository.repository import Repository
from casstore._repository.snapshot import ATTEMPTS
from casstore._repository.transaction import Transaction
from casstore._repository.transfer.copying import BATCH_NAMES, Transfer, slices
from casstore._runtime.progress import advance, begin_stage
from casstore._runtime.threads import parallel_map
from casstore.errors import ConflictError, NotFoundError


class Mirroring(Transfer):
    def mirror(self) -> None:
        """Copy everything, and then delete what only the target has."""
        # The target is listed first, so that nothing is deleted that reaches both stores meanwhile.
        extra_names = set(self._target.manifests.listing(self._options.prefix)[0])
        extra_blobs = set() if self._options.prefix else _digests_in(self._target)
        self.move_names(names := self._list_for_mirror(may_lack_names=not extra_names))
        self.move_blobs()
        self._require_all_copied()
        extra_names.difference_update(names)
        if extra_names:
            extra_names -= self._catch_up(set(names))
        if extra_blobs:
            extra_blobs -= _digests_in(self._source)
        begin_stage("deleting", len(extra_names) + len(extra_blobs), "names and blobs")
        for batch in slices(sorted(extra_names), BATCH_NAMES):
            self._delete_names(batch)
        self._slower.parallel_map(self._delete_blob, sorted(extra_blobs))

    def _list_for_mirror(self, *, may_lack_names: bool = False) -> list[str]:
        """Return the source's names, or raise if it looks like a store that has been lost."""
        names, source = self.list_names(), self._source
        if not (names or (may_lack_names and next(source.blobs.files(), None))):
            raise NotFoundError(
                f"{source.location} is empty, or has no names, so "
                f"nothing is deleted from {self._target.location}. Check the source's location"
            )
        return names

    def _catch_up(self, handled: set[str]) -> set[str]:
        """Copy the names that have appeared meanwhile, and return all that the source has had.

        A training run deletes a step once it has saved the next. If the transfer has missed both,
        deleting the target's older steps would leave it with none.
        """
        for _ in range(ATTEMPTS):
            handled -= self._vanished
            self._vanished.clear()
            self.move_names(new := sorted(set(self._list_for_mirror()) - handled))
            self._require_all_copied()
            handled.update(new)
            if not self._vanished:
                return handled
        raise ConflictError(
            f"names in {self._source.location} keep being deleted before they can be copied, so "
            f"nothing is deleted from {self._target.location}: run the transfer again"
        )

    def _delete_names(self, names: list[str]) -> None:
        def delete(transaction: Transaction) -> None:
            transaction.ticket = self._ticket
            transaction.delete_many(gone)

        # Look once more, since a listing can miss a name that is being replaced.
        exist = parallel_map(self._source.manifests.exists, names, self._source.concurrency)
        gone = [name for name, exists in zip(names, exist, strict=True) if not exists]
        if not self._options.dry_run:
            self._target.write(None, delete, frees_space=True)
        self._deleted_names += (name for name in gone if not self._ticket.is_superseded(name))
        advance(len(names))

    def _delete_blob(self, digest: str) -> None:
        if not self._source.blobs.present(digest):
            with suppress(NotFoundError):
                if not self._options.dry_run:
                    blobs.delete(self._target, digest)
                self._deleted_blobs.append(digest)
        advance(1)


def _digests_in(repository: Repository) -> set[str]:
    return {at.digest for at, _ in repository.blobs.files()}
