"""The structural tags that routers send to force a call or an answer, as Lark."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from ...errors import InvalidRequestError
from .. import limits
from ..formats import harmony
from ..grammar.lark import ANY_TEXT, Lark, either
from ..grammar.schema_rules import json_rule

# Kimi's tags open a section of calls and leave it to the model to close.
_SECTIONS = {"<|tool_calls_section_begin|>": "<|tool_calls_section_end|>"}


class StructuralTag:
    """A router's structural tag, such as a `triggered_tags` format, that requires at least one tag.

    Text between tags is not allowed.
    """

    def __init__(self, text: str) -> None:
        text = limits.checked_text("structural_tag", text, limits.MAX_CONSTRAINT_CHARACTERS)
        try:
            loaded = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"structural_tag is not valid JSON: {error}.") from None
        loaded = limits.plain_copy("structural_tag", loaded, limits.MAX_CONSTRAINT_CHARACTERS)
        self._format = _field(loaded, "format", dict)
        if self._format.get("type") not in ("triggered_tags", "tags_with_separator"):
            raise _unsupported(f"the format type {self._format.get('type')!r}")
        self.text = json.dumps(loaded, ensure_ascii=False) + "".join(
            end for begin, end in _SECTIONS.items() if begin in text
        )
        """The tag as text, in which every marker that its grammar uses occurs."""

    def writer(self, *, channels: bool) -> Callable[[Lark], str]:
        if channels:
            return self._harmony_message
        ends = [end for begin, end in _SECTIONS.items() if begin in self.text]
        return lambda lark: " ".join(
            [_content(lark, self._format), *(f"({lark.exact(end)})?" for end in ends)]
        )

    def _harmony_message(self, lark: Lark) -> str:
        """A rule for the message that ends the turn. The guide handles any reasoning before it."""
        choices = {}
        for tag in _tags(self._format):
            begin = _field(tag, "begin", str).removeprefix(harmony.NEXT_MESSAGE)
            if not begin.startswith(harmony.ANALYSIS) and begin not in choices:
                # The router drops a call that does not end in this token.
                end = _field(tag, "end", str) or (harmony.CALL if " to=" in begin else "")
                choices[begin] = _tag(lark, {**tag, "begin": begin, "end": end})
        if not choices:
            raise _unsupported("a Harmony format with neither a call nor an answer")
        return either(choices.values())


def _content(lark: Lark, node: dict[str, Any]) -> str:
    kind = node.get("type")
    if kind == "json_schema":
        if node.get("style", "json") != "json":
            raise _unsupported(f"the style {node['style']!r}")
        return json_rule(lark, _field(node, "json_schema", dict))
    if kind not in ("triggered_tags", "tags_with_separator"):
        raise _unsupported(f"the node type {kind!r}")
    separator = _field(node, "separator", str) if kind == "tags_with_separator" else ""
    tag = either(_tag(lark, tag) for tag in _tags(node))
    many = not node.get("stop_after_first")
    return lark.repeated(tag, many=many, between=lark.exact(separator))


def _tag(lark: Lark, tag: Any) -> str:
    begin, end = lark.exact(_field(tag, "begin", str)), _field(tag, "end", str)
    content = _field(tag, "content", dict)
    if content.get("type") == "any_text":
        return f"{begin} {lark.text_until(end) if end else ANY_TEXT}"
    return f"{begin} {_content(lark, content)} {lark.exact(end)}"


def _tags(node: dict[str, Any]) -> list[Any]:
    tags: list[Any] = _field(node, "tags", list)
    if not tags or not node.get("at_least_one"):
        raise _unsupported("a list of tags without at_least_one")
    return tags


def _field(node: Any, name: str, kind: type) -> Any:
    if not isinstance(node, dict) or not isinstance(node.get(name), kind):
        raise InvalidRequestError(f"structural_tag lacks a {name!r} of type {kind.__name__}.")
    return node[name]


def _unsupported(what: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"structural_tag uses {what}, which is not supported. The tags that routers send for "
        "Harmony, Mistral and Kimi are; for others use a tool parser that sends a JSON schema."
    )
