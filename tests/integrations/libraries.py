"""Shows that an integration leaves its libraries as it found them."""

import sys
from contextlib import contextmanager
from types import FunctionType

import torch


def _functions(packages):
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(packages)]
    members = [each for module in modules for each in list(vars(module).values())]
    classes = [each for each in members if issubclass(type(each), type)]
    return {
        (owner, name): value
        for owner in (torch, *modules, *classes)
        for name, value in list(vars(owner).items())
        if type(value) in (FunctionType, staticmethod, classmethod) or name == "safe_open"
    }


@contextmanager
def unchanged_libraries(*packages):
    """Yields a function that asserts that no function was replaced. The end asserts it too."""
    before, calls = _functions(packages), []

    def check(*_, **__):
        calls.append([key for key, value in before.items() if vars(key[0])[key[1]] is not value])

    yield check
    assert calls, "nothing was checked inside the block"
    check()
    assert not any(calls), calls
