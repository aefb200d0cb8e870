"""The changes that writers make to a dataset's root. Each is a compare-and-swap."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from casstore._core import Generation, ReplacedError, Repository, Shard, Transaction
from casstore.datasets._errors import DatasetError
from casstore.datasets._sealing import sealed_shards
from casstore.datasets._view import decode_meta
from casstore.errors import ConflictError, CorruptError


def _change(
    repository: Repository,
    name: str,
    decide: Callable[[Any], list[Generation]],
    *,
    over_damage: bool = False,
) -> list[Generation]:
    """Set the generations to what `decide` makes of the present root, which may be None."""

    def attempt(transaction: Transaction) -> list[Generation] | None:
        root, overwrite = None, True
        try:
            root = repository.manifests.find(name)
            overwrite = root is not None
        except CorruptError:
            if not over_damage:
                raise
        if (wanted := decide(root)) == repository.generations.listed_in(root):
            transaction.keep_manifest(name)
            transaction.flush()
            return wanted
        with suppress(ConflictError):
            version = root.version if root else None
            repository.generations.commit_root(transaction, name, wanted, overwrite, version)
            return wanted
        return None

    while (changed := repository.write(name, attempt)) is None:
        pass
    return changed


def join(
    repository: Repository,
    name: str,
    shard: int,
    shards: int,
    *,
    resume: bool,
    append: bool,
    meta: Any,
) -> list[Generation]:
    """Find or start the generation of this shard's writer. It comes last, after what it follows."""
    fresh, stored = Generation(os.urandom(16).hex(), shards), repository.generations

    def is_waiting(newest: Generation) -> bool:
        """The first of a job's writers starts the generation, and the others find it waiting."""
        is_alike = newest.shards == shards and (newest.start is not None) == append
        return is_alike and not newest.complete and stored.head(name, newest, shard)[1] is None

    def resumed(generations: list[Generation]) -> list[Generation]:
        if (found := generations[-1].shards) != shards:
            what = "an unfinished append to the dataset" if append else "the dataset"
            raise DatasetError(
                f"{what} {name!r} has {found} shards, not {shards}: "
                "pass resume=False to write it anew"
            )
        return generations

    def rewritten(root: Any, generations: list[Generation]) -> list[Generation]:
        try:
            if is_waiting(generations[-1]):
                return generations
            return [*(generation for generation, _ in stored.visible(root)), fresh]
        except CorruptError:
            return [fresh]

    def appended(root: Any, generations: list[Generation]) -> list[Generation]:
        if (newest := generations[-1]).complete:
            return [*generations, following(newest, [s for s, _ in stored.heads(name, newest)])]
        if newest.start is not None and (resume or is_waiting(newest)):
            return resumed(generations)
        parts = stored.visible(root)
        if not all(each.sealed for each in parts[-1][1]):
            raise DatasetError(f"the dataset {name!r} is unfinished: resume it, and then append")
        if resume and parts[-1][0].id != newest.id:
            raise DatasetError(
                f"a rewrite of the dataset {name!r} is unfinished: finish it, "
                "or pass resume=False to drop it and append to the old dataset"
            )
        return [*(generation for generation, _ in parts), following(*parts[-1])]

    def following(last: Generation, its_shards: list[Shard]) -> Generation:
        return fresh._replace(start=(last.start or 0) + sum(each.count for each in its_shards))

    def decide(root: Any) -> list[Generation]:
        if root is None:
            generations = [fresh._replace(start=0) if append else fresh]
        elif not root.is_dataset:
            raise ConflictError(f"{name!r} holds a value: delete it first, or use another name")
        elif append:
            generations = appended(root, stored.listed_in(root))
        elif resume:
            generations = resumed(stored.listed_in(root))
        else:
            generations = rewritten(root, stored.listed_in(root))
        return [*generations[:-1], _with_meta(name, generations[-1], meta)]

    if append:
        _complete_newest(repository, name, shard)
    listed = _change(repository, name, decide, over_damage=not (resume or append))
    return stored.parts_up_to(listed, len(listed) - 1)


def _with_meta(name: str, generation: Generation, meta: Any) -> Generation:
    if generation.meta is None:
        return generation._replace(meta=meta)
    if meta not in (None, generation.meta) and decode_meta(meta) != decode_meta(generation.meta):
        raise DatasetError(
            f"the dataset {name!r} is being written with another meta=: give its writers the same"
            if not generation.complete
            else f"the dataset {name!r} has another meta=: pass append=True to replace that"
        )
    return generation


def _complete_newest(repository: Repository, name: str, shard: int) -> None:
    """Make up for a writer that died between sealing the last shard and saying so in the root."""
    listed = repository.generations.listed_in(repository.manifests.find(name))
    if listed and not listed[-1].complete:
        with suppress(ReplacedError):
            complete_if_sealed(repository, name, listed[-1], shard)


def _amend(
    repository: Repository,
    name: str,
    generation: str,
    amend: Callable[[list[Generation], int], None],
) -> Generation:
    def decide(root: Any) -> list[Generation]:
        generations = repository.generations.listed_in(root)
        if generation not in (ids := [each.id for each in generations]):
            raise ReplacedError(f"the dataset {name!r} has been replaced or deleted")
        amend(generations, ids.index(generation))
        return generations

    return next(each for each in _change(repository, name, decide) if each.id == generation)


def propose_spec(
    repository: Repository, name: str, generation: str, spec: Any, given: bool
) -> Generation:
    """Give the generation a spec if it has none. All shards are held to the first one."""

    def amend(generations: list[Generation], at: int) -> None:
        if generations[at].spec is None:
            generations[at] = generations[at]._replace(spec=spec, spec_given=given)

    return _amend(repository, name, generation, amend)


def complete_if_sealed(repository: Repository, name: str, generation: Generation, own: int) -> None:
    """Once all shards are sealed, let go of the generations that this one replaces."""
    if generation.complete:
        return
    if (shards := sealed_shards(repository, name, generation, own)) is None:
        return

    def keep_heads(transaction: Transaction) -> None:
        for shard in shards:  # another shard's writer may still be syncing its seal
            transaction.keep_manifest(shard.name, repository.generations.manifests)
        transaction.flush()

    repository.write(None, keep_heads)

    def amend(generations: list[Generation], at: int) -> None:
        *earlier, done = repository.generations.parts_up_to(generations, at)
        # The root keeps only the newest spec and metadata, so that it grows little with an append.
        if done.spec is not None:
            earlier = [each._replace(spec=None) for each in earlier]
        if done.meta is not None:
            earlier = [each._replace(meta=None) for each in earlier]
        done = done._replace(complete=True, start=done.start if earlier else None)
        generations[: at + 1] = [*earlier, done]

    _amend(repository, name, generation.id, amend)
