"""The engine thread's work: draft, schedule, run, verify and report, one step at a time."""

from __future__ import annotations

import heapq
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable

from ..errors import LLMError
from ..settings import Settings
from .drafter import Drafter
from .kv_transfer import KVTransfers
from .memory import is_out_of_memory
from .models.base import Model
from .output_queue import OutputQueue, wake
from .outputs import commit_step, finish_info_of, take_output
from .runner.logprobs import inspect_step
from .runner.model_runner import InFlightStep, ModelRunner
from .runner.verify import accept_tokens
from .scheduler.page_pool import PagePool
from .scheduler.scheduler import ScheduledSeq, Scheduler
from .scheduler.sequence import Sequence, SequenceGroup
from .sizing import Sizes
from .types import EngineRequest

logger = logging.getLogger(__name__)

_FREE_MEMORY = "Free some memory on the device."


class EngineCore:
    """Owns the scheduler, the model runner and the open requests, on the engine thread."""

    def __init__(
        self,
        model: Model,
        sizes: Sizes,
        settings: Settings,
        drafter: Drafter | None,
        on_end: Callable[[OutputQueue], None],
    ) -> None:
        self.model = model
        self.runner = ModelRunner(model, sizes.step, sizes.max_pages, settings.graphs)
        cache = self.runner.cache
        self.pool = PagePool(sizes.max_pages, sizes.idle_pages, cache.grow_pages)
        self.scheduler = Scheduler(self.pool, sizes.step, cache.grow_slots)
        self.groups: dict[OutputQueue, SequenceGroup] = {}
        self.totals: Counter[str] = Counter()
        self.is_hybrid = any(spec.per == "slot" for spec in model.cache_specs)
        self.drafter = drafter
        self.transfers = KVTransfers(self.scheduler, cache, self.totals)
        self._prefix_cache = settings.prefix_cache
        self._on_end = on_end
        self._ids = itertools.count()
        self._deadlines: list[tuple[float, int, OutputQueue]] = []
        self._to_wake: list[OutputQueue] = []
        self._in_flight: InFlightStep | None = None
        self._finished = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._in_flight)

    def accept(self, request: EngineRequest, output_queue: OutputQueue) -> SequenceGroup:
        """Take on a request. It runs once it is given to `enqueue`."""
        group = self.groups[output_queue] = SequenceGroup(request, output_queue, self._prefix_cache)
        if self.is_hybrid:
            group.cache_salt = None
        context = self.scheduler.limits.max_model_len
        for index in range(request.sampling.n):
            group.sequences[index] = Sequence(group, index, next(self._ids), context)
        if output_queue.deadline is not None:
            if len(self._deadlines) > 2 * len(self.groups):
                self._deadlines = sorted(entry for entry in self._deadlines if not entry[2].ended)
            heapq.heappush(self._deadlines, (output_queue.deadline, next(self._ids), output_queue))
        return group

    def enqueue(self, group: SequenceGroup) -> None:
        for seq in group.sequences.values():
            self.scheduler.add(seq)

    def drop(self, output_queue: OutputQueue, error: BaseException | None = None) -> None:
        """End a request, whatever is left of it."""
        group = self.groups.pop(output_queue, None)
        if group is None:
            return
        for seq in list(group.sequences.values()):
            self._remove(seq)
        output_queue.end(error)
        self._to_wake.append(output_queue)

    def step(self) -> None:
        """Launch a step. Where steps overlap, it runs on while the one before is reported."""
        self.runner.host_io.attach()
        self._expire()
        arrived = self._place_remote_prefills()
        previous, self._in_flight = self._in_flight, None
        if previous is None:
            self._propose()
            plan = self.scheduler.schedule()
            if not plan:
                self._fail_what_cannot_fit()
        else:
            ahead = self._can_overlap(previous, arrived)
            plan = self.scheduler.schedule_ahead(previous.plan) if ahead else []
        try:
            self._in_flight = self.runner.launch(plan) if plan else None
        except Exception as error:
            if previous is not None:
                self._finish(previous)
            self._recover(plan, error)
            return
        if previous is None and not self.runner.host_io.overlaps:
            previous, self._in_flight = self._in_flight, None
        if previous is not None:
            self._finish(previous)

    def wake_callers(self) -> None:
        output_queues, self._to_wake = self._to_wake, []
        wake(output_queues)

    def _expire(self) -> None:
        while self._deadlines and self._deadlines[0][0] <= time.monotonic():
            output_queue = heapq.heappop(self._deadlines)[2]
            self.drop(output_queue, output_queue.timeout_error())

    def _place_remote_prefills(self) -> list[Sequence]:
        """Start the samples whose prompt another engine has run, and return them."""
        placed = []
        while (seq := self.scheduler.admit_remote_prefill()) is not None:
            now = time.monotonic()
            if self.transfers.place(seq, now):
                placed.append(seq)
            if seq.error is not None:
                self.drop(seq.output_queue, seq.error)
            elif seq.first_token_at and (seq.finish_reason or seq.streams):
                self._report([seq], now)
        return placed

    def _propose(self) -> None:
        """Drafts are set before scheduling, so that they count against the budget and pages."""
        if self.drafter is not None and (decoding := self.scheduler.decoding()):
            room = self.scheduler.limits.max_num_logits - len(self.scheduler.running)
            self.drafter.draft(decoding, room, self.scheduler.prompt_rows())

    def _can_overlap(self, step: InFlightStep, arrived: list[Sequence]) -> bool:
        """Whether the next step can be launched without the results of this one."""
        if not step.can_overlap:
            return False
        if self.drafter is None:
            return True
        decoding = [seq for seq, _, _, outputs in step.plan if outputs and not seq.ended]
        decoding += [seq for seq in arrived if not seq.ended]
        return not (decoding and self.drafter.might_draft(decoding))

    def _finish(self, step: InFlightStep) -> None:
        try:
            sampled = self.runner.collect(step)
            now = time.monotonic()
            if step.logits is not None:
                accept_tokens(self.model.ops, step.plan, step.logits, sampled)
            if not step.can_overlap:
                inspect_step(self.model, step)
        except Exception as error:
            self._in_flight = None  # It was built on this one.
            self._fail_step(step.plan, error)
            return
        if self.drafter is not None and not step.recorded:
            self.drafter.observe(step.rows, now - max(step.started, self._finished))
        self._finished = now
        failed, to_report = commit_step(self.scheduler, step.plan, self.totals, now)
        for seq in failed:
            self.drop(seq.output_queue, seq.error)
        self._report(to_report, now)

    def _recover(self, plan: list[ScheduledSeq], error: Exception) -> None:
        """After a launch that failed: if for want of memory, go on with steps of half the size."""
        rows = sum(len(chunk.token_ids) for chunk in plan)
        if rows == 1 or not is_out_of_memory(error):
            self._fail_step(plan, error)
            return
        logger.warning("Out of memory in a step of %d tokens: going on with %d.", rows, rows // 2)
        self.runner.replayer.clear()
        # Writing a page twice is harmless, but recurrent state may have moved on.
        self.scheduler.undo_step(keep_running=not self.is_hybrid)
        self.scheduler.shrink_steps(rows // 2)

    def _fail_step(self, plan: Iterable[ScheduledSeq], error: Exception) -> None:
        logger.error("A step failed, and its requests with it.", exc_info=error)
        message = f"A step failed: {error!r}"
        if is_out_of_memory(error):
            message = f"Out of memory, even for one token. {_FREE_MEMORY} ({error!r})"
        for chunk in plan:
            if not chunk.sequence.ended:
                self.drop(chunk.sequence.output_queue, LLMError(message))
        self.scheduler.undo_step()

    def _fail_what_cannot_fit(self) -> None:
        if self.scheduler.waiting:
            seq = next(iter(self.scheduler.waiting))
            message = f"Out of memory: the KV cache cannot grow to hold {len(seq.tokens):,} tokens."
            self.drop(seq.output_queue, LLMError(f"{message} {_FREE_MEMORY}"))

    def _report(self, sequences: list[Sequence], now: float) -> None:
        for seq in sequences:
            if seq.ended:  # Another sample has failed the request.
                continue
            if seq.finish_reason is None:
                seq.output_queue.put(take_output(seq, None))
            else:
                self._report_end(seq, now)
            self._to_wake.append(seq.output_queue)

    def _report_end(self, seq: Sequence, now: float) -> None:
        exports = seq.group.request.exports_cache and seq.index == 0
        try:
            finish_info = finish_info_of(seq, now, self.transfers.export(seq) if exports else None)
        except (MemoryError, RuntimeError) as error:  # Joining hidden states needs memory.
            self.drop(seq.output_queue, LLMError(f"The reply could not be put together: {error!r}"))
            return
        output = take_output(seq, finish_info)
        self._remove(seq)
        seq.output_queue.put(output)
        if not seq.group.sequences:
            self.drop(seq.output_queue)

    def _remove(self, seq: Sequence) -> None:
        seq.ended = True
        del seq.group.sequences[seq.index]
        self.scheduler.remove(seq)
        self._on_end(seq.output_queue)
        if self.drafter is not None and seq.begun:
            self.drafter.release(seq)
