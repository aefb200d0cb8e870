"""Forks of this process, which has paid for the imports: ranks on gloo, and runs to be killed."""

import itertools
import multiprocessing
import os
import random
import signal
import socket
import traceback
import warnings

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from casstore._runtime.threads import on_main_thread
from tests.trials import syscalls

PATIENCE = 200
KILLED = "killed"

_context = multiprocessing.get_context("fork")
_FILE_CALLS = {"open", "rename", "link", "unlink"}


def _main(link, environment, function, arguments):
    os.environ.update(environment)
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    try:
        link.send((True, function(*arguments)))
    except BaseException:
        link.send((False, traceback.format_exc()))


def _run(environments, function, arguments):
    started = []
    try:
        for environment in environments:
            ours, theirs = _context.Pipe()
            process = _context.Process(
                target=_main, args=(theirs, environment, function, arguments)
            )
            with warnings.catch_warnings(action="ignore"):  # of JAX, which the fork does not use
                process.start()
            theirs.close()
            started.append((process, ours))
        outcomes = [_outcome(*each) for each in started]
        failures = [value for has_returned, value in outcomes if not has_returned]
        assert not failures, "\n".join(failures)
        return [value for _, value in outcomes]
    finally:
        for process, _ in started:
            process.kill()
            process.join()


def _outcome(process, link):
    assert link.poll(PATIENCE), "the process hangs"
    try:
        return link.recv()
    except EOFError:
        process.join()
        assert process.exitcode == -signal.SIGKILL
        return True, KILLED


def forked(function, *arguments):
    """What the function returns in a process of its own, or `KILLED`."""
    return _run([{}], function, arguments)[0]


def on_two_ranks(function, *arguments):
    """What it returns on each rank, with the environment that torchrun gives."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    return _run([shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"], function, arguments)


def as_bytes(model):
    return {key: each.numpy().tobytes() for key, each in model.state_dict().items()}


def _kill():
    os.kill(os.getpid(), signal.SIGKILL)


def _die_at(folder, count, in_background):
    """SIGKILL this process at one of the file operations below a folder, once training has begun.

    With `in_background`, only those of other threads count, which is the middle of a save.
    Otherwise the steps of the optimizer count too.
    """
    counter, has_begun = itertools.count(), []

    def tick():
        if has_begun and next(counter) == count:
            _kill()

    def hook(name, real, arguments):
        is_ours = name in _FILE_CALLS and arguments[0].startswith(str(folder))
        if is_ours and in_background != on_main_thread():
            tick()
        return real(*arguments)

    def after_step(*_):
        has_begun.append(True)
        if not in_background:
            tick()

    register_optimizer_step_post_hook(after_step)
    return syscalls.intercepted(hook)


def through_kills(function, folder, kills, most):
    """Run the function again and again, and kill it at seeded moments. Yields after each kill."""

    def doomed(count, in_background):
        with _die_at(folder, count, in_background):
            return function()

    moments = random.Random(0)
    for attempt in range(kills):
        in_background = attempt % 3 != 2
        count = moments.randrange(most if in_background else 6)
        assert forked(doomed, count, in_background) == KILLED, "it ended before its kill"
        yield
