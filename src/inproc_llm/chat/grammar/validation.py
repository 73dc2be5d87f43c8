"""Checking a finished value against its schema, since a grammar cannot enforce every keyword."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from ..schemas import Schema
from .lark import UnenforceableError

# A pattern that backtracks without end must not hold the caller's event loop.
_PATTERN_SECONDS = 1


class Validator:
    """Validates against a schema that `standard` has rewritten, or against parts of it."""

    def __init__(self, root: Schema) -> None:
        self._validator = _validator_class()(root)

    def check(self, value: Any) -> None:
        """Raise ValueError, with the place and the cause, unless `value` is valid."""
        from jsonschema.exceptions import best_match

        if (error := best_match(self._validator.iter_errors(value))) is not None:
            raise ValueError(f"{error.json_path} fails {error.validator}: {error.message}")

    def admits(self, part: Schema, value: Any) -> bool:
        return bool(self._validator.evolve(schema=part).is_valid(value))


@functools.cache
def _validator_class() -> Any:
    """Making the class takes a millisecond, which each row of a batch would pay."""
    from jsonschema import Draft202012Validator, validators

    keywords = {"pattern": _pattern, "multipleOf": _multiple_of}
    return validators.extend(Draft202012Validator, keywords)


def matches(pattern: str, text: str) -> bool:
    """Schemas' patterns are JavaScript's, with Unicode classes and groups that `re` lacks."""
    import regex

    try:
        return regex.search(pattern, text, timeout=_PATTERN_SECONDS) is not None
    except (regex.error, TimeoutError) as error:
        raise UnenforceableError(f"its pattern {pattern[:100]!r} fails: {error}") from None


def _pattern(validator: Any, pattern: str, value: Any, schema: Schema) -> Iterator[Exception]:
    from jsonschema import ValidationError

    if isinstance(value, str) and not matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _multiple_of(validator: Any, step: float, value: Any, schema: Schema) -> Iterator[Exception]:
    """In decimal, as the numbers were written: in binary, 0.07 is no multiple of 0.01."""
    from jsonschema import ValidationError

    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step!r}")
