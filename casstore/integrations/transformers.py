"""The checkpoints of transformers' Trainer in a store, and models and tokenizers from one."""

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
from casstore.integrations._hooks import Hook, require
from casstore.store import Location, blocking_of

if TYPE_CHECKING:
    from transformers import Trainer

__all__ = ["attach", "from_pretrained"]

_LABEL = "casstore:"
_TRAINER, _MODELS = "transformers:Trainer", "transformers.modeling_utils"
_LOADING = [
    Hook(f"{_MODELS}:safe_open", used_by=f"{_MODELS}:PreTrainedModel"),
    Hook("transformers.integrations.accelerate:safe_open"),
    Hook("safetensors.torch:safe_open", used_by="safetensors.torch:load_file"),
]
_TRAINING = [
    *_LOADING,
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
_PEFT = [Hook("peft.peft_model:safe_save_file", used_by="peft:PeftModel.save_pretrained")]


def attach(
    trainer: "Trainer",
    store: Store,
    name: str,
    *,
    deltas: bool = False,
    mirror: Store | Location | None = None,
) -> Checkpoints:
    """Keep the trainer's checkpoints as `name/<step>`, saved in the background. Gives that run.

    Every rank calls it, before `train()`. `deltas` and `mirror` are as for `Checkpoints`. A trainer
    that would save some other way raises `ValueError`, and a version of transformers whose hooks
    have moved `RuntimeError`.
    """
    from transformers import Trainer

    from casstore.integrations._transformers.attachment import Attachment
    from casstore.integrations._transformers.retention import TrainerCheckpoints

    if not isinstance(trainer, Trainer):
        raise TypeError(f"expected a transformers Trainer, not {type(trainer).__name__}")
    store = blocking_of(store)
    Repository.of(store).require_writable()
    require("transformers", _TRAINING)
    if "peft" in sys.modules:
        require("peft", _PEFT)
    if any(isinstance(each, Attachment) for each in trainer.callback_handler.callbacks):
        raise ValueError("this trainer is attached already")
    _refuse_other_ways_to_save(trainer)
    run = TrainerCheckpoints(store, name, trainer.args, deltas, mirror)
    Attachment(trainer, store, run)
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
    """`cls.from_pretrained(folder, **options)` for a Trainer's checkpoint or an imported folder.

    `cls` is that of a model, tokenizer, processor or config. Each weight is read from the store,
    checked, as the model takes it. An adapter's base model is loaded too.
    """
    if not callable(getattr(cls, "from_pretrained", None)):
        raise TypeError(f"expected a class that has from_pretrained, not {cls!r}")
    store = blocking_of(store)
    require("transformers", _LOADING)
    options.pop("disable_mmap", None)  # it would open the placeholders, and nothing is mapped
    root = Path(tempfile.mkdtemp(prefix="casstore-"))
    with ExitStack() as removal, ExitStack() as mounts:
        removal.callback(shutil.rmtree, root, ignore_errors=True)
        labels: dict[str, str] = {}
        result = cls.from_pretrained(_mount(store, name, root, mounts, labels), **options)
        loaded = result[0] if isinstance(result, tuple) else result
        if isinstance(loaded, torch.nn.Module):
            _finish_model(loaded, labels)
        elif not isinstance(loaded, dict):  # a tokenizer copies some of its files when it is saved
            weakref.finalize(loaded, _remove, root, os.getpid())
            removal.pop_all()
    return result


def _mount(store: Store, name: str, root: Path, mounts: ExitStack, labels: dict[str, str]) -> str:
    """Mount a name, and its base if it is an adapter for a model from this store."""
    from casstore.integrations._transformers.mounting import Mount

    mount = Mount(store, name, root / f"folder{len(labels)}")
    mounts.enter_context(mount.active())
    labels[str(mount.folder)] = _LABEL + name
    for path in mount.folder.rglob("adapter_config.json"):
        config = json.loads(path.read_bytes())
        base = config.get("base_model_name_or_path") or ""
        if base.startswith(_LABEL) and base not in labels.values():
            _mount(store, base.removeprefix(_LABEL), root, mounts, labels)
        for folder in (folder for folder, label in labels.items() if label == base):
            path.write_text(json.dumps(config | {"base_model_name_or_path": folder}))
    return str(mount.folder)


def _finish_model(model: Any, labels: dict[str, str]) -> None:
    """Put stored names in the place of the temporary folders, which are about to go."""
    if "disk" in (getattr(model, "hf_device_map", None) or {}).values():
        raise ValueError("offloading to disk needs the model's own files: export its folder")
    configs = [vars(each).get("config") for each in model.modules()]
    for owner in (*model.modules(), *configs, *getattr(model, "peft_config", {}).values()):
        for key in ("name_or_path", "_name_or_path", "base_model_name_or_path"):
            if (path := getattr(owner, "__dict__", {}).get(key)) in labels:
                setattr(owner, key, labels[path])


def _remove(root: Path, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked worker of a data loader
        shutil.rmtree(root, ignore_errors=True)
