"""A cursor over output that is still arriving.

Parsers are generators that read from a `Cursor` with `yield from`, and so look like parsers of
finished text. A step that needs more text than has come suspends until `push` or `close`. Nothing
is read twice, so parsing takes linear time, and no step decides before it can, so the result does
not depend on how the text was cut up.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Generator
from typing import Any, TypeAlias, TypeVar

from .. import limits
from ..tokenizer.detokenizer import Markers

T = TypeVar("T")
Steps: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_BLANKS = re.compile(r"[ \t\r\n]*")
_OUTSIDE_STRINGS = re.compile(r"[\w\s,:.+-]*")
_INSIDE_STRINGS = re.compile(r'[^"\\]*')


class MalformedError(Exception):
    """The text is not the call that it began as. It never leaves the parser."""


class Cursor:
    """A read position in a sample's output, with parsing steps that wait for more text.

    It holds folded text (see `Markers`), but takes literals and returns text in unfolded form.
    """

    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._text = ""
        self._place = 0
        self._record: list[str] | None = None
        self.closed = False
        self.cut_off = False

    def push(self, folded: str) -> None:
        self._text = self._text[self._place :] + folded
        self._place = 0

    def close(self, *, cut_off: bool) -> None:
        self.closed, self.cut_off = True, cut_off

    @property
    def unread(self) -> str:
        """Folded text that has come, and that no step has taken yet."""
        return self._text[self._place :]

    @property
    def recorded(self) -> str:
        """Folded text taken since `record`."""
        return "".join(self._record or ())

    def record(self) -> None:
        self._record = []

    def stop_recording(self) -> str:
        raw, self._record = self._markers.unfold(self.recorded), None
        return raw

    def peek(self) -> Steps[str]:
        """The next character, folded, or "" at the end."""
        while self._place == len(self._text) and not self.closed:
            yield
        return self._text[self._place : self._place + 1]

    def sees(self, *literals: str) -> Steps[str | None]:
        """The first of `literals` that comes next, without taking it."""
        for literal in literals:
            folded = self._markers.fold(literal)
            while not self._text.startswith(folded, self._place):
                waiting = len(self._text) - self._place < len(folded) and not self.closed
                if not waiting or not folded.startswith(self.unread):
                    break
                yield
            else:
                return literal
        return None

    def accept(self, *literals: str) -> Steps[str | None]:
        found = yield from self.sees(*literals)
        if found is not None:
            self._take(len(self._markers.fold(found)))
        return found

    def expect(self, *literals: str) -> Steps[None]:
        """Take `literals` in a row, with any whitespace before each."""
        for literal in literals:
            if not literal.isspace():
                yield from self.space()
                if (yield from self.accept(literal)) is None:
                    raise MalformedError

    def expect_end(self, *literals: str) -> Steps[None]:
        """As `expect`, for a call's last markers, which a model that ends its turn may omit."""
        for literal in literals:
            yield from self.space()
            if (yield from self.peek()) or self.cut_off:
                yield from self.expect(literal)

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Steps[str]:
        """Take the longest run that `characters`, a starred class, matches."""
        parts = []
        while True:
            found = characters.match(self._text, self._place)
            parts.append(self._take(len(found[0]) if found else 0))
            if sink is not None:
                sink(parts[-1])
            if self._place < len(self._text) or self.closed:
                return "".join(parts)
            yield

    def space(self) -> Steps[str]:
        return self.run(_SPACE)

    def until(self, literals: tuple[str, ...], sink: Sink) -> Steps[str | None]:
        """Pass text to `sink` up to one of `literals`, and return that one untaken."""
        string_matcher = self._markers.string_matcher(literals)
        while True:
            found = string_matcher.find(self._text, self._place)
            if found is not None:
                end = found[0]
            else:
                last = len(self._text)
                end = (
                    last if self.closed else string_matcher.undecided_from(self._text, self._place)
                )
            if end > self._place:
                sink(self._take(end - self._place))
            if found is not None:
                return self._markers.unfold(found[1])
            if self.closed:
                return None
            yield

    def text_before(self, *closers: str, sink: Sink | None = None) -> Steps[str]:
        """Take text and the closer after it, which has to come."""
        parts: list[str] = []
        if (yield from self.until(closers, _tee(parts, sink))) is None:
            raise MalformedError
        yield from self.accept(*closers)
        return "".join(parts)

    def raw_text(
        self, closer: str, followers: tuple[str, ...], sink: Sink | None = None, padding: str = ""
    ) -> Steps[str]:
        """Take a string that has no escapes, and its closer with any `padding` before that.

        A closer is part of the string unless one of `followers` comes next, after any blanks.
        """
        parts: list[str] = []
        keep = _tee(parts, sink)
        padded = ""
        while True:
            found = yield from self.until((padding + closer, closer), keep)
            if found is None:
                raise MalformedError
            yield from self.accept(found)
            blanks = yield from self.run(_BLANKS)
            if (yield from self.sees(*followers)):
                return "".join(parts)
            # The blanks may end in the padding of the next closer.
            again = blanks.endswith(padding) and (yield from self.sees(closer))
            keep(padded + found + (blanks.removesuffix(padding) if again else blanks))
            padded = padding if again else ""

    def json(self, sink: Sink | None = None) -> Steps[Any]:
        """Take a JSON object, array or string, and pass its text to `sink` as it comes."""
        parts: list[str] = []
        keep = _tee(parts, sink)
        yield from self.space()
        depth = 0
        while True:
            character = yield from self.peek()
            if not character or character not in ('{["]}' if depth else '{["'):
                raise MalformedError
            keep(self._take(1))
            if character == '"':
                yield from self._rest_of_string(keep)
            else:
                depth += 1 if character in "{[" else -1
            if depth == 0:
                return load_json("".join(parts))
            if depth > limits.MAX_NESTING:
                raise MalformedError
            yield from self.run(_OUTSIDE_STRINGS, keep)

    def _rest_of_string(self, keep: Sink) -> Steps[None]:
        while True:
            yield from self.run(_INSIDE_STRINGS, keep)
            character = self._take(1)
            keep(character)
            if character == '"':
                return
            if not (yield from self.peek()):
                raise MalformedError
            keep(self._take(1))

    def _take(self, count: int) -> str:
        taken = self._text[self._place : self._place + count]
        self._place += len(taken)
        if self._record is not None:
            self._record.append(taken)
        return self._markers.unfold(taken)


def load_json(text: str) -> Any:
    """JSON, forgiving the raw newlines that models put in strings, and nothing else."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        value = json.loads(text, strict=False, parse_constant=refuse)
        if "\\u" in text:
            # An escape can spell half a character, which could not go back into a prompt.
            json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        raise MalformedError from None
    return value


def _tee(parts: list[str], sink: Sink | None) -> Sink:
    def keep(text: str) -> None:
        parts.append(text)
        if sink is not None and text:
            sink(text)

    return keep
