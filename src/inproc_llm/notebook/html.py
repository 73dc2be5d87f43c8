"""HTML for notebooks. All text is escaped, and colours are translucent to suit any theme.

Styles are inline, since notebooks drop style sheets from outputs that they do not trust.
"""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..results import Choice, Logprob, Reply, ToolCall

# A notebook keeps its outputs in its file, and a browser lays all of them out.
MAX_CHOICES = 16
_MAX_SHADED_TOKENS = 2000
_MAX_ALTERNATIVES = 5
_MAX_CELL_LENGTH = 300
_MAX_THUMBNAILS = 6

_LINE = "rgba(128,128,128,.4)"
_CARD = f"border-left:3px solid {_LINE};padding:2px 0 2px 12px;margin:4px 0;line-height:1.5"
_TEXT = "white-space:pre-wrap;overflow-wrap:anywhere"
_FAINT = "opacity:.7;font-size:.85em"
_BOX = "background:rgba(128,128,128,.12);border-radius:4px;padding:6px 10px;margin:6px 0"
_FLAG = "background:rgba(255,160,0,.3);border-radius:4px;padding:1px 6px;font-size:.85em"


class Markup(str):
    """HTML of our own, which a table does not escape."""


def panel(title: str, facts: Mapping[str, object]) -> str:
    """A titled list of names and values. Integers get thousands separators."""
    cells = "".join(
        _block(escape(name), "opacity:.7")
        + _block(escape(f"{value:,}" if type(value) is int else str(value)), _TEXT)
        for name, value in facts.items()
    )
    grid = _block(cells, "display:grid;grid-template-columns:max-content auto;gap:0 18px")
    return card(_block(escape(title), "font-weight:600") + grid)


def table(columns: Sequence[str], records: Iterable[Mapping[str, object]], note: str) -> str:
    """Some columns of some records, with long values shortened."""
    style = f"text-align:left;vertical-align:top;padding:2px 10px;{_TEXT}"

    def cell(value: object) -> str:
        if isinstance(value, Markup):
            return value
        text = "" if value is None else str(value)
        return escape(text[:_MAX_CELL_LENGTH] + "…" * (len(text) > _MAX_CELL_LENGTH))

    def row(tag: str, values: Iterable[object]) -> str:
        cells = "".join(f'<{tag} style="{style}">{cell(value)}</{tag}>' for value in values)
        return f"<tr>{cells}</tr>"

    rows = "".join(row("td", (record[name] for name in columns)) for record in records)
    return card(f"<table>{row('th', columns)}{rows}</table>{footer(note)}")


def reply_html(reply: Reply) -> str:
    parts: list[str] = [thumbnails(reply)]
    if reply.prompt_logprobs is not None:
        shaded = _shaded(entry for entry in reply.prompt_logprobs if entry is not None)
        parts.append(_folded("Prompt tokens", shaded))
    parts.append(samples(list(map(_choice_html, reply.choices[:MAX_CHOICES])), len(reply.choices)))
    usage, seconds = reply.usage, reply.timing.total
    cached = f" ({usage.cached_tokens:,} cached)" if usage.cached_tokens else ""
    notes = [f"{usage.prompt_tokens:,} prompt tokens{cached}"]
    notes.append(f"{usage.completion_tokens:,} generated")
    if usage.drafted_tokens:
        notes.append(f"{usage.accepted_tokens:,} of {usage.drafted_tokens:,} drafts accepted")
    notes.append(f"{seconds:.2f} s")
    return card("".join(parts) + footer(" · ".join(notes)))


def thumbnails(reply: object, height: int = 96) -> Markup:
    """The last of the images that a reply's model saw. Nothing is read or fetched for them."""
    files = getattr(getattr(reply, "messages", None), "thumbnails", ())
    style = f"display:inline;max-height:{height}px;margin:0 6px 4px 0;border:1px solid {_LINE}"
    sources = (base64.b64encode(file).decode() for file in files[-_MAX_THUMBNAILS:])
    shown = "".join(
        f'<img src="data:image/jpeg;base64,{source}" alt="image" style="{style}">'
        for source in sources
    )
    earlier = len(files) - _MAX_THUMBNAILS
    return Markup(shown + (footer(f"and {earlier:,} before these") if earlier > 0 else ""))


