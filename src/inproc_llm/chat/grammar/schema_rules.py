"""Lark rules for the JSON that a schema admits.

llguidance's own compiler fixes the order of keys, forbids most escapes, and refuses keywords that
it cannot enforce. So we write objects, arrays and plain strings ourselves, and leave it the strings
with a pattern and the numbers with bounds.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

from ..schemas import Schema
from .lark import Lark, UnenforceableError, either, fault_of, json_value, quoted
from .limits import check_depth, check_schema
from .members import Ending, Forms, Members, Spelling
from .numbers import number_rule
from .shapes import Shape, Shapes
from .strings import StringRule, is_terminal, search

_HEX = "[0-9a-fA-F]"
# Half of a surrogate pair is no character, so the halves are escaped together.
_CHARACTER = (
    r'([^"\\\x00-\x1F]|\\["\\\/bfnrt]'
    rf"|\\u([0-9a-cefA-CEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}"
    rf"|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}))"
)
_UNESCAPED = r'/[^"\\\x00-\x1F]*/'
_QUOTE = quoted('"')
# A model that means to indent its arguments would otherwise be left with `{}` or `[]`.
_LAYOUT = r"( |\n[ \t]{0,32})?"
_ONLY_VALIDATED = {
    "array": ("if", "contains", "unevaluatedItems"),
    "object": ("if", "dependentSchemas", "unevaluatedProperties"),
}
_MOST_UNIQUE = 48
_UNSATISFIABLE = "Unsatisfiable schema: no value fits it"


def json_rule(lark: Lark, schema: Schema, *, answer: bool = False) -> str:
    """A rule for JSON that fits `schema`: a call's arguments, or else an `answer`."""
    if "x-guidance" in schema:
        # These are options for llguidance's own compiler, so the schema goes to it.
        check_schema(schema)
        return lark.rule(json_value(schema, space=" " if answer else " ?"))
    return JsonRules(lark, schema, answer=answer).whole()


