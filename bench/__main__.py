"""`python -m bench`."""

import argparse
import importlib
import pkgutil
import sys
import tempfile
import time
from pathlib import Path

from bench import suites
from bench.harness import Session, print_table

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description="casstore and its peers")
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        help=f"of {', '.join(SUITES)}; default: all but gpu. "
        "SUITE:PART runs one part, such as checkpoint:saves, :warm, :cold or :patches",
    )
    add("--dir", type=Path, help="a folder on the disk to measure")
    add("--json", type=Path, help="also write the results to this file")
    add("--plots", type=Path, help="also draw the results, into this folder")
    add("--model", action="append", default=[], help="a safetensors file, or a model on the hub")
    add("--rounds", type=int, default=5, help="timed runs of each contender")
    add("--quick", action="store_true", help="tiny sizes, to see that it all runs")
    options = parser.parse_args()
    if unknown := {suite.partition(":")[0] for suite in options.suites} - set(SUITES):
        parser.error(f"there is no suite {min(unknown)!r}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.dir is not None and not options.dir.is_dir():
        parser.error(f"{options.dir} is not a folder")
    return options


def _run_suite(session: Session, suite: str) -> None:
    name, _, part = suite.partition(":")
    start = time.perf_counter()
    try:
        with tempfile.TemporaryDirectory(dir=session.folder) as own:
            module = importlib.import_module(f"bench.suites.{name}")
            getattr(module, part or "run")(session, Path(own))
    except Exception:
        session.fail(suite)
    print(f"\n{suite} took {time.perf_counter() - start:.0f} s", flush=True)


def main() -> int:
    options = _parse_arguments()
    with tempfile.TemporaryDirectory(prefix="casstore-bench-", dir=options.dir) as folder:
        rounds = 1 if options.quick else options.rounds
        session = Session(Path(folder), rounds, options.quick, options.json, options.model)
        for suite in options.suites or [suite for suite in SUITES if suite != "gpu"]:
            _run_suite(session, suite)
    if session.targets and not options.quick:
        print_table("Targets", session.targets)
    if options.plots is not None:
        from bench import plots

        plots.draw(session.results, options.plots)
    return 1 if session.failures else 0


if __name__ == "__main__":
    sys.exit(main())
