"""Calls whose arguments are untyped text between tags: Qwen's XML, GLM."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..grammar.lark import ANY_TEXT, GAP, Lark, UnenforceableError, either, quoted
from ..grammar.members import Ending, Forms
from ..grammar.numbers import is_restricted
from ..grammar.raw_text import RawText
from ..grammar.schema_rules import JsonRules
from ..grammar.shapes import Shape, Shapes
from ..grammar.standard import TYPES, has_type
from ..grammar.strings import StringRule
from ..schemas import Schema, json_type
from .base import NAME, Call, CallSink, InlineCallSyntax
from .cursor import Cursor, MalformedError, Steps, load_json

# Qwen's templates write these the Python way.
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_CONSTANTS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"', re.S)


@dataclass(frozen=True)
class XmlCalls(InlineCallSyntax):
    """A call is `head`, the name, `after_name`, the arguments, `tail`.

    An argument is its key between the `key` tags, then `before_value`, the value and `after_value`.
    """

    head: tuple[str, ...]
    after_name: tuple[str, ...]
    key: tuple[str, str]
    before_value: tuple[str, ...]
    after_value: str
    tail: tuple[str, ...]
    padding: str = ""
    """Written on both sides of a value, and not part of it."""

    @property
    def opener(self) -> str:
        return self.head[0]

    @property
    def markers(self) -> tuple[str, ...]:
        literals = (*self.head, *self.key, *self.before_value, self.after_value, *self.tail)
        return tuple(literal for literal in literals if literal[0] == "<")

    def read(self, cursor: Cursor, calls: CallSink) -> Steps[None]:
        yield from cursor.expect(*self.head)
        yield from cursor.space()
        name = yield from cursor.run(NAME)
        yield from cursor.expect(*self.after_name)
        yield from cursor.space()
        parameters = _Parameters(calls.begin(name))
        calls.preview("{")
        arguments: dict[str, Any] = {}
        while (yield from cursor.accept(self.key[0])):
            key = yield from cursor.text_before(self.key[1])
            key = key if parameters.lists(key) else key.strip()
            yield from cursor.expect(*self.before_value)
            calls.preview(f"{', ' if arguments else ''}{_json(key)}: ")
            arguments[key] = yield from self._read_value(cursor, calls, parameters, key)
            yield from cursor.space()
        # Arguments have no end of their own, so the first closing tag has to be there.
        yield from cursor.expect(self.tail[0])
        yield from cursor.expect_end(*self.tail[1:])
        calls.preview("}")
        calls.commit(name, arguments)

    def _read_value(
        self, cursor: Cursor, calls: CallSink, parameters: _Parameters, key: str
    ) -> Steps[Any]:
        yield from cursor.accept(self.padding)
        closer, followers = self.after_value, (self.key[0], self.tail[0])
        kinds = parameters.kinds(key)
        if kinds == {"string"}:
            calls.preview('"')
            text = yield from cursor.raw_text(
                closer, followers, lambda part: calls.preview(_json(part)[1:-1]), self.padding
            )
            calls.preview('"')
            return text
        if "string" in kinds:
            text = yield from cursor.raw_text(closer, followers, padding=self.padding)
        else:
            text = yield from cursor.text_before(closer)
            # A closer inside one of the JSON's strings is part of that string.
            while text.lstrip()[:1] in ("[", "{") and '"' in _JSON_STRING.sub("", text):
                text += closer + (yield from cursor.text_before(closer))
            text = text.removesuffix(self.padding)
        value = parameters.typed(key, text)
        calls.preview(_json(value))
        return value

    def rule(self, lark: Lark, tools: Mapping[str, Schema], *, parallel: bool) -> str:
        after_name = lark.text(*self.after_name)
        named = either(
            f"{quoted(name)} {after_name} {_ArgumentRules(self, lark, schema).arguments()}"
            for name, schema in tools.items()
        )
        call = f"{lark.text(*self.head)} {named} {lark.text(*self.tail[1:])}"
        return lark.repeated(call, many=parallel)

    def write(self, calls: Sequence[Call]) -> str:
        written = []
        for name, arguments in calls:
            parts = [*self.head, name, *self.after_name]
            for key, value in arguments.items():
                parts += [self.key[0], key, self.key[1], *self.before_value, self.padding]
                parts += [_spellings(value)[0], self.padding, self.after_value, self.padding]
            written.append("".join([*parts, *self.tail]))
        return self.padding.join(written)


class _ArgumentRules:
    """The rules for one function's arguments, up to and with the first tag of the call's tail."""

    def __init__(self, syntax: XmlCalls, lark: Lark, schema: Schema) -> None:
        self._syntax, self._lark = syntax, lark
        self._json = JsonRules(lark, schema)
        self._more, self._last = syntax.key[0], syntax.tail[0]

    def arguments(self) -> str:
        lark, shapes = self._lark, self._json.shapes
        choices = []
        for shape in shapes.of([shapes.root]):
            members = self._json.members(shape, self)
            if shape.kind != "object" or not members.possible:
                continue
            self._json.note_unenforced(shape)
            if rule := members.rule(lark, ordered=False):
                choices.append(f"{lark.exact(self._more)} {rule}")
            if members.may_be_empty:
                choices.append(lark.exact(self._last))
        return self._json.finish(lark.rule(either(choices)) if choices else None)

    def key(self, key: str) -> str:
        if self._syntax.key[1] in key:
            raise UnenforceableError(f"this model's calls cannot hold the key {key[:100]!r}")
        return quoted(key)

    def other_key(self, condition: str | None, listed: list[str]) -> str:
        if condition is not None and self._lark.token(self._syntax.key[1]) is not None:
            self._lark.intersection_before_token()
        body = rf"({condition or ANY_TEXT}) & /[^<>\s]([^<>\n]*[^<>\s])?/"
        return self._lark.terminal(f"{body} & ~{either(map(quoted, listed))}" if listed else body)

    def member(self, key: str, schemas: Sequence[Any]) -> Forms:
        syntax, lark = self._syntax, self._lark
        tags = lark.text(syntax.key[1], *syntax.before_value)
        head = lark.rule(f"{key} {tags} {quoted(syntax.padding)}")
        words, strings, others = [], [], []
        for shape in self._json.shapes.of(schemas):
            constants = [shape.value] if shape.kind == "const" else _CONSTANTS.get(shape.kind, [])
            if constants and not isinstance(constants[0], list | dict):
                words += [word for value in constants for word in _spellings(value)]
            elif shape.kind != "string":
                others.append(shape)
            elif string := self._json.string_rule(shape):
                strings.append(string)
        # The lexer takes the longest match, so text swallows any value that it could begin with.
        if others and any(string.open_ended and not string.free for string in strings):
            lark.loose.add("a union of restricted text with other types")
            strings = [StringRule(Shape("string"))]
        if free := [string for string in strings if string.free]:
            free[0].least = min(string.least for string in strings) if "" not in words else 0
            return [(head, self._text(free[0]))]
        if strings:
            strings[0].words, words = words, []
        forms = [(head, self._text(string)) for string in strings]
        values = [lark.terminal(either(map(quoted, words)))] if words else []
        values += filter(None, [self._json.one_of(others)])
        closes_with_token = lark.token(syntax.padding + syntax.after_value) is not None
        if closes_with_token and any(map(is_restricted, others)):
            lark.intersection_before_token()
        closer = f"{lark.exact(syntax.padding + syntax.after_value)} {GAP}"
        more, last = (lark.rule(f"{closer} {lark.exact(tag)}") for tag in (self._more, self._last))
        return forms + [(f"{head} {value}", Ending(more, last)) for value in values]

    def _text(self, string: StringRule) -> Ending:
        syntax = self._syntax
        text = RawText(self._lark, syntax.after_value, (self._more, self._last), syntax.padding)
        ending = Ending(text.rule(string, self._more), text.rule(string, self._last))
        if not syntax.padding:
            return ending
        # A model that begins the tag which may not come here must be led to the other one. It
        # would otherwise be writing on inside the string.
        closed = syntax.padding + syntax.after_value + syntax.padding
        return ending._replace(
            only_more=text.rule(string, self._more, barred=quoted(closed + "</")),
            only_last=text.rule(string, self._last, barred=rf"{quoted(closed + '<')} /[^\/]/"),
        )


class _Parameters:
    """Tells from one function's schema what type an argument's text stands for."""

    def __init__(self, schema: Schema) -> None:
        try:
            self._shapes = Shapes(schema)
            self._objects = self._shapes.of([self._shapes.root])
        except UnenforceableError:
            self._shapes = Shapes({})
            self._objects = self._shapes.of([])

    def lists(self, key: str) -> bool:
        return any(key in shape.listed for shape in self._objects)

    def kinds(self, key: str) -> set[str]:
        return {json_type(s.value) if s.kind == "const" else s.kind for s in self._of(key)}

    def typed(self, key: str, text: str) -> Any:
        """The value that `text` spells. Where it may be a string, only if that value is valid."""
        word, kinds = text.strip(), self.kinds(key)
        try:
            value = _PYTHON_WORDS[word] if word in _PYTHON_WORDS else load_json(text)
            if "string" not in kinds:
                return value
            # As a float, a version or a decimal such as 3.10 would lose digits.
            if isinstance(value, float) and _json(value) != text and kinds != set(TYPES):
                return text
            fits = any(self._admits(shape, value) for shape in self._of(key))
        except (MalformedError, UnenforceableError):
            return text
        return value if fits and word == text and not isinstance(value, str) else text

    def _admits(self, shape: Shape, value: Any) -> bool:
        if shape.kind == "const":
            return bool(value == shape.value and has_type(value, [json_type(shape.value)]))
        admits = self._shapes.validator.admits
        return has_type(value, [shape.kind]) and all(admits(part, value) for part in shape.parts)

    def _of(self, key: str) -> list[Shape]:
        objects = [shape for shape in self._objects if key in shape.listed] or self._objects
        try:
            found = [each for shape in objects for each in self._shapes.of(shape.member(key))]
        except UnenforceableError:
            found = []
        return found or Shapes({}).of([])


def _spellings(value: Any) -> list[str]:
    if isinstance(value, str):
        return [value]
    return (
        [_json(value), str(value)] if value is None or isinstance(value, bool) else [_json(value)]
    )


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
