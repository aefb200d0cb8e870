"""Implements `store.writer()`, which stores a value a piece at a time and commits it atomically."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, Self

import anyio

from casstore._format import limits
from casstore._format.names import check_name
from casstore._format.tree import (
    SEQUENCES,
    Branch,
    Key,
    Node,
    Path,
    Tensor,
    format_path,
    node_at,
    path_of,
    tensors_in,
    to_json,
)
from casstore._repository.objects.sources import MemorySource, Source
from casstore._repository.ordering import Ticket
from casstore._repository.pending import PendingChunks
from casstore._repository.repository import Repository
from casstore._repository.transaction import Transaction
from casstore._runtime.jobs import AsyncRunner
from casstore._values.info import Info
from casstore._values.saving import fits_manifest, save
from casstore._values.tree.flattening import Flattened
from casstore.errors import ConflictError, MismatchError


class Writer:
    """Stores each piece when it is set, and commits all pieces at the end of the `with` block.

    If the block raises, nothing is committed. A writer holds no lock between calls, and `gc()`
    keeps its pieces. Several threads may set different keys at once.
    """

    def __init__(
        self,
        repository: Repository,
        name: str,
        meta: Any,
        condition: tuple[bool, str | None],
        source: str | None,
    ) -> None:
        repository.require_writable()
        self._repository = repository
        self._name = check_name(name)
        self._source = None if source is None else check_name(source)
        self._condition = condition
        self._meta = Flattened.of(None, meta).meta
        self._root: Node = Branch("dict", {})
        self._inline: dict[Tensor, Source] = {}  # copies of the tensors for the manifest
        self._inline_bytes = 0
        self._inherited: frozenset[Tensor] = frozenset()  # the tensors from `source`
        self._pending: PendingChunks | None = None
        self._was_opened = False
        self._info: Info | None = None

    @property
    def info(self) -> Info:
        """The version that was committed."""
        if self._info is None:
            raise ValueError(
                f"the writer of {self._name!r} has not committed: "
                "read `info` after its `with` block has ended without an error"
            )
        return self._info

    def __enter__(self) -> Self:
        with self._opening_ticket() as ticket:
            self._open(ticket)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if error is None:
                with self._repository.ticket(self._name) as ticket:
                    self._commit(ticket)
        finally:
            self._close()

    def set(self, key: Key, value: Any) -> None:
        """Store any value that `Store.save` accepts, at a top-level key or a tuple path.

        Missing dicts along the path are created. `writer[key] = value` does the same.
        """
        path, piece = self._flatten(key, value)
        self._store(piece)
        self._attach(path, piece)

    __setitem__ = set

    def __delitem__(self, key: Key) -> None:
        self._require_open()
        old = node_at(self._name, self._root, path := path_of(key))
        parent = node_at(self._name, self._root, path[:-1])
        if not path or not isinstance(parent, Branch) or parent.kind in SEQUENCES:
            raise MismatchError(
                f"cannot delete {format_path(path)}: only items of a dict can be deleted"
            )
        self._parent_of(path, create=False, verb="delete")
        del parent.children[path[-1]]
        self._drop_inline(old)

    def _opening_ticket(self) -> Ticket:
        return self._repository.ticket(self._name, self._source or self._name)

    def _require_open(self) -> PendingChunks:
        if self._pending is None:
            raise ValueError(f"the writer of {self._name!r} works only inside its `with` block")
        return self._pending

    def _open(self, ticket: Ticket) -> None:
        if self._was_opened:
            raise ValueError(
                f"the writer of {self._name!r} was already used: call store.writer() again"
            )
        self._was_opened, self._pending = True, self._repository.pending_chunks()
        try:
            self._repository.write(ticket, self._start)
        except BaseException:
            self._close()
            raise

    def _start(self, transaction: Transaction) -> None:
        """Check the write's condition. With a source, take over its tree and pin its chunks."""
        transaction.manifests.check_condition(self._name, *self._condition)  # fail early
        if self._source is None:
            return
        snapshot = self._repository.snapshot(self._source, verify=True)
        self._root, inline = snapshot.node(), snapshot.read_inline()
        self._meta = snapshot.manifest.meta if self._meta is None else self._meta
        for _, tensor in tensors_in(self._root):
            if tensor.inline_at is not None:
                content = inline[tensor.inline_at :][: tensor.spec.nbytes]
                self._inline[tensor] = MemorySource(tensor.kind, tensor.spec, {}, content)
                tensor.inline_at = None
        self._inherited = frozenset(tensor for _, tensor in tensors_in(self._root))
        self._inline_bytes = inline.size
        self._require_open().pin(transaction, snapshot.manifest.chunks)

    def _flatten(self, key: Key, value: Any) -> tuple[Path, Flattened]:
        """Validate a key and flatten its value. This runs on the caller's thread."""
        self._require_open()
        self._parent_of(path := path_of(key), create=False)
        piece = Flattened.of(value, root=format_path(path))
        limits.enforce("the depth of nesting", len(path), limits.NESTING)
        to_json(piece.value, [], len(path) + 1)  # raises if the piece would be nested too deeply
        return path, piece

    def _store(self, piece: Flattened) -> None:
        """Store the large tensors. Keep only copies of the inline tensors in `piece.sources`."""
        pending, large = self._require_open(), {}
        for tensor, source in list(piece.sources.items()):
            if fits_manifest(tensor.spec.nbytes, self._inline_bytes):
                piece.sources[tensor] = source.copy()
                self._inline_bytes += tensor.spec.nbytes
            else:
                large[tensor] = piece.sources.pop(tensor)
        if large:
            self._repository.write(None, lambda writing: pending.pin(writing, writing.put(large)))

    def _attach(self, path: Path, piece: Flattened) -> None:
        """Insert a stored piece into the tree, replacing what was at `path`."""
        self._require_open()
        self._inline.update(piece.sources)
        if (parent := self._parent_of(path, create=True)) is None:
            old, self._root = self._root, piece.value
        else:
            old, parent.children[path[-1]] = parent.children.get(path[-1]), piece.value
        self._drop_inline(old)

    def _drop_inline(self, node: Node) -> None:
        for _, tensor in tensors_in(node):
            if self._inline.pop(tensor, None) is not None:
                self._inline_bytes -= tensor.spec.nbytes

    def _parent_of(self, path: Path, *, create: bool, verb: str = "set") -> Branch | None:
        """Return the container of the item at `path`, or None for the root.

        Raise `MismatchError` if no item can be there. With `create`, add missing dicts along the
        path.
        """
        parent: Branch | None = None
        node = self._root
        for depth, segment in enumerate(path):
            if not isinstance(node, Branch) or node.kind in ("size", "object"):
                problem = (
                    f"{format_path(path[:depth])} is not a container, so replace it as a whole"
                )
                raise MismatchError(f"cannot {verb} {format_path(path)}: {problem}")
            parent = node
            if parent.kind in SEQUENCES and segment not in range(len(parent.children) + 1):
                raise MismatchError(
                    f"cannot set {format_path(path)}: {format_path(path[:depth])} is a "
                    f"{parent.kind} of {len(parent.children)}, so use an existing index, "
                    "or its length to append"
                )
            if create and depth < len(path) - 1:
                parent.children.setdefault(segment, Branch("dict", {}))
            node = parent.children.get(segment, Branch("dict", {}))
        return parent

    def _commit(self, ticket: Ticket) -> None:
        self._require_open()

        def commit(transaction: Transaction) -> None:
            tensors = [tensor for _, tensor in tensors_in(self._root)]
            new = (tensor for tensor in tensors if tensor not in self._inherited)
            if missing := transaction.count_missing(c for tensor in new for c in tensor.chunks):
                raise ConflictError(
                    f"{self._name!r} is not saved: {missing} of its chunks have gone from the "
                    "store. This happens if gc runs with offline=True, or if the writer is paused "
                    "for so long that gc considers it dead. Write the value again"
                )
            inherited = self._inherited.intersection(tensors)
            transaction.keep(chunk for tensor in inherited for chunk in tensor.chunks)
            # Use the order of the tree, so that the manifest is the same as after `Store.save`.
            inline = {tensor: self._inline[tensor] for tensor in tensors if tensor in self._inline}
            flattened = Flattened(self._root, self._meta, inline)
            self._info = save(self._name, flattened, *self._condition, transaction)

        self._repository.write(ticket, commit)

    def _close(self) -> None:
        pending, self._pending = self._pending, None
        self._root, self._inline, self._inherited = None, {}, frozenset()
        if pending is not None:
            pending.close()


