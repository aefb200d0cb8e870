"""Saves the checkpoints of a Trainer or an Accelerator in a store, and loads stored models."""

import sys
from typing import TYPE_CHECKING, Any

from casstore import Store
from casstore._core import Repository, require_version
from casstore.checkpoints import Checkpoints
from casstore.integrations._hooks import Hook, is_overridden, require_hooks
from casstore.integrations._rebinding import is_from
from casstore.store import Location, blocking_of

if TYPE_CHECKING:
    from accelerate import Accelerator
    from transformers import Trainer

__all__ = ["attach", "from_pretrained"]

_TRAINER = "transformers:Trainer"
_LOADING_HOOKS = [Hook("transformers:PreTrainedModel._load_pretrained_model")]
_TRAINING_HOOKS = [
    Hook(f"{_TRAINER}.train", ("self", "resume_from_checkpoint", "trial")),
    Hook(f"{_TRAINER}.log", ("self", "logs")),
    *(
        Hook(f"{_TRAINER}.{method}", used_by=_TRAINER)
        for method in ("_save_checkpoint", "_load_best_model", "_get_output_dir")
    ),
    Hook("safetensors.torch:load_file", used_by=f"{_TRAINER}._load_from_checkpoint"),
    Hook("torch:load", used_by=f"{_TRAINER}._load_optimizer_and_scheduler"),
]
_ACCELERATOR_HOOKS = [
    Hook(f"accelerate.accelerator:{verb}_{what}", used_by=f"accelerate:Accelerator.{verb}_state")
    for verb in ("save", "load")
    for what in ("accelerator_state", "fsdp_model", "fsdp_optimizer")
]
_SHARDED_TRAINING_HOOKS = [
    Hook(f"transformers.trainer:{function}", used_by=f"{_TRAINER}.{method}")
    for function, method in (
        ("save_fsdp_model", "_save_optimizer_and_scheduler"),
        ("save_fsdp_optimizer", "_save_optimizer_and_scheduler"),
        ("load_fsdp_optimizer", "_load_optimizer_and_scheduler"),
    )
]


def attach(
    trainer: "Trainer | Accelerator",
    store: Store,
    name: str,
    *,
    deltas: bool = False,
    mirror: Store | Location | None = None,
    restart: bool = False,
    keep_resumable: int | None = None,
) -> Checkpoints:
    """Make a Trainer or an Accelerator save to `name/<step>`, in the background. Return the run.

    Call this on every rank, before `train()` or `save_state()`. With `keep_resumable=N`, only the
    newest N checkpoints keep their optimizer state. The other options are passed to `Checkpoints`.
    If the run has steps, the program must resume it, unless `restart` is set.

    FSDP2 is supported. A trainer that writes its own files, such as one with DeepSpeed, raises
    `ValueError`. An unsupported version of a library raises `RuntimeError`.
    """
    is_trainer = _is_instance(trainer, "transformers", "Trainer")
    if not (is_trainer or _is_instance(trainer, "accelerate", "Accelerator")):
        raise TypeError(f"expected a Trainer or an Accelerator, not {type(trainer).__name__}")
    store = blocking_of(store)
    Repository.of(store).require_writable()
    options = {
        "deltas": deltas,
        "mirror": mirror,
        "restart": restart,
        "keep_resumable": keep_resumable,
    }
    return (_attach_trainer if is_trainer else _attach_accelerator)(trainer, store, name, options)


