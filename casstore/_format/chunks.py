"""A chunk as a manifest describes it: stored whole, or as a recipe of patches."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

_SAMPLE_BYTES = 16 << 10


@dataclass(slots=True, unsafe_hash=True)  # immutable, but frozen=True is slower to construct
class Chunk:
    digest: str
    size: int
    checksums: bytes = field(default=b"", compare=False, repr=False)
    """The checksum of each block, or empty if the manifest has none for this chunk."""
    recipe: "Recipe | None" = field(default=None, compare=False, repr=False)
    """How to rebuild the chunk, if it is stored as patches."""

    @property
    def whole(self) -> "Chunk":
        """The stored chunk that the recipe starts from, or this chunk if it has no recipe."""
        return self if self.recipe is None else self.recipe.whole

    @property
    def patches(self) -> "tuple[Patch, ...]":
        return () if self.recipe is None else self.recipe.patches


class Patch(NamedTuple):
    """A byte range of a pack that holds the change from one version of a chunk to the next."""

    pack: Chunk
    start: int
    size: int
    applies_to: bytes
    """The `checksums.summary` of the content that the patch applies to."""


class Recipe(NamedTuple):
    whole: Chunk
    patches: tuple[Patch, ...]


def objects_of(chunks: Iterable[Chunk]) -> list[Chunk]:
    """Return the whole chunks and packs that `chunks` reference, without duplicates."""
    objects: dict[str, Chunk] = {}
    for chunk in chunks:
        objects[chunk.whole.digest] = chunk.whole
        for patch in chunk.patches:
            objects[patch.pack.digest] = patch.pack
    return list(objects.values())


def sample_of(size: int) -> slice:
    """Return the range in the middle of a chunk on which a patch is tried first."""
    start = size // 2 // _SAMPLE_BYTES * _SAMPLE_BYTES
    return slice(start, min(start + _SAMPLE_BYTES, size))
