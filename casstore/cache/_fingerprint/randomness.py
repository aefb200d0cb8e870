"""Notices draws from the random generators that a transform can reach without holding them."""

import functools
import pickle
import random
import sys
from collections.abc import Collection
from typing import Any

import numpy as np

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


def is_generator(value: Any) -> bool:
    return isinstance(value, _GENERATORS)


@functools.lru_cache(maxsize=1024)
def generators_of(cls: type) -> list[Any]:
    """The generators that all objects of a class share, as MONAI's transforms do."""
    return [
        member for base in cls.__mro__ for member in vars(base).values() if is_generator(member)
    ]


def random_state(classes: Collection[type], seeded: Collection[str]) -> dict[str, Any]:
    """The state of the classes' generators, and of the global ones of packages not `seeded`."""
    state: dict[str, Any] = {"random": random.getstate()}
    state["numpy"] = pickle.dumps(np.random.get_state(legacy=False))
    if (torch := sys.modules.get("torch")) is not None:
        state["torch"] = _bytes_of(torch.default_generator)
        for at, generator in enumerate(
            torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        ):
            state[f"torch {at}"] = _bytes_of(generator)
    for cls in classes:
        for at, each in enumerate(generators_of(cls)):
            if not isinstance(each, random.SystemRandom):
                state[f"{cls.__qualname__} {at}"] = pickle.dumps(each)
    return {name: each for name, each in state.items() if name.partition(" ")[0] not in seeded}


def has_drawn(before: dict[str, Any], after: dict[str, Any]) -> bool:
    if "torch" in after and "torch" not in before:  # it has been imported meanwhile
        torch = sys.modules["torch"]
        before = {**before, "torch": _bytes_of(torch.Generator().manual_seed(torch.initial_seed()))}
    return not before.items() <= after.items()


def _bytes_of(generator: Any) -> bytes:
    return bytes(generator.get_state().numpy())