def _is_instance(value: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _attach_trainer(trainer: Any, store: Store, name: str, options: dict[str, Any]) -> Checkpoints:
    require_version("transformers", "accelerate", "torch")
    require_hooks("transformers", _TRAINING_HOOKS)
    from casstore.integrations._transformers.ranks import SharedRun
    from casstore.integrations._transformers.retention import FolderCheckpoints
    from casstore.integrations._transformers.trainer import REPLACED_UNDER_FSDP, StoreCallback

    if is_overridden(trainer, "_save_checkpoint"):
        raise ValueError("this trainer is attached already: call attach only once")
    arguments = trainer.args
    _refuse_other_ways_to_save(trainer)
    if is_sharded := _uses_fsdp2(trainer.accelerator):
        require_hooks("transformers", _SHARDED_TRAINING_HOOKS)
        _refuse_own_methods(trainer, REPLACED_UNDER_FSDP)
    metric = arguments.metric_for_best_model
    run = FolderCheckpoints(
        store,
        name,
        limit=arguments.save_total_limit,
        is_sharded=is_sharded,
        metric=metric and f"eval_{metric.removeprefix('eval_')}",
        mode="max" if arguments.greater_is_better else "min",
        **options,
    )
    is_saver = arguments.process_index == 0 if is_sharded else arguments.should_save
    StoreCallback(trainer, SharedRun(store, run, is_saver=is_saver))
    return run


def _attach_accelerator(
    accelerator: Any, store: Store, name: str, options: dict[str, Any]
) -> Checkpoints:
    require_version("accelerate", "torch")
    require_hooks("accelerate", _ACCELERATOR_HOOKS)
    from casstore.integrations._transformers.accelerator import AttachedAccelerator
    from casstore.integrations._transformers.ranks import SharedRun
    from casstore.integrations._transformers.retention import FolderCheckpoints

    if is_overridden(accelerator, "save_state"):
        raise ValueError("this accelerator is attached already: call attach only once")
    if (kind := accelerator.distributed_type.value) in ("DEEPSPEED", "MEGATRON_LM", "XLA"):
        raise _bypass_error({"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron"}.get(kind, kind))
    project, is_sharded = accelerator.project_configuration, _uses_fsdp2(accelerator)
    if is_sharded:
        _refuse_own_methods(accelerator, ("save_state", "load_state"))
    is_automatic = project.automatic_checkpoint_naming
    run = FolderCheckpoints(
        store,
        name,
        limit=project.total_limit if is_automatic else None,
        is_sharded=is_sharded,
        replaces_folders=not is_automatic,
        **options,
    )
    on_each_node = project.save_on_each_node and not is_sharded
    is_saver = accelerator.is_local_main_process if on_each_node else accelerator.is_main_process
    AttachedAccelerator(accelerator, SharedRun(store, run, is_saver=is_saver))
    return run


def _uses_fsdp2(accelerator: Any) -> bool:
    """Return whether FSDP2 shards the model. Raise for the ways to shard that are not supported."""
    if accelerator.is_fsdp2:
        return True
    if accelerator.distributed_type.value == "FSDP":
        raise _bypass_error("FSDP1", "set the FSDP version to 2")
    if getattr(accelerator.parallelism_config, "tp_enabled", False):
        raise _bypass_error("tensor parallelism and no FSDP2")
    return False


def _refuse_own_methods(trainer: Any, methods: tuple[str, ...]) -> None:
    for method in methods:
        if not is_from(getattr(trainer, method), "transformers", "accelerate"):
            raise ValueError(
                f"{type(trainer).__name__} overrides {method}, which casstore must replace under "
                "FSDP: save with Checkpoints(..., distributed=True) instead"
            )


def _bypass_error(
    way: str, advice: str = "save with Checkpoints(..., distributed=True)"
) -> ValueError:
    return ValueError(
        f"with {way}, the trainer writes its own files, which would bypass casstore: {advice}"
    )


def _refuse_other_ways_to_save(trainer: Any) -> None:
    from transformers.utils.import_utils import is_sagemaker_mp_enabled, is_torch_xla_available

    # The name of this attribute depends on the version of transformers.
    sharded_at_loading = ("is_distributed_loading_by_transformers", "is_tp_enabled")
    ways = {
        "DeepSpeed": trainer.is_deepspeed_enabled or trainer.args.deepspeed,
        "a model that was sharded at loading": any(map(vars(trainer).get, sharded_at_loading)),
        "XLA": is_torch_xla_available(),
        "SageMaker's model parallelism": is_sagemaker_mp_enabled(),
    }
    for way, is_used in ways.items():
        if is_used:
            raise _bypass_error(way)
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
    require_version("transformers", "torch")
    require_hooks("transformers", _LOADING_HOOKS)
    from casstore.integrations._transformers import pretrained

    return pretrained.load(cls, store, name, options)
