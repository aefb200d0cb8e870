"""The manifest of a value: header, name, chunk table, JSON, checksums, recipes, inline tensors.

Everything before the inline tensors is called the head. The head has its own checksum, so that
`info()` and `gc()` do not have to read the rest.
"""

import json
import os
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from blake3 import blake3

from casstore._format import limits, names, recipes, tree
from casstore._format.checksums import CHECKSUM_BYTES, checksum, checksums_size
from casstore._format.chunks import Chunk
from casstore._format.digests import DIGEST_BYTES
from casstore._format.marker import check_format
from casstore._format.tree import Node
from casstore._runtime.memory import Data
from casstore.errors import CasStoreError, CorruptError, FormatError, UnsupportedValueError

MAGIC = b"casstore"
ALIGNMENT = 64
FORMAT = 1
"""The format version in every manifest. Checksums did not raise it, since readers can skip them."""

# The preamble is the same in every format version, so a newer format is never mistaken for damage.
_PREAMBLE = struct.Struct("<8s32sQI")  # magic, checksum, bytes of the head, format
_CHECKSUMMED_FROM = len(MAGIC) + DIGEST_BYTES
# features, name size, chunk count, JSON size, inline size, inline digest, time, nonce
_HEADER = struct.Struct("<IIIQQ32sq16s")
_ENTRY = struct.Struct("<32sQ")
_CHECKSUMS_TAG = b"xxh3"
_CHUNK_CHECKSUMS_AT = len(_CHECKSUMS_TAG) + CHECKSUM_BYTES

PREAMBLE_BYTES = _PREAMBLE.size
HEAD_SIZE_FIELD = slice(_CHECKSUMMED_FROM, _CHECKSUMMED_FROM + 8)
_NAME_AT = _PREAMBLE.size + _HEADER.size
_FIXED = struct.Struct(_PREAMBLE.format + _HEADER.format.removeprefix("<"))

# Feature bits
DATASET = 1
"""The JSON describes a dataset, or a part of one, instead of a value."""
PATCHES = 2
"""The checksums are followed by recipes, which list the patches for chunks in the table."""
DATASET_PARTS = 4
"""A dataset has been appended to, or has metadata."""
DATASET_JOBS = 8
"""A dataset's generations belong to jobs. Several may be unfinished, and old ones are in pages."""
_KNOWN_FEATURES = DATASET | PATCHES | DATASET_PARTS | DATASET_JOBS

_to_text = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


T = TypeVar("T")


class _lazy(Generic[T]):
    """Like `cached_property`, without Python 3.11's lock, which is unsafe in signal handlers."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, owner: Any, _: object = None) -> T:
        value: T = vars(owner).setdefault(self._compute.__name__, self._compute(owner))
        return value


@dataclass(unsafe_hash=True)  # immutable, but frozen=True is four times slower to construct
class Manifest:
    """The verified head of a manifest. The chunk table and the JSON are parsed on first use."""

    name: str
    version: str
    saved_at_ns: int
    head_bytes: int
    inline_bytes: int
    inline_digest: bytes
    table: bytes
    document: bytes
    features: int = 0
    rest: bytes = b""
    """The part of the head after the JSON: checksums, recipes and padding."""

    @property
    def is_dataset(self) -> bool:
        return bool(self.features & DATASET)

    @property
    def may_be_base(self) -> bool:
        """Whether this value can be a base for patches: its head must leave room for recipes."""
        return self.head_bytes < limits.MANIFEST_HEAD_BYTES // 2

    @property
    def file_bytes(self) -> int:
        return self.head_bytes + self.inline_bytes

    @_lazy
    def chunks(self) -> list[Chunk]:
        """The stored chunks that the manifest references, including packs of patches."""
        chunks, end = [], _CHUNK_CHECKSUMS_AT
        checksums = self.rest if self.rest.startswith(_CHECKSUMS_TAG) else b""
        for digest, size in _ENTRY.iter_unpack(self.table):
            if not 0 < size <= limits.CHUNK_BYTES:
                limits.enforce("the size of a chunk in bytes", size, limits.CHUNK_BYTES)
                raise CorruptError(f"the manifest of {self.name!r} lists an empty chunk")
            start, end = end, end + checksums_size(size)
            own = checksums[start:end]  # all zeros if the chunk has no checksums
            chunks.append(Chunk(digest.hex(), size, own if any(own) else b""))
        return chunks

    @property
    def recipes(self) -> bytes:
        """The encoded recipes, followed by the head's padding."""
        if not self.features & PATCHES:
            return b""
        checksums = sum(checksums_size(chunk.size) for chunk in self.chunks)
        return self.rest[_CHUNK_CHECKSUMS_AT + checksums :]

    @property
    def value(self) -> Node:
        return self._trees[0]

    @property
    def meta(self) -> Node:
        return self._trees[1]

    @_lazy
    def _trees(self) -> tuple[Node, Node]:
        if self.is_dataset:
            raise UnsupportedValueError(
                f"{self.name!r} is a dataset, not a value: open it with casstore.datasets.Dataset"
            )
        with parsing(f"the manifest of {self.name!r}"):
            document = parse_json(self.document)
            contents = self.chunks
            if self.features & PATCHES:
                contents = recipes.decode(contents, self.recipes)
            value = tree.from_json(document["value"], contents, self.inline_bytes)
            return value, tree.require_plain(tree.from_json(document["meta"], [], 0))


class Body(NamedTuple):
    """The parts of a head that describe the content."""

    table: bytes
    document: bytes
    rest: bytes = b""
    features: int = 0


