"""Terminals for the strings that a schema's lengths, patterns and formats admit."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from .lark import ANY_TEXT, either, fault_of, json_value, quoted
from .shapes import Shape

_YEAR = r"(000[1-9]|00[1-9]\d|0[1-9]\d\d|[1-9]\d{3})"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?"
_OFFSET = r"([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_SECONDS = r"\d{1,9}(\.\d{1,9})?S"
_HOURS = rf"T(\d{{1,6}}H(\d{{1,6}}M)?({_SECONDS})?|\d{{1,6}}M({_SECONDS})?|{_SECONDS})"
_DAYS = r"(\d{1,6}Y(\d{1,6}M)?(\d{1,8}D)?|\d{1,6}M(\d{1,8}D)?|\d{1,8}D)"
_HEX = "[0-9a-fA-F]"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_IN_URI = rf"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})"


def _ipv6() -> str:
    group = f"{_HEX}{{1,4}}"
    forms = [f"({group}:){{7}}{group}", f"({group}:){{6}}{_IPV4}"]
    for before in range(8):
        head, room = ":".join([group] * before), 7 - before
        tails = [f"({group}:){{0,{room - 1}}}{group}"] if room else []
        tails += [f"({group}:){{0,{room - 2}}}{_IPV4}"] if room > 1 else []
        forms.append(f"{head}::({'|'.join(tails)})?" if tails else f"{head}::")
    return "|".join(forms)


# Any other format is an annotation. An offset is optional, since Pydantic gives local times these
# same formats; `typed_schema` names the kinds that must have one, or must not.
_FORMATS = {
    "date": _DATE,
    "time": f"{_CLOCK}{_OFFSET}?",
    "date-time": f"{_DATE}[Tt]{_CLOCK}{_OFFSET}?",
    "naive-date-time": f"{_DATE}[Tt]{_CLOCK}",
    "aware-date-time": f"{_DATE}[Tt]{_CLOCK}{_OFFSET}",
    "duration": rf"-?P(\d{{1,6}}W|{_DAYS}({_HOURS})?|{_HOURS})",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:(//\[({_ipv6()})\])?{_IN_URI}*(#{_IN_URI}*)?",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{
        f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for n in range(1, 9)
    },
}
_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.S)
_LOOKS = ("(?=", "(?!", "(?<=", "(?<!")


class StringRule:
    """What one string must be, as conditions on its text, without quotes or escapes."""

    def __init__(self, shape: Shape) -> None:
        self.least, self.most = shape.span("Length")
        self.formats = [_FORMATS[name] for name in shape.each("format") if name in _FORMATS]
        self.patterns: list[str] = []
        """The patterns without their look-around, which llguidance lacks."""
        self.looks: list[str] = []
        """Terminals for the look-ahead at the patterns' starts."""
        self.words: list[str] = []
        """Texts that are admitted whatever the conditions say."""
        self.exact = True
        for pattern in shape.each("pattern"):
            self._add(pattern)
        if self.formats and self.patterns and not self.possible:
            # A pattern such as 09:30 beside the format "time" is what the author meant.
            self.formats = []

    @property
    def only_length(self) -> bool:
        return not (self.formats or self.patterns)

    @property
    def free(self) -> bool:
        """Whether any text will do, or any but the empty one."""
        return self.only_length and self.least <= 1 and self.most == math.inf

    @property
    def count(self) -> str:
        return f"{{{self.least},{'' if self.most == math.inf else self.most}}}"

    @property
    def _conditions(self) -> list[str]:
        conditions = [*map(_regex, self.formats), *map(search, self.patterns), *self.looks]
        if self.least or self.most < math.inf or not conditions:
            conditions.append(f"/(?s:.{self.count})/")
        return conditions

    @property
    def intersects(self) -> bool:
        return len(self._conditions) > 1

    @property
    def terminal(self) -> str:
        met = " & ".join(f"({condition})" for condition in self._conditions)
        return f"({met} | {either(map(quoted, self.words))})" if self.words else met

    @property
    def open_ended(self) -> bool:
        """Whether the text may begin with anything."""
        return not self.formats and not any(pattern[:1] == "^" for pattern in self.patterns)

    @property
    def possible(self) -> bool:
        if self.least > self.most:
            return False
        patterns = [*(f"^(?:{format_})$" for format_ in self.formats), *self.patterns]
        lengths = {"minLength": self.least, "maxLength": self.most}
        bounds = {keyword: length for keyword, length in lengths.items() if 0 < length < math.inf}
        if not patterns or len(patterns) + len(bounds) < 2:
            return True
        schema = {"type": "string", "allOf": [{"pattern": each} for each in patterns], **bounds}
        return "Unsatisfiable" not in fault_of(f"start: {json_value(schema)}")

    def _add(self, pattern: str) -> None:
        kept: list[str] = []
        looks = []
        pieces = iter(_PIECE.findall(pattern))
        for piece in pieces:
            if piece not in _LOOKS:
                kept.append(piece)
                continue
            inside = "".join(_rest_of_group(pieces)).removeprefix("^")
            look = search(f"^(?:{inside})")
            leads = kept == ["^"] and piece in _LOOKS[:2] and len(_alternatives(pattern)) == 1
            if leads and len(_alternatives(inside)) == 1 and is_terminal(look):
                looks.append(look if piece == "(?=" else f"~{look}")
            else:
                self.exact = False
        if is_terminal(search(plain := "".join(kept))):
            self.patterns.append(plain)
            self.looks += looks
        else:
            self.exact = False


def search(pattern: str) -> str:
    """A terminal for a schema's pattern, which may match anywhere unless it is anchored."""
    choices = []
    for pieces in _alternatives(pattern):
        before, after = ("" if anchor in pieces else ANY_TEXT for anchor in "^$")
        choices.append(f"{before} {_regex(''.join(pieces) or '()')} {after}")
    return f"({' | '.join(choices)})"


def is_terminal(body: str) -> bool:
    return not fault_of(f"start: T\nT: {body}")


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


def _alternatives(pattern: str) -> list[list[str]]:
    found: list[list[str]] = [[]]
    depth = 0
    for piece in _PIECE.findall(pattern):
        depth += (piece[0] == "(") - (piece == ")")
        if piece == "|" and not depth:
            found.append([])
        else:
            found[-1].append(piece)
    return found


def _rest_of_group(pieces: Iterator[str]) -> Iterator[str]:
    depth = 1
    for piece in pieces:
        depth += (piece[0] == "(") - (piece == ")")
        if not depth:
            return
        yield piece
