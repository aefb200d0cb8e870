import gc
import inspect
import os
import weakref
from argparse import Namespace
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import monai
import nibabel
import numpy as np
import pytest
import torch
from monai import transforms as T
from monai.data import MetaTensor

from casstore import Store, UnsupportedValueError
from casstore.datasets import CachedDataset
from casstore.integrations import _monai_items
from casstore.integrations.monai import GDSDataset, PersistentDataset
from tests.helpers import assert_same, files_in, flip, weights

KEYS = ["image", "label"]


def write_volume(path, seed):
    affine = np.diag([-1.5, 1.0, 2.0, 1.0])
    nibabel.save(nibabel.Nifti1Image(weights(27_000, seed).reshape(30, 30, 30), affine), path)
    return path


@pytest.fixture
def items(tmp_path):
    return [
        {key: write_volume(tmp_path / f"{key}{i}.nii.gz", 2 * i + k) for k, key in enumerate(KEYS)}
        | {"id": i}
        for i in range(3)
    ]


def pipeline(spacing=1.2):
    return T.Compose(
        [
            T.LoadImaged(KEYS, image_only=False),
            T.EnsureChannelFirstd(KEYS),
            T.Orientationd(KEYS, "RAS", labels=None),
            T.Spacingd(KEYS, [spacing] * 3, mode=("bilinear", "nearest")),
            T.CropForegroundd(KEYS, "image", allow_smaller=True),
            T.ResizeWithPadOrCropd(KEYS, [32] * 3),
            T.ScaleIntensityd("image"),
        ]
    )


def assert_same_item(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, MetaTensor):
        assert_same(found.as_tensor(), expected.as_tensor())
        assert_same_item(vars(found), vars(expected))
    elif isinstance(expected, dict):
        assert_same_item(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same_item(*pair)
    else:
        assert_same(found, expected)


def uncached(data, transform):
    return monai.data.PersistentDataset(data, transform, None)


def without_computing(dataset):
    dataset._pre_transform = None
    return dataset


@pytest.mark.parametrize("ours", [PersistentDataset, GDSDataset])
def test_the_constructors_are_monais(ours):
    theirs = getattr(monai.data, ours.__name__)
    found, expected = (inspect.signature(each).parameters.values() for each in (ours, theirs))
    found = [p for p in found if p.name != "max_bytes"]
    assert [(p.name, p.default) for p in found] == [(p.name, p.default) for p in expected]


def test_a_hit_equals_a_miss_and_can_be_inverted(items, tmp_path):
    transform = pipeline()
    miss = PersistentDataset(items, transform, tmp_path / "cache")[0]
    # The same transforms, now used, and new ones that are equal must both hit.
    for again in (transform, pipeline()):
        hit = without_computing(PersistentDataset(items, again, tmp_path / "cache"))[0]
        assert_same_item(hit, miss)
    assert_same_item(hit, expected := uncached(items, pipeline())[0])
    inverted = pipeline().inverse(hit)
    assert inverted["image"].shape == (1, 30, 30, 30)
    expected = pipeline().inverse(expected)
    assert_same_item([inverted[key] for key in KEYS], [expected[key] for key in KEYS])


class InHalves(T.MapTransform):
    def __call__(self, item):
        return [{"image": half, "extra": torch.float16} for half in item["image"].chunk(2)]


def test_arrays_and_lists_of_dicts(items, tmp_path):
    for data, transform in (
        ([items[0]["image"]], [T.LoadImage(ensure_channel_first=True), T.Flip(0)]),
        ([weights(8).reshape(2, 4)], [T.ScaleIntensity(), T.ToNumpy()]),
        (items, [T.LoadImaged("image"), InHalves("image")]),
        ([items[:2]], [T.LoadImaged(KEYS)]),
    ):
        dataset = PersistentDataset(data, transform, tmp_path / "cache")
        expected = uncached(data, transform)[0]
        assert_same_item([dataset[0], without_computing(dataset)[0]], [expected, expected])


def test_random_transforms_still_run_and_are_not_in_the_key(items, store):
    for chance in (1.0, 0.999):
        transform = [T.LoadImaged(KEYS), T.RandGaussianNoised("image", chance)]
        dataset = PersistentDataset(items, transform, store)
        assert not torch.equal(dataset[0]["image"], dataset[0]["image"])
    assert len(store.names()) == 1


def test_edits_and_damage_never_serve_stale_data(items, store):
    def assert_fresh(spacing):
        found = PersistentDataset(items, pipeline(spacing), store)[0]
        assert_same_item(found, uncached(items, pipeline(spacing))[0])

    assert_fresh(1.2)
    flip(files_in(store, "names")[0], 200_000)
    with pytest.warns(RuntimeWarning, match="computing an item again"):
        assert_fresh(1.2)
    assert_fresh(1.4)
    os.utime(write_volume(items[0]["image"], 99), (1, 1))
    assert_fresh(1.4)


def test_set_data_removes_nothing_and_none_caches_nothing(items, store):
    store.save("checkpoint", 1)
    dataset = PersistentDataset(items, T.LoadImaged(KEYS), store.location)
    dataset.set_data(items[1:])
    assert (dataset[0]["id"], store.load("checkpoint")) == (1, 1)
    assert PersistentDataset(items, T.LoadImaged(KEYS), None)[2]["image"].shape == (30, 30, 30)
    assert items[2]["image"].name == "image2.nii.gz"


def test_a_transform_that_cannot_be_fingerprinted(items, store):
    transform = T.Lambdad("id", lambda i, source=(n for n in ()): i)
    with pytest.raises(UnsupportedValueError, match="pass hash_transform="):
        PersistentDataset(items, transform, store)
    assert PersistentDataset(items, transform, store, hash_transform=lambda _: b"1")[1]["id"] == 1


def test_max_bytes_and_prune(items, store):
    def size():
        return sum(map(os.path.getsize, files_in(store, "names") + files_in(store, "chunks")))

    for steps in ([T.LoadImaged("image")], [T.LoadImaged("label")]):
        dataset = PersistentDataset(items[:2], steps, store, max_bytes=400_000)
        assert [item["id"] for item in dataset] == [0, 1]
    assert (len(store.names()), size() <= 400_000) == (3, True)
    sibling = PersistentDataset(items[:2], [T.LoadImaged("image")], store)
    assert (dataset.prune(), dataset.prune(keep=[sibling])) == (0, 0)
    assert (dataset.prune(keep=[]), size() < 250_000) == (1, True)
    assert [item["id"] for item in without_computing(dataset)] == [0, 1]
    assert PersistentDataset(items, steps, None).prune() == 0
    assert GDSDataset(items, steps, store, 0, max_bytes=0).prune() == 2


class Shifted(PersistentDataset):
    def __init__(self, offset, *arguments):
        super().__init__(*arguments)
        self.offset = offset

    def shift(self, item):
        return item + self.offset

    def _pre_transform(self, item):
        return self.shift(super()._pre_transform(item))


def test_what_a_subclass_adds_and_a_new_transform_count(store):
    datasets = [Shifted(offset, [1], [T.Lambda(abs)], store) for offset in (1, 2, 1)]
    assert ([int(each[0]) for each in datasets], len(store.names())) == ([2, 3, 2], 2)
    datasets[0].transform = T.Compose([T.Lambda(lambda x: -x)])
    assert datasets[0][0] == 0


def test_a_random_or_unstorable_result_is_a_warning(store):
    noisy = PersistentDataset([{"x": 0}], T.Lambdad("x", lambda _: torch.rand(4)), store)
    with pytest.warns(RuntimeWarning, match="draws random numbers.*Randomizable"):
        assert not torch.equal(noisy[0]["x"], noisy[0]["x"])
    lazy = PersistentDataset([{"x": 2}], T.Lambdad("x", lambda n: (i for i in range(n))), store)
    with pytest.warns(RuntimeWarning, match="not cached.*generator"):
        assert list(lazy[0]["x"]) == [0, 1]
    assert store.names() == []


def test_a_monai_transform_that_draws_inside_a_cached_dataset_is_noticed(store):
    data = CachedDataset(store, "c", [torch.zeros(1, 4)], T.RandGaussianNoise(1.0))
    with pytest.warns(RuntimeWarning, match="draws random numbers"):
        assert not torch.equal(data[0], data[0])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("method", "workers"), [("fork", 2), ("spawn", 1)])
