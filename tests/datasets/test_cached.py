import os
import pickle
import random
import socket
from dataclasses import InitVar, dataclass, make_dataclass
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from casstore import Store, UnsupportedValueError
from casstore.cache import Cache
from casstore.cache._fingerprint.tracking import Tracked
from casstore.datasets import CachedDataset
from tests.helpers import assert_same, files_in, flip, weights

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Counting:
    def __init__(self, function):
        self.function, self.calls = function, 0

    def __call__(self, item):
        self.calls += 1
        return self.function(item)


def test_each_item_is_computed_once_and_damage_again(store):
    transform = Counting(lambda item: {"x": weights(item.pop("n"))})
    source = [{"n": 100_000}, {"n": 5}]
    data = CachedDataset(store, "c", source, transform, fingerprint="v1")
    expected = [{"x": weights(100_000)}, {"x": weights(5)}]
    assert_same([list(data), list(data), len(data), transform.calls], [expected, expected, 2, 2])
    flip(max(files_in(store, "names"), key=os.path.getsize), 1000)
    with pytest.warns(RuntimeWarning, match="computing an item again"):
        assert_same(data[0], expected[0])
    assert (store.check().ok, transform.calls, source[0]) == (True, 3, {"n": 100_000})
    CachedDataset(store, "c", source, transform, fingerprint="v2")[0]
    assert transform.calls == 4


@pytest.mark.parametrize("names", ["the file", "its folder"])
def test_a_changed_file_is_never_served_stale(store, tmp_path, names):
    (path := tmp_path / "series" / "a").parent.mkdir()
    item = {"paths": [path if names == "the file" else str(path.parent)]}
    data = CachedDataset(store, "c", [item], lambda _: path.read_text())
    for text, mtime in (("one", 1), ("two", 2), ("three", 2)):
        path.write_text(text)
        os.utime(path, (mtime, mtime))
        assert data[0] == data[0] == text
    assert len(store.names("c")) == 3


def test_a_file_that_changes_under_the_transform_is_not_cached(store, tmp_path):
    (path := tmp_path / "a").write_text("x")
    assert CachedDataset(store, "c", [path], lambda p: p.write_text("longer"))[0] == 6
    assert store.names() == []


def test_key_says_what_identifies_an_item(store):
    items = [{"id": 1, "handle": object()}]
    with pytest.raises(UnsupportedValueError, match="pass key="):
        CachedDataset(store, "c", items, len)[0]
    assert CachedDataset(store, "c", items, len, key=lambda item: item["id"])[0] == 2


def test_a_read_only_store_serves_hits_and_computes_misses(store):
    CachedDataset(store, "c", [1], str)[0]
    assert list(CachedDataset(Store(store.location, read_only=True), "c", [1, 2], str)) == [
        "1",
        "2",
    ]
    assert len(store.names()) == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_loader_workers_fill_it(store):
    data = CachedDataset(store, "c", range(12), partial(np.full, 3))
    batches = torch.utils.data.DataLoader(data, 4, num_workers=2)
    assert torch.cat(list(batches))[:, 0].tolist() == list(range(12))
    assert len(store.names("c")) == 12


def test_what_cannot_be_fingerprinted_asks_for_a_fingerprint(store):
    with socket.socket() as unconnected:
        for held in (unconnected, np.random.default_rng(), (i for i in ())):
            with pytest.raises(UnsupportedValueError, match="pass fingerprint="):
                CachedDataset(store, "c", [], lambda _, held=held: held)


@dataclass
class Sample:
    raw: InitVar[object]

    def __post_init__(self, raw):
        self.value = raw


def test_what_used_to_be_passed_over_is_a_warning_and_is_not_cached(store):
    (module := ModuleType("settings")).rows = (row for row in ())
    exec("def scale(x): return x * len(dir(settings))", scope := {"settings": module})
    for source, transform, advice in (
        ([0], scope["scale"], "pass fingerprint="),
        ([Sample(module.rows)], lambda _: 0, "pass key="),
    ):
        with pytest.warns(RuntimeWarning, match=f"not cached.*generator.*{advice}"):
            assert CachedDataset(store, "c", source, transform)[-1] == 0
    assert store.names() == []


def test_items_count_by_all_of_their_state(store):
    data = CachedDataset(store, "c", [Sample(n) for n in (1, 2, 3)], lambda sample: sample.value)
    assert list(data) == list(data) == [1, 2, 3]
    orders = CachedDataset(store, "c", [{"a": 1, "b": 2}, {"b": 2, "a": 1}], list)
    assert list(orders) == [["a", "b"], ["b", "a"]]
    assert len(store.names("c")) == 5


