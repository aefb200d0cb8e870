"""Selects the FSDP2 state that stands for the files of a checkpoint without FSDP."""

from typing import Any

from casstore.checkpoints._torch import module_state, named_parameters


def weights_of(model: Any) -> dict[str, Any]:
    """Return the model's own tensors by name. A tied parameter has only its first name."""
    parameters = dict(named_parameters(model))
    firsts = {id(each): name for name, each in reversed(parameters.items())}
    repeated = parameters.keys() - firsts.values()
    return {key: tensor for key, tensor in module_state(model).items() if key not in repeated}


def plain_optimizer(optimizer: Any) -> Any:
    """Return the optimizer inside accelerate's wrappers."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer
