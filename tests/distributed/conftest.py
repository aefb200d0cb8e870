import warnings

import pytest


@pytest.fixture(autouse=True)
def _quiet_without_a_process_group():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        yield
