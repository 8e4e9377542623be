"""Readers of data sets."""

from fastnn.data.folder import ImageFolder
from fastnn.data.idx import read_idx

__all__ = ["ImageFolder", "read_idx"]
