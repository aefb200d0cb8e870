"""Decides which generation a writer belongs to, so that no two jobs mix their elements."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from casstore._core import Generation, Generations, Listing, Shard, is_named, limits, names
from casstore.datasets._errors import DatasetError
from casstore.datasets._program import Arguments, same_arguments
from casstore.datasets._view import decode_meta
from casstore.errors import CorruptError

_MAX_NAME_BYTES = 1024
CHOICES = (
    "Pass job= to name this job, resume=True to continue what is there, "
    "or resume=False to start again"
)


def named_key(job: object, *, append: bool) -> str:
    if not isinstance(job, str):
        raise TypeError(f"job must be a str such as 'tokens-v2', not {type(job).__name__}")
    if not job:
        raise ValueError("job cannot be empty: pass a name such as 'tokens-v2'")
    limits.enforce("the length of job in bytes", len(names.encode_text(job)), _MAX_NAME_BYTES)
    return f"{'append' if append else 'write'}:{job}"


def length_up_to(generation: Generation, shards: list[Shard]) -> int:
    """Return the number of elements in a generation and in those that it is appended to."""
    return (generation.start or 0) + sum(shard.count for shard in shards)


def overtaken(name: str) -> DatasetError:
    return DatasetError(
        f"the dataset {name!r} has changed since this append read count, so its elements may be "
        "there already: run all shards of the append again, with a new job="
    )


@dataclass(frozen=True)
class Job:
    """What a writer asks for. `key` and `arguments` are as in `Generation`."""

    key: str | None
    arguments: Arguments | None
    shard: int
    shards: int
    resume: bool | None
    append: bool
    meta: Any


class Joining:
    """One attempt to place a job in a root.

    `find_old` looks a job up in the history. `abandoned` is the id of a generation not to join.
    """

    def __init__(
        self,
        generations: Generations,
        name: str,
        job: Job,
        listing: Listing,
        find_old: Callable[[str], Generation | None],
        abandoned: str | None,
    ) -> None:
        self._generations, self._name, self._job = generations, name, job
        self._listing, self._find_old = listing, find_old
        self._finished = listing.finished
        self._unfinished = [other for other in listing.unfinished if other.id != abandoned]

    def decide(self) -> tuple[Listing, Generation]:
        """Return the new content of the root, and the writer's generation."""
        job, own = self._job, self._existing()
        if own is not None and own.shards != job.shards:
            subject = "an unfinished append to the dataset" if job.append else "the dataset"
            raise DatasetError(
                f"{f'the job {own.job!r} of' if is_named(job.key) else subject} {self._name!r} has "
                f"{own.shards} shards, not {job.shards}: to start again, pass a new job=, "
                "or resume=False with no job="
            )
        if own is not None and self._must_start_again(own):
            self._unfinished.remove(own)
            own = None
        if own is None:
            own = self._start()
        elif own.complete:
            self._check_meta(own)
            return self._listing, own
        else:
            position = self._unfinished.index(own)
            self._unfinished[position] = own = self._joined(own)
        return self._listing._replace(generations=(*self._finished, *self._unfinished)), own

    def _existing(self) -> Generation | None:
        """Return the generation to continue, or None to start one. Raise if that is unclear."""
        job = self._job
        if job.key is not None and is_named(job.key):
            own = (other for other in self._listing.generations if other.job == job.key)
            if found := next(own, None) or self._find_old(job.key):
                return found
            if not job.resume:
                return None
        same_kind = [other for other in self._unfinished if (other.start is not None) == job.append]
        if job.resume:
            there = same_kind if job.append else [*self._finished, *self._unfinished]
            return there[-1] if there else None
        unnamed = [other for other in same_kind if not is_named(other.job)]
        own_code = next((other for other in reversed(unnamed) if other.job == job.key), None)
        if job.resume is False:
            with suppress(CorruptError):
                return self._to_rewrite(own_code)
            return None
        if job.append:
            return self._to_append(own_code, unnamed)
        return own_code or self._to_write()

    # Jobs without a name

    def _to_write(self) -> Generation | None:
        if self._finished and self._finished[0].job == self._job.key:
            return self._finished[0]
        if self._finished or not all(map(self._failed_at_once, self._unfinished)):
            raise self._other_code("the dataset")
        self._unfinished = []
        return None

    def _to_append(self, own: Generation | None, unnamed: list[Generation]) -> Generation | None:
        if own is not None:
            return None if self._repeats_last_append(own) else own
        for other in unnamed:
            if not self._failed_at_once(other):
                raise self._other_code("an unfinished append to the dataset")
        return None

    def _to_rewrite(self, own: Generation | None) -> Generation | None:
        """Return the generation that the other writers of this job have started, if any."""
        job = self._job
        if own is None or job.shards == 1 or own.shards != job.shards:
            return None
        is_unopened = self._generations.shard(self._name, own, job.shard).version is None
        if is_unopened and same_arguments(own.arguments, job.arguments):
            return own
        if not is_unopened and sum(bool(shard.version) for shard in self._shards(own)) == 1:
            self._unfinished.remove(own)
            return None
        raise DatasetError(
            f"the dataset {self._name!r} has shards of an unfinished job, and resume=False does "
            f"not say whether shard {job.shard} belongs to that job or to a new one. Pass the same "
            "job= to all writers of a job, or resume=True to continue what is there"
        )

    def _failed_at_once(self, generation: Generation) -> bool:
        """Return whether a generation has no element, and no sign of another live writer."""
        return not any(
            shard.count or (shard.version and not shard.error and shard.number != self._job.shard)
            for shard in self._shards(generation)
        )

    def _repeats_last_append(self, own: Generation) -> bool:
        """Return whether `own` is only a retry of the last append, and this writer is not."""
        return (
            bool(self._finished)
            and same_arguments(own.arguments, self._finished[-1].arguments)
            and not same_arguments(own.arguments, self._job.arguments)
            and not any(shard.count for shard in self._shards(own))
        )

    def _other_code(self, subject: str) -> DatasetError:
        return DatasetError(
            f"{subject} {self._name!r} was written by other code, by a named job or by an earlier "
            f"release, so this writer does not resume it. {CHOICES}"
        )

    # Continuing

    def _must_start_again(self, own: Generation) -> bool:
        """Return whether an append chose its elements by a length that has changed since."""
        if own.complete or own.start is None or not self._finished:
            return False
        last = self._finished[-1]
        if own.after == last.id or own.start == length_up_to(last, self._shards(last)):
            return False
        shards = self._shards(own)
        is_empty = not any(shard.count for shard in shards)
        has_sealed = any(shard.sealed for shard in shards)
        if is_empty and not (has_sealed and is_named(own.job)):
            return True
        uses_start = any(shard.uses_start for shard in shards)
        if uses_start and (has_sealed or self._job.resume):
            raise overtaken(self._name)
        return uses_start

    def _joined(self, own: Generation) -> Generation:
        job = self._job
        self._check_meta(own)
        if own.meta is None:
            own = own._replace(meta=job.meta)
        if not same_arguments(own.arguments, job.arguments):
            own = own._replace(arguments=None)
        return own._replace(job=job.key) if is_named(job.key) else own

    def _check_meta(self, own: Generation) -> None:
        """Raise if the job's metadata would describe elements that were written without it."""
        meta, stored = self._job.meta, own.meta
        if meta is None or (stored is not None and decode_meta(meta) == decode_meta(stored)):
            return
        if meta == stored:  # it may hold a NaN
            return
        if stored is None and own.complete and own != self._finished[-1]:
            return  # only the last append keeps the metadata
        if stored is None and not own.complete:
            shard = self._generations.shard(self._name, own, self._job.shard)
            if not (shard.count or shard.sealed):
                return
        raise DatasetError(
            f"the dataset {self._name!r} has elements or writers with another meta=: give all "
            "writers of a job the same. To start again, pass a new job=, "
            "or resume=False with no job="
        )

    # Starting

    def _start(self) -> Generation:
        job, last = self._job, self._finished[-1] if self._finished else None
        new = Generation(
            os.urandom(16).hex(), job.shards, meta=job.meta, job=job.key, arguments=job.arguments
        )
        # Readers may be using the newest unfinished generation, even as this job's source.
        in_use = [] if last or job.append else self._unfinished[-1:]
        if job.append:
            self._check_no_rewrite()
            start = 0 if last is None else length_up_to(last, self._shards(last))
            new = new._replace(start=start, after=last.id if last else None)
        if job.append and job.resume is False:
            self._unfinished = []
        elif not is_named(job.key):
            self._unfinished = [o for o in self._unfinished if is_named(o.job) or o in in_use]
        self._unfinished.append(new)
        return new

    def _check_no_rewrite(self) -> None:
        # A late retry of a job that was replaced is no reason to wait.
        if all(o.start is not None or o.job in self._listing.replaced for o in self._unfinished):
            return
        if not self._finished:
            raise DatasetError(
                f"the dataset {self._name!r} is unfinished: resume it, and then append"
            )
        if self._job.resume is not False:
            raise DatasetError(
                f"a rewrite of the dataset {self._name!r} is unfinished: finish it, "
                "or pass resume=False to drop it and append to the old dataset"
            )

    def _shards(self, generation: Generation) -> list[Shard]:
        return self._generations.shards(self._name, generation)
