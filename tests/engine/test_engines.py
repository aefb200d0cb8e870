"""The two engines on the same random jobs, damaged ones included. NumPy is the third opinion."""

import os
import random
import struct
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import zstandard
from blake3 import blake3
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from xxhash import xxh3_128_digest

from casstore._engine.jobs import (
    Check,
    Diff,
    FileOptions,
    Folder,
    OpenFile,
    PackFile,
    Read,
    Stack,
    Status,
    Verify,
    Write,
)
from casstore._engine.python import PythonEngine, codec
from casstore._format import digests, frames
from casstore._format.checksums import BLOCK_BYTES
from casstore._format.chunks import Chunk, Patch, Recipe
from casstore._format.frames import FRAME_BYTES, WIDTHS
from casstore._format.packs import ENTRY, decode_index, encode_pack
from casstore._format.slices import Cut, Selection
from casstore._runtime.memory import huge_memory
from tests.helpers import MIB, noise
from tests.safety.test_parsers import in_little_memory, mutated, resealed_index

pytestmark = pytest.mark.native

CHECKED = (Check.CHECKSUMS, Check.DIGEST)
FENCE = 0xEE

which = st.integers(0, 1)
widths = st.sampled_from(WIDTHS)
counts = st.sampled_from([1, 2, 13, 5000, FRAME_BYTES - 1, FRAME_BYTES, 5 * FRAME_BYTES + 1])
masks = st.sampled_from([0, 0x0F, 0xFF])
seeds = st.integers(0, 1 << 20)


@pytest.fixture(scope="module")
def engines():
    from casstore._engine.native import NativeEngine

    return NativeEngine(), PythonEngine()


def content_of(size, mask=0xFF, seed=0):
    return (np.frombuffer(noise(size + 1, seed), np.uint8) & mask)[seed % 2 :][:size]


def new_folder(factory):
    return Folder(str(factory.mktemp("objects")), True)


def stored(engine, folder, content, width=1, compress=False):
    """Write an object, and return it with its path."""
    job = Write(content, width, f"{folder.path}/new")
    [(chunk, suffix)] = engine.write([job], folder, FileOptions(), compress=compress)
    if suffix is not None:
        os.renames(job.location, digests.path_of(folder.path, chunk.digest, suffix))
    return chunk, next(Path(folder.path).glob(f"*/*/{chunk.digest}*"))


def read(engine, files, chunk, check, start=0, stop=None, cuts=None):
    """The bytes, or None for damage. Nothing outside the destination may change."""
    stop = chunk.size if stop is None else stop
    size = stop - start if cuts is None else sum(cut.size for cut in cuts)
    fenced = np.full(size + 2, FENCE, np.uint8)
    [failure] = engine.read([Read(chunk, fenced[1:-1], start, stop, cuts)], files, check)
    assert fenced[0] == fenced[-1] == FENCE and not isinstance(failure, OSError)
    return None if failure else fenced[1:-1].tobytes()


def span_in(size, chance):
    start = chance.randrange(size)
    return chance.choice([(0, size), (start, chance.randint(start + 1, size))])


@given(st.lists(st.sampled_from([0, 1, 240, 241, BLOCK_BYTES, MIB + 5]), max_size=20), seeds)
@settings(max_examples=15)
def test_hashes(engines, sizes, seed):
    datas = [noise(size, seed) for size in sizes]
    blocks = [[d[at : at + BLOCK_BYTES] for at in range(0, len(d), BLOCK_BYTES)] for d in datas]
    checksums = [b"".join(map(xxh3_128_digest, each)) for each in blocks]
    for engine in engines:
        found = engine.hash(datas)
        assert found == [Chunk(blake3(data).hexdigest(), len(data)) for data in datas]
        assert [chunk.checksums for chunk in found] == engine.checksums(datas) == checksums


@pytest.mark.parametrize("size", [0, 100, 2 * MIB])
def test_content_matches_by_its_checksum_or_else_by_its_digest(engines, size):
    data, wrong = noise(size), bytes(16)
    checksum, digest = xxh3_128_digest(data), blake3(data).digest()
    cases = [(checksum, wrong), (wrong, digest), (b"", digest[:16]), (wrong, wrong), (b"", wrong)]
    for engine in engines:
        assert [engine.matches(data, *case) for case in cases] == [True] * 3 + [False] * 2


