"""Saves, prunes, resumes and follows the checkpoints of a training run."""

from casstore.checkpoints._async import AsyncCheckpoints
from casstore.checkpoints._run import Checkpoints

__all__ = ["AsyncCheckpoints", "Checkpoints"]
