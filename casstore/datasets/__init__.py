"""Datasets for training jobs, and caches of preprocessed items."""

from casstore.datasets._async_writer import AsyncDatasetWriter, save_dataset_async
from casstore.datasets._cached import CachedDataset
from casstore.datasets._dataset import Dataset
from casstore.datasets._derived import DerivedDataset, mix
from casstore.datasets._errors import DatasetError
from casstore.datasets._writer import DatasetWriter, save_dataset

__all__ = [
    "AsyncDatasetWriter",
    "CachedDataset",
    "Dataset",
    "DatasetError",
    "DatasetWriter",
    "DerivedDataset",
    "mix",
    "save_dataset",
    "save_dataset_async",
]
