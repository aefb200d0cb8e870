"""Patches the parts of Lightning that access checkpoint files without using `CheckpointIO`.

A plug-in has no reference to its trainer, so Lightning's classes are patched, once. Each wrapper
has the name of the function that it wraps, and does not affect trainers that use other plug-ins.
"""

import os
import sys
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from lightning.fabric.plugins.environments.slurm import SLURMEnvironment

from casstore import Store
from casstore._core import Flattened
from casstore.errors import UnsupportedValueError
from casstore.integrations._hooks import Hook, names_in, require_hooks
from casstore.integrations._lightning import encoding, plugin, pointers
from casstore.integrations._lightning.plugin import Plugin

# Lightning ships as two packages with the same code. Only the imported ones are patched.
_FABRICS = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
_SHARDING_STRATEGIES = {
    "FSDPStrategy",
    "XLAFSDPStrategy",
    "DeepSpeedStrategy",
    "ModelParallelStrategy",
}


class StoredPath(str):
    """A path that Lightning's `load_from_checkpoint` should read from a store."""

    store: Store


def _plugin_of(trainer: Any) -> Plugin | None:
    io = trainer.strategy._checkpoint_io
    return io if isinstance(io, Plugin) else None


def _callbacks_of(trainer: Any, kind: str) -> list[Any]:
    """Return the callbacks of a class. Match it by name, because either package may define it."""
    return [
        callback
        for callback in trainer.callbacks
        if any(cls.__name__ == kind for cls in type(callback).__mro__)
    ]


def _lazy_init_strategy(original: Any, connector: Any) -> None:
    given = inner = connector.checkpoint_io
    while hasattr(inner, "_checkpoint_io"):
        inner = inner._checkpoint_io
    if isinstance(inner, Plugin):
        if inner is not given:
            raise ValueError(
                f"casstore already saves in the background, and {type(given).__name__} would let "
                "removals run before earlier saves: pass casstore's CheckpointIO alone"
            )
        _refuse_if_bypassing(type(connector.strategy))
    original(connector)


def _refuse_if_bypassing(strategy: type) -> None:
    for cls in strategy.__mro__:
        methods = filter(None, map(vars(cls).get, ("save_checkpoint", "load_checkpoint")))
        delegates = all(names_in(method) & {"super", "checkpoint_io"} for method in methods)
        if cls.__name__ in _SHARDING_STRATEGIES or not delegates:
            raise ValueError(
                f"{strategy.__name__} writes its own files, which would bypass casstore: save with "
                "torch.distributed.checkpoint and casstore.integrations.torch.StorageWriter"
            )


def _parse_ckpt_path(
    original: Any, connector: Any, state_fn: Any, ckpt_path: Any, *more: Any, **options: Any
) -> Any:
    trainer = connector.trainer
    if (io := _plugin_of(trainer)) is not None:
        if ckpt_path == "hpc" or SLURMEnvironment.detect():
            pointers.restore(io._store, trainer.default_root_dir, "hpc_ckpt_")
        for callback in _callbacks_of(trainer, "OnExceptionCheckpoint"):
            pointers.restore(io._store, *os.path.split(callback.ckpt_path))
    return original(connector, state_fn, ckpt_path, *more, **options)


def _find_last_checkpoints(original: Any, callback: Any, trainer: Any) -> Any:
    if (io := _plugin_of(trainer)) is not None:
        io._wait()
        pointers.restore(io._store, callback._ModelCheckpoint__resolve_ckpt_dir(trainer))
    return original(callback, trainer)


def file_exists(original: Any, callback: Any, filepath: Any, trainer: Any) -> Any:
    if (io := _plugin_of(trainer)) is None:
        return original(callback, filepath, trainer)
    path, exists = pointers.local_path(filepath), False
    if trainer.is_global_zero:
        exists = io._will_exist(path) or (not io._is_pending(path) and path.exists())
    return trainer.strategy.reduce_boolean_decision(exists, all=False)


def _save_checkpoint(original: Any, callback: Any, trainer: Any, filepath: Any) -> Any:
    if (io := _plugin_of(trainer)) is None:
        return original(callback, trainer, filepath)
    with io._in_background(filepath):
        return original(callback, trainer, filepath)


def _link_checkpoint(original: Any, trainer: Any, filepath: Any, linkpath: Any) -> None:
    # Copy instead of linking: a symlink dangles until its target is durable, which breaks "last".
    if (io := _plugin_of(trainer)) is None:
        original(trainer, filepath, linkpath)
        return
    source, target = pointers.local_path(filepath), pointers.local_path(linkpath)
    if trainer.is_global_zero and source != target:
        io._link(source, target)
    trainer.strategy.barrier()


