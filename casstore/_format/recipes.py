"""Encodes and decodes the recipes of a manifest's patched chunks."""

import struct
from collections.abc import Sequence

from casstore._format.checksums import checksums_size
from casstore._format.chunks import Chunk, Patch, Recipe

_COUNT = struct.Struct("<I")
_RECIPE = struct.Struct("<IB32s")  # row of the whole chunk, patch count, digest of the result
_PATCH = struct.Struct("<III16s")  # row of the pack, start, size, summary of the base


def encode(contents: Sequence[Chunk]) -> tuple[list[Chunk], bytes]:
    """Return the chunk table, with packs at its end, and the recipes (empty if there are none)."""
    packs: dict[str, tuple[int, Chunk]] = {}  # digest -> (row in the table, pack)
    parts, count = [], 0
    for row, chunk in enumerate(contents):
        if chunk.recipe is not None:
            count += 1
            parts.append(_RECIPE.pack(row, len(chunk.recipe.patches), bytes.fromhex(chunk.digest)))
            parts.append(chunk.checksums)
            for pack, start, size, applies_to in chunk.recipe.patches:
                pack_row, _ = packs.setdefault(pack.digest, (len(contents) + len(packs), pack))
                parts.append(_PATCH.pack(pack_row, start, size, applies_to))
    table = [*(chunk.whole for chunk in contents), *(pack for _, pack in packs.values())]
    return table, b"".join((_COUNT.pack(count), *parts)) if count else b""


def decode(table: Sequence[Chunk], data: bytes) -> list[Chunk]:
    """Return the table with each patched chunk in place of the whole chunk that it starts from."""
    contents, position = list(table), _COUNT.size
    try:
        for _ in range(*_COUNT.unpack_from(data)):
            row, count, digest = _RECIPE.unpack_from(data, position)
            whole, checksums_at = table[row], position + _RECIPE.size
            patches_at = checksums_at + checksums_size(whole.size)
            position = patches_at + count * _PATCH.size
            entries = _PATCH.iter_unpack(data[patches_at:position])
            patches = tuple([Patch(table[n], start, size, old) for n, start, size, old in entries])
            if position > len(data):
                raise ValueError("a recipe is cut short")
            if any(start + size > pack.size for pack, start, size, _ in patches):
                raise ValueError("a patch extends past the end of its pack")
            checksums = data[checksums_at:patches_at]
            contents[row] = Chunk(digest.hex(), whole.size, checksums, Recipe(whole, patches))
    except struct.error:
        raise ValueError("a recipe is cut short") from None
    return contents
