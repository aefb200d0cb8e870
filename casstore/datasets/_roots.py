"""The changes that writers make to the root manifest of a dataset."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from casstore._core import (
    Generation,
    Listing,
    Manifest,
    ReplacedError,
    Repository,
    Shard,
    Transaction,
    has_jobs,
    is_named,
)
from casstore.datasets import _specs
from casstore.datasets._errors import DatasetError
from casstore.datasets._generations import WritableGenerations
from casstore.datasets._history import History
from casstore.datasets._jobs import Job, Joining, length_up_to, overtaken
from casstore.datasets._view import widest_spec
from casstore.errors import ConflictError, CorruptError

_REPLACED_JOBS = 16

_Decision = tuple[Listing, Generation]


class Root:
    """A dataset's list of generations, as the writer of one shard changes it.

    The writers of other shards change it at the same time, so each change is a compare-and-swap.
    """

    def __init__(self, repository: Repository, name: str, job: Job) -> None:
        self._repository, self._name, self._job = repository, name, job
        self._generations = WritableGenerations(repository)

    def join(self, abandoned: str | None = None) -> tuple[Generation, Generation | None]:
        """Find or start the writer's generation. Return it, and the last complete generation."""
        name, job, generations = self._name, self._job, self._generations

        def decide(root: Manifest | None) -> _Decision:
            def find_old(key: str) -> Generation | None:
                return History(generations, root).find(key) if root and job.append else None

            if root is not None and not root.is_dataset:
                raise ConflictError(f"{name!r} holds a value: delete it first, or use another name")
            listing = generations.listing_of(root)
            return Joining(generations, name, job, listing, find_old, abandoned).decide()

        with suppress(CorruptError):
            self._finish_sealed()
        rewrites = not (job.append or job.resume) and (job.resume is False or is_named(job.key))
        listing, own = self._change(decide, replace_damaged=rewrites)
        return own, next(reversed(listing.finished), None)

    def _finish_sealed(self) -> None:
        """Complete the generations whose last writer died after it had sealed its shard."""
        if (root := self._repository.find(self._name)) is None:
            return
        for other in self._generations.listing_of(root).unfinished:
            job = self._job
            closes_it = has_jobs(root) and other.job == job.key and job.resume is not False
            if not closes_it or (job.append and not is_named(job.key)):
                with suppress(ReplacedError, DatasetError):
                    self.complete_if_sealed(other)

    def propose_spec(self, generation: Generation, spec: Any, *, given: bool) -> Generation:
        """Set a generation's spec unless it has one, and return the generation as it is stored."""

        def amend(listing: Listing, own: Generation) -> _Decision:
            if own.spec is not None:
                return listing, own
            new = own._replace(spec=spec, spec_given=given)
            listed = (new if other is own else other for other in listing.generations)
            return listing._replace(generations=tuple(listed)), new

        return self._amend(generation, amend)

    def complete_if_sealed(self, generation: Generation) -> None:
        """If all shards are sealed, mark a generation complete and drop those that it replaces."""
        if generation.complete:
            return
        shards = self._generations.sealed_shards(self._name, generation, self._job.shard)
        if shards is not None:
            self._repository.write(None, partial(self._generations.sync_heads, shards))
            self._amend(generation, partial(self._completed, shards))

    def _completed(self, shards: list[Shard], listing: Listing, own: Generation) -> _Decision:
        finished, unfinished = listing.finished, listing.unfinished
        position, done = unfinished.index(own), own._replace(complete=True, after=None)
        earlier, later = unfinished[:position], unfinished[position + 1 :]
        if own.start is None:
            jobs = [other.job for other in (*finished[:1], *earlier) if other.start is None]
            replaced = (*listing.replaced, *(job for job in jobs if job and is_named(job)))
            return Listing((done, *later), replaced=replaced[-_REPLACED_JOBS:]), done
        if not finished:
            done = done._replace(start=None)
        else:
            last = finished[-1]
            if own.after != last.id:
                done = self._moved_after(last, done, shards)
            # Only the last generation keeps the spec and the metadata, so the root stays small.
            metas = [part.meta for part in (*finished, done) if part.meta is not None]
            done = done._replace(meta=metas[-1] if metas else None)
            finished = [part._replace(spec=None, meta=None, arguments=None) for part in finished]
        return listing._replace(generations=(*finished, done, *earlier, *later)), done

    def _moved_after(self, last: Generation, own: Generation, shards: list[Shard]) -> Generation:
        """Return an append as it follows `last`, which has finished since the append started."""
        last_shards = self._generations.shards(self._name, last)
        start = length_up_to(last, last_shards)
        if start != own.start and any(shard.uses_start for shard in shards):
            raise overtaken(self._name)
        theirs = widest_spec(self._name, last, last_shards)
        if theirs is None:
            return own._replace(start=start)
        ours = widest_spec(self._name, own, shards) or theirs
        if last.spec_given:
            _specs.require_fit(ours, theirs)
        spec = theirs if last.spec_given else _specs.widen(theirs, ours)
        return own._replace(start=start, spec=_specs.encode(spec), spec_given=last.spec_given)

    def _amend(
        self, generation: Generation, amend: Callable[[Listing, Generation], _Decision]
    ) -> Generation:
        """Let `amend` change an unfinished generation, and return its stored form."""

        def decide(root: Manifest | None) -> _Decision:
            listing = self._generations.listing_of(root)
            for own in listing.unfinished:
                if own.id == generation.id:
                    return amend(listing, own)
            return listing, self._generations.require_listed(self._name, generation.id)

        return self._change(decide)[1]

    def _change(
        self, decide: Callable[[Manifest | None], _Decision], *, replace_damaged: bool = False
    ) -> _Decision:
        """Store and return `decide(current root)`. Try again if another writer commits first."""

        def attempt(transaction: Transaction) -> _Decision | None:
            root, overwrite, generations = None, True, self._generations
            try:
                root = self._repository.find(self._name)
                overwrite = root is not None
                generations.listing_of(root)
            except CorruptError:
                if not replace_damaged:
                    raise
                root = None
            wanted, own = decide(root)
            if wanted == generations.listing_of(root):
                transaction.keep_manifest(self._name)
                transaction.flush()
                return wanted, own
            if root is not None and own.complete:
                wanted = History(generations, root).shorten(transaction, wanted)
            with suppress(ConflictError):
                version = root.version if root else None
                generations.commit_root(transaction, self._name, wanted, overwrite, version)
                return wanted, own
            return None

        while (changed := self._repository.write(self._name, attempt)) is None:
            pass
        return changed
