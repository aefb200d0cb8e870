import gzip
import json
import os
import pickle
import random
import re
import tracemalloc
import zipfile
from argparse import Namespace

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from bench import models
from casstore import (
    AsyncStore,
    CasStoreError,
    ConflictError,
    FormatError,
    Store,
    UnsupportedValueError,
)
from casstore.interop import _streams, export_file, import_file
from casstore.interop._import import read_path
from tests.helpers import assert_same, flip, noise, run_python, weights
from tests.safety.test_parsers import in_little_memory, mutated


def arrays():
    return {"big": weights(30_000).reshape(100, 300), "none": weights(0), "one": np.array(7, "i2")}


def by_key(mapping):
    return dict(sorted(mapping.items()))


def imported(store, path, **options):
    import_file(store, "v", path)
    return store.load("v", **options)


def test_a_real_model_goes_in_and_comes_out_the_same(any_store, tmp_path):
    path = models.fetch(models.MINI_LM)
    assert import_file(any_store, "m", path).meta == {"format": "pt"}
    expected = by_key(safetensors.torch.load_file(path))
    assert_same(by_key(any_store.load("m", framework="torch")), expected)
    export_file(any_store, "m", out := tmp_path / "out.safetensors")
    assert_same(by_key(safetensors.torch.load_file(out)), expected)


def test_safetensors_keeps_every_dtype_and_its_metadata_without_torch(store, tmp_path):
    dtypes = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float16"]
    dtypes += ["float64", "uint16", "int8", "complex64"]
    data = [torch.frombuffer(bytearray(noise(80_000, i)), dtype=torch.uint8) for i in range(8)]
    tensors = {
        name: each.view(getattr(torch, name)) for name, each in zip(dtypes, data, strict=True)
    }
    safetensors.torch.save_file(tensors, tmp_path / "in.safetensors", {"é": "ü", "n": "1"})
    run_python(
        """
        import sys
        sys.modules["torch"] = sys.modules["safetensors"] = None
        import casstore.interop
        store = casstore.Store(sys.argv[1])
        casstore.interop.import_file(store, "v", sys.argv[2] + "/in.safetensors")
        casstore.interop.export_file(store, "v", sys.argv[2] + "/out.safetensors")
        """,
        store.location,
        tmp_path,
    )
    assert store.load("v")["bfloat16"].dtype == ml_dtypes.bfloat16
    with safetensors.safe_open(tmp_path / "out.safetensors", "pt") as file:
        assert file.metadata() == store.info("v").meta == {"é": "ü", "n": "1"}
        assert_same({name: file.get_tensor(name) for name in tensors}, tensors)


@pytest.fixture
def sharded(tmp_path):
    (folder := tmp_path / "model").mkdir()
    files = {key: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, key in enumerate(arrays())}
    for name in set(files.values()):
        shard = {key: array for key, array in arrays().items() if files[key] == name}
        safetensors.numpy.save_file(shard, folder / name, {"format": "np"})
    (folder / "config.json").write_text("{}")
    (index := folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return index


def test_a_sharded_index_or_its_folder(store, sharded):
    sharded.write_bytes(b"\xef\xbb\xbf" + sharded.read_bytes())
    assert_same(imported(store, sharded), arrays())
    with pytest.warns(RuntimeWarning, match="and not config.json: import_folder keeps"):
        assert_same(imported(store, sharded.parent), arrays())
    assert store.info("v").meta == {"format": "np"}


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"big": "gone.safetensors"}, "shard 'gone.safetensors', which is missing"),
        ({"big": "../x.safetensors"}, "outside its folder"),
        ({"other": "model-00001-of-00002.safetensors"}, "does not have it"),
        ([], "no weight_map"),
    ],
)
def test_a_bad_index(store, sharded, weight_map, message):
    sharded.write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(FormatError, match=message):
        import_file(store, "v", sharded)


def test_shards_without_their_index_are_not_taken_for_a_model(store, sharded):
    sharded.unlink()
    with pytest.raises(FormatError, match="lacks an index"):
        import_file(store, "v", sharded.parent)
    next(sharded.parent.glob("*.safetensors")).unlink()
    with pytest.raises(FormatError, match="one of 2 shards"):
        import_file(store, "v", sharded.parent)


@pytest.mark.parametrize("lay_out", [np.asarray, np.asfortranarray, lambda a: a.astype(">f4")])
def test_npy_and_npz(store, tmp_path, lay_out):
    big = arrays()["big"]
    np.save(tmp_path / "a.npy", lay_out(big))
    assert_same(imported(store, tmp_path / "a.npy"), big)
    for save in (np.savez, np.savez_compressed):
        save(tmp_path / "a.npz", **arrays() | {"big": lay_out(big)})
        assert_same(imported(store, tmp_path / "a.npz"), arrays())


