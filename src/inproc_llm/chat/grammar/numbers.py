"""Rules for the numbers that a schema's bounds admit.

llguidance's own ranges have holes: up to 0.95 they lack 0.9, and they end 1e-5 before its exponent.
"""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from .lark import Lark, either, fault_of, json_value
from .shapes import Shape

_NATURAL = "(0|[1-9][0-9]*)"
_FRACTION = r"(\.[0-9]+)?"
_EXPONENT = "([eE][+-]?[0-9]+)?"
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
# llguidance holds bounds as floats, which are exact only up to here.
_MOST_EXACT = 2**53
_MOST_EXPONENT = 307
_MOST_LISTED = 256
# Enough for any float, whatever precision the caller has set for decimals.
_DIGITS = 1000


class _Bound(NamedTuple):
    value: Decimal
    strict: bool = False

    def shifted(self, places: int) -> _Bound:
        return _Bound(Context(_DIGITS).scaleb(self.value, places), self.strict)


_NO_LOW, _NO_HIGH = _Bound(Decimal("-Infinity")), _Bound(Decimal("Infinity"))


@dataclass(frozen=True)
class _Range:
    low: _Bound = _NO_LOW
    high: _Bound = _NO_HIGH

    def __and__(self, other: _Range) -> _Range:
        high = min(self.high, other.high, key=lambda bound: (bound.value, not bound.strict))
        return _Range(max(self.low, other.low), high)

    def __neg__(self) -> _Range:
        return _Range(*(_Bound(b.value.copy_negate(), b.strict) for b in (self.high, self.low)))

    def __bool__(self) -> bool:
        low, high = self.low, self.high
        return low.value < high.value or (low == high and not low.strict)

    @property
    def width(self) -> float:
        return float(self.high.value) - float(self.low.value)

    def shifted(self, places: int) -> _Range:
        return _Range(self.low.shifted(places), self.high.shifted(places))

    def whole(self) -> _Range:
        """The range from the first integer in this one to the last."""
        low, high = self.low, self.high
        if low.value.is_finite():
            low = _Bound(Decimal(math.floor(low.value) + 1 if low.strict else math.ceil(low.value)))
        if high.value.is_finite():
            last = math.ceil(high.value) - 1 if high.strict else math.floor(high.value)
            high = _Bound(Decimal(last))
        return _Range(low, high)


_UNSIGNED = _Range(low=_Bound(Decimal(0)))
_MANTISSAS = _Range(_Bound(Decimal(1)), _Bound(Decimal(10), strict=True))


def is_restricted(shape: Shape) -> bool:
    return shape.kind in ("integer", "number") and any(map(shape.each, (*_BOUNDS, "multipleOf")))


def number_rule(lark: Lark, shape: Shape) -> str | None:
    """None if no number fits."""
    bounds = [(k, v) for k in _BOUNDS for v in shape.each(k) if abs(v) < sys.float_info.max]
    steps = [Decimal(str(step)) for step in shape.each("multipleOf")]
    integer = shape.kind == "integer"
    if not bounds and not steps:
        return lark.terminal(f"/-?{_NATURAL}{'' if integer else _FRACTION + _EXPONENT}/")
    span = _Range()
    for keyword, value in bounds:
        bound = _Bound(Decimal(str(value)), keyword.startswith("exclusive"))
        span &= _Range(low=bound) if keyword.endswith("inimum") else _Range(high=bound)
    # A step such as 0.01 only limits the number of decimals.
    if any(step > 1 or step != Decimal(f"1e{step.adjusted()}") for step in steps):
        if integer or len(steps) > 1 or span.width > _MOST_LISTED * float(steps[0]):
            return _multiples(lark, shape, bounds)
        return _listed_multiples(lark, span, steps[0])
    fraction = "" if integer else _FRACTION
    if integer or steps:
        places = 0 if integer else -max(steps).adjusted()
        span = span.shifted(places).whole().shifted(-places)
        fraction = fraction and rf"(\.[0-9]{{0,{places}}}0?)?"
    choices = []
    for sign, side in (("", span & _UNSIGNED), ('"-" ', -span & _UNSIGNED)):
        if side and (not sign or side.high.value):
            forms = [_decimals(side, fraction)]
            forms += [] if integer or steps else _scientific(side)
            choices.append(sign + either(forms))
    return lark.terminal(either(choices)) if choices else None