class Scale:
    def __init__(self, factor):
        self.factor, self.calls, self.last = factor, 0, None

    def __call__(self, x):
        self.calls += 1
        self.last = x
        return x * self.factor


def test_an_assignment_after_the_dataset_is_made_is_seen(store):
    scope = {"scale": (scale := Scale(2))}
    exec("def transform(x): return later(scale(x))", scope)
    data = CachedDataset(store, "c", [1, 2], scope["transform"])
    exec("def later(x): return x + 1", scope)
    assert (list(data), list(data), scale.calls) == ([3, 5], [3, 5], 2)
    exec("def later(x): return x + 2", scope)
    assert list(data) == [4, 6]
    scale.factor = 3
    assert (list(data), list(data), scale.calls) == ([5, 8], [5, 8], 6)


MHD = "NDims = 2\nElementDataFile = {}\n"


@pytest.mark.parametrize(
    ("named", "header", "changed"),
    [
        ("v.zarr", None, "v.zarr/c/0/0"),
        ("a.hdr", "", "a.img"),
        ("a.img.gz", "", "a.hdr.gz"),
        ("a.PAR", "", "a.REC"),
        ("a.mhd", MHD.format("voxels/b.raw"), "voxels/b.raw"),
        ("a.mhd", MHD.format("LIST\nz0.raw\nz1.raw"), "z1.raw"),
        ("a.nhdr", "NRRD0004\ndata file: z/%d.raw 0 9 1\n", "z/3.raw"),
    ],
)
def test_a_source_of_several_files_counts_whole(store, tmp_path, named, header, changed):
    (path := tmp_path / changed).parent.mkdir(parents=True, exist_ok=True)
    if header is not None:
        (tmp_path / named).write_text(header)
    item = Sample(SimpleNamespace(paths={str(tmp_path / named)}))
    data = CachedDataset(store, "c", [item], lambda _: path.read_text())
    for text in ("one", "three"):
        path.write_text(text)
        assert data[0] == data[0] == text
    assert len(store.names("c")) == 2


def test_a_folder_may_hold_the_store_and_a_link_to_itself(store, tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    data = CachedDataset(store, "c", [tmp_path], transform := Counting(str), fingerprint=1)
    assert (data[0], data[0], transform.calls) == (str(tmp_path), str(tmp_path), 1)


class ImageFolder:
    """Gives what torchvision's does: a decoded PIL image, and the number of its folder."""

    def __init__(self, root):
        self.classes = sorted(each.name for each in root.iterdir())
        self.samples = [(p, self.classes.index(p.parent.name)) for p in sorted(root.glob("*/*"))]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        with open(path, "rb") as file:
            return Image.open(file).convert("RGB"), label


def test_a_source_of_decoded_images(store, tmp_path):
    def write(name, shade):
        (path := tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), shade).save(path)

    def shades():
        data = CachedDataset(store, "c", ImageFolder(tmp_path / "images"), shrink)
        return [(int(image[0, 0, 0]), label) for image, label in data]

    def shrink(item):
        calls.append(item[1])
        return np.asarray(item[0].resize((2, 2))), item[1]

    calls = []
    for name, shade in (("cat/a.png", 1), ("cat/b.png", 2), ("dog/a.png", 1)):
        write(name, shade)
    assert shades() == shades() == [(1, 0), (2, 0), (1, 1)]
    write("cat/b.png", 9)
    assert (shades()[1], calls) == ((9, 0), [0, 0, 1, 0])


@pytest.mark.parametrize(
    "draw",
    [
        lambda _: random.random(),
        lambda _: np.random.rand(),
        lambda _: torch.rand(4).tolist(),
        lambda _: np.random.default_rng().random(),
    ],
)
def test_random_draws_are_noticed_and_belong_in_then(store, draw):
    data = CachedDataset(store, "c", [0], draw)
    with pytest.warns(RuntimeWarning, match="draws random numbers.*not cached.*then="):
        assert data[0] != data[0]
    assert store.names() == []
    frozen = CachedDataset(store, "c", [0], lambda _: random.random(), fingerprint="frozen")
    with pytest.warns(RuntimeWarning, match="cached permanently"):
        assert frozen[0] == frozen[0]
    data = CachedDataset(store, "d", [0], transform := Counting(str), then=lambda x: (x, draw(x)))
    assert (data[0] != data[0], data[0][0], transform.calls) == (True, "0", 1)


