"""Readers of data sets."""

from fastnn.data.idx import read_idx

__all__ = ["read_idx"]
