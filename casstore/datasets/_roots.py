"""The changes that writers make to a dataset's root. Each is a compare-and-swap."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from casstore._engine.parts import Parts
from casstore._format import names
from casstore._format.datasets import Generation, decode_root
from casstore._format.manifest import Manifest
from casstore._storage.generations import ReplacedError
from casstore.datasets._errors import DatasetError
from casstore.errors import ConflictError, CorruptError


def _change(
    parts: Parts,
    name: str,
    decide: Callable[[Manifest | None], list[Generation]],
    *,
    over_damage: bool = False,
) -> list[Generation]:
    with parts.writer() as writer, parts.holding_off_collection():
        while True:
            root, overwrite = None, True
            try:
                root = parts.manifests.head_at(names.path_of(name))
                overwrite = root is not None
            except CorruptError:
                if not over_damage:
                    raise
            wanted = decide(root)
            if root is not None and wanted == decode_root(root):
                parts.manifests.adopt(writer, name)
                writer.flush()  # its writer may have died before the sync
                return wanted
            with suppress(ConflictError):
                version = root.version if root else None
                parts.generations.commit_root(writer, name, wanted, overwrite, version)
                return wanted


def join(parts: Parts, name: str, shard: int, shards: int, spec: Any, resume: bool) -> Generation:
    """The generation that this shard's writer belongs to, which it starts if need be."""
    fresh = Generation(os.urandom(16).hex(), shards, spec, spec is not None)

    def decide(root: Manifest | None) -> list[Generation]:
        if root is None:
            return [fresh]
        if not root.is_dataset:
            raise ConflictError(f"{name!r} holds a value: delete it first, or use another name")
        *_, newest = generations = decode_root(root)
        if resume:
            if newest.shards != shards:
                raise DatasetError(
                    f"the dataset {name!r} has {newest.shards} shards, not {shards}: "
                    "pass resume=False to write it anew"
                )
            return generations
        try:
            # The first of a job's writers starts the generation, and the others find it waiting.
            is_open = not newest.complete and newest.shards == shards
            if is_open and parts.generations.shard(name, newest, shard).version is None:
                return generations
            return [parts.generations.visible(root)[0], fresh]
        except CorruptError:
            return [fresh]

    return _change(parts, name, decide, over_damage=not resume)[-1]


def _amend(
    parts: Parts, name: str, generation: str, amend: Callable[[list[Generation], int], None]
) -> Generation:
    def decide(root: Manifest | None) -> list[Generation]:
        generations = decode_root(root) if root is not None and root.is_dataset else []
        if generation not in (ids := [each.id for each in generations]):
            raise ReplacedError(f"the dataset {name!r} has been replaced or deleted")
        amend(generations, ids.index(generation))
        return generations

    return next(each for each in _change(parts, name, decide) if each.id == generation)


def propose_spec(parts: Parts, name: str, generation: str, spec: Any, given: bool) -> Generation:
    """The first spec that any shard proposes is the one that all are held to."""

    def amend(generations: list[Generation], at: int) -> None:
        if generations[at].spec is None:
            generations[at] = generations[at]._replace(spec=spec, spec_given=given)

    return _amend(parts, name, generation, amend)


def complete_if_sealed(parts: Parts, name: str, generation: Generation) -> None:
    """Lets go of the generation that this one replaces."""
    shards = parts.generations.shards(name, generation)
    if not all(shard.sealed for shard in shards):
        return
    with parts.writer() as writer:  # another shard's writer may still be syncing its seal
        for shard in shards:
            parts.generations.manifests.adopt(writer, shard.name)
        writer.flush()

    def amend(generations: list[Generation], at: int) -> None:
        generations[: at + 1] = [generations[at]._replace(complete=True)]

    _amend(parts, name, generation.id, amend)
