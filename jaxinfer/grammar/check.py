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
    validator = validators.extend(Draft202012Validator, _keywords())(root, registry=Registry())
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


def _keywords() -> dict[str, Any]:
    """The keywords that jsonschema reads otherwise than the grammar does, or without a limit on the time."""
    deadline = time.thread_time() + MAX_SECONDS

    def seconds_left() -> float:
        if (left := deadline - time.thread_time()) <= 0:
            raise TimeoutError
        return left

    def is_found(pattern: str, text: str) -> bool:
        return patterns.is_found(pattern, text, seconds_left())

    def follow(validator: Any, reference: str, value: Any, node: Node) -> Iterator[Any]:
        seconds_left()
        yield from Draft202012Validator.VALIDATORS["$ref"](validator, reference, value, node)

    def match(validator: Any, pattern: str, value: Any, node: Node) -> Iterator[Any]:
        if isinstance(value, str) and not is_found(pattern, value):
            yield ValidationError(f"{value!r} does not match {pattern!r}")

    def format(validator: Any, name: str, value: Any, node: Node) -> Iterator[Any]:
        rule = "%json " + json.dumps({"type": "string", "format": name})
        if isinstance(value, str) and name in patterns.FORMATS and not matcher.accepts(rule, json.dumps(value)):
            yield ValidationError(f"{value!r} is not a {name}")

    def multiple_of(validator: Any, step: float, value: Any, node: Node) -> Iterator[Any]:
        """In decimal, where 0.07 is a multiple of 0.01."""
        if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
            yield ValidationError(f"{value!r} is not a multiple of {step}")

    def pattern_properties(validator: Any, schemas: Node, value: Any, node: Node) -> Iterator[Any]:
        for name in value if isinstance(value, dict) else ():
            for pattern, schema in schemas.items():
                if is_found(pattern, name):
                    yield from validator.descend(value[name], schema, path=name)

    def additional_properties(validator: Any, schema: Any, value: Any, node: Node) -> Iterator[Any]:
        for name in value if isinstance(value, dict) else ():
            matched = any(is_found(pattern, name) for pattern in node.get("patternProperties", ()))
            if not matched and name not in node.get("properties", ()):
                yield from validator.descend(value[name], schema, path=name)

    return {
        "$ref": follow,
        "pattern": match,
        "format": format,
        "multipleOf": multiple_of,
        "patternProperties": pattern_properties,
        "additionalProperties": additional_properties,
    }
