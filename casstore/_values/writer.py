"""`store.writer()`: a value that is stored a piece at a time, and committed at once."""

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
    node_at,
    path_of,
    show,
    tensors_in,
    to_json,
)
from casstore._repository.objects.sources import MemorySource, Source
from casstore._repository.ordering import Ticket
from casstore._repository.pending import PendingChunks
from casstore._repository.repository import Repository
from casstore._repository.transaction import Transaction
from casstore._runtime.jobs import Bridge
from casstore._values.info import Info
from casstore._values.saving import fits_manifest, save
from casstore._values.tree.flattening import Flattened
from casstore.errors import ConflictError, MismatchError


class Writer:
    """Stores each piece when it is set, and commits them all on leaving `with`.

    After an exception it commits nothing. It holds no lock between calls, and `gc()` spares its
    pieces. Several threads may set different keys.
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
        self._small: dict[Tensor, Source] = {}  # private copies, for the manifest
        self._small_bytes = 0
        self._inherited: frozenset[Tensor] = frozenset()
        self._pending: PendingChunks | None = None
        self._was_opened = False
        self._info: Info | None = None

    @property
    def info(self) -> Info:
        """The version that was committed."""
        if self._info is None:
            raise ValueError(f"the writer of {self._name!r} has committed nothing")
        return self._info

    def __enter__(self) -> Self:
        with self._ticket() as ticket:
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
        """Store anything that `Store.save` takes, at a top-level key or a tuple path.

        Dicts on the way are made as needed. `writer[key] = value` is short for it.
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
            raise MismatchError(f"cannot delete {show(path)}: it is not an item of a dict")
        self._parent_of(path, create=False, verb="delete")
        del parent.children[path[-1]]
        self._forget(old)

    def _ticket(self) -> Ticket:
        return self._repository.ticket(self._name, self._source or self._name)

    def _require_open(self) -> PendingChunks:
        if self._pending is None:
            raise ValueError(f"the writer of {self._name!r} works only inside its `with` block")
        return self._pending

    def _open(self, ticket: Ticket) -> None:
        if self._was_opened:
            raise ValueError(f"the writer of {self._name!r} has been used: make a new one")
        self._was_opened, self._pending = True, self._repository.pending_chunks()
        try:
            self._repository.write(ticket, self._start)
        except BaseException:
            self._close()
            raise

    def _start(self, transaction: Transaction) -> None:
        transaction.manifests.check_condition(self._name, *self._condition)  # early, to save work
        if self._source is None:
            return
        snapshot = self._repository.snapshot(self._source, verify=True)
        self._root, inline = snapshot.node(), snapshot.read_inline()
        self._meta = snapshot.manifest.meta if self._meta is None else self._meta
        for _, tensor in tensors_in(self._root):
            if tensor.inline_at is not None:
                content = inline[tensor.inline_at :][: tensor.spec.nbytes]
                self._small[tensor] = MemorySource(tensor.kind, tensor.spec, {}, content)
                tensor.inline_at = None
        self._inherited = frozenset(tensor for _, tensor in tensors_in(self._root))
        self._small_bytes = inline.size
        self._require_open().pin(transaction, snapshot.manifest.chunks)

    def _flatten(self, key: Key, value: Any) -> tuple[Path, Flattened]:
        """Check a piece and its place, on the caller's thread."""
        self._require_open()
        self._parent_of(path := path_of(key), create=False)
        piece = Flattened.of(value, root=show(path))
        limits.enforce("the depth of nesting", len(path), limits.NESTING)
        to_json(piece.value, [], len(path) + 1)  # raises if it is too deep in that place
        return path, piece

    def _store(self, piece: Flattened) -> None:
        """Store the large tensors, and leave copies of the small ones as the piece's sources."""
        pending, large = self._require_open(), {}
        for tensor, source in list(piece.sources.items()):
            if fits_manifest(tensor.spec.nbytes, self._small_bytes):
                piece.sources[tensor] = source.copy()
                self._small_bytes += tensor.spec.nbytes
            else:
                large[tensor] = piece.sources.pop(tensor)
        if large:
            self._repository.write(None, lambda writing: pending.pin(writing, writing.put(large)))

    def _attach(self, path: Path, piece: Flattened) -> None:
        self._require_open()
        self._small.update(piece.sources)
        if (parent := self._parent_of(path, create=True)) is None:
            old, self._root = self._root, piece.value
        else:
            old, parent.children[path[-1]] = parent.children.get(path[-1]), piece.value
        self._forget(old)

    def _forget(self, node: Node) -> None:
        for _, tensor in tensors_in(node):
            if self._small.pop(tensor, None) is not None:
                self._small_bytes -= tensor.spec.nbytes

    def _parent_of(self, path: Path, *, create: bool, verb: str = "set") -> Branch | None:
        parent: Branch | None = None
        node = self._root
        for depth, segment in enumerate(path):
            if not isinstance(node, Branch) or node.kind in ("size", "object"):
                raise MismatchError(
                    f"cannot {verb} {show(path)}: {show(path[:depth])} is no container"
                )
            parent = node
            if parent.kind in SEQUENCES and segment not in range(len(parent.children) + 1):
                problem = f"{show(path[:depth])} is a {parent.kind} of {len(parent.children)}"
                raise MismatchError(f"cannot set {show(path)}: {problem}")
            if create and depth < len(path) - 1:
                parent.children.setdefault(segment, Branch("dict", {}))
            node = parent.children.get(segment, Branch("dict", {}))
        return parent

    def _commit(self, ticket: Ticket) -> None:
        self._require_open()

        def commit(transaction: Transaction) -> None:
            tensors = [tensor for _, tensor in tensors_in(self._root)]
            own = (c for tensor in tensors if tensor not in self._inherited for c in tensor.chunks)
            if missing := transaction.count_missing(own):
                raise ConflictError(
                    f"{self._name!r} is not saved: {missing} of its chunks have gone, "
                    "as they do if gc runs offline, or takes a paused writer for dead"
                )
            transaction.keep(
                c for each in self._inherited.intersection(tensors) for c in each.chunks
            )
            # In the order of the tree, so that the manifest is the one that `save` would write.
            small = {tensor: self._small[tensor] for tensor in tensors if tensor in self._small}
            flattened = Flattened(self._root, self._meta, small)
            self._info = save(self._name, flattened, *self._condition, transaction)

        self._repository.write(ticket, commit)

    def _close(self) -> None:
        pending, self._pending = self._pending, None
        self._root, self._small, self._inherited = None, {}, frozenset()
        if pending is not None:
            pending.close()