@given(which, widths | st.none(), counts, masks, st.booleans(), st.sampled_from(Check), seeds)
def test_each_reads_what_the_other_wrote(
    engines, tmp_path_factory, writer, width, count, mask, compress, check, seed
):
    folder, content = new_folder(tmp_path_factory), content_of(count * (width or 1), mask, seed)
    chunk, path = stored(engines[writer], folder, content, width, compress)
    assert bool(path.suffix) == (compress and mask != 0xFF and count > 100)
    start, stop = span_in(chunk.size, random.Random(seed))
    data, index = path.read_bytes(), None
    if path.suffix:
        index = frames.decode_index(data[-frames.index_size(data, len(data), "") :], len(data), "")
    with path.open("rb") as file:
        for engine in engines:
            lent = [{chunk.digest: OpenFile(each, index)} for each in (file.fileno(), data)]
            for files in (folder, *lent):
                assert read(engine, files, chunk, check, start, stop) == bytes(content[start:stop])
            assert engine.verify([Verify(str(path), chunk.digest, None)]) == [len(data)]


@given(widths, st.sampled_from([16 << 10, 20_001, 100_000]), seeds)
@settings(max_examples=20)
def test_frames_of_any_size_that_the_format_allows(
    engines, tmp_path_factory, width, frame_bytes, seed
):
    folder, old = new_folder(tmp_path_factory), content_of(150_000 * width, 0x0F, seed)
    with pytest.MonkeyPatch.context() as patched:
        for module in (codec, frames):
            patched.setattr(module, "FRAME_BYTES", frame_bytes)
        whole, _ = stored(engines[1], folder, old, width, True)
    (new := old.copy())[::101] += 1
    chunk = patched_chunk(engines[0], folder, whole, [new], 8)
    start, stop = span_in(old.size, random.Random(seed))
    for engine in engines:
        assert read(engine, folder, whole, Check.CHECKSUMS, start, stop) == bytes(old[start:stop])
        assert read(engine, folder, chunk, Check.CHECKSUMS) == bytes(new)


@given(
    st.sampled_from(["u1", "u2", "u4", "u8", "c16"]),
    st.sampled_from([(50,), (7, 9), (3, 4, 5), (2, 1, 300)]).flatmap(
        lambda shape: st.tuples(st.just(shape), basic_indices(shape))
    ),
)
def test_gathering(engines, dtype, case):
    (shape, index), item = case, np.dtype(dtype).itemsize
    array = content_of(item * np.prod(shape)).view(f"V{item}").reshape(shape)
    cuts = sorted(Selection(shape, index).cuts(0, array.nbytes, item), key=lambda cut: cut.target)
    [chunk] = engines[0].hash([data := array.tobytes()])
    for engine in engines:
        found = read(engine, {chunk.digest: OpenFile(data)}, chunk, Check.CHECKSUMS, cuts=cuts)
        assert found == np.asarray(array[index]).tobytes()


@given(which, widths, st.sampled_from([300, 150_000]), st.booleans(), st.booleans(), seeds)
@settings(max_examples=300)
def test_they_agree_on_damaged_files(
    engines, tmp_path_factory, writer, width, count, compress, has_checksums, seed
):
    folder, chance = new_folder(tmp_path_factory), random.Random(seed)
    content = content_of(count * width, 0x11, seed)
    chunk, path = stored(engines[writer], folder, content, width, compress)
    chunk = chunk if has_checksums else Chunk(chunk.digest, chunk.size)
    valid = path.read_bytes()
    damaged = mutated(valid, chance, chance.choice([0, max(0, len(valid) - 200)]))
    if compress and chance.random() < 0.5:
        damaged = resealed_index(damaged)
    path.write_bytes(damaged)
    start, stop = span_in(chunk.size, chance)
    for check in CHECKED:
        native, python = (read(each, folder, chunk, check, start, stop) for each in engines)
        assert native == python and native in (None, bytes(content[start:stop]))
    for engine in engines:
        read(engine, folder, chunk, Check.NOTHING, start, stop)
    job = Verify(str(path), chunk.digest, chunk.size, (content, chunk.checksums))
    native, python = (isinstance(each.verify([job])[0], int) for each in engines)
    assert native == python and (not native or damaged[:-200] == valid[:-200])


