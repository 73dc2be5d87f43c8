"""Rules for strings that have no escapes, and so may hold the marker that closes them.

Such a string ends at the first closing marker that is followed, after any blanks, by something
that can come after a string. `Cursor.raw_text` reads it by the same rule.
"""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass

from .lark import ANY_TEXT, Lark, either, quoted
from .strings import StringRule

_BLANKS = r"/[ \t\r\n]*/"
_SOME_BLANKS = r"/[ \t\r\n]+/"
_SOME_TEXT = "/(?s:.+)/"
# llguidance runs out of fuel if it has to count further while it looks for a closer.
_MOST_COUNTED = 128


@dataclass(frozen=True)
class RawText:
    """Strings that end in `closer` before one of `followers`, with `padding` before the closer."""

    lark: Lark
    closer: str
    followers: tuple[str, ...]
    padding: str = ""

    def rule(self, string: StringRule, follower: str = "", barred: str | None = None) -> str:
        """The string, its closer and `follower`. `barred` is a terminal that it cannot hold.

        The lexer looks one byte ahead, so only followers of one byte may be left to the caller.
        """
        lark = self.lark
        follows_as_text = follower and lark.token(follower) is None
        tail = f"{_BLANKS} {quoted(follower)}" if follows_as_text else ""
        after = f"{_SOME_BLANKS}? {lark.exact(follower)}" if follower and not tail else ""
        if lark.token(self.closer) is None:
            tail = _BLANKS if after else tail
            text = self._closed_by_text(string, tail, barred)
            return lark.rule(f"{text} {lark.exact(follower) if after else ''}")
        after = lark.terminal(tail) if tail else after
        return lark.rule(f"{self._closed_by_token(string)} {lark.exact(self.closer)} {after}")

    @property
    def _spelled(self) -> list[str]:
        return [quoted(text) for text in self.followers if self.lark.token(text) is None]

    def _closed_by_text(self, string: StringRule, tail: str, barred: str | None) -> str:
        lark = self.lark
        if _MOST_COUNTED < string.most < math.inf or string.least > _MOST_COUNTED:
            lark.loose.add(f"a length above {_MOST_COUNTED}")
            string = copy.copy(string)
            string.least, string.most = min(string.least, _MOST_COUNTED), math.inf
        ends = [f"{quoted(self.closer)} {_BLANKS} {text}" for text in self._spelled]
        clean = f" & ~({ANY_TEXT} {either(ends)} {ANY_TEXT})" if ends else ""
        bar = f" & ~({ANY_TEXT} {barred} {ANY_TEXT})" if barred and string.free else ""

        def closed(body: str, padding: str) -> str:
            text = f"(({body}){clean}) {quoted(padding + self.closer)}"
            return lark.terminal(f"(({text}){bar}) {tail}")

        if not string.free:
            return closed(string.terminal, self.padding)
        whole = closed(string.terminal, self.padding if string.least else "")
        if (token := lark.tokens_in_text(without=self.followers)) is None:
            return whole
        before = lark.terminal(_SOME_TEXT + clean + bar)
        return f"({whole} | ({before}? {token})+ {closed(ANY_TEXT, '')})"

    def _closed_by_token(self, string: StringRule) -> str:
        lark = self.lark
        if not string.free:
            if string.intersects:
                lark.intersection_before_token()
            return lark.terminal(f"({string.terminal}) {quoted(self.padding)}")
        token = lark.tokens_in_text(without=(self.closer,))
        piece = lark.rule(either([_SOME_TEXT, *([token] if token else [])]))
        # After a closer that is part of the string comes something that is no follower.
        ends = [_BLANKS, *(f"{_BLANKS} {text} {ANY_TEXT}" for text in self._spelled)]
        goes_on = [lark.terminal(f"{_SOME_TEXT} & ~{either(ends)}")]
        if other := lark.tokens_in_text(without=(self.closer, *self.followers)):
            goes_on.append(other)
        closer = lark.rule(f"{lark.exact(self.closer)} {_SOME_BLANKS}?")
        rest = f"{piece}* ({closer}+ {either(goes_on)} {piece}*)* {closer}*"
        if not string.least:
            return lark.rule(rest)
        return lark.rule(f"({piece} | {closer}+ {either(goes_on)}) {lark.rule(rest)} | {closer}+")
