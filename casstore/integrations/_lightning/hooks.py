"""Overrides the methods of one Trainer that access checkpoint files without using `CheckpointIO`.

Only that trainer, its parts and its callbacks change. Each wrapper has the name of the method that
it wraps, and receives the trainer's part and the original method first.
"""

import inspect
import os
import sys
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import Any

from lightning.fabric.plugins.environments.slurm import SLURMEnvironment

from casstore._core import Flattened, require_version
from casstore.errors import UnsupportedValueError
from casstore.integrations._hooks import Hook, is_overridden, names_in, override, require_hooks
from casstore.integrations._lightning import encoding, pointers
from casstore.integrations._lightning.plugin import Plugin

# Lightning ships as two packages with the same code.
_FABRICS = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
_SHARDING_STRATEGIES = {
    "FSDPStrategy",
    "XLAFSDPStrategy",
    "DeepSpeedStrategy",
    "ModelParallelStrategy",
}


class TrainerPlugin(Plugin):
    """A plug-in that finds the Trainer that it is passed to.

    Lightning gives a plug-in no reference to its trainer, and calls none of its methods before it
    looks for checkpoints. It only tests the plug-in's truth and its class, so those tests look at
    their caller. A plug-in that has found no trainer saves as Fabric's does: durably on return.
    """

    def __bool__(self) -> bool:
        connector, owner = _callers(2)
        if getattr(connector, "checkpoint_io", None) is self and hasattr(connector, "strategy"):
            _refuse_if_bypassing(type(connector.strategy))
            if _is_a(owner, "Trainer"):
                _wrap(owner._data_connector, attach_data)
        return True

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if _is_a(wrapper := _callers(1)[0], "_WrappingCheckpointIO"):
            raise ValueError(
                f"casstore already saves in the background, and {type(wrapper).__name__} would let "
                "removals run before earlier saves: pass casstore's CheckpointIO alone"
            )
        return type(self)


def _callers(count: int) -> list[Any]:
    """Return the `self` of the innermost calling methods of Lightning's, padded with None."""
    owners: list[Any] = []
    frame = inspect.currentframe()
    while frame is not None and len(owners) < count:
        module = frame.f_globals.get("__name__", "")
        if module.startswith((*_FABRICS, *_FABRICS.values())):
            owner = frame.f_locals.get("self")
            if not owners or owner is not owners[-1]:
                owners.append(owner)
        elif module not in (__name__, "abc"):
            break
        frame = frame.f_back
    return owners + [None] * (count - len(owners))


def _is_a(value: Any, kind: str) -> bool:
    """Match a class by name, because either package may define it."""
    return any(cls.__name__ == kind for cls in type(value).__mro__)


def _wrap(owner: Any, *wrappers: Callable[..., Any]) -> None:
    for wrapper in wrappers:
        if not is_overridden(owner, wrapper.__name__):
            override(owner, wrapper.__name__, partial(wrapper, owner))


def attach_data(connector: Any, original: Any, /, *arguments: Any, **options: Any) -> Any:
    # This is the first call of `fit`, `validate`, `test` and `predict`.
    trainer = connector.trainer
    _wrap(trainer._checkpoint_connector, _parse_ckpt_path)
    _wrap(trainer.fit_loop, on_run_start, on_run_end)
    _wrap_callbacks(trainer)
    return original(*arguments, **options)


def _wrap_callbacks(trainer: Any) -> None:
    for callback in _callbacks_of(trainer, "ModelCheckpoint"):
        _wrap(callback, _find_last_checkpoints, file_exists, _save_checkpoint, _link_checkpoint)


def _plugin_of(trainer: Any) -> Plugin | None:
    io = trainer.strategy._checkpoint_io
    return io if isinstance(io, Plugin) else None


def _callbacks_of(trainer: Any, kind: str) -> list[Any]:
    return [callback for callback in trainer.callbacks if _is_a(callback, kind)]


def _refuse_if_bypassing(strategy: type) -> None:
    for cls in strategy.__mro__:
        if cls.__module__.startswith("casstore."):
            return
        methods = filter(None, map(vars(cls).get, ("save_checkpoint", "load_checkpoint")))
        delegates = all(names_in(method) & {"super", "checkpoint_io"} for method in methods)
        if cls.__name__ in _SHARDING_STRATEGIES or not delegates:
            raise ValueError(
                f"{strategy.__name__} writes its own files, which would bypass casstore: for FSDP2 "
                "and tensor parallelism, use casstore.integrations.lightning.ModelParallelStrategy"
            )


