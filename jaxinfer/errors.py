"""The exceptions and the warning that jaxinfer raises."""

import warnings


class JaxinferError(Exception):
    """The base of every error that jaxinfer raises on purpose. The message names the cause and the remedy."""


class ModelError(JaxinferError):
    """A model's files are missing, damaged or out of reach."""


class UnsupportedError(JaxinferError):
    """The model or the call needs something that jaxinfer does not implement."""


class InputError(JaxinferError, ValueError):
    """An option, prompt or array is not valid."""


class CapacityError(JaxinferError):
    """The work does not fit the memory, disk or context."""


class JaxinferWarning(UserWarning):
    """Work goes on, but more slowly or otherwise than asked."""


_warned: set[str] = set()


def warn_once(message: str) -> None:
    """Warns once per process, whatever the call site and the warning filters' memory."""
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, JaxinferWarning, stacklevel=2)
