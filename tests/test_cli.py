import fcntl
import json
import os
import pty
import shlex
import struct
import subprocess
import sys
import termios
import tracemalloc
from contextlib import redirect_stdout, suppress

import numpy as np
import pytest
import safetensors.numpy
from blake3 import blake3

from casstore import Store
from casstore.cli import main
from tests.helpers import MIB, ROOT, assert_same, drifted, files_in, flip, noise, weights

COMMAND = [sys.executable, "-m", "casstore"]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        try:
            assert main(shlex.split(line)) == status
        except SystemExit as exit:
            assert exit.code == status
        out, err = capsys.readouterr()
        assert err.count("\n") == (status != 0)
        if "--json" in line and out:
            return json.loads(out, parse_constant=pytest.fail)
        return out + err

    return run


def test_a_models_round_trip(cli):
    tensors = {"b": weights(3), "w": weights(MIB).reshape(1024, -1)}
    safetensors.numpy.save_file(tensors, "in.safetensors", {"format": "np"})
    assert (
        cli("import s in.safetensors m/v1 --compression zstd")
        == "imported m/v1: 2 tensors, 4.0 MiB\n"
    )
    assert cli("--json import s in.safetensors m/v2")["nbytes"] == 4 * MIB + 12
    assert "exists already" in cli("import s in.safetensors m/v2 --no-overwrite", 1)

    header, first, _ = cli("ls s").splitlines()
    assert header.split() == ["NAME", "HOLDS", "SIZE", "SAVED", "META"]
    assert first.split()[:5] == ["m/v1", "2", "tensors", "4.0", "MiB"]
    assert [row["name"] for row in cli("ls s m/v2 --json")] == ["m/v2"]
    assert "w    float32  [1024, 1024]  4.0 MiB" in cli("info s m/v1")
    info = cli("info s m/v1 --json")
    assert (info["meta"], info["version"]) == ({"format": "np"}, Store("s").info("m/v1").version)
    assert info["tensors"][1] == {"key": "w", "dtype": "float32", "shape": [1024, 1024]}
    assert "saved by dedup 4.0 MiB" in " ".join(cli("stats s").split())
    assert cli("stats s --json")["compression_saved_bytes"] > MIB // 2
    assert cli("check s").startswith("ok: 3 intact files")

    cli("export s m/v2 out.npz")
    assert_same(dict(np.load("out.npz")), tensors)
    assert [cli("rm s m/v1"), cli("rm s m/v2 --json")] == ["removed m/v1\n", {"removed": "m/v2"}]
    assert cli("gc s --dry-run").startswith("would remove 1 chunk and")
    assert cli("gc s --json")["removed_chunks"] == 1
    assert (cli("ls s"), cli("ls s --json")) == ("", [])


def test_blobs_through_files_and_pipes(cli, tmp_path):
    (tmp_path / "in").write_bytes(data := noise(5 * MIB))
    digest = blake3(data).hexdigest()
    assert cli("put s in") == cli("ls s --blobs") == f"{digest}\n"
    assert cli(f"get s {digest} -o out --json")["nbytes"] == len(data)
    assert blake3((tmp_path / "out").read_bytes()).hexdigest() == digest
    cli(f"rm s {digest} --blob")

    def piped(*arguments, **options):
        return subprocess.run([*COMMAND, *arguments], capture_output=True, cwd=ROOT, **options)

    assert piped("put", tmp_path / "s", "-", input=data).stdout.decode().strip() == digest
    assert blake3(piped("get", tmp_path / "s", digest).stdout).hexdigest() == digest
    line = f"{sys.executable} -m casstore get {tmp_path}/s {digest} | head -c 1"
    assert subprocess.run(line, shell=True, capture_output=True, cwd=ROOT).stderr == b""


def test_damage_is_named_and_never_written_out(cli, store):
    store.save("model", weights(100_000))
    store.save("notes", 1)
    digest = store.put(b"data")
    for path in (
        *files_in(store, "chunks"),
        *files_in(store, "blobs"),
        files_in(store, "names")[1],
    ):
        flip(path, 0)
    assert "does not match its digest\n  affects model" in cli("check store", 1)
    assert cli("check store --json", 1)["damaged_names"] == ["model", "notes"]
    assert "unreadable" in cli("ls store", 1).splitlines()[2]
    assert "does not match" in cli(f"get store {digest} -o out", 1)
    assert not os.path.exists("out")


