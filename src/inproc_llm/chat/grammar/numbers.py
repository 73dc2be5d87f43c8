"""Rules for the numbers that a schema's bounds admit."""

from __future__ import annotations

import math
import sys
from typing import Any

from .lark import Lark, either, fault_of, json_value
from .shapes import Shape

_INTEGER = "/-?(0|[1-9][0-9]*)/"
_NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"
_NATURAL = "/0|[1-9][0-9]*/"
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
# llguidance holds bounds as floats, which are exact only up to here.
_MOST_EXACT = 2**53
_POWERS = {n: float(f"1e{n}") for n in range(-308, 309)}


def number_rule(lark: Lark, shape: Shape) -> str | None:
    """None if no number fits."""
    bounds = [(k, v) for k in _BOUNDS for v in shape.each(k) if abs(v) < sys.float_info.max]
    steps = [("multipleOf", step) for step in shape.each("multipleOf")]
    if not bounds and not steps:
        return lark.terminal(_INTEGER if shape.kind == "integer" else _NUMBER)
    if shape.kind == "integer" and not steps:
        return _integers(lark, bounds)
    exact = [(keyword, bound) for keyword, bound in bounds if abs(bound) < _MOST_EXACT]
    for keywords in (exact + steps, exact, []):
        schema = {"type": shape.kind, "allOf": [dict([pair]) for pair in keywords] or [{}]}
        fault = fault_of(f"start: {json_value(schema)}")
        if "Unsatisfiable" in fault:
            return None
        if not fault:
            break
    lark.loose.update(keyword for keyword, _ in {*bounds, *steps} - {*keywords})
    scientific = [] if steps else _scientific(bounds)
    return either([lark.rule(json_value(schema)), *map(lark.terminal, scientific)])


def _integers(lark: Lark, bounds: list[tuple[str, Any]]) -> str | None:
    low, high = -math.inf, math.inf
    for keyword, bound in bounds:
        strict = keyword.startswith("exclusive")
        if keyword.endswith("inimum"):
            low = max(low, math.floor(bound) + 1 if strict else math.ceil(bound))
        else:
            high = min(high, math.ceil(bound) - 1 if strict else math.floor(bound))
    signed = [("", max(low, 0), high), ('"-" ', max(-high, 1), -low)]
    choices = [sign + _naturals(least, most) for sign, least, most in signed if least <= most]
    return lark.terminal(either(choices)) if choices else None


def _naturals(least: float, most: float) -> str:
    upper = _NATURAL if most == math.inf else _up_to(int(most))
    return f"({upper} & ~{_up_to(int(least) - 1)})" if least else upper


def _up_to(most: int) -> str:
    digits = str(most)
    forms = ["0", digits] + ([f"[1-9][0-9]{{0,{len(digits) - 2}}}"] if len(digits) > 1 else [])
    for place, digit in enumerate(map(int, digits)):
        if digit > (first := int(place == 0)):
            rest = len(digits) - place - 1
            forms.append(f"{digits[:place]}[{first}-{digit - 1}][0-9]{{{rest}}}")
    return f"/{'|'.join(forms)}/"


def _scientific(bounds: list[tuple[str, Any]]) -> list[str]:
    """Bounded numbers with an exponent, which llguidance would end before it: 1e-5 would be 1."""
    low, high = -math.inf, math.inf
    for keyword, bound in bounds:
        strict = keyword.startswith("exclusive")
        if keyword.endswith("inimum"):
            low = max(low, math.nextafter(bound, math.inf) if strict else bound)
        else:
            high = min(high, math.nextafter(bound, -math.inf) if strict else bound)
    forms = []
    for sign, least, most in (("", low, high), ("-", -high, -low)):
        for mark, step in (("[eE]-0*", -1), (r"[eE]\+?0*", 1)):
            powers = [n for n in range(1, 308) if least <= _POWERS[step * n] <= most]
            # All of a decade fits if both of its ends do.
            decades = [n for n in powers if _POWERS[step * n + 1] <= most]
            for mantissa, found in ((r"1(\.0+)?", powers), (r"[1-9](\.[0-9]+)?", decades)):
                if found:
                    forms.append(f"/{sign}{mantissa}{mark}/ {_naturals(found[0], found[-1])}")
    return [either(forms)] if forms else []
