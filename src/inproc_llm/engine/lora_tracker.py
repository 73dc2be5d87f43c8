"""The engine thread's record of adapters: which are in use, and what is kept for them."""

from __future__ import annotations

import logging
import math
import time
from collections import Counter
from collections.abc import Iterable

from ..errors import LLMError, ModelLoadError
from .memory import is_out_of_memory
from .models.placement import without_callers_modes
from .runner.model_runner import ModelRunner
from .scheduler.page_pool import prefix_root
from .scheduler.scheduler import Scheduler
from .types import Adapter

logger = logging.getLogger(__name__)

# How long the preparation of an adapter may hold up the next step.
_TURN_SECONDS = 0.05


class LoraTracker:
    """A version of an adapter lives while it is loaded or a request has it.

    Until then the device's slots have room for it, and the prefix cache keeps its pages.
    """

    def __init__(self, scheduler: Scheduler, runner: ModelRunner, max_loras: int) -> None:
        self._max_loras = self._most_slots = max_loras
        self._scheduler, self._runner = scheduler, runner
        self._live: dict[str, Adapter] = {}
        self._loaded: set[str] = set()
        self._requests: Counter[str] = Counter()
        self._may_have_ended = self._is_asleep = False

    @without_callers_modes()
    def start_with(self, adapter: Adapter) -> None:
        """On the loading thread: make room for the adapter that the LLM is made from."""
        self.set_loaded([adapter])
        try:
            self.reserve(adapter)
        except LLMError as error:
            raise ModelLoadError(str(error)) from None
        self._runner.loras.prepare(adapter, math.inf)
        self._runner.host_io.wait()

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
        store, live = self._runner.loras, {**self._live, adapter.digest: adapter}
        had, count = self._scheduler.adapters.count, self._slots_for(len(live))
        if self._is_asleep or (store.holds(adapter) and count == had):
            return
        held = [one for one in live.values() if store.holds(one)]
        problem = self._resize([*held, adapter], count)
        if problem and count > (fewer := max(had, 1)):
            problem = self._resize([*held, adapter], fewer)
            if not problem:
                logger.warning("There is memory for only %d adapters in a step.", fewer)
                self._most_slots = fewer
        if problem:
            self._resize(held, had)
            raise LLMError(f"The adapter {adapter.name!r} cannot be put on the device. {problem}")

    def prepare(self, adapter: Adapter) -> bool:
        """Between steps, take a short turn at an adapter's DoRA gains. False if it needs more."""
        deadline = time.monotonic() + _TURN_SECONDS
        return self._is_asleep or self._runner.loras.prepare(adapter, deadline)

    def sleep(self) -> None:
        """The runner has freed the slots, and nothing may be put on the device."""
        self._is_asleep = True

    def wake(self) -> None:
        """If the slots do not fit now, each request tries again for its own adapter."""
        self._is_asleep = False
        if self._live:
            self._resize(list(self._live.values()), self._slots_for(len(self._live)))

    def sweep(self) -> None:
        """Between steps, drop what is kept for the versions that have ended."""
        if not self._may_have_ended:
            return
        self._may_have_ended = False
        for digest in self._live.keys() - self._loaded - (+self._requests).keys():
            del self._requests[digest]
            self._scheduler.cache.pool.forget_root(prefix_root(self._live.pop(digest)).salt)
            self._scheduler.adapters.forget(digest)
        if not self._live and self._scheduler.adapters.count:
            self._resize([], 0)
            self._most_slots = self._max_loras

    def _slots_for(self, versions: int) -> int:
        """New slots need new recordings, which `graphs="load"` allows only while loading."""
        if self._runner.recordings.all_ahead:
            return self._most_slots
        # A second slot lets a replacement start while requests still run on the old version.
        wanted = max(1 << (versions - 1).bit_length(), 2, self._scheduler.adapters.count)
        return min(wanted, self._most_slots)

    def _resize(self, adapters: list[Adapter], count: int) -> str | None:
        """Returns what went wrong, and then there are no slots."""
        try:
            self._runner.resize_loras(adapters, count)
        except Exception as error:
            self._runner.resize_loras([], 0)
            advice = " Free some memory, or lower max_loras." if is_out_of_memory(error) else ""
            return f"{error!r}.{advice}"
        self._scheduler.adapters.count = count
        return None