def test_a_transform_that_seeds_its_own_draws_is_cached(store):
    def seeded(number):
        np.random.seed(number)
        return np.random.rand() + np.random.default_rng(number).random()

    assert list(CachedDataset(store, "c", [1, 2], seeded)) == [seeded(1), seeded(2)]
    assert len(store.names()) == 2


def test_a_result_that_cannot_be_stored_is_returned(store):
    with pytest.warns(RuntimeWarning, match="not cached.*generator"):
        assert list(CachedDataset(store, "c", [2], lambda n: (i for i in range(n)))[0]) == [0, 1]


def bytes_in(store):
    return sum(
        path.stat().st_size for tree in ("names", "chunks") for path in files_in(store, tree)
    )


def test_max_bytes_holds_over_all_transforms_of_a_name(quick_store):
    for version in (1, 2):
        transform = Counting(partial(weights, 25_000))
        options = {"fingerprint": version, "max_bytes": 350_000}
        data = CachedDataset(quick_store, "c", range(6), transform, **options)
        for index in (0, 1, 2, 0, 3, 0, 4, 0):
            assert_same(data[index], weights(25_000, index))
            assert bytes_in(quick_store) <= 350_000
        assert transform.calls == 5
    smaller = CachedDataset(quick_store, "c", range(6), transform, fingerprint=2, max_bytes=150_000)
    assert (smaller.prune(), bytes_in(quick_store) // 100_000) == (2, 1)
    with pytest.warns(RuntimeWarning, match="max_bytes is 9"):
        assert CachedDataset(quick_store, "c", [99], np.ones, max_bytes=9)[0].sum() == 99
    with pytest.raises(ValueError, match="max_bytes cannot be negative"):
        CachedDataset(quick_store, "c", [], str, max_bytes=-1)


def test_prune_frees_what_this_dataset_would_not_read_and_nothing_else(any_store, tmp_path):
    def cached(name, source, version):
        transform = Counting(lambda item: weights(50_000, version + len(item.read_text())))
        return CachedDataset(any_store, name, source, transform, fingerprint=version), transform

    for path in (paths := [tmp_path / name for name in "abc"]):
        path.write_text(path.name)
    any_store.save("c/notes", 1)
    Cache(any_store, "c").put("key", 2)
    for name, version in (("c", 10), ("c", 20), ("c/nested", 30)):
        list(cached(name, paths, version)[0])
    paths[0].write_text("changed")
    before, (data, transform) = bytes_in(any_store), cached("c", paths[:2], 20)
    assert (data.prune(), data.prune(keep=[]), data.prune(keep=[])) == (2, 3, 0)
    assert before - bytes_in(any_store) > 150_000
    assert (len(list(data)), transform.calls, len(any_store.names("c/nested"))) == (2, 1, 3)
    assert (any_store.load("c/notes"), Cache(any_store, "c").get("key")) == (1, 2)
    assert any_store.check().ok


def test_prune_spares_what_any_other_dataset_could_read(any_store, tmp_path):
    for path in (paths := [tmp_path / name for name in "abc"]):
        path.write_text(path.name)
    train, validation = (CachedDataset(any_store, "c", s, str) for s in (paths[:2], paths[2:]))
    other_transform = CachedDataset(any_store, "c", paths[:2], repr)
    for data in (train, validation, other_transform):
        list(data)
    assert (train.prune(), validation.prune(), other_transform.prune()) == (0, 0, 0)
    assert train.prune(keep=[validation]) == 2
    assert train.prune(keep=[]) == 1
    for bad in (validation, ["c"]):
        with pytest.raises(TypeError, match="keep must"):
            train.prune(keep=bad)
    assert len(any_store.names()) == 2


@pytest.mark.parametrize(
    ("item", "counts"),
    [
        ({"split": "train"}, False),
        (("a row", "train"), False),
        ({"labels": ["cat"]}, False),
        (SimpleNamespace(category="cat"), False),
        ({"folder": "train"}, True),
        ({"split": "./train"}, True),
        ({"label": Path("cat")}, True),
        ("cat", True),
    ],
)
def test_a_label_is_not_a_folder(quick_store, tmp_path, monkeypatch, item, counts):
    monkeypatch.chdir(tmp_path)
    data = CachedDataset(quick_store, "c", [item], str)
    for text in ("one", "three"):
        for folder in map(Path, ("train", "cat")):
            folder.mkdir(exist_ok=True)
            (folder / "log").write_text(text)
        data[0]
    assert len(quick_store.names()) == 1 + counts


def test_a_word_that_may_be_a_folder_counts_with_a_warning(quick_store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("p1").mkdir()
    data = CachedDataset(quick_store, "c", [{"case": "p1"}], lambda i: os.listdir(i["case"]))
    with pytest.warns(RuntimeWarning, match="'p1' is taken for the folder"):
        assert data[0] == []
        Path("p1/a").touch()
        assert data[0] == ["a"]


SCALE = [1]


def scaled(item):
    return item * SCALE[0]


def test_a_worker_keys_by_its_own_globals(quick_store, monkeypatch):
    data = CachedDataset(quick_store, "c", [1], scaled)
    sent = pickle.dumps(data)
    with monkeypatch.context() as in_worker:
        in_worker.setitem(globals(), "SCALE", [100])
        assert pickle.loads(sent)[0] == 100
    assert data[0] == 1


def test_a_transform_may_hold_its_own_dataset(quick_store):
    class Holder:
        def __init__(self):
            self.data = CachedDataset(quick_store, "c", [1, 2], self.load)

        def load(self, item):
            return -item

    assert list(data := Holder().data) == list(data) == [-1, -2]
    assert len(quick_store.names()) == 2


def test_a_batch_of_hits_checks_the_transform_once(quick_store, monkeypatch):
    data, checks = CachedDataset(quick_store, "c", range(8), scaled), []
    list(data)
    is_current = Tracked.is_current
    monkeypatch.setattr(Tracked, "is_current", lambda self: checks.append(1) or is_current(self))
    assert next(iter(torch.utils.data.DataLoader(data, 8))).tolist() == list(range(8))
    assert len(checks) == 1


def test_a_store_that_compresses_compresses_the_entries_unless_they_are_bounded(tmp_path):
    store = Store(tmp_path, compression="zstd")
    for options in ({}, {"max_bytes": 1 << 30}):  # which finds the same entry
        assert not CachedDataset(store, "c", [1 << 20], np.zeros, **options)[0].any()
        assert 0 < bytes_in(store) < 100_000


def test_a_list_or_a_slice_of_indexes(store):
    data = pickle.loads(pickle.dumps(CachedDataset(store, "c" * 200, range(4), str)))
    assert (data[[3, 0, 3]], data[1:3], data[np.int64(1)]) == (["3", "0", "3"], ["1", "2"], "1")
    assert len(store.names()) == 4


def test_prune_frees_chunks_on_a_bucket_too(bucket):
    store = Store(bucket.location, compression="zstd")
    for version in (1, 2):
        data = CachedDataset(store, "c", [version], partial(weights, 50_000), fingerprint="1")
        assert_same(data[0], weights(50_000, version))
    assert (data.prune(keep=[]), len(bucket.paths("chunks"))) == (1, 1)


Size = make_dataclass("Size", ["side"])
Size.__module__ = "sizes"


@pytest.mark.parametrize(
    ("item", "options", "name_in_0_1", "digest_in_0_2"),
    [
        (
            {"text": "a", "label": 1},
            {"fingerprint": "v1"},
            "c/538944881243f0d4/8d0a79fda5975dab4ef9d4369d5f0304072350da",
            "cc8ecdb279f0614f582f9d5237edba279acbc4b6",
        ),
        (
            Size(2),
            {"fingerprint": "v1"},
            "c/538944881243f0d4/065d2462c1a999a43bd1454e4dc0cc91569fb6d3",
            None,  # it covers the version of Python
        ),
        (
            object(),
            {"fingerprint": 1, "key": lambda item: 1},
            "c/aa6daa9dd4303409/ed0918db5a7ec1f70ba97b2dae52ba19b875e3ca",
            "827da616030b5603b7e0a3d82cfa93e3fc97362f",
        ),
    ],
)
def test_results_under_a_given_fingerprint_keep_their_names(
    store, item, options, name_in_0_1, digest_in_0_2
):
    store.save(name_in_0_1, "old")
    data = CachedDataset(store, "c", [item], lambda item: "new", **options)
    assert (data.prune(keep=[]), data[0]) == (0, "old")
    assert CachedDataset(store, "c", [], str).prune(keep=[]) == 1
    assert data[0] == "new"
    [name] = store.names()
    assert digest_in_0_2 in (None, name.rpartition("/")[2])
