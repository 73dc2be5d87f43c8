"""Harmony, gpt-oss's format: messages whose header names a channel and perhaps a recipient."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..grammar.lark import SPACE, Lark, either, quoted
from ..grammar.schema_rules import json_rule
from ..schemas import Schema
from .base import NAME, Call, CallSink, CallSyntax
from .cursor import Cursor, Steps

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)
ENDINGS = (END, CALL, RETURN)
NEXT_MESSAGE = START + "assistant"
ANALYSIS = f"{CHANNEL}analysis{MESSAGE}"
FINAL = f"{CHANNEL}final{MESSAGE}"

_WORD = re.compile("[^\\s<\ud800-\udfff]*")


@dataclass
class Header:
    channel: str = ""
    recipient: str = ""
    loose_text: str = ""
    """Whitespace taken in search of a header, where the model wrote none."""


def read_header(cursor: Cursor) -> Steps[Header]:
    """Read a header's parts in any order, up to its message or to text that is no such part."""
    header = Header()
    marked = False
    while True:
        space = yield from cursor.space()
        # Words count as parts of a header only once it has begun.
        words = ("json", "code") if header.recipient else ()
        part = yield from cursor.accept(MESSAGE, START, CHANNEL, CONSTRAIN, "to=", *words)
        if part is None or part == MESSAGE:
            header.loose_text = space if part is None and not marked else ""
            return header
        marked = True
        if part in words:
            continue
        word = yield from cursor.run(NAME if part == "to=" else _WORD)
        if part == CHANNEL:
            header.channel = header.channel or word
        elif part == "to=" and word != "assistant":
            header.recipient = header.recipient or word


def call_header(name: str) -> str:
    return f"{CHANNEL}commentary to=functions.{name} {CONSTRAIN}json{MESSAGE}"


def read_arguments(cursor: Cursor, calls: CallSink, recipient: str) -> Steps[None]:
    name = recipient.removeprefix("functions.")
    calls.begin(name)
    arguments = yield from cursor.json(calls.preview)
    yield from cursor.space()
    if not (yield from cursor.sees(*ENDINGS, START, CHANNEL)):
        yield from cursor.expect_end(CALL)
    calls.commit(name, arguments)


def final_header_rule(lark: Lark) -> str:
    kind = f"({SPACE} {lark.text(CONSTRAIN, 'json')})?"
    return f"{lark.text(CHANNEL, 'final')} {kind} {lark.text(MESSAGE)}"


class HarmonyCalls(CallSyntax):
    """`<|channel|>commentary to=functions.N <|constrain|>json<|message|>{...}<|call|>`.

    `<|call|>` ends the turn, so there is one call in each. A call is a whole message, which the
    parser reads with `read_header` and `read_arguments`.
    """

    opener = CHANNEL
    markers = MARKERS

    def rule(self, lark: Lark, tools: Mapping[str, Schema], *, parallel: bool) -> str:
        rest = f"{SPACE} {lark.text(CONSTRAIN, 'json', MESSAGE)}"
        named = either(f"{quoted(name)} {rest} {json_rule(lark, tools[name])}" for name in tools)
        return f"{lark.text(CHANNEL, 'commentary to=functions.')} {named} {lark.text(CALL)}"

    def write(self, calls: Sequence[Call]) -> str:
        return NEXT_MESSAGE.join(
            call_header(name) + json.dumps(arguments, ensure_ascii=False) + CALL
            for name, arguments in calls
        )