class AsyncWriter:
    """`Writer` for `async with`. Pieces are stored by `await writer.set(key, value)`."""

    def __init__(self, writer: Writer, bridge: Bridge) -> None:
        self._writer = writer
        self._bridge = bridge
        self._turn = anyio.Lock()

    @property
    def info(self) -> Info:
        """The version that was committed."""
        return self._writer.info

    async def __aenter__(self) -> Self:
        with self._writer._ticket() as ticket:
            try:
                opening = partial(self._writer._open, ticket)
                await self._bridge.run(opening, outlast=True, on_queued=ticket.start)
            except anyio.get_cancelled_exc_class():  # perhaps a moment too late
                await self._bridge.clean_up(self._writer._close)
                raise
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        writer = self._writer
        try:
            if error is None:
                async with self._turn:
                    with writer._repository.ticket(writer._name) as ticket:
                        commit = partial(writer._commit, ticket)
                        await self._bridge.run(commit, outlast=True, on_queued=ticket.start)
        finally:
            await self._bridge.clean_up(writer._close)

    async def set(self, key: Key, value: Any) -> None:
        """As `Writer.set`. Several tasks may call it, and their pieces are stored in turn."""
        async with self._turn:
            path, piece = self._writer._flatten(key, value)
            await self._bridge.run(partial(self._writer._store, piece), outlast=True)
            self._writer._attach(path, piece)

    def __setitem__(self, key: Key, value: Any) -> NoReturn:
        raise TypeError("an assignment cannot be awaited: use `await writer.set(key, value)`")

    def __delitem__(self, key: Key) -> None:
        del self._writer[key]
