"""The engine thread's work: propose, schedule, run, accept and publish, one step at a time."""

from __future__ import annotations

import heapq
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable

import torch

from ..drafts import Drafter
from ..errors import LLMError
from ..settings import Settings
from .channel import Channel, wake
from .inspection import inspect_step
from .job import Job, Outcome, Update
from .models.model import Model
from .pages import PagePool
from .runner import Launched, Runner
from .sampler import accept_tokens
from .scheduler import Chunk, Scheduler
from .sequence import Request, Sequence
from .sizing import Sizes

logger = logging.getLogger(__name__)


class Loop:
    """Everything that the engine thread owns. `on_end` is told of each sample that leaves."""

    def __init__(
        self,
        model: Model,
        sizes: Sizes,
        settings: Settings,
        drafter: Drafter | None,
        on_end: Callable[[Channel], None],
    ) -> None:
        self.model = model
        self.runner = Runner(model, sizes.step, sizes.max_pages, settings.graphs)
        cache = self.runner.cache
        self.pool = PagePool(sizes.max_pages, sizes.idle_pages, cache.grow_pages)
        self.scheduler = Scheduler(self.pool, sizes.step, cache.grow_slots)
        self.requests: dict[Channel, Request] = {}
        self.totals: Counter[str] = Counter()
        self.rewindable = all(part.per == "page" for part in model.cache_parts)
        self.drafter = drafter if self.rewindable else None
        self._prefix_cache = settings.prefix_cache
        self._on_end = on_end
        self._ids = itertools.count()
        self._deadlines: list[tuple[float, int, Channel]] = []
        self._to_wake: list[Channel] = []

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def accept(self, job: Job, channel: Channel) -> Request:
        """Take on a request. It runs once it is given to `enqueue`."""
        request = self.requests[channel] = Request(job, channel, self._prefix_cache)
        if not self.rewindable:
            request.cache_root = None
        context = self.scheduler.limits.context
        for index in range(job.sampling.n):
            request.sequences[index] = Sequence(request, index, next(self._ids), context)
        if channel.deadline is not None:
            if len(self._deadlines) > 2 * len(self.requests):
                self._deadlines = sorted(entry for entry in self._deadlines if not entry[2].ended)
            heapq.heappush(self._deadlines, (channel.deadline, next(self._ids), channel))
        return request

    def enqueue(self, request: Request) -> None:
        for seq in request.sequences.values():
            self.scheduler.add(seq)

    def drop(self, channel: Channel, error: BaseException | None = None) -> None:
        """End a request, whatever is left of it."""
        request = self.requests.pop(channel, None)
        if request is None:
            return
        for seq in list(request.sequences.values()):
            self._remove(seq)
        channel.end(error)
        self._to_wake.append(channel)

    def step(self) -> None:
        self._expire()
        self._propose()
        plan = self.scheduler.schedule()
        if plan:
            self._run(plan)
        elif self.scheduler.waiting:
            seq = next(iter(self.scheduler.waiting))
            message = f"Out of memory: the KV cache cannot grow to hold {len(seq.tokens):,} tokens."
            self.drop(seq.request.channel, LLMError(f"{message} Free some memory on the device."))

    def wake_callers(self) -> None:
        channels, self._to_wake = self._to_wake, []
        wake(channels)

    def _expire(self) -> None:
        while self._deadlines and self._deadlines[0][0] <= time.monotonic():
            channel = heapq.heappop(self._deadlines)[2]
            self.drop(channel, channel.timeout_error())

    def _propose(self) -> None:
        """Drafts are set before scheduling, so that they count against the budget and pages."""
        if self.drafter is not None and (decoding := self.scheduler.decoding()):
            room = self.scheduler.limits.outputs - len(self.scheduler.running)
            self.drafter.draft(decoding, room, self.scheduler.prompt_rows())

    def _run(self, plan: list[Chunk]) -> None:
        started = time.monotonic()
        try:
            step = self.runner.launch(plan)
            sampled = self.runner.collect(step)
            now = time.monotonic()
            if step.logits is not None:
                accept_tokens(self.model.ops, plan, step.logits, sampled)
            inspect_step(self.model, step)
        except Exception as error:
            self._fail_step(plan, error)
            return
        if self.drafter is not None:
            self.drafter.observe(step.rows, step.outputs, now - started)
        self._publish(step, now)

    def _fail_step(self, plan: list[Chunk], error: Exception) -> None:
        logger.error("A step failed, and its requests with it.", exc_info=error)
        for chunk in plan:
            self.drop(chunk.sequence.request.channel, LLMError(f"A step failed: {error!r}"))
        self.scheduler.undo_step()

    def _publish(self, step: Launched, now: float) -> None:
        totals = self.totals
        totals["steps"] += 1
        generated = 0
        failed, to_report = [], []
        for chunk in step.plan:
            seq, start, token_ids, outputs = chunk
            if seq.error is not None:
                failed.append(seq)
                continue
            self.scheduler.commit(chunk)
            if outputs:
                generated += seq.computed - start - len(token_ids) + outputs
            elif seq.computed == seq.max_length:  # The prompt was all that it asked for.
                seq.finish_reason = "length"
            else:
                continue
            if not seq.first_token_at:
                seq.first_token_at = now
                if seq.index == 0:
                    totals["prompt_tokens"] += seq.prompt_length
                    totals["cached_tokens"] += seq.cached_tokens
            if outputs > 1:
                accepted = seq.computed - start
                # A last token that equals its draft was accepted too, though its row goes unused.
                accepted += token_ids[accepted + 1 : accepted + 2] == seq.tokens[-1:]
                seq.drafted_tokens += outputs - 1
                seq.accepted_tokens += accepted
                totals["drafted_tokens"] += outputs - 1
                totals["accepted_tokens"] += accepted
            if seq.finish_reason is not None or seq.request.job.stream:
                to_report.append(seq)
        totals["generated_tokens"] += generated
        for seq in failed:
            self.drop(seq.request.channel, seq.error)
        self._report(to_report, now)

    def _report(self, sequences: list[Sequence], now: float) -> None:
        for seq in sequences:
            request = seq.request
            if seq.index not in request.sequences:  # Another sample has failed the request.
                continue
            first = seq.reported - seq.prompt_length
            logprobs = None if seq.logprobs is None else seq.logprobs[first:]
            outcome = None
            if seq.finish_reason is not None:
                outcome = _outcome(seq, now)
                self._remove(seq)
            update = Update(seq.index, seq.tokens[seq.reported :], logprobs, outcome)
            seq.reported = len(seq.tokens)
            request.channel.put(update)
            self._to_wake.append(request.channel)
            if not request.sequences:
                self.drop(request.channel)

    def _remove(self, seq: Sequence) -> None:
        del seq.request.sequences[seq.index]
        self.scheduler.remove(seq)
        self._on_end(seq.request.channel)
        if self.drafter is not None and seq.begun:
            self.drafter.release(seq)


def _outcome(seq: Sequence, now: float) -> Outcome:
    assert seq.finish_reason is not None
    hidden_states = {layer: torch.cat(parts) for layer, parts in seq.hidden_states.items()}
    return Outcome(
        reason=seq.finish_reason,
        matched_stop=seq.matched_stop,
        cached_tokens=seq.cached_tokens,
        drafted_tokens=seq.drafted_tokens,
        accepted_tokens=seq.accepted_tokens,
        first_token_at=seq.first_token_at,
        finished_at=now,
        prompt_logprobs=seq.prompt_logprobs,
        hidden_states=hidden_states or None,
    )