def test_a_file_is_not_vouched_for_by_memory_that_has_changed_like_it(engines, tmp_path):
    chunk, path = stored(engines[0], Folder(str(tmp_path), False), content_of(5000))
    path.write_bytes(bytes(5000))
    job = Verify(str(path), chunk.digest, chunk.size, (np.zeros(5000, "u1"), chunk.checksums))
    assert [each.verify([job]) for each in engines] == [["does not match its digest"]] * 2


def patched_chunk(engine, folder, chunk, versions, width):
    for new in versions:
        job = Diff(chunk, new, width, 2 * new.size + 1000, True)
        [(result, data)] = engine.diff([job], folder, Check.CHECKSUMS, 0)
        pack, _ = stored(engine, folder, np.frombuffer(b"pad" + data, np.uint8))
        patches = (*chunk.patches, Patch(pack, 3, len(data), b""))
        chunk = Chunk(result.digest, new.size, result.checksums, Recipe(chunk.whole, patches))
    return chunk


@given(
    which,
    widths,
    st.sampled_from([1, 63, 3000, 300_001]),
    st.lists(st.sampled_from([0, 0.001, 0.2, 1]), min_size=1, max_size=3),
    st.booleans(),
    seeds,
)
@settings(max_examples=60)
def test_each_applies_the_patches_of_the_other(
    engines, tmp_path_factory, writer, width, count, shares, compress, seed
):
    folder, chance = new_folder(tmp_path_factory), np.random.default_rng(seed)
    versions = [content_of(count * width, 0x1F, seed)]
    for share in shares:
        extremes = chance.choice(np.uint8([0, 1, 127, 128, 255]), count * width)
        versions.append(np.where(chance.random(extremes.size) < share, extremes, versions[-1]))
    whole, _ = stored(engines[writer], folder, versions[0], width, compress)
    chunk, last = patched_chunk(engines[writer], folder, whole, versions[1:], width), versions[-1]
    start, stop = span_in(chunk.size, random.Random(seed))
    for engine in engines:
        for check in (*CHECKED, Check.NOTHING):
            assert read(engine, folder, chunk, check, start, stop) == bytes(last[start:stop])
        held = versions[applied := seed % len(versions)].copy()
        assert engine.read([Read.whole(chunk, held, applied)], folder, Check.CHECKSUMS) == [None]
        assert np.array_equal(held, last)
        [merged] = engine.diff([Diff(whole, chunk, width, 0)], folder, Check.CHECKSUMS, 0)
        assert merged.patch == (b"" if np.array_equal(last, versions[0]) else None)


def apply_unchecked(engine, patch, old):
    pack, content = Chunk("1" * 64, len(patch)), old.copy()
    recipe = Recipe(Chunk("2" * 64, old.size), (Patch(pack, 0, len(patch), b""),))
    job = Read.whole(Chunk("3" * 64, old.size, b"", recipe), content, 0)
    [failure] = engine.read([job], {pack.digest: OpenFile(patch)}, Check.NOTHING)
    assert not isinstance(failure, OSError)
    return None if failure else content.tobytes()


@pytest.mark.parametrize("every", [1, 97], ids=["dense", "sparse"])
def test_they_agree_on_damaged_patches(engines, every):
    old, chance, refused, differing = content_of(8000), random.Random(0), 0, 0
    (new := old.copy())[::every] += 1
    [(_, valid)] = engines[0].diff([Diff(old, new, 4, MIB)], {}, Check.NOTHING, 0)
    with in_little_memory():
        for _ in range(2000):
            patch = mutated(valid, chance)
            native, python = (apply_unchecked(engine, patch, old) for engine in engines)
            refused += native is None
            assert native == python or None in (native, python)
            differing += native != python  # versions of zstd differ in what they let pass
    assert refused > 1000 and differing < 20


def segment(kind, width, first, last, count):
    frame = zstandard.compress(bytes((4 * kind + width) * count))
    return struct.pack("<BBIIII", kind, width, first, last, count, len(frame)) + frame


FORGED = {
    "one range many times": lambda: segment(0, 1, 0, MIB - 1, MIB) * 10_000,
    "segments out of order": lambda: segment(0, 1, 8, 15, 8) + segment(0, 1, 0, 7, 8),
    "a vast segment": lambda: segment(1, 1, 0, 8 * MIB - 1, 8 * MIB),
    "a position past the chunk": lambda: segment(1, 4, 0, 2**32 - 1, 1),
    "a range that runs backwards": lambda: segment(1, 4, 9, 3, 1),
    "no differences": lambda: segment(1, 4, 0, 9, 0),
    "an unknown kind": lambda: segment(2, 4, 0, 9, 10),
    "an unknown width": lambda: segment(0, 0, 0, 9, 10),
}


