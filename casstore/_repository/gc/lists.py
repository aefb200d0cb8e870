"""The files in `garbage/`, which list the chunks of deleted values until their space is freed."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from casstore._format.digests import digest_of
from casstore._format.names import encode_text
from casstore._repository.repository import Repository
from casstore.errors import CorruptError, FormatError

_LINE = re.compile(r"^([0-9a-f]{64}) ([0-9]{1,12})$", re.MULTILINE)
_FILE = re.compile(r".*/[0-9a-f]{32}")


class GarbageList(NamedTuple):
    path: str
    sizes: dict[str, int]
    """The size of each chunk, by its digest."""


class GarbageLists:
    """The lists of one owner, such as a run. They are hints: a lost one only leaks space."""

    def __init__(self, repository: Repository, owner: str) -> None:
        self._repository = repository
        self._folder = f"garbage/{digest_of(encode_text(owner))[:32]}"

    def new(self, names: list[str]) -> GarbageList:
        """Return a list of the chunks that these values reference. A damaged value adds none."""

        def sizes_of(name: str) -> dict[str, int]:
            with suppress(CorruptError, FormatError):
                if (manifest := self._repository.find(name)) is not None:
                    return {chunk.digest: chunk.size for chunk in manifest.chunks}
            return {}

        sizes: dict[str, int] = {}
        for name in names:
            sizes |= sizes_of(name)
        return GarbageList(f"{self._folder}/{os.urandom(16).hex()}", sizes)

    def write(self, garbage: GarbageList) -> None:
        text = "".join(f"{digest} {size}\n" for digest, size in garbage.sizes.items())
        # Deleting must work on a full disk.
        with suppress(OSError), self._repository.writer() as writer:
            writer.replace([text.encode()], garbage.path, None)

    def read_all(self) -> list[GarbageList]:
        backend, found = self._repository.backend, []
        for path in [path for _, paths in backend.walk(self._folder, None) for path in paths]:
            if _FILE.fullmatch(path) and (file := backend.open(path)) is not None:
                with file:
                    lines = _LINE.findall(file.read(0, file.size).decode("latin-1"))
                found.append(GarbageList(path, {digest: int(size) for digest, size in lines}))
        return found

    def remove(self, lists: list[GarbageList]) -> None:
        with self._repository.writer() as writer:
            for each in lists:
                writer.discard(each.path)
            writer.discard(f"{self._folder}/")
