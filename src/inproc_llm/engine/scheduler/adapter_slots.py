"""Which adapter has which of the device's slots, and who may take one next."""

from __future__ import annotations

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping, Reversible

from .output import AdapterRows, ScheduledSeq
from .sequence import Sequence


class AdapterSlots:
    """An adapter holds a slot while a sequence runs with it, and stays there until that is needed.

    A sequence that finds no slot lets others pass, so that those of one adapter run together. Those
    with an adapter pass only if they were already waiting, so a slot is sure to come free.
    """

    def __init__(self) -> None:
        self.count = 0
        """How many slots there are. It may fall only once every adapter is forgotten."""
        self._slot_of: OrderedDict[str, int] = OrderedDict()  # Least recently used first.
        self._holders: Counter[str] = Counter()
        self._last_to_pass: dict[Sequence, int] = {}  # For each that found no slot: an id.

    def must_wait(self, seq: Sequence, waiting: Reversible[Sequence]) -> bool:
        """Asked of the waiting sequences in their order."""
        if seq.adapter is None:
            return False
        if seq.adapter.digest not in self._holders and len(self._holders) >= self.count:
            self._last_to_pass.setdefault(seq, next(reversed(waiting)).id)
            return True
        first, last = next(iter(self._last_to_pass.items()), (seq, 0))
        return first is not seq and seq.id > last and bool(self._holders)

    def take(self, seq: Sequence) -> None:
        if seq.adapter is None:
            return
        self.withdraw(seq)
        digest, slot_of = seq.adapter.digest, self._slot_of
        if digest not in slot_of:
            if len(slot_of) == self.count:
                del slot_of[next(idle for idle in slot_of if idle not in self._holders)]
            slot_of[digest] = min(set(range(self.count)).difference(slot_of.values()))
        slot_of.move_to_end(digest)
        self._holders[digest] += 1

    def release(self, seq: Sequence) -> None:
        if seq.adapter is not None:
            self._holders[seq.adapter.digest] -= 1
            if not self._holders[seq.adapter.digest]:
                del self._holders[seq.adapter.digest]

    def withdraw(self, seq: Sequence) -> None:
        """It waits no longer."""
        self._last_to_pass.pop(seq, None)

    def forget(self, digest: str) -> None:
        """No sequence has this adapter any more."""
        self._slot_of.pop(digest, None)

    def rows(
        self, decodes: Iterable[Sequence], others: Mapping[Sequence, ScheduledSeq]
    ) -> list[AdapterRows]:
        """Each adapter's rows in a step, by slot."""
        if not self._holders:
            return []
        used: dict[int, AdapterRows] = {}
        row = 0
        for seq in (*decodes, *others):
            count = others[seq].num_tokens if seq in others else 1
            if (adapter := seq.adapter) is not None:
                slot = self._slot_of[adapter.digest]
                if slot not in used:
                    used[slot] = AdapterRows(slot, adapter, array("i"))
                used[slot].rows.extend(range(row, row + count))
            row += count
        return [used[slot] for slot in sorted(used)]
