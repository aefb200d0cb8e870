"""The `casstore serve` command."""

import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from casstore import Store, server
from casstore._core import showing_progress
from casstore.cli._output import CommandResult, format_size, printable
from casstore.server._protocol import (
    DEFAULT_MAX_BODY_BYTES,
    DEFAULT_MAX_TRANSFERS,
    DEFAULT_PORT,
    check_token,
)

_UNITS = ("", "KiB", "MiB", "GiB", "TiB")


def _byte_count(text: str) -> int:
    if not (match := re.fullmatch(rf"([0-9]+) ?({'|'.join(_UNITS)})", text)):
        raise ArgumentTypeError(f"{text!r} is not a size such as 1048576, 512MiB or 64GiB")
    return int(match[1]) << 10 * _UNITS.index(match[2])


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 1 << 16):
        raise ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def add_serve_arguments(parser: ArgumentParser) -> None:
    parser.allow_abbrev = False  # otherwise `--token SECRET` would mean `--token-file SECRET`
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="a non-loopback address needs a token or --no-auth")
    add("--port", type=_port, default=DEFAULT_PORT, help="default %(default)s; 0 picks a free port")
    access = parser.add_mutually_exclusive_group().add_argument
    access(
        "--token-file", metavar="FILE", help="file with the bearer token; default $CASSTORE_TOKEN"
    )
    access("--no-auth", action="store_true", help="allow anyone who can reach the address")
    add(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="without a token, also answer to this domain name; may be repeated",
    )
    add("--read-only", action="store_true", help="refuse uploads and deletes")
    add(
        "--max-body-bytes",
        type=_byte_count,
        default=DEFAULT_MAX_BODY_BYTES,
        metavar="SIZE",
        help=f"the largest upload, such as 512MiB; default {format_size(DEFAULT_MAX_BODY_BYTES)}",
    )
    add(
        "--max-transfers",
        type=int,
        default=DEFAULT_MAX_TRANSFERS,
        metavar="COUNT",
        help="the most large uploads and downloads to run at once; default %(default)s",
    )
    add("--compression", choices=["zstd"], help="compress uploaded data")
    add("--access-log", action="store_true", help="log each request to standard error")


def _token(options: Namespace) -> str | None:
    token = os.environ.get("CASSTORE_TOKEN")
    if options.token_file is not None:
        token = Path(options.token_file).read_text(errors="replace")
    if token is not None and options.no_auth:
        raise ValueError("CASSTORE_TOKEN is set, and --no-auth is given: choose one")
    return None if token is None else check_token(token.strip())


def serve(options: Namespace) -> CommandResult:
    """serve tensors, slices and blobs over HTTP"""
    serving, access = server._load("_serving"), server._load("_access")
    token = _token(options)
    admits_others = token is not None or options.no_auth
    own_name = [options.host] if re.fullmatch(r"[\w.-]+", options.host) else []
    with serving.listen(options.host, options.port, beyond_loopback=admits_others) as listener:
        if not admits_others:
            access.require_known_users(listener)
        store = Store(options.store, compression=options.compression, read_only=options.read_only)
        app = server.create_app(
            store,
            token=token,
            allowed_hosts=[*own_name, *options.allow_host],
            max_body_bytes=options.max_body_bytes,
            max_transfers=options.max_transfers,
        )
        app = app if admits_others else access.for_own_user(app)
        url = serving.url_of(listener)
        mode = (
            "read-only"
            if options.read_only
            else f"uploads up to {format_size(options.max_body_bytes)}"
        )
        line = f"serving {printable(store.location)} at {url} ({mode})"
        CommandResult({"store": store.location, "url": url}, [line]).print(as_json=options.json)
        with showing_progress(None):  # do not draw a progress bar for each request
            serving.run(app, listener, access_log=options.access_log)
    return CommandResult({"stopped": url}, [])