def test_loader_workers(items, tmp_path, method, workers):
    dataset = PersistentDataset(items, pipeline(), tmp_path / "cache")
    loader = monai.data.DataLoader(dataset, workers, batch_size=2, multiprocessing_context=method)
    images = torch.cat([batch["image"].as_tensor() for batch in loader])
    assert len(Store(tmp_path / "cache").names()) == 3
    assert_same(images, torch.stack([i["image"].as_tensor() for i in without_computing(dataset)]))


def test_what_gds_dataset_asks_for_and_adds(items, store, monkeypatch):
    """On the host: torch cannot use the stand-in driver."""
    devices, load = [], Store.load

    def load_on_host(store, name, device=None, **options):
        devices.append((options["keys"], device))
        return load(store, name, **options)

    monkeypatch.setattr(Store, "load", load_on_host)
    dataset = GDSDataset(items, T.LoadImaged(KEYS), store, device=1)
    assert_same_item(dataset[0], hit := dataset[0])
    assert devices[-2:] == [(("tree", "others"), None), (["images"], "cuda:1")]
    assert (hit["id"], hit["label_meta_dict"]["shape"]) == (0, (30, 30, 30))
    assert_same(hit["image_meta_dict"]["affine"], hit["image"].affine)
    image, meta = GDSDataset([items[0]["image"]], T.LoadImage(), store, 0)[0]
    assert meta["filename_or_obj"] == image.meta["filename_or_obj"]
    (first, _) = GDSDataset([items[:2]], T.LoadImaged(KEYS), store, 0)[0]
    assert first["image_meta_dict"]["dtype"] == "float32"
    assert type(GDSDataset([weights(4)], T.ToNumpy(), store, 0)[0]) is torch.Tensor


def test_an_items_images_are_freed_without_a_garbage_collection():
    stored = _monai_items.encode({"image": torch.ones(3)})
    gc.collect()
    gc.disable()
    try:
        image = weakref.ref(_monai_items.decode(stored)["image"])
        del stored
        assert image() is None
    finally:
        gc.enable()


def test_frequent_types_in_metadata_keep_their_stored_form():
    item = [Path("a"), torch.float16, np.dtype("f4"), np.int16]
    tree = (
        '["list",["path","a"],["torch.dtype","float16"],["numpy.dtype","<f4"],["numpy type","<i2"]]'
    )
    assert _monai_items.encode(item)["tree"] == tree
    assert _monai_items.decode({"tree": tree}) == item


@dataclass
class Unregistered:
    step: int = 0


def test_items_take_registered_types_but_nothing_that_would_change(store):
    item = {"on": date(2020, 1, 2), "options": Namespace(out=Path("a"))}
    store.save("v", _monai_items.encode(item))
    assert _monai_items.decode(store.load("v")) == item
    with pytest.raises(UnsupportedValueError, match=r"item\['s'\]: .*Unregistered"):
        _monai_items.encode({"s": Unregistered()})
