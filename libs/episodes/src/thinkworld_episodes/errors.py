"""The error for input that the user can correct."""


class InputError(ValueError):
    """Data, a setting or an argument is wrong. The message names the cause and the remedy.

    A command prints it as one line. Any other `ValueError` is a bug, and keeps its traceback.
    """

    is_input_error = True
    """What commands look for. Libraries that import no sibling mark their own class in the same way."""
