"""The sequence behaviour that the dataset classes share."""

import operator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch.utils.data

    # `DataLoader` takes any sequence, but its annotation asks for this class.
    class TorchDataset(torch.utils.data.Dataset[Any]): ...
else:
    TorchDataset = object


def listed_indexes(index: Any) -> list[int] | None:
    """Return the indexes in a list, a range, an array or a tensor, or None for any other type."""
    if getattr(index, "ndim", 0) and hasattr(index, "tolist"):
        index = index.tolist()
    if not isinstance(index, list | range):
        return None
    for item in index:
        if isinstance(item, bool) or not hasattr(item, "__index__") or _is_flag(item):
            raise TypeError(f"a list of indexes holds ints only, not {type(item).__name__}")
    return [operator.index(item) for item in index]


def _is_flag(item: Any) -> bool:
    return type(item) is not int and str(getattr(item, "dtype", "")).endswith("bool")
