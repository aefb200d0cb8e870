"""Overrides `save_state` and `load_state` of one Accelerator, so that they use a store."""

import os
import re
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from casstore.checkpoints._retention import metrics_in
from casstore.errors import CorruptError, NotFoundError
from casstore.integrations._hooks import assigned, override
from casstore.integrations._rebinding import is_from
from casstore.integrations._transformers import sharding
from casstore.integrations._transformers.loading import reading, temporary_folder
from casstore.integrations._transformers.ranks import SharedRun
from casstore.integrations._transformers.retention import FOLDER
from casstore.integrations._transformers.saving import (
    FolderCapture,
    named,
    torch_file,
)


class AttachedAccelerator:
    """Each wrapper receives the original method first."""

    def __init__(self, accelerator: Any, shared: SharedRun) -> None:
        self._accelerator, self._shared, self._run = accelerator, shared, shared.run
        override(accelerator, "save_state", self._save_state)
        override(accelerator, "load_state", self._load_state)
        override(accelerator, "end_training", self._end_training)

    def _save_state(
        self, original: Any, /, output_dir: Any = None, *arguments: Any, **options: Any
    ) -> str:
        accelerator, shared = self._accelerator, self._shared
        project = accelerator.project_configuration
        shared.on_writers(shared.raise_failure)
        shared.refuse_to_start_over("call load_state()")
        number, metrics = project.iteration, {}
        if output_dir is not None and not project.automatic_checkpoint_naming:
            metrics[FOLDER] = _folder_key(output_dir)
            ending = re.search(r"(?<![\d.])\d{1,18}$", metrics[FOLDER])
            number = int(ending[0]) if ending else 0
        step = max(shared.on_savers(partial(self._next_step, number)))
        with (
            TemporaryDirectory(prefix="casstore-") as folder,
            assigned(project, automatic_checkpoint_naming=False),
        ):
            capture = FolderCapture(Path(folder), copies=False)
            capture.rebinding().copy(original)(folder, *arguments, **options)
            files = capture.value()
        if project.automatic_checkpoint_naming:
            project.iteration = step + 1
        shared.save(step, files, self._sharded_files(), metrics)
        return self._run.name(step)

    def _next_step(self, number: int) -> int:
        """Never go back: the numbers of a script's folders need not rise, as in `epoch_1`."""
        latest = None if self._run._planner.is_restart_due() else self._run.latest
        return number if latest is None else max(number, latest + 1)

    def _sharded_files(self) -> dict[str, Any]:
        files: dict[str, Any] = {}
        if self._run.is_sharded:
            for index, model in enumerate(self._accelerator._models):
                files |= sharding.Weights(model, _model_file(index)).files()
            for index, optimizer in enumerate(self._accelerator._optimizers):
                file = torch_file(sharding.plain_optimizer(optimizer))
                files |= named(_optimizer_file(index), file)
        return files

    def _load_state(
        self, original: Any, /, input_dir: Any = None, *arguments: Any, **options: Any
    ) -> None:
        accelerator, shared = self._accelerator, self._shared
        shared.finish_saves()
        if (name := self._name_of(input_dir)) is None:
            original(input_dir, *arguments, **options)
            return
        shared.require_resumable(name)

        def load_model(_: Any, __: Any, model: Any, ___: Any, index: int) -> None:
            sharding.Weights(model, _model_file(index)).restore(shared, name)

        def load_optimizer(_: Any, __: Any, optimizer: Any, *rest: Any) -> None:
            state = {_optimizer_file(rest[-1]): sharding.plain_optimizer(optimizer)}
            shared.restore(name, state)

        with temporary_folder(shared.store, name) as folder:
            if not is_from(original, "accelerate"):
                folder.write_files()
            elif accelerator._load_model_state_pre_hook:  # a hook may read any model's file
                folder.write_files(lambda file: not file.startswith("optimizer"))
            names = {"load_fsdp_model": load_model, "load_fsdp_optimizer": load_optimizer}
            reading([folder], **names).copy(original)(str(folder.path), *arguments, **options)

    def _name_of(self, input_dir: Any) -> str | None:
        """Return the stored name to load, or None to let accelerate handle the argument."""
        shared, project = self._shared, self._accelerator.project_configuration
        if input_dir is None:
            if (step := shared.last_intact_step()) is not None:
                return self._run.name(step)
            folder = os.path.join(project.project_dir or "", "checkpoints")
            if project.automatic_checkpoint_naming and os.path.isdir(folder):
                return None
            raise NotFoundError(f"there is no step below {shared.prefix!r} to load")
        step = shared.on_savers(partial(self._step_saved_as, _folder_key(input_dir)))[0]
        name = os.fspath(input_dir) if step is None else self._run.name(step)
        if shared.is_stored(name):
            return str(name)
        if not os.path.isdir(os.path.expanduser(input_dir)):
            raise ValueError(
                f"{input_dir} is neither a folder nor a checkpoint in {shared.store.location}"
            )
        return None

    def _step_saved_as(self, folder: str) -> int | None:
        run, project = self._run, self._accelerator.project_configuration
        automatic = _folder_key(Path(project.project_dir or "", "checkpoints", "checkpoint_"))
        if project.automatic_checkpoint_naming and folder.removeprefix(automatic).isdecimal():
            return int(folder.removeprefix(automatic))
        infos = run._view.local.infos(run._view.listing().steps, fresh=True)
        if run._mirror is not None:
            infos |= run._mirror.infos([step for step in run.steps() if step not in infos])
        for step in sorted(infos, reverse=True):
            if (info := infos[step]) and metrics_in(info.meta).get(FOLDER) == folder:
                return step
        if None in infos.values():
            raise CorruptError(f"a step of {self._shared.prefix!r} is damaged, and may be {folder}")
        return None

    def _end_training(self, original: Any, /, *arguments: Any, **options: Any) -> Any:
        self._shared.finish_saves()
        if self._shared.is_writer:
            self._run.close()
        return original(*arguments, **options)


def _folder_key(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _model_file(index: int) -> str:
    return f"model_{index}.safetensors" if index else "model.safetensors"


def _optimizer_file(index: int) -> str:
    return f"optimizer_{index}.bin" if index else "optimizer.bin"