def test_npy_and_npz_of_text_times_and_structs(store, tmp_path):
    named = np.ones(2, [("名", "U1"), ("t", ">M8[s]")])
    special = {"text": np.array([["a", "bc"]] * 2).T, "days": np.arange(3).astype("M8[D]")}
    with pytest.warns(UserWarning, match="format 3.0"):
        np.savez(tmp_path / "a.npz", named=named, **special)
    assert_same(imported(store, tmp_path / "a.npz"), {"named": named, **special})
    for array in (*special.values(), np.zeros(0, "U2"), np.array("a")):
        np.save(tmp_path / "a.npy", array)
        assert_same(imported(store, tmp_path / "a.npy"), array)
        export_file(store, "v", tmp_path / "out.npz")
        assert_same(np.load(tmp_path / "out.npz")["arr_0"], array)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_is_read_a_piece_at_a_time_in_any_order(tmp_path, monkeypatch, save):
    monkeypatch.setattr(_streams, "_PIECE_BYTES", 4096)
    monkeypatch.setattr(_streams, "_AHEAD_BYTES", 16_384)
    save(tmp_path / "a.npz", w=(array := np.arange(500_000, dtype=">u4")))
    source, expected = read_path(tmp_path / "a.npz").value["w"], array.astype("<u4").view("u1")
    chance = random.Random(0)
    tracemalloc.start()
    try:
        for start in [0, 20_000, 10_000, *(4 * chance.randrange(490_000) for _ in range(9))]:
            source.read_into(out := np.empty(10_000, np.uint8), start)
            assert np.array_equal(out, expected[start : start + 10_000])
        assert tracemalloc.get_traced_memory()[1] < array.nbytes / 5
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("lay_out", [np.asarray, np.asfortranarray])
def test_a_flipped_bit_in_an_npz_commits_nothing(store, small_chunks, tmp_path, lay_out):
    np.savez(tmp_path / "a.npz", w=lay_out(arrays()["big"]))
    flip(tmp_path / "a.npz", 60_000)
    with pytest.raises(FormatError, match="'w.npy' in .* damaged .* CRC"):
        import_file(store, "v", tmp_path / "a.npz")
    assert store.names() == []


def test_float4_in_safetensors(store, tmp_path):
    pairs = torch.arange(6, dtype=torch.uint8).reshape(2, 3)
    path, out = tmp_path / "a.safetensors", tmp_path / "out.safetensors"
    safetensors.torch.save_file({"w": pairs.view(torch.float4_e2m1fn_x2)}, path)
    found = imported(store, path)["w"]
    assert found.dtype == torch.float4_e2m1fn_x2 and torch.equal(found.view(torch.uint8), pairs)
    export_file(store, "v", out)
    assert out.read_bytes() == path.read_bytes()


def test_torch_files_with_numpy_and_options_and_torchs_list_stays_as_it_was(store, tmp_path):
    value = {"best": np.float64(0.5), "rng": np.random.get_state(), "names": np.array(["a"])}
    others = [np.dtype("f2"), np.float32, torch.half, torch.__version__, Namespace(out=tmp_path)]
    torch.save([value, others], path := tmp_path / "a.pt")
    with torch.serialization.safe_globals([Namespace]):
        before = set(torch.serialization.get_safe_globals())
        found, found_others = imported(store, path)
        assert set(torch.serialization.get_safe_globals()) == before
    assert_same(found, value)
    assert repr(found_others) == repr(others)


class PickledCall:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call[0], self.call[1:]


def test_no_bytes_of_a_torch_file_become_pointers(store, tmp_path):
    torch.save(PickledCall(np.ndarray, (1,), "O", bytearray(b"A" * 8)), tmp_path / "a.pt")
    assert imported(store, tmp_path / "a.pt").size == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda p: torch.save(torch.nn.ReLU(), p), "pickled torch.nn.modules.activation.ReLU"),
        (lambda p: torch.save(np.array([None]), p), "pickled numpy.object_"),
        (lambda p: torch.save({"a": 1}, p, pickle_protocol=4), "protocol 4 or later"),
        (lambda p: torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(p), "TorchScript"),
        (lambda p: p.write_bytes(pickle.dumps(list(range(9)), 2)), "not a file of torch.save"),
    ],
)
def test_a_torch_file_that_cannot_be_read_safely_gets_its_cause(store, tmp_path, write, message):
    write(tmp_path / "a.pt")
    with pytest.raises(CasStoreError, match=message):
        import_file(store, "v", tmp_path / "a.pt")


