"""One function for each verb. Its docstring is its help."""

import os
import stat
import sys
from argparse import Namespace
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

from casstore import Store, __version__
from casstore._core import begin_stage, diagnose, replacing
from casstore.cli._output import Outcome, counted, printable, size, table
from casstore.cli._stores import existing


def put(options: Namespace) -> Outcome:
    """store a file as a blob, and print its digest"""
    with nullcontext(sys.stdin.buffer) if options.file == "-" else open(options.file, "rb") as file:
        status = os.fstat(file.fileno())
        begin_stage("storing", status.st_size if stat.S_ISREG(status.st_mode) else None)
        digest = Store(options.store, compression=options.compression).put_stream(file)
    return Outcome({"digest": digest}, [digest])


def get(options: Namespace) -> Outcome:
    """write out a blob, checked"""
    to_stdout = options.output in (None, "-")
    if options.json and to_stdout:
        raise ValueError("with --json, the blob needs somewhere else to go: give --output")
    pieces = existing(options).stream(options.digest)
    with nullcontext(sys.stdout.buffer) if to_stdout else replacing(Path(options.output)) as file:
        nbytes = sum(map(file.write, pieces))
    return Outcome({"digest": options.digest, "file": options.output, "nbytes": nbytes}, [])


def stats(options: Namespace) -> Outcome:
    """show logical and stored bytes, and what dedup and compression saved"""
    found = existing(options).stats()
    rows = [
        ("names", f"{found.names:,}"),
        ("blobs", f"{found.blobs:,}"),
        ("chunks", f"{found.chunks:,}"),
        ("logical size", size(found.logical_bytes)),
        ("saved by dedup", size(found.dedup_saved_bytes)),
        ("saved by patches", size(found.patch_saved_bytes)),
        ("saved by compression", size(found.compression_saved_bytes)),
        ("overhead", size(found.overhead_bytes)),
        ("garbage, for gc", size(found.garbage_bytes)),
        ("stored size", size(found.stored_bytes)),
    ]
    if found.disk_bytes is not None:
        rows += [("blocks on disk", size(found.disk_bytes)), ("inodes", f"{found.inodes:,}")]
    return Outcome(asdict(found), table(rows, right=(1,)))


def check(options: Namespace) -> Outcome:
    """read and hash everything, and report damage"""
    report = existing(options).check()
    lines = []
    for damage in report.damage:
        lines.append(printable(damage.problem))
        lines += (f"  affects {printable(name)}" for name in damage.names)
    lines.append(f"{counted(report.checked_files, 'sound file')}, {size(report.checked_bytes)}")
    if report.ok:
        lines[-1] = f"ok: {lines[-1]}"
    data = {"ok": report.ok, "damaged_names": report.damaged_names, **asdict(report)}
    failure = (
        f"{counted(len(report.damage), 'damaged file')}: to repair, save or put the data again"
    )
    return Outcome(data, lines, None if report.ok else failure)


def upgrade(options: Namespace) -> Outcome:
    """move a store to the newest format, which older versions refuse"""
    upgraded = existing(options, writable=True).upgrade()
    line = "upgraded to the newest format" if upgraded else "it has the newest format already"
    return Outcome({"upgraded": upgraded}, [line])


def gc(options: Namespace) -> Outcome:
    """remove chunks that no name needs, and dead writers' temporary files"""
    report = existing(options, writable=True).gc(
        dry_run=options.dry_run, offline=options.offline, timeout=options.timeout
    )
    line = (
        f"{'would remove' if report.dry_run else 'removed'} "
        f"{counted(report.removed_chunks, 'chunk')} and "
        f"{counted(report.removed_temporary_files, 'temporary file')}: {size(report.freed_bytes)}"
    )
    return Outcome(asdict(report), [line])


def push(options: Namespace) -> Outcome:
    """copy names and blobs into another store"""
    return _transfer(options.store, options.other, options)


def pull(options: Namespace) -> Outcome:
    """copy names and blobs from another store"""
    return _transfer(options.other, options.store, options)


def _transfer(source: str, target: str, options: Namespace) -> Outcome:
    report = Store(source, read_only=True).push(
        Store(target, verify=not options.no_verify),
        options.prefix,
        replace="newer" if options.replace_newer else options.replace,
    )
    lines = [f"differs at the target: {printable(name)}" for name in report.conflicting_names]
    lines.append(
        f"copied {counted(len(report.copied_names), 'name')}, "
        f"{counted(report.copied_chunks, 'chunk')} and {counted(report.copied_blobs, 'blob')}: "
        f"{size(report.copied_bytes)}; {counted(len(report.unchanged_names), 'name')} unchanged"
    )
    why = "the source's is not newer" if options.replace_newer else "see --replace"
    failure = f"left {counted(len(report.conflicting_names), 'differing name')}: {why}"
    return Outcome({"ok": report.ok, **asdict(report)}, lines, None if report.ok else failure)


def doctor(options: Namespace) -> Outcome:
    """report on the GPU stack and the file system, and on what to install or change"""
    findings = diagnose(__version__, options.store)
    rows = []
    for finding in findings:
        rows.append((finding.topic, finding.state))
        if finding.advice:
            rows.append(("", f"-> {finding.advice}"))
    return Outcome([asdict(finding) for finding in findings], table(rows))
