"""Saves and loads Lightning's checkpoints in a store."""

import os
from functools import partial
from inspect import signature, unwrap
from tempfile import NamedTemporaryFile
from typing import Any, TypeVar, cast

import torch
from lightning.pytorch import LightningModule

from casstore import Store
from casstore.integrations._lightning import hooks, plugin
from casstore.integrations._lightning.sharding import ShardedStrategy
from casstore.integrations._rebinding import Rebinding, is_from
from casstore.store import blocking_of

__all__ = ["CheckpointIO", "ModelParallelStrategy", "load_from_checkpoint"]

T = TypeVar("T")


class CheckpointIO(hooks.TrainerPlugin):
    """A plug-in that saves a Trainer's checkpoints in `store`. Pass it in `plugins=`.

    A checkpoint's name is its absolute path, and a small pointer file is written at that path.
    `ModelCheckpoint` saves in the background. With `deltas=True`, each checkpoint is stored as
    patches against the previous one. An unsupported version of Lightning raises `RuntimeError`.
    """

    def __init__(self, store: Store, *, deltas: bool = False) -> None:
        hooks.check_lightning()
        super().__init__(blocking_of(store), deltas)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(CheckpointIO, deltas=self._deltas), (self._store,)


class ModelParallelStrategy(ShardedStrategy):
    """Lightning's strategy for FSDP2 and tensor parallelism, with its checkpoints in `store`.

    Pass it as `strategy=`, without a `CheckpointIO`. Each rank saves and loads only its own shards.
    `deltas` is as for `CheckpointIO`, and the other options are those of Lightning's class.
    """

    def __init__(self, store: Store, *, deltas: bool = False, **options: Any) -> None:
        hooks.check_lightning()
        super().__init__(blocking_of(store), deltas, options)


def load_from_checkpoint(
    cls: type[T], store: Store, path: str | os.PathLike[str], /, **options: Any
) -> T:
    """Call `cls.load_from_checkpoint(path, **options)` for a checkpoint in `store`.

    `cls` is a `LightningModule` or a `LightningDataModule`. `path` may also be a name in the store.
    """
    store = blocking_of(store)
    if not callable(load := getattr(cls, "load_from_checkpoint", None)):
        raise TypeError(f"expected a class that has load_from_checkpoint, not {cls!r}")
    hooks.check_lightning()
    read = partial(plugin.load, store, weights_only=options.pop("weights_only", None))
    if is_from(load, "lightning.pytorch.core", "pytorch_lightning.core"):
        names = {"pl_load": lambda path, map_location, **_: read(path, map_location)}
        load = partial(Rebinding(names, {"_load_from_checkpoint"}).copy(unwrap(load)), cls)
        return cast(T, load(path, **options))
    with NamedTemporaryFile(prefix="casstore-", suffix=".ckpt") as file:  # the class reads a file
        torch.save(read(path, "cpu"), file.name)
        if "weights_only" in signature(LightningModule.load_from_checkpoint).parameters:
            options["weights_only"] = False  # `read` has checked what the checkpoint names
        return cast(T, load(file.name, **options))
