import contextlib
import shutil

import pytest

from casstore import Store
from casstore.cache import Cache
from tests.cache.helpers import kept, room_for
from tests.helpers import files_in, noise
from tests.safety.test_trials import needs_a_disk_image
from tests.trials.disks import make_image, mounted

pytestmark = needs_a_disk_image

SIZE = 10_000


def cache_on(disk, **options):
    return Cache(Store(disk / "store", **options), "things", max_bytes=room_for(5, SIZE))


@pytest.mark.parametrize("durable", [True, False])
def test_a_power_cut(tmp_path, durable):
    image = make_image(tmp_path / "disk.img")
    # Without these options, ext4 covers up for a missing fsync.
    with mounted(image) as disk:
        cache = cache_on(disk, durable=durable)
        for key in range(8):
            cache.put(key, noise(SIZE, key))
        cache.delete(5)
        cut = shutil.copy(image, tmp_path / "cut.img")
    with mounted(cut) as disk:
        cache = cache_on(disk)
        assert kept(cache) == ([3, 4, 6, 7] if durable else [])
        for key in range(10, 16):
            cache.put(key, noise(SIZE, key))
        assert kept(cache) == [11, 12, 13, 14, 15]


def test_a_disk_that_is_really_full(tmp_path):
    with mounted(make_image(tmp_path / "disk.img")) as disk:
        cache = cache_on(disk)
        for key in range(3):
            cache.put(key, noise(SIZE, key))
        with contextlib.suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
            while filler.write(bytes(1024)):
                pass
        with pytest.warns(RuntimeWarning, match="No space"):
            assert cache.get_or_compute(3, lambda: noise(3 * SIZE)) == noise(3 * SIZE)
        assert cache.get(0) == noise(SIZE, 0)
        assert files_in(Store(disk / "store"), "tmp") == []
        cache.clear()
        assert cache.put(4, noise(SIZE))