class AsyncWriter:
    """A `Writer` for `async with`. Store pieces with `await writer.set(key, value)`."""

    def __init__(self, writer: Writer, runner: AsyncRunner) -> None:
        self._writer = writer
        self._runner = runner
        self._lock = anyio.Lock()

    @property
    def info(self) -> Info:
        """The version that was committed."""
        return self._writer.info

    async def __aenter__(self) -> Self:
        try:
            await self._run(self._writer._open, self._writer._opening_ticket())
        except anyio.get_cancelled_exc_class():  # the writer may have opened all the same
            await self._runner.clean_up(self._writer._close)
            raise
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        writer = self._writer
        try:
            if error is None:
                async with self._lock:
                    await self._run(writer._commit, writer._repository.ticket(writer._name))
        finally:
            await self._runner.clean_up(writer._close)

    async def _run(self, step: Callable[[Ticket], None], ticket: Ticket) -> None:
        with ticket:
            await self._runner.run(
                partial(step, ticket), wait_if_cancelled=True, on_queued=ticket.start
            )

    async def set(self, key: Key, value: Any) -> None:
        """Store a piece, like `Writer.set`. Calls from several tasks run one after another."""
        async with self._lock:
            path, piece = self._writer._flatten(key, value)
            await self._runner.run(partial(self._writer._store, piece), wait_if_cancelled=True)
            self._writer._attach(path, piece)

    def __setitem__(self, key: Key, value: Any) -> NoReturn:
        raise TypeError("an assignment cannot be awaited: use `await writer.set(key, value)`")

    def __delitem__(self, key: Key) -> None:
        del self._writer[key]
