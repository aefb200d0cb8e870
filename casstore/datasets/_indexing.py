"""The sequence behaviour that the dataset classes share."""

import operator
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import torch.utils.data

    # `DataLoader` takes any sequence, but its annotation asks for this class.
    class TorchDataset(torch.utils.data.Dataset[Any]): ...
else:
    TorchDataset = object


def listed_indexes(index: Any) -> list[int] | None:
    """Return the indexes in a list, a range or a NumPy array, or None for any other type."""
    if isinstance(index, np.ndarray) and index.ndim:
        index = index.tolist()
    if not isinstance(index, list | range):
        return None
    for item in index:
        if isinstance(item, bool | np.bool_) or not hasattr(item, "__index__"):
            raise TypeError(f"a list of indexes holds ints only, not {type(item).__name__}")
    return [operator.index(item) for item in index]
