"""An import accounts for every file of a model, and never succeeds with a part of it."""

import io
import json
import shutil
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.distributed.checkpoint as dcp

from casstore import FormatError
from casstore.interop import export_file, import_file, import_folder
from tests.helpers import assert_same, flip, weights

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

STATE = {"w": torch.from_numpy(weights(10_000))}
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


def write_shards(folder, names, index="model.safetensors.index.json", **shared):
    for key, name in enumerate(names):
        safetensors.numpy.save_file({str(key): weights(3, key), **shared}, folder / name)
    (folder / index).write_text(json.dumps({"weight_map": dict(enumerate(names))}))


def refuses(store, path, message):
    with pytest.raises(FormatError, match=message):
        import_file(store, "v", path)
    assert not store.exists("v")


def warns(store, folder, message):
    with pytest.warns(RuntimeWarning, match=message):
        import_folder(store, "folder", folder)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_flipped_bit_in_a_torch_file_or_a_distributed_checkpoint(store, folder, tmp_path):
    torch.save(STATE, path := folder / "pytorch_model.bin")
    import_folder(store, "folder", folder)
    flip(path, 20_000)
    refuses(store, path, "damaged.*CRC")
    warns(store, folder, "pytorch_model.bin.*CRC")
    dcp.save(STATE, checkpoint_id=tmp_path / "dcp")
    flip(next((tmp_path / "dcp").glob("*.distcp")), 20_000)
    refuses(store, tmp_path / "dcp", "'w' in .*damaged.*CRC")


def test_a_torch_file_that_was_saved_without_crcs(store, folder):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(STATE, folder / "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    import_file(store, "v", folder / "a.pt")
    assert_same(store.load("v"), STATE)


@pytest.mark.parametrize(
    "save",
    [
        lambda file: torch.save(STATE, file),
        lambda file: torch.save(STATE, file, _use_new_zipfile_serialization=False),
        lambda file: np.savez(file, w=weights(9)),
        lambda file: np.save(file, weights(9)),
        lambda file: file.write(safetensors.numpy.save({"w": weights(9)})),
    ],
)
def test_data_after_the_end(store, folder, save):
    save(file := io.BytesIO())
    for extra in (file.getvalue(), file.getvalue()[:100], b"\n"):
        (folder / "weights").write_bytes(file.getvalue() + extra)
        refuses(store, folder / "weights", "after the end|end to end|covers only")
    (folder / "weights").write_bytes(file.getvalue())
    assert import_file(store, "v", folder / "weights").tensors


@pytest.mark.parametrize(
    ("pattern", "index"),
    [
        ("model.fp16-0000{}-of-00002.safetensors", "model.safetensors.index.fp16.json"),
        ("model-0000{}-of-00002.fp16.safetensors", "model.safetensors.fp16.index.json"),
        ("part{}.safetensors", "model.safetensors.index.json"),
    ],
)
def test_a_shard_is_refused_with_advice_that_works(store, folder, pattern, index):
    write_shards(folder, [pattern.format(1), pattern.format(2)], index)
    refuses(store, folder / pattern.format(1), f"one of 2 shards: import {folder / index}")
    for whole in (folder, folder / index):
        assert len(import_file(store, "whole", whole).tensors) == 2
    import_folder(store, "folder", folder)
    (folder / pattern.format(2)).unlink()
    refuses(store, folder, "which is missing")
    warns(store, folder, "which is missing")
    if "-of-" in pattern:
        (folder / index).unlink()
        refuses(store, folder / pattern.format(1), "one of 2 shards")
        warns(store, folder, "one of 2 shards")


def test_shards_that_disagree_or_that_the_index_leaves_out(store, folder):
    names = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    write_shards(folder, names, both=weights(3))
    assert len(import_file(store, "whole", folder).tensors) == 3
    for stale in ({"both": weights(3, 1)}, {"both": weights(4)}, {"0": weights(3, 1)}):
        safetensors.numpy.save_file({"1": weights(3)} | stale, folder / names[1])
        refuses(store, folder, f"disagree.* different values of {next(iter(stale))!r}")
        warns(store, folder, "disagree")
    for at, name in enumerate(names):
        safetensors.numpy.save_file({str(at): weights(3)}, folder / name, {"global_step": str(at)})
    refuses(store, folder, "disagree.*global_step 1, and an earlier one has 0")
    write_shards(folder, names[:1])
    refuses(store, folder, "names only one of 2 shards")
    write_shards(folder, [])
    refuses(store, folder, "no weight_map")


@pytest.mark.parametrize("name", ["consolidated.0{}.pth", "shard-0000{}-model-00001-of-00001.bin"])
def test_the_file_of_one_rank(store, folder, name):
    torch.save(STATE, first := folder / name.format(1))
    assert import_file(store, "whole", folder).tensors
    shutil.copy(first, folder / name.format(2))
    for path in (folder, first):
        refuses(store, path, "files of 2 ranks")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LFS, "git lfs pull"),
        (b"\xef\xbb\xbf" + LFS.replace(b"\n", b"\r\n"), "git lfs pull"),
        (b"/annex/objects/SHA256E-s9--0.bin\n", "git annex get"),
        (b"../../blobs/" + b"0" * 64, "symlink that was copied as text"),
        (b"Entry not found", "server's error message"),
        (b"", "is empty"),
    ],
)
@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors.index.json", "a.onnx"])
def test_a_placeholder_for_the_weights(store, folder, name, content, message):
    (folder / name).write_bytes(content)
    refuses(store, folder, message)
    warns(store, folder, message)


