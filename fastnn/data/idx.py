"""The IDX format, in which MNIST and Fashion-MNIST come."""

import gzip
import math
import os
import zlib
from typing import IO

import numpy as np

from fastnn._options import as_path
from fastnn._types import AnyArray

DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
MOST_AXES = 32
BLOCK = 1 << 24  # bytes read at a time, so that a false header cannot claim much memory


def read_idx(path: str | os.PathLike[str]) -> AnyArray:
    """The array in an IDX file, plain or gzipped, with the file's own element type."""
    path = as_path(path)
    with open(path, "rb") as file:
        try:
            return _parse(gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file)
        except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is not a sound IDX file: {error}") from None


def _parse(file: IO[bytes] | gzip.GzipFile) -> AnyArray:
    magic = file.read(4)
    if len(magic) < 4 or any(magic[:2]) or magic[2] not in DTYPES or magic[3] > MOST_AXES:
        raise ValueError(f"it starts with {magic!r}")
    header = file.read(4 * magic[3])
    if len(header) < 4 * magic[3]:
        raise ValueError("it ends inside its header")
    shape, dtype = tuple(np.frombuffer(header, ">u4").tolist()), np.dtype(DTYPES[magic[2]])
    size, data = math.prod(shape) * dtype.itemsize, bytearray()
    while len(data) <= size and (block := file.read(BLOCK)):
        data += block
    if len(data) != size:
        found = "more" if len(data) > size else f"only {len(data):,}"
        raise ValueError(f"its shape {shape} takes {size:,} bytes, but it holds {found}")
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
