"""Overrides the methods of one Trainer, so that it saves and loads its checkpoints in a store."""

import json
import os
import re
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from casstore.errors import NotFoundError
from casstore.integrations._hooks import assigned, override
from casstore.integrations._rebinding import Rebinding, is_from
from casstore.integrations._transformers import sharding
from casstore.integrations._transformers.loading import reading, temporary_folder
from casstore.integrations._transformers.ranks import SharedRun
from casstore.integrations._transformers.retention import BEST_STEP, is_for_resuming
from casstore.integrations._transformers.saving import (
    PLACEHOLDER,
    FolderCapture,
    named,
    torch_file,
)

_STATE_FILE, _OPTIMIZER_FILE = "trainer_state.json", "optimizer.pt"
_WRITERS = ("_save", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")
_WEIGHT_FILES = r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)"
_RESUME_READERS = {  # Trainer's methods, and the files that each one reads
    "_load_from_checkpoint": _WEIGHT_FILES,
    "_load_optimizer_and_scheduler": r"(optimizer|scheduler)\.pt",
    "_load_scaler": r"scaler\.pt",
    "_load_rng_state": r"rng_state.*",
}
REPLACED_UNDER_FSDP = (
    *("save_model", "_save", "_save_optimizer_and_scheduler"),
    *("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_best_model"),
)
_FINAL_METRICS = {"train_loss", "train_runtime", "total_flos"}


