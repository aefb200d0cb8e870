"""The tree of nodes that represents a value, and its JSON encoding."""

import base64
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from numbers import Integral
from typing import Any, TypeAlias

from casstore._format import dtypes, limits
from casstore._format.chunks import Chunk
from casstore._format.dtypes import TensorSpec
from casstore._format.tiling import Shape, tiles
from casstore.errors import FormatError, NotFoundError

Segment: TypeAlias = str | int
Path: TypeAlias = tuple[Segment, ...]
Key: TypeAlias = Segment | Path

MAPPINGS = ("dict", "ordered_dict", "counter", "record", "object")
SEQUENCES = ("list", "tuple", "size")
FRAMEWORKS = ("numpy", "torch", "cupy", "jax")
BYTES = "bytes"
SPEC = "_spec_"
"""The key under which an object that represents an array stores its dtype and shape."""
SHARDED = "casstore.Sharded"
"""The type name of the record that stores a tensor in shards."""

_PLAIN = frozenset({type(None), bool, int, float, str})
_LISTED_KEYS = 8
_SAFE_INTEGER = 1 << 53  # every JSON parser reads integers up to this exactly


@dataclass(slots=True, eq=False)
class Tensor:
    """An array or a long `bytes`. Its content is in `chunks`, or inline in the manifest."""

    kind: str
    spec: TensorSpec
    traits: dict[str, Any] = field(default_factory=dict)
    """Properties that the framework needs to restore the array, such as `requires_grad`."""
    chunks: list[Chunk] = field(default_factory=list)
    inline_at: int | None = None
    shards: "Sequence[tuple[Shape, Tensor]]" = ()
    """The offset and content of each shard, if they are not consecutive, as columns are not.

    `chunks` then has the chunks of all shards, which are not in the order of the elements.
    """

    @property
    def is_array(self) -> bool:
        return self.kind != BYTES


@dataclass(slots=True, eq=False)
class Branch:
    """A container, a record, or an object that a codec has encoded."""

    kind: str
    children: "dict[Segment, Node]"
    extra: "Node" = None
    """The type name of a record or an object, or the `_metadata` of an ordered dict."""

    @property
    def is_mapping(self) -> bool:
        return self.kind in MAPPINGS

    @property
    def spec(self) -> TensorSpec | None:
        """The spec of an object that represents an array, such as a sparse tensor, or else None.

        Its dtype need not be in `ITEM_BYTES`.
        """
        if self.kind == "object" and isinstance(stored := self.children.get(SPEC), Branch):
            match list(stored.children.values()):
                case [str(dtype), *shape] if all(type(dim) is int for dim in shape):
                    return TensorSpec(dtype, tuple(shape))  # type: ignore[arg-type]
        return None


@dataclass(slots=True, frozen=True)
class Scalar:
    """A NumPy scalar."""

    dtype: str
    data: bytes


Node: TypeAlias = bool | int | float | str | bytes | Scalar | Tensor | Branch | None


def path_of(key: object) -> Path:
    """Convert a caller's key into a path."""
    segments = key if isinstance(key, tuple) else (key,)
    for segment in segments:
        if not isinstance(segment, str | Integral) or isinstance(segment, bool):
            raise TypeError(f"a key is a str, an int or a tuple of them, not {key!r}")
    return tuple(s if isinstance(s, str) else int(s) for s in segments)


def key_of(path: Path) -> Key:
    return path[0] if len(path) == 1 else path


def format_path(path: Path, root: str = "value") -> str:
    """Format a path for a message, as in `value['layers'][0]`."""
    return root + "".join(f"[{segment!r}]" for segment in path)


