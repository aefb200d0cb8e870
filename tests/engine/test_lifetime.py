"""A batch that meets Ctrl-C, a signal handler, a fork, or the end of the program."""

import gc
import subprocess
import weakref

import numpy as np
import pytest

from casstore import Store
from casstore._runtime.progress import begin_stage, showing_progress
from tests.helpers import MIB, ROOT, files_in, python, run_python

# The load stands still at its tenth chunk, calls `meanwhile`, and then goes on slowly.
PAUSING = """
import itertools, os, signal, sys, threading, time, numpy as np, casstore
from tests.trials import syscalls

store, into = casstore.Store(sys.argv[1]), np.zeros((200, 50_000), "f4")

def load_slowly(meanwhile):
    reads = itertools.count()

    def hook(name, real, arguments):
        if name == "read" and "/chunks/" in syscalls.path_of(arguments[0]):
            if (number := next(reads)) == 10:
                meanwhile()
            time.sleep(0.005 * (number >= 10))
        return real(*arguments)

    with syscalls.intercepted(hook):
        store.load("v", into=list(into))

def filled():
    return int(np.count_nonzero(into[:, -1]))
"""


@pytest.fixture
def saved(tmp_path):
    Store(tmp_path, durable=False).save("v", [np.full(50_000, n + 1, "f4") for n in range(200)])
    return tmp_path


@pytest.mark.native  # the hook itself would run the handler, on a main thread that takes part
def test_ctrl_c_stops_a_batch_and_nothing_is_written_afterwards(saved):
    code = """
try:
    load_slowly(lambda: os.kill(os.getpid(), signal.SIGINT))
except KeyboardInterrupt:
    before = filled()
    time.sleep(0.2)
    assert 0 < before == filled() < 150
    assert store.load("v")[-1][0] == 200
else:
    sys.exit("it was not interrupted")
"""
    run_python(PAUSING + code, saved)


@pytest.mark.native
def test_a_signal_handler_saves_while_a_batch_runs(saved):
    code = """
def handle(*_):
    store.save("last", [np.full(500_000, n) for n in range(20)])
    handled.append(True)

handled = []
signal.signal(signal.SIGTERM, handle)
load_slowly(lambda: os.kill(os.getpid(), signal.SIGTERM))
assert handled and filled() == 200 and store.check().ok and store.load("last")[19][0] == 19
"""
    run_python(PAUSING + code, saved)


def test_a_child_forked_in_the_midst_of_batches_has_an_engine_that_works(saved):
    code = """
def work():
    for step in itertools.count():
        store.save("busy", into + step), store.load("v")

threading.Thread(target=work, daemon=True).start()
for number in range(15):
    time.sleep(0.02)
    if os.fork() == 0:
        signal.alarm(60)
        store.save(f"child/{number}", store.load("v"), base="v")
        os._exit(int(store.load(f"child/{number}")[-1][0] != 200))
    assert os.wait()[1] == 0
"""
    run_python(PAUSING + code, saved)


@pytest.mark.parametrize("work", ['store.load("v")', 'store.save("busy", into + time.time())'])
def test_a_program_ends_quietly_while_a_daemon_thread_is_in_a_batch(saved, work):
    code = f"""
def work():
    while True:
        {work}

for _ in range(3):
    threading.Thread(target=work, daemon=True).start()
time.sleep(float(sys.argv[2]))
"""
    for seconds in (0.05, 0.11, 0.2):
        command = python(PAUSING + code, saved, seconds)
        done = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=60, check=False)
        assert (done.returncode, done.stderr) == (0, b"")
    assert Store(saved).check().ok


def test_an_exit_handler_saves_and_loads(saved):
    code = """
import atexit
atexit.register(lambda: store.save("last", store.load("v"), base="v"))
"""
    assert run_python(PAUSING + code, saved).stderr == ""
    assert Store(saved).load("last")[-1][0] == 200


@pytest.mark.parametrize("base", [None, "v"])
def test_progress_adds_up_even_where_a_job_is_repeated(saved, base):
    store, reports = Store(saved), []
    value = [np.full(50_000, n + 1, "f4") for n in range(200)] + [np.arange(2 * MIB)[::2]]
    value[5][7] = 0
    for path in files_in(store, "chunks")[:3]:
        path.write_bytes(b"damaged")
    size = sum(each.nbytes for each in value)
    with showing_progress(lambda *report: reports.append(report)):
        store.save("again", value, base=base)
        assert reports[-1] == ("saving", size, size)
        begin_stage("loading", size)
        store.load("again")
    assert reports[-1] == ("loading", size, size)


@pytest.mark.parametrize("durable", [True, False])
def test_no_call_keeps_the_callers_arrays_alive(tmp_path, request, durable):
    gc.disable()
    request.addfinalizer(gc.enable)
    store, arrays = Store(tmp_path, durable=durable), [np.full(50_000, n) for n in range(3)]
    references = list(map(weakref.ref, arrays))
    store.save("a/b/one", arrays[0])
    store.save("a/all", arrays)
    arrays[1][0] = 9
    store.save("a/next", arrays, base="a/all")
    store.load("a/all", into=arrays)
    store.load("a/next", into=arrays, incremental=True)
    del arrays
    assert [reference() for reference in references] == [None] * 3