def _parse_ckpt_path(
    connector: Any, original: Any, state_fn: Any, ckpt_path: Any, *more: Any, **options: Any
) -> Any:
    trainer = connector.trainer
    if (io := _plugin_of(trainer)) is not None:
        if ckpt_path == "hpc" or SLURMEnvironment.detect():
            pointers.restore(io._store, trainer.default_root_dir, "hpc_ckpt_")
        for callback in _callbacks_of(trainer, "OnExceptionCheckpoint"):
            pointers.restore(io._store, *os.path.split(callback.ckpt_path))
    return original(state_fn, ckpt_path, *more, **options)


def _find_last_checkpoints(callback: Any, original: Any, trainer: Any) -> Any:
    if (io := _plugin_of(trainer)) is not None:
        io._wait()
        pointers.restore(io._store, callback._ModelCheckpoint__resolve_ckpt_dir(trainer))
    return original(trainer)


def file_exists(_: Any, original: Any, filepath: Any, trainer: Any) -> Any:
    if (io := _plugin_of(trainer)) is None:
        return original(filepath, trainer)
    path, exists = pointers.local_path(filepath), False
    if trainer.is_global_zero:
        exists = io._will_exist(path) or (not io._is_pending(path) and path.exists())
    return trainer.strategy.reduce_boolean_decision(exists, all=False)


def _save_checkpoint(_: Any, original: Any, trainer: Any, filepath: Any) -> Any:
    if (io := _plugin_of(trainer)) is None:
        return original(trainer, filepath)
    with io._in_background(filepath):
        return original(trainer, filepath)


def _link_checkpoint(_: Any, original: Any, trainer: Any, filepath: Any, linkpath: Any) -> None:
    # Copy instead of linking: a symlink dangles until its target is durable, which breaks "last".
    if (io := _plugin_of(trainer)) is None:
        original(trainer, filepath, linkpath)
        return
    source, target = pointers.local_path(filepath), pointers.local_path(linkpath)
    if trainer.is_global_zero and source != target:
        io._link(source, target)
    trainer.strategy.barrier()


def on_run_start(loop: Any, original: Any) -> Any:
    _wrap_callbacks(trainer := loop.trainer)  # the model's `configure_callbacks` may have added one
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
    return original()


def _check_hyperparameters(owner: Any) -> None:
    hparams = owner.hparams
    try:
        encoded = encoding.encode(dict(hparams) if isinstance(hparams, dict) else hparams)
        Flattened.of(encoded, None, "hparams")
    except UnsupportedValueError as error:
        error.add_note("Or leave it out, with save_hyperparameters(ignore=[...])")
        raise


def on_run_end(loop: Any, original: Any) -> None:
    wait_on_all_ranks(
        loop.trainer.strategy
    )  # the program's `on_train_end` may load the best checkpoint
    original()
    wait_on_all_ranks(loop.trainer.strategy)


def wait_on_all_ranks(strategy: Any) -> None:
    """Block every rank until the saves are durable. If a save failed, raise on every rank."""
    if not isinstance(io := strategy._checkpoint_io, Plugin):
        return
    try:
        io._wait()
    except Exception as error:
        strategy.broadcast(error)
        raise
    if (failure := strategy.broadcast(None)) is not None:
        raise failure


def _hooks_of(package: str) -> list[Hook]:
    trainer, connectors = f"{package}:Trainer", f"{package}.trainer.connectors"
    callback, loop = f"{package}.callbacks:ModelCheckpoint", f"{package}.loops.fit_loop:_FitLoop"
    resuming = f"{connectors}.checkpoint_connector:_CheckpointConnector"
    return [
        Hook(f"{connectors}.data_connector:_DataConnector.attach_data", used_by=trainer),
        Hook(f"{resuming}._parse_ckpt_path", ("self", "state_fn", "ckpt_path"), resuming),
        Hook(f"{callback}._find_last_checkpoints", ("self", "trainer"), resuming),
        Hook(f"{callback}.file_exists", ("self", "filepath", "trainer"), callback),
        Hook(f"{callback}._save_checkpoint", ("self", "trainer", "filepath"), callback),
        Hook(f"{callback}._link_checkpoint", ("trainer", "filepath", "linkpath"), callback),
        Hook(f"{callback}._ModelCheckpoint__resolve_ckpt_dir", ("self", "trainer")),
        Hook(f"{loop}.on_run_start", ("self",), loop),
        Hook(f"{loop}.on_run_end", ("self",), loop),
        Hook(f"{package}.core.saving:pl_load", used_by=f"{package}.core.saving"),
    ]


def check_lightning() -> None:
    """Raise `RuntimeError` if an imported package of Lightning's is not supported."""
    for package in filter(sys.modules.__contains__, _FABRICS):
        require_version(library := package.partition(".")[0], "torch")
        require_hooks(library, _hooks_of(package))
        resolve_name(f"{_FABRICS[package]}.plugins:CheckpointIO").register(Plugin)
