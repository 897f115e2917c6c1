"""What the readers share whose HDF5 files hold both the numbers and the images."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from thinkworld_episodes.files import HDF5_SUFFIXES, folder_of, with_suffix
from thinkworld_episodes.media import stills
from thinkworld_episodes.media.clips import Clip
from thinkworld_episodes.readers.contract import Column, Contents, Unusable
from thinkworld_episodes.types import Image

# What h5py raises for a damaged file, or for a node that is missing or of another kind.
HDF5_FAULTS = (OSError, KeyError, IndexError, RuntimeError)
JPEG_OR_PNG = (b"\xff\xd8\xff", b"\x89PNG")


def open_hdf5(path: Path) -> Any:
    try:
        # Locks fail on network file systems, and nothing here writes.
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        if "locking" not in str(error):
            raise
        # The caller has the file open too, and HDF5 wants one setting for both.
        return h5py.File(path, "r")


def as_text(value: Any) -> str:
    """Gives the text of an attribute or a cell, which h5py returns as str, bytes or an array of them."""
    if isinstance(value, np.ndarray):
        value = value.flat[0] if value.size else ""
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()


def describe(group: Any, skip: Sequence[str] = ()) -> tuple[dict[str, tuple[int, int]], dict[str, Column]]:
    """Finds one episode's cameras, with their height and width, and its columns, by path within `group`."""
    cameras, columns = {}, {}
    for key, dataset in _datasets(group, skip):
        if not dataset.shape or not len(dataset):
            continue
        if _holds_images(dataset):
            height, width, _ = stored_image(dataset[0]).shape
            cameras[key] = height, width
        elif dataset.dtype.kind in "fiub" and dataset.ndim <= 3:
            columns[key] = Column(math.prod(dataset.shape[1:]))
    return cameras, columns


def _datasets(group: Any, skip: Sequence[str]) -> Iterator[tuple[str, Any]]:
    for name, node in group.items():
        if name in skip:
            continue
        if isinstance(node, h5py.Group):
            yield from ((f"{name}/{key}", dataset) for key, dataset in _datasets(node, ()))
        elif isinstance(node, h5py.Dataset):
            yield name, node


def _holds_images(dataset: Any) -> bool:
    if dataset.ndim == 4:
        return dataset.dtype == np.uint8 and stills.is_image_shape(dataset.shape[1:])
    padded_rows = dataset.ndim == 2 and dataset.dtype == np.uint8
    byte_strings = dataset.ndim == 1 and dataset.dtype.kind in "OSV"
    return (padded_rows or byte_strings) and bytes(dataset[0]).startswith(JPEG_OR_PNG)


def stored_image(cell: Any) -> Image:
    """Gives one frame, whether it is stored as pixels or as the bytes of an image file."""
    return stills.from_pixels(cell) if np.ndim(cell) == 3 else stills.decode(bytes(cell))


def _natural_order(path: Path) -> list[int | str]:
    """Puts `episode_2` before `episode_10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))]


class Hdf5Reader:
    """Finds the files under a path and reads their images. Subclasses know the layout."""

    contents: Contents

    def __init__(self, path: Path) -> None:
        self.root = folder_of(path)
        self._files = sorted(with_suffix(path, HDF5_SUFFIXES), key=_natural_order)

    def files(self) -> list[Path]:
        return self._files

    def read_images(self, clip: Clip, rows: Sequence[int]) -> list[Image]:
        try:
            # Opening is cheap, and a file that stayed open would keep the caller from opening it.
            with open_hdf5(self.root / clip.path) as file:
                dataset = file[clip.key]
                return [self._as_seen(stored_image(dataset[row]), dataset) for row in rows]
        except HDF5_FAULTS as error:
            raise OSError(str(error)) from error

    def _as_seen(self, image: Image, dataset: Any) -> Image:
        """Undoes what the layout's writer did to an image."""
        return image

    def _clips(self, group: Any, name: str, keys: Mapping[str, str], length: int) -> dict[str, Clip]:
        """Checks that each camera has `length` frames. `keys` gives each camera's path within `group`."""
        clips = {}
        for camera, key in keys.items():
            if key not in group:
                raise Unusable("missing camera", camera)
            if len(group[key]) < length:
                raise Unusable("too few images", f"{camera} has {len(group[key])} of {length}")
            try:
                stored_image(group[key][max(length - 1, 0)])
            except HDF5_FAULTS as error:
                raise Unusable("unreadable image", f"{camera}: {error}") from None
            clips[camera] = Clip("reader", name, group[key].name)
        return clips
