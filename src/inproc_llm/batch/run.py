"""Answers many inputs: paced, in order, with progress, and from a checkpoint if there is one."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any

from ..errors import LLMError
from ..frontend.runtime import ParsedRequest, Runtime
from ..inputs import Rows, split_row
from ..options import SamplingParams
from .checkpoint import Checkpoint
from .checkpoint_keys import check_storable
from .outcomes import Outcomes
from .pacing import Work

# A row holds a Pillow image's pixels until it is encoded, so few are read ahead of that.
_MOST_ENCODING = 32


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
    runtime.check_generates()
    rows = Rows.of(inputs)
    outcomes = Outcomes(progress, return_exceptions)
    # The shared options are checked first, so that an error in them is not blamed on a row.
    shared = runtime.parse_request(None, options, chat=chat, will_run=False)
    with contextlib.ExitStack() as stack:
        stored = None
        if checkpoint is not None:
            check_storable(shared.sampling)
            stored = stack.enter_context(contextlib.closing(Checkpoint(runtime, checkpoint)))
        works = _BatchRun(runtime, shared, stored, outcomes).works(rows.items)
        return await outcomes.collect(
            works, runtime.pace, rows.total, lambda: runtime.engine.stats().generated_tokens
        )


class _BatchRun:
    """One batch call in progress: it runs or resumes each row."""

    def __init__(
        self,
        runtime: Runtime,
        shared: ParsedRequest,
        checkpoint: Checkpoint | None,
        outcomes: Outcomes,
    ) -> None:
        self._runtime = runtime
        self._shared = shared
        self._checkpoint = checkpoint
        self._outcomes = outcomes
        self._encoding = asyncio.Semaphore(_MOST_ENCODING)
        # Rows are read as others finish, and an adapter may be replaced or unloaded meanwhile.
        option = shared.given.get("lora")
        self._pinned = {option: shared.adapter} if isinstance(option, str | None) else {}

    def works(self, rows: Iterator[Any]) -> Iterator[Work]:
        for item in rows:
            row = self._outcomes.add_row()
            try:
                parsed = self._runtime.parse_request(
                    *split_row(item, self._shared.given),
                    chat=self._shared.chat,
                    will_run=False,
                    pinned=self._pinned,
                )
            except LLMError as error:
                if not self._outcomes.keep_error(row, error):
                    raise
                yield Work(_nothing)
            else:
                if parsed.sampling.seed is None:
                    parsed = dataclasses.replace(parsed, default_seed=self._seed)
                # A row with a timeout counts double. That limits such rows to one engine batch at a
                # time, so their timeouts do not run out in the queue.
                size = parsed.sampling.n * (1 if parsed.sampling.timeout is None else 2)
                yield Work(partial(self._run, row, parsed), size, self._wait_for_encoder)

    @cached_property
    def _seed(self) -> int | None:
        """What the setting `seed` gives the batch. The engine hashes each row's place into it.

        A draw for each row would depend on timing, since rows are read as others finish.
        """
        drawn = self._runtime.next_seed(SamplingParams())
        if drawn is None or self._checkpoint is None:
            return drawn
        return self._checkpoint.resume_seed(drawn)

    async def _wait_for_encoder(self) -> None:
        async with self._encoding:
            pass

    async def _run(self, row: int, parsed: ParsedRequest) -> None:
        runtime, checkpoint, key = self._runtime, self._checkpoint, None
        try:
            async with self._encoding:
                prompt = await runtime.encode_off_loop(parsed)
            updates_before = runtime.engine.num_weight_updates
            if checkpoint is not None:
                key, stored = await checkpoint.look_up(row, parsed, prompt)
                if stored is not None:
                    self._outcomes.finish(row, stored, resumed=True)
                    return
            processor = runtime.submit(prompt, parsed, stream=False, row=row, paced=True)
            reply = await processor.result()
            runtime.advice.check_reply(reply)
        except Exception as error:
            if not self._outcomes.keep_error(row, error):
                raise
            return
        self._outcomes.finish(row, reply)
        # If the weights were updated meanwhile, either version may have answered, so the row is not
        # stored.
        if (
            checkpoint is not None
            and key is not None
            and updates_before == runtime.engine.num_weight_updates
        ):
            checkpoint.store(row, key, reply)


async def _nothing() -> None:
    """Takes a failed row's turn, so that a long run of them does not hold up the event loop."""
