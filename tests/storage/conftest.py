from tests.datasets.conftest import small_packs

__all__ = ["small_packs"]
