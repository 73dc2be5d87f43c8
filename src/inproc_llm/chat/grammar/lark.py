"""Writing grammars in llguidance's Lark dialect."""

from __future__ import annotations

import json
from collections.abc import Iterable

from ...errors import InvalidRequestError
from ..schemas import Schema
from ..tokenizer.detokenizer import Markers

EMPTY = '""'
ANY_TEXT = "/(?s:.*)/"
# Layout between the parts of a call. It is bounded, so that a model cannot loop on it.
GAP = r"/[ \n]{1,2}/?"
SPACE = '" "?'


class UnenforceableError(InvalidRequestError):
    """No grammar can guarantee this constraint."""


def quoted(text: str) -> str:
    """Plain text: marker tokens never match it."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'd')}/"


def fault_of(grammar: str) -> str:
    """Why llguidance refuses a grammar that names no token, or "" if it takes it."""
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return messages[0] if failed else ""


def json_value(schema: Schema, *, space: str = " ") -> str:
    """A Lark expression that leaves `schema` to llguidance's own compiler."""
    layout = {
        "whitespace_flexible": False,
        "item_separator": "," + space,
        "key_separator": ":" + space,
    }
    own = schema.get("x-guidance")
    options = {**layout, **own} if isinstance(own, dict) else layout
    return "%json " + json.dumps({**schema, "x-guidance": options}, ensure_ascii=False)


class Lark:
    """A grammar under construction. Methods return expressions to use in further rules."""

    def __init__(self, markers: Markers, text_tokens: frozenset[int] = frozenset()) -> None:
        """`text_tokens` are added tokens that a string may hold, though no terminal can."""
        self.markers = markers
        self.loose: set[str] = set()
        """The keywords of schemas that the rules so far do not wholly enforce."""
        self._text_tokens = text_tokens
        self._forces = True
        self._rules: dict[str, str] = {}
        self._names: dict[tuple[str, str, str], str] = {}

    def text(self, *literals: str) -> str:
        """A format's literals in a row. One that is only whitespace is optional."""
        return " ".join(GAP if text.isspace() else self.exact(text) for text in literals) or EMPTY

    def exact(self, literal: str) -> str:
        parts = self.markers.split(self.markers.fold(literal))
        written = (f"<[{part}]>" if isinstance(part, int) else quoted(part) for part in parts)
        return " ".join(written) or EMPTY

    def token(self, literal: str) -> int | None:
        """The id of a literal that is one marker token."""
        return self.markers.id_of.get(self.markers.fold(literal))

    def tokens_in_text(self, without: Iterable[str] = ()) -> str | None:
        """Any one of the added tokens that a string may hold. None if there is none."""
        ids = self._text_tokens.difference(map(self.token, without))
        starts = sorted(id_ for id_ in ids if id_ - 1 not in ids)
        ends = sorted(id_ for id_ in ids if id_ + 1 not in ids)
        ranges = ",".join(f"{start}-{end}" for start, end in zip(starts, ends, strict=True))
        return self.rule(f"<[{ranges}]>") if ids else None

    def repeated(self, item: str, *, many: bool, between: str = GAP) -> str:
        name = self.rule(item)
        return f"{name} ({between} {name})*" if many else name

    def text_until(self, closer: str) -> str:
        """Any text up to and with the first `closer`."""
        if self.markers.fold(closer) != closer:
            return f"{self.terminal(ANY_TEXT)} {self.exact(closer)}"
        return self._named("r", f"{ANY_TEXT} {quoted(closer)}", "[lazy]")

    def reserve(self) -> str:
        """A name for a rule that is defined later, so that it can refer to itself."""
        name = f"r{len(self._rules)}"
        self._rules[name] = ""
        return name

    def define(self, name: str, body: str) -> None:
        self._rules[name] = body

    def parametric(self, choices: list[str], name: str | None = None) -> str:
        """A rule with a parameter, which its choices know as `_`."""
        name = name or self.reserve()
        # llguidance writes out a rule that has one choice, and then loses its parameter.
        never = ['"-" %if not(true)'] * (len(choices) == 1)
        self._rules[f"{name}::_ "] = "\n  | ".join([*choices, *never])
        return name

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def intersection_before_token(self) -> None:
        """Note that a marker token may come directly after a terminal with `&` in it.

        llguidance cannot tell that such a terminal has ended, and panics if it then forces the
        token. So this grammar forces none, which costs only jump-forward drafts.
        """
        self._forces = False

    def source(self, start: str) -> str:
        rules = {"start": start, **self._rules}
        options = [] if self._forces else ['%llguidance {"no_forcing": true}']
        return "\n".join([*options, *(f"{name}: {body}" for name, body in rules.items() if body)])

    def _named(self, prefix: str, body: str, attribute: str = "") -> str:
        """Equal bodies share a name: each lexeme of its own makes every mask slower."""
        key = prefix, body, attribute
        if key not in self._names:
            self._names[key] = f"{prefix}{len(self._rules)}"
            self._rules[self._names[key] + attribute] = body
        return self._names[key]