def test_files_that_only_look_like_weights_give_no_warning(store, folder):
    (folder / "page.html").write_text("<html>")
    (folder / "search.index.json").write_text("[]")
    (folder / "tokens.bin").write_bytes(b"\x80\2 raw")
    (folder / "train-00001-of-00009.parquet").write_text("PAR1")
    assert import_folder(store, "folder", folder).name == "folder"
    (folder / "tokenizer.model").write_bytes(LFS)
    warns(store, folder, "tokenizer.model is a Git LFS pointer")


def keras_archive():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("model.weights.h5", "")
    return file.getvalue()


GRAPH = b"\n\xa4\x9c\x01\x12\xf9\x9b\x01\n,\n\x03Abs"
CHECKPOINT = {"checkpoint": b"model_checkpoint_path", "net-18.meta": GRAPH}
CHECKPOINT |= {"net-18.index": bytes(64), "net-18.data-00000-of-00001": b"\x80" * 64}


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        ({"model.bin": b"\x08\x07\x12\x07pytorch\x1a\x052.1.0"}, "ONNX"),
        ({"a.onnx": bytes(64), "b.onnx": bytes(64)}, "ONNX"),
        ({"model.keras": keras_archive()}, "Keras"),
        ({"tf_model.h5": b"\x89HDF\r\n\x1a\n" + bytes(64)}, "Keras"),
        ({"saved_model.pb": GRAPH}, "TensorFlow"),
        ({"model.tflite": b"\x1c\0\0\0TFL3" + bytes(64)}, "TensorFlow Lite"),
        (CHECKPOINT, "TensorFlow checkpoint"),
        ({"flax_model.msgpack": b"\x83\xa6params" + bytes(64)}, "Flax"),
    ],
)
def test_another_format_is_named_with_advice_that_works(store, folder, files, kind):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    for path in (folder, *folder.iterdir()):
        refuses(store, path, f"{kind}.*import_folder")
    import_folder(store, "folder", folder)
    assert store.load("folder") == files


@pytest.mark.parametrize(
    ("meta", "expected"),
    [(None, {}), ({"step": 1}, {"step": "1"}), ({"format": "v2"}, {"meta.format": "v2"})],
)
def test_exported_torch_tensors_are_marked_for_transformers(store, folder, meta, expected):
    store.save("v", STATE, meta=meta)
    export_file(store, "v", folder / "a.safetensors")
    with safetensors.safe_open(folder / "a.safetensors", "pt") as file:
        assert file.metadata() == expected | {"format": "pt"}
