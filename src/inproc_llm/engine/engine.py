"""The engine as other threads see it: an inbox in front of one thread that owns everything."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from typing import Any, Literal, TypeVar

import torch

from ..errors import (
    ContextLengthError,
    EngineAsleepError,
    EngineClosedError,
    InvalidRequestError,
    LLMError,
    QueueFullError,
)
from ..results import Stats
from ..settings import Settings
from .barrier import Gate
from .core import Loop
from .drafter import Drafter
from .limits import PAGE_SIZE
from .loader.load import LoadedModel
from .output_queue import Channel, wake
from .scheduler.page_pool import CacheListener
from .sizing import Sizes
from .sleep import SleepMode
from .types import Job, Promise
from .weight_sync import WeightUpdater

logger = logging.getLogger(__name__)
T = TypeVar("T")

# A user's function may hold the thread for ever; closing must not.
_JOIN_SECONDS = 30


class Engine:
    """Every method may be called from any thread."""

    def __init__(
        self,
        loaded: LoadedModel,
        sizes: Sizes,
        settings: Settings,
        drafter: Drafter | None,
    ) -> None:
        model = loaded.model
        self.sizes = sizes
        self.vocab_size = model.vocab_size
        self.layer_count = model.layer_count
        self.hidden_size = model.hidden_size
        self.cache_parts = tuple(model.cache_parts)
        self.asleep = False
        """While set, new requests are refused."""
        self.busy_since: float | None = None
        """When the step or call that is now running began, by `time.monotonic`."""
        self._max_waiting = settings.max_waiting
        self._inbox: queue.SimpleQueue[Callable[[Gate], None]] = queue.SimpleQueue()
        self._open: dict[Channel, int] = {}  # Each request's unfinished samples.
        self._open_samples = 0
        self._calls: set[Future[Any]] = set()
        # Re-entrant, since the garbage collector may close the engine at any point.
        self._lock = threading.RLock()
        self._closed_because: str | None = None
        self._pid = os.getpid()
        self._loop: Loop | None = Loop(model, sizes, settings, drafter, self._forget)
        # Only now: building the loop tries the kernels, and may fall back.
        self.backend = model.ops.name
        self._last_stats = Stats(0, 0, 0, 0, self.backend)
        digests, variant = loaded.info.weight_digests, _variant(loaded, settings)
        self._updater = WeightUpdater(model.weights, digests, variant, self.fail)
        self._sleep_mode = SleepMode(self._updater)
        self._sleeps: set[Future[None]] = set()  # Those that no wake or cancel has undone.
        self._thread = threading.Thread(target=self._serve, name="inproc-llm", daemon=True)
        self._thread.start()

    @property
    def closed(self) -> bool:
        return self._closed_because is not None

    @property
    def forked(self) -> bool:
        """Whether this is a child process, which has the engine's memory but not its thread."""
        return os.getpid() != self._pid

    @property
    def weights_id(self) -> str:
        """The same for the same weights, in any process."""
        return self._updater.weights_id

    @property
    def num_weight_updates(self) -> int:
        return self._updater.num_updates

    def check_open(self) -> None:
        if self.forked:
            raise EngineClosedError(
                "This LLM was loaded before the process forked, and its thread stayed behind. "
                "Load one in this process, or use threads."
            )
        if self._closed_because is not None:
            raise EngineClosedError(self._closed_because)

    def check_may_wait(self) -> None:
        if threading.current_thread() is self._thread:
            raise LLMError(
                "A logits processor or proposer cannot call its own LLM: it runs on the engine's "
                "thread, which would wait for itself."
            )

    def submit(
        self, job: Job, *, paced: bool = False, private_root: bytes | None = None
    ) -> Channel:
        """Queue a request. A `paced` caller bounds its own number, and is never refused for it.

        Jobs with the same `private_root` share their prefixes even with the prefix cache off.
        """
        self.check_open()
        self.check_may_wait()
        self.check_fits(job)
        channel = Channel(job.sampling.timeout, self._abort)
        with self._lock:
            self.check_open()
            if self.asleep:
                raise EngineAsleepError("The engine is asleep: call `wake()` first.")
            waiting = self._open_samples - self.sizes.step.sequences
            if waiting >= self._max_waiting and not paced:
                raise QueueFullError(
                    f"{waiting:,} requests are waiting, and max_waiting={self._max_waiting:,}. "
                    "Try again later, raise max_waiting, or use the batch calls."
                )
            self._open[channel] = job.sampling.n
            self._open_samples += job.sampling.n
            self._inbox.put(lambda gate: gate.add(job, channel, private_root))
        return channel

    def update_weights(self, state_dict: Mapping[str, Any]) -> Future[None]:
        """Running requests finish on the old weights, and the others wait for the new ones."""
        self.check_open()
        tensors = self._updater.prepare(state_dict)

        def update(loop: Loop) -> None:
            # While the engine sleeps the device may be full, so the write waits for the wake.
            self._updater.apply(tensors, defer=self._sleep_mode.weights_offloaded)
            loop.pool.forget_prefixes()

        return self._call(update, after="running")

    def sleep(self) -> Future[None]:
        """New requests are refused from now on, unless the future is cancelled or fails."""
        self.check_open()
        with self._lock:
            future = self._call(self._sleep_mode.sleep, after="accepted")
            self.asleep = True
            self._sleeps.add(future)
        future.add_done_callback(self._undo_unfinished_sleep)
        return future

    def wake(self) -> Future[None]:
        self.check_open()
        with self._lock:
            undone = set(self._sleeps)
            return self._call(lambda loop: self._wake(loop, undone), "accepted" if undone else None)

    def reset_prefix_cache(self) -> Future[None]:
        """Running requests keep their pages, so this does not wait for them."""
        return self._call(lambda loop: loop.pool.forget_prefixes())

    def subscribe_to_cache(self, listener: CacheListener) -> None:
        """Tell `listener` of every public prefix that is cached, and then of each change."""
        self._call(lambda loop: loop.pool.subscribe(listener))

    def unsubscribe_from_cache(self, listener: CacheListener) -> None:
        self._call(lambda loop: loop.pool.listeners.remove(listener))

    def count_waiting_tokens(self) -> Future[int]:
        return self._call(lambda loop: sum(len(seq.tokens) for seq in loop.scheduler.waiting))

    def find_local_prefix(self, prompt: list[int]) -> Future[Promise]:
        """The cached pages at the start of `prompt`, which a KV transfer need not fetch."""
        return self._call(lambda loop: loop.transfers.promise(prompt))

    def note_failed_transfer(self, reason: str) -> None:
        self._call(lambda loop: loop.transfers.fall_back(reason))

    def stats(self) -> Stats:
        if self.forked:  # The lock may have been held at the fork.
            return self._last_stats
        with self._lock:
            if (loop := self._loop) is None:
                return self._last_stats
            running = len(loop.scheduler.running)
            return Stats(
                running=running,
                waiting=max(self._open_samples - running, 0),
                kv_tokens_used=loop.pool.used * PAGE_SIZE,
                kv_tokens_capacity=loop.pool.ceiling * PAGE_SIZE,
                backend=loop.model.ops.name,
                preemptions=loop.scheduler.preemptions,
                **dict(loop.totals),
            )

    def close(self) -> None:
        """Fail what is open, and wait for the thread to free the memory."""
        if not self.forked:
            self.fail("The LLM is closed.")
            if threading.current_thread() is not self._thread:
                self._thread.join(_JOIN_SECONDS)
                if self._thread.is_alive():
                    logger.warning("The engine is in a long step, and frees its memory after that.")
        self._sleep_mode.close()
        self._updater.close()

    def check_fits(self, job: Job) -> None:
        """Refuse a job that could not run even alone."""
        length, sampling, sizes = len(job.prompt), job.sampling, self.sizes
        if length == 0:
            raise InvalidRequestError("The prompt is empty: give at least one token.")
        needed = length + (sampling.max_tokens != 0)
        if needed > sizes.step.context:
            limit = (
                f"the context is {sizes.max_context:,} tokens. Shorten the prompt."
                if needed > sizes.max_context
                else f"the KV cache holds {sizes.step.context:,} tokens. Shorten the prompt, or "
                "raise kv_cache_tokens."
            )
            fault = "does not fit" if length > sizes.step.context else "leaves no room for a reply"
            raise ContextLengthError(f"The prompt has {length:,} tokens and {fault}: {limit}")
        for layer in sampling.hidden_states:
            if not -self.layer_count - 1 <= layer <= self.layer_count:
                raise InvalidRequestError(
                    f"hidden_states has layer {layer}, but this model's run from 0 (the "
                    f"embeddings) to {self.layer_count}, or back from -1."
                )

    def _call(
        self, function: Callable[[Loop], T], after: Literal["running", "accepted"] | None = None
    ) -> Future[T]:
        """Run `function` on the engine thread, between steps.

        With `after`, it first waits for the requests that have started, or for all that were
        accepted, and the others wait for it.
        """
        future: Future[T] = Future()
        self.check_open()
        with self._lock:
            self.check_open()
            self._calls.add(future)
            future.add_done_callback(self._calls.discard)
            self._inbox.put(lambda gate: gate.call(function, future, after))
        return future

    def _undo_unfinished_sleep(self, sleep: Future[None]) -> None:
        if sleep.cancelled() or sleep.exception() is not None:
            with contextlib.suppress(EngineClosedError):
                self._call(lambda loop: self._wake(loop, {sleep}))

    def _wake(self, loop: Loop, undone: set[Future[None]]) -> None:
        with self._lock:
            self._sleeps -= undone
            if self._sleeps:  # A later sleep stands.
                return
        self._sleep_mode.wake(loop)
        with self._lock:
            self.asleep = bool(self._sleeps)

    def _abort(self, channel: Channel) -> None:
        self._inbox.put(lambda gate: gate.loop.drop(channel))

    def _forget(self, channel: Channel) -> None:
        with self._lock:
            self._open_samples -= 1
            self._open[channel] -= 1
            if not self._open[channel]:
                del self._open[channel]

    def fail(self, reason: str) -> None:
        """Stop for good, without waiting. What is open or comes later is refused with `reason`."""
        with self._lock:
            if self._closed_because is not None:
                return
            self._closed_because = reason
            channels, calls = list(self._open), list(self._calls)
        self._inbox.put(lambda gate: None)
        for channel in channels:
            channel.end(EngineClosedError(reason))
        wake(channels)
        for future in calls:
            with contextlib.suppress(InvalidStateError):
                future.set_exception(EngineClosedError(reason))

    def _serve(self) -> None:
        assert self._loop is not None
        try:
            with torch.no_grad():
                self._work(Gate(self._loop))
        except BaseException as error:
            logger.error("The engine has failed.", exc_info=error)
            self.fail(f"The engine has failed, and must be loaded again: {error!r}")
        self._free(self._loop)
        while not self._inbox.empty():
            self._inbox.get()
        torch.cuda.empty_cache()

    def _free(self, loop: Loop) -> None:
        self._last_stats = dataclasses.replace(self.stats(), running=0, waiting=0, kv_tokens_used=0)
        with self._lock:
            self._loop = None
        try:
            loop.wake_callers()  # Of requests that finished in the step that failed.
            loop.runner.lane.wait()
            for channel in list(loop.requests):
                loop.drop(channel)
        except Exception:
            logger.exception("The engine did not stop cleanly.")
        # The traceback of an error in a user's function holds this thread's frames, and the loop.
        vars(loop).clear()

    def _work(self, gate: Gate) -> None:
        loop, inbox = gate.loop, self._inbox
        while not self.closed:
            if not loop.has_work:
                self.busy_since = None
                inbox.get()(gate)
            self.busy_since = time.monotonic()
            # Only what is there now, so that a flood of requests cannot hold off the step.
            for _ in range(inbox.qsize()):
                inbox.get()(gate)
            gate.open_if_drained()
            if loop.has_work and not self.closed:
                loop.step()
                gate.open_if_drained()
            loop.wake_callers()


def _variant(loaded: LoadedModel, settings: Settings) -> str:
    """What, besides their values, decides how the weights answer."""
    config = loaded.info.config.get_text_config()
    rotary = json.dumps(getattr(config, "rope_parameters", None), sort_keys=True, default=str)
    return f"{config.model_type} {rotary} {loaded.model.ops.dtype} {settings.quantize}"
