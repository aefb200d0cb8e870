"""Names, versions and conditional writes."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from casstore import ConflictError, CorruptError, NotFoundError
from casstore._format import names
from tests.helpers import assert_same, files_in, flip, weights
from tests.strategies import text

AWKWARD = [
    *("a", "A", "a/b", "a/B", "a/", "/a", "a//b", "/", "//", ".", "..", "../../x", "a/../b"),
    *("a.d", "a.manifest", "a.d/b", "%", "%41", "~", " ", "a\\b", "a\0b", "a\nb", "é", "e\u0301"),
    *("\udc80", "x" * 128, "x" * 129, "x" * 4096, "x" * 129 + "/y", "a/" + "é" * 999, "d/" * 2000),
]


def test_every_name_is_its_own_and_stays_inside_the_store(store, tmp_path):
    for number, name in enumerate(AWKWARD):
        store.save(name, number)
    assert store.names() == sorted(AWKWARD)
    assert store.load_many(AWKWARD) == list(range(len(AWKWARD)))
    assert list(tmp_path.iterdir()) == [Path(store.location)]
    assert store.check().checked_files == len(files_in(store, "names")) == len(AWKWARD)
    for name in AWKWARD:
        assert name in store.names(name)
        store.delete(name)
    assert store.names() == []


@given(st.lists(text | st.sampled_from(AWKWARD), min_size=1, max_size=6).map("/".join).filter(bool))
def test_paths_are_short_and_safe_on_file_systems_that_fold_case(name):
    path = names.path_of(name)
    assert path.isascii() and path == path.lower() and len(path) < 768
    assert all(0 < len(part) <= 143 and part[0] != "." for part in path.split("/"))
    assert names.is_hashed(path) or names.name_at(path) == name
    assert names.path_of(f"{name}/below").startswith(names.folder_of(name) + "/")


def test_a_prefix_matches_whole_segments(store):
    long = "x" * 300
    for name in ("run1", "run1/a", "run1/a/b", "run10", "run10/a", f"{long}/a", f"{long}x/a"):
        store.save(name, 0)
    assert store.names("run1") == ["run1", "run1/a", "run1/a/b"]
    assert store.names("run1/") == ["run1/a", "run1/a/b"]
    assert store.names("run") == store.names("other") == []
    assert store.names(long) == [f"{long}/a"]


@pytest.mark.parametrize(
    ("bad", "error"), [("", ValueError), (None, TypeError), (Path(), TypeError)]
)
def test_what_is_not_a_name(store, bad, error):
    for call in (store.load, store.exists, store.delete, lambda name: store.save(name, 0)):
        with pytest.raises(error, match="name"):
            call(bad)


@pytest.mark.parametrize("method", ["load", "info", "delete"])
def test_a_missing_name(store, method):
    store.save("a/b", 0)
    assert not store.exists("a")
    with pytest.raises(NotFoundError, match=r"^there is no value named 'a'"):
        getattr(store, method)("a")


def test_overwrite_false(store):
    store.save("v", 1, overwrite=False)
    with pytest.raises(ConflictError, match="exists already"):
        store.save("v", weights(100_000), overwrite=False)
    assert (store.load("v"), files_in(store, "chunks")) == (1, [])


def test_a_version_never_comes_back(store):
    stale = store.save("v", weights(3)).version
    current = store.save("v", weights(3), if_version=stale).version
    store.save("other", 0)
    for call in (
        lambda version: store.load("v", if_version=version),
        lambda version: store.load_slice("v", (), 0, if_version=version),
        lambda version: store.delete("v", if_version=version),
        lambda version: store.save("v", 2, if_version=version),
        lambda version: store.copy("other", "v", if_version=version),
    ):
        with pytest.raises(ConflictError, match=f"at version {current}, not {stale}"):
            call(stale)
    assert_same(store.load("v", if_version=current), weights(3))
    store.delete("v", if_version=current)
    with pytest.raises(ConflictError, match="does not exist"):
        store.save("v", 3, if_version=current)


def test_a_copy_shares_chunks_and_outlives_its_source(store):
    value = {"large": weights(100_000), "small": weights(5)}
    store.save("a", value, meta={"step": 1})
    copied = store.copy("a", "b")
    assert copied == store.info("b")
    assert (copied.name, copied.meta, len(files_in(store, "chunks"))) == ("b", {"step": 1}, 1)
    with pytest.raises(ConflictError):
        store.copy("a", "b", overwrite=False)
    store.delete("a")
    store.gc()
    assert_same(store.load("b"), value)


def test_a_damaged_value_is_not_copied_over_a_sound_one(store):
    store.save("latest", weights(100_000))
    store.save("best", "sound")
    flip(files_in(store, "chunks")[0], 0)
    with pytest.raises(CorruptError):
        store.copy("latest", "best")
    assert store.load("best") == "sound"