def inline_checksum_in(rest: bytes) -> bytes:
    """Return the checksum of the inline section, or empty bytes if the manifest has none."""
    tagged = rest.startswith(_CHECKSUMS_TAG)
    return rest[len(_CHECKSUMS_TAG) : _CHUNK_CHECKSUMS_AT] if tagged else b""


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Convert the errors that malformed JSON causes within the block into `CorruptError`."""
    try:
        yield
    except CasStoreError:
        raise
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise CorruptError(f"{what} is malformed: {error}") from None


def parse_json(data: bytes) -> Any:
    return json.loads(names.decode_text(data))


def encode_json(document: Any) -> bytes:
    return names.encode_text(_to_text(document))


def encode_table(chunks: list[Chunk]) -> bytes:
    return b"".join(_ENTRY.pack(bytes.fromhex(chunk.digest), chunk.size) for chunk in chunks)


def encode_body(value: Node, meta: Node, inline: Data) -> Body:
    chunks: list[Chunk] = []
    document = {"value": tree.to_json(value, chunks), "meta": tree.to_json(meta, chunks)}
    chunks, encoded_recipes = recipes.encode(chunks)
    checksums = [chunk.checksums or bytes(checksums_size(chunk.size)) for chunk in chunks]
    rest = b"".join((_CHECKSUMS_TAG, checksum(inline), *checksums)) if chunks or inline else b""
    features = PATCHES if encoded_recipes else 0
    return Body(encode_table(chunks), encode_json(document), rest + encoded_recipes, features)


def encode_head(name: str, body: Body, inline: Data, saved_at_ns: int | None = None) -> bytes:
    """Encode a head. It includes a random nonce, so every write gets a new version."""
    encoded_name, (table, document, rest, features) = names.encode_text(name), body
    used = _NAME_AT + len(encoded_name) + len(table) + len(document) + len(rest)
    padding = bytes(-used % ALIGNMENT)
    _enforce_limits(used + len(padding), len(inline))
    header = _HEADER.pack(
        features,
        len(encoded_name),
        len(table) // _ENTRY.size,
        len(document),
        len(inline),
        blake3(inline).digest(),
        time.time_ns() if saved_at_ns is None else saved_at_ns,
        os.urandom(16),
    )
    sizes = _PREAMBLE.pack(MAGIC, b"", used + len(padding), FORMAT)[_CHECKSUMMED_FROM:]
    covered = b"".join((sizes, header, encoded_name, table, document, rest, padding))
    return MAGIC + blake3(covered).digest() + covered


def head_size(start: bytes, file_size: int, path: str) -> int:
    """Return the size of the head, given at least the first `PREAMBLE_BYTES` of the file."""
    if len(start) < PREAMBLE_BYTES:
        raise CorruptError(f"{path} is cut short")
    magic, _, size, _ = _PREAMBLE.unpack_from(start)
    if magic != MAGIC or size < PREAMBLE_BYTES:
        raise CorruptError(f"{path} does not start like a manifest")
    if size > file_size:
        raise CorruptError(f"{path} is cut short, or its header is damaged")
    _enforce_limits(size, 0)
    return int(size)


def decode_head(head: bytes, file_size: int, path: str, name: str | None = None) -> Manifest:
    """Verify and decode a head. Pass the `name` that belongs at `path`, if known, to save time."""
    magic, stated, _, version, features, name_bytes, rows, text_bytes, inline, digest, saved, _ = (
        _FIXED.unpack_from(head.ljust(_NAME_AT))
    )
    if magic != MAGIC or blake3(head[_CHECKSUMMED_FROM:]).digest() != stated:
        raise CorruptError(f"{path} does not match its checksum")
    if version > FORMAT:
        check_format(version, path, FORMAT)
    if (size := len(head)) < _NAME_AT:
        raise CorruptError(f"{path} has no header")
    if unknown := features & ~_KNOWN_FEATURES:
        raise FormatError(f"{path} needs features ({unknown:#x}) of a newer casstore: upgrade it")
    table_at = _NAME_AT + name_bytes
    text_at = table_at + rows * _ENTRY.size
    end = text_at + text_bytes
    if end > size or size + inline != file_size:
        raise CorruptError(f"{path} has {file_size:,} bytes, but its header states another size")
    if size > limits.MANIFEST_HEAD_BYTES or inline > limits.MANIFEST_INLINE_BYTES:
        _enforce_limits(size, inline)
    is_expected = name is not None and head[_NAME_AT:table_at] == names.encode_text(name)
    if (name := name if is_expected else name_in(head, path)) is None:
        raise CorruptError(f"{path} is the manifest of another name")
    table, text, rest = head[table_at:text_at], head[text_at:end], head[end:]
    return Manifest(
        name, stated[:16].hex(), saved, size, inline, digest, table, text, features, rest
    )


def name_in(start: bytes, path: str) -> str | None:
    """Return the name in a possibly damaged manifest, or None if it does not belong at `path`."""
    if len(start) < _NAME_AT:
        return None
    name_bytes = _HEADER.unpack_from(start, PREAMBLE_BYTES)[1]
    try:
        name = names.decode_text(start[_NAME_AT : _NAME_AT + min(name_bytes, limits.NAME_BYTES)])
    except UnicodeError:
        return None
    return name if names.path_of(name, path.partition("/")[0]) == path else None


def _enforce_limits(head_bytes: int, inline_bytes: int) -> None:
    limits.enforce("the size of the manifest in bytes", head_bytes, limits.MANIFEST_HEAD_BYTES)
    limits.enforce("the size of the inline tensors", inline_bytes, limits.MANIFEST_INLINE_BYTES)
