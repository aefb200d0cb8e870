"""A tree of objects, which are files named by their content's digest: `blobs/` or `chunks/`."""

import errno
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Literal, NamedTuple, Self, TypeAlias, TypeVar

from casstore._backends.base import Backend, Damage, Payload, Writer
from casstore._backends.local import parent_of
from casstore._engine import engine
from casstore._engine.jobs import Check
from casstore._format import digests, frames
from casstore._format.chunks import Chunk
from casstore._repository.objects.content import Content
from casstore._repository.objects.ranges import RangeReader
from casstore._runtime.buffers import BUFFER_BYTES
from casstore._runtime.files import Readable, again_if_stale
from casstore._runtime.jobs import shielded
from casstore._runtime.memory import Data, Memory
from casstore.errors import CorruptError, LimitError

R = TypeVar("R")
Verify: TypeAlias = bool | Literal["digest"]

SMALL_FILE_BYTES = 64 << 10


class MissingObjectError(CorruptError):
    """An object is missing.

    That is damage, unless its value was replaced and collected meanwhile.
    """


class _DamagedError(Exception):
    """A file failed verification. This separates a read error from an error in the file's sync."""


class ObjectFile(NamedTuple):
    path: str
    digest: str
    suffix: str


def is_damage(error: BaseException) -> bool:
    """Return whether an error is about a file's content, and not its permissions, for example."""
    is_bad_medium = isinstance(error, OSError) and error.errno in (errno.EIO, errno.EBADMSG)
    return is_bad_medium or isinstance(error, CorruptError | LimitError)


