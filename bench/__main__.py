"""`python -m bench`."""

import argparse
import importlib
import pkgutil
import sys
import tempfile
from pathlib import Path

from bench import suites
from bench.harness import Session

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description="casstore and its peers")
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; default: all but gpu")
    parser.add_argument("--dir", type=Path, help="a folder on the disk to measure")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each contender")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it all runs")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {min(unknown)!r}")
    with tempfile.TemporaryDirectory(prefix="casstore-bench-", dir=options.dir) as folder:
        rounds = 1 if options.quick else options.rounds
        session = Session(Path(folder), rounds, options.quick, options.json)
        for suite in options.suites or [suite for suite in SUITES if suite != "gpu"]:
            try:
                with tempfile.TemporaryDirectory(dir=folder) as own:
                    importlib.import_module(f"bench.suites.{suite}").run(session, Path(own))
            except Exception:
                session.fail(suite)
    return 1 if session.failures else 0


if __name__ == "__main__":
    sys.exit(main())
