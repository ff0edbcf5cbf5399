"""User-facing exceptions. Each message is one line with the file, the cause and a remedy."""


class DiaError(Exception):
    """Base class of expected failures; `status` is the exit status of the command."""

    status = 1


class InputError(DiaError):
    """An input is missing, corrupt, ambiguous or of the wrong type."""


class UsageError(DiaError):
    """The options conflict or request an unsafe operation."""

    status = 2


class DataError(DiaError):
    """The input is readable but insufficient for a reliable result."""

    status = 3


class DiaWarning(UserWarning):
    """An input was overruled or ignored. Commands print it as one line on standard error."""