@pytest.mark.parametrize(
    "line",
    [
        "ls",
        "info v",
        "stats",
        "check",
        "rm v",
        "gc",
        "du",
        "cp a b",
        "diff a b",
        "export v a.npz",
        f"get {'0' * 64}",
    ],
)
def test_a_mistyped_store_is_not_created(cli, line):
    verb, _, rest = line.partition(" ")
    assert cli(f"{verb} typo {rest}", 1).startswith("casstore: there is no store at ")
    assert "no store" in cli(f"{verb} . {rest}", 1)
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("put new missing", 1, "No such file or directory: missing"),
        ("import new missing v", 1, "No such file or directory: missing"),
        ("info store nope", 1, "no value named 'nope'"),
        ("rm store nope", 1, "no value named 'nope'"),
        ("get store xyz", 1, "not a digest"),
        ("frobnicate store", 2, "invalid choice"),
        ("info store", 2, "required: NAME"),
        ("", 2, "required: VERB"),
    ],
)
def test_errors_are_one_line(cli, store, line, status, message):
    assert message in cli(line, status)
    assert os.listdir() == ["store"]


def test_odd_names_and_metadata_stay_text(cli, store):
    store.save("a\nb\x1b[2J\udc80", weights(1))
    store.save("v", weights(1), meta={1: [float("nan"), b"\xff", np.float32(2), 10**5000]})
    assert cli("ls store").splitlines()[1].startswith(r"a\nb\x1b[2J\udc80 ")
    assert cli("ls store --json")[0]["name"] == "a\nb\x1b[2J\udc80"
    assert cli("info store v --json")["meta"]["1"][:3] == ["nan", "ff", 2.0]
    assert "nan" in cli("info store v")