def model_folder(folder, names):
    """Each file of weights holds its own position in `names`."""
    for at, name in enumerate(names):
        state = {"w": torch.tensor(at)}
        if name.lower().endswith(".json"):
            shard = f"shard{at}.part"
            safetensors.torch.save_file(state, folder / shard)
            (folder / name).write_text(json.dumps({"weight_map": {"w": shard}}))
        elif name.lower().endswith(".safetensors"):
            safetensors.torch.save_file(state, folder / name)
        else:
            torch.save(state, folder / name)


@pytest.mark.parametrize(
    "names",
    [
        "model.safetensors model.safetensors.index.json model.fp16.safetensors pytorch_model.bin",
        "model.safetensors.index.json consolidated.safetensors pytorch_model.bin",
        "pytorch_model.bin pytorch_model.bin.index.json adapter_model.safetensors",
        "pytorch_model.bin.index.json adapter_model.safetensors",
        "Model.SafeTensors other.safetensors",
        "weights.INDEX.JSON adapter_model.safetensors",
        "model.pt pytorch_lora_weights.safetensors optimizer.pt",
        "adapter_model.safetensors optimizer.pt rng_state_0.pth training_args.bin",
    ],
)
def test_the_weights_that_transformers_would_load_and_a_word_on_the_rest(store, tmp_path, names):
    (folder := tmp_path / "model" / "logs").mkdir(parents=True)
    model_folder(folder.parent, names := names.split())
    with pytest.warns(RuntimeWarning) as caught:
        assert imported(store, folder.parent)["w"] == 0
    skipped = re.search("and not (.*): import_folder", str(caught[0].message))[1].split(", ")
    assert {name for name in skipped if not name.endswith(".part")} == {"logs/", *names[1:]}


@pytest.mark.filterwarnings("ignore:only the weights")
def test_a_config_may_name_the_weights_and_a_doubt_is_an_error(store, tmp_path):
    (folder := tmp_path / "model").mkdir()
    model_folder(folder, ["adapter_model.safetensors", "last.ckpt"])
    with pytest.raises(FormatError, match="name one of last.ckpt, adapter_model.safetensors"):
        import_file(store, "v", folder)
    model_folder(folder, ["model.safetensors", "own.safetensors"])
    (folder / "config.json").write_text('{"transformers_weights": "own.safetensors"}')
    assert imported(store, folder)["w"] == 1
    (folder / "config.json").write_text('{"transformers_weights": "own.safetensors",}')
    with pytest.raises(FormatError, match="config.json is not valid JSON"):
        import_file(store, "v", folder)


@pytest.mark.parametrize("zipped", [True, False])
def test_torch_files(store, tmp_path, zipped):
    value = {"model": torch.nn.BatchNorm1d(20_000).bfloat16().state_dict(), "epoch": 3}
    torch.save(value, tmp_path / "last.ckpt", _use_new_zipfile_serialization=zipped)
    assert_same(imported(store, tmp_path / "last.ckpt"), value)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_in_a_file_is_run(store, tmp_path):
    trap = Trap(tmp_path / "sprung")
    torch.save({"w": trap}, tmp_path / "a.pt")
    np.save(tmp_path / "a.npy", np.array([trap]))
    np.savez(tmp_path / "a.npz", w=np.array([trap]))
    for name in ("a.pt", "a.npy", "a.npz"):
        with pytest.raises(UnsupportedValueError, match="pickled"):
            import_file(store, "v", tmp_path / name)
    assert not os.path.exists(trap.path)


def write_mlfs(path, array, meta):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(array.tobytes())
    path.with_name(f"{path.name}.meta").write_bytes(meta)


@pytest.mark.parametrize(
    "meta",
    [
        b"f32\n2\n3\n4\n",
        b"f32\r\n2\r\n3\r\n4",
        b"\n\nfloat32\n\n2 \n3\n\n4\n\n\n",
        b"\xef\xbb\xbff32\r2\r3\r4\r",
    ],
)
def test_an_mlfs_tensor_by_either_of_its_files(store, tmp_path, meta):
    write_mlfs(tmp_path / "w.numpy.ndarray", array := weights(12).reshape(3, 4), meta)
    for name in ("w.numpy.ndarray", "w.numpy.ndarray.meta"):
        assert_same(imported(store, tmp_path / name), array)


