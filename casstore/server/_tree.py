"""A store's names as MLFS shows them: a tree of files, with a `.meta` file beside each tensor."""

import re
from contextlib import suppress
from urllib.parse import quote

from casstore import Store, TensorSpec
from casstore._core import Repository, Tensor
from casstore.errors import CasStoreError, NotFoundError
from casstore.server._errors import NothingToDeleteError
from casstore.server._protocol import META, BadRequestError, format_spec, parse_spec, quoted

_NOT_TEXT = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def format_meta(spec: TensorSpec) -> bytes:
    lines = format_spec(spec)[0], len(spec.shape), *spec.shape
    return "".join(f"{line}\n" for line in lines).encode()


def parse_meta(name: str, meta: bytes) -> TensorSpec:
    match meta.decode("utf-8", "replace").split():
        case [dtype, rank, *dims] if rank == str(len(dims)):
            return parse_spec(dtype, ",".join(dims))
    raise BadRequestError(f"{quoted(name + META)} is not a dtype, a rank, and one size a line")


def tensor_spec(store: Store, name: str) -> TensorSpec | None:
    """The spec of a name that holds a bare array, or else None."""
    with suppress(CasStoreError):  # a value that cannot be read can still be listed and deleted
        node = Repository.of(store).snapshot(name, inline=False).node()
        if isinstance(node, Tensor) and node.is_array:
            return node.spec
    return None


def _files_of(store: Store, name: str, top: str) -> list[str]:
    return [name, name + META] if name != top and tensor_spec(store, name) else [name]


def listing(store: Store, top: str) -> str:
    """List the files, one a line. No newline ends it: clients take every part for a path."""
    files = {file for name in store.names(top) for file in _files_of(store, name, top)}
    if top and not files:
        raise NotFoundError(f"there is nothing at or below {quoted(top)}")
    return "\n".join(
        _NOT_TEXT.sub(lambda match: quote(match[0], errors="surrogatepass"), f"/{file}")
        for file in sorted(files)
    )


def with_extension(store: Store, stem: str) -> str:
    """The name that is `stem`, a dot and an extension. Only one folder is listed."""
    siblings = Repository.of(store).manifests.siblings(f"{stem}.")
    found = [
        each for each in siblings if each.startswith(f"{stem}.") and "/" not in each[len(stem) :]
    ]
    if not found:
        raise NotFoundError(f"there is no file named {quoted(stem)}, with or without an extension")
    return min(found, key=lambda name: (name.endswith(META), name))


def delete(store: Store, top: str, *, recursive: bool) -> tuple[int, int]:
    """Delete names, and count the files and folders that went, as MLFS does."""
    files: set[str] = set()
    for name in store.names(top) if recursive else [top]:
        shown = _files_of(store, name, top)
        with suppress(NotFoundError):  # someone else was first
            store.delete(name)
            files.update(shown)
    if not files:
        raise NothingToDeleteError(f"there is nothing to delete at {quoted(top)}")
    folders = {file[:at] for file in files for at in range(len(top), len(file)) if file[at] == "/"}
    return len(files), len(folders)