def _listed_multiples(lark: Lark, span: _Range, step: Decimal) -> str | None:
    first, last = (Fraction(bound.value) // Fraction(step) for bound in (span.low, span.high))
    forms = []
    for count in range(first, last + 1):
        exact = _Bound(Context(_DIGITS).multiply(count, step))
        if span & _Range(exact, exact):
            whole, _, decimals = f"{exact.value:f}".partition(".")
            forms.append(_exactly(whole, decimals))
    return lark.terminal(f"/{'|'.join(forms)}/") if forms else None


def _multiples(lark: Lark, shape: Shape, bounds: list[tuple[str, Any]]) -> str | None:
    steps = [("multipleOf", step) for step in shape.each("multipleOf")]
    exact = [(keyword, bound) for keyword, bound in bounds if abs(bound) < _MOST_EXACT]
    for keywords in (exact + steps, exact, []):
        schema = {"type": shape.kind, "allOf": [dict([pair]) for pair in keywords] or [{}]}
        fault = fault_of(f"start: {json_value(schema)}")
        if "Unsatisfiable" in fault:
            return None
        if not fault:
            break
    lark.loose.update(keyword for keyword, _ in {*bounds, *steps} - {*keywords})
    return lark.rule(json_value(schema))


def _decimals(span: _Range, fraction: str = _FRACTION) -> str:
    """A terminal for the numbers in an unsigned range, written with no exponent."""
    conditions = [f"/{_NATURAL}{fraction}/", r"~/.*\./"]
    if span.high.value.is_finite():
        conditions.append(_up_to(span.high))
    if span.low.value or span.low.strict:
        conditions.append("~" + _up_to(_Bound(span.low.value, not span.low.strict)))
    return f"({' & '.join(conditions)})"


def _up_to(bound: _Bound) -> str:
    whole, _, decimals = f"{bound.value.copy_abs():f}".partition(".")
    forms = [] if whole == "0" else ["0"]
    forms += [f"[1-9][0-9]{{0,{len(whole) - 2}}}"] if len(whole) > 1 else []
    for place, digit in enumerate(map(int, whole)):
        if digit > (first := int(place == 0)):
            forms.append(f"{whole[:place]}[{first}-{digit - 1}][0-9]{{{len(whole) - place - 1}}}")
    forms = [f"({'|'.join(forms)}){_FRACTION}"] if forms else []
    for place, digit in enumerate(map(int, decimals)):
        if digit:
            forms.append(rf"{whole}\.{decimals[:place]}[0-{digit - 1}][0-9]*")
            forms.append(_exactly(whole, decimals[:place]))
    forms += [] if bound.strict else [_exactly(whole, decimals)]
    return f"/{'|'.join(forms)}/"


def _exactly(whole: str, decimals: str) -> str:
    kept = decimals.rstrip("0")
    return rf"{whole}\.{kept}0*" if kept else rf"{whole}(\.0+)?"


def _scientific(span: _Range) -> list[str]:
    """Terminals for the numbers in an unsigned range, written as 1.5e-7 is."""
    low, high = span.low.value, span.high.value
    if not high:
        return []
    first = low.adjusted() if low else -_MOST_EXPONENT
    last = high.adjusted() if high.is_finite() else _MOST_EXPONENT
    # Only the first decade and the last can be partly outside.
    decades = dict.fromkeys([(first, first), (first + 1, last - 1), (last, last)])
    forms = []
    for least, most in decades:
        mantissas = span.shifted(-least) & _MANTISSAS
        exponents = _Range(_Bound(Decimal(least)), _Bound(Decimal(most)))
        for mark, side in ((r"/[eE]\+?0*/", exponents), ("/[eE]-0*/", -exponents)):
            if mantissas and (side := side & _UNSIGNED):
                forms.append(f"{_decimals(mantissas)} {mark} {_decimals(side, '')}")
    return forms
