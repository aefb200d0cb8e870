"""The commands that change the history of a run. Each docstring is the command's help text."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from casstore.checkpoints import Checkpoints
from casstore.cli._output import CommandResult, counted, printable
from casstore.cli._stores import open_existing

Verb = Callable[[str, Callable[[Namespace], CommandResult]], ArgumentParser]


def add_run_commands(verb: Verb) -> None:
    for command in (rewind, restart, fork, delete):
        parser = verb(command.__name__, command)
        parser.add_argument("run_name", metavar="RUN")
        if command is not restart:
            parser.add_argument("step", metavar="STEP", type=int)
        if command is fork:
            parser.add_argument("new_run", metavar="NEW_RUN")
        parser.add_argument("--mirror", metavar="LOCATION", help="also change the run's mirror now")


def _open(options: Namespace) -> Checkpoints:
    store = open_existing(options, writable=True)
    mirror = options.mirror and open_existing(Namespace(store=options.mirror), writable=True)
    return Checkpoints(store, options.run_name, mirror=mirror or None)


def _going_back(options: Namespace, change: Callable[[Checkpoints], None]) -> CommandResult:
    with _open(options) as run:
        before = run.steps()
        change(run)
        abandoned, latest = sorted(set(before).difference(run.steps())), run.latest
    now = "has no steps" if latest is None else f"is at step {latest}"
    line = f"abandoned {counted(len(abandoned), 'step')}: {options.run_name} {now}"
    return CommandResult({"abandoned": abandoned, "latest": latest}, [printable(line)])


def rewind(options: Namespace) -> CommandResult:
    """abandon the steps of a run above STEP"""
    return _going_back(options, lambda run: run.rewind(options.step))


def restart(options: Namespace) -> CommandResult:
    """abandon all steps of a run"""
    return _going_back(options, lambda run: run._upkeep.abandon(0))


def fork(options: Namespace) -> CommandResult:
    """start a new run from a step, sharing its chunks"""
    with _open(options) as run, run.fork(options.step, options.new_run) as new:
        source, target = run.name(options.step), new.name(options.step)
    line = f"forked {source} to {target}"
    return CommandResult({"parent": source, "name": target}, [printable(line)])


def delete(options: Namespace) -> CommandResult:
    """delete a step of a run, so that its mirror does not bring it back"""
    with _open(options) as run:
        run.delete(options.step)
    name = run.name(options.step)
    return CommandResult({"deleted": name}, [printable(f"deleted {name}")])
