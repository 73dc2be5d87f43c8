"""Prefix hits for models with recurrent layers, from states that are saved at page boundaries."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from ..limits import PAGE_SIZE
from .cache_manager import CacheManager
from .output import ScheduledStep
from .page_pool import FollowsPages, PagePool
from .sequence import Sequence

# A save costs a copy of the state, and in a prompt a step, so it has to spare this many pages.
_PAGES_APART = 4
# A template may write the end of a prompt differently in the next turn, as Qwen's does `<think>`.
_PROMPT_END_TOKENS = 8
# Replies hold up to two entries each, and must leave some for prompts.
_ENTRIES_FOR_A_REPLY = 3


@dataclass(slots=True)
class _Saves:
    """A running sequence's saves. Places are counted in pages."""

    last: int
    held: list[tuple[int, bytes]] = field(default_factory=list)
    """The entries of its reply's newest saves, with their hashes."""


@dataclass(slots=True)
class _Tentative:
    """A copy of a decoding sequence's slot, whose use depends on the tokens that are accepted."""

    step: ScheduledStep
    seq: Sequence
    entry: int
    length: int
    """The sequence's tokens before the step. The copy serves no start below that."""


class RecurrentManager(CacheManager):
    """Trims a prefix hit to the deepest saved state, and chooses where states are saved.

    `states` has the entries, each a copy of a whole slot, under the hash of the page at whose end
    it was taken. A step restores before its forward pass and saves after it.

    A slot's state has taken in a decoding sequence's first row of the step, and its log has the
    draft's rows. So a copy serves any start from past that row to past the last accepted one.
    """

    can_rewind = False

    def __init__(self, pool: PagePool, states: PagePool) -> None:
        super().__init__(pool)
        self.pools["saved"] = self._states = states
        pool.listeners.append(FollowsPages(states))
        self.shares_prefixes = states.ceiling > 0
        self._saves: dict[Sequence, _Saves] = {}
        self._promised: dict[Sequence, list[int]] = {}  # Where a prompt's chunks are yet to be cut.
        self._replies: dict[Sequence, _Saves] = {}  # Those that may save as they decode.
        self._tentative: list[_Tentative] = []
        # The entries that the step being planned reads and writes, which are held meanwhile.
        self._restoring: dict[Sequence, int] = {}
        self._saving: dict[Sequence, int] = {}

    def must_wait(self, seq: Sequence) -> bool:
        if not self._promised:
            return False
        hashes = self._page_hashes(seq, seq.reusable_tokens // PAGE_SIZE)
        return any(
            pages <= len(hashes)
            and hashes[pages - 1] == other.page_hashes[pages - 1]
            and not any(deeper in self._states for deeper in hashes[pages:])
            for other, promised in self._promised.items()
            for pages in promised
        )

    def fit_chunk(self, seq: Sequence, end: int) -> int:
        while (promised := self._promised.get(seq)) and promised[0] * PAGE_SIZE <= end:
            if entries := self._states.take(1):
                self._saving[seq] = entries[0]
                return promised[0] * PAGE_SIZE
            self._pass_promise(seq)
        return end

    def advance(self, seq: Sequence) -> None:
        super().advance(seq)
        has_room = len(self._replies) < self._states.ceiling // _ENTRIES_FOR_A_REPLY
        if has_room and seq.group.is_public:
            self._replies[seq] = self._saves[seq]

    def complete(self, step: ScheduledStep, in_flight: ScheduledStep | None) -> None:
        super().complete(step, in_flight)
        output, states = step.output, self._states
        # A prompt's state is certain, and the stream puts its save before any later step's restore.
        for seq, entry in self._saving.items():
            states.cache_full_page(entry, seq.page_hashes[self._pass_promise(seq) - 1])
            output.saves.append((seq.slot, entry))
        output.restores = [(entry, seq.slot) for seq, entry in self._restoring.items()]
        for seq, saves in self._replies.items():
            if self._may_reach_next_save(seq, saves, step, in_flight) and (free := states.take(1)):
                self._tentative.append(_Tentative(step, seq, free[0], len(seq.tokens)))
                output.saves.append((seq.slot, free[0]))
            # The older save serves if the reply ends now, and is cut or written anew at its end.
            elif len(saves.held) > 1 and len(seq.tokens) > (saves.last + 1) * PAGE_SIZE:
                self._drop_oldest(saves)
        states.release([*self._restoring.values(), *self._saving.values()])
        self._restoring, self._saving = {}, {}

    def commit(self, step: ScheduledStep) -> None:
        tentative, self._tentative = self._tentative, []
        for save in tentative:
            seq = save.seq
            if save.step is not step:
                save.length = len(seq.tokens)
                self._tentative.append(save)
                continue
            pages = (len(seq.tokens) - 1) // PAGE_SIZE
            if pages * PAGE_SIZE >= save.length:
                self._register(seq, save.entry, pages)
            self._states.release([save.entry])

    def free(self, seq: Sequence) -> None:
        super().free(seq)
        self._promised.pop(seq, None)
        self._replies.pop(seq, None)
        self._states.release([entry for entry, _ in reversed(self._saves.pop(seq).held)])
        self._states.release([save.entry for save in self._tentative if save.seq is seq])
        self._tentative = [save for save in self._tentative if save.seq is not seq]

    def _usable_pages(self, seq: Sequence, found: int) -> int:
        if seq.remote_prefill:  # Its state arrives.
            return found
        hashes, states = seq.page_hashes, self._states
        return next((pages for pages in range(found, 0, -1) if hashes[pages - 1] in states), 0)

    def _admitted(self, seq: Sequence, found: int, waiting: Iterable[Sequence]) -> None:
        hits = seq.num_cached_pages
        saves = self._saves[seq] = _Saves(hits)
        if seq.remote_prefill or seq.group.cache_salt is None:
            return
        if hits:
            [self._restoring[seq]] = entries = self._states.lookup([seq.page_hashes[hits - 1]])
            self._states.share(entries)
        end = min(seq.reusable_tokens, seq.prefill_length - _PROMPT_END_TOKENS) // PAGE_SIZE
        for pages in sorted({end, *self._branch_points(seq, found, waiting)}):
            if saves.last + _PAGES_APART <= pages <= end:
                saves.last = pages
                if seq.page_hashes[pages - 1] not in self._states:
                    self._promised.setdefault(seq, []).append(pages)

    def _pass_promise(self, seq: Sequence) -> int:
        promised = self._promised[seq]
        if len(promised) == 1:
            del self._promised[seq]
        return promised.pop(0)

    def _may_reach_next_save(
        self, seq: Sequence, saves: _Saves, step: ScheduledStep, in_flight: ScheduledStep | None
    ) -> bool:
        known, pending = len(seq.tokens), in_flight.num_pending(seq) if in_flight else 0
        rows = step.num_pending(seq)
        boundary = (known + pending + rows - 1) // PAGE_SIZE * PAGE_SIZE
        earliest = max(known + min(pending, 1), (saves.last + _PAGES_APART) * PAGE_SIZE)
        return rows > 0 and boundary >= earliest

    def _register(self, seq: Sequence, entry: int, pages: int) -> None:
        self.cache_full_pages(seq, pages * PAGE_SIZE)
        saves, page_hash = self._saves[seq], seq.page_hashes[pages - 1]
        self._states.cache_full_page(entry, page_hash)
        # Another sample with the same tokens may have been first.
        entries = self._states.lookup([page_hash])
        self._states.share(entries)
        saves.last = pages
        saves.held.append((entries[0], page_hash))
        if len(saves.held) > 2:
            self._drop_oldest(saves)

    def _drop_oldest(self, saves: _Saves) -> None:
        entry, page_hash = saves.held.pop(0)
        self._states.release([entry])
        if not self._states.is_held(entry):
            self._states.discard(page_hash)
