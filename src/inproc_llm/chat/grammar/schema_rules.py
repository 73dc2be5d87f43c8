"""Shared helpers that turn JSON schemas into Lark rules, for calls that are not written as JSON."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from .. import limits
from ..schemas import Schema, closed, follow, json_type, subschemas
from .lark import ANY_TEXT, EMPTY, Lark, UnenforceableError, either, quoted, regex

_TYPES = ("string", "number", "boolean", "null", "array", "object")
# Keywords that llguidance accepts for JSON, but for which we write no rules.
_NOT_WRITTEN = {"allOf", "patternProperties", "prefixItems", "minProperties", "maxProperties"}
_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_LEAP_DAY = r"\d\d(0[48]|[2468][048]|[13579][26])-02-29|2000-02-29"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_STRING_FORMATS = {
    "date": f"{_DATE}|{_LEAP_DAY}",
    "time": _TIME,
    "date-time": f"({_DATE}|{_LEAP_DAY})T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


class Values:
    """Turns the parts of one function's schema, which llguidance has accepted, into Lark rules."""

    def __init__(self, lark: Lark, parameters: Schema) -> None:
        self.lark = lark
        self.root = closed(parameters)
        self._room = limits.MAX_CHOICES

    def branches(self, schema: Any, depth: int = 0) -> list[Schema]:
        """Alternatives that are each a `const` or have one `type`."""
        self._room -= 1
        if self._room < 0 or depth > limits.MAX_NESTING:
            raise UnenforceableError("it has too many alternatives")
        if not isinstance(schema, dict):
            return [{"type": name} for name in _TYPES] if schema else []
        for key in ("$ref", "anyOf", "oneOf"):
            if key in schema:
                parts = [follow(schema[key], self.root)] if key == "$ref" else schema[key]
                return [
                    branch
                    for part in parts
                    for branch in self.branches(_merged(part, schema, key), depth + 1)
                ]
        named = schema.get("type", _TYPES)
        types = [named] if isinstance(named, str) else named
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            admitted = {*types, "integer"} if "number" in types else {*types}
            return [{"const": value} for value in values if json_type(value) in admitted]
        return [{**schema, "type": name} for name in types]

    def json(self, schema: Schema) -> str:
        """A part of the schema, as JSON."""
        shared: Schema = {
            key: self.root[key] for key in ("$defs", "definitions") if key in self.root
        }
        if any(part.get("$ref") == "#" for part in subschemas({**schema, **shared})):
            raise UnenforceableError("it refers to its own root")
        return self.lark.json({**schema, **shared})

    def string(self, schema: Schema) -> str | None:
        """A terminal for a string without quotes or escapes. None if any text will do."""
        _check_keywords(schema)
        conditions = []
        if "minLength" in schema or "maxLength" in schema:
            conditions.append(
                f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
            )
        if "pattern" in schema:
            conditions.append(_search(schema["pattern"]))
        if "format" in schema:
            if schema["format"] not in _STRING_FORMATS:
                raise UnenforceableError(
                    f"this model's calls cannot hold format {schema['format']!r}"
                )
            conditions.append(regex(_STRING_FORMATS[schema["format"]]))
        return " & ".join(f"({condition})" for condition in conditions) or None

    def items(self, schema: Schema, item: str, separator: str) -> str:
        _check_keywords(schema)
        fewest, most = schema.get("minItems", 0), schema.get("maxItems", math.inf)
        if most == 0:
            return EMPTY
        more = f"{{{max(fewest - 1, 0)},{'' if most == math.inf else most - 1}}}"
        rest = "" if most == 1 else f"({separator} {item}){more}"
        return f"({item} {rest}){'' if fewest else '?'}"

    def members(
        self,
        schema: Schema,
        member: Callable[[str, Any], str],
        separator: str = "",
        order: Callable[[list[str]], list[str]] = list,
    ) -> str:
        """An object's members in order. `member` writes one from its key and its schema."""
        _check_keywords(schema)
        listed, required = schema.get("properties", {}), schema.get("required", [])
        others = schema.get("additionalProperties", True)
        keys = order([*dict.fromkeys([*listed, *required])])
        # `first` is what may open the object from this key on; `rest` follows an earlier member.
        first = rest = EMPTY
        if others is not False:
            unlisted = f" & ~{either(map(quoted, keys))}" if keys else ""
            extra = self.lark.rule(member(self.lark.terminal(r"/[\w.-]+/" + unlisted), others))
            rest = self.lark.rule(f"({separator} {extra})*")
            first = f"({extra} {rest})?"
        for key in reversed(keys):
            if listed.get(key) is False:
                continue
            written = self.lark.rule(member(quoted(key), listed.get(key, others)))
            optional = key not in required
            first = self.lark.rule(f"{written} {rest}" + (f" | {first}" if optional else ""))
            rest = self.lark.rule(f"({separator} {written}){'?' if optional else ''} {rest}")
        return first


def _merged(part: Any, outer: Schema, key: str) -> Any:
    """One alternative of `outer`, merged with the keywords that apply to all its alternatives."""
    if part is None:
        raise UnenforceableError(f"its reference {outer[key]!r} leads nowhere")
    if part is False:
        return part
    inner = part if isinstance(part, dict) else {}
    notes = (key, "title", "description", "default", "examples", "$defs", "definitions")
    beside = {name: value for name, value in outer.items() if name not in notes}
    if any(inner.get(name, value) != value for name, value in beside.items()):
        raise UnenforceableError(f"it restates keywords beside {key}")
    return {**inner, **beside}


def _check_keywords(schema: Schema) -> None:
    if found := schema.keys() & _NOT_WRITTEN:
        raise UnenforceableError(f"this model's calls cannot hold {', '.join(sorted(found))}")


def _search(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it is anchored."""
    before = "" if "^" in pattern.replace("[^", "") else ANY_TEXT
    after = "" if "$" in pattern else ANY_TEXT
    return f"{before} {regex(pattern)} {after}"
