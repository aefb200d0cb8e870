"""Saves and loads Lightning's checkpoints in a store."""

import os
from functools import partial
from typing import Any, TypeVar

from casstore import Store
from casstore.integrations._lightning import hooks
from casstore.integrations._lightning.plugin import Plugin
from casstore.store import blocking_of

__all__ = ["CheckpointIO", "load_from_checkpoint"]

T = TypeVar("T")


class CheckpointIO(Plugin):
    """A plug-in that saves a Trainer's checkpoints in `store`. Pass it in `plugins=`.

    A checkpoint's name is its absolute path, and a small pointer file is written at that path.
    `ModelCheckpoint` saves in the background. With `deltas=True`, each checkpoint is stored as
    patches against the previous one. An unsupported version of Lightning raises `RuntimeError`.
    """

    def __init__(self, store: Store, *, deltas: bool = False) -> None:
        store = blocking_of(store)
        if not isinstance(deltas, bool):
            raise TypeError(f"deltas must be True or False, not {deltas!r}")
        hooks.install()
        super().__init__(store, deltas)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(CheckpointIO, deltas=self._deltas), (self._store,)


def load_from_checkpoint(
    cls: type[T], store: Store, path: str | os.PathLike[str], /, **options: Any
) -> T:
    """Call `cls.load_from_checkpoint(path, **options)` for a checkpoint in `store`.

    `cls` is a `LightningModule` or a `LightningDataModule`. `path` may also be a name in the store.
    """
    store = blocking_of(store)
    if not callable(load := getattr(cls, "load_from_checkpoint", None)):
        raise TypeError(f"expected a class that has load_from_checkpoint, not {cls!r}")
    hooks.install()
    stored = hooks.StoredPath(os.fspath(path))
    stored.store = store
    loaded: T = load(stored, **options)
    return loaded