def card(html: str) -> str:
    # The classes keep MathJax from typesetting whatever lies between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{_CARD}">{html}</div>'


def footer(text: str) -> str:
    return _block(escape(text), f"{_FAINT};margin-top:4px")


def samples(bodies: Sequence[str], count: int) -> str:
    """The HTML of the first of `count` samples, numbered if there are several."""
    if count == 1:
        return bodies[0]
    rule = f"border-bottom:1px solid {_LINE};padding:4px 0"
    shown = (_block(footer(f"choices[{n}]") + body, rule) for n, body in enumerate(bodies))
    rest = count - len(bodies)
    return "".join(shown) + (footer(f"and {rest:,} more in .choices") if rest else "")


def sample_html(
    text: str, reasoning: str | None, calls: Iterable[ToolCall], *, thinking: bool = False
) -> str:
    """One sample as HTML. Its reasoning is folded, except while the model is `thinking`."""
    thoughts = _block(escape(reasoning or ""), f"{_TEXT};opacity:.8")
    return "".join(
        [
            _folded("Reasoning", thoughts, opened=thinking) if reasoning else "",
            _block(escape(text), _TEXT) if text else "",
            *map(_call_html, calls),
        ]
    )


def _choice_html(choice: Choice) -> str:
    html = sample_html(choice.text, choice.reasoning, choice.tool_calls)
    if choice.logprobs:
        written = "".join(entry.token for entry in choice.logprobs[:_MAX_SHADED_TOKENS])
        says_it_all = written.startswith(choice.text) and not (
            choice.reasoning or choice.tool_calls
        )
        shaded = _shaded(choice.logprobs)
        html = shaded if says_it_all else html + _folded("Tokens", shaded, opened=True)
    html = html or footer("No text.")
    if choice.finish_reason == "length":
        flag = f'<span style="{_FLAG}">Cut off by max_tokens or the context limit</span>'
        html += _block(flag, "margin-top:4px")
    return html


def _call_html(call: ToolCall) -> str:
    lines = [_block(escape(call.name), "font-weight:600")]
    for name, value in call.arguments.items():
        shown = json.dumps(value, ensure_ascii=False, default=repr)
        label = f'<span style="opacity:.7">{escape(str(name))}:</span>'
        # Not spaces: nbconvert collapses those that stand alone between two tags.
        lines.append(_block(f"{label} {escape(shown)}", "padding-left:2ch"))
    code = _block("".join(lines), f"{_TEXT};font-family:monospace")
    return _block(_block("Tool call", _FAINT) + code, _BOX)


def _shaded(entries: Iterable[Logprob]) -> str:
    listed = list(entries)
    spans = "".join(map(_token_html, listed[:_MAX_SHADED_TOKENS]))
    rest = len(listed) - _MAX_SHADED_TOKENS
    more = f" {rest:,} more are not shown." if rest > 0 else ""
    return _block(spans, _TEXT) + footer(f"Redder tokens were less likely; hover for more.{more}")


def _token_html(entry: Logprob) -> str:
    doubt = 1 - math.exp(min(entry.logprob, 0)) if not math.isnan(entry.logprob) else 1
    tip = [f"{one.token!r}: {one.logprob:.3f}" for one in (entry, *entry.top[:_MAX_ALTERNATIVES])]
    if entry.top:
        tip.insert(1, "Likeliest:")
    title = escape("\n".join(tip))
    style = f"background:rgba(240,80,60,{0.55 * doubt:.2f})"
    return f'<span title="{title}" style="{style}">{escape(entry.token)}</span>'


def _folded(summary: str, html: str, *, opened: bool = False) -> str:
    label = f'<summary style="{_FAINT};cursor:pointer;display:list-item">{summary}</summary>'
    return f"<details{' open' if opened else ''}>{label}{_block(html, _BOX)}</details>"


def _block(html: str, style: str) -> str:
    return f'<div style="{style}">{html}</div>'