@pytest.mark.parametrize("mark", ["layers.meta", "layers/dir.meta"])
def test_an_mlfs_folder(store, tmp_path, mark):
    layers = [weights(2, seed) for seed in range(12)]
    for index, layer in enumerate(layers):
        write_mlfs(tmp_path / f"job/layers/{index}", layer, b"f32\n1\n2\n")
    (tmp_path / "job" / mark).write_text("list\n12\n")
    write_mlfs(tmp_path / "job/step", np.array(5), b"i64\n0\n")
    (tmp_path / "job/step.meta").rename(tmp_path / "job/step.META")
    for name in ("step", "step.META"):
        assert_same(imported(store, tmp_path / "job" / name), np.array(5))
    (tmp_path / "job/note.txt").write_text("kept")
    expected = {"layers": layers, "note.txt": b"kept", "step": np.array(5)}
    assert_same(imported(store, tmp_path / "job"), expected)


@pytest.mark.parametrize(
    ("meta", "message"),
    [
        (b"f32\n1\n13\n", "truncated: it has 48 of 52 bytes"),
        (b"f32\n1\n11\n", "covers only 44"),
        (b"f32\n2\n12\n", "rank 2, but 1 sizes"),
        (b"f33\n1\n12\n", "unknown dtype 'f33'"),
        (b"f32\n1\n-12\n", "'-12' where a size should be"),
        ("f32\r\n1\r\n12\r\n".encode("utf-16"), "expected UTF-8"),
        (b"", "truncated"),
    ],
)
def test_a_bad_mlfs_meta(store, tmp_path, meta, message):
    write_mlfs(tmp_path / "w", weights(12), meta)
    with pytest.raises(FormatError, match=message):
        import_file(store, "v", tmp_path / "w")


SAMPLES = {
    "a.safetensors": lambda path: safetensors.numpy.save_file(
        {"a": weights(9), "b": weights(2)}, path
    ),
    "a.npy": lambda path: np.save(path, weights(9)),
    "a.npz": lambda path: np.savez_compressed(path, a=weights(9), b=weights(2)),
    "a.pt": lambda path: torch.save({"a": torch.ones(9)}, path),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_file_truncated_anywhere_says_so(store, tmp_path, name):
    SAMPLES[name](path := tmp_path / name)
    store.save("v", "old")
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(FormatError, match=f"{name}.*(truncated|empty)"):
            import_file(store, "v", path)
    assert store.load("v") == "old"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SAMPLES)
def test_fuzzed_files_raise_only_casstores_errors(tmp_path, name):
    SAMPLES[name](path := tmp_path / name)
    store, sound, chance = Store(tmp_path / "s", durable=False), path.read_bytes(), random.Random(0)
    import_file(store, "v", path)
    refused = 0
    with in_little_memory():
        for _ in range(300):
            path.write_bytes(mutated(sound, chance))
            try:
                import_file(store, "v", path)
            except CasStoreError:
                refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>Not found</html>", "web page"),
        (b"GGUF\3\0\0\0" + bytes(99), "GGUF"),
        (gzip.compress(b"weights", mtime=0), "gzip"),
        (b"just some words", "not a safetensors, .npy, .npz or torch file"),
        (b'\x0f\0\0\0\0\0\0\0{"a":1,"a":2}  ', "repeated"),
        (b'\x07\0\0\0\0\0\0\0{"a":1}', "are inconsistent"),
    ],
)
def test_a_foreign_file_is_named_for_what_it_is(store, tmp_path, content, message):
    (path := tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(FormatError, match=message):
        import_file(store, "v", path)


def test_other_things_that_are_not_tensors(store, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("notes.txt", "")
    (tmp_path / "empty").mkdir()
    for name, message in [("a.zip", "neither an .npz"), ("empty", "has no safetensors")]:
        with pytest.raises(FormatError, match=message):
            import_file(store, "v", tmp_path / name)
    with pytest.raises(FileNotFoundError):
        import_file(store, "v", tmp_path / "missing")
    with pytest.raises(TypeError, match=r"\.sync"):
        import_file(AsyncStore(store.location), "v", tmp_path / "a.zip")


def test_a_file_replaced_in_mid_import_is_not_mixed(store, tmp_path):
    np.save(tmp_path / "a.npy", weights(100_000))
    value = read_path(tmp_path / "a.npy").value
    np.save(tmp_path / "b.npy", weights(100_000, 1))
    os.replace(tmp_path / "b.npy", tmp_path / "a.npy")
    with pytest.raises(ConflictError, match="changed while"):
        store.save("v", value)
