"""The commands for blobs and whole stores. Each function's docstring is its help text."""

import os
import stat
import sys
from argparse import Namespace
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

from casstore import Store, __version__
from casstore._core import begin_stage, diagnose, replacing
from casstore.cli._output import CommandResult, counted, format_size, printable, table
from casstore.cli._stores import open_existing


def put(options: Namespace) -> CommandResult:
    """store a file as a blob, and print its digest"""
    with nullcontext(sys.stdin.buffer) if options.file == "-" else open(options.file, "rb") as file:
        status = os.fstat(file.fileno())
        begin_stage("storing", status.st_size if stat.S_ISREG(status.st_mode) else None)
        digest = Store(options.store, compression=options.compression).put_stream(file)
    return CommandResult({"digest": digest}, [digest])


def get(options: Namespace) -> CommandResult:
    """write a blob to standard output or a file, verifying its digest"""
    to_stdout = options.output in (None, "-")
    if options.json and to_stdout:
        raise ValueError("--json and the blob cannot both use standard output: give --output FILE")
    pieces = open_existing(options).stream(options.digest)
    with nullcontext(sys.stdout.buffer) if to_stdout else replacing(Path(options.output)) as file:
        nbytes = sum(map(file.write, pieces))
    return CommandResult({"digest": options.digest, "file": options.output, "nbytes": nbytes}, [])


def stats(options: Namespace) -> CommandResult:
    """show the logical and stored size, and the savings from dedup and compression"""
    totals = open_existing(options).stats()
    rows = [
        ("names", f"{totals.names:,}"),
        ("blobs", f"{totals.blobs:,}"),
        ("chunks", f"{totals.chunks:,}"),
        ("logical size", format_size(totals.logical_bytes)),
        ("saved by dedup", format_size(totals.dedup_saved_bytes)),
        ("saved by patches", format_size(totals.patch_saved_bytes)),
        ("saved by compression", format_size(totals.compression_saved_bytes)),
        ("overhead", format_size(totals.overhead_bytes)),
        ("garbage, for gc", format_size(totals.garbage_bytes)),
        ("stored size", format_size(totals.stored_bytes)),
    ]
    if totals.disk_bytes is not None:
        rows.append(("blocks on disk", format_size(totals.disk_bytes)))
        rows.append(("inodes", f"{totals.inodes:,}"))
    return CommandResult(asdict(totals), table(rows, right=(1,)))


def check(options: Namespace) -> CommandResult:
    """read and hash everything, and report damage"""
    report = open_existing(options).check()
    lines = []
    for damage in report.damage:
        lines.append(printable(damage.problem))
        lines += (f"  affects {printable(name)}" for name in damage.names)
    line = f"{counted(report.checked_files, 'intact file')}, {format_size(report.checked_bytes)}"
    lines.append(f"ok: {line}" if report.ok else line)
    data = {"ok": report.ok, "damaged_names": report.damaged_names, **asdict(report)}
    failure = (
        f"{counted(len(report.damage), 'damaged file')}: to repair, save or put the data again"
    )
    return CommandResult(data, lines, None if report.ok else failure)


def upgrade(options: Namespace) -> CommandResult:
    """upgrade a store to the newest format, which older casstore versions cannot open"""
    upgraded = open_existing(options, writable=True).upgrade()
    line = "upgraded to the newest format" if upgraded else "already in the newest format"
    return CommandResult({"upgraded": upgraded}, [line])


def gc(options: Namespace) -> CommandResult:
    """remove unreferenced chunks, and temporary files left by crashed writers"""
    report = open_existing(options, writable=True).gc(
        dry_run=options.dry_run, offline=options.offline, timeout=options.timeout
    )
    verb = "would remove" if report.dry_run else "removed"
    chunks = counted(report.removed_chunks, "chunk")
    files = counted(report.removed_temporary_files, "temporary file")
    line = f"{verb} {chunks} and {files}: {format_size(report.freed_bytes)}"
    return CommandResult(asdict(report), [line])


def push(options: Namespace) -> CommandResult:
    """copy names and blobs into another store"""
    return _transfer(options.store, options.other, options)


def pull(options: Namespace) -> CommandResult:
    """copy names and blobs from another store"""
    return _transfer(options.other, options.store, options)


def _transfer(source: str, target: str, options: Namespace) -> CommandResult:
    report = Store(source, read_only=True).push(
        target if options.dry_run or not options.no_verify else Store(target, verify=False),
        options.prefix,
        replace="newer" if options.replace_newer else options.replace or None,
        delete=options.delete,
        dry_run=options.dry_run,
    )
    copied, deleted = ("would copy", "would delete") if report.dry_run else ("copied", "deleted")
    lines = [f"differs at the target: {printable(name)}" for name in report.conflicting_names]
    lines += (f"{copied} {printable(name)}" for name in report.copied_names if report.dry_run)
    lines += (f"{deleted} {printable(name)}" for name in report.deleted_names)
    lines.append(
        f"{copied} {counted(len(report.copied_names), 'name')}, "
        f"{counted(report.copied_chunks, 'chunk')} and {counted(report.copied_blobs, 'blob')}: "
        f"{format_size(report.copied_bytes)}; "
        f"{counted(len(report.unchanged_names), 'name')} unchanged"
    )
    if options.delete:
        names = counted(len(report.deleted_names), "name")
        lines[-1] += f"; {deleted} {names} and {counted(report.deleted_blobs, 'blob')}"
    reason = "the source is not newer" if options.replace_newer else "use --replace to overwrite"
    failure = f"skipped {counted(len(report.conflicting_names), 'conflicting name')}: {reason}"
    return CommandResult({"ok": report.ok, **asdict(report)}, lines, None if report.ok else failure)


def doctor(options: Namespace) -> CommandResult:
    """check the GPU stack and the file system, and suggest what to install or change"""
    findings = diagnose(__version__, options.store)
    rows = []
    for finding in findings:
        rows.append((finding.topic, finding.state))
        if finding.advice:
            rows.append(("", f"-> {finding.advice}"))
    return CommandResult([asdict(finding) for finding in findings], table(rows))
