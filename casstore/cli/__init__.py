"""The `casstore` command."""

import os
import sys
from collections.abc import Sequence

from casstore._core import showing_progress
from casstore.cli._arguments import make_parser
from casstore.cli._output import printable
from casstore.errors import CasStoreError

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 0, 1 for an error or damage, or 130 for Ctrl-C.

    Invalid arguments raise `SystemExit(2)`.
    """
    options = make_parser().parse_args(arguments)
    try:
        with showing_progress(sys.stderr.isatty()):
            result = options.run(options)
        result.print(as_json=options.json)
    except BrokenPipeError:
        # Python flushes standard output at exit, which would raise the same error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    except MemoryError as error:
        return _fail(f"out of memory: {error}" if str(error) else "out of memory")
    except OSError as error:
        place = "" if error.filename is None else f": {error.filename}"
        return _fail(f"{error.strerror or error}{place}")
    except (CasStoreError, ImportError, ValueError) as error:
        return _fail(str(error))
    failure = result.failure() if callable(result.failure) else result.failure
    return 0 if failure is None else _fail(failure)


def _fail(message: str, status: int = 1) -> int:
    print(f"casstore: {printable(message)}", file=sys.stderr)
    return status
