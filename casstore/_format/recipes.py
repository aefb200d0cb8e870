"""The recipes of a manifest's patched chunks, as bytes."""

import struct
from collections.abc import Sequence

from casstore._format.checksums import checksums_size
from casstore._format.chunks import Chunk, Patch, Recipe

_COUNT = struct.Struct("<I")
_RECIPE = struct.Struct("<IB32s")  # row of the whole chunk, patches, digest of the result
_PATCH = struct.Struct("<III16s")  # row of the pack, start, size, what it applies to


def encode(contents: Sequence[Chunk]) -> tuple[list[Chunk], bytes]:
    """The chunk table, with packs at its end, and the recipes, if any chunk is patched."""
    packs: dict[str, tuple[int, Chunk]] = {}  # with their rows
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
    """The table, with each patched chunk in place of the one that it starts from."""
    contents, at = list(table), _COUNT.size
    try:
        for _ in range(*_COUNT.unpack_from(data)):
            row, count, digest = _RECIPE.unpack_from(data, at)
            whole, at = table[row], at + _RECIPE.size
            checksums = data[at : (at := at + checksums_size(whole.size))]
            entries = _PATCH.iter_unpack(data[at : (at := at + count * _PATCH.size)])
            patches = tuple([Patch(table[n], start, size, on) for n, start, size, on in entries])
            if at > len(data) or any(start + size > pack.size for pack, start, size, _ in patches):
                raise ValueError("a recipe is cut short, or a patch lies outside its pack")
            contents[row] = Chunk(digest.hex(), whole.size, checksums, Recipe(whole, patches))
    except struct.error:
        raise ValueError("a recipe is cut short") from None
    return contents
