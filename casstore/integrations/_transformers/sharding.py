"""Selects the FSDP2 state that stands for the files of a checkpoint without FSDP."""

from typing import Any

import torch

from casstore.checkpoints._torch import module_state, named_parameters, set_module_state
from casstore.integrations._transformers.ranks import SharedRun
from casstore.integrations._transformers.saving import named, safetensors_file


class Weights:
    """The part of a model's state dict that goes in one file: all of it, or one PEFT adapter."""

    def __init__(self, model: Any, file: str, adapter: str | None = None) -> None:
        self._model, self._file, self._state = model, file, module_state(model)
        parameters = dict(named_parameters(model))
        firsts = {id(each): name for name, each in reversed(parameters.items())}
        tied = parameters.keys() - firsts.values()
        self._keys = {key: key for key in self._state if key not in tied}  # by the key in the file
        if adapter is not None:
            self._keys = self._keys_of(adapter)

    def _keys_of(self, adapter: str) -> dict[str, str]:
        from peft import get_peft_model_state_dict

        # PEFT would gather real tensors, so let it select and rename stand-ins.
        stand_ins = {key: torch.empty(self._state[key].shape, device="meta") for key in self._keys}
        keys = {id(each): key for key, each in stand_ins.items()}
        selected = get_peft_model_state_dict(self._model, dict(stand_ins), adapter)
        if any(id(each) not in keys for each in selected.values()):
            raise ValueError(
                "this kind of adapter computes the tensors that it saves, which casstore does not "
                "support under FSDP: save with Checkpoints(..., distributed=True) from a callback"
            )
        return {name: keys[id(each)] for name, each in selected.items()}

    def _tensors(self) -> dict[str, Any]:
        return {name: self._state[key] for name, key in self._keys.items()}

    def files(self) -> dict[str, Any]:
        return named(self._file, safetensors_file(self._tensors(), {"format": "pt"}))

    def restore(self, shared: SharedRun, name: str) -> None:
        shared.restore(name, state := {self._file: self._tensors()})
        # The tensors are filled in place, but a module's hooks may have made copies.
        self._state.update({key: state[self._file][own] for own, key in self._keys.items()})
        set_module_state(self._model, self._state)


def plain_optimizer(optimizer: Any) -> Any:
    """Return the optimizer inside accelerate's wrappers."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer
