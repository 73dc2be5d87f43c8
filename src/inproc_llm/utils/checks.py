"""Checks on single values that users pass, with errors that name the value."""

from __future__ import annotations

import contextlib
import math
import numbers
import operator
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import InvalidRequestError


def invalid(name: str, wanted: str, value: object) -> InvalidRequestError:
    return InvalidRequestError(f"{name} must be {wanted}, not {reprlib.repr(value)}.")


def integer(name: str, value: Any, low: float = 0, high: float = math.inf) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        whole = int(value)
        if low <= whole <= high:
            return whole
    raise invalid(name, f"an integer{_span(low, high)}", value)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            real = float(value)
            if math.isfinite(real) and low <= real <= high:
                return real
    raise invalid(name, f"a finite number{_span(low, high)}", value)


def positive(name: str, value: Any, high: float = math.inf) -> float:
    checked = number(name, value, 0, high)
    if checked == 0:
        raise invalid(name, "above 0", value)
    return checked


def is_flag(value: Any) -> bool:
    # A DataFrame's cells are NumPy booleans.
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    return isinstance(value, bool) or (kind == "b" and value.ndim == 0)


def is_true(value: Any) -> bool:
    """Whether a value is the boolean True, as opposed to a count or anything else."""
    return is_flag(value) and bool(value)


def flag(name: str, value: Any) -> bool:
    if is_flag(value):
        return bool(value)
    raise invalid(name, "True or False", value)


def items(name: str, value: Any, most: float = math.inf) -> list[Any]:
    """The members of a list, tuple, set, array or tensor."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise invalid(name, "a list", value)
    members = []
    for member in value:
        members.append(member)
        if len(members) > most:
            raise InvalidRequestError(f"{name} has more than the limit of {most:,} entries.")
    return members


def token_ids(name: str, value: Any, vocab_size: int, most: float = math.inf) -> list[int]:
    ids = items(name, value, most)
    for place, token in enumerate(ids):
        if type(token) is not int:
            if isinstance(token, bool) or not hasattr(token, "__index__"):
                raise invalid(f"{name}[{place}]", "a token id", token)
            ids[place] = token = operator.index(token)
        if not 0 <= token < vocab_size:
            raise InvalidRequestError(
                f"Token id {token} in {name} is out of range: "
                f"this model's ids run from 0 to {vocab_size - 1}."
            )
    return ids


def _span(low: float, high: float) -> str:
    if high == math.inf:
        return "" if low == -math.inf else f" of at least {low:,}"
    return f" from {low:,} to {high:,}"
