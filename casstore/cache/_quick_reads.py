"""A fast path that reads a valid cache entry without the general load.

Anything unexpected raises `NeedsFullLoadError`, and the general load then reads or diagnoses it.
A head or JSON document that is identical to a recent one is not parsed again.
"""

import functools
import os
from typing import Any, NamedTuple

from blake3 import blake3

from casstore._core import (
    BYTES,
    HEAD_SIZE_FIELD,
    Branch,
    Check,
    Chunk,
    File,
    Manifest,
    Node,
    Objects,
    OpenFile,
    Read,
    Tensor,
    allocate_on_host,
    as_memory,
    engine,
    manifest,
    names,
    rebuild,
    running_checksum,
    tensors_in,
)
from casstore.cache._results import DEVICES

FIRST_READ_BYTES = 64 << 10

_MAX_REMEMBERED_BYTES = 2048


class NeedsFullLoadError(Exception):
    """The fast path cannot read this entry, which may or may not be damaged."""


class _Layout(NamedTuple):
    root: Node
    tensors: list[tuple[Tensor, int, int]]
    """Each tensor, with its start and stop in the inline bytes."""
    is_bytes: bool
    may_block: bool


def _parse(document: bytes, inline_bytes: int) -> _Layout:
    parsed = Manifest("", "", 0, 0, inline_bytes, b"", b"", document)
    if isinstance(parsed.meta, Branch) and DEVICES in parsed.meta.children:
        raise NeedsFullLoadError
    root, tensors, end = parsed.value, [], 0
    for _, tensor in tensors_in(root):
        if (start := tensor.inline_at) is None or start < end:
            raise NeedsFullLoadError
        end = start + tensor.spec.nbytes
        tensors.append((tensor, start, end))
    if end != inline_bytes:
        raise NeedsFullLoadError
    is_bytes = isinstance(root, Tensor) and root.kind == BYTES and root.inline_at == 0
    # Decoding an object may import a module, or run the program's own code.
    needs_framework = any(tensor.kind not in (BYTES, "numpy") for tensor, *_ in tensors)
    return _Layout(root, tensors, is_bytes, needs_framework or has_branch(root, "object"))


def has_branch(node: Node, *kinds: str) -> bool:
    """Return whether a tree contains a branch of one of these kinds."""
    if not isinstance(node, Branch):
        return False
    return node.kind in kinds or any(has_branch(child, *kinds) for child in node.children.values())


_parse_remembered = functools.lru_cache(maxsize=256)(_parse)


def _check_head(head: bytes, file_size: int, name: str) -> tuple[_Layout, bytes, bytes]:
    """Verify a head. Return its layout, and the digest and checksum of the inline bytes."""
    stored_name, features, _, digest, table, text, rest = manifest.split_head(head, file_size, "")
    if features or table or stored_name != names.encode_text(name):
        raise NeedsFullLoadError
    parse = _parse_remembered if len(text) <= _MAX_REMEMBERED_BYTES else _parse
    return parse(text, file_size - len(head)), digest, manifest.inline_checksum_in(rest)


def _check_inline(inline: bytes, digest: bytes, expected: bytes, objects: Objects) -> None:
    checksum = expected if objects.by_checksum else b""
    if objects.verify and not engine.matches(inline, checksum, digest):
        raise NeedsFullLoadError


_check_remembered_head = functools.lru_cache(maxsize=4096)(_check_head)


def decode(data: bytes, name: str, objects: Objects, may_block: bool = True) -> Any:
    """Return the value in the bytes of an entry's file. `objects` says how to verify them.

    Unless `may_block`, refuse a value that may need an import, a device or the user's code.
    """
    head = int.from_bytes(data[HEAD_SIZE_FIELD], "little")
    check = _check_remembered_head if head <= _MAX_REMEMBERED_BYTES else _check_head
    layout, digest, expected = check(data[:head], len(data), name)
    inline = data[head:]
    _check_inline(inline, digest, expected, objects)
    if layout.is_bytes:
        return inline
    if layout.may_block and not may_block:
        raise NeedsFullLoadError
    arrays, content = {}, as_memory(inline)
    for tensor, start, stop in layout.tensors:
        memory, arrays[tensor] = allocate_on_host(tensor.kind, tensor.spec, tensor.traits)
        memory[:] = content[start:stop]
    return rebuild(layout.root, lambda tensor: arrays[tensor]())


def read_large(file: File, name: str, objects: Objects) -> Any:
    """Read each tensor straight into its own memory."""
    head = manifest.head_size(file.read(0, manifest.PREAMBLE_BYTES), file.size, file.label)
    layout, digest, expected = _check_head(file.read(0, head), file.size, name)
    if layout.is_bytes:  # only `pread` makes `bytes` without zeroing them first
        inline = os.pread(file.fd, file.size - head, head)
        if head + len(inline) != file.size:
            raise NeedsFullLoadError
        _check_inline(inline, digest, expected, objects)
        return inline
    by_checksum = objects.by_checksum and bool(expected)
    arrays, hasher, end = {}, running_checksum() if by_checksum else blake3(), 0
    whole_file = Chunk(digest.hex(), file.size)
    for tensor, start, stop in layout.tensors:
        hasher.update(file.read(head + end, start - end))
        memory, arrays[tensor] = allocate_on_host(tensor.kind, tensor.spec, tensor.traits)
        job = Read(whole_file, memory, head + start, head + stop)
        if engine.read([job], {whole_file.digest: OpenFile(file.fd)}, Check.NOTHING) != [None]:
            raise NeedsFullLoadError
        if objects.verify:
            hasher.update(memory.data)
        end = stop
        del memory, job  # with no view left, a `bytes` value needs no copy
    if objects.verify and hasher.digest() != (expected if by_checksum else digest):
        raise NeedsFullLoadError
    return rebuild(layout.root, lambda tensor: arrays[tensor]())
