"""A chunk, as a manifest knows it: stored whole, or as a recipe of patches."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

_SAMPLE_BYTES = 16 << 10


@dataclass(slots=True, unsafe_hash=True)  # never changed, but a frozen one is slow to make
class Chunk:
    digest: str
    size: int
    checksums: bytes = field(default=b"", compare=False, repr=False)
    """Of each block, or empty if its writer made none."""
    recipe: "Recipe | None" = field(default=None, compare=False, repr=False)
    """How to make it, if it has no file of its own."""

    @property
    def whole(self) -> "Chunk":
        """The stored chunk that it starts from."""
        return self if self.recipe is None else self.recipe.whole

    @property
    def patches(self) -> "tuple[Patch, ...]":
        return () if self.recipe is None else self.recipe.patches


class Patch(NamedTuple):
    """A range of a stored chunk that holds the change from one version of content to the next."""

    pack: Chunk
    start: int
    size: int
    applies_to: bytes
    """The summary of the content before it."""


class Recipe(NamedTuple):
    whole: Chunk
    patches: tuple[Patch, ...]


def objects_of(chunks: Iterable[Chunk]) -> list[Chunk]:
    """The stored chunks that these need, each once."""
    found: dict[str, Chunk] = {}
    for chunk in chunks:
        found[chunk.whole.digest] = chunk.whole
        for patch in chunk.patches:
            found[patch.pack.digest] = patch.pack
    return list(found.values())


def sample_of(size: int) -> slice:
    """Return the range in the middle of a chunk on which a patch is tried first."""
    start = size // 2 // _SAMPLE_BYTES * _SAMPLE_BYTES
    return slice(start, min(start + _SAMPLE_BYTES, size))
