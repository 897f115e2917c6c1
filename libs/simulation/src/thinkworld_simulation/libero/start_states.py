"""Reads a task's start states. LIBERO saves them as a pickle, of which nothing is executed here."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes import InputError

_MAX_BYTES = 100_000_000


class _Inert:
    """Stands for NumPy's array and dtype, and only keeps what the file says of them."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _ArrayReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Inert
        if (module, name) == ("_codecs", "encode"):  # How old pickles spell bytes.
            return lambda text, _: text.encode("latin-1")
        raise InputError(f"it asks for {module}.{name}")


def read_start_states(path: Path) -> NDArray[np.float64]:
    """`[states, time + positions + velocities]`, from a `.pruned_init` file or its conversion to `.npz`."""
    try:
        with zipfile.ZipFile(path) as archive:
            (member,) = (m for m in archive.infolist() if m.filename.endswith(("/data.pkl", ".npy")))
            if member.file_size > _MAX_BYTES:
                raise InputError(f"it holds over {_MAX_BYTES:,} bytes")
            content = io.BytesIO(archive.read(member))
        if member.filename.endswith(".npy"):
            states = np.load(content, allow_pickle=False)
        else:
            _, shape, dtype, fortran, raw = _ArrayReader(content).load().state
            kind = dtype.state[1] + dtype.arguments[0]
            states = np.frombuffer(raw, kind).reshape(shape, order="F" if fortran else "C")
        if states.ndim != 2 or states.dtype.kind != "f" or not np.isfinite(states).all():
            raise InputError("it is not a table of finite numbers")
    except (
        zipfile.BadZipFile,
        pickle.UnpicklingError,
        ValueError,
        TypeError,
        AttributeError,
        EOFError,
    ) as error:
        raise InputError(f"cannot read the start states in {path} ({error}); fetch the file again") from error
    return states.astype(np.float64)
