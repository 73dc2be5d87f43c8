"""The engine thread's work: draft, schedule, launch and commit, one step at a time."""

from __future__ import annotations

import heapq
import itertools
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from ..errors import LLMError
from ..settings import Settings
from .drafter import DraftContext, Drafter
from .image_encoder import ImageEncoder, ImageNotCachedError
from .kv_transfer import KVTransfers
from .limits import CacheGroup
from .lora_tracker import LoraTracker
from .memory import is_out_of_memory
from .models.base import Model
from .output_queue import OutputQueue, wake
from .outputs import Commit, clear_callers, finish_info_of, plan_inspections
from .runner.mapped_cache import MappedKVCache
from .runner.model_runner import InFlightStep, ModelRunner
from .runner.step_output import SpeculatedDraft
from .runner.token_state import edit_flags
from .scheduler.cache_groups import new_cache_manager
from .scheduler.images import RequestImages
from .scheduler.output import DraftPlan, ScheduledStep
from .scheduler.page_pool import prefix_root
from .scheduler.scheduler import Scheduler
from .scheduler.sequence import Sequence, SequenceGroup
from .sizing import Sizes
from .steering import StepSteering, is_steered
from .types import EngineRequest

logger = logging.getLogger(__name__)

_FREE_MEMORY = "Free some memory on the device."


class _Launched(NamedTuple):
    scheduled: ScheduledStep
    on_device: InFlightStep
    inspected: list[Sequence]


