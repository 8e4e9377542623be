"""Arrays and JSON in one safetensors file: written atomically, and checked when read."""

import errno
import json
import os
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import numpy as np
import safetensors
import safetensors.numpy

from fastnn._options import as_path
from fastnn._types import AnyArray, Shape

FilePath: TypeAlias = str | os.PathLike[str]
FORMAT_VERSION = 1
LONGEST_REASON = 500  # characters; a file may put anything into a message
_BAD_CONTENT = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


def write_atomically(path: FilePath, data: bytes) -> None:
    """Whatever happens, `path` holds either its old content or all of `data`."""
    if (path := as_path(path)).endswith(os.sep):
        raise IsADirectoryError(errno.EISDIR, "A file's name is needed, not a folder's", path)
    target = os.path.realpath(path)
    partial = os.path.join(os.path.dirname(target), f".fastnn-{os.urandom(6).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            with suppress(OSError):  # there may be no old file, or no modes on this file system
                shutil.copymode(target, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        with suppress(OSError):
            os.remove(partial)


def write_file(path: FilePath, content: dict[str, Any], arrays: Mapping[str, AnyArray]) -> None:
    """`content` is anything that JSON can hold."""
    arrays = {
        name: np.asarray(array, array.dtype.newbyteorder("<"), order="C")
        for name, array in arrays.items()
    }
    header = {"version": FORMAT_VERSION, "crc32": checksum(content, arrays), "content": content}
    write_atomically(path, safetensors.numpy.save(arrays, {"fastnn": json.dumps(header)}))


def read_file(path: FilePath) -> tuple[dict[str, Any], dict[str, AnyArray]]:
    """What `write_file` was given. Anything else raises a ValueError that names the file."""
    with blaming(path), open_safetensors(path) as file:
        if "fastnn" not in (metadata := file.metadata() or {}):
            raise ValueError(
                "fastnn did not write it. For an Xception from timm, see fastnn.interop"
            )
        header = json.loads(metadata["fastnn"])
        if header["version"] != FORMAT_VERSION:
            raise ValueError(
                f"it has format version {header['version']!r}, and this release of fastnn reads "
                f"version {FORMAT_VERSION}"
            )
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (no dict)
        if header["crc32"] != checksum(header["content"], arrays):
            raise ValueError("it is damaged: its checksum does not match")
        return header["content"], arrays


@contextmanager
def open_safetensors(path: FilePath) -> Iterator[Any]:
    open(path := as_path(path), "rb").close()  # for the usual OSError
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is cut short, damaged, or no safetensors file ({error})") from None


@contextmanager
def blaming(path: FilePath) -> Iterator[None]:
    """Turns the errors that a file's content can cause into one ValueError that names it."""
    name = os.fspath(path)
    try:
        yield
    except _BAD_CONTENT as error:
        reason = str(error) if type(error) is ValueError else f"it is malformed ({error!r})"
        raise ValueError(f"cannot load {name}: {reason[:LONGEST_REASON]}") from None


def check_shape(found: Mapping[str, Shape], name: str, wanted: Shape) -> None:
    if name not in found:
        raise ValueError(f"it has no array {name!r}")
    if found[name] != wanted:
        raise ValueError(f"its array {name!r} has shape {found[name]}, not {wanted}")


def check_shapes(found: Mapping[str, Shape], wanted: Mapping[str, Shape]) -> None:
    """Names the first of a file's arrays that is missing, has another shape, or is left over."""
    for name, shape in wanted.items():
        check_shape(found, name, shape)
    if extra := [name for name in found if name not in wanted]:
        raise ValueError(f"its array {extra[0]!r} has no place in the net")


def checksum(content: Any, arrays: Mapping[str, AnyArray]) -> int:
    names = sorted(arrays)
    layout = [(name, arrays[name].dtype.str, arrays[name].shape) for name in names]
    crc = zlib.crc32(json.dumps([content, layout]).encode())
    for name in names:
        crc = zlib.crc32(arrays[name].reshape(-1).data, crc)
    return crc
