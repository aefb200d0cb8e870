"""Makes private copies of a library's functions, in which some global names have other values.

transformers, accelerate and Lightning call `torch.save` and the like directly. A copy runs their
code unchanged but reads from or writes to a store. No module or class is modified, so other callers
of the same functions are not affected.
"""

import inspect
from collections.abc import Collection, Mapping
from types import CellType, FunctionType, MethodType
from typing import Any

from casstore.integrations._hooks import names_of


class Proxy:
    """A module or class with some attributes replaced."""

    def __init__(self, target: Any, /, **attributes: Any) -> None:
        vars(self).update(attributes, _target=target)
        self.__module__ = getattr(target, "__module__", __name__)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_target"], name)

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        return self._target(*arguments, **options)


class Rebinding:
    """`names` are the new globals. The functions in `through` are copied with their caller."""

    def __init__(self, names: Mapping[str, Any], through: Collection[str] = ()) -> None:
        self._names, self._through = names, through

    def copy(self, function: Any) -> Any:
        """Return the copy of a function or a bound method."""
        if inspect.ismethod(function):
            return MethodType(self.copy(function.__func__), function.__self__)
        if not inspect.isfunction(function):
            return function
        namespace = dict(function.__globals__)
        for name in names_of(function.__code__) & namespace.keys():
            if name in self._names:
                namespace[name] = self._names[name]
            elif name in self._through and namespace[name] is not function:
                namespace[name] = self.copy(namespace[name])
        closure = function.__closure__
        if closure and (inner := getattr(function, "__wrapped__", None)):  # it has a decorator
            closure = tuple(
                CellType(self.copy(inner)) if cell.cell_contents is inner else cell
                for cell in closure
            )
        result = FunctionType(function.__code__, namespace, None, function.__defaults__, closure)
        result.__kwdefaults__ = function.__kwdefaults__
        return result


def is_from(method: Any, *modules: str) -> bool:
    """Return whether a method's code is in one of these modules or packages, and not a user's."""
    function = getattr(method, "__func__", method)
    if not inspect.isfunction(function):
        return False
    module = getattr(inspect.unwrap(function), "__globals__", {}).get("__name__", "")
    return f"{module}.".startswith(tuple(f"{each}." for each in modules))
