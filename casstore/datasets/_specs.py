"""What every element of a dataset looks like.

A spec is the element's tree with a `TensorSpec` for each array, where None is a dimension that
varies, and a type for each other leaf. `list` stands for any list, and `object` for anything.
"""

from typing import Any

from casstore import TensorSpec
from casstore._core import ITEM_BYTES, Branch, Extent, Node, Path, Tensor, show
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


def _mismatch(path: Path, found: Any, wanted: Any, hint: str = "") -> SpecError:
    found, wanted = (s if isinstance(s, TensorSpec) else _kind(s).__name__ for s in (found, wanted))
    return SpecError(f"{show(path, 'element')} is {found}, but the spec has {wanted}{hint}")


def _pairs(found: Any, wanted: Any, path: Path) -> list[tuple[Any, Any, Any]]:
    """The children of two containers of one kind."""
    if not isinstance(wanted, dict):
        found, wanted = dict(enumerate(found)), dict(enumerate(wanted))
    for key in found.keys() ^ wanted.keys():
        problem = "is not in the spec" if key in found else "is in the spec, but is missing"
        raise SpecError(f"{show((*path, key), 'element')} {problem}")
    return [(key, found[key], wanted[key]) for key in wanted]


def _same_rank(found: TensorSpec, wanted: TensorSpec) -> bool:
    return found.dtype == wanted.dtype and len(found.shape) == len(wanted.shape)


def require_fit(found: Any, wanted: Any, path: Path = ()) -> None:
    """Raise unless everything that fits `found` also fits `wanted`."""
    if wanted is object or found == wanted or _kind(found) is wanted:
        return
    if type(found) is not type(wanted) or isinstance(found, type):
        raise _mismatch(path, found, wanted)
    if isinstance(wanted, TensorSpec):
        dims = zip(found.shape, wanted.shape, strict=False)
        if not _same_rank(found, wanted) or any(want not in (None, dim) for dim, want in dims):
            raise _mismatch(path, found, wanted)
        return
    for key, child, wanted_child in _pairs(found, wanted, path):
        require_fit(child, wanted_child, (*path, key))


def widen(spec: Any, found: Any, path: Path = ()) -> Any:
    """Widen an inferred spec to fit `found`: in dimensions, list lengths, None, int or float."""
    if found == spec:
        return spec
    kinds = {_kind(spec), _kind(found)}
    if kinds & {object, type(None)} or kinds == {int, float}:
        return object
    if len(kinds) > 1 or (isinstance(spec, TensorSpec) and not _same_rank(found, spec)):
        raise _mismatch(path, found, spec, ": pass spec= with `object` where anything may stand")
    if isinstance(spec, TensorSpec):
        dims = [a if a == b else None for a, b in zip(spec.shape, found.shape, strict=True)]
        return TensorSpec(spec.dtype, tuple(dims))  # type: ignore[arg-type]
    if isinstance(spec, type) or isinstance(found, type):
        return _kind(spec)
    if type(spec) is list and len(spec) != len(found):
        return list
    children = {
        key: widen(own, other, (*path, key)) for key, other, own in _pairs(found, spec, path)
    }
    return children if type(spec) is dict else type(spec)(children.values())


def encode(spec: Any) -> Any:
    """Encode a spec as JSON, which also checks one that the caller gives."""
    return _encode(spec, (), Extent(spec, "spec"))


def _encode(spec: Any, path: Path, extent: Extent) -> Any:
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
        children = [_encode(child, (*path, at), extent) for at, child in enumerate(spec)]
        return [type(spec).__name__, children]
    raise TypeError(
        f"{show(path, 'spec')} is {spec!r}, but must be a container, a type such as int, "
        "or a TensorSpec such as TensorSpec('float32', (None, 3))"
    )


def decode(item: Any) -> Any:
    if isinstance(item, str):
        return _BY_NAME[item]
    if item[0] == "tensor":
        return TensorSpec(item[1], item[2])
    children = [decode(child) for child in item[1]]
    return (
        dict(zip(item[2], children, strict=True))
        if item[0] == "dict"
        else _BY_NAME[item[0]](children)
    )
