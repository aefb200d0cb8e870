"""Wraps the methods of one Trainer, so that it saves and loads its checkpoints in a store."""

import json
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar
from unittest.mock import patch

from accelerate.utils import gather_object
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from casstore import BackgroundSave, Store
from casstore.errors import ConflictError, NotFoundError
from casstore.integrations._transformers.intercepting import PLACEHOLDER
from casstore.integrations._transformers.loading import VirtualFolder
from casstore.integrations._transformers.retention import BEST_STEP, TrainerCheckpoints
from casstore.integrations._transformers.saving import FolderCapture, merge_folders

T = TypeVar("T")

_STATE_FILE = "trainer_state.json"
_SAVING_METHODS = (
    "save_model",
    "_save",
    "_save_optimizer_and_scheduler",
    "_save_scaler",
    "_save_rng_state",
)


class StoreCallback(TrainerCallback):
    """Keeps a Trainer's checkpoints in a store. Each wrapper receives the original method first."""

    def __init__(self, trainer: Any, store: Store, run: TrainerCheckpoints) -> None:
        self._trainer, self._store, self._run = trainer, store, run
        self._prefix = run.name(0).removesuffix("0")
        self._saves: list[BackgroundSave] = []
        self._is_training = False
        self._resumed_best: str | None = None
        self._last_saved: int | None = None
        wrappers: dict[str, Callable[..., Any]] = {
            "train": self._train,
            "_save_checkpoint": self._save_checkpoint,
            "_load_best_model": self._load_best_model,
            "_finalize_training": self._finalize_training,
        }
        for name, wrapper in wrappers.items():
            original = getattr(trainer, name)
            setattr(trainer, name, update_wrapper(partial(wrapper, original), original))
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
        self._saves.clear()
        with ExitStack() as stack:
            if self._trainer.args.should_save:
                stack.enter_context(self._run)
            stack.enter_context(patch.object(self, "_is_training", True))
            if (name := self._name_to_resume(resume)) is not None:
                folder = stack.enter_context(self._virtual_folder(name))
                best = _pop_best(folder / _STATE_FILE)
                if best is not None and self._is_stored(best):
                    self._resumed_best = best
                elif best is not None:
                    warnings.warn(f"the best checkpoint so far, {best!r}, is missing", stacklevel=2)
                if arguments:
                    arguments = (str(folder), *arguments[1:])
                else:
                    options["resume_from_checkpoint"] = str(folder)
            return original(*arguments, **options)

    def _name_to_resume(self, resume: Any) -> str | None:
        """Return the stored name to resume from, or None to let Trainer handle the argument."""
        if resume is True:
            steps = self._on_saving_ranks(self._last_intact_step)
            if None not in steps:
                return self._run.name(min(step for step in steps if step is not None))
            folder = self._trainer.args.output_dir
            if not (os.path.isdir(folder) and get_last_checkpoint(folder)):  # type: ignore[no-untyped-call]
                raise ValueError(
                    f"No valid checkpoint found below {self._prefix!r} in {self._store.location}, "
                    f"or in output directory ({folder})"
                )
        elif resume:
            if self._is_stored(os.fspath(resume)):
                return str(os.fspath(resume))
            if not os.path.isdir(resume):
                raise ValueError(
                    f"Can't find a valid checkpoint at {resume}: it is neither a folder nor a name "
                    f"in {self._store.location}"
                )
        else:
            self._on_saving_ranks(self._refuse_to_start_over)
        return None

    def _refuse_to_start_over(self) -> None:
        if not self._run._may_go_back() and (latest := self._run.latest) is not None:
            raise ConflictError(
                f"training would start afresh, but {self._run.name(latest)!r} exists: pass "
                "resume_from_checkpoint=True to resume() the run, or attach with restart=True to "
                "abandon its steps"
            )

    def _last_intact_step(self) -> int | None:
        resumed = self._run.resume(mmap=True)
        return None if resumed is None else resumed[0]

    def _is_stored(self, name: str) -> bool:
        """Return whether the store has a name, after fetching it from the mirror if necessary."""

        def exists() -> bool:
            if (step := self._step_of(name)) is not None:
                try:
                    self._run.load(step, keys=[])
                except NotFoundError:
                    return False
            return self._store.exists(name)

        return all(self._on_saving_ranks(exists))

    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if self._resumed_best is not None:
            state.best_model_checkpoint = self._resumed_best

    def on_step_end(self, args: Any, *_: Any, **__: Any) -> None:
        if args.world_size == 1:  # several ranks must stop together, so they raise at a save
            self._raise_failure()

    def _finalize_training(self, original: Any, /, *arguments: Any, **options: Any) -> Any:
        # Wait for the saves only. Waiting for the mirror would keep other ranks in a collective.
        self._on_saving_ranks(partial(self._run._finish_saves, None))
        # Hide the folders of earlier runs. Trainer would delete them, because none is the best.
        with (
            TemporaryDirectory() as empty,
            patch.object(self._trainer, "_get_output_dir", lambda *_, **__: empty),
        ):
            output = original(*arguments, **options)
        if self._trainer.args.save_total_limit == 1 and self._best_step() is not None:
            self._on_saving_ranks(lambda: None)  # a barrier: every rank has loaded the best model
            self._run.final_best_step = self._best_step()
            self._on_saving_ranks(self._run.prune)
        return output

    def _load_best_model(self, original: Any, /) -> Any:
        state = self._trainer.state
        if not self._store.exists(state.best_model_checkpoint):
            if os.path.isdir(state.best_model_checkpoint):
                return original()
            raise NotFoundError(
                f"the best checkpoint, {state.best_model_checkpoint!r}, is not in "
                f"{self._store.location}"
            )
        with (
            self._virtual_folder(state.best_model_checkpoint) as folder,
            patch.object(state, "best_model_checkpoint", str(folder)),
        ):
            return original()

    @contextmanager
    def _virtual_folder(self, name: str) -> Iterator[Path]:
        with TemporaryDirectory(prefix="casstore-") as root:
            step = name.rpartition("/")[2]
            path = Path(root, f"checkpoint-{step if step.isdigit() else ''}")
            with VirtualFolder(self._store, name, path).active():
                yield path

    # Saving

    def _save_checkpoint(self, original: Any, /, *arguments: Any, **options: Any) -> None:
        trainer, step = self._trainer, self._trainer.state.global_step
        self._on_saving_ranks(self._raise_failure)
        files = self._capture(original, partial(original, *arguments, **options))
        shared = files
        if trainer.args.should_save:
            shared = {key: file for key, file in files.items() if key.startswith("rng_state")}
        for theirs in gather_object([shared]):
            files = merge_folders(files, theirs)
        if trainer.args.should_save:
            self._saves.append(self._run.save(step, files, self._metrics()))
        self._last_saved = step
        if not self._is_training:
            self._on_saving_ranks(self._run.close)

    def _capture(self, original: Any, save: Callable[[], object]) -> dict[str, Any]:
        """Run Trainer's saving code in a temporary folder, and return the files as a value."""
        trainer = self._trainer
        state, best = trainer.state, trainer.state.best_model_checkpoint
        if self._last_saved is not None and self._last_saved == state.best_global_step:
            best = self._run.name(self._last_saved)  # it may have been evaluated after its save
        output_dir = trainer.args.output_dir
        with _temporary_output_dir(Path(output_dir)) as temporary:
            folder = temporary / f"checkpoint-{state.global_step}"
            # Trainer records a step as the best only if this rank sees its folder.
            if not trainer.args.should_save:
                folder.mkdir()
            # Custom code may change the weights only during the save, such as to an average.
            capture = FolderCapture(folder, copies=not self._uses_default_saving(original))
            try:
                with capture.active(), patch.object(trainer.args, "output_dir", str(temporary)):
                    save()
            finally:
                is_best = state.best_model_checkpoint == str(folder)
                state.best_model_checkpoint = self._run.name(state.global_step) if is_best else best
            if (folder / _STATE_FILE).exists():
                _update_json(
                    folder / _STATE_FILE, best_model_checkpoint=state.best_model_checkpoint
                )
            if (folder / "training_args.json").exists():
                _update_json(folder / "training_args.json", output_dir=output_dir)
            files = capture.value()
            shutil.rmtree(folder, ignore_errors=True)
        return files

    def _uses_default_saving(self, save_checkpoint: Any) -> bool:
        trainer = self._trainer
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        methods = [save_checkpoint, *(getattr(trainer, name, None) for name in _SAVING_METHODS)]
        methods.append(getattr(model, "save_pretrained", None))
        modules = (
            getattr(method, "__globals__", {}).get("__name__", "") for method in methods if method
        )
        return all(module.startswith(("transformers.", "peft.")) for module in modules)

    def _best_step(self) -> int | None:
        return self._step_of(self._trainer.state.best_model_checkpoint or "")

    def _step_of(self, name: str) -> int | None:
        rest = name.removeprefix(self._prefix)
        return int(rest) if rest != name and rest.isdecimal() else None

    def _metrics(self) -> dict[str, Any]:
        state, metrics = self._trainer.state, dict[str, Any]()
        for entry in state.log_history:
            if entry.get("step") == state.global_step:
                metrics |= {k: v for k, v in entry.items() if type(v) in (int, float)}
        metrics.pop("step", None)
        return metrics if (best := self._best_step()) is None else metrics | {BEST_STEP: best}

    def _raise_failure(self) -> None:
        while self._saves and self._saves[0].done():
            self._saves.pop(0).result()

    def _on_saving_ranks(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on the ranks that save. Every rank returns all results, or raises an error."""
        outcomes: list[tuple[Any, Exception | None]] = []
        if self._trainer.args.should_save:
            try:
                outcomes.append((work(), None))
            except Exception as error:
                outcomes.append((None, error))
        gathered = gather_object(outcomes)
        for _, failure in (*outcomes, *gathered):  # this rank's error first: it has a traceback
            if failure is not None:
                raise failure
        return [result for result, _ in gathered]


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
