"""Gemma 4's calls: JSON with bare keys, and strings between marker tokens with no escapes."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from .. import limits
from ..grammar.lark import ANY_TEXT, Lark, either, quoted
from ..grammar.raw_text import RawText
from ..grammar.schema_rules import JsonRules
from ..grammar.strings import StringRule
from ..schemas import Schema
from .base import NAME, Call, CallSink, InlineCallSyntax
from .cursor import Cursor, MalformedError, Sink, Steps, load_json

_OPEN, _CLOSE, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_KEY = re.compile("[^:,{}<\ud800-\udfff]*")
_BARE_KEY = r"/[^:,{}<\s]([^:,{}<]*[^:,{}<\s])?/"
_AFTER_STRING = (",", "}", "]")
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
            f"{quoted(name)} {_GemmaRules(lark, schema).whole()}" for name, schema in tools.items()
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
        text = yield from cursor.raw_text(
            _QUOTE, _AFTER_STRING, lambda part: preview(json.dumps(part, ensure_ascii=False)[1:-1])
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
    return key if key and _KEY.fullmatch(key) and key == key.strip() else _QUOTE + key + _QUOTE


def _in_order(keys: list[str]) -> list[str]:
    """The model was trained on sorted keys."""
    return sorted(keys, key=str.lower)


class _GemmaRules(JsonRules):
    """The rules for one function's schema, in Gemma's spelling."""

    def __init__(self, lark: Lark, schema: Schema) -> None:
        super().__init__(lark, schema)
        self.colon = '":"'
        self._quote = lark.exact(_QUOTE)

    def constants(self, values: list[Any]) -> str:
        lark = self.lark
        words = [json.dumps(value) for value in values if not isinstance(value, str)]
        # Gemma's own template writes null the Python way.
        words += ["None"] * ("null" in words)
        choices = [lark.terminal(either(map(quoted, words)))] if words else []
        if texts := [quoted(value) for value in values if isinstance(value, str)]:
            choices.append(self._quoted(either(texts)))
        return lark.rule(either(choices))

    def string(self, string: StringRule) -> str:
        return f"{self._quote} {RawText(self.lark, _QUOTE, _AFTER_STRING).rule(string)}"

    def key(self, key: str) -> str:
        bare = [quoted(key)] if _key(key) == key else []
        return self.lark.rule(either([*bare, self._quoted(quoted(key))]))

    def other_key(self, condition: str | None, listed: list[str]) -> str:
        if condition is not None:
            self.lark.intersection_before_token()
        body = f"({condition or ANY_TEXT})"
        body += f" & ~{either(map(quoted, listed))}" if listed else ""
        whole = f"{body} & ~({ANY_TEXT} {quoted(_QUOTE)} {ANY_TEXT})"
        bare = self.lark.terminal(f"{body} & {_BARE_KEY}")
        return self.lark.rule(either([bare, self._quoted(whole)]))

    def _quoted(self, body: str) -> str:
        if self.lark.token(_QUOTE) is None:
            return f"{self._quote} {self.lark.terminal(f'({body}) {self._quote}')}"
        return f"{self._quote} {self.lark.terminal(body)} {self._quote}"
