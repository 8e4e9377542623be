"""IDX files, sound and damaged."""

import gzip
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from fastnn.data import read_idx

CODES = {"u1": 8, "i1": 9, "i2": 11, "i4": 12, "f4": 13, "f8": 14}
any_array = arrays(st.sampled_from(list(CODES)), array_shapes(min_side=0, max_dims=4))


def encoded(array):
    header = struct.pack(
        f">2xBB{array.ndim}I", CODES[array.dtype.str[1:]], array.ndim, *array.shape
    )
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("idx") / "données.idx"


@given(array=any_array, zipped=st.booleans())
def test_any_array_comes_back(path, array, zipped):
    path.write_bytes(gzip.compress(encoded(array)) if zipped else encoded(array))
    result = read_idx(path)
    np.testing.assert_array_equal(result, array, strict=True)
    assert result.flags.writeable


@given(array=any_array, zipped=st.booleans(), data=st.data())
def test_a_cut_file_is_named(path, array, zipped, data):
    whole = gzip.compress(encoded(array)) if zipped else encoded(array)
    path.write_bytes(whole[: data.draw(st.integers(0, len(whole) - 1))])
    with pytest.raises(ValueError, match=r"données\.idx is not a sound IDX file"):
        read_idx(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>Not found</html>", "starts with b'<htm'"),
        (b"\0\0\x08\x03" + b"\xff" * 12 + b"abc", "holds only 3"),
        (encoded(np.zeros(3, "u1")) + b"x", "holds more"),
    ],
)
def test_foreign_and_false_files(path, content, message):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_idx(path)
