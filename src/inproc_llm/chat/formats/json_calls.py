"""Calls that are one JSON object with a name and arguments: Hermes, Llama 3, Mistral Nemo."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..grammar.lark import EMPTY, GAP, SPACE, Lark, either, quoted
from ..grammar.schema_rules import json_rule
from ..schemas import Schema
from .base import Call, CallSink, InlineCallSyntax
from .cursor import Cursor, MalformedError, Steps, load_json

_ARGUMENT_KEYS = ("arguments", "parameters")


@dataclass(frozen=True)
class TaggedJsonCalls(InlineCallSyntax):
    """`<tool_call>{"name": N, "arguments": {...}}</tool_call>`, repeated."""

    bare: bool = False
    opener = "<tool_call>"
    markers = ("<tool_call>", "</tool_call>")

    def read(self, cursor: Cursor, calls: CallSink) -> Steps[None]:
        yield from cursor.expect(self.opener)
        call = yield from _read_call_object(cursor, calls, needs_arguments=False)
        yield from cursor.space()
        if not (yield from cursor.sees(self.opener)):
            yield from cursor.expect_end("</tool_call>")
        calls.commit(*call)

    def rule(self, lark: Lark, tools: Mapping[str, Schema], *, parallel: bool) -> str:
        call_object = _call_object_rule(lark, tools, "arguments")
        call = f"{lark.text(self.opener)} {GAP} {call_object} {GAP} {lark.text('</tool_call>')}"
        tagged = lark.repeated(call, many=parallel)
        return either([tagged, lark.repeated(call_object, many=parallel)]) if self.bare else tagged

    def write(self, calls: Sequence[Call]) -> str:
        return "\n".join(f"<tool_call>\n{_call_object(call)}\n</tool_call>" for call in calls)


class BareJsonCalls(InlineCallSyntax):
    """`{"name": N, "parameters": {...}}` as the whole reply, perhaps after `<|python_tag|>`."""

    bare = True
    opener = "<|python_tag|>"
    markers = ("<|python_tag|>",)

    def read(self, cursor: Cursor, calls: CallSink) -> Steps[None]:
        yield from cursor.expect(self.opener)
        yield from read_bare(cursor, calls)

    def rule(self, lark: Lark, tools: Mapping[str, Schema], *, parallel: bool) -> str:
        call_object = _call_object_rule(lark, tools, "parameters")
        listed = lark.repeated(call_object, many=parallel, between=f'";"? {GAP}')
        return f"({lark.text(self.opener)})? {listed}"

    def write(self, calls: Sequence[Call]) -> str:
        return "; ".join(_call_object(call, "parameters") for call in calls)


class ListedJsonCalls(InlineCallSyntax):
    """`[TOOL_CALLS][{"name": N, "arguments": {...}, "id": I}, ...]`."""

    opener = "[TOOL_CALLS]"
    markers = ("[TOOL_CALLS]",)

    def read(self, cursor: Cursor, calls: CallSink) -> Steps[None]:
        yield from cursor.expect(self.opener, "[")
        while True:
            calls.commit(*(yield from _read_call_object(cursor, calls, needs_arguments=False)))
            yield from cursor.space()
            if not (yield from cursor.accept(",")):
                return (yield from cursor.expect_end("]"))

    def rule(self, lark: Lark, tools: Mapping[str, Schema], *, parallel: bool) -> str:
        call_id = rf'("," {SPACE} "\"id\":" {SPACE} /"[a-zA-Z0-9]{{9}}"/)?'
        call_object = _call_object_rule(lark, tools, "arguments", call_id)
        listed = lark.repeated(call_object, many=parallel, between=f'"," {SPACE}')
        return f'{lark.text(self.opener)} {SPACE} "[" {listed} "]"'

    def write(self, calls: Sequence[Call]) -> str:
        return f"[TOOL_CALLS][{', '.join(map(_call_object, calls))}]"


def read_bare(cursor: Cursor, calls: CallSink) -> Steps[None]:
    """Read JSON calls that have no marker. They count only if nothing else follows them."""
    found: list[Call] = []
    while not found or (yield from cursor.peek()):
        found.append((yield from _read_call_object(cursor, calls, needs_arguments=True)))
        yield from cursor.space()
        yield from cursor.accept(";", ",")
        yield from cursor.space()
    for call in found:
        calls.commit(*call)


def _read_call_object(cursor: Cursor, calls: CallSink, *, needs_arguments: bool) -> Steps[Call]:
    """Read one call's JSON object, with its keys in any order.

    The arguments are previewed as they arrive if the name came before them.
    """
    yield from cursor.expect("{")
    name = arguments = None
    previewed = False
    while True:
        key = yield from cursor.json()
        yield from cursor.expect(":")
        yield from cursor.space()
        if key in _ARGUMENT_KEYS and arguments is None:
            if isinstance(name, str) and (yield from cursor.sees('"')) is None:
                calls.begin(name)
                previewed = True
            arguments = yield from cursor.json(calls.preview if previewed else None)
        elif key == "name" and name is None:
            name = yield from cursor.json()
        elif key in ("id", "type"):
            yield from cursor.json()
        else:
            raise MalformedError
        yield from cursor.space()
        if not (yield from cursor.accept(",")):
            break
    yield from cursor.expect("}")
    if arguments is None and not needs_arguments:
        arguments = {}
    if isinstance(arguments, str):
        arguments = load_json(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise MalformedError
    if not previewed:
        calls.begin(name)
        calls.preview(json.dumps(arguments, ensure_ascii=False))
    return name, arguments


def _call_object_rule(lark: Lark, tools: Mapping[str, Schema], key: str, last: str = EMPTY) -> str:
    between = f'"," {SPACE} {quoted(json.dumps(key) + ":")} {SPACE}'
    named = (
        f"{quoted(json.dumps(name, ensure_ascii=False))} {between} {json_rule(lark, schema)}"
        for name, schema in tools.items()
    )
    return lark.rule(rf'"{{\"name\":" {SPACE} {either(named)} {last} "}}"')


def _call_object(call: Call, key: str = "arguments") -> str:
    return json.dumps({"name": call[0], key: call[1]}, ensure_ascii=False)