class JsonRules:
    """Writes the rules for one schema. A subclass spells the values in another way.

    An answer has a fixed layout and its required keys in order, so that keys and punctuation are
    forced tokens, which jump-forward drafts use.
    """

    def __init__(self, lark: Lark, schema: Schema, *, answer: bool = False) -> None:
        self.lark = lark
        self.shapes = Shapes(schema)
        check_schema(self.shapes.root)
        self._answer = answer
        self.comma, self.colon = ('", "', '": "') if answer else (f"/,{_LAYOUT}/", "/: ?/")
        self._open = {b: quoted(b) if answer else rf"/\{b}{_LAYOUT}/" for b in "{["}
        self._close = {b: quoted(b) if answer else rf"/{_LAYOUT}\{b}/" for b in "}]"}
        self._names: dict[tuple[Any, ...], str | None] = {}
        # Rules are known by the identities of their schemas, which must therefore stay alive.
        self._kept: list[Shape] = []
        self._containers: list[tuple[str, Shape]] = []
        self._uses: dict[str, set[str]] = {"": set()}
        self._current = ""

    def whole(self) -> str:
        return self.finish(self.value([self.shapes.root]))

    def finish(self, rule: str | None) -> str:
        """Write the arrays and objects that `rule` refers to, and return it."""
        # The list grows meanwhile. Recursion would limit the depth to that of Python's stack.
        for name, shape in self._containers:
            self._current = name
            body = self._array(shape) if shape.kind == "array" else self._object(shape)
            if body is None:
                raise UnenforceableError(_UNSATISFIABLE)
            self.lark.define(name, body)
        if rule is None:
            raise UnenforceableError(_UNSATISFIABLE)
        check_depth(self._uses)
        self.lark.loose |= self.shapes.loose
        return rule

    def value(self, schemas: Sequence[Any]) -> str | None:
        """A rule for a value that fits all of `schemas`. None if there is none."""
        return self.one_of(self.shapes.of(schemas))

    def one_of(self, shapes: list[Shape]) -> str | None:
        scalars = [shape.value for shape in shapes if _is_scalar_constant(shape)]
        choices = [self.constants(scalars)] if scalars else []
        others = (self._shape(shape) for shape in shapes if not _is_scalar_constant(shape))
        choices += [rule for rule in others if rule is not None]
        return self.lark.rule(either(dict.fromkeys(choices))) if choices else None

    def note_unenforced(self, shape: Shape) -> None:
        self.lark.loose.update(filter(shape.each, _ONLY_VALIDATED.get(shape.kind, ["if"])))

    def string_rule(self, shape: Shape) -> StringRule | None:
        string = StringRule(shape)
        self.lark.loose.update([] if string.exact else ["pattern"])
        return string if string.possible else None

    # How values are spelled.

    def constants(self, values: list[Any]) -> str:
        escaped = (False,) if self._answer else (False, True)
        texts = (json.dumps(value, ensure_ascii=flag) for value in values for flag in escaped)
        return self.lark.terminal(either(map(quoted, dict.fromkeys(texts))))

    def string(self, string: StringRule) -> str | None:
        lark = self.lark
        if string.only_length:
            whole = lark.terminal(f'/"{_CHARACTER}{string.count}"/')
            if not string.free or (token := lark.tokens_in_text()) is None:
                return whole
            start, middle, end = f'/"{_CHARACTER}*/', f"/{_CHARACTER}+/", f'/{_CHARACTER}*"/'
            return lark.rule(f"{whole} | {start} {token} ({middle}? {token})* {end}")
        choices, patterns = [], string.patterns
        if string.formats or string.looks:
            choices.append(lark.terminal(f"{_QUOTE} ({string.terminal} & {_UNESCAPED}) {_QUOTE}"))
            patterns = [*patterns, r'["\\\x00-\x1F]']
        # No format has a character that needs an escape.
        if not string.formats:
            lengths = {"minLength": string.least, "maxLength": string.most}
            schema = {"type": "string", "allOf": [{"pattern": pattern} for pattern in patterns]}
            rule = json_value(schema | {k: n for k, n in lengths.items() if n < math.inf})
            if not (fault := fault_of(f"start: {rule}")):
                choices.append(lark.rule(rule))
            elif not choices and "Unsatisfiable" not in fault:
                lark.loose.add("pattern")
                choices.append(lark.terminal(f'/"{_CHARACTER}{string.count}"/'))
        return either(choices) if choices else None

    def key(self, key: str) -> str:
        return self.constants([key])

    def other_key(self, condition: str | None, listed: list[str]) -> str:
        body = f'/"{_CHARACTER}*"/'
        if condition is not None:
            body = f"{_QUOTE} ({condition} & {_UNESCAPED}) {_QUOTE}"
        return self.lark.terminal(f"({body}) & ~{self.constants(listed)}" if listed else body)

    def member(self, key: str, schemas: Sequence[Any]) -> Forms:
        value = self.value(schemas)
        ending = Ending(self.comma, self._close["}"])
        return [(f"{key} {self.colon} {value}", ending)] if value else []

    # Arrays and objects.

    def members(self, shape: Shape, spelling: Spelling | None = None) -> Members:
        """An object's members, with `spelling` in place of this one's."""
        spelling = spelling or self
        naming = shape.each("propertyNames")
        names = self.shapes.of([{"type": ["string"]}, *naming]) if naming else []
        constants = [s.value for s in self.shapes.of(naming) if _is_scalar_constant(s)]
        keys = [*shape.listed, *shape.required, *(key for pair in shape.needs for key in pair)]
        unlisted = list(shape.unlisted())
        if unlisted:
            # Pydantic lists an integer enum's values as names, which JSON writes as text.
            keys += [name if isinstance(name, str) else json.dumps(name) for name in constants]
        keys = list(dict.fromkeys(keys))
        listed = {key: spelling.member(spelling.key(key), shape.member(key)) for key in keys}
        rules = [self.string_rule(name) for name in names if name.kind == "string"]
        own = [rule.terminal for rule in rules if rule is not None]
        free = not naming or any(rule and rule.free and not rule.least for rule in rules)
        others: Forms = []
        for matched, unmatched, schemas in unlisted if free or own else ():
            signed = [("", p) for p in matched] + [("~", p) for p in unmatched]
            conditions = [sign + search(p) for sign, p in signed if is_terminal(search(p))]
            self.lark.loose.update(["patternProperties"] * (len(conditions) < len(signed)))
            conditions += [] if free else [either(own)]
            key = spelling.other_key(" & ".join(conditions) or None, keys)
            others += spelling.member(key, schemas)
        listed = {key: forms for key, forms in listed.items() if forms}
        span = shape.span("Properties")
        return Members(listed, list(shape.required), others, span, shape.needs)

    def _shape(self, shape: Shape) -> str | None:
        if shape.kind == "const":
            return self.value([_only(shape.value)])
        self.note_unenforced(shape)
        if shape.kind in ("boolean", "null"):
            return self.constants([None] if shape.kind == "null" else [True, False])
        if shape.kind in ("integer", "number"):
            return number_rule(self.lark, shape)
        if shape.kind == "string":
            string = self.string_rule(shape)
            return self.string(string) if string else None
        # A schema that is met again, as a recursive one is, reuses its rule.
        known = shape.kind, *sorted(id(part) for part in shape.parts if part.keys() - {"type"})
        if known not in self._names:
            self._names[known] = None
            self._kept.append(shape)
            if self._may_exist(shape):
                name = self._names[known] = self.lark.reserve()
                self._containers.append((name, shape))
                self._uses[name] = set()
        if (found := self._names[known]) is not None:
            self._uses[self._current].add(found)
        return found

    def _may_exist(self, shape: Shape) -> bool:
        least, most = shape.span("Items" if shape.kind == "array" else "Properties")
        if shape.kind == "array":
            needed = [shape.item(0)] if least else []
        else:
            needed = list(map(shape.member, shape.required))
        return max(least, len(needed)) <= most and all(map(self.shapes.of, needed))

    def _object(self, shape: Shape) -> str | None:
        return self._enclosed("{", self.members(shape), "}", ordered=self._answer)

    def _enclosed(self, start: str, members: Members, end: str, *, ordered: bool) -> str | None:
        if not members.possible:
            return None
        choices = [members.rule(self.lark, ordered=ordered), members.may_be_empty and quoted(end)]
        return " | ".join(f"{self._open[start]} {choice}" for choice in choices if choice)

    def _array(self, shape: Shape) -> str | None:
        least, most = shape.span("Items")
        fixed = max(map(len, shape.each("prefixItems")), default=0)
        if any(shape.each("uniqueItems")):
            shapes = [] if fixed else self.shapes.of(shape.item(0))
            if 0 < len(shapes) <= _MOST_UNIQUE and all(map(_is_scalar_constant, shapes)):
                ending = Ending(self.comma, self._close["]"])
                rules = (self.constants([choice.value]) for choice in shapes)
                members = Members({rule: [(rule, ending)] for rule in rules}, span=(least, most))
                return self._enclosed("[", members, "]", ordered=False)
            self.lark.loose.add("uniqueItems")
        items: list[str] = []
        while len(items) < min(fixed + 1, most) and (item := self.value(shape.item(len(items)))):
            items.append(item)
        if len(items) <= fixed:
            most = len(items)
        if least > most:
            return None
        start = self._open["["]
        empty = f'{start} "]"'
        if not items:
            return empty
        rest = ""
        if most > len(items):
            upper = "" if most == math.inf else most - len(items)
            rest = f"({self.comma} {items[-1]}){{{max(least - len(items), 0)},{upper}}}"
        # Each length that may end early is a choice of its own, so that rules do not nest.
        lengths = range(max(least, 1), len(items))
        short = [f" {self.comma} ".join(items[:length]) for length in lengths]
        full = f"{f' {self.comma} '.join(items)} {rest}"
        filled = f"{start} {either([full, *short])} {self._close[']']}"
        return filled if least else f"{filled} | {empty}"


def _is_scalar_constant(shape: Shape) -> bool:
    return shape.kind == "const" and not isinstance(shape.value, list | dict)


def _only(value: list[Any] | dict[str, Any]) -> Schema:
    """A schema that admits this array or object alone, with its keys in any order."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": ["array"], "prefixItems": items, "items": False, "minItems": len(value)}
    listed = {key: {"const": member} for key, member in value.items()}
    closed = {"required": list(value), "additionalProperties": False}
    return {"type": ["object"], "properties": listed, **closed}
