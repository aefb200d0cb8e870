"""What the file system under a store can do."""

import os
import platform
import re
from contextlib import suppress
from dataclasses import dataclass

_LOCAL = frozenset({"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "tmpfs", "overlay"})
_HONOURS_SYNCFS = frozenset({"ext4", "xfs", "btrfs"})
_ON_BLOCK_DEVICE = frozenset({"ext4", "xfs"})
_QUIET_DIRTY_BYTES = 64 << 20


@dataclass(frozen=True)
class Mount:
    kind: str = "unknown"
    options: frozenset[str] = frozenset()

    @property
    def is_local(self) -> bool:
        return self.kind in _LOCAL

    @property
    def on_block_device(self) -> bool:
        """Whether it pays to steer the page cache. Elsewhere, the file system's own ways stand."""
        return self.kind in _ON_BLOCK_DEVICE

    @property
    def lock_hazard(self) -> str | None:
        """Why a lock taken here may go unseen on another host."""
        if self.kind in ("nfs", "nfs4"):
            unsafe = self.options & {"nolock", "local_lock=all", "local_lock=flock"}
        elif self.kind == "lustre":
            unsafe = frozenset() if "flock" in self.options else frozenset({"no flock"})
        elif self.kind in ("cifs", "smb3"):
            unsafe = self.options & {"nobrl"}
        elif self.kind.partition(".")[0] in ("fuse", "9p", "virtiofs", "gpfs", "beegfs"):
            return f"{self.kind} may keep locks to one host"
        else:
            return None
        return f"{self.kind} is mounted with {min(unsafe)}" if unsafe else None

    def suits_syncfs(self) -> bool:
        """`syncfs` hides errors before Linux 5.8, and waits for other jobs' dirty data."""
        kernel = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
        if self.kind not in _HONOURS_SYNCFS or kernel < (5, 8):
            return False
        dirty = re.search(r"^Dirty:\s+(\d+) kB", _read_proc("meminfo"), re.MULTILINE)
        return dirty is not None and int(dirty[1]) << 10 < _QUIET_DIRTY_BYTES


def mount_of(path: str) -> Mount:
    return find_mount(os.path.realpath(path), _read_proc("mounts"))


def find_mount(path: str, table: str) -> Mount:
    best, longest = Mount(), -1
    for line in table.split("\n"):
        if len(fields := line.split(" ")) < 4:
            continue
        point = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), fields[1]).rstrip("/")
        if f"{path}/".startswith(f"{point}/") and len(point) >= longest:
            best, longest = Mount(fields[2], frozenset(fields[3].split(","))), len(point)
    return best


def _read_proc(name: str) -> str:
    with suppress(FileNotFoundError, PermissionError), open(f"/proc/{name}", "rb") as file:
        return os.fsdecode(file.read())
    return ""
