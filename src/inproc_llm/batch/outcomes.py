"""Collects what a batch's rows come to, results and errors alike, and shows the progress."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import EngineAsleepError, EngineClosedError, LLMError
from ..utils import checks
from .pacing import Work, run_paced
from .progress import Progress
from .replies import Replies


class Outcomes:
    """One batch call's `progress` and `return_exceptions`."""

    def __init__(self, progress: bool | None, return_exceptions: bool) -> None:
        self.results = Replies()
        self._keep_errors = checks.flag("return_exceptions", return_exceptions)
        self._shown = None if progress is None else checks.flag("progress", progress)

    async def collect(
        self, works: Iterator[Work], room: int, total: int | None, tokens: Callable[[], int]
    ) -> list[Any]:
        """Run the rows. `tokens` gives the engine's total, whose rate the bar shows."""
        self._progress = Progress(total, tokens, self._shown)
        try:
            await run_paced(works, room)
        except BaseException as error:  # An interrupt too.
            with contextlib.suppress(AttributeError):  # A user's exception may be frozen.
                error.replies = self.results  # type: ignore[attr-defined]
            raise
        finally:
            self._progress.close()
        return self.results

    def add_row(self) -> int:
        self.results.append(None)
        return len(self.results) - 1

    def finish(self, row: int, result: Any, *, resumed: bool = False) -> None:
        self.results[row] = result
        self._progress.advance(resumed=resumed)

    def keep_error(self, row: int, error: Exception) -> bool:
        """Make the error the row's result. If not, it gets the row's number and the caller raises.

        Raised from here, it would be in a cycle with this frame, which would keep the LLM alive.
        """
        if isinstance(error, EngineClosedError | EngineAsleepError):
            return False  # Every other row would fail too.
        if self._keep_errors:
            self.results[row] = _without_frames(error)
            self._progress.advance(failed=True)
        elif isinstance(error, LLMError | TimeoutError) and len(error.args) == 1:
            error.args = (f"Row {row}: {error}",)
        else:
            error.add_note(f"It was raised by row {row} of the batch.")
        return self._keep_errors


def _without_frames(error: Exception) -> Exception:
    """Drop an error's tracebacks, whose frames would keep the engine alive from the results."""
    link: BaseException | None = error
    while link is not None and link.__traceback__ is not None:
        link.__traceback__ = None
        link = link.__cause__ or link.__context__
    return error
