"""The arguments of `push` and `pull`, and the report that they return."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from casstore._format.names import check_prefix

Replace: TypeAlias = bool | Literal["newer"]


@dataclass(frozen=True)
class TransferReport:
    """What `push` or `pull` did. The lists are sorted."""

    copied_names: list[str]
    unchanged_names: list[str]
    """Names that the target had already, with the same content."""
    conflicting_names: list[str]
    """Names that have other content at the target, and were left unchanged there."""
    copied_chunks: int
    copied_blobs: int
    copied_bytes: int
    """The sizes of all files that were written, as they are stored."""
    deleted_names: list[str] = field(default_factory=list)
    """Names that only the target had, and that `delete=True` removed there."""
    deleted_blobs: int = 0
    dry_run: bool = False
    """Whether nothing was changed, so that the other fields say what would happen."""

    @property
    def ok(self) -> bool:
        """Whether there are no conflicting names."""
        return not self.conflicting_names


@dataclass(frozen=True)
class Options:
    """The arguments of `push` and `pull`. The constructor validates them."""

    prefix: str
    replace: Replace | None
    delete: bool
    dry_run: bool
    if_version: str | None

    def __post_init__(self) -> None:
        check_prefix(self.prefix)
        # A value such as "no" must not replace or delete anything.
        if not isinstance(self.replace, bool | None) and self.replace != "newer":
            raise TypeError(f'replace must be True, False or "newer", not {self.replace!r}')
        for option, flag in ("delete", self.delete), ("dry_run", self.dry_run):
            if not isinstance(flag, bool):
                raise TypeError(f"{option} must be True or False, not {flag!r}")
        if not isinstance(self.if_version, str | None):
            raise TypeError(f"if_version must be a version or None, not {self.if_version!r}")
        if self.if_version is not None and (self.delete or not self.prefix):
            raise ValueError("if_version= copies one name: give that name, and not delete=True")
