"""Finds what a manifest references, for `gc`, `check`, `stats`, `copy` and transfers."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from functools import partial

from casstore._format import names
from casstore._format.chunks import Chunk
from casstore._format.datasets import Generation, Shard
from casstore._format.manifest import Manifest
from casstore._repository.generations import Generations
from casstore._repository.objects.base import is_damage
from casstore._repository.repository import Repository
from casstore._repository.snapshot import retrying
from casstore._runtime.progress import advance
from casstore._runtime.threads import parallel_map


@dataclass(slots=True)
class References:
    chunks: list[Chunk]
    children: list[Manifest] = field(default_factory=list)
    """For each shard of a dataset, its segments and then its head, after any history."""
    generations: list[tuple[Generation, list[Shard]]] = field(default_factory=list)


def references(
    generations: Generations, manifest: Manifest, *, visible: bool = False
) -> References:
    """Return the chunks and child manifests that a manifest needs.

    Raises `CorruptError` if a child is missing. With `visible`, only the generations that a reader
    would open are included, and the pages of history that list them are left out.
    """
    found, name = References([*manifest.chunks]), manifest.name
    if not manifest.is_dataset:
        return found
    if visible:
        listed = [generation for generation, _ in generations.visible(manifest)]
    else:
        listed = generations.listed_in(manifest, found.children)
        found.children += generations.job_nodes(manifest)
    for generation in listed:
        heads = generations.heads(name, generation)
        found.generations.append((generation, shards := [shard for shard, _ in heads]))
        if not (visible and generation.spec_given):
            generations.require_opened(name, generation, shards)
        for shard, head in heads:
            found.children += [generations.segment(name, shard, n) for n in shard.segment_numbers]
            found.children += filter(None, [head])
    found.chunks += [chunk for child in found.children for chunk in child.chunks]
    return found


def visit_names(
    repository: Repository, visit: Callable[[Manifest, References], None], skip: Container[str] = ()
) -> dict[str, int]:
    """Call `visit` for every name, on any thread. Return the count of names in each folder.

    Manifests whose version is in `skip` are counted but not visited.
    """

    def read(path: str) -> None:
        stored = repository.manifests.read_at(path)
        if stored is not None and stored.manifest.version not in skip:
            visit(stored.manifest, references(repository.generations, stored.manifest))

    def visit_path(path: str) -> None:
        try:
            retrying(partial(read, path))
        except Exception as error:
            if not (is_damage(error) and names.is_self_contained(names.name_at(path) or "")):
                raise
        advance(1)

    folders = list(repository.manifests.walk())
    parallel_map(visit_path, [at for _, paths in folders for at in paths], repository.concurrency)
    return {folder: len(paths) for folder, paths in folders}
