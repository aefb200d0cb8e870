"""Reports which engine, GPU features and storage features casstore can use on this machine."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from casstore._repository.reports.diagnosis import Finding


def diagnose(version: str, location: str | None) -> "list[Finding]":
    from casstore._engine import ADVICE, ENGINE, FALLBACK_REASON
    from casstore._gpu.diagnosis import examine
    from casstore._repository.reports.diagnosis import Finding, examine_location

    engine = Finding("engine", ENGINE, FALLBACK_REASON and f"{FALLBACK_REASON}: {ADVICE}")
    return [Finding("casstore", version), engine, *examine(), *examine_location(location)]