class EngineCore:
    """Owns the scheduler, the model runner and the open requests, on the engine thread."""

    def __init__(
        self,
        model: Model,
        sizes: Sizes,
        settings: Settings,
        drafter: Drafter | None,
        on_end: Callable[[OutputQueue], None],
        images: ImageEncoder | None = None,
    ) -> None:
        """`on_end` is told of each sample that leaves."""
        self.images = images
        self.is_stalled = False
        """The last step had nothing to run, and none will before the tower finishes an image."""
        self.model = model
        self.drafter = drafter
        speculator = drafter.speculator if drafter else None
        rules = images.rules if images else None
        self.runner = ModelRunner(
            model, sizes.step, sizes.cache, settings.graphs, speculator, rules
        )
        cache = self.runner.cache
        lookahead = speculator.lookahead if speculator else 0
        manager = new_cache_manager(sizes.cache, cache.grow, lookahead)
        self.pool, self.pools = manager.pool, manager.pools
        self.scheduler = Scheduler(manager, sizes.step, partial(cache.grow, "slot"), images)
        self.groups: dict[OutputQueue, SequenceGroup] = {}
        self.totals: Counter[str] = Counter()
        self.transfers = KVTransfers(
            self.scheduler, self.runner, self.totals, sizes.cache.window, speculator
        )
        self.loras = LoraTracker(self.scheduler, self.runner, settings.max_loras)
        self._prefix_cache = settings.prefix_cache
        self._on_end = on_end
        self._ids = itertools.count()
        self._deadlines: list[tuple[float, int, OutputQueue]] = []
        self._to_wake: list[OutputQueue] = []
        self._in_flight: _Launched | None = None
        self._speculated: dict[Sequence, SpeculatedDraft] = {}  # By the last step that finished.
        self._finished_at = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._in_flight)

    @property
    def next_deadline(self) -> float | None:
        return self._deadlines[0][0] if self._deadlines else None

    @property
    def can_shrink(self) -> bool:
        """Whether the cache can give memory back and keep its graphs."""
        return isinstance(self.runner.cache, MappedKVCache)

    def shrink_cache(self) -> None:
        """While there is no work, give back the memory that holds no prefix worth keeping."""
        cache = self.runner.cache
        assert isinstance(cache, MappedKVCache)

        def move(per: CacheGroup, moves: Mapping[int, int]) -> None:
            cache.copy_entries(per, moves)
            self.transfers.follow_moves(per, moves)

        self.runner.host_io.attach()
        try:
            for per, pool in self.pools.items():
                pool.compact(partial(move, per))
            cache.shrink({per: pool.size for per, pool in self.pools.items()})
        except (MemoryError, RuntimeError) as error:
            logger.warning("The idle KV cache could not give its memory back: %s", str(error))

    def accept(
        self, request: EngineRequest, output_queue: OutputQueue, private_salt: bytes | None = None
    ) -> SequenceGroup:
        """Take on a request. It runs once it is given to `enqueue`."""
        # Without the prefix cache, samples still share their prompt, under a salt of their own.
        own_salt = private_salt or (os.urandom(16) if request.sampling.n > 1 else None)
        root = prefix_root(request.adapter).salt
        salt = root if self._prefix_cache else own_salt and own_salt + root
        salt = salt if self.scheduler.cache.shares_prefixes else None
        group = self.groups[output_queue] = SequenceGroup(request, output_queue, salt)
        if request.adapter is not None:
            self.loras.hold(request.adapter)
        if request.images:
            assert self.images is not None
            group.images = RequestImages(request.images, self.images.rules)
        for index in range(request.sampling.n):
            group.new_sequence(index, next(self._ids), self.scheduler.limits.max_model_len)
        if output_queue.deadline is not None:
            if len(self._deadlines) > 2 * len(self.groups):
                self._deadlines = sorted(entry for entry in self._deadlines if not entry[2].ended)
            heapq.heappush(self._deadlines, (output_queue.deadline, next(self._ids), output_queue))
        return group

    def enqueue(self, group: SequenceGroup) -> None:
        try:
            if edit_flags(group.request.sampling):
                self.runner.sampler.reserve_token_state()
        except (MemoryError, RuntimeError) as error:
            message = f"There is no memory for penalties and logit biases. {_FREE_MEMORY}"
            self.drop(group.output_queue, LLMError(f"{message} Or lower max_running. ({error!r})"))
        try:
            if group.request.adapter is not None and group.sequences:
                self.runner.host_io.attach()
                self.loras.reserve(group.request.adapter)
            if group.images is not None and group.sequences:
                self.runner.reserve_images()
        except LLMError as error:
            self.drop(group.output_queue, error.with_traceback(None))
        for seq in group.sequences.values():
            self.scheduler.add(seq)
        self.is_stalled = False

    def drop(self, output_queue: OutputQueue, error: BaseException | None = None) -> None:
        """End a request, whatever is left of it."""
        group = self.groups.pop(output_queue, None)
        if group is None:
            return
        for seq in list(group.sequences.values()):
            self._remove(seq)
        if group.request.adapter is not None:
            self.loras.release(group.request.adapter)
        if group.images is not None and self.images is not None:
            self.images.release(group)
        output_queue.end(error)
        self._to_wake.append(output_queue)

    def step(self) -> None:
        """Launch a step. Where steps overlap, the one before is finished while this one runs."""
        self.runner.host_io.attach()
        self.is_stalled = False
        self._expire()
        self._place_remote_prefills()
        scheduled = self._schedule()
        if scheduled is None:
            if self._in_flight is None and not self._fail_for_want_of_vectors():
                self.is_stalled = self.images is not None and self.images.is_busy
                if not self.is_stalled:
                    self._fail_what_cannot_fit()
            self._finish_in_flight(None)
            return
        try:
            launched = self._launch(scheduled)
        except Exception as error:
            self.runner.host_io.wait()  # Copies may be queued into buffers that are now dropped.
            if self._finish_in_flight(None):
                self._recover(scheduled, error)
            return
        if launched is not None and self._finish_in_flight(scheduled):
            self._in_flight = launched
            if not self.runner.host_io.overlaps:
                self._finish_in_flight(None)

    def collect_images(self) -> None:
        if self.images is not None:
            self.images.collect()
            self._fail_for_want_of_vectors()

    def forget_prefixes(self) -> None:
        self.pool.forget_prefixes()
        if self.images is not None:
            self.images.forget_idle()

    def wake_callers(self) -> None:
        output_queues, self._to_wake = self._to_wake, []
        wake(output_queues)

    @property
    def _step_in_flight(self) -> ScheduledStep | None:
        return self._in_flight.scheduled if self._in_flight else None

    def _expire(self) -> None:
        while self._deadlines and self._deadlines[0][0] <= time.monotonic():
            output_queue = heapq.heappop(self._deadlines)[2]
            self.drop(output_queue, output_queue.timeout_error())

    def _place_remote_prefills(self) -> None:
        """Start the samples whose prompt another engine has run."""
        while (seq := self.scheduler.admit_remote_prefill(self._step_in_flight)) is not None:
            now = time.monotonic()
            if problem := self.transfers.place(seq, now):
                seq.error = ImageNotCachedError(
                    "This worker was not given the prompt's images, and cannot use its "
                    f"transferred cache: {problem} Send the request again."
                )
            if seq.finish_reason or seq.error:
                self._end(seq, now)
            elif seq.streams:
                self._to_wake.append(seq.group.output_queue)

    def _schedule(self) -> ScheduledStep | None:
        """Drafts are planned first, so that they count against the budget and the pages."""
        scheduler, in_flight, plan = self.scheduler, self._step_in_flight, DraftPlan()
        if self.drafter is not None:
            room = scheduler.limits.max_num_logits - len(scheduler.running)
            context = DraftContext(
                scheduler.decoding, room, scheduler.num_prompt_tokens(), in_flight
            )
            plan = self.drafter.plan(context)
        return None if plan.wait else scheduler.schedule(plan, in_flight)

    def _launch(self, scheduled: ScheduledStep) -> _Launched | None:
        """None if the step before has failed meanwhile, since this one was built on it."""
        inspections = plan_inspections(scheduled)
        step = self.runner.launch_forward(scheduled.output, list(inspections.values()))
        steering = None
        if is_steered(scheduled):
            # Masks depend on the last step's tokens. The device has the forward pass to work on.
            if not self._finish_in_flight(scheduled):
                return None
            steering = StepSteering(scheduled, self._speculated, self.model.vocab_size)
        self.runner.launch_sampling(step, steering)
        return _Launched(scheduled, step, list(inspections))

    def _finish_in_flight(self, following: ScheduledStep | None) -> bool:
        """Wait for the step in flight, if any, and commit it. False if it has failed."""
        if self._in_flight is None:
            return True
        (scheduled, step, inspected), self._in_flight = self._in_flight, None
        try:
            output = self.runner.collect(step)
        except Exception as error:
            self._fail_step(scheduled, error)
            return False
        now = time.monotonic()
        commit = Commit(output, self.totals, now, self.scheduler.due, self._to_wake)
        commit.run(scheduled, dict(zip(inspected, step.inspected, strict=True)))
        self.scheduler.cache.commit(scheduled)
        for seq in commit.cut_short:
            self.scheduler.resync(seq, following)
        for seq in commit.ended:
            self._end(seq, now)
        void = {*scheduled.discarded, *commit.cut_short}
        drafts = zip(scheduled.speculated, output.drafts, strict=True)
        self._set_speculated({seq: d for seq, d in drafts if not seq.ended and seq not in void})
        if self.drafter is not None and not step.is_atypical:
            self.drafter.observe(scheduled.output, now - max(step.started, self._finished_at))
        self._finished_at = now
        return True

    def _set_speculated(self, drafts: dict[Sequence, SpeculatedDraft]) -> None:
        self._speculated = drafts
        if self.drafter is not None:
            self.drafter.receive(drafts)

    def _recover(self, scheduled: ScheduledStep, error: Exception) -> None:
        """After a launch that failed: if for want of memory, go on with steps of half the size."""
        rows = scheduled.output.num_tokens
        if not scheduled.can_shrink or not is_out_of_memory(error):
            self._fail_step(scheduled, error)
            return
        logger.warning("Out of memory in a step of %d tokens: going on with %d.", rows, rows // 2)
        self.runner.recordings.make_room(rows // 2)
        self._set_speculated({})
        self.scheduler.undo(scheduled, keep_running=True)
        self.scheduler.shrink_steps(rows // 2)

    def _fail_step(self, scheduled: ScheduledStep, error: Exception) -> None:
        logger.error("A step failed, and its requests with it.", exc_info=error)
        message = f"A step failed: {error!r}"
        if is_out_of_memory(error):
            rows = scheduled.output.num_tokens
            least = "token" if rows == 1 or scheduled.can_shrink else f"image of {rows:,} tokens"
            message = f"Out of memory, even for one {least}. {_FREE_MEMORY} ({error!r})"
        for seq in (*scheduled.decodes, *scheduled.others):
            if not seq.ended:
                self.drop(seq.group.output_queue, LLMError(message))
        self._set_speculated({})
        self.scheduler.undo(scheduled)

    def _fail_for_want_of_vectors(self) -> bool:
        """Whether any request had to be ended."""
        if self.images is None or not self.images.failures:
            return False
        failures, self.images.failures = self.images.failures, []
        for group, error in failures:
            self.drop(group.output_queue, error)
        return True

    def _fail_what_cannot_fit(self) -> None:
        if self.scheduler.waiting:
            seq = next(iter(self.scheduler.waiting))
            message = f"Out of memory: the KV cache cannot grow to hold {len(seq.tokens):,} tokens."
            self.drop(seq.group.output_queue, LLMError(f"{message} {_FREE_MEMORY}"))

    def _end(self, seq: Sequence, now: float) -> None:
        """Report a sample that has finished, or fail its request."""
        group, output = seq.group, seq.output
        if seq.ended:  # Another sample has failed the request.
            return
        if seq.error is not None:
            clear_callers(seq.error)
            self.drop(group.output_queue, seq.error)
            return
        exports = group.request.exports_cache and output.index == 0
        try:
            finish_info = finish_info_of(seq, now, self.transfers.export(seq) if exports else None)
        except (MemoryError, RuntimeError) as error:  # Joining hidden states needs memory.
            self.drop(
                group.output_queue, LLMError(f"The reply could not be put together: {error!r}")
            )
            return
        self._remove(seq)
        output.end = seq.tokens[seq.prompt_length + len(output.token_ids) :], finish_info
        if not seq.streams:
            group.output_queue.add(output)
        self._to_wake.append(group.output_queue)
        if not group.sequences:
            self.drop(group.output_queue)

    def _remove(self, seq: Sequence) -> None:
        seq.ended = True
        del seq.group.sequences[seq.output.index]
        self.scheduler.remove(seq)
        self._on_end(seq.group.output_queue)
        if self.drafter is not None and seq.begun:
            self.drafter.release(seq)
