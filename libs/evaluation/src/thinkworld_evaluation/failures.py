"""Tells bad input, which a report notes and survives, from a bug, which must keep its traceback."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def on_bad_input(note: Callable[[str], object]) -> Iterator[None]:
    """Ends the block at an `OSError` or any package's `InputError`, and gives `note` the message on one line."""
    try:
        yield
    except (ValueError, OSError) as error:
        if not isinstance(error, OSError) and not getattr(error, "is_input_error", False):
            raise
        note(" ".join(str(error).split()))
