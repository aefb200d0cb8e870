"""Detects whether a transform draws from a global or class-level random generator."""

import functools
import pickle
import random
import sys
from collections.abc import Collection
from typing import Any

import numpy as np

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


def is_random_generator(value: Any) -> bool:
    return isinstance(value, _GENERATORS)


@functools.lru_cache(maxsize=1024)
def class_generators(cls: type) -> list[Any]:
    """Return the generators that are attributes of a class, as in MONAI's transforms."""
    return [
        member
        for base in cls.__mro__
        for member in vars(base).values()
        if is_random_generator(member)
    ]


def random_state(classes: Collection[type], seeded: Collection[str]) -> dict[str, Any]:
    """Return the states of the classes' generators, and of the global ones not in `seeded`."""
    state: dict[str, Any] = {"random": random.getstate()}
    state["numpy"] = pickle.dumps(np.random.get_state(legacy=False))
    if (torch := sys.modules.get("torch")) is not None:
        state["torch"] = _bytes_of(torch.default_generator)
        cuda_generators = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        for index, generator in enumerate(cuda_generators):
            state[f"torch {index}"] = _bytes_of(generator)
    for cls in classes:
        for index, generator in enumerate(class_generators(cls)):
            if not isinstance(generator, random.SystemRandom):
                state[f"{cls.__qualname__} {index}"] = pickle.dumps(generator)
    return {name: value for name, value in state.items() if name.partition(" ")[0] not in seeded}


def has_drawn(before: dict[str, Any], after: dict[str, Any]) -> bool:
    if "torch" in after and "torch" not in before:  # the transform imported torch
        torch = sys.modules["torch"]
        before = {**before, "torch": _bytes_of(torch.Generator().manual_seed(torch.initial_seed()))}
    return not before.items() <= after.items()


def _bytes_of(generator: Any) -> bytes:
    return bytes(generator.get_state().numpy())