@pytest.mark.parametrize(
    ("verb", "stage"), [("import", "saving"), ("check", "checking content"), ("gc", "marking")]
)
def test_progress_bars_on_a_terminal(store, tmp_path, verb, stage):
    np.save(tmp_path / "a.npy", weights(100_000))
    arguments = [tmp_path / "a.npy", "v"] if verb == "import" else []
    leader, follower = pty.openpty()
    fcntl.ioctl(follower, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    command = [*COMMAND, verb, store.location, *arguments, "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=follower, cwd=ROOT, check=True)
    os.close(follower)
    with open(leader, "rb", buffering=0) as terminal, suppress(OSError):
        shown = terminal.read(65536).decode()
    assert f"{stage}:" in shown
    assert isinstance(json.loads(done.stdout), dict)


def test_doctor(cli, monkeypatch):
    monkeypatch.setattr("casstore._gpu.diagnosis._driver_version", lambda: (12, 4))
    monkeypatch.setattr("casstore._gpu.diagnosis.optional_module", lambda name: None)
    found = {finding["topic"]: finding for finding in cli("doctor not/yet --json")}
    assert found["driver"]["state"] == "CUDA 12.4"
    assert "install casstore's cu12 extra" in found["kvikio"]["advice"]
    assert "no store" in found["store"]["state"]
    assert found["locking"]["state"].startswith("flock works")
    assert "-> for GPU loads" in cli("doctor")
    assert os.listdir() == []


@pytest.fixture
def run(store):
    """Three steps, of which the last two are patches."""
    w, base = weights(100_000), None
    for step, loss in ((9, 0.5), (10, float("nan")), (100, 0.25)):
        value = {"w": (w := drifted(w, step)), "step": step, "options": {"lr": [0.1]}}
        base = store.save(f"run/{step}", value, meta={"metrics": {"loss": loss}}, base=base).name
    store.save_many({"run10/1": 0, "run2/1": 0, "run*": 0})


def listed(cli, rest):
    return " ".join(row["name"] for row in cli(f"ls store {rest} --json"))


def test_ls_sorts_and_matches(cli, run, store):
    assert listed(cli, "") == "run2/1 run10/1 run* run/9 run/10 run/100"
    assert store.names("run") == ["run/10", "run/100", "run/9"]
    assert listed(cli, "run --sort loss") == "run/100 run/9 run/10"
    assert listed(cli, "run --sort metrics.loss --reverse") == "run/9 run/100 run/10"
    assert listed(cli, "*/1") == listed(cli, "run[0-9]*") == "run2/1 run10/1"
    assert (listed(cli, "run/1?"), listed(cli, "run*")) == ("run/10", "run*")
    assert cli("ls store run").splitlines()[1].endswith("  loss=0.5")
    assert cli("ls store run/9 --json")[0]["meta"] == {"metrics": {"loss": 0.5}}
    assert "has a number 'los'" in cli("ls store --sort los", 1)


def test_info_diff_and_cp(cli, run, store):
    assert cli("info store run/9").endswith('step     9\noptions  {"lr": [0.1]}\n')
    assert cli("info store run2/1 --json")["entries"] == [{"key": [], "value": 0}]
    assert cli("diff store run/9 run/10") == "~ w\n~ step\n0 added, 0 removed, 2 changed\n"
    assert cli("cp store run/9 best") == "copied run/9 to best\n"
    assert cli("cp store run/100 best") == "copied run/100 to best, which it replaced\n"
    assert "exists already" in cli("cp store run/9 best --no-overwrite", 1)
    assert not any(cli("diff store run/100 best --json").values())


@pytest.mark.parametrize("prefix", ["run/9", "run/100", "run/1*", "run"])
def test_du_says_what_deleting_would_free(cli, run, store, prefix):
    found, before = cli(f"du store {prefix} --json"), store.stats().stored_bytes
    assert found["stored_bytes"] >= found["names"][0]["stored_bytes"] > 400_000
    assert "WOULD FREE" in cli("du store")
    cli(f"rm store -r {prefix}")
    store.gc()
    assert before - store.stats().stored_bytes == found["freeable_bytes"]


def test_rm_takes_several_names_and_removes_nothing_after_a_mistake(cli, run, store):
    names = store.names()
    assert "-r removes the names below it" in cli("rm store run2/1 run", 1)
    assert "no value named 'nope*'" in cli("rm store -r run nope*", 1)
    assert "cannot be empty" in cli("rm store -r ''", 1)
    assert cli("rm store -r run --dry-run").splitlines()[0] == "would remove run/9"
    assert store.names() == names
    assert cli("rm store run* run/1* run/10 --json")["removed"] == ["run*", "run/10", "run/100"]
    assert store.names() == ["run/9", "run10/1", "run2/1"]


def test_ls_marks_files_and_archived_steps_and_shows_the_metric(cli, store):
    metrics = {f"metric_{number}": 0.5 for number in range(9)} | {"loss": 0.4321}
    store.save("run/1", {}, meta={"step": 1, "archived": "abc", "metrics": metrics})
    store.save_file("upload", b"12345")
    _, step, file = cli("ls store --sort loss").splitlines()
    assert "0 tensors, archived" in step and "  loss=0.4321 step=1 metric_0" in step
    assert file.split()[:5] == ["upload", "a", "file", "5", "B"]
    kinds = [(row["archived"], row["is_file"]) for row in cli("ls store --json")]
    assert kinds == [(True, False), (False, True)]
    store.save("run/2", {}, meta={"metrics": metrics | {(long := "eval/" * 20): 7}})
    assert cli(f"ls store run --sort {long}").splitlines()[1].endswith(f"  {long}=7 ...")


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_ls_and_du_hold_little_for_each_name(tmp_path, monkeypatch, flags):
    def peak(verb):
        tracemalloc.start()
        try:
            assert main([verb, store.location, *flags]) == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    for constant in ("cli._listing._PAGE_NAMES", "cli._output._PAGE_ROWS"):
        monkeypatch.setattr(f"casstore.{constant}", 10)
    monkeypatch.setattr("casstore._repository.reports.usage._PAGE_NAMES", 10)
    store, peaks = Store(tmp_path / "store", durable=False), []
    with open(tmp_path / "out", "w") as out, redirect_stdout(out):
        for count in (20, 20, 520):
            store.save_many({f"n/{number}": number for number in range(count)})
            peaks.append([peak("ls"), peak("du")])
    assert max(many - few for few, many in zip(*peaks[1:], strict=True)) < 500 * 400
    assert (tmp_path / "out").read_text().count("n/") == 2 * 560
