import subprocess
import textwrap
from contextlib import ExitStack, contextmanager

from tests.helpers import ROOT, files_in, python


def entry_files(store):
    return files_in(store, "names")


def bytes_on_disk(store):
    return sum(path.stat().st_size for path in entry_files(store))


def room_for(entries, size):
    """Return a `max_bytes` that fits exactly this many values, if `size` is large enough."""
    return entries * (size + 400)


def kept(cache):
    return [key for key in range(20) if key in cache]


@contextmanager
def running(code, *arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(python(code, *arguments), cwd=ROOT, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def run_together(code, store, count):
    """Start `code` in `count` processes at the same moment. Each has `store` and `rank`."""
    prelude = f"""
import os, sys, time
from casstore import Store
from casstore.cache import Cache, TuneCache
store, rank = Store(sys.argv[1], durable=False), int(sys.argv[2])
print(flush=True); input()
exec({textwrap.dedent(code)!r})
"""
    with ExitStack() as stack:
        processes = [stack.enter_context(running(prelude, store.location, n)) for n in range(count)]
        for process in processes:
            process.stdout.readline()
        for process in processes:
            print(file=process.stdin, flush=True)
        outputs = [process.stdout.read() for process in processes]
        assert [process.wait() for process in processes] == [0] * count
    return outputs
