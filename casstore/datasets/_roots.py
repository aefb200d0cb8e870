"""The changes that writers make to the root manifest of a dataset."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from casstore._core import (
    Generation,
    Manifest,
    ReplacedError,
    Repository,
    Shard,
    Transaction,
    parts_up_to,
)
from casstore.datasets._errors import DatasetError
from casstore.datasets._generations import WritableGenerations
from casstore.datasets._view import decode_meta
from casstore.errors import ConflictError, CorruptError


class Root:
    """A dataset's list of generations, as the writer of shard number `shard` changes it.

    The writers of other shards change it at the same time, so each change is a compare-and-swap.
    """

    def __init__(self, repository: Repository, name: str, shard: int) -> None:
        self._repository, self._name, self._shard = repository, name, shard
        self._generations = WritableGenerations(repository)

    def join(self, shards: int, *, resume: bool, append: bool, meta: Any) -> list[Generation]:
        """Find or start the writer's generation. Return it last, after those that it extends."""
        name, new = self._name, Generation(os.urandom(16).hex(), shards)

        def decide(root: Manifest | None) -> list[Generation]:
            if root is None:
                listed = [new._replace(start=0) if append else new]
            elif not root.is_dataset:
                raise ConflictError(f"{name!r} holds a value: delete it first, or use another name")
            elif append:
                listed = self._for_append(root, new, resume=resume)
            elif resume:
                listed = self._for_resume(root, shards, "the dataset")
            else:
                listed = self._for_rewrite(root, new)
            return [*listed[:-1], _with_meta(name, listed[-1], meta)]

        if append and (listed := self._generations.listed_in(self._repository.find(name))):
            # A writer may have died after it sealed the last shard, and before it changed the root.
            with suppress(ReplacedError):
                self.complete_if_sealed(listed[-1])
        listed = self._change(decide, replace_damaged=not (resume or append))
        return parts_up_to(listed, len(listed) - 1)

    def _for_resume(self, root: Manifest, shards: int, subject: str) -> list[Generation]:
        listed = self._generations.listed_in(root)
        if listed[-1].shards != shards:
            raise DatasetError(
                f"{subject} {self._name!r} has {listed[-1].shards} shards, not {shards}: "
                "pass resume=False to write it again from the start"
            )
        return listed

    def _for_rewrite(self, root: Manifest, new: Generation) -> list[Generation]:
        listed = self._generations.listed_in(root)
        try:
            if listed[-1].start is None and self._awaits_this_writer(listed[-1], new.shards):
                return listed
            return [*(generation for generation, _ in self._generations.visible(root)), new]
        except CorruptError:
            return [new]

    def _for_append(self, root: Manifest, new: Generation, *, resume: bool) -> list[Generation]:
        name, listed = self._name, self._generations.listed_in(root)
        if (newest := listed[-1]).complete:
            return [*listed, _appended(new, newest, self._generations.shards(name, newest))]
        if newest.start is not None and (resume or self._awaits_this_writer(newest, new.shards)):
            return self._for_resume(root, new.shards, "an unfinished append to the dataset")
        visible = self._generations.visible(root)
        last, shards = visible[-1]
        if not all(shard.sealed for shard in shards):
            raise DatasetError(f"the dataset {name!r} is unfinished: resume it, and then append")
        if resume and last.id != newest.id:
            raise DatasetError(
                f"a rewrite of the dataset {name!r} is unfinished: finish it, "
                "or pass resume=False to drop it and append to the old dataset"
            )
        return [*(generation for generation, _ in visible), _appended(new, last, shards)]

    def _awaits_this_writer(self, generation: Generation, shards: int) -> bool:
        """Return whether another writer started `generation`, and this shard is unopened in it."""
        if generation.shards != shards or generation.complete:
            return False
        return self._generations.shard(self._name, generation, self._shard).version is None

    def propose_spec(self, generation: Generation, spec: Any, *, given: bool) -> Generation:
        """Set a generation's spec unless it has one, and return the generation as it is stored."""

        def amend(listed: list[Generation], index: int) -> None:
            if listed[index].spec is None:
                listed[index] = listed[index]._replace(spec=spec, spec_given=given)

        return self._amend(generation, amend)

    def complete_if_sealed(self, generation: Generation) -> None:
        """If all shards are sealed, mark a generation complete and drop those that it replaces."""
        if generation.complete:
            return
        if (shards := self._generations.sealed_shards(self._name, generation, self._shard)) is None:
            return
        self._repository.write(None, partial(self._generations.sync_heads, shards))

        def amend(listed: list[Generation], index: int) -> None:
            *earlier, done = parts_up_to(listed, index)
            # Keep only the newest spec and metadata, so that an append adds little to the root.
            if done.spec is not None:
                earlier = [part._replace(spec=None) for part in earlier]
            if done.meta is not None:
                earlier = [part._replace(meta=None) for part in earlier]
            done = done._replace(complete=True, start=done.start if earlier else None)
            listed[: index + 1] = [*earlier, done]

        self._amend(generation, amend)

    def _amend(
        self, generation: Generation, amend: Callable[[list[Generation], int], None]
    ) -> Generation:
        """Let `amend` edit the list, given the index of `generation`. Return its stored form."""

        def decide(root: Manifest | None) -> list[Generation]:
            listed = self._generations.listed_in(root)
            amend(listed, self._generations.index_in(listed, self._name, generation.id))
            return listed

        return next(stored for stored in self._change(decide) if stored.id == generation.id)

    def _change(
        self,
        decide: Callable[[Manifest | None], list[Generation]],
        *,
        replace_damaged: bool = False,
    ) -> list[Generation]:
        """Store and return `decide(current root)`. Try again if another writer commits first."""

        def attempt(transaction: Transaction) -> list[Generation] | None:
            root, overwrite = None, True
            try:
                root = self._repository.find(self._name)
                overwrite = root is not None
            except CorruptError:
                if not replace_damaged:
                    raise
            if (wanted := decide(root)) == self._generations.listed_in(root):
                transaction.keep_manifest(self._name)
                transaction.flush()
                return wanted
            with suppress(ConflictError):
                version = root.version if root else None
                self._generations.commit_root(transaction, self._name, wanted, overwrite, version)
                return wanted
            return None

        while (changed := self._repository.write(self._name, attempt)) is None:
            pass
        return changed


def _appended(new: Generation, last: Generation, shards: list[Shard]) -> Generation:
    """Return `new` as an append to the generation `last`, which has `shards`."""
    return new._replace(start=(last.start or 0) + sum(shard.count for shard in shards))


def _with_meta(name: str, generation: Generation, meta: Any) -> Generation:
    if generation.meta is None:
        return generation._replace(meta=meta)
    if meta not in (None, generation.meta) and decode_meta(meta) != decode_meta(generation.meta):
        raise DatasetError(
            f"the dataset {name!r} has another meta=: pass append=True to replace the metadata"
            if generation.complete
            else f"the dataset {name!r} is being written with another meta=: "
            "pass the same metadata to all of its writers"
        )
    return generation
