"""The error for input that the user can correct."""


class InputError(ValueError):
    """A file, a setting or some data is wrong. The message names the cause and the remedy.

    A plain `ValueError` from this library marks a bug in the calling program, such as a wrong shape.
    """

    is_input_error = True
    """Lets a command print this error as one line without importing the library."""
