"""Decoded output to reasoning, answer and calls, as it arrives. It never raises or loses text."""

from __future__ import annotations

import enum
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...results import ToolCall, ToolCallFragment
from ..formats import harmony
from ..formats.base import ChatFormat, InlineCallSyntax, Thinking
from ..formats.cursor import Cursor, MalformedError, Steps
from ..formats.json_calls import read_bare
from ..prompt import ParsedDelta
from ..schemas import Schema
from ..tokenizer.detokenizer import Markers


class Phase(enum.Enum):
    """Where in the output the next token falls."""

    OPENING = enum.auto()
    """Nothing has begun: reasoning, an answer or a call may."""
    REASONING = enum.auto()
    AFTER_REASONING = enum.auto()
    ANSWER = enum.auto()


@dataclass(frozen=True)
class OutputLayout:
    """What one request's output may hold."""

    format: ChatFormat
    markers: Markers
    start: Phase
    prompt: Sequence[int] = ()
    tools: Mapping[str, Schema] = field(default_factory=dict)
    parallel: bool = True
    """Whether several calls are allowed. If not, a second call is read as text.

    A grammar prevents a second call in the answer, but not inside the reasoning.
    """
    bound: bool = False
    """A constraint binds the answer, so once it has begun nothing in it is a marker."""
    trims_answer: bool = True
    """Whether whitespace between the reasoning and the answer is dropped."""
    continues: bool = False
    """The output goes on from the caller's own words, so its first whitespace counts."""