class StoreCallback(TrainerCallback):
    """Keeps a Trainer's checkpoints in a store. Each wrapper receives the original method first."""

    def __init__(self, trainer: Any, shared: SharedRun) -> None:
        self._trainer, self._shared, self._run = trainer, shared, shared.run
        self._training: ExitStack | None = None  # it is closed when `train` returns
        self._resumed_best: str | None = None
        self._last_saved: int | None = None
        if self._run.is_sharded:
            self._sharded_weights()  # raise now what the first save would raise
        override(trainer, "train", self._train)
        override(trainer, "log", self._log)
        override(trainer, "_save_checkpoint", self._save_checkpoint)
        override(trainer, "_load_best_model", self._load_best_model)
        trainer.add_callback(self)

    # Training

    def _train(self, original: Any, /, *arguments: Any, **options: Any) -> Any:
        if options.get("trial", arguments[1] if len(arguments) > 1 else None) is not None:
            raise ValueError(
                "the trials of a hyperparameter search would overwrite each other's checkpoints: "
                "search with a Trainer that is not attached"
            )
        resume = arguments[0] if arguments else options.get("resume_from_checkpoint")
        self._run.final_best_step = self._resumed_best = self._last_saved = None
        self._shared.forget_saves()
        with ExitStack() as stack, assigned(self, _training=stack):
            if self._shared.is_writer:
                stack.enter_context(self._run)
            if (name := self._name_to_resume(resume)) is not None:
                folder = self._prepare_resume(name, stack)
                if arguments:
                    arguments = (folder, *arguments[1:])
                else:
                    options["resume_from_checkpoint"] = folder
            output = original(*arguments, **options)
            if self._trainer.args.save_total_limit == 1 and self._best_step() is not None:
                self._shared.on_savers(lambda: None)  # every rank has loaded the best model
                self._run.final_best_step = self._best_step()
                self._shared.on_writers(self._run.prune)
            return output

    def _name_to_resume(self, resume: Any) -> str | None:
        """Return the stored name to resume from, or None to let Trainer handle the argument."""
        shared = self._shared
        if resume is True:
            if (step := shared.last_intact_step()) is not None:
                return self._run.name(step)
            folder = self._trainer.args.output_dir
            if not (os.path.isdir(folder) and get_last_checkpoint(folder)):  # type: ignore[no-untyped-call]
                raise ValueError(
                    f"No valid checkpoint found below {shared.prefix!r} in "
                    f"{shared.store.location}, or in output directory ({folder})"
                )
        elif resume:
            if shared.is_stored(name := str(os.fspath(resume))):
                shared.require_resumable(name)
                return name
            if not os.path.isdir(resume):
                raise ValueError(
                    f"Can't find a valid checkpoint at {resume}: it is neither a folder nor a name "
                    f"in {shared.store.location}"
                )
        else:
            shared.refuse_to_start_over("pass resume_from_checkpoint=True")
        return None

    def _prepare_resume(self, name: str, stack: ExitStack) -> str:
        """Return the folder to resume from. Trainer can read it until `stack` is closed."""
        folder = stack.enter_context(self._stored_folder(name))
        if self._run.is_sharded:
            stack.enter_context(
                assigned(self._trainer, _load_from_checkpoint=partial(self._load_shards, name))
            )
        best = _pop_best(folder / _STATE_FILE)
        if best is not None and self._shared.is_stored(best):
            self._resumed_best = best
        elif best is not None:
            warnings.warn(f"the best checkpoint so far, {best!r}, is missing", stacklevel=3)
        return str(folder)

    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if self._resumed_best is not None:
            state.best_model_checkpoint = self._resumed_best

    def on_step_end(self, args: Any, *_: Any, **__: Any) -> None:
        if args.world_size == 1:  # several ranks must stop together, so they raise at a save
            self._shared.raise_failure()

    def _log(self, original: Any, /, logs: Any, *arguments: Any, **options: Any) -> Any:
        # These metrics are the one sign of the end of training that all versions give.
        if self._training is not None and logs.keys() >= _FINAL_METRICS:
            self._shared.finish_saves()
            # Hide the folders of earlier runs. Trainer would delete them, because none is the best.
            empty = self._training.enter_context(TemporaryDirectory())
            hiding = assigned(self._trainer, _get_output_dir=lambda *_, **__: empty)
            self._training.enter_context(hiding)
        return original(logs, *arguments, **options)

    # Loading

    def _load_best_model(self, original: Any, /) -> Any:
        state, store = self._trainer.state, self._shared.store
        self._shared.finish_saves()
        if not store.exists(name := state.best_model_checkpoint):
            if os.path.isdir(name):
                return original()
            raise NotFoundError(f"the best checkpoint, {name!r}, is not in {store.location}")
        if self._run.is_sharded:
            return self._load_shards(name)
        with temporary_folder(store, name) as folder:
            is_default = is_from(original, "transformers")
            folder.write_files(
                lambda file: not (is_for_resuming(file) or (is_default and _is_weights(file)))
            )
            with assigned(state, best_model_checkpoint=str(folder.path)):
                return reading([folder]).copy(original)()

    @contextmanager
    def _stored_folder(self, name: str) -> Iterator[Path]:
        """Yield a step's folder. The files that Trainer's own methods read stay in the store."""
        with temporary_folder(self._shared.store, name) as folder:
            rebinding = reading([folder], load_fsdp_optimizer=partial(self._load_optimizer, name))
            copies = _copies_of(self._trainer, _RESUME_READERS, rebinding)
            stored = re.compile("|".join(f"({_RESUME_READERS[method]})" for method in copies))
            if self._run.is_sharded:
                stored = re.compile(rf"{stored.pattern}|adapter_model\..*")
            folder.write_files(lambda file: not stored.fullmatch(file))
            with assigned(self._trainer, **copies):
                yield folder.path

    def _load_shards(self, name: str, *_: Any) -> None:
        self._sharded_weights().restore(self._shared, name)

    def _load_optimizer(self, name: str, *_: Any, **__: Any) -> None:
        optimizer = sharding.plain_optimizer(self._trainer.optimizer)
        self._shared.restore(name, {_OPTIMIZER_FILE: optimizer})

    # Saving

    def _save_checkpoint(self, original: Any, /, *arguments: Any, **options: Any) -> None:
        step, shared = self._trainer.state.global_step, self._shared
        shared.on_writers(shared.raise_failure)
        files = self._capture(original, partial(original, *arguments, **options))
        shared.save(step, files, self._sharded_files(), self._metrics())
        self._last_saved = step
        if self._training is None:
            shared.on_writers(self._run.close)

    def _capture(self, original: Any, save: Callable[[], object]) -> dict[str, Any]:
        """Run Trainer's saving code in a temporary folder, and return the files as a value."""
        trainer = self._trainer
        state, best = trainer.state, trainer.state.best_model_checkpoint
        if self._last_saved is not None and self._last_saved == state.best_global_step:
            best = self._run.name(self._last_saved)  # it may have been evaluated after its save
        with _temporary_output_dir(Path(trainer.args.output_dir)) as temporary:
            folder = temporary / f"checkpoint-{state.global_step}"
            # Trainer records a step as the best only if this rank sees its folder.
            if not trainer.args.should_save:
                folder.mkdir()
            # Custom code may change the weights only during the save, such as to an average.
            capture = FolderCapture(folder, copies=not self._uses_default_saving(original))
            try:
                with self._capturing(capture), assigned(trainer.args, output_dir=str(temporary)):
                    save()
            finally:
                is_best = state.best_model_checkpoint == str(folder)
                state.best_model_checkpoint = self._run.name(state.global_step) if is_best else best
            if (folder / _STATE_FILE).exists():
                _update_json(
                    folder / _STATE_FILE, best_model_checkpoint=state.best_model_checkpoint
                )
            if (pickled := folder / "training_args.bin").exists():
                pickled.unlink()
                settings = json.dumps(trainer.args.to_dict(), indent=2, default=str)
                pickled.with_suffix(".json").write_text(settings)
            files = capture.value()
            shutil.rmtree(folder, ignore_errors=True)
        return files

    @contextmanager
    def _capturing(self, capture: FolderCapture) -> Iterator[None]:
        trainer, rebinding = self._trainer, capture.rebinding()
        methods = _copies_of(trainer, _WRITERS, rebinding)
        if self._run.is_sharded:
            methods["save_model"] = self._save_all_but_weights
        model = self._model()
        with (
            assigned(trainer, **methods),
            assigned(model, **_copies_of(model, ["save_pretrained"], rebinding)),
        ):
            yield

    def _model(self) -> Any:
        return self._trainer.accelerator.unwrap_model(self._trainer.model, keep_torch_compile=False)

    def _uses_default_saving(self, save_checkpoint: Any) -> bool:
        methods = [getattr(self._trainer, name) for name in ("save_model", *_WRITERS)]
        methods += [save_checkpoint, getattr(self._model(), "save_pretrained", None)]
        return all(is_from(method, "transformers", "peft") for method in methods if method)

    def _save_all_but_weights(self, folder: str, **_: Any) -> None:
        """Replace `save_model`, which would gather the weights on one rank."""
        trainer, model = self._trainer, self._model()
        if not trainer.args.should_save:
            return
        os.makedirs(folder, exist_ok=True)
        Path(folder, "training_args.bin").touch()
        parts = [trainer.processing_class]
        if (adapter := _active_adapter(model)) is not None:
            parts.append(model.peft_config[adapter])
        elif hasattr(model, "save_pretrained"):
            model.config.architectures = [type(model).__name__.removeprefix("FSDP")]
            parts += [model.config, model.generation_config if model.can_generate() else None]
        for part in parts:
            if part is not None:
                part.save_pretrained(folder)

    def _sharded_weights(self) -> sharding.Weights:
        adapter = _active_adapter(model := self._model())
        file = "model.safetensors" if adapter is None else "adapter_model.safetensors"
        return sharding.Weights(model, file, adapter)

    def _sharded_files(self) -> dict[str, Any]:
        if not self._run.is_sharded:
            return {}
        files = self._sharded_weights().files()
        if not self._trainer.args.save_only_model:
            optimizer = sharding.plain_optimizer(self._trainer.optimizer)
            files |= named(_OPTIMIZER_FILE, torch_file(optimizer))
        return files

    def _best_step(self) -> int | None:
        return self._shared.step_of(self._trainer.state.best_model_checkpoint or "")

    def _metrics(self) -> dict[str, Any]:
        state, metrics = self._trainer.state, dict[str, Any]()
        for entry in state.log_history:
            if entry.get("step") == state.global_step:
                metrics |= {k: v for k, v in entry.items() if type(v) in (int, float)}
        metrics.pop("step", None)
        return metrics if (best := self._best_step()) is None else metrics | {BEST_STEP: best}


