"""Which engine is used, and what a user is told about that."""

import os
import subprocess

import pytest

from tests.helpers import ROOT, python

PROGRAM = """
    import sys
    if sys.argv[2] == "missing":
        sys.modules["casstore._engine._native"] = None
    import warnings, casstore, casstore.cli
    warnings.simplefilter("always")
    for name in "ab":
        casstore.Store(f"{sys.argv[1]}/{name}").save("v", bytes(100_000))
    print(casstore.ENGINE)
    casstore.cli.main(["doctor", sys.argv[1]])
"""


def run(folder, native, setting):
    environment = {**os.environ, "CASSTORE_ENGINE": setting}
    command = python(PROGRAM, folder, native)
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("native", "setting", "engine", "warnings"),
    [
        ("built", "", "native", 0),
        ("built", "python", "python", 0),
        ("missing", "", "python", 1),
        ("missing", "python", "python", 0),
    ],
)
def test_the_engine_is_named_and_a_missing_one_is_reported_once(
    tmp_path, native, setting, engine, warnings
):
    done = run(tmp_path, native, setting)
    first, *report = done.stdout.splitlines()
    assert first == engine and ["engine", engine] in [line.split() for line in report]
    assert done.stderr.count("RuntimeWarning") == done.stderr.count("rustup.rs") == warnings
    assert done.stdout.count("rustup.rs") == warnings


@pytest.mark.parametrize(
    ("setting", "message"),
    [("native", "ImportError: casstore's native engine is not"), ("rust", "'native' or 'python'")],
)
def test_an_engine_that_cannot_be_had_is_an_error(tmp_path, setting, message):
    assert message in run(tmp_path, "missing", setting).stderr
