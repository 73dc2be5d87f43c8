"""Calls whose arguments are untyped text between tags: Qwen's XML, GLM."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..grammar.lark import GAP, Lark, UnenforceableError, either, quoted
from ..grammar.schema_rules import Values
from ..schemas import Schema, follow, json_type, types_of
from .base import NAME, Call, CallSink, InlineCallSyntax
from .cursor import Cursor, MalformedError, Steps, load_json

# Qwen's templates write these the Python way.
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_CONSTANTS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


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
        parameters = calls.begin(name)
        calls.preview("{")
        arguments: dict[str, Any] = {}
        while (yield from cursor.accept(self.key[0])):
            key = (yield from cursor.text_before(self.key[1])).strip()
            yield from cursor.expect(*self.before_value)
            calls.preview(f"{', ' if arguments else ''}{_json(key)}: ")
            arguments[key] = yield from self._read_value(cursor, calls, _types(parameters, key))
            yield from cursor.space()
        # Arguments have no end of their own, so the first closing tag has to be there.
        yield from cursor.expect(self.tail[0])
        yield from cursor.expect_end(*self.tail[1:])
        calls.preview("}")
        calls.commit(name, arguments)

    def _read_value(self, cursor: Cursor, calls: CallSink, types: set[str] | None) -> Steps[Any]:
        yield from cursor.accept(self.padding)
        closers = (self.padding + self.after_value, self.after_value)
        if types != {"string"}:
            value = _typed((yield from cursor.text_before(*closers)), types)
            calls.preview(_json(value))
            return value
        calls.preview('"')
        text = yield from cursor.text_before(
            *closers, sink=lambda part: calls.preview(_json(part)[1:-1])
        )
        calls.preview('"')
        return text

    def rule(self, lark: Lark, tools: Mapping[str, Schema], *, parallel: bool) -> str:
        after_name = lark.text(*self.after_name)
        named = either(
            f"{quoted(name)} {after_name} {self._arguments_rule(Values(lark, schema))}"
            for name, schema in tools.items()
        )
        call = f"{lark.text(*self.head)} {named} {lark.text(*self.tail)}"
        return lark.repeated(call, many=parallel)

    def _arguments_rule(self, values: Values) -> str:
        lark = values.lark

        def member(key: str, schema: Any) -> str:
            before = f"{lark.text(self.key[1], *self.before_value)} {quoted(self.padding)}"
            return (
                f"{lark.text(self.key[0])} {key} {before} {self._value_rule(values, schema)} {GAP}"
            )

        objects = values.branches(values.root)
        return either(values.members(branch, member) for branch in objects)

    def _value_rule(self, values: Values, schema: Any) -> str:
        lark = values.lark
        closer = lark.exact(self.padding + self.after_value)
        choices = []
        for branch in values.branches(schema):
            if branch.get("type") == "string":
                body = values.string(branch)
                text = lark.text_until(self.after_value, body, self.padding)
                if body is None:
                    return text  # Any other value is some text too.
                choices.append(text)
                continue
            constants = [branch["const"]] if "const" in branch else _CONSTANTS.get(branch["type"])
            if constants:
                words = [word for value in constants for word in _spellings(value)]
                choices.append(f"{either(map(quoted, words))} {closer}")
            else:
                choices.append(f"{values.json(branch)} {closer}")
        if not choices:
            raise UnenforceableError("a parameter admits no value")
        return either(choices)

    def write(self, calls: Sequence[Call]) -> str:
        written = []
        for name, arguments in calls:
            parts = [*self.head, name, *self.after_name]
            for key, value in arguments.items():
                parts += [self.key[0], key, self.key[1], *self.before_value, self.padding]
                parts += [_spellings(value)[0], self.padding, self.after_value, self.padding]
            written.append("".join([*parts, *self.tail]))
        return self.padding.join(written)


def _types(parameters: Schema, key: str) -> set[str] | None:
    schema = follow(parameters.get("$ref"), parameters) or parameters
    listed = schema.get("properties")
    found = listed.get(key) if isinstance(listed, dict) else None
    return types_of(schema.get("additionalProperties") if found is None else found, parameters)


def _typed(text: str, types: set[str] | None) -> Any:
    """Convert an argument's text to a value of one of `types`, or else keep it as a string."""
    try:
        value = _PYTHON_WORDS[text.strip()] if text.strip() in _PYTHON_WORDS else load_json(text)
    except MalformedError:
        return text
    may_be_text = types is None or "string" in types
    fits = not isinstance(value, str) and (types is None or json_type(value) in types)
    return text if may_be_text and not fits else value


def _spellings(value: Any) -> list[str]:
    if isinstance(value, str):
        return [value]
    return (
        [_json(value), str(value)] if value is None or isinstance(value, bool) else [_json(value)]
    )


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
