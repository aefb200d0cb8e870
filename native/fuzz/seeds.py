"""Writes valid files and patches into `corpus/`, for the fuzzers to start from."""

import itertools
from pathlib import Path

import numpy as np

from casstore._engine import engine
from casstore._engine.jobs import Check, Diff
from casstore._format import frames


def write(target: str, name: str, data: bytes) -> None:
    (folder := Path(__file__).parent / "corpus" / target).mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(data)


def main() -> None:
    noise = np.random.default_rng(0).integers(0, 256, 4096, np.uint8)
    for width, mask, every in itertools.product(frames.WIDTHS, (0, 3, 255), (1, 50)):
        name, content = f"{width}-{mask}-{every}", np.tile(noise[:512] & mask, 6 * every)
        [(encoded, entries)] = engine.encode([(content.data, width)])
        index = frames.encode_index(entries, "00", content.size, width)
        write("frames", name, bytes(encoded) + index)
        (new := noise.copy())[::every] += noise[::every] & mask | 1
        [(_, patch)] = engine.diff([Diff(noise, new, width, 1 << 20)], {}, Check.NOTHING, 0)
        write("patches", name, patch)


if __name__ == "__main__":
    main()
