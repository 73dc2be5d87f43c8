"""Answers many inputs: paced, in order, with progress, and from a checkpoint if there is one."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any

from ..errors import EngineAsleepError, EngineClosedError, LLMError
from ..frontend.runtime import ParsedRequest, Runtime
from ..inputs import Rows, split_row
from ..options import SamplingParams
from ..utils import checks
from .checkpoint import Checkpoint
from .checkpoint_keys import check_storable
from .pacing import Work, run_paced
from .progress import Progress
from .replies import Replies


async def run_batch(
    runtime: Runtime,
    inputs: Any,
    options: Mapping[str, Any],
    chat: bool,
    progress: bool | None,
    return_exceptions: bool,
    checkpoint: str | os.PathLike[str] | None,
) -> list[Any]:
    runtime.engine.check_open()
    rows = Rows.of(inputs)
    keep_errors = checks.flag("return_exceptions", return_exceptions)
    shown = None if progress is None else checks.flag("progress", progress)
    # The shared options are checked first, so that an error in them is not blamed on a row.
    shared = runtime.parse_request(None, options, chat=chat, will_run=False)
    with contextlib.ExitStack() as stack:
        stored = None
        if checkpoint is not None:
            check_storable(shared.sampling)
            stored = stack.enter_context(contextlib.closing(Checkpoint(runtime, checkpoint)))
        bar = Progress(rows.total, lambda: runtime.engine.stats().generated_tokens, shown)
        stack.callback(bar.close)
        batch = _BatchRun(runtime, shared, stored, bar, keep_errors)
        try:
            await run_paced(batch.works(rows.items), runtime.pace)
        except BaseException as error:  # An interrupt too.
            with contextlib.suppress(AttributeError):  # A user's exception may be frozen.
                error.replies = batch.results  # type: ignore[attr-defined]
            raise
        return batch.results


class _BatchRun:
    """One batch call in progress: it runs or resumes each row, and collects the results."""

    def __init__(
        self,
        runtime: Runtime,
        shared: ParsedRequest,
        checkpoint: Checkpoint | None,
        progress: Progress,
        keep_errors: bool,
    ) -> None:
        self.results = Replies()
        self._runtime = runtime
        self._shared = shared
        self._checkpoint = checkpoint
        self._progress = progress
        self._keep_errors = keep_errors

    def works(self, rows: Iterator[Any]) -> Iterator[Work]:
        for row, item in enumerate(rows):
            self.results.append(None)
            try:
                parsed = self._runtime.parse_request(
                    *split_row(item, self._shared.given), chat=self._shared.chat, will_run=False
                )
            except LLMError as error:
                self._fail(row, error)
                yield Work(_nothing)
            else:
                if parsed.sampling.seed is None:
                    parsed = dataclasses.replace(parsed, default_seed=self._seed)
                # A row with a timeout counts double. That limits such rows to one engine batch at a
                # time, so their timeouts do not run out in the queue.
                size = parsed.sampling.n * (1 if parsed.sampling.timeout is None else 2)
                yield Work(partial(self._run, row, parsed), size)

    @cached_property
    def _seed(self) -> int | None:
        """What the setting `seed` gives the batch. The engine hashes each row's place into it.

        A draw for each row would depend on timing, since rows are read as others finish.
        """
        drawn = self._runtime.next_seed(SamplingParams())
        if drawn is None or self._checkpoint is None:
            return drawn
        return self._checkpoint.resume_seed(drawn)

    async def _run(self, row: int, parsed: ParsedRequest) -> None:
        runtime, checkpoint, key = self._runtime, self._checkpoint, None
        try:
            prompt = await runtime.encode_off_loop(parsed)
            updates_before = runtime.engine.num_weight_updates
            if checkpoint is not None:
                key, stored = await checkpoint.look_up(row, parsed, prompt)
                if stored is not None:
                    self.results[row] = stored
                    self._progress.advance(resumed=True)
                    return
            processor = runtime.submit(prompt, parsed, stream=False, row=row, paced=True)
            self.results[row] = reply = await processor.result()
            runtime.advice.check_reply(reply)
        except (EngineClosedError, EngineAsleepError):
            raise  # Every other row would fail too.
        except Exception as error:
            self._fail(row, error)
            return
        # If the weights were updated meanwhile, either version may have answered, so the row is not
        # stored.
        if (
            checkpoint is not None
            and key is not None
            and updates_before == runtime.engine.num_weight_updates
        ):
            checkpoint.store(row, key, reply)
        self._progress.advance()

    def _fail(self, row: int, error: Exception) -> None:
        if self._keep_errors:
            self.results[row] = _without_frames(error)
            self._progress.advance(failed=True)
        elif isinstance(error, LLMError | TimeoutError) and len(error.args) == 1:
            error.args = (f"Row {row}: {error}",)
            raise error
        else:
            error.add_note(f"It was raised by row {row} of the batch.")
            raise error


async def _nothing() -> None:
    """Takes a failed row's turn, so that a long run of them does not hold up the event loop."""


def _without_frames(error: Exception) -> Exception:
    """Drop an error's tracebacks, whose frames would keep the engine alive from the results."""
    link: BaseException | None = error
    while link is not None and link.__traceback__ is not None:
        link.__traceback__ = None
        link = link.__cause__ or link.__context__
    return error
