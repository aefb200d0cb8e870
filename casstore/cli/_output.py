"""Formats the output of commands as tables or JSON."""

import json
import math
import sys
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, islice
from typing import Any

_CELL_CHARACTERS = 72
_PAGE_ROWS = 1000


@dataclass(frozen=True)
class CommandResult:
    """A command's output as JSON `data` and as text `lines`. A `failure` sets exit status 1.

    A long listing is printed while it is made. Its `lines` is then an iterator, and so is its
    `data` or a value in that. Its `failure` is a function, which is called after the printing.
    """

    data: Any
    lines: Iterable[str]
    failure: str | Callable[[], str | None] | None = None

    def print(self, *, as_json: bool) -> None:
        encoding = sys.stdout.encoding
        ended = (f"{line}\n" for line in self.lines)
        for text in chain(_json_pieces(self.data), "\n") if as_json else ended:
            sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()


def _json_pieces(value: Any, newline: str = "\n") -> Iterator[str]:
    """Yield indented JSON, in which an iterator becomes a list."""
    items: Iterator[tuple[str, Any]]
    if isinstance(value, Iterator):
        brackets, items = "[]", (("", item) for item in value)
    elif isinstance(value, dict) and any(isinstance(item, Iterator) for item in value.values()):
        brackets, items = "{}", ((f"{json.dumps(key)}: ", item) for key, item in value.items())
    else:
        yield json.dumps(jsonable(value), indent=2).replace("\n", newline)
        return
    before = brackets[0]
    for label, item in items:
        yield f"{before}{newline}  {label}"
        yield from _json_pieces(item, f"{newline}  ")
        before = ","
    yield newline + brackets[1] if before == "," else brackets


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


def as_text(value: Any) -> str:
    return json.dumps(jsonable(value), ensure_ascii=False)


def truncate(text: str, keep: int = 0) -> str:
    """Shorten a long cell of a table, but keep at least its first `keep` characters."""
    length = max(_CELL_CHARACTERS - 3, keep + 1)
    return text if len(text) <= length + 3 else f"{text[:length]}..."


def key_label(key: object) -> str:
    return ("/".join(map(str, key)) or "()") if isinstance(key, tuple) else str(key)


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
    return list(long_table(rows, right, page_rows=len(rows)))


def long_table(
    rows: Iterable[Sequence[object]], right: Sequence[int] = (), page_rows: int = 0
) -> Iterator[str]:
    """Like `table`, a page at a time. A column widens when a page needs that."""
    page_rows = page_rows or _PAGE_ROWS
    remaining, widths = iter(rows), defaultdict[int, int](int)
    while cells := [[printable(str(cell)) for cell in row] for row in islice(remaining, page_rows)]:
        for number, column in enumerate(zip(*cells, strict=True)):
            widths[number] = max(widths[number], *map(len, column))
        for row in cells:
            yield "  ".join(
                cell.rjust(widths[number]) if number in right else cell.ljust(widths[number])
                for number, cell in enumerate(row)
            ).rstrip()
