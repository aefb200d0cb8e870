"""The package, the docs' examples, the demo and the benchmark, as a user meets them."""

import json
import os
import re
import shutil
import site
import subprocess
import sys

import numpy as np
import pytest

from bench.__main__ import SUITES
from tests.helpers import ROOT, series, weights

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def run(*command, cwd=ROOT, **options):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def examples(page):
    pattern = r"^(<!-- not run -->\n)?```python\n(.*?)^```"
    return [code for skip, code in re.findall(pattern, page.read_text(), re.M | re.S) if not skip]


@pytest.mark.parametrize(
    "page", list(filter(examples, PAGES)), ids=lambda page: str(page.relative_to(ROOT))
)
def test_the_examples_run(page, tmp_path, request):
    if "s3://my-bucket" in "".join(examples(page)):
        request.getfixturevalue("s3_client").create_bucket(Bucket="my-bucket")
    (tmp_path / "example.py").write_text("\n".join(examples(page)))
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    run(sys.executable, "example.py", cwd=tmp_path, env=environment)


def test_the_reader_in_the_format_page_reads_the_format_1_store():
    from tests.test_compatibility import STORES, format_1_values

    exec(examples(ROOT / "docs" / "format.md")[0], reader := {})
    found = reader["read_tensors"](STORES / "format-1", "names/%52un%201.d/chunks.manifest")
    assert found == {
        key: value if key == "bytes" else value.tobytes()
        for key, value in format_1_values()["Run 1/chunks"].items()
    }


def test_the_reader_in_the_format_page_reads_patches(any_store):
    *_, value = series(any_store, 3, count=3 << 20)
    value["w"][-100_000:] *= 1.0001
    any_store.save("dense", value | {"w": value["w"] * 1.0001}, base="v/0")
    any_store.save("sparse", value, base="v/2")
    exec(examples(ROOT / "docs" / "format.md")[0], reader := {})
    for name in ("dense", "sparse"):
        assert any_store._repository.snapshot(name).manifest.recipes
        found = reader["read_tensors"](any_store.location, f"names/{name}.manifest")
        assert found == {key: array.tobytes() for key, array in any_store.load(name).items()}


@pytest.mark.timeout(480)
@pytest.mark.parametrize("source", ["wheel", "git URL", "folder, without cargo"])
def test_it_installs_and_runs_outside_the_checkout(tmp_path, monkeypatch, source):
    checkout, target = tmp_path / "checkout", tmp_path / "site"
    for folder in ("casstore", "native"):
        built = shutil.ignore_patterns("*.so", "target", "fuzz", "__pycache__")
        shutil.copytree(ROOT / folder, checkout / folder, ignore=built)
    for name in ("pyproject.toml", "setup.cfg", "MANIFEST.in", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, checkout)
    # Only the crate itself is compiled again, and not its dependencies.
    monkeypatch.setenv("CARGO_TARGET_DIR", str(ROOT / "native" / "target"))
    pip = [sys.executable, "-m", "pip"]
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, checkout)
        (requirement,) = tmp_path.glob("casstore-*-cp311-abi3-*.whl")
    elif source == "folder, without cargo":
        paths = [at for at in os.get_exec_path() if not shutil.which("rustc", path=at)]
        monkeypatch.setenv("PATH", os.pathsep.join(paths))
        requirement = checkout
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
            run("git", *arguments, cwd=checkout)
        requirement = f"git+{checkout.as_uri()}"
    run(*pip, "install", "--no-deps", "--target", target, requirement)
    shutil.rmtree(checkout)
    assert (target / "casstore/py.typed").exists()
    assert (target / "casstore/_gpu/kernels.cu").exists()

    # Without `site`, the editable install of this checkout is not seen.
    path = {"PYTHONPATH": os.pathsep.join([str(target), *site.getsitepackages()])}
    command = [sys.executable, "-S", target / "bin" / "casstore"]
    np.save(tmp_path / "a.npy", weights(100_000))
    run(*command, "import", "store", "a.npy", "v", cwd=tmp_path, env=path)
    assert run(*command, "check", "store", cwd=tmp_path, env=path).startswith("ok: 2 ")
    engine = "python" if "without cargo" in source else "native"
    assert re.search(f"^engine +{engine}$", run(*command, "doctor", cwd=tmp_path, env=path), re.M)


@pytest.mark.parametrize("given", [False, True], ids=["fetched model", "given file"])
def test_the_demo(tmp_path, given):
    np.savez(tmp_path / "a.npz", **{f"h.{i}.w": weights(100_000, i) for i in range(11)})
    printed = run(sys.executable, "-m", "bench.demo", *[tmp_path / "a.npz"] * given)
    assert "on the native engine" in printed
    assert f"bit for bit. They differ in {'h.10' if given else 'encoder.layer.5'}." in printed
    assert 40 < int(re.search(r"saved by dedup.* (\d+)%", printed)[1]) < 50
    assert float(re.search(r"step 4 adds.* ([\d.]+)%", printed)[1]) < 2


# Those that import torch share a process, since that takes longer than most of them do.
WITH_TORCH = [
    "busy",
    "checkpoint",
    "compression",
    "datasets",
    "dcp",
    "growth",
    "streaming",
    "trainers",
    "training",
    "transfer",
]


@pytest.mark.timeout(480)
@pytest.mark.parametrize(
    "suites", [" ".join(WITH_TORCH), *sorted({*SUITES} - {"gpu", *WITH_TORCH})]
)
def test_the_benchmark_runs(tmp_path, suites):
    report = tmp_path / "report.json"
    run(
        sys.executable,
        "-m",
        "bench",
        *suites.split(),
        "--quick",
        "--dir",
        tmp_path,
        "--json",
        report,
    )
    results = json.loads(report.read_text())["results"]
    assert results and all(result["rows"] for result in results)
