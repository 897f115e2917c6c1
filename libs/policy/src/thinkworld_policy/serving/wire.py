"""What goes over the socket: openpi's msgpack maps, and errors as one line of text.

In a map, an array is its bytes, its dtype and its shape.
"""

import logging
import re
from collections.abc import Mapping, Sized
from typing import Any

import msgpack
import numpy as np

from thinkworld_episodes import InputError

VERSION = 1
"""The version of what our client and server add to openpi's protocol."""
SERVER_FAILED = "The server failed with"
"""How an error reply begins when the request is not to blame."""
MAX_DEPTH = 8
MAX_VALUES = 65_536
"""Entries in all the lists and maps of a message. An array counts as a few, whatever its size."""
_MAX_LENGTH = 4096
_MAX_ERROR_LENGTH = 2000
# Any other dtype could make numpy read a client's bytes as pointers.
_NUMERIC = re.compile(r"[<>|=]?[biuf][1248]")
_log = logging.getLogger(__name__)


def pack(message: Mapping[str, Any]) -> bytes:
    """Encodes a map whose values may be numeric arrays."""
    return msgpack.packb(message, default=_encode)


def unpack(data: bytes | str) -> dict[Any, Any]:
    """Decodes a frame from an untrusted peer, or raises an InputError that says what is wrong with it."""
    if isinstance(data, str):
        raise InputError("Got a text frame: send each request as one binary frame of msgpack.")
    values = 0

    # One byte of msgpack can become a hundred of Python objects, so they are counted as they are made.
    def count(container: Sized) -> Any:
        nonlocal values
        values += len(container)
        if values > MAX_VALUES:
            raise InputError(f"it holds more than {MAX_VALUES} values")
        return container

    try:
        message = msgpack.unpackb(
            data,
            list_hook=count,
            object_hook=lambda fields: _decode(count(fields)),
            max_array_len=_MAX_LENGTH,
            max_map_len=_MAX_LENGTH,
            max_ext_len=0,
        )
        _check_depth(message, MAX_DEPTH)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise InputError(
            f"Cannot read the message ({str(error)[:200] or type(error).__name__}):"
            " send a msgpack map, with images as numpy arrays."
        ) from error
    if not isinstance(message, dict):
        raise InputError(f"The message is of type {type(message).__name__}: send a msgpack map.")
    return message


def error_reply(error: Exception, client: str) -> str:
    """Logs an error and gives the line that the client gets.

    Bad input is explained to the client. Anything else is a bug: its message may hold the server's paths, so it
    goes only to the log, with its traceback.
    """
    if getattr(error, "is_input_error", False):
        line = " ".join(str(error)[:_MAX_ERROR_LENGTH].split())
        _log.warning("%s was refused: %s", client, line)
        return line
    _log.error("%s could not be answered.", client, exc_info=error)
    return f"{SERVER_FAILED} {type(error).__name__}: its log has the details."


def _encode(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    array = np.asarray(value)
    if not _NUMERIC.fullmatch(array.dtype.str):
        raise InputError(f"Cannot send a {type(value).__name__} of dtype {array.dtype}: use numbers.")
    if isinstance(value, np.generic):
        return value.item()
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def _decode(fields: dict[Any, Any]) -> Any:
    if b"__ndarray__" not in fields and b"__npgeneric__" not in fields:
        return fields
    dtype, data, shape = fields.get(b"dtype"), fields.get(b"data"), fields.get(b"shape")
    if not isinstance(dtype, str) or not _NUMERIC.fullmatch(dtype):
        raise InputError("an array's dtype is not boolean, integer or floating")
    if b"__npgeneric__" in fields and isinstance(data, int | float):
        return data
    if not isinstance(data, bytes) or not isinstance(shape, list):
        raise InputError("an array has no data or no shape")
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _check_depth(value: Any, levels: int) -> None:
    if isinstance(value, dict | list):
        if levels == 0:
            raise InputError(f"it is nested more than {MAX_DEPTH} deep")
        for child in value.values() if isinstance(value, dict) else value:
            _check_depth(child, levels - 1)
