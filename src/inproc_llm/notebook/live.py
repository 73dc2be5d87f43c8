"""Shows a stream as it arrives: in a notebook's cell, or else on standard output."""

from __future__ import annotations

import sys
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..results import Delta, Reply, ToolCall
from . import html

_FRAME_SECONDS = 0.08


def notebook_shell() -> Any:
    """IPython's shell if this is a notebook's kernel, else None. IPython is never imported."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return shell if hasattr(shell, "kernel") else None


class View(Protocol):
    """A live display of one stream."""

    def add(self, delta: Delta) -> None: ...

    def end(self, reply: Reply | None) -> None:
        """`reply` is None if the stream failed or was interrupted."""


def new_view(samples: int) -> View:
    shell = notebook_shell()
    return _TextView() if shell is None else _CellView(shell, samples)


@dataclass
class _Partial:
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    def html(self) -> str:
        thinking = not (self.text or self.calls)
        return html.sample_html(self.text, self.reasoning, self.calls, thinking=thinking)


class _CellView:
    def __init__(self, shell: Any, samples: int) -> None:
        import IPython.display

        show: Any = IPython.display.display
        self._shell = shell
        self._samples = samples
        self._partials: defaultdict[int, _Partial] = defaultdict(_Partial)
        self._drawn_at = 0.0
        self._handle = show(self._frame("Writing…"), raw=True, display_id=True)

    def add(self, delta: Delta) -> None:
        partial = self._partials[delta.index]
        partial.text += delta.text
        partial.reasoning += delta.reasoning
        partial.calls += delta.tool_calls
        if time.monotonic() - self._drawn_at >= _FRAME_SECONDS:
            self._handle.update(self._frame("Writing…"), raw=True)
            self._drawn_at = time.monotonic()

    def end(self, reply: Reply | None) -> None:
        if reply is None:
            self._handle.update(self._frame("Stopped before its end."), raw=True)
            return
        self._handle.update(reply)

        # As a cell's last expression, the reply is about to be shown a second time.
        def hide_if_repeated(cell: Any) -> None:
            self._shell.events.unregister("post_run_cell", hide_if_repeated)
            if getattr(cell, "result", None) is reply:
                self._handle.update({"text/plain": "", "text/html": ""}, raw=True)

        self._shell.events.register("post_run_cell", hide_if_repeated)

    def _frame(self, state: str) -> dict[str, str]:
        shown = range(min(self._samples, html.MAX_CHOICES))
        body = html.samples([self._partials[n].html() for n in shown], self._samples)
        return {
            "text/plain": self._partials[0].text,
            "text/html": html.card(body + html.footer(state)),
        }


class _TextView:
    """Prints the first sample as it comes, and any others at the end."""

    def __init__(self) -> None:
        self._reasoning = False

    def add(self, delta: Delta) -> None:
        if delta.index == 0:
            if delta.reasoning and not self._reasoning:
                _write("[reasoning]\n")
                self._reasoning = True
            _write(delta.reasoning)
            if self._reasoning and (delta.text or delta.tool_calls):
                _write("\n[answer]\n")
                self._reasoning = False
            _write(delta.text + _calls_text(delta.tool_calls))

    def end(self, reply: Reply | None) -> None:
        _write("\n")
        for index, choice in enumerate(reply.choices if reply else ()):
            if index:
                _write(f"[choice {index}]\n{choice.text}{_calls_text(choice.tool_calls)}\n")
            if choice.finish_reason == "length":
                _write("[cut off]\n")


def _calls_text(calls: list[ToolCall]) -> str:
    return "".join(f"\n[tool call] {call.name} {call.arguments}" for call in calls)


_CONTROLS = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if code not in (9, 10)
}


def _write(text: str) -> None:
    # A terminal would obey the model's escape sequences.
    print(text.translate(_CONTROLS), end="", flush=True)
