"""The exceptions and the warning that jaxinfer raises, and the check of an option that is a count."""

import warnings
from numbers import Integral
from typing import Any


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


def whole_number(name: str, value: Any, least: int = 1, most: int | None = None, why: str = "") -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least or (most and int(value) > most):
        span = f"from {least} to {most:,}{why}" if most else f"of at least {least}"
        raise InputError(f"{name}={value!r:.40} must be a whole number {span}")
    return int(value)


_warned: set[str] = set()


def warn_once(message: str) -> None:
    """Warns once per process, whatever the call site and the warning filters' memory."""
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, JaxinferWarning, stacklevel=2)
