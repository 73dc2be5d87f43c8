"""Continuous batching with chunked prefill: prefill, decode and draft tokens share one budget."""

from __future__ import annotations

import heapq
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import filterfalse, islice

from ..limits import PAGE_SIZE, StepLimits
from .adapter_slots import AdapterSlots
from .cache_manager import CacheManager
from .draft_rows import reserve_for_speculator, schedule_drafts
from .image_sequences import ImageSequences, VectorSource
from .output import (
    DraftPlan,
    NewSequence,
    ScheduledSeq,
    ScheduledStep,
    SchedulerOutput,
    length_after,
)
from .sequence import Sequence

# After running out of memory, twice the tokens are tried once this many steps have run.
_STEPS_BEFORE_RETRY = 256
# Each step looks at the sequences that wait for the tower, so it looks past only so many.
_MOST_PASSED = 1024


class Scheduler:
    """Chooses each step's tokens, and gives sequences their slots and pages.

    A decoding sequence stays in the batch from step to step without being visited. It is looked at
    only when it is `due`: it nears the end of a page or its length limit, or it had a draft.
    """

    def __init__(
        self,
        cache: CacheManager,
        limits: StepLimits,
        grow_slots: Callable[[int], int],
        vectors: VectorSource | None = None,
    ) -> None:
        """`grow_slots(count)` asks for state behind that many slots, and says how many have it."""
        self.cache = cache
        self.limits = limits
        self.adapters = AdapterSlots()
        self._images = ImageSequences(vectors, cache.cached_tokens)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}  # Oldest first.
        self.decoding: dict[Sequence, int] = {}
        """The running sequences whose whole prompt has been scheduled, with their slots."""
        self.due: dict[Sequence, None] = {}
        """Whoever appends tokens adds a decoding sequence here once it has reached `due_at`."""
        self.preemptions = 0
        self.step_tokens = limits.max_num_batched_tokens
        """The most tokens in a step: below the limit while memory is short."""
        self._prefilling: dict[Sequence, None] = {}
        self._seen_by_host: dict[Sequence, None] = {}  # They are steered, or give hidden states.
        self._unknown_to_device: dict[Sequence, None] = {}
        self._steps_since_resize = 0
        self._grow_slots = grow_slots
        self._free_slots = list(range(1, limits.max_num_seqs + 1))

    def add(self, seq: Sequence) -> None:
        self.waiting[seq] = None

    def remove(self, seq: Sequence) -> None:
        if seq in self.running:
            self._stop_running(seq)
        else:
            self.waiting.pop(seq, None)
            self.adapters.withdraw(seq)
        if not self.running and not self.waiting:
            self.step_tokens = self.limits.max_num_batched_tokens

    def num_prompt_tokens(self) -> int:
        """About how many prompt tokens want to share the next step."""
        first = islice(self.waiting, min(self.limits.max_num_seqs - len(self.running), 1))
        admissible = filterfalse(self._images.is_waiting, first)
        return sum(len(seq.tokens) - seq.num_prefilled for seq in (*self._prefilling, *admissible))

    def schedule(self, plan: DraftPlan, in_flight: ScheduledStep | None) -> ScheduledStep | None:
        """One token for each decoding sequence, then drafts, then prompts, oldest first.

        Of a step `in_flight`, this assumes that every draft is accepted and no sequence hits EOS.
        If one does, its extra tokens write KV to a page that is not prefix-cached. Stream order
        puts that write before any reuse of the page.

        None means that the step in flight has to finish first: a preemption needs the real tokens.
        With no such step, it means that the first waiting sequence cannot get its memory.
        """
        # With recurrent state a failed retry restarts a prompt, so a long one would never end.
        if self.cache.can_rewind or not self._prefilling:
            self._steps_since_resize += 1
        if self._steps_since_resize > _STEPS_BEFORE_RETRY:
            self._resize_steps(min(2 * self.step_tokens, self.limits.max_num_batched_tokens))
        is_short = not self._visit_due(in_flight)
        if is_short and in_flight is not None:
            return None
        if is_short:
            self._make_room()
            plan = DraftPlan()
        decodes = self.decoding.copy()
        for seq in self.due:
            if length_after(seq, in_flight) >= seq.max_length:
                del decodes[seq]
        others = self._schedule_drafts(plan, decodes, in_flight)
        budget = self.step_tokens - len(decodes) - sum(s.num_tokens for s in others.values())
        admitted: list[Sequence] = []
        # After a preemption, a newcomer would only take the pages that were just freed.
        for seq in self._prompts(admitted, not (is_short and self.running)) if budget else ():
            if (chunk := self._schedule_chunk(seq, budget)) is None:
                break
            others[seq] = chunk
            budget -= chunk.num_tokens
            if not budget:
                break
        if not decodes and not others:
            if in_flight is not None or not self._prefilling:
                return None
            oldest = next(iter(self._prefilling))
            # Steps have shrunk for want of memory, but an image may still fit in one of its own.
            if (rows := oldest.shortest_chunk(oldest.num_prefilled)) > self.step_tokens:
                self._resize_steps(rows)
                return self.schedule(plan, None)
            # Only prompts run, and the oldest lacks pages that the others hold.
            self._preempt(next(reversed(self.running)))
            return self.schedule(plan, None) if self.running else None
        speculated = reserve_for_speculator(plan, decodes, others, in_flight, self.cache)
        most_passes = self.limits.max_num_logits // len(speculated) if speculated else 0
        unknown, self._unknown_to_device = self._unknown_to_device, {}
        output = SchedulerOutput(
            decode_slots=array("i", list(decodes.values())),
            others=list(others.values()),
            num_tokens=self.step_tokens - budget,
            num_logits=len(decodes) + sum(scheduled.num_logits for scheduled in others.values()),
            new_sequences=[
                NewSequence(s.slot, s.tokens, s.prompt_length, s.sampling, s.seed, s.stop_tokens)
                for s in unknown
            ],
            speculated_slots=array("i", speculated.values()),
            num_passes=min(plan.num_passes, most_passes),
            speculator_follows=len(speculated) < len(decodes) + len(others)
            or any(scheduled.token_ids for scheduled in others.values()),
            adapters=self.adapters.rows(decodes, others),
            images=self._images.rows(decodes, others),
        )
        step = ScheduledStep(output, decodes, others, speculated, admitted)
        self.cache.complete(step, in_flight)
        return step

    def admit_remote_prefill(self, in_flight: ScheduledStep | None) -> Sequence | None:
        """Admit the next in line, if another engine has run its prompt and there is room.

        `schedule` leaves these alone: they decode at once, so they must get their drafts first.
        """
        seq = next(iter(self.waiting), None) if self._room > 0 else None
        if seq is None or seq.remote_prefill is None or self.adapters.must_wait(seq, self.waiting):
            return None
        return seq if self._visit_due(in_flight) and self._admit(seq) else None

    def skip_prompt(self, seq: Sequence) -> None:
        """Account for a prompt whose cache was written from outside."""
        self.cache.cache_full_pages(seq, seq.prompt_length)
        self._start_decoding(seq)

    def requeue(self, seq: Sequence) -> None:
        """Send a running sequence back to the front of the queue. It keeps its tokens."""
        self._stop_running(seq)
        self.waiting[seq] = None
        self.waiting.move_to_end(seq, last=False)

    def resync(self, seq: Sequence, in_flight: ScheduledStep | None) -> None:
        """Set the device back to the host's tokens, of which it has accepted too many."""
        self._unknown_to_device[seq] = self.due[seq] = None
        if in_flight is not None:
            in_flight.discarded.add(seq)
            if not self.cache.can_rewind:
                self._preempt(seq)

    def undo(self, step: ScheduledStep, keep_running: bool = False) -> None:
        """After a step failed midway, start everyone again, or only those that it admitted.

        The step has prefix-cached pages that it never wrote, and its newcomers may hold them.
        """
        # Writing a page twice is harmless, but recurrent state may have moved on.
        keep_running &= self.cache.can_rewind
        for seq in reversed(step.admitted if keep_running else list(self.running)):
            if seq in self.running:
                self._preempt(seq)
        self.cache.pool.forget_prefixes()
        for seq, scheduled in step.others.items():
            if seq in self.running and scheduled.start is not None:
                seq.num_prefilled = scheduled.start
                self.decoding.pop(seq, None)
        self._prefilling = {seq: None for seq in self.running if seq not in self.decoding}
        self._unknown_to_device, self.due = (
            dict.fromkeys(self.decoding),
            dict.fromkeys(self.decoding),
        )
        for seq in self.running:
            seq.num_cached_pages = 0
            self.cache.send_again(seq)

    def shrink_steps(self, tokens: int) -> None:
        """Plan at most this many tokens a step, for a while."""
        self._resize_steps(tokens)
        while len(self.running) > tokens:
            self._preempt_newest()

    def _resize_steps(self, tokens: int) -> None:
        self.step_tokens = tokens
        self._steps_since_resize = 0

    def _visit_due(self, in_flight: ScheduledStep | None) -> bool:
        """Cache the due sequences' full pages, and say whether each got a page for its next row."""
        for seq in list(self.due):
            known, length = len(seq.tokens), length_after(seq, in_flight)
            self.cache.advance(seq)
            if length >= seq.max_length:
                continue
            if not self.cache.extend(seq, length):
                return False
            # One token earlier than it would have to be, since one may be in flight by then.
            runs_out = min(len(seq.page_table) * PAGE_SIZE, seq.max_length - 1)
            seq.due_at = min(runs_out, (seq.num_cached_pages + 1) * PAGE_SIZE + 1)
            if known < seq.due_at:
                del self.due[seq]
        return True

    def _make_room(self) -> None:
        """Take back the pages that were kept for drafts, and then preempt the newest sequences."""
        for seq in self.decoding:
            if self.cache.trim(seq, len(seq.tokens)):
                self.due[seq] = None
        while not self._visit_due(None):
            self._preempt_newest()

    def _schedule_drafts(
        self, plan: DraftPlan, decodes: dict[Sequence, int], in_flight: ScheduledStep | None
    ) -> dict[Sequence, ScheduledSeq]:
        """Move the sequences that have a draft, or that the host works on, out of `decodes`."""
        budget = self.step_tokens - len(decodes)
        may_admit = min(len(self.waiting), self.limits.max_num_seqs - len(self.running))
        # Drafts leave prompts half of the budget, and a row of logits each.
        room = min(
            budget // 2 if self._prefilling or may_admit else budget,
            self.limits.max_num_logits - len(self.running) - may_admit,
        )
        others = schedule_drafts(plan, room, decodes, in_flight, self.cache)
        self.due.update(dict.fromkeys(others))
        for seq in self._seen_by_host:
            if seq in decodes:
                others[seq] = ScheduledSeq(decodes.pop(seq), None, 1, 1, ())
        return others

    def _schedule_chunk(self, seq: Sequence, budget: int) -> ScheduledSeq | None:
        start = seq.num_prefilled
        end = self.cache.fit_chunk(seq, min(seq.prefill_length, start + budget))
        if seq.group.images is not None:
            end = seq.group.images.fit_chunk(start, end)
        seq.num_prefilled = end
        if end == start:
            return None
        # Later sequences may read these pages in this very step: writes come before reads.
        self.cache.cache_full_pages(seq, end)
        samples = end == len(seq.tokens) < seq.max_length
        if samples:
            self._start_decoding(seq)
        elif end == seq.prefill_length:
            del self._prefilling[seq]
        token_ids, next_token = seq.tokens[start:end], seq.tokens[end : end + 1]
        return ScheduledSeq(seq.slot, start, end - start, int(samples), token_ids, *next_token)

    def _prompts(self, admitted: list[Sequence], admit: bool) -> Iterator[Sequence]:
        """Sequences with a prompt to run. Each newcomer is admitted only when it is asked for.

        One that must wait lets others pass. A slot stays free for it, unless it waits for the
        tower, which may have minutes of work before it.
        """
        yield from list(self._prefilling)
        line: Iterator[Sequence] = iter(self.waiting)
        deferred = at_tower = 0
        while admit and self._room > deferred and at_tower < _MOST_PASSED:
            if (seq := next(line, None)) is None or seq.remote_prefill:
                return
            if self.adapters.must_wait(seq, self.waiting) or self.cache.must_wait(seq):
                deferred += 1
            elif self._images.must_wait(seq):
                at_tower += 1
            elif self._admit(seq):
                admitted.append(seq)
                yield seq
                line = islice(self.waiting, deferred + at_tower, None)
            else:
                return

    @property
    def _room(self) -> int:
        """How many more sequences may run."""
        return min(len(self._free_slots), self.step_tokens - len(self.running))

    def _admit(self, seq: Sequence) -> bool:
        if self._grow_slots(self._free_slots[0]) < self._free_slots[0]:
            return False
        if not self.cache.allocate(seq, self.waiting):
            return False
        seq.num_prefilled = seq.num_cached_pages * PAGE_SIZE
        seq.slot = heapq.heappop(self._free_slots)
        self.adapters.take(seq)
        self._images.add(seq)
        if not seq.begun:
            seq.cached_tokens = seq.num_prefilled
            seq.begin()
        elif not seq.first_token_at:
            seq.cached_tokens = min(seq.cached_tokens, seq.num_prefilled)
        del self.waiting[seq]
        self.running[seq] = self._prefilling[seq] = None
        if seq.is_steered or seq.hidden_states:
            self._seen_by_host[seq] = None
        return True

    def _start_decoding(self, seq: Sequence) -> None:
        del self._prefilling[seq]
        self.decoding[seq] = seq.slot
        self.due[seq] = self._unknown_to_device[seq] = None

    def _preempt_newest(self) -> None:
        """One whose images this engine lacks could not start again, so it goes last."""
        newest = reversed(self.running)
        may_go = (seq for seq in newest if not seq.group.images or seq.group.images.can_rerun)
        self._preempt(next(may_go, None) or next(reversed(self.running)))

    def _preempt(self, seq: Sequence) -> None:
        self.requeue(seq)
        self.preemptions += 1

    def _stop_running(self, seq: Sequence) -> None:
        del self.running[seq]
        if self.decoding.pop(seq, None):
            self.cache.cache_full_pages(seq, len(seq.tokens) - 1)
        for members in (self._prefilling, self.due, self._seen_by_host, self._unknown_to_device):
            members.pop(seq, None)
        self.cache.free(seq)
        self.adapters.release(seq)
        self._images.remove(seq)
        heapq.heappush(self._free_slots, seq.slot)
        seq.num_prefilled = seq.slot = 0
