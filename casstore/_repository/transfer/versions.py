"""Copies one version of a name to another name, in the same store or in another."""

import os

from casstore._format import datasets, manifest
from casstore._format.datasets import Listing
from casstore._format.digests import digest_of
from casstore._format.manifest import Manifest
from casstore._repository.committing import Dependencies
from casstore._repository.references import References, references
from casstore._repository.repository import Repository
from casstore._repository.snapshot import Snapshot
from casstore._repository.transaction import Transaction
from casstore._runtime.memory import Data
from casstore.errors import ConflictError


def copy(
    repository: Repository,
    source: str,
    target: str,
    overwrite: bool,
    if_version: str | None,
    transaction: Transaction,
) -> Manifest:
    """Give a value a second name. It is verified first, so damage cannot replace a valid target."""
    generations = repository.generations
    original = repository.snapshot(source, verify=True)
    repository.manifests.check_condition(target, overwrite, if_version)
    needed = references(generations, original.manifest, visible=True)
    if not all(shard.sealed for _, shards in needed.generations for shard in shards):
        raise ConflictError(f"the dataset {source!r} cannot be copied until it is complete")
    transaction.keep(needed.chunks)
    for child in needed.children:
        transaction.keep_manifest(child.name, generations.manifests)
    if needed.generations:
        shared = Listing(tuple(part._replace(complete=True) for part, _ in needed.generations))
        needs = Dependencies(needed.chunks, [child.name for child in needed.children])
        return generations.commit_root(transaction, target, shared, overwrite, if_version, needs)
    _ = original.manifest.value  # raises if it is malformed
    head = _renamed(original.manifest, target, inline := original.read_inline().data)
    return transaction.commit(target, head, inline, overwrite, if_version)


def identity_of(root: Manifest, needed: References) -> str:
    """Return a digest that is equal for equal content, whenever and wherever it was saved."""
    if not needed.generations:
        return digest_of(
            root.inline_digest + root.table + root.document + root.recipes.rstrip(b"\0")
        )
    parts = [
        [generation.spec, generation.meta, [(s.count, s.sealed, s.error) for s in shards]]
        for generation, shards in needed.generations
    ]
    chunks = [(chunk.digest, chunk.size) for chunk in needed.chunks]
    return digest_of(manifest.encode_json([parts, chunks]))


def deliver(
    target: Repository,
    transaction: Transaction,
    snapshot: Snapshot,
    needed: References,
    *,
    overwrite: bool,
    if_version: str | None = None,
) -> int:
    """Commit another store's version, whose chunks have been copied. Return the bytes written.

    A value's manifest is copied unchanged, so it keeps its version and its time. A dataset keeps
    its times, but gets new generation ids, so that it appears atomically.
    """
    if not needed.generations:
        head, inline = snapshot.stored.head, snapshot.read_inline().data
        return transaction.commit(snapshot.name, head, inline, overwrite, if_version).file_bytes
    renewed = {
        old.id: old._replace(id=os.urandom(16).hex(), complete=all(s.sealed for s in shards))
        for old, shards in needed.generations
    }
    needs = Dependencies(needed.chunks, children := list[str]())
    for child in needed.children:
        old_id, _, rest = child.name.partition("/")
        children.append(name := f"{renewed[old_id].id}/{rest}")
        head = _renamed(child, name, b"", child.saved_at_ns)
        transaction.commit(name, head, tree=target.generations.manifests)
    listing = Listing(tuple(renewed.values()))
    head = datasets.encode_root(snapshot.name, listing, snapshot.manifest.saved_at_ns)
    root = transaction.commit(snapshot.name, head, b"", overwrite, if_version, needs=needs)
    return sum(each.file_bytes for each in (root, *needed.children))


def _renamed(original: Manifest, name: str, inline: Data, saved_at_ns: int | None = None) -> bytes:
    body = manifest.Body(original.table, original.document, original.rest, original.features)
    return manifest.encode_head(name, body, inline, saved_at_ns)