def tensors_in(node: Node, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(node, Tensor):
        yield path, node
    elif isinstance(node, Branch):
        for segment, child in node.children.items():
            if isinstance(child, Tensor | Branch):
                yield from tensors_in(child, (*path, segment))


def arrays_in(node: Node, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    return (pair for pair in tensors_in(node, path) if pair[1].is_array)


def node_at(name: str, node: Node, path: Path) -> Node:
    """Return the node at `path`. `name` is the value's name, for the `NotFoundError`."""
    for depth, segment in enumerate(path):
        if not isinstance(node, Branch) or segment not in node.children:
            hint = f"{format_path(path[:depth])} {_describe_keys(node)}"
            raise NotFoundError(f"{name!r} has no key {key_of(path)!r}: {hint}")
        node = node.children[segment]
    return node


def _describe_keys(node: Node) -> str:
    if not isinstance(node, Branch):
        return "is not a container"
    keys = ", ".join(map(repr, islice(node.children, _LISTED_KEYS)))
    more = ", ..." if len(node.children) > _LISTED_KEYS else ""
    return f"has the keys {keys}{more}" if keys else "is empty"


def shard_record(shape: Shape, shards: Sequence[tuple[Shape, Node]]) -> Branch:
    """Return the stored form of a tensor that is kept in shards."""

    def sequence(kind: str, items: Sequence[Node]) -> Branch:
        return Branch(kind, dict(enumerate(items)))

    fields: dict[Segment, Node] = {
        "shape": sequence("tuple", shape),
        "offsets": sequence("list", [sequence("tuple", offset) for offset, _ in shards]),
        "shards": sequence("list", [node for _, node in shards]),
    }
    return Branch("record", fields, SHARDED)


def shards_in(record: Branch) -> tuple[Shape, list[tuple[Shape, Node]]]:
    """Reverse `shard_record`. The caller must check that the shards fit the shape."""

    def items(node: Node) -> list[Node]:
        return list(node.children.values()) if isinstance(node, Branch) else []

    def numbers(node: Node) -> Shape:
        return tuple(dim for dim in items(node) if type(dim) is int and dim >= 0)

    shape, offsets, nodes = map(record.children.get, ("shape", "offsets", "shards"))
    return numbers(shape), list(zip(map(numbers, items(offsets)), items(nodes), strict=False))


def as_one_tensor(record: Branch) -> Node:
    """Return a record of dense shards as one tensor, and any other record unchanged."""
    shape, found = shards_in(record)
    shards = [(at, node) for at, node in found if isinstance(node, Tensor) and node.chunks]
    if not shards or [node for _, node in shards] != [node for _, node in tensors_in(record)]:
        return record
    first = shards[0][1]
    is_uniform = first.is_array and all(
        (node.kind, node.spec.dtype) == (first.kind, first.spec.dtype) and not node.shards
        for _, node in shards
    )
    if not (is_uniform and tiles(shape, [(offset, node.spec.shape) for offset, node in shards])):
        return record
    chunks = [chunk for _, node in shards for chunk in node.chunks]
    return Tensor(first.kind, TensorSpec(first.spec.dtype, shape), {}, chunks, shards=shards)


def to_json(node: Node, table: list[Chunk], depth: int = 1) -> Any:
    """Encode a tree, and append its chunks to `table`. A node's JSON array starts with a tag."""
    match node:
        case None | bool() | str():
            return node
        case int():
            return node if abs(node) <= _SAFE_INTEGER else ["int", f"{node:x}"]
        case float():
            return node if math.isfinite(node) else ["float", struct.pack(">d", node).hex()]
        case bytes():
            return ["bytes", base64.b64encode(node).decode()]
        case Scalar():
            return ["scalar", node.dtype, node.data.hex()]
        case Tensor() if node.shards:
            return to_json(shard_record(node.spec.shape, node.shards), table, depth)
        case Tensor():
            place = [len(table), len(node.chunks)] if node.inline_at is None else node.inline_at
            table += node.chunks
            return ["tensor", node.kind, node.spec.dtype, node.spec.shape, place, node.traits]
    limits.enforce("the depth of nesting", depth, limits.NESTING)
    values = [to_json(child, table, depth + 1) for child in node.children.values()]
    if node.kind in SEQUENCES:
        return [node.kind, values]
    keys = [to_json(key, table) for key in node.children]
    return [node.kind, values, keys, to_json(node.extra, table, depth + 1)]


def from_json(item: Any, table: list[Chunk], inline_bytes: int) -> Node:
    """Decode a tree. Raise `ValueError` for JSON that `to_json` would not have written."""

    specs: dict[tuple[Any, ...], tuple[TensorSpec, int, int]] = {}  # shapes repeat in a model

    def tensor(kind: Any, dtype: Any, shape: Any, place: Any, traits: Any) -> Tensor:
        if not (type(kind) is type(dtype) is str and type(shape) is list and type(traits) is dict):
            raise ValueError("a tensor's description has fields of the wrong type")
        if (known := specs.get(key := (kind, dtype, *shape))) is None:
            known = specs[key] = _checked_spec(kind, dtype, shape)
        spec, nbytes, item_bytes = known
        if type(place) is int and 0 <= place <= inline_bytes - nbytes:
            return Tensor(kind, spec, traits, [], place)
        first, count = place if type(place) is list else (-1, 0)
        if first >= 0 and 0 <= count <= len(table) - first:
            chunks = table[first : first + count]
            for chunk in chunks:
                if chunk.size % item_bytes:
                    raise ValueError("a chunk does not hold whole elements")
                nbytes -= chunk.size
            if nbytes == 0:
                return Tensor(kind, spec, traits, chunks)
        raise ValueError("a tensor's content does not match its shape")

    def parse(item: Any, depth: int) -> Node:
        if type(item) in _PLAIN:
            return item  # type: ignore[no-any-return]
        if type(item) is list and len(item) == 6 and item[0] == "tensor":  # `match` is slower
            return tensor(*item[1:])
        match item:
            case [str(kind), list(values), list(keys), extra] if kind in MAPPINGS:
                branch = _mapping(kind, keys, values, extra, descend(depth))
                return as_one_tensor(branch) if extra == SHARDED and kind == "record" else branch
            case [str(kind), list(values)] if kind in SEQUENCES:
                children: dict[Segment, Node] = dict(enumerate(map(descend(depth), values)))
                if kind != "size" or all(type(dim) is int for dim in children.values()):
                    return Branch(kind, children)
            case ["int", str(digits)]:
                return int(digits, 16)
            case ["float", str(bits)] if len(raw := bytes.fromhex(bits)) == 8:
                return float(struct.unpack(">d", raw)[0])
            case ["bytes", str(text)]:
                return base64.b64decode(text, validate=True)
            case ["scalar", str(dtype), str(digits)]:
                data = bytes.fromhex(digits)
                if dtype in ("str", "bytes") or dtypes.ITEM_BYTES.get(dtype) == len(data):
                    return Scalar(dtype, data)
        raise ValueError("the tree holds a node of no known kind")

    def descend(depth: int) -> Callable[[Any], Node]:
        limits.enforce("the depth of nesting", depth + 1, limits.NESTING)
        return lambda child: parse(child, depth + 1)

    return parse(item, 0)


def _checked_spec(kind: str, dtype: str, shape: list[Any]) -> tuple[TensorSpec, int, int]:
    """Validate a stored spec. Return it with the tensor's size and the size of one element."""
    if dtype not in dtypes.ITEM_BYTES or kind not in (*FRAMEWORKS, BYTES):
        raise FormatError(f"{kind} tensors of {dtype} need a newer casstore: upgrade it")
    if not all(type(dim) is int and dim >= 0 for dim in shape):
        raise ValueError("a shape is not a list of sizes")
    dtypes.check_spec(spec := TensorSpec(dtype, tuple(shape)))
    return spec, spec.nbytes, dtypes.ITEM_BYTES[dtype]


def _mapping(
    kind: str, keys: list[Any], values: list[Any], extra: Any, parse: Callable[[Any], Node]
) -> Branch:
    children: dict[Segment, Node] = {}
    for item, value in zip(keys, values, strict=True):
        key = item if type(item) is str else parse(item)
        if not (type(key) is str or type(key) is int) or key in children:
            raise ValueError("a mapping has an invalid or duplicate key")
        children[key] = parse(value)
    return Branch(kind, children, require_plain(parse(extra)))


def require_plain(node: Node) -> Node:
    if any(tensors_in(node)):
        raise ValueError("metadata holds a tensor")
    return node
