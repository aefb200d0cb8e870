"""One stored step: how it is described, and how its manifest is rewritten."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Self

from blake3 import blake3

from casstore import Store
from casstore._core import (
    Branch,
    Manifest,
    Node,
    Path,
    Repository,
    Transaction,
    manifest,
    node_at,
    rebuild,
)
from casstore.checkpoints._per_rank import paths_for
from casstore.errors import CorruptError, NotFoundError

ARCHIVED, PARENT = "archived", "parent"
"""Keys of a step's `meta`."""


class Step(NamedTuple):
    version: str
    identity: str
    """Stands for one save. Unlike the version, it stays the same when the step is archived."""
    saved_at_ns: int
    meta: Any

    @classmethod
    def of(cls, found: Manifest) -> Self:
        meta: Any = None if found.is_dataset else rebuild(found.meta)
        content = b"%d %b%b%b" % (
            found.saved_at_ns,
            found.inline_digest,
            found.table,
            found.document,
        )
        identity = meta[ARCHIVED] if is_archived(meta) else blake3(content).hexdigest(16)
        return cls(found.version, identity, found.saved_at_ns, meta)

    @property
    def is_archived(self) -> bool:
        return is_archived(self.meta)

    @property
    def is_from_run(self) -> bool:
        """Whether `Checkpoints.save` wrote it, which records a rollback when it replaces a step."""
        return isinstance(self.meta, dict) and self.meta.keys() >= {"step", "metrics"}


Infos = dict[int, Step | None]
"""Each step's description, or None if its manifest is damaged."""


def metas_of(infos: Infos) -> dict[int, Any]:
    return {step: info.meta for step, info in infos.items() if info}


def identity_of(info: Step | None) -> str:
    return "damaged" if info is None else info.identity


def is_archived(meta: object) -> bool:
    return isinstance(meta, dict) and "step" in meta and isinstance(meta.get(ARCHIVED), str)


def extended(meta: Any, step: int, **entries: Any) -> dict[str, Any]:
    """Return a step's `meta` with more entries. Another program may have written any `meta`."""
    if not isinstance(meta, dict):
        meta = {} if meta is None else {"meta": meta}
    return {"step": step, **meta, **entries}


def copy_manifests(store: Store, targets: dict[str, str]) -> None:
    """Give values second names. Skip those that have a damaged manifest or lack a chunk.

    Unlike `Store.copy`, this reads no chunk, so a rollback does not wait for that.
    """
    repository = Repository.of(store)

    def copy(transaction: Transaction) -> None:
        for source, target in targets.items():
            with suppress(NotFoundError, CorruptError):
                snapshot = repository.snapshot(source, verify=True)
                found, inline = snapshot.manifest, snapshot.read_inline().data
                if not (found.is_dataset or transaction.count_missing(found.chunks)):
                    body = manifest.Body(found.table, found.document, found.rest, found.features)
                    head = manifest.encode_head(target, body, inline, found.saved_at_ns)
                    transaction.commit(target, head, inline)

    with repository.ticket(*targets, *targets.values()) as ticket:
        repository.write(ticket, copy)


def archive(
    store: Store, name: str, step: int, info: Step, kept_keys: Callable[[Node], list[Path]]
) -> None:
    """Drop all but some keys from a step. Raise if it lacks a key, or is no longer at `info`."""
    root = Repository.of(store).snapshot(name, inline=False).node()
    for key in (keys := kept_keys(root)):
        node_at(name, root, key)
    keys = keys + paths_for(root, keys)
    meta = extended(info.meta, step, **{ARCHIVED: info.identity})
    with store.writer(name, source=name, meta=meta, if_version=info.version) as writer:
        for path in _paths_outside(root, keys, ()):
            del writer[path]


def _paths_outside(node: Node, keys: list[Path], path: Path) -> list[Path]:
    if path in keys:
        return []
    if not (isinstance(node, Branch) and any(key[: len(path)] == path for key in keys)):
        return [path]
    return [
        found
        for segment, child in node.children.items()
        for found in _paths_outside(child, keys, (*path, segment))
    ]
