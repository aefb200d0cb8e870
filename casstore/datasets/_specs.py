"""Specs, which describe the structure that all elements of a dataset share.

A spec is the element's tree with a `TensorSpec` for each array and a type for each other leaf. A
dimension that varies is None. `list` matches any list, and `object` matches anything.
"""

from typing import Any

from casstore import TensorSpec
from casstore._core import ITEM_BYTES, Branch, Node, Path, SizeGuard, Tensor, format_path
from casstore.datasets._errors import SpecError

_TYPES = (bool, int, float, str, bytes, list, tuple, dict, object, type(None))
_BY_NAME: dict[str, Any] = {kind.__name__: kind for kind in _TYPES}
_SCALARS = {"str": str, "bytes": bytes}


def spec_of(node: Node) -> Any:
    if isinstance(node, Tensor):
        return node.spec if node.is_array else bytes
    if dtype := getattr(node, "dtype", None):  # a NumPy scalar
        return _SCALARS.get(dtype) or TensorSpec(dtype, ())
    if not isinstance(node, Branch):
        return type(node)
    if node.kind == "object":
        return object
    if node.is_mapping:
        return {key: spec_of(child) for key, child in node.children.items()}
    if node.kind != "tuple" and not any(
        isinstance(c, Tensor | Branch) for c in node.children.values()
    ):
        return list if node.kind == "list" else tuple
    children = [spec_of(child) for child in node.children.values()]
    return children if node.kind == "list" else tuple(children)


def _kind(spec: Any) -> type:
    return spec if isinstance(spec, type) else type(spec)


def _mismatch(path: Path, actual: Any, wanted: Any, hint: str = "") -> SpecError:
    actual, wanted = (
        s if isinstance(s, TensorSpec) else _kind(s).__name__ for s in (actual, wanted)
    )
    return SpecError(f"{format_path(path, 'element')} is {actual}, but the spec has {wanted}{hint}")


def _paired_children(actual: Any, wanted: Any, path: Path) -> list[tuple[Any, Any, Any]]:
    """Return (key, actual child, wanted child) for two containers. Raise if their keys differ."""
    if not isinstance(wanted, dict):
        actual, wanted = dict(enumerate(actual)), dict(enumerate(wanted))
    for key in actual.keys() ^ wanted.keys():
        problem = "is not in the spec" if key in actual else "is in the spec, but is missing"
        raise SpecError(f"{format_path((*path, key), 'element')} {problem}")
    return [(key, actual[key], wanted[key]) for key in wanted]


def _same_dtype_and_rank(actual: TensorSpec, wanted: TensorSpec) -> bool:
    return actual.dtype == wanted.dtype and len(actual.shape) == len(wanted.shape)


def require_fit(actual: Any, wanted: Any, path: Path = ()) -> None:
    """Raise `SpecError` unless every element that fits `actual` also fits `wanted`."""
    if wanted is object or actual == wanted or _kind(actual) is wanted:
        return
    if type(actual) is not type(wanted) or isinstance(actual, type):
        raise _mismatch(path, actual, wanted)
    if isinstance(wanted, TensorSpec):
        dims = zip(actual.shape, wanted.shape, strict=False)
        if not _same_dtype_and_rank(actual, wanted) or any(
            want not in (None, dim) for dim, want in dims
        ):
            raise _mismatch(path, actual, wanted)
        return
    for key, child, wanted_child in _paired_children(actual, wanted, path):
        require_fit(child, wanted_child, (*path, key))


def widen(spec: Any, actual: Any, path: Path = ()) -> Any:
    """Return an inferred spec, widened so that `actual` fits it too.

    Dimensions and list lengths may differ, any leaf may be None, and int may mix with float.
    Any other difference raises `SpecError`.
    """
    if actual == spec:
        return spec
    kinds = {_kind(spec), _kind(actual)}
    if kinds & {object, type(None)} or kinds == {int, float}:
        return object
    if len(kinds) > 1 or (isinstance(spec, TensorSpec) and not _same_dtype_and_rank(actual, spec)):
        raise _mismatch(path, actual, spec, ": to allow both, use `object` in spec=")
    if isinstance(spec, TensorSpec):
        dims = [a if a == b else None for a, b in zip(spec.shape, actual.shape, strict=True)]
        return TensorSpec(spec.dtype, tuple(dims))  # type: ignore[arg-type]
    if isinstance(spec, type) or isinstance(actual, type):
        return _kind(spec)
    if type(spec) is list and len(spec) != len(actual):
        return list
    children = {
        key: widen(own, other, (*path, key))
        for key, other, own in _paired_children(actual, spec, path)
    }
    return children if type(spec) is dict else type(spec)(children.values())


def encode(spec: Any) -> Any:
    """Encode a spec as JSON data. Raise `TypeError` if it is not a valid spec."""
    return _encode(spec, (), SizeGuard(spec, "spec"))


def _encode(spec: Any, path: Path, extent: SizeGuard) -> Any:
    if isinstance(spec, dict | list | tuple):
        extent.enter(path, len(spec))
    if isinstance(spec, type) and spec in _TYPES:
        return spec.__name__
    if isinstance(spec, TensorSpec):
        is_shape = all(dim is None or (type(dim) is int and dim >= 0) for dim in spec.shape)
        if isinstance(spec.dtype, str) and spec.dtype in ITEM_BYTES and is_shape:
            return ["tensor", spec.dtype, list(spec.shape)]
    elif isinstance(spec, dict) and all(type(key) in (str, int) for key in spec):
        children = [_encode(child, (*path, key), extent) for key, child in spec.items()]
        return ["dict", children, list(spec)]
    elif type(spec) in (list, tuple):
        children = [_encode(child, (*path, index), extent) for index, child in enumerate(spec)]
        return [type(spec).__name__, children]
    raise TypeError(
        f"{format_path(path, 'spec')} is {spec!r}, but must be a container, a type such as int, "
        "or a TensorSpec such as TensorSpec('float32', (None, 3))"
    )


def decode(item: Any) -> Any:
    if isinstance(item, str):
        return _BY_NAME[item]
    if item[0] == "tensor":
        return TensorSpec(item[1], item[2])
    children = [decode(child) for child in item[1]]
    if item[0] == "dict":
        return dict(zip(item[2], children, strict=True))
    return _BY_NAME[item[0]](children)