@pytest.mark.parametrize("forged", FORGED)
def test_a_forged_patch_is_refused(engines, forged):
    old = np.zeros(8 * MIB, np.uint8)
    for engine in engines:
        assert apply_unchecked(engine, segment(0, 1, 0, MIB - 1, MIB), old) is not None
        assert apply_unchecked(engine, FORGED[forged](), old) is None


def test_a_write_skips_what_needs_no_file_and_raises_its_failure(engines, tmp_path_factory):
    contents = [content_of(1000, seed=seed) for seed in (0, 2, 2, 4)]
    for engine in engines:
        folder = new_folder(tmp_path_factory)
        stored(engine, folder, contents[0])
        unless = blake3(contents[3].data).hexdigest()
        jobs = [Write(each, 1, f"{folder.path}/{n}", unless) for n, each in enumerate(contents)]
        found = [each.suffix for each in engine.write(jobs, folder, FileOptions(), compress=False)]
        assert found in ([None, "", None, None], [None, None, "", None])
        assert [os.path.exists(job.location) for job in jobs] == [at == "" for at in found]
        with pytest.raises(FileNotFoundError, match="absent"):
            job = Write(contents[1], 1, f"{folder.path}/absent/file")
            engine.write([job], folder, FileOptions(), compress=False)


def test_a_diff_stops_at_its_budget(engines):
    jobs = [Diff(content_of(1000), content_of(1000, seed=2), 1, 5000)] * 100
    for engine in engines:
        assert 0 < sum(map(bool, engine.diff(jobs, {}, Check.NOTHING, 2000))) < 20


paths = st.sampled_from(["a", "b", "a/c", "a/d", "\udcff"])
file_calls = st.one_of(
    st.tuples(st.sampled_from(["status", "identify", "unlink", "sync"]), paths),
    st.tuples(st.sampled_from(["rename", "link"]), paths, paths),
    st.tuples(st.just("make_folder"), paths, st.booleans()),
    st.tuples(
        st.just("create"),
        paths,
        st.lists(st.sampled_from([b"", b"x", noise(200_000)]), max_size=3),
        st.builds(
            FileOptions, st.booleans(), st.sampled_from([None, 1]), st.booleans(), st.booleans()
        ),
    ),
)


@given(st.lists(file_calls, min_size=4, max_size=12))
@settings(max_examples=150)
def test_file_calls(engines, tmp_path_factory, calls):
    def outcome(answer):
        if isinstance(answer, Status):
            return answer.st_mode, answer.st_size
        return (type(answer), answer.errno) if isinstance(answer, OSError) else bool(answer)

    def run(engine):
        root, found = tmp_path_factory.mktemp("calls"), []
        for name, *arguments in calls:
            call = name, *(f"{root}/{each}" if type(each) is str else each for each in arguments)
            found.append([list(map(outcome, at)) for at in engine.call([call], [("status", "/")])])
        for path in sorted(root.rglob("*")):
            with suppress(IsADirectoryError):
                found += [path.relative_to(root), path.stat().st_mode, path.read_bytes()]
        return found

    assert run(engines[0]) == run(engines[1])


def pack_of(file, records, *, checksums=True, verify=True):
    content, index, _ = encode_pack([(b"", record) for record in records], None)
    file.write(content)
    file.flush()
    entries, _, sums = decode_index(index, len(records))
    entries = entries[: len(records) * ENTRY.size]
    return PackFile(file.fileno(), len(content), entries, sums * checksums, verify)


def stacked(engine, pack, positions, spans, end):
    """Each row's parts and rest, or None. One by one, the engine must give the same."""
    starts = tuple(start for start, _ in spans)
    fenced = [np.full(len(positions) * size + 2, FENCE, np.uint8) for _, size in spans]
    outs = [memory[1:-1] for memory in fenced]
    [rests] = engine.stack([Stack([pack] * len(positions), positions, starts, outs, end)])
    assert all(memory[0] == memory[-1] == FENCE for memory in fenced)
    rows = []
    for row, (position, rest) in enumerate(zip(positions, rests, strict=True)):
        parts = [bytes(out.reshape(len(positions), -1)[row]) for out in outs]
        alone = [np.empty(size, np.uint8) for _, size in spans]
        assert engine.read_record(pack, position, starts, alone, end) == rest
        assert rest is None or list(map(bytes, alone)) == parts
        rows.append(None if rest is None else [*parts, rest])
    return rows


