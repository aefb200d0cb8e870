"""Presents a store's names as MLFS does: a tree of files, with a `.meta` beside each tensor."""

import re
from contextlib import suppress
from urllib.parse import quote

from casstore import Store, TensorSpec
from casstore._core import Repository, Tensor
from casstore.errors import CasStoreError, NotFoundError
from casstore.server._errors import http_error
from casstore.server._protocol import META, BadRequestError, format_spec, parse_spec, quoted

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def format_meta(spec: TensorSpec) -> bytes:
    lines = format_spec(spec)[0], len(spec.shape), *spec.shape
    return "".join(f"{line}\n" for line in lines).encode()


def parse_meta(name: str, meta: bytes) -> TensorSpec:
    match meta.decode("utf-8", "replace").split():
        case [dtype, rank, *dims] if rank == str(len(dims)):
            return parse_spec(dtype, ",".join(dims))
    raise BadRequestError(
        f"{quoted(name + META)} is not a dtype, a rank and the sizes, one per line"
    )


def tensor_spec(store: Store, name: str) -> TensorSpec | None:
    """Return the spec of the value at `name` if the value is a single array, and otherwise None."""
    with suppress(CasStoreError):  # a value that cannot be read can still be listed and deleted
        node = Repository.of(store).snapshot(name, inline=False).node()
        if isinstance(node, Tensor) and node.is_array:
            return node.spec
    return None


def _files_of(store: Store, name: str, prefix: str) -> list[str]:
    return [name, name + META] if name != prefix and tensor_spec(store, name) else [name]


def listing(store: Store, prefix: str) -> str:
    """List the files, one per line. MLFS clients would read a final newline as an empty path."""
    files = {file for name in store.names(prefix) for file in _files_of(store, name, prefix)}
    if prefix and not files:
        raise NotFoundError(f"there is nothing at or below {quoted(prefix)}")
    return "\n".join(
        _UNPRINTABLE.sub(lambda match: quote(match[0], errors="surrogatepass"), f"/{file}")
        for file in sorted(files)
    )


def delete(store: Store, prefix: str, *, recursive: bool) -> tuple[int, int]:
    """Delete names, and return the numbers of files and folders removed, as MLFS does."""
    files: set[str] = set()
    for name in store.names(prefix) if recursive else [prefix]:
        name_files = _files_of(store, name, prefix)
        with suppress(NotFoundError):  # the name never existed, or another client deleted it
            store.delete(name)
            files.update(name_files)
    if not files:
        raise http_error(417, NotFoundError, f"there is nothing to delete at {quoted(prefix)}")
    folders = {file[:i] for file in files for i in range(len(prefix), len(file)) if file[i] == "/"}
    return len(files), len(folders)