class Parser:
    """An incremental parser of one sample's output into reasoning, answer and tool calls.

    It collects its results in `delta`, which the caller replaces once it has read it.
    """

    def __init__(self, layout: OutputLayout) -> None:
        self.delta = ParsedDelta()
        self.phase = layout.start
        self.cursor = Cursor(layout.markers)
        self.blocks = 0
        """How many times the model has begun to write calls."""
        self.in_call = False
        self._layout = layout
        self._call_header = ""
        self._committed = self._previewed = 0
        self._held_space = ""
        self._has_text = self._call_is_last = False
        self._steps = self._messages() if layout.format.channels else self._turn()
        next(self._steps, None)

    def push(self, folded: str) -> None:
        self.cursor.push(folded)
        next(self._steps, None)

    def close(self, *, cut_off: bool) -> None:
        self.cursor.close(cut_off=cut_off)
        next(self._steps, None)

    @property
    def call_text(self) -> str:
        """The folded text of the calls in progress, in the form that their grammar has."""
        return self._call_header + self.cursor.recorded + self.cursor.unread

    # The `CallSink` methods, which the call syntaxes report to.

    def begin(self, name: str) -> Schema:
        if name not in self._layout.tools or (self._previewed and not self._layout.parallel):
            raise MalformedError
        self._enter_call()
        self.delta.fragments.append(ToolCallFragment(self._previewed, name, ""))
        self._previewed += 1
        return self._layout.tools[name]

    def preview(self, arguments: str) -> None:
        self.delta.fragments.append(ToolCallFragment(self._previewed - 1, None, arguments))

    def commit(self, name: str, arguments: Any) -> None:
        if not isinstance(arguments, dict):
            raise MalformedError
        # The id is a hash, so equal runs give equal replies, and each turn of a chat gets new ids.
        seed = ascii((self._layout.prompt, self._committed, name, arguments))
        call_id = "call_" + hashlib.blake2b(seed.encode(), digest_size=12).hexdigest()
        self.delta.tool_calls.append(ToolCall(call_id, name, arguments))
        self._committed += 1
        self._call_is_last = True
        self.cursor.record()

    # A turn of reasoning, then text and calls.

    def _turn(self) -> Steps[None]:
        layout, cursor = self._layout, self.cursor
        thinking = layout.format.thinking
        space = from_calls_on = ""
        if thinking is not None and self.phase is Phase.OPENING:
            space = yield from cursor.space()
            if (yield from cursor.accept(thinking.open)):
                self.phase = Phase.REASONING
                yield from cursor.accept(thinking.label)
        if thinking is not None and self.phase is Phase.REASONING:
            from_calls_on = yield from self._reasoning(thinking)
            space = ""
        if self.phase is Phase.AFTER_REASONING and layout.trims_answer:
            gap = yield from cursor.space()
            indentation = gap.rpartition("\n")[2] if "\n" in gap else ""
            space = gap.lstrip("\n") if layout.bound else indentation
        if from_calls_on:
            self._settle_reasoning(from_calls_on, answered=bool((yield from cursor.peek())))
        if layout.tools:
            yield from self._answer_with_calls(space)
        else:
            self.phase = Phase.ANSWER
            self._text(space)
            yield from cursor.until((), self._text)

    def _reasoning(self, thinking: Thinking) -> Steps[str]:
        """Read the reasoning. Text from a call marker on is not reported, but returned folded."""
        cursor = self.cursor
        if not self._layout.continues:
            yield from cursor.space()
        openers = (self._layout.format.calls.opener,) if self._layout.tools else ()
        sink = self._trimmed(self._thought)
        found = yield from cursor.until((thinking.close, *openers), sink)
        rest = ""
        if found in openers:
            cursor.record()
            yield from cursor.until((thinking.close,), len)
            rest = self._held_space + cursor.recorded
            cursor.stop_recording()
        self._held_space = ""
        if (yield from cursor.accept(thinking.close)):
            self.phase = Phase.AFTER_REASONING
        return rest

    def _settle_reasoning(self, folded: str, *, answered: bool) -> None:
        """A call inside the reasoning counts if the model then ends its turn without an answer."""
        if answered or self.cursor.cut_off:
            return self._thought(self._layout.markers.unfold(folded).rstrip())
        inner = Parser(replace(self._layout, start=Phase.ANSWER, bound=False))
        inner.push(folded)
        inner.close(cut_off=False)
        self._thought(inner.delta.text.rstrip())
        self.delta.tool_calls += inner.delta.tool_calls
        self.delta.fragments += inner.delta.fragments
        return None

    def _answer_with_calls(self, space: str) -> Steps[None]:
        cursor, syntax = self.cursor, self._layout.format.calls
        assert isinstance(syntax, InlineCallSyntax)
        text = self._trimmed(self._text)
        text(space + (yield from cursor.space()))
        self.phase = Phase.ANSWER
        if syntax.bare and (yield from cursor.sees("{")):
            yield from self._calls(read_bare(cursor, self), text)
        if self._layout.bound and not (yield from cursor.sees(syntax.opener)):
            self._text("" if self._call_is_last else self._held_space)
            yield from cursor.until((), self._text)
            return
        while (yield from cursor.until((syntax.opener,), text)):
            self._enter_call()
            if (yield from self._calls(syntax.read(cursor, self), text)):
                # Whitespace around calls is layout, unless it parts two pieces of text.
                space = yield from cursor.space()
                self._held_space = (self._held_space or space) if self._has_text else ""
        self._text("" if self._call_is_last else self._held_space)

    def _calls(self, reading: Steps[None], text: Callable[[str], None]) -> Steps[bool]:
        """Run `reading`, and return whether its calls were valid. A broken call becomes text."""
        self.cursor.record()
        try:
            yield from reading
        except MalformedError:
            text(self.cursor.stop_recording())
            return False
        finally:
            self.in_call = False
            self._previewed = self._committed
        self.cursor.stop_recording()
        return True

    # Harmony's messages.

    def _messages(self) -> Steps[None]:
        cursor = self.cursor
        resumed = {Phase.REASONING: "analysis", Phase.ANSWER: "final"}.get(self.phase)
        header = harmony.Header(resumed) if resumed else None
        written: set[Phase] = set()
        while header is not None or (yield from cursor.peek()):
            cursor.record()
            header = header or (yield from harmony.read_header(cursor))
            raw_header = cursor.stop_recording().removeprefix(harmony.NEXT_MESSAGE)
            if header.recipient:
                header = yield from self._call_message(header, raw_header)
            if header is not None:
                yield from self._message_body(header, written)
            while (yield from cursor.accept(*harmony.ENDINGS)):
                yield from cursor.space()
            header = None

    def _call_message(self, header: harmony.Header, raw: str) -> Steps[harmony.Header | None]:
        """Read a call's message. If the call is broken, return a header that makes it text."""
        self.phase = Phase.ANSWER if self.phase is Phase.REASONING else self.phase
        name = header.recipient.removeprefix("functions.")
        if name in self._layout.tools:
            self._call_header = self._layout.markers.fold(harmony.call_header(name))
        broken: list[str] = []
        reading = harmony.read_arguments(self.cursor, self, header.recipient)
        if (yield from self._calls(reading, broken.append)):
            return None
        return harmony.Header(loose_text=raw + "".join(broken))

    def _message_body(self, header: harmony.Header, written: set[Phase]) -> Steps[None]:
        is_reasoning = header.channel.startswith("analysis")
        self.phase = phase = Phase.REASONING if is_reasoning else Phase.ANSWER
        sink = self._thought if is_reasoning else self._text
        separator = "\n\n" if phase in written else ""

        def add(text: str) -> None:
            nonlocal separator
            if text:
                sink(separator + text)
                separator = ""
                written.add(phase)

        add(header.loose_text)
        # A new header also ends a message whose end marker is missing.
        ends: tuple[str, ...] = (*harmony.ENDINGS, harmony.START, harmony.CHANNEL)
        if self._layout.bound and not is_reasoning:
            ends = tuple(end for end in ends if self._layout.markers.fold(end) != end)
        yield from self.cursor.until(ends, add)
        self.phase = Phase.AFTER_REASONING

    def _enter_call(self) -> None:
        self.blocks += not self.in_call
        self.in_call = True

    def _trimmed(self, sink: Callable[[str], None]) -> Callable[[str], None]:
        """Withhold trailing whitespace, which is layout if a marker follows."""

        def add(text: str) -> None:
            if body := text.rstrip():
                sink(self._held_space + body)
                self._held_space = ""
            self._held_space += text[len(body) :]

        return add

    def _text(self, text: str) -> None:
        if text:
            self.delta.text += text
            self._has_text, self._call_is_last = True, False

    def _thought(self, text: str) -> None:
        self.delta.reasoning += text
