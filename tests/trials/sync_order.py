"""Holds the order of system calls to the least that POSIX promises.

ext4 commits all pending renames together, so a power cut there cannot show that one folder's sync
is missing. Here a file's data is durable only once that file is synced, and an entry only once its
own folder is.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from casstore._format import manifest
from tests.trials import syscalls, workload


class _Model:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._unsynced_data: set[int] = set()
        self._unsynced_entries: set[Path] = set()
        self._were_empty: set[Path] = set()  # removed folders that may come back, with nothing
        self.strict = True
        self.calls = 0

    def __call__(self, name: str, real: Callable[..., Any], arguments: Any) -> Any:
        self.calls += 1
        if name == "syncfs":
            self._unsynced_data.clear()
            self._unsynced_entries.clear()
        elif name == "fsync":
            folder = Path(os.readlink(f"/proc/self/fd/{arguments[0]}"))
            self._unsynced_data.discard(os.fstat(arguments[0]).st_ino)
            self._unsynced_entries -= {at for at in self._unsynced_entries if at.parent == folder}
        elif name == "write":
            self._unsynced_data.add(os.fstat(arguments[0]).st_ino)
        elif name in ("rename", "link") and self.strict:
            self._before_publishing(*map(Path, arguments))
        elif name == "unlink" and self._is_in("chunks", Path(arguments[0])):
            pending = [at for at in self._unsynced_entries if self._is_in("names", at)]
            pending = [at for at in pending if at not in self._were_empty]
            assert not pending, f"a chunk is removed while {pending[0]} could come back"
        result = real(*arguments)
        if name == "rmdir":  # what it held is gone for good once it is
            held = {at for at in self._unsynced_entries if at.parent == Path(arguments[0])}
            self._unsynced_entries -= held
            if held <= self._were_empty:
                self._were_empty.add(Path(arguments[0]))
        elif name == "mkdir":
            self._were_empty.discard(Path(arguments[0]))
        if name in ("rename", "link", "unlink", "mkdir", "rmdir"):
            self._unsynced_entries.add(Path(arguments[-1]))
        return result

    def require_durable(self, path: Path) -> None:
        if path.exists():
            assert path.stat().st_ino not in self._unsynced_data, f"{path} is not synced"
        for entry in (path, *path.parents):
            assert entry not in self._unsynced_entries, f"the entry of {entry} is not synced"

    def require_all_durable(self) -> None:
        """All but chunks, which matter only once a manifest lists them."""
        self.require_durable(self._root / "casstore.json")
        for path in self._root.glob("datasets/*/*"):
            self.require_durable(path)
        for tree in ("names", "blobs"):
            changed = {at for at in self._unsynced_entries if self._is_in(tree, at)}
            for path in (changed - self._were_empty) | set((self._root / tree).rglob("*")):
                self.require_durable(path)

    def _is_in(self, tree: str, path: Path) -> bool:
        return path.is_relative_to(self._root / tree)

    def _before_publishing(self, source: Path, target: Path) -> None:
        assert source.stat().st_ino not in self._unsynced_data, f"{target} is published unsynced"
        if target.suffix == ".manifest":
            data, label = source.read_bytes(), str(target.relative_to(self._root))
            head = data[: manifest.head_size(data, len(data), label)]
            for digest in (c.digest for c in manifest.decode_head(head, len(data), label).chunks):
                (chunk,) = self._root.glob(f"chunks/{digest[:2]}/{digest[2:4]}/{digest}*")
                self.require_durable(chunk)


def run(folder: Path, repeats: int, seed: int) -> str:
    calls = 0
    for repeat in range(repeats):
        root = folder.resolve() / str(repeat) / "store"
        model = _Model(root)
        model._unsynced_entries |= {root, root.parent}  # made by `os.makedirs`, which is not seen
        with workload.scaled_down():
            steps = workload.steps(seed + repeat)
        with workload.scaled_down(), syscalls.intercepted(model):
            for step in steps:
                if step.set_up:
                    model.strict = False
                    step.set_up(root)
                    model.strict = True
                step.act(root)
                model.require_all_durable()
        calls += model.calls
    return f"{calls:,} system calls in order"