def on_run_start(original: Any, loop: Any) -> Any:
    trainer = loop.trainer
    if _plugin_of(trainer) is not None and trainer.checkpoint_callbacks:
        # Raise now what the first save would raise, so that no training time is lost.
        _refuse_if_bypassing(type(trainer.strategy))
        for callback in _callbacks_of(trainer, "ModelCheckpoint"):
            pointers.local_path(callback.dirpath or "")
        for logger in trainer.loggers:
            if getattr(logger, "_log_model", False):
                raise ValueError(
                    f"{type(logger).__name__} would upload the pointers to the checkpoints, and "
                    "not their content: pass log_model=False, and push the store instead"
                )
        for owner in filter(None, (trainer.lightning_module, trainer.datamodule)):
            _check_hyperparameters(owner)
    return original(loop)


def _check_hyperparameters(owner: Any) -> None:
    hparams = owner.hparams
    try:
        encoded = encoding.encode(dict(hparams) if isinstance(hparams, dict) else hparams)
        Flattened.of(encoded, None, "hparams")
    except UnsupportedValueError as error:
        error.add_note("Or leave it out, with save_hyperparameters(ignore=[...])")
        raise


def on_run_end(original: Any, loop: Any) -> None:
    _wait_on_all_ranks(loop.trainer)  # the program's `on_train_end` may load the best checkpoint
    original(loop)
    _wait_on_all_ranks(loop.trainer)


def _wait_on_all_ranks(trainer: Any) -> None:
    """Block every rank until the saves are durable. If a save failed, raise on every rank."""
    if (io := _plugin_of(trainer)) is None:
        return
    try:
        io._wait()
    except Exception as error:
        trainer.strategy.broadcast(error)
        raise
    if (failure := trainer.strategy.broadcast(None)) is not None:
        raise failure


def pl_load(
    original: Any, path_or_url: Any, map_location: Any = None, weights_only: Any = None
) -> Any:
    if isinstance(path_or_url, StoredPath):
        return plugin.load(path_or_url.store, path_or_url, map_location, weights_only)
    if isinstance(path_or_url, str | Path) and (pointer := pointers.read(Path(path_or_url))):
        raise ValueError(
            f"{path_or_url} points to a checkpoint in {pointer.store}: load it with "
            "casstore.integrations.lightning.load_from_checkpoint"
        )
    return original(path_or_url, map_location, weights_only)


def _wrappers(package: str) -> dict[Hook, Callable[..., Any]]:
    callback = f"{package}.callbacks:ModelCheckpoint"
    resuming = f"{package}.trainer.connectors.checkpoint_connector:_CheckpointConnector"
    set_up = f"{package}.trainer.connectors.accelerator_connector:_AcceleratorConnector"
    fabric = f"{_FABRICS[package]}.connector:_Connector"
    loop, saving = f"{package}.loops.fit_loop:_FitLoop", f"{package}.core.saving"
    rows: list[tuple[str, Callable[..., Any], str, str]] = [
        # The owner of the function, its wrapper, its first parameters, and its caller
        (set_up, _lazy_init_strategy, "self", set_up),
        (fabric, _lazy_init_strategy, "self", fabric),
        (resuming, _parse_ckpt_path, "self state_fn ckpt_path", resuming),
        (callback, _find_last_checkpoints, "self trainer", resuming),
        (callback, file_exists, "self filepath trainer", callback),
        (callback, _save_checkpoint, "self trainer filepath", callback),
        (callback, _link_checkpoint, "trainer filepath linkpath", callback),
        (loop, on_run_start, "self", loop),
        (loop, on_run_end, "self", loop),
        (saving, pl_load, "path_or_url map_location weights_only", saving),
    ]
    return {
        Hook(f"{owner}.{wrapper.__name__}", tuple(parameters.split()), caller): wrapper
        for owner, wrapper, parameters, caller in rows
    }


def install() -> None:
    """Patch Lightning. If a hook has changed, raise `RuntimeError` and patch nothing."""
    packages = [package for package in _FABRICS if package in sys.modules]
    for package in packages:
        resolve = f"{package}.callbacks:ModelCheckpoint._ModelCheckpoint__resolve_ckpt_dir"
        library = package.partition(".")[0]
        require_hooks(library, [*_wrappers(package), Hook(resolve, ("self", "trainer"))])
    for package in packages:
        _wrap_all(package)


@cache
def _wrap_all(package: str) -> None:
    for hook, wrapper in _wrappers(package).items():
        path, _, name = hook.path.rpartition(".")
        owner = resolve_name(path)
        wrapped = _wrapped(getattr(owner, name), wrapper)
        is_static = isinstance(vars(owner).get(name), staticmethod)
        setattr(owner, name, staticmethod(wrapped) if is_static else wrapped)
    resolve_name(f"{_FABRICS[package]}.plugins:CheckpointIO").register(Plugin)


def _wrapped(original: Any, wrapper: Callable[..., Any]) -> Any:
    @wraps(original)
    def call(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    return call
