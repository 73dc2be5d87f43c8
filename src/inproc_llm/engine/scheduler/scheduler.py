"""Continuous batching with chunked prefill: prefill, decode and draft tokens share one budget."""

from __future__ import annotations

import heapq
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

from ..limits import PAGE_SIZE, StepLimits, pages_for
from .page_pool import PUBLIC_SALT, PagePool, extend_page_hashes
from .sequence import Sequence

# After running out of memory, try twice the tokens this often.
_STEPS_BEFORE_RETRY = 256


class ScheduledSeq(NamedTuple):
    """A sequence's rows in a step. The last `outputs` are sampled; all but one check a draft.

    The token id `~row` stands for whatever the step before samples at that output row.
    """

    sequence: Sequence
    start: int
    token_ids: list[int]
    outputs: int

    @property
    def valid_end(self) -> int:
        """Where the rows end that were right, once the accepted tokens are appended."""
        if self.outputs:
            return len(self.sequence.tokens) - 1
        return self.start + len(self.token_ids)


# Half the time of `ScheduledSeq(...)`, which counts with hundreds of them a step.
_new_chunk = partial(tuple.__new__, ScheduledSeq)


class Scheduler:
    """Chooses each step's tokens, and gives sequences their slots and pages."""

    def __init__(
        self, pool: PagePool, limits: StepLimits, grow_slots: Callable[[int], int]
    ) -> None:
        self.pool = pool
        self.limits = limits
        self.running: dict[Sequence, None] = {}  # Oldest first.
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.preemptions = 0
        self.step_tokens = limits.max_num_batched_tokens
        """The most tokens in a step: below the limit while memory is short."""
        self._steps_since_resize = 0
        self._admitted: list[Sequence] = []  # By the latest plan.
        self._grow_slots = grow_slots
        self._free_slots = list(range(1, limits.max_num_seqs + 1))

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._stop_running(sequence)
        else:
            self.waiting.pop(sequence, None)
        if not self.running and not self.waiting:
            self.step_tokens = self.limits.max_num_batched_tokens
            self._admitted = []

    def decoding(self) -> list[Sequence]:
        """The running sequences that owe one token, and so may be given a draft."""
        return [seq for seq in self.running if seq.num_computed_tokens == len(seq.tokens) - 1]

    def prompt_rows(self) -> int:
        """About how many prompt tokens want to share the next step."""
        admissible = islice(self.waiting, min(self.limits.max_num_seqs - len(self.running), 1))
        owed = [len(seq.tokens) - seq.num_computed_tokens for seq in (*self.running, *admissible)]
        return sum(owed) - owed.count(1)

    def schedule(self) -> list[ScheduledSeq]:
        """One token for each decoding sequence, then drafts, then prompts, oldest first.

        An empty plan with sequences waiting means that the first cannot get its memory.
        """
        self._admitted = []
        self._steps_since_resize += 1
        if self._steps_since_resize > _STEPS_BEFORE_RETRY:
            self._resize_steps(min(2 * self.step_tokens, self.limits.max_num_batched_tokens))
        preempted = self._give_pages_to_running()
        decoding = self.decoding()
        budget = self.step_tokens - len(decoding)
        prefilling = len(self.running) - len(decoding)
        may_admit = min(len(self.waiting), self.limits.max_num_seqs - len(self.running))
        # Drafts leave prompts half of the budget, and an output row each.
        draft_room = min(
            budget // 2 if prefilling or may_admit else budget,
            self.limits.max_num_logits - len(self.running) - may_admit,
        )
        plan = []
        for seq in decoding:
            token_ids = seq.tokens[-1:]
            if seq.draft:
                draft = self._fit_draft(seq, 0 if preempted else draft_room)
                token_ids += draft
                draft_room -= len(draft)
                budget -= len(draft)
            outputs = len(token_ids) if len(seq.tokens) < seq.max_length else 0
            plan.append(_new_chunk((seq, seq.num_computed_tokens, token_ids, outputs)))
        # After a preemption, a newcomer would only take the pages that were just freed.
        admit = not (preempted and self.running)
        for seq in self._prefilling(admit) if budget and (prefilling or may_admit) else ():
            end = min(len(seq.tokens), seq.num_computed_tokens + budget)
            outputs = int(end == len(seq.tokens) < seq.max_length)
            plan.append(
                ScheduledSeq(
                    seq, seq.num_computed_tokens, seq.tokens[seq.num_computed_tokens : end], outputs
                )
            )
            # Later sequences may read these pages in this very step: writes come before reads.
            self._cache_full_pages(seq, end)
            budget -= end - seq.num_computed_tokens
            if not budget:
                break
        return plan

    def schedule_ahead(self, in_flight: Iterable[ScheduledSeq]) -> list[ScheduledSeq]:
        """As `schedule`, while the plan before, which has no drafts, is not yet committed.

        This assumes that no in-flight sequence hits EOS. If one does, its extra token writes KV to
        a page that is not prefix-cached. Stream order puts that write before any reuse of the page.
        The plan is empty if it would take a preemption, which must wait for the real tokens.
        """
        presumed = []
        row = 0
        for seq, start, token_ids, outputs in in_flight:
            if not seq.ended:
                seq.num_computed_tokens = start + len(token_ids)
                if outputs and seq.num_computed_tokens + 1 < seq.max_length:
                    seq.tokens.append(~row)
                    presumed.append(seq)
            row += outputs
        try:
            return self.schedule() if self._extend_running() else []
        finally:
            for seq in presumed:
                seq.tokens.pop()

    def admit_remote_prefill(self) -> Sequence | None:
        """Admit the next in line, if another engine has run its prompt and there is room.

        `schedule` leaves these alone: they decode at once, so they must get their drafts first.
        """
        seq = self._next_to_admit()
        if seq is None or seq.remote_prefill is None:
            return None
        return seq if self._extend_running() and self._admit(seq) else None

    def skip_prompt(self, seq: Sequence) -> None:
        """Account for a prompt whose cache was written from outside."""
        seq.num_computed_tokens = seq.prompt_length
        self._cache_full_pages(seq, seq.num_computed_tokens)

    def commit(self, chunk: ScheduledSeq) -> None:
        """Account for a chunk that has run, once its accepted tokens are appended."""
        seq = chunk.sequence
        seq.num_computed_tokens = chunk.valid_end
        if seq.num_computed_tokens // PAGE_SIZE > seq.num_cached_pages:
            self._cache_full_pages(seq, seq.num_computed_tokens)
        if chunk.outputs > 1 and len(seq.page_table) > (needed := pages_for(len(seq.tokens))):
            self.pool.release(seq.page_table[needed:])
            del seq.page_table[needed:]

    def undo_step(self, keep_running: bool = False) -> None:
        """After the latest plan failed midway, start everyone again, or only those it admitted.

        The plan has prefix-cached pages that it never wrote, and its newcomers may hold them.
        """
        self.pool.forget_prefixes()
        for seq in reversed(self._admitted if keep_running else list(self.running)):
            if seq in self.running:
                self._preempt(seq)
        for seq in self.running:
            seq.num_cached_pages = 0

    def shrink_steps(self, tokens: int) -> None:
        """Plan at most this many tokens a step, for a while."""
        self._resize_steps(tokens)
        while len(self.running) > tokens:
            self._preempt(next(reversed(self.running)))

    def _resize_steps(self, tokens: int) -> None:
        self.step_tokens = tokens
        self._steps_since_resize = 0

    def _short_of_pages(self) -> list[Sequence]:
        return [seq for seq in self.running if len(seq.page_table) * PAGE_SIZE < len(seq.tokens)]

    def _extend_running(self) -> bool:
        return all(self._extend(seq, len(seq.tokens)) for seq in self._short_of_pages())

    def _give_pages_to_running(self) -> bool:
        """Find a page for each token that needs one, and say whether that took a preemption."""
        before = self.preemptions
        for seq in self._short_of_pages():
            while seq in self.running and not self._extend(seq, len(seq.tokens)):
                self._preempt(next(reversed(self.running)))
        return self.preemptions > before

    def _extend(self, seq: Sequence, tokens: int) -> bool:
        missing = pages_for(tokens) - len(seq.page_table)
        pages = self.pool.take(missing) if missing > 0 else []
        if pages is None:
            return False
        seq.page_table.extend(pages)
        return True

    def _fit_draft(self, seq: Sequence, room: int) -> list[int]:
        length = len(seq.tokens)
        # Checking a draft gives one token more, which must fit too.
        draft, seq.draft = seq.draft[: max(min(room, seq.max_length - length - 1), 0)], []
        if not self._extend(seq, length + len(draft)):
            del draft[len(seq.page_table) * PAGE_SIZE - length :]
        return draft

    def _prefilling(self, admit: bool) -> Iterator[Sequence]:
        """Sequences with a prompt to run. Each newcomer is admitted only when it is asked for."""
        yield from [seq for seq in self.running if seq.num_computed_tokens < len(seq.tokens) - 1]
        while (
            admit and (seq := self._next_to_admit()) and not seq.remote_prefill and self._admit(seq)
        ):
            yield seq

    def _next_to_admit(self) -> Sequence | None:
        has_room = self._free_slots and len(self.running) < self.step_tokens
        return next(iter(self.waiting), None) if has_room else None

    def _admit(self, seq: Sequence) -> bool:
        """Give a sequence pages for all its tokens at once, so that its prefill never stalls."""
        if self._grow_slots(self._free_slots[0]) < self._free_slots[0]:
            return False
        hits = self.pool.lookup(self._page_hashes(seq, seq.reusable_tokens // PAGE_SIZE))
        self.pool.share(hits)
        fresh = self.pool.take(pages_for(len(seq.tokens) + bool(seq.remote_prefill)) - len(hits))
        if fresh is None:
            self.pool.release(hits)
            return False
        seq.page_table.extend(hits + fresh)
        seq.num_cached_pages = len(hits)
        seq.num_computed_tokens = len(hits) * PAGE_SIZE
        seq.slot = heapq.heappop(self._free_slots)
        if not seq.begun:
            seq.cached_tokens = seq.num_computed_tokens
            seq.begin()
        del self.waiting[seq]
        self.running[seq] = None
        self._admitted.append(seq)
        return True

    def _page_hashes(self, seq: Sequence, pages: int) -> list[bytes]:
        """The digests of a sequence's first pages; none if it may not use the cache."""
        salt = seq.group.cache_salt
        if salt is None:
            return []
        page_hashes = seq.page_hashes
        extend_page_hashes(page_hashes, salt, seq.tokens, pages)
        return page_hashes if pages == len(page_hashes) else page_hashes[:pages]

    def _cache_full_pages(self, seq: Sequence, tokens: int) -> None:
        page_hashes = self._page_hashes(seq, tokens // PAGE_SIZE)
        listeners = self.pool.listeners if seq.group.cache_salt == PUBLIC_SALT else ()
        for index in range(seq.num_cached_pages, len(page_hashes)):
            if self.pool.cache_full_page(seq.page_table[index], page_hashes[index]):
                for listener in listeners:
                    parent = page_hashes[index - 1] if index else PUBLIC_SALT
                    page_tokens = seq.tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE]
                    listener.stored(page_hashes[index], parent, page_tokens)
        seq.num_cached_pages = tokens // PAGE_SIZE

    def _preempt(self, seq: Sequence) -> None:
        self._stop_running(seq)
        self.waiting[seq] = None
        self.waiting.move_to_end(seq, last=False)
        self.preemptions += 1

    def _stop_running(self, seq: Sequence) -> None:
        del self.running[seq]
        self.pool.release(seq.page_table)
        del seq.page_table[:]
        heapq.heappush(self._free_slots, seq.slot)
        seq.num_computed_tokens = seq.slot = 0
        seq.draft = []
