"""The short way from a valid, self-contained manifest to its value.

It raises `UnusualError` for everything else, and leaves it to the ordinary load to say what that
is. A head or a JSON document that equals a recent one, byte for byte, is not parsed again.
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

FIRST_READ_BYTES = 64 << 10

_REMEMBERED_BYTES = 2048


class UnusualError(Exception):
    pass


class _Layout(NamedTuple):
    root: Node
    tensors: list[tuple[Tensor, int, int]]
    """With their ranges in the inline bytes."""
    is_bytes: bool
    needs_framework: bool


def _parse(document: bytes, inline_bytes: int) -> _Layout:
    root = Manifest("", "", 0, 0, inline_bytes, b"", b"", document).value
    tensors, end = [], 0
    for _, tensor in tensors_in(root):
        if (start := tensor.inline_at) is None or start < end:
            raise UnusualError
        tensors.append((tensor, start, end := start + tensor.spec.nbytes))
    if end != inline_bytes:
        raise UnusualError
    is_bytes = isinstance(root, Tensor) and root.kind == BYTES and root.inline_at == 0
    # Decoding an object may import a module, or run the program's own code.
    may_block = any(t.kind not in (BYTES, "numpy") for t, *_ in tensors) or _holds_object(root)
    return _Layout(root, tensors, is_bytes, may_block)


def _holds_object(node: Node) -> bool:
    if not isinstance(node, Branch):
        return False
    return node.kind == "object" or any(map(_holds_object, node.children.values()))


_parse_remembered = functools.lru_cache(maxsize=256)(_parse)


def _check_head(head: bytes, file_size: int, name: str) -> tuple[_Layout, bytes, bytes]:
    """The layout of a valid head, and the digest and checksum of the inline bytes."""
    stored_name, features, _, digest, table, text, rest = manifest.split_head(head, file_size, "")
    if features or table or stored_name != names.encode_text(name):
        raise UnusualError
    parse = _parse_remembered if len(text) <= _REMEMBERED_BYTES else _parse
    return parse(text, file_size - len(head)), digest, manifest.inline_checksum_in(rest)


def _check_inline(inline: bytes, digest: bytes, expected: bytes, policy: Objects) -> None:
    if policy.verify and not engine.matches(
        inline, expected if policy.by_checksum else b"", digest
    ):
        raise UnusualError


_check_remembered_head = functools.lru_cache(maxsize=4096)(_check_head)


def decode(data: bytes, name: str, policy: Objects, may_block: bool = True) -> Any:
    """The value in a whole file. A framework may block: on its import, or on its device."""
    head = int.from_bytes(data[HEAD_SIZE_FIELD], "little")
    check = _check_remembered_head if head <= _REMEMBERED_BYTES else _check_head
    layout, digest, expected = check(data[:head], len(data), name)
    inline = data[head:]
    _check_inline(inline, digest, expected, policy)
    if layout.is_bytes:
        return inline
    if layout.needs_framework and not may_block:
        raise UnusualError
    arrays, content = {}, as_memory(inline)
    for tensor, start, stop in layout.tensors:
        memory, arrays[tensor] = allocate_on_host(tensor.kind, tensor.spec, tensor.traits)
        memory[:] = content[start:stop]
    return rebuild(layout.root, lambda tensor: arrays[tensor]())


def read_large(file: File, name: str, policy: Objects) -> Any:
    """Read each tensor straight into its own memory."""
    head = manifest.head_size(file.read(0, manifest.PREAMBLE_BYTES), file.size, file.label)
    layout, digest, expected = _check_head(file.read(0, head), file.size, name)
    if layout.is_bytes:  # the one way to `bytes` that does not zero them first
        inline = os.pread(file.fd, file.size - head, head)
        if head + len(inline) != file.size:
            raise UnusualError
        _check_inline(inline, digest, expected, policy)
        return inline
    by_checksum = policy.by_checksum and bool(expected)
    arrays, hasher, end = {}, running_checksum() if by_checksum else blake3(), 0
    whole_file = Chunk(digest.hex(), file.size)
    for tensor, start, stop in layout.tensors:
        hasher.update(file.read(head + end, start - end))
        memory, arrays[tensor] = allocate_on_host(tensor.kind, tensor.spec, tensor.traits)
        job = Read(whole_file, memory, head + start, head + stop)
        if engine.read([job], {whole_file.digest: OpenFile(file.fd)}, Check.NOTHING) != [None]:
            raise UnusualError
        if policy.verify:
            hasher.update(memory.data)
        end = stop
        del memory, job  # with no view left, `bytes` need no copy
    if policy.verify and hasher.digest() != (expected if by_checksum else digest):
        raise UnusualError
    return rebuild(layout.root, lambda tensor: arrays[tensor]())
