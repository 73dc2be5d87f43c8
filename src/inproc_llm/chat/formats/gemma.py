"""Gemma 4's calls: JSON with bare keys, and strings between marker tokens with no escapes."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from .. import limits
from ..grammar.lark import Lark, UnenforceableError, either, quoted
from ..grammar.schema_rules import Values
from ..schemas import Schema
from .base import NAME, Call, CallSink, InlineCallSyntax
from .cursor import Cursor, MalformedError, Sink, Steps, load_json

_OPEN, _CLOSE, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_KEY = re.compile("[^:,{}<\ud800-\udfff]*")
_SCALAR = re.compile(r"[\w.+-]*")


class GemmaCalls(InlineCallSyntax):
    """`<|tool_call>call:N{city:<|"|>Oslo<|"|>,days:2}<tool_call|>`, repeated."""

    opener = _OPEN
    markers = (_OPEN, _CLOSE, _QUOTE)

    def read(self, cursor: Cursor, calls: CallSink) -> Steps[None]:
        yield from cursor.expect(_OPEN, "call:")
        name = yield from cursor.run(NAME)
        calls.begin(name)
        arguments = yield from _read_value(cursor, calls.preview, 0)
        yield from cursor.expect_end(_CLOSE)
        calls.commit(name, arguments)

    def rule(self, lark: Lark, tools: Mapping[str, Schema], *, parallel: bool) -> str:
        named = either(
            f"{quoted(name)} {_ValueRules(Values(lark, schema)).arguments()}"
            for name, schema in tools.items()
        )
        call = f"{lark.text(_OPEN, 'call:')} {named} {lark.text(_CLOSE)}"
        return lark.repeated(call, many=parallel)

    def write(self, calls: Sequence[Call]) -> str:
        return "".join(f"{_OPEN}call:{name}{_written(value)}{_CLOSE}" for name, value in calls)


def _read_value(cursor: Cursor, preview: Sink, depth: int) -> Steps[Any]:
    """Read a value, and pass it on as JSON text."""
    yield from cursor.space()
    opening = yield from cursor.accept(_QUOTE, "{", "[")
    if opening is None:
        word = yield from cursor.run(_SCALAR)
        value = load_json("null" if word == "None" else word)
        preview(json.dumps(value))
        return value
    if opening == _QUOTE:
        preview('"')
        text = yield from cursor.text_before(
            _QUOTE, sink=lambda part: preview(json.dumps(part, ensure_ascii=False)[1:-1])
        )
        preview('"')
        return text
    if depth >= limits.MAX_NESTING:
        raise MalformedError
    closing = "}" if opening == "{" else "]"
    keys: list[str] = []
    members: list[Any] = []
    preview(opening)
    yield from cursor.space()
    while not (yield from cursor.accept(closing)):
        if members:
            yield from cursor.expect(",")
            preview(", ")
        if opening == "{":
            keys.append((yield from _read_key(cursor)))
            preview(json.dumps(keys[-1], ensure_ascii=False) + ": ")
        members.append((yield from _read_value(cursor, preview, depth + 1)))
        yield from cursor.space()
    preview(closing)
    return dict(zip(keys, members, strict=True)) if opening == "{" else members


def _read_key(cursor: Cursor) -> Steps[str]:
    yield from cursor.space()
    if (yield from cursor.accept(_QUOTE)):
        key = yield from cursor.text_before(_QUOTE)
    else:
        key = (yield from cursor.run(_KEY)).strip()
    yield from cursor.expect(":")
    return key


def _written(value: Any) -> str:
    if isinstance(value, str):
        return _QUOTE + value + _QUOTE
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{_key(k)}:{_written(value[k])}" for k in _in_order([*value])) + "}"
    return json.dumps(value)


def _key(key: str) -> str:
    return key if _KEY.fullmatch(key) and key == key.strip() else _QUOTE + key + _QUOTE


def _in_order(keys: list[str]) -> list[str]:
    """The model was trained on sorted keys."""
    return sorted(keys, key=str.lower)


class _ValueRules:
    """A rule for each part of one function's schema."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._lark = values.lark
        self._known: dict[str, str] = {}

    def arguments(self) -> str:
        return self._value(self._values.root)

    def _value(self, schema: Any) -> str:
        # A schema that is met again, as a recursive one is, reuses its rule.
        key = json.dumps(schema)
        if key not in self._known:
            name = self._known[key] = self._lark.reserve()
            choices = [self._branch(branch) for branch in self._values.branches(schema)]
            if not choices:
                raise UnenforceableError("a parameter admits no value")
            self._lark.define(name, either(choices))
        return self._known[key]

    def _branch(self, schema: Schema) -> str:
        if "const" in schema:
            return self._lark.exact(_written(schema["const"]))
        if schema["type"] == "string":
            body = self._values.string(schema)
            return f"{self._lark.text(_QUOTE)} {self._lark.text_until(_QUOTE, body)}"
        if schema["type"] == "array":
            items = self._values.items(schema, self._value(schema.get("items", True)), '","')
            return f'"[" {items} "]"'
        if schema["type"] == "object":
            if any(_key(key) != key for key in schema.get("properties", {})):
                raise UnenforceableError("this model's calls cannot hold keys with : , { } or <")
            members = self._values.members(schema, self._member, '","', _in_order)
            return f'"{{" {members} "}}"'
        return self._values.json(schema)

    def _member(self, key: str, schema: Any) -> str:
        return f'{key} ":" {self._value(schema)}'
