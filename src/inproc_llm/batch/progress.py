"""A batch's progress bar: rows, time left and tokens a second."""

from __future__ import annotations

import asyncio
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

from ..notebook.live import notebook_shell

_REFRESH_SECONDS = 0.25
_LAYOUT = "{l_bar}{bar}| {n_fmt}/{total_fmt} rows [{elapsed}<{remaining}{postfix}]"
_LAYOUT_WITHOUT_TOTAL = "{n_fmt} rows [{elapsed}{postfix}]"


class Progress:
    """A batch's progress bar.

    With `shown=None`, it appears only in a notebook or a terminal.
    """

    def __init__(self, total: int | None, tokens: Callable[[], int], shown: bool | None) -> None:
        if shown is None:
            shown = notebook_shell() is not None or (sys.stderr is not None and sys.stderr.isatty())
        self._bar = _new_bar(total) if shown else None
        self._tokens = tokens
        self._first_tokens = tokens()
        self._started = time.monotonic()
        self._done = self._resumed = self._failed = 0
        self._timer: asyncio.TimerHandle | None = None
        if shown:
            self._tick()

    def advance(self, *, resumed: bool = False, failed: bool = False) -> None:
        self._done += 1
        self._resumed += resumed
        self._failed += failed

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._bar is not None:
            self._draw(self._bar)
            self._bar.close()

    def _tick(self) -> None:
        # A timer redraws the bar, since a batch of long replies may finish no row for a long time.
        self._draw(self._bar)
        self._timer = asyncio.get_running_loop().call_later(_REFRESH_SECONDS, self._tick)

    def _draw(self, bar: Any) -> None:
        rate = (self._tokens() - self._first_tokens) / max(time.monotonic() - self._started, 1e-9)
        notes = [f"{rate:,.0f} tokens/s"]
        notes += [f"{self._resumed:,} resumed"] if self._resumed else []
        notes += [f"{self._failed:,} failed"] if self._failed else []
        # Resumed rows took no time, and so say nothing of the time left.
        bar.n, bar.initial = self._done, self._resumed
        bar.set_postfix_str(", ".join(notes))


def _new_bar(total: int | None) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Without ipywidgets, the text bar is fine.
        from tqdm.auto import tqdm
    from tqdm.std import TqdmDefaultWriteLock

    # By default tqdm starts a thread for good, and its lock fixes multiprocessing's start method.
    class Bar(tqdm):  # type: ignore[misc]
        monitor_interval = 0
        _lock = TqdmDefaultWriteLock.th_lock

    return Bar(total=total, bar_format=_LAYOUT if total else _LAYOUT_WITHOUT_TOTAL, smoothing=0)
