"""Saves the checkpoints of transformers' Trainer in a store, and loads models from a store."""

import json
import os
import shutil
import sys
import tempfile
import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from casstore import Store
from casstore._core import Repository
from casstore.checkpoints import Checkpoints
from casstore.integrations._hooks import Hook, require_hooks
from casstore.store import Location, blocking_of

if TYPE_CHECKING:
    from transformers import Trainer

__all__ = ["attach", "from_pretrained"]

_LABEL_PREFIX = "casstore:"
_TRAINER, _MODELS = "transformers:Trainer", "transformers.modeling_utils"
_LOADING_HOOKS = [
    Hook(f"{_MODELS}:safe_open", used_by=f"{_MODELS}:PreTrainedModel"),
    Hook("transformers.integrations.accelerate:safe_open"),
    Hook("safetensors.torch:safe_open", used_by="safetensors.torch:load_file"),
]
_TRAINING_HOOKS = [
    *_LOADING_HOOKS,
    Hook(f"{_TRAINER}.train", ("self", "resume_from_checkpoint", "trial")),
    *(
        Hook(f"{_TRAINER}.{method}", used_by=_TRAINER)
        for method in ("_save_checkpoint", "_load_best_model", "_finalize_training")
    ),
    Hook(f"{_TRAINER}._get_output_dir", used_by=f"{_TRAINER}._finalize_training"),
    Hook(f"{_MODELS}:safe_save_file", used_by=f"{_MODELS}:PreTrainedModel.save_pretrained"),
    Hook("safetensors.torch:load_file", used_by=f"{_TRAINER}._load_from_checkpoint"),
    Hook("torch:save", used_by=f"{_TRAINER}._save_optimizer_and_scheduler"),
    Hook("torch:load", used_by=f"{_TRAINER}._load_optimizer_and_scheduler"),
]
_PEFT_HOOKS = [Hook("peft.peft_model:safe_save_file", used_by="peft:PeftModel.save_pretrained")]


def attach(
    trainer: "Trainer",
    store: Store,
    name: str,
    *,
    deltas: bool = False,
    mirror: Store | Location | None = None,
    restart: bool = False,
) -> Checkpoints:
    """Make the trainer save its checkpoints as `name/<step>`, in the background. Return the run.

    Call this on every rank, before `train()`. The options are passed to `Checkpoints`. If the run
    has steps, `train()` must resume it, unless `restart` is set. A trainer that writes its own
    files, such as one with FSDP, raises `ValueError`. An unsupported version
    of transformers raises `RuntimeError`.
    """
    from transformers import Trainer

    from casstore.integrations._transformers.retention import TrainerCheckpoints
    from casstore.integrations._transformers.trainer import StoreCallback

    if not isinstance(trainer, Trainer):
        raise TypeError(f"expected a transformers Trainer, not {type(trainer).__name__}")
    store = blocking_of(store)
    Repository.of(store).require_writable()
    require_hooks("transformers", _TRAINING_HOOKS)
    if "peft" in sys.modules:
        require_hooks("peft", _PEFT_HOOKS)
    if any(isinstance(callback, StoreCallback) for callback in trainer.callback_handler.callbacks):
        raise ValueError("this trainer is attached already: call attach only once")
    _refuse_other_ways_to_save(trainer)
    run = TrainerCheckpoints(store, name, trainer.args, deltas, mirror, restart)
    StoreCallback(trainer, store, run)
    return run


def _refuse_other_ways_to_save(trainer: Any) -> None:
    from transformers.utils.import_utils import is_sagemaker_mp_enabled, is_torch_xla_available

    ways = {
        "FSDP": trainer.is_fsdp_enabled or trainer.args.fsdp,
        "DeepSpeed": trainer.is_deepspeed_enabled or trainer.args.deepspeed,
        "a model that was sharded at loading": trainer.is_distributed_loading_by_transformers,
        "XLA": is_torch_xla_available(),
        "SageMaker's model parallelism": is_sagemaker_mp_enabled(),
    }
    for way, is_used in ways.items():
        if is_used:
            raise ValueError(
                f"with {way}, Trainer writes its own files, which would bypass casstore: save with "
                "torch.distributed.checkpoint and casstore.integrations.torch.StorageWriter"
            )
    if trainer.args.push_to_hub and trainer.args.hub_strategy != "end":
        raise ValueError("push_to_hub would upload checkpoints' folders: set hub_strategy='end'")


def from_pretrained(cls: Any, store: Store, name: str, /, **options: Any) -> Any:
    """Call `cls.from_pretrained(folder, **options)` for a stored checkpoint or imported folder.

    `cls` is the class of a model, tokenizer, processor or config. Each weight is read from the
    store and verified when the model requests it. An adapter's base model is loaded too.
    """
    if not callable(getattr(cls, "from_pretrained", None)):
        raise TypeError(f"expected a class that has from_pretrained, not {cls!r}")
    store = blocking_of(store)
    require_hooks("transformers", _LOADING_HOOKS)
    options.pop("disable_mmap", None)  # it would read the placeholders, and no file is mapped
    root = Path(tempfile.mkdtemp(prefix="casstore-"))
    with ExitStack() as removal, ExitStack() as open_folders:
        removal.callback(shutil.rmtree, root, ignore_errors=True)
        labels: dict[str, str] = {}
        folder = _open_folder(store, name, root, open_folders, labels)
        result = cls.from_pretrained(folder, **options)
        loaded = result[0] if isinstance(result, tuple) else result
        if isinstance(loaded, torch.nn.Module):
            _finish_model(loaded, labels)
        elif not isinstance(loaded, dict):  # keep the folder: a tokenizer copies from it when saved
            weakref.finalize(loaded, _remove, root, os.getpid())
            removal.pop_all()
    return result


def _open_folder(
    store: Store, name: str, root: Path, open_folders: ExitStack, labels: dict[str, str]
) -> str:
    """Open a name as a virtual folder, and return its path. Also open an adapter's stored base.

    `labels` maps the path of each open folder to "casstore:<name>".
    """
    from casstore.integrations._transformers.loading import VirtualFolder

    virtual = VirtualFolder(store, name, root / f"folder{len(labels)}")
    open_folders.enter_context(virtual.active())
    labels[str(virtual.path)] = _LABEL_PREFIX + name
    for path in virtual.path.rglob("adapter_config.json"):
        config = json.loads(path.read_bytes())
        base = config.get("base_model_name_or_path") or ""
        if base.startswith(_LABEL_PREFIX) and base not in labels.values():
            _open_folder(store, base.removeprefix(_LABEL_PREFIX), root, open_folders, labels)
        for folder in (folder for folder, label in labels.items() if label == base):
            path.write_text(json.dumps(config | {"base_model_name_or_path": folder}))
    return str(virtual.path)


def _finish_model(model: Any, labels: dict[str, str]) -> None:
    """Replace the temporary paths that a model has recorded with their stored names."""
    if "disk" in (getattr(model, "hf_device_map", None) or {}).values():
        raise ValueError("offloading to disk needs real files: export the model's folder first")
    configs = [vars(module).get("config") for module in model.modules()]
    for owner in (*model.modules(), *configs, *getattr(model, "peft_config", {}).values()):
        for key in ("name_or_path", "_name_or_path", "base_model_name_or_path"):
            if (path := getattr(owner, "__dict__", {}).get(key)) in labels:
                setattr(owner, key, labels[path])


def _remove(root: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # not in a forked worker of a data loader
        shutil.rmtree(root, ignore_errors=True)
