"""What only a bucket does: its errors, its conditions, its retries and its cache."""

import json
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest
from starlette.testclient import TestClient

from bench import s3
from casstore import ConflictError, CorruptError, NotFoundError, Store
from casstore.cli import main
from casstore.datasets import Dataset, DatasetWriter, save_dataset
from casstore.server import create_app
from tests.helpers import MIB, assert_same, drifted, flip, noise, run_python, series, weights
from tests.storage.places import BUCKET, spoil, spoiled
from tests.storage.proxy import error


def model(count=4, seed=0):
    return [weights(50_000, seed + number) for number in range(count)]


def cached_files():
    return sorted(Path(os.environ["CASSTORE_CACHE_DIR"]).glob("chunks/*"))


def once(proxy, method, part, meddle):
    """Meddle with the first request that fits. Gives a list that then holds it."""
    hit = []

    def first(exchange):
        if exchange.method == method and part in exchange.path and not hit:
            hit.append(exchange)
            return meddle(exchange)
        return None

    proxy.meddle = first
    return hit


# Locations and errors


@pytest.mark.parametrize(
    ("location", "problem"),
    [
        ("az://container/a", "az:// is not supported.*s3://"),
        ("s3://", "BUCKET/PREFIX"),
        ("s3://key:secret@bucket/a", "plain name"),
        ("s3://bucket/a//b", "empty"),
        ("s3://bucket/a/../b", "relative"),
        ("s3://bucket/" + "a" * 300, "255 bytes"),
        (Path("s3://bucket/a"), "lost a slash"),
        ("file://relative/a", "file:///path"),
    ],
)
def test_a_bad_location_creates_nothing(s3_client, tmp_path, monkeypatch, location, problem):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=problem) as caught:
        Store(location)
    assert "secret" not in str(caught.value) and not os.listdir()


def test_a_file_url_is_a_directory(tmp_path):
    Store((tmp_path / "a b").as_uri()).save("v", 1)
    assert Store(tmp_path / "a b").load("v") == 1


def test_a_store_at_the_top_of_a_bucket(s3_client):
    s3_client.create_bucket(Bucket="whole")
    Store("S3://whole/").save("v", 1)
    assert Store("s3://whole").names() == ["v"]
    s3_client.head_object(Bucket="whole", Key="names/v.manifest")


@pytest.mark.parametrize("read_only", [False, True])
def test_a_missing_bucket(s3_client, read_only):
    with pytest.raises(NotFoundError, match="no bucket 'absent'"):
        Store("s3://absent/a", read_only=read_only)


def test_a_bucket_that_goes_is_not_a_missing_name(bucket, proxy):
    store = Store(bucket.location)
    proxy.meddle = lambda _: error(404, "NoSuchBucket")
    for attempt in (lambda: store.load("v"), store.names, lambda: store.save("v", 1)):
        with pytest.raises(OSError, match="no bucket"):
            attempt()


def test_refused_credentials(bucket, s3_server, monkeypatch, capsys):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "unknown")
    with s3.checking_keys(s3_server[0]):
        with pytest.raises(PermissionError, match="credentials were refused.*InvalidAccessKeyId"):
            Store(bucket.location)
        assert main(["ls", bucket.location]) == 1
    assert capsys.readouterr().err.startswith("casstore: The credentials were refused")


def test_no_credentials(bucket, proxy, monkeypatch, no_retries):
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", proxy.endpoint)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    proxy.meddle = lambda _: (500, {}, b"")
    with pytest.raises(PermissionError, match="no credentials: set AWS_ACCESS_KEY_ID"):
        Store(bucket.location)
    assert not proxy.log
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    with pytest.raises(PermissionError, match="no credentials.*instance"):
        Store(bucket.location)


def test_a_service_that_is_down(bucket, monkeypatch, no_retries):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{s3.free_ports(1)[0]}")
    with pytest.raises(ConnectionError, match="Cannot reach.*127.0.0.1"):
        Store(bucket.location)


