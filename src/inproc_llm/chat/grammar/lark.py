"""Writing grammars in llguidance's Lark dialect."""

from __future__ import annotations

import json
from collections.abc import Iterable

from ...errors import InvalidRequestError
from ..schemas import Schema, closed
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


def json_value(schema: Schema, *, fixed_layout: bool) -> str:
    """A Lark expression for JSON that fits `schema`.

    With a fixed layout, keys and punctuation are forced tokens, which jump-forward drafts use.
    """
    space = " " if fixed_layout else " ?"
    layout = {
        "whitespace_flexible": False,
        "item_separator": "," + space,
        "key_separator": ":" + space,
    }
    own = schema.get("x-guidance")
    options = {**layout, **own} if isinstance(own, dict) else layout
    return "%json " + json.dumps({**closed(schema), "x-guidance": options}, ensure_ascii=False)


class Lark:
    """A grammar under construction. Methods return expressions to use in further rules."""

    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self._rules: dict[str, str] = {}
        self._names: dict[tuple[str, str, str], str] = {}

    def text(self, *literals: str) -> str:
        """A format's literals in a row. One that is only whitespace is optional."""
        return " ".join(GAP if text.isspace() else self.exact(text) for text in literals) or EMPTY

    def exact(self, literal: str) -> str:
        parts = self.markers.split(self.markers.fold(literal))
        written = (f"<[{part}]>" if isinstance(part, int) else quoted(part) for part in parts)
        return " ".join(written) or EMPTY

    def json(self, schema: Schema) -> str:
        return self.rule(json_value(schema, fixed_layout=False))

    def repeated(self, item: str, *, many: bool, between: str = GAP) -> str:
        name = self.rule(item)
        return f"{name} ({between} {name})*" if many else name

    def text_until(self, closer: str, body: str | None = None, last: str = "") -> str:
        """Text up to and with `closer`. Given `body`, it is that terminal and then `last`."""
        if self.markers.fold(closer) != closer:
            return (
                f"{self.terminal(body or ANY_TEXT)} {self.exact((last if body else '') + closer)}"
            )
        if body is None:
            return self._named("r", f"{ANY_TEXT} {quoted(closer)}", "[lazy]")
        without = f"~({ANY_TEXT} {quoted(closer)} {ANY_TEXT})"
        return self.terminal(f"(({body}) & {without}) {quoted(last + closer)}")

    def reserve(self) -> str:
        """A name for a rule that is defined later, so that it can refer to itself."""
        name = f"r{len(self._rules)}"
        self._rules[name] = ""
        return name

    def define(self, name: str, body: str) -> None:
        self._rules[name] = body

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def source(self, start: str) -> str:
        rules = {"start": start, **self._rules}
        return "\n".join(f"{name}: {body}" for name, body in rules.items() if body)

    def _named(self, prefix: str, body: str, attribute: str = "") -> str:
        """Equal bodies share a name: each lexeme of its own makes every mask slower."""
        key = prefix, body, attribute
        if key not in self._names:
            self._names[key] = f"{prefix}{len(self._rules)}"
            self._rules[self._names[key] + attribute] = body
        return self._names[key]
