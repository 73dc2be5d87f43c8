"""Calls that are a name and a JSON object between markers: Mistral, Kimi K2, DeepSeek."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..grammar.lark import GAP, Lark, either, quoted
from ..grammar.schema_rules import json_rule
from ..schemas import Schema
from .base import NAME, Call, CallSink, InlineCallSyntax
from .cursor import Cursor, Steps

_NUMBER = re.compile(r"[:\d]*")


@dataclass(frozen=True)
class NamedJson(InlineCallSyntax):
    """A call is `head`, the name, `middle`, the arguments, `tail`. A `section` holds them all."""

    head: tuple[str, ...]
    middle: tuple[str, ...]
    tail: tuple[str, ...] = ()
    section: tuple[str, ...] = ()
    numbered: bool = False
    """Whether the name is followed by a colon and the call's number."""

    @property
    def opener(self) -> str:
        return (*self.section, *self.head)[0]

    @property
    def markers(self) -> tuple[str, ...]:
        literals = (*self.section, *self.head, *self.middle, *self.tail)
        return tuple(literal for literal in literals if literal[0] in "<[")

    def read(self, cursor: Cursor, calls: CallSink) -> Steps[None]:
        yield from cursor.expect(*self.section[:1])
        while True:
            yield from cursor.expect(*self.head)
            yield from cursor.space()
            name = yield from cursor.run(NAME)
            if self.numbered:
                yield from cursor.run(_NUMBER)
            yield from cursor.expect(*self.middle)
            calls.begin(name)
            arguments = yield from cursor.json(calls.preview)
            yield from cursor.expect_end(*self.tail)
            calls.commit(name, arguments)
            if not self.section:
                return
            yield from cursor.space()
            if not (yield from cursor.sees(self.head[0])):
                return (yield from cursor.expect_end(self.section[1]))

    def rule(self, lark: Lark, tools: Mapping[str, Schema], *, parallel: bool) -> str:
        middle = ("/:[0-9]{1,5}/ " if self.numbered else "") + lark.text(*self.middle)
        named = either(f"{quoted(name)} {middle} {json_rule(lark, tools[name])}" for name in tools)
        call = f"{lark.text(*self.head)} {named} {lark.text(*self.tail)}"
        listed = lark.repeated(call, many=parallel)
        if not self.section:
            return listed
        return f"{lark.text(self.section[0])} {GAP} {listed} {GAP} {lark.text(self.section[1])}"

    def write(self, calls: Sequence[Call]) -> str:
        parts = [*self.section[:1]]
        for number, (name, arguments) in enumerate(calls):
            parts += [*self.head, f"{name}:{number}" if self.numbered else name, *self.middle]
            parts += [json.dumps(arguments, ensure_ascii=False), *self.tail]
        return "".join([*parts, *self.section[1:]])
