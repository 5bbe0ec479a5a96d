"""Checked access to a model's raw settings, which keeps track of the ones that nothing understood."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxinfer.errors import ModelError, UnsupportedError


class Settings:
    """The keys of a config.json or a GGUF that start with `prefix`. A null counts as absent."""

    def __init__(self, values: Mapping[str, Any], where: str, prefix: str = "") -> None:
        self.where, self._prefix = where, prefix
        self._values = {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix) and v is not None}
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self._values.get(key, default)

    def peek(self, key: str) -> Any:
        """As `get`, but the key does not count as understood."""
        return self._values.get(key)

    def integer(self, key: str, default: int | None = None, *, minimum: int = 1, maximum: int = 1 << 31) -> int:
        value = self._required(key, default)
        if isinstance(value, list) and value:  # GGUF allows one value per layer
            if any(item != value[0] for item in value):
                raise self.unsupported(key, "it must be the same in every layer")
            value = value[0]
        if type(value) not in (int, float) or not minimum <= value <= maximum or value != int(value):
            raise self.invalid(key, f"a whole number from {minimum} to {maximum:,}")
        return int(value)

    def per_layer(self, key: str, layers: int, default: Any = None, *, minimum: int = 1, maximum: int) -> list[int]:
        """A whole number for each layer, or one for all. Flags count as 0 and 1."""
        value = self._required(key, default)
        values = value[:layers] if isinstance(value, list) else [value] * layers
        if len(values) < layers or not all(isinstance(x, int) and minimum <= x <= maximum for x in values):
            raise self.invalid(key, f"a whole number from {minimum} to {maximum:,} for each of the {layers} layers")
        return values

    def layer_types(self, special: str, default: list[bool]) -> list[bool]:
        """From config.json: whether each layer is of the `special` type. The others have full attention."""
        kinds = self.get("layer_types", [special if is_special else "full_attention" for is_special in default])
        allowed = special, "full_attention"
        if not isinstance(kinds, list) or len(kinds) != len(default) or not all(kind in allowed for kind in kinds):
            raise self.invalid("layer_types", f"{special!r} or 'full_attention' for each of the {len(default)} layers")
        return [kind == special for kind in kinds]

    def number(self, key: str, default: float | None = None, *, minimum: float = 1e-30, maximum: float = 1e30) -> float:
        """Rounded to float32 as a GGUF stores it, so that a model and its conversion compute the same."""
        value = self._required(key, default)
        if type(value) not in (int, float) or not minimum <= value <= maximum:
            raise self.invalid(key, f"a number from {minimum:g} to {maximum:g}")
        return float(np.float32(value))

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.invalid(key, "true or false")
        return bool(value)

    def section(self, key: str) -> "Settings":
        values = self.get(key, {})
        if not isinstance(values, dict):
            raise self.invalid(key, "an object")
        return Settings({f"{key}.{name}": value for name, value in values.items()}, self.where, f"{key}.")

    def require(self, key: str, *allowed: Any) -> None:
        """Refuses the key unless it is absent or has one of the values that jaxinfer implements."""
        value = self.get(key, allowed[0])
        if (value.strip().lower() if isinstance(value, str) else value) not in allowed:
            raise self.unsupported(key, f"only {allowed[0]!r} is implemented")

    def refuse_set(self, keys: Collection[str]) -> None:
        for key in keys:
            if self.get(key):
                raise self.unsupported(key, "it changes the maths in a way that is not implemented")

    def ignore(self, pattern: str) -> None:
        """Accepts the keys that match a verbose regular expression, whatever their values."""
        self._read.update(key for key in self._values if re.fullmatch(pattern, key, re.VERBOSE))

    def refuse_unread(self) -> None:
        """Refuses any setting that is switched on and that nothing has asked for."""
        for key, value in self._values.items():
            if value and key not in self._read:
                raise self.unsupported(key, "this setting is not understood, and may change what the model computes")

    def unsupported(self, key: str, reason: str) -> UnsupportedError:
        return UnsupportedError(f"{self.quote(key)}, which jaxinfer does not support: {reason}")

    def invalid(self, key: str, expected: str) -> ModelError:
        return ModelError(f"{self.quote(key)}, but it must be {expected}")

    def quote(self, key: str) -> str:
        if key not in self._values:
            return f"{self.where} leaves {self._prefix}{key} at its default"
        return f"{self.where} sets {self._prefix}{key:.100} to {self._values[key]!r:.80}"

    def _required(self, key: str, default: Any) -> Any:
        value = self.get(key, default)
        if value is None:
            raise ModelError(f"{self.where} lacks the setting {self._prefix}{key}")
        return value


class GgufSettings(Settings):
    """Some of a GGUF's settings show only in which tensors it has."""

    def __init__(self, values: Mapping[str, Any], tensors: Collection[str], where: str, prefix: str) -> None:
        super().__init__(values, where, prefix)
        self.tensors = tensors


def all_but_every(nth: int, layers: int) -> list[bool]:
    return [(layer + 1) % nth != 0 for layer in range(layers)]