@pytest.mark.parametrize("seed", range(24))
def test_they_stack_the_same_records_and_refuse_the_same(engines, tmp_path, seed):
    chance, spans, end = random.Random(seed), [], 0
    for _ in range([0, 1, 3, 1100][seed % 4]):  # one call of `preadv` takes 1,024 buffers
        size = chance.choice([0, 1, 77] if seed % 4 == 3 else [0, 5, 5000, 400_000])
        spans.append((start := end + chance.choice([0, 3]), size))
        end = start + size
    records = [noise(end + chance.choice([1, 40]), number) for number in range(9)]
    records[7] = records[7][: end - 1] if end else records[7]
    positions = [*range(10), *chance.choices(range(9), k=8)]
    with open(tmp_path / "pack", "w+b") as file:
        pack = pack_of(file, records, checksums=seed % 3 > 0)
        at = sum(map(len, records[:3])) + chance.randrange(len(records[3]))
        os.pwrite(pack.fd, bytes([os.pread(pack.fd, 1, at)[0] ^ 1]), at)
        os.ftruncate(pack.fd, sum(map(len, records)) - 1)
        refused = {3, 7, 8, 9} if end else {3, 8, 9}  # damaged, too short, cut off and absent
        expected = [
            None
            if n in refused
            else [*(records[n][a : a + size] for a, size in spans), records[n][end:]]
            for n in positions
        ]
        for engine in engines:
            os.fsync(pack.fd)
            os.posix_fadvise(pack.fd, 0, 0, os.POSIX_FADV_DONTNEED)
            assert stacked(engine, pack, positions, spans, end) == expected


@pytest.mark.parametrize("spans", [[(0, 5), (4, 2)], [(6, 2), (0, 2)], [(7, 2)], [(2**63, 1)]])
def test_parts_that_overlap_or_pass_the_rest_are_refused(engines, tmp_path, spans):
    with open(tmp_path / "pack", "w+b") as file:
        pack = pack_of(file, [noise(20)], verify=False)
        assert [stacked(engine, pack, [0], spans, 8) for engine in engines] == [[None]] * 2


def bad_jobs():
    chunk, out = Chunk("0" * 64, 64), np.empty(64, np.uint8)
    outside = Recipe(chunk, (Patch(chunk, 60, 5, b""),))
    return [
        Read(chunk, out, 0, 63),
        Read(chunk, out, 1, 65),
        Read(chunk, out[:0], 5, 4),
        Read(chunk, np.empty(128, np.uint8)[::2], 0, 64),
        Read(chunk, np.frombuffer(bytes(64), np.uint8), 0, 64),
        Read(chunk, out, 0, 64, [Cut(1, (64,), (1,), 1, 0, 64)]),
        Read(chunk, out, 0, 64, [Cut(62, (64,), (-1,), 1, 0, 64)]),
        Read(chunk, out, 0, 64, [Cut(0, (2**62, 2**62), (0, 0), 1, 0, 64)]),
        Read(chunk, out[:8], 0, 8, None, 0),
        Read.whole(Chunk("not hex", 64), out),
        Read.whole(Chunk(chunk.digest, 64, b"", outside), out),
    ]


@pytest.mark.parametrize("job", bad_jobs())
def test_the_native_engine_refuses_a_job_that_would_reach_out_of_bounds(engines, job):
    with pytest.raises(ValueError, match="not valid|strided, or read-only"):
        engines[0].read([job], {}, Check.NOTHING)


@pytest.mark.parametrize("lead", [0, 1, 16, 31, 32])
def test_a_read_fills_exactly_its_target_wherever_in_a_page_that_starts(engines, tmp_path, lead):
    folder, content = Folder(str(tmp_path), True), content_of(MIB + 100)
    chunk, _ = stored(engines[0], folder, content)
    for engine in engines:
        job = Read(chunk, (memory := huge_memory(2 * MIB))[lead:][: MIB - 4000], 4096, MIB + 96)
        assert engine.read([job], folder, Check.CHECKSUMS) == [None]
        assert bytes(memory) == (bytes(lead) + bytes(content[4096:-4])).ljust(2 * MIB, b"\0")
