"""The small files that stand where Lightning, and its users' scripts, look for checkpoints."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from casstore import Info, Store
from casstore._core import replacing
from casstore.errors import CorruptError, NotFoundError

_START = b"This checkpoint is in a casstore. Load it with casstore.integrations.lightning.\n"

AnyPath = str | os.PathLike[str]


class Pointer(NamedTuple):
    store: str
    name: str
    version: str | None


def local(path: AnyPath) -> Path:
    """The absolute path, with the links in its folder resolved, as `ModelCheckpoint` has it."""
    text = os.fspath(path).removeprefix("file://")
    if "://" in text:
        raise ValueError(
            f"{text} is no local path: give the bucket to the Store, and Lightning a local folder"
        )
    found = Path(os.path.abspath(os.path.expanduser(text)))
    return found.parent.resolve() / found.name


def name_of(path: Path) -> str:
    return path.as_posix().removeprefix("/")


def read(path: Path) -> Pointer | None:
    """None if there is no file, or a real checkpoint."""
    if not os.path.isfile(path):
        return None
    with suppress(FileNotFoundError), path.open("rb") as file:
        if file.read(len(_START)) == _START:
            return Pointer(**json.load(file))
    return None


def is_foreign(path: Path) -> bool:
    return path.exists() and read(path) is None


def write(path: Path, store: Store, info: Info | None) -> None:
    """Point to a version that is durable. `ckpt_path="last"` goes by the file's time."""
    pointer = Pointer(store.location, name_of(path), info.version if info else None)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink():  # of `save_last="link"`, whose target must stay as it is
        path.unlink()
    with replacing(path) as file:
        file.write(_START + json.dumps(pointer._asdict()).encode() + b"\n")
        file.flush()
        if info is not None:
            os.utime(file.fileno(), (info.saved_at.timestamp(),) * 2)


def restore(store: Store, folder: AnyPath, start: str = "") -> None:
    """Point to the folder's checkpoints whose file names begin so, where pointers are lost or old.

    That is so on a new machine, and after a kill between a commit and its pointer.
    """
    folder = local(os.path.join(folder, "file")).parent
    for name in store.names(name_of(folder)):
        path = folder / name.rpartition("/")[2]
        if name != name_of(path) or not path.name.startswith(start) or is_foreign(path):
            continue
        try:
            info = store.info(name)
        except NotFoundError:
            continue
        except CorruptError:  # its load will say so, where no pointer would restart the training
            info = None
        found = read(path)
        if found is None or (info and found.name == name and found.version != info.version):
            write(path, store, info)
