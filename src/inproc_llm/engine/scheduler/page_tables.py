"""The running sequences' page tables in one pool."""

from __future__ import annotations

from array import array
from collections.abc import Callable

from ..limits import pages_for
from .output import NewPages
from .page_pool import PagePool
from .sequence import Sequence


class PageTables:
    """Changes the tables, and remembers what the device has not seen."""

    def __init__(self, pool: PagePool, table_of: Callable[[Sequence], array[int]]) -> None:
        self._pool = pool
        self._table_of = table_of
        self._changed_from: dict[Sequence, int] = {}

    def extend(self, seq: Sequence, num_tokens: int) -> bool:
        table = self._table_of(seq)
        missing = pages_for(num_tokens) - len(table)
        if missing <= 0:
            return True
        if (pages := self._pool.take(missing)) is None:
            return False
        self._changed_from.setdefault(seq, len(table))
        table.extend(pages)
        return True

    def trim(self, seq: Sequence, num_tokens: int) -> bool:
        """Release the pages past `num_tokens`, and say whether there were any."""
        table, kept = self._table_of(seq), pages_for(num_tokens)
        # Page 0 stands in for those that a sliding window has passed.
        spare = list(filter(None, table[kept:]))
        self._pool.release(spare)
        del table[kept:]
        if self._changed_from.get(seq, 0) >= kept:
            self._changed_from.pop(seq, None)
        return bool(spare)

    def send_again(self, seq: Sequence) -> None:
        self._changed_from[seq] = 0

    def take_changes(self) -> list[NewPages]:
        changes, self._changed_from = self._changed_from, {}
        table_of = self._table_of
        return [NewPages(seq.slot, first, table_of(seq)[first:]) for seq, first in changes.items()]
