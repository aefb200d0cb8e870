"""`python -m tests.trials`."""

import argparse
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from tests.trials import disks, faults, hosts, kills, power_cuts, races, signals, sync_order

# Each trial, and how many times its quick and its long form repeat.
TRIALS = {
    "power-cuts": (partial(power_cuts.run, "ext4"), 1, 4),
    "power-cuts-xfs": (partial(power_cuts.run, "xfs"), 1 / 24, 2),
    "power-cuts-btrfs": (partial(power_cuts.run, "btrfs"), 1 / 24, 2),
    "sync-order": (sync_order.run, 1, 20),
    "faults": (faults.run, 1, 4),
    "kills": (kills.sigkill, 40, 1000),
    "training": (kills.training_run, 15, 500),
    "hosts-folder": (hosts.shared_folder, 20, 1000),
    "hosts-bucket": (hosts.bucket, 10, 200),
    "interrupts": (kills.ctrl_c, 100, 1000),
    "handlers": (signals.run, 1, 12),
    "shared-content": (races.shared_content, 40, 1500),
    "first-open": (races.first_open, 1, 30),
    "counter": (races.counter, 20, 500),
}


def why_impossible(name: str) -> str | None:
    if not name.startswith("power-cuts"):
        return None
    return disks.why_impossible(name.removeprefix("power-cuts").lstrip("-") or "ext4")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.trials", description=__doc__)
    parser.add_argument("trials", nargs="*", help=f"of {', '.join(TRIALS)}; default: all")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--repeats", type=int, help="in place of each trial's own number")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dir", type=Path, help="a folder on the disk to try")
    options = parser.parse_args()
    if unknown := set(options.trials) - set(TRIALS):
        parser.error(f"there is no trial {min(unknown)!r}")
    if not __debug__:
        sys.exit("the trials are made of assertions: run them without -O")
    for name in options.trials or TRIALS:
        trial, quick, long = TRIALS[name]
        if reason := why_impossible(name):
            print(f"{name}: skipped, because {reason}")
            continue
        start, repeats = time.monotonic(), options.repeats or (quick if options.quick else long)
        with tempfile.TemporaryDirectory(prefix="casstore-trial-", dir=options.dir) as folder:
            summary = trial(Path(folder), repeats, options.seed)
        print(f"{name}: {summary}; nothing lost ({time.monotonic() - start:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
