"""Opens Zarr arrays, with the image codecs that robot datasets use and without pickle."""

import zlib
from functools import cache
from importlib.util import find_spec
from typing import Any
from zipfile import BadZipFile

from thinkworld_episodes.errors import InputError

# What Zarr, its stores and its codecs raise for damaged metadata or chunks. They share no base class.
ZARR_FAULTS = (OSError, ValueError, LookupError, TypeError, RuntimeError, EOFError, BadZipFile, zlib.error)


def open_zarr(store: Any, key: str = "") -> Any:
    """Opens the array `key` of a folder or a Zarr store, for reading.

    Raises:
        InputError: The array needs a codec that is not installed, or holds pickled objects.
    """
    import zarr

    try:
        array = zarr.open_array(store, path=key, mode="r")
    except ValueError as error:
        _refuse_pickle(str(error), key or store)
        if "imagecodecs_" not in str(error):
            raise
        if not _register_image_codecs():
            raise InputError(
                f"{key} is compressed with JPEG XL or another image codec: install thinkworld-episodes[image-codecs]."
            ) from None
        array = zarr.open_array(store, path=key, mode="r")
    _refuse_pickle(repr([array.filters, array.compressors]), key or store)
    return array


def _refuse_pickle(codecs: str, name: object) -> None:
    """`codecs` is Zarr's complaint about them, or their own description."""
    if "'pickle'" in codecs or "Pickle(" in codecs:
        raise InputError(f"{name} holds pickled objects, which could run code: store plain arrays.")


@cache
def _register_image_codecs() -> bool:
    """Diffusion Policy's copy of these codecs has the same ids and settings as the library's own."""
    if not find_spec("imagecodecs"):
        return False
    from imagecodecs.numcodecs import register_codecs

    register_codecs(verbose=False)
    return True
