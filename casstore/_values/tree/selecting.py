"""Applies `keys=` and `slices=` to a stored tree."""

from casstore._format.dtypes import TensorSpec
from casstore._format.slices import Selection
from casstore._format.tree import (
    BYTES,
    Branch,
    Node,
    Path,
    Segment,
    Tensor,
    format_path,
    key_of,
    node_at,
)
from casstore._values.tree.requests import Request


class SelectedParts:
    """The parts of a stored tree that a request selects.

    The constructor raises if a key does not exist or a slice does not fit.
    """

    def __init__(self, name: str, root: Node, request: Request) -> None:
        self.name = name
        self._keys = None if request.keys is None else set(request.keys)
        self._above_keys = {key[:depth] for key in request.keys or () for depth in range(len(key))}
        self._above_slices = {key[:depth] for key in request.slices for depth in range(len(key))}
        self.slices: dict[Tensor, Selection] = {}
        for key in request.keys or ():
            node_at(name, root, key)
        for key, index in request.slices.items():
            tensor = node_at(name, root, key)
            if isinstance(tensor, Branch) and (spec := tensor.spec) and "data" in tensor.children:
                # The array is stored as an object, and its data may have additional axes.
                self._select(key, spec, index)  # report errors for the shape that the user knows
                if isinstance(tensor := tensor.children["data"], Tensor):
                    whole = (slice(None),) * (len(tensor.spec.shape) - len(spec.shape))
                    index = (*(index if isinstance(index, tuple) else (index,)), *whole)
            if not isinstance(tensor, Tensor) or tensor.kind == BYTES:
                raise TypeError(
                    f"cannot slice {format_path(key)} of {name!r}: it is not an array, or not a "
                    "dense one. Pass the key of a dense array, as listed in info(name).tensors"
                )
            if not self._includes(key):
                raise ValueError(
                    f"{key_of(key)!r} is in slices=, but keys= leaves it out: add it to keys="
                )
            self.slices[tensor] = self._select(key, tensor.spec, index)

    def _select(self, key: Path, spec: TensorSpec, index: object) -> Selection:
        try:
            return Selection(spec.shape, index)
        except (IndexError, TypeError, ValueError) as error:
            error.args = (
                f"cannot slice {format_path(key)} of {self.name!r}, which is {spec}: {error}",
            )
            raise

    def children_of(self, branch: Branch, path: Path) -> dict[Segment, Node]:
        if self._keys is None:
            return branch.children
        return {key: node for key, node in branch.children.items() if self._includes((*path, key))}

    def selects_parts(self, branch: Branch, path: Path) -> bool:
        """Return whether the request selects inside the branch, instead of the whole branch."""
        if path in self._above_slices and branch.spec is not None:
            return True
        return path in self._above_keys and not self._is_within_key(path)

    def _is_within_key(self, path: Path) -> bool:
        return any(path[:depth] in (self._keys or ()) for depth in range(len(path) + 1))

    def _includes(self, path: Path) -> bool:
        """Return whether anything at or below this path is selected."""
        return self._keys is None or path in self._above_keys or self._is_within_key(path)

    def spec(self, tensor: Tensor) -> TensorSpec:
        """Return the spec of a tensor after slicing."""
        selection = self.slices.get(tensor)
        return tensor.spec if selection is None else TensorSpec(tensor.spec.dtype, selection.shape)

    def spec_of_object(self, branch: Branch) -> TensorSpec | None:
        """Return the spec, after slicing, of an array that is stored as an object."""
        spec, data = branch.spec, branch.children.get("data")
        if spec is None or not isinstance(data, Tensor) or data not in self.slices:
            return spec
        shape = self.slices[data].shape
        added = len(data.spec.shape) - len(spec.shape)
        return TensorSpec(spec.dtype, shape[: len(shape) - added])