class Objects:
    """Reads and writes one tree. With `cached`, reads use the back end's cache, if it has one."""

    def __init__(
        self, backend: Backend, tree: str, *, compress: bool, verify: Verify, cached: bool
    ) -> None:
        self.backend = backend
        self.tree = tree
        self.compress = compress
        self.check = {False: Check.NOTHING, True: Check.CHECKSUMS, "digest": Check.DIGEST}[verify]
        self.is_cached = cached and backend.cache_bytes is not None
        """Whether reads go through a local cache, whose copy of an object may be damaged."""
        self._suffixes: tuple[str, ...] = digests.SUFFIXES
        self.ranges = RangeReader(verify=self.verify)
        self.suspects: set[Chunk] = set()
        """The chunks whose damage has interrupted a stream."""

    @property
    def verify(self) -> bool:
        return self.check is not Check.NOTHING

    @property
    def by_checksum(self) -> bool:
        """Whether reads verify by block checksums, where those exist, instead of by digest."""
        return self.check is Check.CHECKSUMS

    def checking(self, at_least: Check = Check.CHECKSUMS) -> Self:
        """Return a view of this tree whose reads are verified, whatever the store's option is."""
        # `copy.copy` imports a module, which fails in a finaliser at exit.
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other.check = max(self.check, at_least)
        return other

    def present(self, digest: str) -> list[ObjectFile]:
        """Return the files of an object. In a directory, spares are not included."""
        if self.backend.requests_may_arrive_late:
            return self._listed(digest)
        stem = digests.path_of(self.tree, digest)
        paths = self.backend.existing([stem + suffix for suffix in digests.SUFFIXES])
        return [ObjectFile(path, digest, path[len(stem) :]) for path in paths]

    def _listed(self, digest: str) -> list[ObjectFile]:
        """Return all files of an object, including spares."""
        listing = self.backend.walk(parent_of(digests.path_of(self.tree, digest)), None, [])
        paths = sorted(path for _, found in listing for path in found if digest in path)
        return [ObjectFile(path, *at) for path in paths if (at := digests.parse_path(path))]

    def exists(self, digest: str) -> bool:
        stem = digests.path_of(self.tree, digest)
        likeliest_first = digests.SUFFIXES[:: -1 if self.compress else 1]
        return any(self.backend.size(stem + suffix) is not None for suffix in likeliest_first)

    def files(self, damage: Damage | None = None) -> Iterator[tuple[ObjectFile, int | None]]:
        """Yield every file, with its size if the listing includes sizes."""
        for _, found in self.folders(damage):
            yield from found.items()

    def folders(
        self, damage: Damage | None = None
    ) -> Iterator[tuple[str, dict[ObjectFile, int | None]]]:
        for folder, found in self.backend.walk(self.tree, digests.is_fan_out_folder, damage):
            parsed = ((path, digests.parse_path(path)) for path in found)
            yield folder, {ObjectFile(path, *at): found[path] for path, at in parsed if at}

    def with_sizes(self) -> Iterator[tuple[ObjectFile, int]]:
        for at, listed in self.files():
            if (size := self.backend.size(at.path) if listed is None else listed) is not None:
                yield at, size

    # Reading

    def open_file(
        self, at: ObjectFile, size: int | None = None, first_bytes: int = BUFFER_BYTES
    ) -> Content | None:
        """Open one file, bypassing the cache.

        The caller is about to read the first `first_bytes`.
        """
        file = self.backend.open(at.path, first_bytes)
        return None if file is None else Content(file, at.digest, at.suffix, size)

    def open(
        self, digest: str, size: int | None = None, *, whole: bool = True, cached: bool = True
    ) -> Content:
        """Open an object in whichever encoding it has.

        `whole` means that all of it will be read.
        """
        if cached and self.is_cached:
            check = partial(self._check_download, digest, size) if whole else None
            first_bytes = whole * (size or BUFFER_BYTES)
            opening = partial(self.backend.open_cached, first_bytes=first_bytes, check=check)
        else:
            opening = partial(self.backend.open_first, first_bytes=whole * BUFFER_BYTES)
        if (file := self._open_first(digest, opening)) is None:
            stem = digests.path_of(self.tree, digest)
            error = MissingObjectError(f"{stem} is missing")
            error.path, error.digest = stem, digest
            raise error
        suffix = file.label.partition(digest)[2]
        # Neighbouring chunks share an encoding, and a wrong guess costs a request.
        if self.is_cached:
            self._suffixes = tuple(sorted(digests.SUFFIXES, key=suffix.__ne__))
        return Content(file, digest, suffix, size)

    def _open_first(
        self, digest: str, opening: Callable[[list[str]], Readable | None]
    ) -> Readable | None:
        stem = digests.path_of(self.tree, digest)
        usual = [stem + suffix for suffix in self._suffixes]
        if (file := opening(usual)) is not None:
            return file
        if not (paths := [at.path for at in self._listed(digest)]):
            return None
        return opening(paths) or opening(usual)  # a collector may have moved a spare back

    def open_raw(self, chunk: Chunk) -> Readable | None:
        """Open an uncompressed object as a local file, if possible. The caller must verify it."""
        digest, size = chunk.digest, chunk.size
        if self.is_cached and size > (self.backend.cache_bytes or 0):
            return None
        check = partial(self._check_download, digest, size)
        file = self.backend.open_cached([digests.path_of(self.tree, digest)], size, check)
        if file is not None and (file.size != size or file.local_path is None):
            file.release()
            return None
        return file

    def _check_download(self, digest: str, size: int | None, file: Readable) -> None:
        content = Content(file, digest, file.label.partition(digest)[2], size)
        try:
            content.check()
        except CorruptError as error:
            content.blame(error)
            raise

    def read(
        self,
        digest: str,
        size: int | None,
        use: Callable[[Content], R],
        *,
        whole: bool = True,
        keep_open: bool = False,
    ) -> R:
        """Call `use` with the open object. This is the only place that retries after damage.

        Data from a network or a cache is read a second time. The first failure has dropped the
        cached copy, or has marked the object for the next writer to repair.
        """

        def attempt() -> R:
            content = self.open(digest, size, whole=whole)
            try:
                result = use(content)
            except BaseException as error:
                content.__exit__(None, error)
                raise
            if not keep_open:
                content.file.release()
            return result

        try:
            return again_if_stale(attempt)
        except CorruptError as error:
            if self.backend.directory is not None or isinstance(error, MissingObjectError):
                raise
        return attempt()

    def read_range(self, digest: str, size: int, start: int, stop: int) -> Memory:
        """Return the verified bytes from `start` to `stop` of an object that has no checksums."""
        return self.read(digest, size, lambda found: self.ranges.read(found, start, stop))

    def distrust(self, digest: str) -> None:
        """Mark an object as damaged, for a reader that found that without opening a `Content`."""
        for at in [] if self.is_cached else self.present(digest):
            if (file := self.backend.open(at.path, 0)) is not None:
                with file:
                    file.mark_damaged()

    # Writing

    def add(self, writer: Writer, digest: str, data: Data, width: int | None = None) -> bool:
        """Store `data` under its digest, and return whether it had to be written.

        `data` must not change during the call.
        """
        make = partial(self.encode, digest, data, width)
        return self.add_file(writer, digest, len(data), make, data)

    def encode(self, digest: str, data: Data, width: int | None) -> tuple[list[Data], str]:
        """Return the pieces of an object's file, and its suffix. `width` is as in `jobs.Write`."""
        encoded = engine.encode([(data, width)])[0] if self.compress else None
        return frames.file_of(data, digest, width, encoded)

    def add_file(
        self,
        writer: Writer,
        digest: str,
        size: int | None,
        make: Callable[[], tuple[Payload, str]],
        data: Data | None = None,
        listed: list[ObjectFile] | None = None,
    ) -> bool:
        """Store an object unless a valid copy exists, and return whether it had to be written.

        `make` returns the file's content and suffix. `data` is the object's content, and `listed`
        its existing files, if the caller has them already.
        """
        valid, damaged = self._adopt(writer, digest, size, data, listed)
        if valid and not damaged:
            return False
        payload, suffix = make()
        path = digests.path_of(self.tree, digest, suffix)
        if damaged:
            shielded(partial(self._repair, writer, payload, ObjectFile(path, digest, suffix), size))
        else:
            writer.add(payload, path)
        return True

    def _repair(self, writer: Writer, payload: Payload, at: ObjectFile, size: int | None) -> None:
        # Without the lock, two repairs in different encodings could remove each other's file.
        with self.backend.local.exclusively("repair"):
            writer.overwrite_durably(payload, at.path)
            for other in self._adopt(writer, at.digest, size)[1]:
                if other != at.path:
                    writer.retire(other)
            writer.sync([parent_of(at.path)])

    def adopt(self, writer: Writer, chunk: Chunk, *, checked: bool = False) -> None:
        """Verify an object that a new manifest will reference, and make it durable."""
        with self.open(chunk.digest, chunk.size, whole=False, cached=False) as content:
            if not checked and self._needs_check(content):
                content.check()
            writer.adopt(content.file)

    def _needs_check(self, content: Content) -> bool:
        return self.verify if content.file.is_intact is None else not content.file.is_intact

    def _adopt(
        self,
        writer: Writer,
        digest: str,
        size: int | None,
        data: Data | None = None,
        listed: list[ObjectFile] | None = None,
    ) -> tuple[bool, list[str]]:
        """Adopt the valid copies. Return whether there was one, and the damaged paths."""
        valid, damaged = False, []
        for at in self.present(digest) if listed is None else listed:
            try:
                if again_if_stale(partial(self._adopt_file, writer, at, size, data)):
                    valid |= not writer.may_vanish(at.path)
                else:
                    # The file was removed, or is a dangling link. A link needs repair, because
                    # `add` could mistake it for a stored file.
                    damaged += self.backend.existing([at.path])
            except _DamagedError:
                damaged.append(at.path)
        return valid, damaged

    def _adopt_file(
        self, writer: Writer, at: ObjectFile, size: int | None, data: Data | None
    ) -> bool:
        """Verify and adopt one file. Return whether it exists."""
        with ExitStack() as stack:
            try:
                if (file := self.backend.open(at.path, 0)) is None:
                    return False
                if writer.knows(stack.enter_context(file)):
                    return True
                content = Content(file, at.digest, at.suffix, size)
                if checked := self._needs_check(content):
                    content.check(data)
            except (CorruptError, OSError) as error:
                if is_damage(error):
                    raise _DamagedError from error
                raise
            writer.adopt(file, checked=checked)
        return True