def test_without_the_extra(bucket, monkeypatch, tmp_path):
    monkeypatch.delenv("CASSTORE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    code = """
        import sys
        sys.modules["obstore"] = None
        from casstore.cli import main
        assert main(["ls", sys.argv[1]]) == 1
    """
    assert "extra [s3]" in run_python(code, bucket.location).stderr


def test_a_child_of_a_program_that_used_obstore_before_casstore(bucket):
    code = """
        import os, signal, sys, obstore.store
        obstore.store.S3Store("stores", client_options={"allow_http": True}).head("ready")
        if os.fork() == 0:
            signal.alarm(30)
            from casstore import Store
            Store(sys.argv[1]).save("v", 1)
            os._exit(0)
        assert os.wait()[1] == 0
    """
    run_python(code, bucket.location)
    assert Store(bucket.location).load("v") == 1


def test_gs_sends_its_own_conditions(proxy, monkeypatch):
    """Against an imitation of the few requests that this takes."""
    objects = {}

    def service(exchange):
        path, wanted = exchange.path, exchange.headers.get("x-goog-if-generation-match")
        generation, data = objects.get(path, (0, None))
        if wanted is not None and int(wanted) != generation:
            return error(412, "PreconditionFailed")
        if exchange.method == "PUT":
            generation, data = objects[path] = 1000 + len(proxy.log), exchange.sent
        elif data is None:
            return error(404, "NoSuchKey")
        elif exchange.method == "DELETE":
            del objects[path]
        headers = {"etag": '"e"', "x-goog-generation": generation}
        headers["last-modified"] = "Tue, 01 Sep 2026 00:00:00 GMT"
        return 200, headers, data if exchange.method == "GET" else b""

    proxy.meddle = service
    monkeypatch.setenv("GOOGLE_BASE_URL", proxy.endpoint)
    account = {"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": True}
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
    store = Store("gs://stores/a")
    second = store.save("v", 2, if_version=store.save("v", 1, overwrite=False).version)
    assert store.load("v") == 2
    store.delete("v", if_version=second.version)
    assert list(objects) == ["/stores/a/casstore.json"]
    assert all("x-goog-if-generation-match" in e.headers for e in proxy.seen("PUT", "manifest"))


# Conditions


@pytest.mark.parametrize("method", ["PUT", "DELETE"])
def test_a_rival_who_comes_between_the_check_and_the_write_wins(
    bucket, request, another_host, method
):
    rival, proxy = Store(bucket.location), request.getfixturevalue("proxy")
    another_host()
    store = Store(bucket.location)
    version = store.save("v", "first").version
    once(proxy, method, "v.manifest", lambda _: rival.save("v", "rival") and None)
    with pytest.raises(ConflictError):
        if method == "PUT":
            store.save("v", "late", if_version=version)
        else:
            store.delete("v", if_version=version)
    assert store.load("v") == "rival"


def test_a_service_that_ignores_conditions_is_refused(bucket, proxy):
    def ignore(exchange):
        return (200, {"etag": '"e"'}, b"") if "if-match" in exchange.headers else None

    proxy.meddle = ignore
    version = (store := Store(bucket.location)).save("v", 1).version
    with pytest.raises(OSError, match="ignores the conditions of a PUT"):
        store.save("v", 2, if_version=version)
    with pytest.raises(OSError, match="ignores the conditions of a DELETE"):
        store.delete("v", if_version=version)
    assert store.load("v") == 1 and bucket.paths("tmp") == []


@pytest.mark.parametrize("answer", ["lost", "409"])
def test_a_conditional_write_outlasts_a_bad_answer(bucket, proxy, answer):
    def meddle(exchange):
        if answer == "409":
            return error(409, "ConditionalRequestConflict")
        exchange.forward()
        return error(500, "InternalError")

    store = Store(bucket.location)
    hit = once(proxy, "PUT", "v.manifest", meddle)
    assert store.save("v", 1, overwrite=False) == store.info("v") and hit


def test_a_writer_on_another_host_takes_a_shard_over(bucket, another_host, small_packs):
    def write(writer, numbers):
        for number in numbers:
            writer.append(number)
            writer.flush()

    old = DatasetWriter(Store(bucket.location), "d")
    write(old, [0, 1])
    another_host()
    with DatasetWriter(store := Store(bucket.location), "d", resume=True) as new:
        write(new, [2, 3])
        with pytest.raises(ConflictError):
            write(old, [-1])  # it would fill the segment that the new writer has just written
    assert list(Dataset(store, "d")) == [0, 1, 2, 3]


# Transfers


def test_failed_requests_are_retried(bucket, proxy):
    failed = set()

    def fail_first(exchange):
        if (key := (exchange.method, exchange.path)) not in failed:
            failed.add(key)
            return error(503, "SlowDown")
        return None

    proxy.meddle = fail_first
    (store := Store(bucket.location)).save("v", model())
    assert_same(store.load("v"), model())
    assert {"GET", "PUT"} <= {method for method, path in failed if "/chunks/" in path}


def test_a_download_that_breaks_off_is_resumed(bucket, proxy):
    def cut(exchange):
        status, headers, body = exchange.forward()
        return status, headers, body[:1000]

    (store := Store(bucket.location)).save("v", model(1))
    hit = once(proxy, "GET", "/chunks/", cut)
    assert_same(store.load("v"), model(1))
    assert hit


def test_a_failed_upload_leaves_the_old_value(bucket, proxy, no_retries):
    (store := Store(bucket.location)).save("v", model())
    once(proxy, "PUT", "/chunks/", lambda _: error(500, "InternalError"))
    with pytest.raises(OSError, match="InternalError"):
        store.save("v", model(seed=9))
    assert_same(store.load("v"), model())


def test_uploads_are_signed_with_their_hash(bucket, proxy):
    from hashlib import sha256

    Store(bucket.location).save("v", model(1))
    [put] = proxy.seen("PUT", "/chunks/")
    assert put.headers["x-amz-content-sha256"] == sha256(put.sent).hexdigest()


def test_bytes_spoiled_on_the_way_are_neither_given_nor_kept(bucket, proxy):
    def spoil_answer(exchange):
        status, headers, body = exchange.forward()
        return status, headers, spoiled(body)

    (store := Store(bucket.location)).save("v", model(1))
    proxy.log.clear()
    proxy.meddle = lambda exchange: spoil_answer(exchange) if "/chunks/" in exchange.path else None
    with pytest.raises(CorruptError):
        store.load("v")
    assert cached_files() == [] and len(proxy.seen("GET", "/chunks/")) == 2
    once(proxy, "GET", "/chunks/", spoil_answer)
    assert_same(store.load("v"), model(1))


def test_listings_are_paged_and_an_error_on_a_later_page_stops_gc(bucket, proxy, no_retries):
    with ThreadPoolExecutor(4) as pool:  # these fill the first page
        list(pool.map(lambda number: bucket.write(f"names/a{number}", b""), range(1000)))
    (store := Store(bucket.location)).save("v", model(1))

    def fail_later_pages(exchange):
        if "continuation-token" in exchange.path and "names" in exchange.path:
            return error(500, "InternalError")
        return None

    assert store.names() == ["v"] and proxy.seen("GET", "continuation-token")
    assert store.gc(offline=True).removed_chunks == 0
    proxy.meddle = fail_later_pages
    with pytest.raises(OSError, match="InternalError"):
        store.gc(offline=True)
    assert len(bucket.paths("chunks")) == 1


def test_saving_the_same_again_moves_no_chunk(bucket, proxy, another_host):
    Store(bucket.location).save("a", model())
    another_host()
    proxy.log.clear()
    Store(bucket.location).save("b", model())
    assert proxy.moved() < 20_000


def test_rot_inside_the_service_is_repaired_once_it_has_been_seen(bucket):
    (store := Store(bucket.location)).save("v", model(1))
    [path] = bucket.paths("chunks")
    mark = bucket.client.head_object(Bucket=BUCKET, Key=f"{bucket.prefix}/{path}")["Metadata"]
    spoil(bucket, path, Metadata=mark)
    assert not store.check().ok
    Store(bucket.location).save("v", model(1))
    assert store.check().ok


def read_by_server(store, path, **query):
    with TestClient(create_app(store)) as http:
        if (response := http.get(path, params=query, headers={"range": "bytes=0-99"})).is_error:
            raise CorruptError(response.text)


ROWS = [noise(500, number) + bytes(500) for number in range(200)]
WRITES_AND_READS = {
    "a ranged element": (lambda s: save_dataset(s, "v", ROWS), lambda s: Dataset(s, "v")[:0:-1]),
    "a batch": (
        lambda s: save_dataset(s, "v", ROWS),
        lambda s: list(Dataset(s, "v").batches(200, shuffle=True)),
    ),
    "a slice": (lambda s: s.save("v", model(1)), lambda s: s.load_slice("v", 0, slice(9))),
    "a served tensor": (
        lambda s: s.save("v", model(1)),
        lambda s: read_by_server(s, "/query", name="v", key="0"),
    ),
    "a blob": (lambda s: s.put(b"".join(ROWS)), lambda s: s.get(*s.digests())),
    "a stream": (lambda s: s.put(b"".join(ROWS)), lambda s: list(s.stream(*s.digests()))),
    "a served range": (
        lambda s: s.put(b"".join(ROWS)),
        lambda s: read_by_server(s, f"/blobs/{s.digests()[0]}"),
    ),
}


@pytest.mark.parametrize("offset", [100, -10], ids=["content", "index"])
@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("way", WRITES_AND_READS)
def test_rot_that_any_read_finds_is_repaired_by_writing_again(
    bucket, monkeypatch, way, compression, offset
):
    monkeypatch.setenv("CASSTORE_CACHE_BYTES", "100000")
    store, (write, read) = Store(bucket.location, compression=compression), WRITES_AND_READS[way]
    write(store)
    [path] = bucket.paths("chunks") + bucket.paths("blobs")
    mark = bucket.client.head_object(Bucket=BUCKET, Key=f"{bucket.prefix}/{path}")["Metadata"]
    data = bytearray(bucket.read(path))
    data[offset + 1200 * (way == "a ranged element" and offset > 0)] ^= 1
    bucket.write(path, bytes(data), Metadata=mark)
    with pytest.raises(CorruptError):
        read(store)
    write(store)
    read(store)
    assert store.check().ok


# The local cache


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_chunks_are_fetched_once_and_names_every_time(bucket, proxy, another_host, compression):
    writer = Store(bucket.location, compression=compression)
    another_host()
    writer.save("v", model() * 2)
    proxy.log.clear()
    assert_same(Store(bucket.location).load("v"), model() * 2)
    assert sum(each.received > 10_000 for each in proxy.log) == 4
    proxy.log.clear()
    assert_same((store := Store(bucket.location)).load("v"), model() * 2)
    assert not proxy.seen("GET", "/chunks/")
    writer.save("v", "new")
    assert store.load("v") == "new"
    writer.delete("v")
    with pytest.raises(NotFoundError):
        store.load("v")


@pytest.mark.parametrize("bound", [0, 450_000])
def test_the_cache_is_bounded(bucket, monkeypatch, bound):
    monkeypatch.setenv("CASSTORE_CACHE_BYTES", str(bound))
    (store := Store(bucket.location)).save("v", model(8))
    assert_same(store.load("v"), model(8))
    assert sum(path.stat().st_size for path in cached_files()) == bound // 200_000 * 200_000


@pytest.mark.parametrize("fault", ["flipped", "emptied", "deleted"])
def test_a_damaged_cache_heals(bucket, fault, tmp_path):
    from casstore.interop import export_file

    store, elements = Store(bucket.location), [weights(1000), weights(3 * MIB)]
    store.save("v", model(12))
    save_dataset(store, "d", elements)
    for read in (
        lambda: assert_same(store.load("v"), model(12)),
        lambda: export_file(store, "v", tmp_path / "v.npz"),
        lambda: assert_same(list(Dataset(store, "d")), elements),
    ):
        read()
        for path in cached_files():
            flip(path, 100) if fault == "flipped" else os.truncate(path, 0)
        if fault == "deleted":
            shutil.rmtree(os.environ["CASSTORE_CACHE_DIR"])
        read()
        for path in cached_files():
            path.unlink()
    store.save("w", 1)


def test_check_reads_the_bucket_and_not_the_cache(bucket):
    (store := Store(bucket.location)).save("v", model(1))
    store.load("v")
    spoil(bucket, bucket.paths("chunks")[0])
    assert store.check().damaged_names == ["v"]


def test_a_cache_that_cannot_be_written_only_warns(bucket):
    (store := Store(bucket.location)).save("v", model(1))
    Path(os.environ["CASSTORE_CACHE_DIR"], "chunks").touch()
    with pytest.warns(RuntimeWarning, match="cannot cache"):
        assert_same(store.load("v"), model(1))


def test_the_default_cache_is_private(bucket, monkeypatch, tmp_path):
    monkeypatch.delenv("CASSTORE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    Store(bucket.location)
    assert (tmp_path / "casstore").stat().st_mode & 0o777 == 0o700
    monkeypatch.setenv("CASSTORE_CACHE_BYTES", "10G")
    with pytest.raises(ValueError, match="CASSTORE_CACHE_BYTES"):
        Store(bucket.location)


@pytest.mark.parametrize(("mode", "allowed"), [(0o755, 0), (0o2775, 0o070)])
def test_a_cache_in_an_open_folder_is_private_or_its_groups(bucket, mode, allowed):
    (cache := Path(os.environ["CASSTORE_CACHE_DIR"])).mkdir()
    cache.chmod(mode)
    (store := Store(bucket.location)).save("v", model(1))
    store.load("v")
    store.put_stream([bytes(4 * MIB)])
    [copy], [temporary] = cached_files(), cache.glob("buckets/*/tmp")
    assert copy.stat().st_mode & 0o077 == allowed & 0o060
    assert copy.parent.stat().st_mode & 0o077 == allowed and temporary.stat().st_mode & 0o007 == 0
    copy.parent.chmod(0o755)  # as an earlier release made it
    Store(bucket.location)
    assert copy.parent.stat().st_mode & 0o007 == 0


@pytest.mark.parametrize("collected", ["here", "offline", "on another host first"])
def test_gc_removes_the_copies_of_deleted_chunks(bucket, new_place, another_host, collected):
    store, neighbour = Store(bucket.location), Store(new_place("bucket").location)
    for each, name, seed in [(store, "kept", 0), (neighbour, "v", 1)]:
        each.save(name, model(1, seed))
        each.load(name)
    kept, folder = cached_files(), cached_files()[0].parent
    store.save("v", model(2, 1))
    store.load("v")
    store.delete("v")
    assert len(cached_files()) == 4
    if collected == "on another host first":
        another_host()
        Store(bucket.location).gc()
    store.gc(offline=collected == "offline")
    assert sorted(folder.iterdir()) == kept


def test_the_default_cache_is_in_the_home_folder(bucket, monkeypatch, tmp_path):
    monkeypatch.delenv("CASSTORE_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    Store(bucket.location)
    assert (tmp_path / ".cache/casstore").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("home", ["not writable", "unknown"])
def test_with_no_usable_home_the_cache_is_temporary(bucket, monkeypatch, tmp_path, home):
    monkeypatch.delenv("CASSTORE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", __file__)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    if home == "unknown":
        monkeypatch.setattr("platformdirs.user_cache_dir", Mock(side_effect=RuntimeError))
    Store(bucket.location)
    assert (tmp_path / f"casstore-{os.getuid()}").stat().st_mode & 0o777 == 0o700


def test_a_dataset_larger_than_the_cache_is_sampled_by_ranges(bucket, proxy, monkeypatch):
    monkeypatch.setenv("CASSTORE_CACHE_BYTES", str(MIB))
    save_dataset(store := Store(bucket.location), "d", (noise(10_000, n) for n in range(300)))
    data = Dataset(store, "d")
    proxy.log.clear()
    assert [data[n] for n in (250, 7, 120)] == [noise(10_000, n) for n in (250, 7, 120)]
    assert proxy.moved() < 60_000
    proxy.log.clear()
    assert list(data) == [noise(10_000, n) for n in range(300)]
    assert len(proxy.log) < 20


def test_no_descriptor_stays_open(bucket):
    def files():
        return {os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")}

    (store := Store(bucket.location)).save("v", model())
    store.load("v")
    store.put(noise(9 * MIB))
    assert not [path for path in files() if path.startswith(os.environ["CASSTORE_CACHE_DIR"])]


# Patches


def test_a_follower_on_another_host_fetches_only_the_patches(bucket, proxy, another_host):
    values = series(Store(bucket.location), 4, count=MIB, share=0.002)
    another_host()
    follower, arrays = Store(bucket.location), {key: a.copy() for key, a in values[1].items()}
    proxy.log.clear()
    assert_same(follower.load("v/3", into=arrays, incremental=True), values[3])
    assert len(proxy.seen("GET", "/chunks/")) == 2 and proxy.moved() < 0.01 * 4 * MIB
    assert_same(follower.load("v/3"), values[3])


def test_a_patch_never_rests_on_a_chunk_that_only_the_local_cache_has(bucket, another_host):
    [value] = series(store := Store(bucket.location), 1, count=100_000)
    store.load("v/0")
    bucket.remove(*bucket.paths("chunks"))
    store.save("v/1", value := value | {"w": drifted(value["w"])}, base="v/0")
    another_host()
    assert_same(Store(bucket.location).load("v/1"), value)


def test_bad_cached_copies_under_a_patch_are_fetched_again(bucket):
    *_, value = series(store := Store(bucket.location), 3, count=100_000)
    store.load("v/2")
    for path in cached_files():
        flip(path, 50)
    assert_same(store.load("v/2"), value)
