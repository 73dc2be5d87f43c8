"""The engine thread's record of adapters: which are in use, and what is kept for them."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable

from ..errors import LLMError
from .memory import format_bytes, is_out_of_memory
from .runner.model_runner import ModelRunner
from .scheduler.page_pool import prefix_root
from .scheduler.scheduler import Scheduler
from .types import Adapter


class LoraTracker:
    """A version of an adapter lives while it is loaded or a request has it.

    Until then the device's slots have room for it, and the prefix cache keeps its pages.
    """

    def __init__(self, scheduler: Scheduler, runner: ModelRunner, max_loras: int) -> None:
        self._max_loras = max_loras
        self._scheduler, self._runner = scheduler, runner
        self._live: dict[str, Adapter] = {}
        self._loaded: set[str] = set()
        self._requests: Counter[str] = Counter()
        self._may_have_ended = False

    def set_loaded(self, adapters: Iterable[Adapter]) -> None:
        loaded = {adapter.digest: adapter for adapter in adapters}
        self._live |= loaded
        self._loaded = set(loaded)
        self._may_have_ended = True

    def hold(self, adapter: Adapter) -> None:
        self._live[adapter.digest] = adapter
        self._requests[adapter.digest] += 1

    def release(self, adapter: Adapter) -> None:
        self._requests[adapter.digest] -= 1
        self._may_have_ended |= adapter.digest not in self._loaded

    def reserve(self, adapter: Adapter) -> None:
        """Between steps, make the slots fit an adapter. If they cannot, they fit what they did."""
        store, most = self._runner.loras, self._max_loras
        live = {**self._live, adapter.digest: adapter}
        # A second slot lets a replacement start while requests still run on the old version.
        count = min(max(1 << (len(live) - 1).bit_length(), 2, store.num_slots), most)
        if store.holds(adapter) and store.num_slots == count:
            return
        before = [one for one in live.values() if store.holds(one)], store.num_slots
        if self._resize([*before[0], adapter], count):
            return
        if before[0]:
            self._runner.resize_loras(*before)
        size = sum(packed.weights.nbytes for packed in adapter.packed)
        raise LLMError(
            f"There is no memory for {count} slots of the adapter {adapter.name!r}, at "
            f"{format_bytes(size)} each. Free some memory on the device, or lower max_loras."
        )

    def reserve_loaded(self) -> None:
        """After a sleep. An adapter that does not fit fails its own requests."""
        for digest in self._loaded:
            with contextlib.suppress(LLMError):
                self.reserve(self._live[digest])

    def sweep(self) -> None:
        """Between steps, drop what is kept for the versions that have ended."""
        if not self._may_have_ended:
            return
        self._may_have_ended = False
        for digest in self._live.keys() - self._loaded - (+self._requests).keys():
            del self._requests[digest]
            self._scheduler.cache.pool.forget_root(prefix_root(self._live.pop(digest)).salt)
            self._scheduler.adapters.forget(digest)
            self._runner.loras.forget(digest)
        if not self._live and self._runner.loras.num_slots:
            self._resize([], 0)

    def _resize(self, adapters: list[Adapter], count: int) -> bool:
        self._runner.host_io.attach()
        try:
            self._runner.resize_loras(adapters, count)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            self._runner.resize_loras([], 0)
            return False
        self._scheduler.adapters.count = count
        return True
