"""The stages that restore recurrent states before a forward pass, and save them after it."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain

from torch import Tensor

from ..ops import Ops
from ..ops.host_io import HostIO
from ..ops.replay import Stage
from ..ops.request_table import LIST_START
from ..scheduler.output import SchedulerOutput
from .kv_cache import KVCache
from .regions import Regions


class StateCopier:
    """Copies whole slots from and to the cache's saved entries. Most steps need neither stage."""

    def __init__(self, ops: Ops, host_io: HostIO, cache: KVCache, max_num_seqs: int) -> None:
        words = LIST_START + 2 * max_num_seqs
        self._regions = regions = Regions(host_io, restores=words, saves=words)
        slots, saved = cache.indices("slot"), cache.indices("saved")
        copy = partial(_copy, ops, cache.tensors)
        self.restore = Stage(partial(copy, regions["restores"], saved, slots), 1)
        self.save = Stage(partial(copy, regions["saves"], slots, saved), 1)

    def upload(self, step: SchedulerOutput) -> None:
        regions = self._regions
        words = regions.transfer.begin_upload()
        regions.write_list(words, "restores", _flat(step.restores), 2)
        regions.transfer.upload(regions.write_list(words, "saves", _flat(step.saves), 2))


def _flat(moves: Iterable[tuple[int, int]]) -> array[int]:
    return array("i", chain.from_iterable(moves))


def _copy(
    ops: Ops,
    cache: Sequence[Tensor],
    moves: Tensor,
    sources: Sequence[int],
    targets: Sequence[int],
    rows: int,
) -> None:
    for source, target in zip(sources, targets, strict=True):
        ops.copy_entries(moves, cache[source], cache[target])
