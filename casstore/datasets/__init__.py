"""Datasets for training jobs, and caches of preprocessed items."""

from casstore.datasets._cached import CachedDataset
from casstore.datasets._dataset import Dataset
from casstore.datasets._errors import DatasetError
from casstore.datasets._writer import (
    AsyncDatasetWriter,
    DatasetWriter,
    save_dataset,
    save_dataset_async,
)

__all__ = [
    "AsyncDatasetWriter",
    "CachedDataset",
    "Dataset",
    "DatasetError",
    "DatasetWriter",
    "save_dataset",
    "save_dataset_async",
]
