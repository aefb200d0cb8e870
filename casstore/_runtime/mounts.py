"""What the file system under a store can do."""

import os
import platform
import re
from dataclasses import dataclass

from casstore._runtime.memory import libc
from casstore._runtime.process import read_kernel_file

_LOCAL = frozenset(
    {"ext2", "ext3", "ext4", "xfs", "btrfs", "bcachefs", "f2fs", "jfs", "zfs", "tmpfs", "ramfs"}
    | {"overlay", "exfat", "vfat", "ntfs3", "fuseblk"}
)
# Shared file systems whose `flock` works across hosts, with the mount options that disable that.
_LOCAL_LOCK_OPTIONS = {
    "nfs": {"nolock", "local_lock=all", "local_lock=flock"},
    "lustre": {"localflock", "noflock", "nolock"},
    "cifs": {"nobrl"},
    "ceph": {"recover_session=clean"},
    "ocfs2": {"localflocks"},
}
# File systems that show each host's changes at once, unless `cache_hazard` finds a problem.
_COHERENT = frozenset({"nfs", "lustre", "ceph", "ocfs2", "gfs2", "gpfs", "wekafs"})
_FAMILIES = {"nfs4": "nfs", "smb3": "cifs"}
_HONOURS_SYNCFS = frozenset({"ext4", "xfs", "btrfs"})
_ON_BLOCK_DEVICE = frozenset({"ext4", "xfs"})
_QUIET_DIRTY_BYTES = 64 << 20


@dataclass(frozen=True)
class Mount:
    kind: str = "unknown"
    options: frozenset[str] = frozenset()

    @property
    def _family(self) -> str:
        return _FAMILIES.get(self.kind, self.kind)

    @property
    def is_local(self) -> bool:
        return self.kind in _LOCAL

    @property
    def on_block_device(self) -> bool:
        """Whether direct I/O and explicit prefetching are known to help on this file system."""
        return self.kind in _ON_BLOCK_DEVICE

    @property
    def lock_hazard(self) -> str | None:
        """The reason why other hosts may not see a lock taken here, or None if they will."""
        family = self._family
        if self.is_local:
            return None
        if family not in _LOCAL_LOCK_OPTIONS or (family == "cifs" and _kernel() < (5, 5)):
            return f"the file system ({self.kind}) may limit locks to one host"
        if family == "lustre" and "flock" not in self.options:
            return "lustre is mounted with no flock"
        return self._mounted_with(_LOCAL_LOCK_OPTIONS[family])

    @property
    def cache_hazard(self) -> str | None:
        """The reason why a lookup or a listing may miss another host's latest change, or None."""
        family = self._family
        if family == "cifs":
            return f"{self.kind} may list a folder from its cache"
        if family == "nfs" and "lookupcache=none" not in self.options:
            return f"{self.kind} is mounted without lookupcache=none"
        return self._mounted_with({"nocto", "softreval"}) if family == "nfs" else None

    @property
    def needs_leases(self) -> bool:
        """Whether other hosts may not see locks, but will see lease files at once."""
        is_coherent = self._family in _COHERENT and self.cache_hazard is None
        return is_coherent and self.lock_hazard is not None

    def _mounted_with(self, unsafe: set[str]) -> str | None:
        found = self.options & unsafe
        return f"{self.kind} is mounted with {min(found)}" if found else None

    def suits_syncfs(self) -> bool:
        """Return whether `syncfs` is safe and fast here.

        Before Linux 5.8 it did not report errors. It also waits for other programs' dirty data.
        """
        if self.kind not in _HONOURS_SYNCFS or _kernel() < (5, 8) or not hasattr(libc, "syncfs"):
            return False
        dirty = re.search(r"^Dirty:\s+(\d+) kB", read_kernel_file("/proc/meminfo"), re.MULTILINE)
        return dirty is not None and int(dirty[1]) << 10 < _QUIET_DIRTY_BYTES


def _kernel() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", platform.release())[:2]))


def mount_of(path: str) -> Mount:
    return find_mount(os.path.realpath(path), read_kernel_file("/proc/mounts"))


def find_mount(path: str, table: str) -> Mount:
    """Return the mount that holds `path`, given the text of `/proc/mounts`."""
    best, longest = Mount(), -1
    for line in table.split("\n"):
        if len(fields := line.split(" ")) < 4:
            continue
        point = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), fields[1]).rstrip("/")
        if f"{path}/".startswith(f"{point}/") and len(point) >= longest:
            best, longest = Mount(fields[2], frozenset(fields[3].split(","))), len(point)
    return best
