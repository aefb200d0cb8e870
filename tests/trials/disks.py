"""Real file systems, in sparse images on loop devices."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from casstore._runtime.mounts import _kernel


class _Kind(NamedTuple):
    size: int
    to_make: str
    to_mount: str
    """With these, it commits nothing unasked, and a copy can be mounted beside it."""


KINDS = {
    "ext4": _Kind(
        6 << 20,
        "-b 1024 -N 1024 -E lazy_itable_init=0,lazy_journal_init=0",
        "noauto_da_alloc,commit=3600",
    ),
    "xfs": _Kind(300 << 20, "", "nouuid"),
    "btrfs": _Kind(128 << 20, "-m single -n 4096", "commit=300,nodiscard"),
}

Extents = list[tuple[int, bytes]]


def why_impossible(kind: str = "ext4") -> str | None:
    if os.geteuid() != 0:
        return "mounting an image needs root"
    if not (shutil.which(f"mkfs.{kind}") and os.path.exists("/dev/loop-control")):
        return f"it needs mkfs.{kind} and loop devices"
    is_built_in = kind in Path("/proc/filesystems").read_text().split()
    if not (
        is_built_in or list(Path("/lib/modules", os.uname().release).glob(f"kernel/fs/{kind}"))
    ):
        return f"this kernel has no {kind}"
    if kind == "btrfs" and _kernel() < (6, 7):
        return "btrfs mounts a copy beside its original only from Linux 6.7 on"
    return None


def make_image(image: Path, kind: str = "ext4") -> Path:
    write_image(image, kind, [])
    command = [f"mkfs.{kind}", "-q", *KINDS[kind].to_make.split(), image]
    subprocess.run(command, check=True, capture_output=True)
    subprocess.run(["fallocate", "--dig-holes", image], check=True)
    return image


def write_image(image: Path, kind: str, extents: Extents) -> None:
    image.unlink(missing_ok=True)
    with image.open("wb") as file:
        file.truncate(KINDS[kind].size)
        for offset, data in extents:
            file.seek(offset)
            file.write(data)


def read_image(image: Path) -> Extents:
    extents, end = [], 0
    with image.open("rb", buffering=0) as file:
        while True:
            try:
                start = file.seek(end, os.SEEK_DATA)
            except OSError:
                return extents
            end = file.seek(start, os.SEEK_HOLE)
            extents.append((start, os.pread(file.fileno(), end - start, start)))


def counters_of(image: Path) -> Path:
    """The file in which the kernel counts the requests to a mounted image."""
    device = subprocess.check_output(["losetup", "-n", "-O", "NAME", "-j", image], text=True)
    return Path("/sys/block", Path(device.strip()).name, "stat")


@contextmanager
def mounted(image: Path, kind: str = "ext4", options: str = "rw") -> Iterator[Path]:
    (folder := image.with_suffix(".mount")).mkdir(exist_ok=True)
    options = f"loop,{KINDS[kind].to_mount},{options}"
    subprocess.run(["mount", "-t", kind, "-o", options, image, folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk: Path, label: str = "") -> None:
    """Use up the blocks, and then the inodes."""
    with (disk / "filler").open("ab", buffering=0) as filler:
        for size in (1 << 20, 1 << 10, 1 << 10):
            with suppress(OSError):
                while True:
                    os.posix_fallocate(filler.fileno(), filler.seek(0, os.SEEK_END), size)
            os.fsync(filler.fileno())
    with suppress(OSError):
        for number in range(1 << 20):
            (disk / f"small{label}-{number}").write_bytes(bytes(2000))
    with suppress(OSError):
        for number in range(1 << 20):
            (disk / f"empty{label}-{number}").touch()