def _copies_of(owner: Any, names: Iterable[str], rebinding: Rebinding) -> dict[str, Any]:
    """Copy those of an object's methods that no subclass has overridden."""
    methods = {name: getattr(owner, name, None) for name in names}
    return {
        name: rebinding.copy(method)
        for name, method in methods.items()
        if is_from(method, "transformers.trainer", "transformers.modeling_utils", "peft")
    }


def _is_weights(file: str) -> bool:
    return re.fullmatch(_WEIGHT_FILES, file) is not None


def _active_adapter(model: Any) -> str | None:
    return (
        model.active_adapter if is_from(getattr(model, "save_pretrained", None), "peft") else None
    )


@contextmanager
def _temporary_output_dir(output_dir: Path) -> Iterator[Path]:
    """Yield a temporary folder with symlinks to everything in `output_dir` but its checkpoints.

    Afterwards, copy the new files from that folder to `output_dir`.
    """
    output_dir = output_dir.resolve()
    with TemporaryDirectory(prefix="casstore-") as root:
        temporary = Path(root, output_dir.name or "output")
        temporary.mkdir()
        for path in output_dir.iterdir() if output_dir.is_dir() else ():
            if not path.name.startswith("checkpoint-"):
                (temporary / path.name).symlink_to(path)
        yield temporary
        for path in temporary.iterdir():
            if not path.is_symlink():
                _refuse_placeholders(path)
                output_dir.mkdir(parents=True, exist_ok=True)
                if path.is_dir():
                    shutil.copytree(path, output_dir / path.name, dirs_exist_ok=True)
                else:
                    shutil.copy(path, output_dir)


def _refuse_placeholders(path: Path) -> None:
    for file_path in filter(Path.is_file, (path, *path.rglob("*"))):
        with file_path.open("rb") as file:
            if file.read(len(PLACEHOLDER)) == PLACEHOLDER:
                raise RuntimeError(
                    f"the Trainer copied {file_path.name} out of a checkpoint's folder, but that "
                    "file is only a placeholder: use save_model or store.copy for a second copy"
                )


def _update_json(path: Path, **changes: Any) -> None:
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes, indent=2) + "\n")


def _pop_best(path: Path) -> str | None:
    """Remove and return a state's best checkpoint, unless it is a folder as Trainer expects."""
    best = json.loads(path.read_bytes()).get("best_model_checkpoint") if path.exists() else None
    if best is None or os.path.isdir(best):
        return None
    _update_json(path, best_model_checkpoint=None)
    return str(best)
