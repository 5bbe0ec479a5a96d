"""Checking a finished value against a whole, flattened schema."""

import json
import time
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from jaxinfer.grammar import matcher, patterns
from jaxinfer.text.schema import Node

MAX_SECONDS = 2  # of CPU for one value: patterns and nested choices can take exponential time


def mismatch(root: Node, value: Any) -> str | None:
    """Where and why `value` does not satisfy the schema, or None if it does."""
    validator = validators.extend(Draft202012Validator, _Keywords().by_name())(root, registry=Registry())
    try:
        error = next(validator.iter_errors(value), None)
    except TimeoutError:
        return f"checking it took more than the limit of {MAX_SECONDS} s"
    except (RecursionError, ValueError, OverflowError) as failure:
        return f"it could not be checked: {failure!s:.200}"
    if error is None:
        return None
    message = error.message if len(error.message) < 240 else f"{error.message[:120]} ... {error.message[-120:]}"
    return f"{error.validator or 'false'} fails at {error.json_path:.120}: {message}"


class _Keywords:
    """The keywords that jsonschema reads otherwise than the grammar does, or without a limit on the time."""

    def __init__(self) -> None:
        self._deadline = time.thread_time() + MAX_SECONDS

    def by_name(self) -> dict[str, Any]:
        return {
            "$ref": self._reference,
            "pattern": self._pattern,
            "format": self._format,
            "multipleOf": self._multiple_of,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
        }

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.thread_time()) <= 0:
            raise TimeoutError
        return left

    def _is_found(self, pattern: str, text: str) -> bool:
        return patterns.is_found(pattern, text, self._seconds_left())

    def _reference(self, validator: Any, reference: str, value: Any, node: Node) -> Iterator[Any]:
        self._seconds_left()
        yield from Draft202012Validator.VALIDATORS["$ref"](validator, reference, value, node)

    def _pattern(self, validator: Any, pattern: str, value: Any, node: Node) -> Iterator[Any]:
        if isinstance(value, str) and not self._is_found(pattern, value):
            yield ValidationError(f"{value!r} does not match {pattern!r}")

    def _format(self, validator: Any, name: str, value: Any, node: Node) -> Iterator[Any]:
        rule = "%json " + json.dumps({"type": "string", "format": name})
        if isinstance(value, str) and name in patterns.FORMATS and not matcher.accepts(rule, json.dumps(value)):
            yield ValidationError(f"{value!r} is not a {name}")

    def _multiple_of(self, validator: Any, step: float, value: Any, node: Node) -> Iterator[Any]:
        """In decimal, where 0.07 is a multiple of 0.01."""
        if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
            yield ValidationError(f"{value!r} is not a multiple of {step}")

    def _pattern_properties(self, validator: Any, schemas: Node, value: Any, node: Node) -> Iterator[Any]:
        for name in value if isinstance(value, dict) else ():
            for pattern, schema in schemas.items():
                if self._is_found(pattern, name):
                    yield from validator.descend(value[name], schema, path=name)

    def _additional_properties(self, validator: Any, schema: Any, value: Any, node: Node) -> Iterator[Any]:
        for name in value if isinstance(value, dict) else ():
            matched = any(self._is_found(pattern, name) for pattern in node.get("patternProperties", ()))
            if not matched and name not in node.get("properties", ()):
                yield from validator.descend(value[name], schema, path=name)
