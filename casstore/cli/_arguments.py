"""The argument parser for all commands."""

import argparse
from collections.abc import Callable
from typing import NoReturn

from casstore import __version__
from casstore.cli import _commands as commands
from casstore.cli import _inspecting as inspecting
from casstore.cli import _listing as listing
from casstore.cli import _names as names
from casstore.cli import _usage as usage
from casstore.cli._files import add_file_commands
from casstore.cli._output import CommandResult, printable
from casstore.cli._runs import add_run_commands
from casstore.cli._serve import add_serve_arguments, serve

_JSON_HELP = "print JSON instead of text"
_PREFIX_HELP = "a prefix of whole segments, or a glob pattern such as 'run*/1?00'"
_DRY_RUN_HELP = "show what would be removed, and remove nothing"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"casstore: {printable(message)} (see `{self.prog} --help`)\n")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="casstore", description="A verified, crash-safe store for tensors and blobs."
    )
    parser.add_argument("--version", action="version", version=f"casstore {__version__}")
    parser.add_argument("--json", action="store_true", help=_JSON_HELP)
    verbs = parser.add_subparsers(required=True, metavar="VERB")

    def verb(
        name: str, run: Callable[[argparse.Namespace], CommandResult], *, needs_store: bool = True
    ) -> argparse.ArgumentParser:
        summary = (run.__doc__ or "").rstrip(".")
        sub = verbs.add_parser(name, help=summary, description=summary)
        nargs = None if needs_store else "?"
        sub.add_argument(
            "store", metavar="STORE", nargs=nargs, help="a directory, or s3://BUCKET/PREFIX"
        )
        sub.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help=_JSON_HELP)
        sub.set_defaults(run=run)
        return sub

    put = verb("put", commands.put)
    put.add_argument("file", metavar="FILE", help="a file, or - for standard input")
    put.add_argument("--compression", choices=["zstd"], help="compress the stored data")

    get = verb("get", commands.get)
    get.add_argument("digest", metavar="DIGEST")
    get.add_argument("-o", "--output", metavar="FILE", help="write to FILE, not standard output")

    add_file_commands(verb)

    ls = verb("ls", listing.ls)
    ls.add_argument("prefix", metavar="PREFIX", nargs="?", default="", help=_PREFIX_HELP)
    ls.add_argument("--blobs", action="store_true", help="list blobs instead of names")
    ls.add_argument("--sort", metavar="METRIC", help="sort by this metadata value, lowest first")
    ls.add_argument("--reverse", action="store_true", help="reverse the order")

    info = verb("info", inspecting.info)
    info.add_argument("name", metavar="NAME", help="a name, or with --stats also a run")
    info.add_argument(
        "--stats", action="store_true", help="read the tensors, and summarize their numbers"
    )

    diff = verb("diff", inspecting.diff)
    diff.add_argument("old", metavar="A")
    diff.add_argument("new", metavar="B")
    diff.add_argument(
        "--stats", action="store_true", help="show how many elements changed, and by how much"
    )

    du = verb("du", usage.du)
    du.add_argument("prefix", metavar="PREFIX", nargs="?", default="", help=_PREFIX_HELP)
    du.add_argument(
        "--by",
        choices=["name", "run", "key"],
        default="name",
        help="show a row for each name (the default), each run, or each top-level key",
    )

    cp = verb("cp", names.cp)
    cp.add_argument("source", metavar="NAME")
    cp.add_argument("target", metavar="NEW_NAME")
    cp.add_argument("--no-overwrite", action="store_true", help="fail if NEW_NAME exists")

    rm = verb("rm", names.rm)
    rm.add_argument("name", metavar="NAME", nargs="+", help="a name, or a glob pattern")
    rm.add_argument("-r", "--recursive", action="store_true", help="also remove names below NAME")
    rm.add_argument("--dry-run", action="store_true", help=_DRY_RUN_HELP)
    rm.add_argument("--blob", action="store_true", help="NAME is the digest of a blob")

    add_run_commands(verb)

    verb("stats", commands.stats)
    verb("check", commands.check)
    verb("upgrade", commands.upgrade)

    gc = verb("gc", commands.gc)
    gc.add_argument("--dry-run", action="store_true", help=_DRY_RUN_HELP)
    gc.add_argument("--offline", action="store_true", help="promise that no other host is writing")
    gc.add_argument("--timeout", type=float, default=60, help="seconds to wait for running writes")

    for name, run, role in (("push", commands.push, "target"), ("pull", commands.pull, "source")):
        transfer = verb(name, run)
        transfer.add_argument("other", metavar="OTHER", help=f"the {role} store")
        transfer.add_argument(
            "prefix", metavar="PREFIX", nargs="?", default="", help="only these names, and no blobs"
        )
        replacing = transfer.add_mutually_exclusive_group()
        replacing.add_argument("--replace", action="store_true", help="replace names that differ")
        replacing.add_argument(
            "--replace-newer",
            action="store_true",
            help="replace a name only with a version that was saved later",
        )
        transfer.add_argument(
            "--delete",
            action="store_true",
            help="mirror the source: replace what differs, and delete what only the target has",
        )
        transfer.add_argument(
            "--dry-run", action="store_true", help="show what would happen, and change nothing"
        )
        transfer.add_argument(
            "--no-verify", action="store_true", help="check existing target files by size only"
        )

    add_serve_arguments(verb("serve", serve))

    verb("doctor", commands.doctor, needs_store=False)
    return parser
