"""The stored step that an inference engine serves, and the move from one step to another."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any, Self

import torch

from casstore import Store
from casstore.errors import ConflictError, MismatchError, UnsupportedValueError
from casstore.integrations._vllm.staging import StagingFile, batches_of
from casstore.integrations._vllm.workers import Workers
from casstore.interop._model_config import FLOATS
from casstore.interop._models import StoredModel, open_model
from casstore.interop._step_names import resolve_name
from casstore.store import Key

_TIES = "tie_word_embeddings"


@dataclass(frozen=True)
class Options:
    store: str
    name: str
    key: Key | None = None
    staging_dir: str | None = None

    @classmethod
    def parse(cls, given: object) -> Self:
        """Check the JSON object that the user passed to vLLM."""
        known = {field.name for field in fields(cls)}
        if not (isinstance(given, dict) and {"store", "name"} <= given.keys() <= known):
            raise ValueError(
                'casstore needs a store and a name, as in {"store": "s3://bucket/runs", "name": '
                f'"run1/300"}}, and also takes "key" and "staging_dir". It got {given!r}'
            )
        for option in ("store", "name", "staging_dir"):
            if not isinstance(value := given.get(option, ""), str | os.PathLike):
                raise TypeError(f"casstore's option {option} must be a string, not {value!r}")
        key = tuple(key) if isinstance(key := given.get("key"), list) else key
        return cls(given["store"], given["name"], key, given.get("staging_dir"))


def name_in(update: dict[str, Any]) -> str:
    if update.keys() != {"name"} or not isinstance(name := update["name"], str):
        raise ValueError(f'an update names a step, as in {{"name": "run1/400"}}, not {update!r}')
    return name


class ServedModel:
    """One worker's view of the step that is being served. `config` is the engine's config.json.

    The constructor and `advance` are collective. With `staged`, the first step goes through the
    staging file too, so that the next one needs only its patches.
    """

    def __init__(
        self, options: Options, config: dict[str, Any], workers: Workers, *, staged: bool
    ) -> None:
        self.options, self._config, self._workers = options, config, workers
        self._model = self._open_everywhere(options.name, None)
        self._staging: StagingFile | None = None
        if staged:
            self._stage(self._model)

    @property
    def name(self) -> str:
        return self._model.name

    @cached_property
    def _store(self) -> Store:
        return Store(self.options.store, read_only=True)

    def advance(self, name: str) -> None:
        """Fetch and verify a step, which `weights` then yields.

        If this fails on any worker, it raises on all of them, and `weights` yields the old step.
        """
        self._stage(model := self._open_everywhere(name, self._model))
        self._model = model

    def _stage(self, model: StoredModel) -> None:
        if self._staging is None:
            self._staging = StagingFile(self.options.staging_dir, self._workers)
        self._workers.run(partial(self._staging.update, model))

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield each verified weight in memory of its own, because the engine may keep some."""
        model = self._model
        if self._staging is not None:
            yield from self._staging.read(model)
            return
        for names in batches_of(model):
            loaded = model.load(names, framework="torch")
            yield from ((name, loaded.pop(name).detach()) for name in names)

    def close(self) -> None:
        """Free the staging file. The next `advance` fetches its step whole."""
        if self._staging is not None:
            self._staging.close()
            self._staging = None

    def _open_everywhere(self, name: str, running: StoredModel | None) -> StoredModel:
        """Open the same version on all workers, although `RUN/latest` may move meanwhile."""
        opened: list[StoredModel] = []

        def open_step() -> str:
            opened.append(open_model(self._store, step, self.options.key, self._config))
            _check_config(opened[0], self._config)
            if running is not None:
                _check_shapes(opened[0], running)
            return opened[0].snapshot.version

        step, *_ = self._workers.run(lambda: resolve_name(self._store, name))
        if len(set(self._workers.run(open_step))) > 1:
            raise ConflictError(f"the workers found different versions of {step!r}: try again")
        return opened[0]


def _check_config(model: StoredModel, config: dict[str, Any]) -> None:
    """Refuse what the engine would load without an error, but wrongly."""
    if model.is_adapter:
        raise UnsupportedValueError(
            f"{model.name!r} is a PEFT adapter: export it with `casstore export --model`, "
            "and pass that folder to --lora-modules"
        )
    if config.get(_TIES) and not (model.config or {}).get(_TIES):
        raise MismatchError(
            f"vLLM's config ties the output head to the embedding, but in {model.name!r} they "
            f"""differ: start vLLM with --hf-overrides '{{"{_TIES}": false}}'"""
        )


def _check_shapes(model: StoredModel, running: StoredModel) -> None:
    """Refuse what the engine would reject only after it has overwritten some weights."""
    old, new = _shapes_of(running), _shapes_of(model)
    if key := next((key for key in old | new if old.get(key) != new.get(key)), None):
        raise MismatchError(
            f"{model.name!r} does not fit the running model: its {key} is "
            f"{new.get(key, 'missing')}, but {old.get(key, 'missing')} in {running.name!r}"
        )


def _shapes_of(model: StoredModel) -> dict[str, str]:
    """Describe what must stay the same in each weight. The engine casts between wide floats."""
    specs = {name: node.spec for name, node in model.weights.items()}
    return {
        name: f"{'float' if spec.dtype in FLOATS else spec.dtype}{list(spec.shape)}"
        for name, spec in specs.items()
    }
