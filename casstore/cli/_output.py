"""Formats the output of commands as tables or JSON."""

import json
import math
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any


@dataclass(frozen=True)
class CommandResult:
    """A command's output as JSON `data` and as text `lines`. A `failure` sets exit status 1."""

    data: Any
    lines: Sequence[str]
    failure: str | None = None

    def print(self, *, as_json: bool) -> None:
        for line in [json.dumps(jsonable(self.data), indent=2)] if as_json else self.lines:
            print(line.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
        sys.stdout.flush()


def jsonable(value: Any) -> Any:
    """Convert a value for strict JSON, in which NaN, bytes and times become text."""
    if isinstance(value, dict):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset | deque):
        return [jsonable(item) for item in value]
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, int) and value.bit_length() > 4096:
        return hex(value)
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    if isinstance(value, Namespace):
        return jsonable(vars(value))
    if getattr(value, "shape", None) == ():  # a NumPy scalar or a 0-d array
        return jsonable(value.item())
    return value if isinstance(value, int | float | str | None) else str(value)


def printable(text: str) -> str:
    """Escape newlines and terminal control characters, which names are allowed to contain."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def table(rows: Sequence[Sequence[object]], right: Sequence[int] = ()) -> list[str]:
    """Format rows as aligned columns. `right` lists the indexes of right-aligned columns."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.rjust(widths[column]) if column in right else cell.ljust(widths[column])
            for column, cell in enumerate(row)
        ).rstrip()
        for row in cells
    ]
