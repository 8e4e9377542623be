"""A data set of image files, with a subfolder for each class."""

from __future__ import annotations

import copy
import math
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from fastnn._augment_options import LONGEST_SIDE
from fastnn._options import as_path, listed, pair, whole
from fastnn._samples import LazySamples
from fastnn._types import AnyArray, Shape
from fastnn.data.image_file import SUFFIXES, pillow, read_image
from fastnn.runtime import get_num_threads

CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")  # besides names that start with "."
WORTH_SHARING = 12_000  # bytes of a file and its image; below it, threads only fight for the GIL


class ImageFolder(LazySamples):
    """The images under `root/<class>/`, indexed like a uint8 array of shape (N, height, width, 3).

    A file is decoded each time that it is indexed, and files are decoded in parallel.

    Args:
        size: (height, width), or one number for both. An image is scaled to cover it, keeping its
            shape, and its middle is cut out.
        classes: The names in the order of their numbers. By default, the subfolders' names, sorted.
            Give a validation folder the training folder's, so that a missing class moves no number.

    Attributes:
        labels: Each image's class number.
        paths: Each image's file.
    """

    dtype, ndim = np.dtype(np.uint8), 4

    def __init__(
        self,
        root: str | os.PathLike[str],
        size: int | tuple[int, int],
        classes: Iterable[str] | None = None,
    ) -> None:
        pillow()
        height, width = (whole("size", side, most=LONGEST_SIDE) for side in pair("size", size))
        self.root, self.size = os.path.abspath(as_path(root)), (height, width)
        folders = [entry for entry in _entries(self.root) if entry.is_dir()]
        names = [_composed(folder.name) for folder in folders]
        self.classes = list(dict.fromkeys(names)) if classes is None else _as_classes(classes)
        numbers = {name: number for number, name in enumerate(self.classes)}
        self.paths: list[str] = []
        labels: list[int] = []
        for name, folder in zip(names, folders, strict=True):
            files = list(_image_files(folder.path, {os.path.realpath(self.root)}))
            if files and name not in numbers:
                raise ValueError(f"{folder.path} holds images, but classes has no {name!r}")
            self.paths += files
            labels += [numbers[name] for _ in files]
        if not self.paths:
            raise ValueError(
                f"{self.root} must have a subfolder of images for each class, as in "
                f"{os.path.join(self.root, 'cat', '1.jpg')}; found no such image"
            )
        self.labels = np.array(labels, np.int64)

    @property
    def shape(self) -> Shape:
        """(images, height, width, 3)."""
        return len(self.paths), *self.size, 3

    def __getitem__(self, which: Any) -> AnyArray:
        if isinstance(which, tuple):
            return self._within_images(*which)
        rows = self._rows(which)
        images = np.empty((rows.size, *self.shape[1:]), np.uint8)
        pending = enumerate(rows.ravel().tolist())  # shared: each thread takes the next file

        def read() -> None:
            for place, row in pending:
                images[place] = read_image(self.paths[row], self.size)

        others = self._threads_for(rows) - 1
        with ThreadPoolExecutor(max(others, 1)) as pool:  # a lasting one would not survive a fork
            shares = [pool.submit(read) for _ in range(others)]
            try:
                read()
            finally:
                for _ in pending:  # after an error or an interrupt, leaves the others nothing
                    pass
        for share in shares:
            share.result()
        return images.reshape(*rows.shape, *self.shape[1:])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> AnyArray:
        return np.asarray(self[:], dtype)

    def subset(self, indices: Any) -> ImageFolder:
        """The images that a slice, indices or a mask selects, with the same classes. Reads none."""
        rows, result = self._rows(indices).ravel(), copy.copy(self)
        result.paths = [self.paths[row] for row in rows.tolist()]
        result.labels, result.classes = self.labels[rows], list(self.classes)
        return result

    def __repr__(self) -> str:
        counts = f"{len(self):,} images of {len(self.classes):,} classes"
        return f"<ImageFolder {self.root!r}, size {self.size}: {counts}>"

    def _threads_for(self, rows: AnyArray) -> int:
        files = [self.paths[row] for row in rows.flat[:4]]
        work = max(map(os.path.getsize, files), default=0) + math.prod(self.shape[1:])
        return min(get_num_threads(), rows.size) if work > WORTH_SHARING else 1

    def _rows(self, which: Any) -> AnyArray:
        """NumPy's rules and errors, in time that does not grow with the data set."""
        if isinstance(which, slice):
            return np.arange(*which.indices(len(self)))
        index = np.asarray(which)
        if index.dtype == bool or index.dtype == object:  # a mask, or `...`
            return np.asarray(np.arange(len(self))[which])
        np.broadcast_to(False, len(self))[which]  # raises IndexError where an array would
        return np.asarray(index.astype(np.intp) % max(len(self), 1))

    def _within_images(self, first: Any = ..., *rest: Any) -> AnyArray:
        """`folder[first, *rest]`, reading only the images that `first` selects."""
        if first is ... or first is None:
            return np.asarray(self[:][(first, *rest)])
        rows = self._rows(first)
        places = (
            slice(None) if isinstance(first, slice) else np.arange(rows.size).reshape(rows.shape)
        )
        return np.asarray(self[rows.ravel()][(places, *rest)])


def _composed(name: str) -> str:
    """macOS writes "é" as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = [e for e in entries if not e.name.startswith(".") and e.name not in CLUTTER]
    return sorted(shown, key=lambda entry: _composed(entry.name))


def _image_files(folder: str, above: set[str]) -> Iterator[str]:
    """At any depth. Links are followed, unless they lead back to a folder `above`."""
    if (real := os.path.realpath(folder)) in above:
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _image_files(entry.path, above | {real})
        elif entry.name.lower().endswith(SUFFIXES):
            yield entry.path


def _as_classes(classes: Any) -> list[str]:
    names = listed("classes", classes)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"classes must be a list of the subfolders' names; got {classes!r}")
    names = [_composed(str(name)) for name in names]
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise ValueError(f"classes must name each class once; got {repeated[0]!r} more often")
    return names
