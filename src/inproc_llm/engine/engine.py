"""The engine as other threads see it: an inbox in front of one thread that owns everything."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from functools import partial
from typing import Any, Literal, TypeVar

import torch

from ..errors import (
    EngineAsleepError,
    EngineClosedError,
    InvalidRequestError,
    LLMError,
    QueueFullError,
)
from ..results import Stats
from ..settings import Settings
from .barrier import DrainBarrier
from .core import EngineCore
from .drafter import Drafter
from .image_checks import check_images, check_scored_images
from .image_encoder import ImageEncoder
from .limits import PAGE_SIZE
from .loader.load import LoadedModel
from .loras import Loras
from .output_queue import OutputQueue, wake
from .scheduler.page_pool import CacheListener
from .sizing import Sizes, check_request_fits
from .sleep import SleepMode
from .types import Adapter, EngineRequest, ImageRules, LocalPrefixHit, PromptImage
from .weight_sync import WeightUpdater

logger = logging.getLogger(__name__)
T = TypeVar("T")

# A user's function may block the engine thread for ever, so `close` waits only this long for it.
_JOIN_SECONDS = 30
# The cache shrinks only after so long without a step, so that consecutive calls find it as it was.
_IDLE_SECONDS = 10.0
_ASLEEP = "The engine is asleep: call `wake()` first."


class Engine:
    """The thread-safe front of an `EngineCore`. Every method may be called from any thread."""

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
        self.asleep = False
        """While set, new requests are refused."""
        self.busy_since: float | None = None
        """When the step or call that is now running began, by `time.monotonic`."""
        self._max_waiting = settings.max_waiting
        self._inbox: queue.SimpleQueue[Callable[[DrainBarrier], None]] = queue.SimpleQueue()
        self._open: dict[OutputQueue, int] = {}  # Each request's unfinished samples.
        self._open_samples = 0
        self._calls: set[Future[Any]] = set()
        # Re-entrant, since the garbage collector may close the engine at any point.
        self._lock = threading.RLock()
        self._closed_because: str | None = None
        self._pid = os.getpid()
        self._tower, self._why_no_images = loaded.vision, loaded.info.why_no_images
        images = None
        if loaded.vision is not None:
            wake_up = partial(self._inbox.put, lambda barrier: None)
            images = ImageEncoder(loaded.vision, model.hidden_size, settings.prefix_cache, wake_up)
        self._core: EngineCore | None = EngineCore(
            model, sizes, settings, drafter, self._forget, images
        )
        if loaded.adapter is not None:
            self._core.loras.start_with(loaded.adapter.adapter)
        # Building the core tests the kernels and may fall back, so the name is read after it.
        self.backend = model.ops.name
        self.transfer_layout = self._core.transfers.layout
        self.lookahead = self._core.pool.lookahead
        """The tokens past a page that its hash covers."""
        self._last_stats = Stats(0, 0, 0, 0, self.backend)
        self._updater = WeightUpdater(loaded, settings, self.fail)
        self._sleep_mode = SleepMode(self._updater)
        self._sleeps: set[Future[None]] = set()  # Those that no wake or cancel has undone.
        self.loras = Loras(loaded, settings.token, self._call, self.check_may_wait)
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
        self, request: EngineRequest, *, paced: bool = False, private_salt: bytes | None = None
    ) -> OutputQueue:
        """Queue a request. A `paced` caller bounds its own number, and is never refused for it.

        Requests with the same `private_salt` share their prefixes even with the prefix cache off.
        """
        self.check_open()
        self.check_may_wait()
        self.check_fits(request)
        output_queue = OutputQueue(request.sampling.timeout, self._abort)
        with self._lock:
            self.check_open()
            if self.asleep:
                raise EngineAsleepError(_ASLEEP)
            waiting = self._open_samples - self.sizes.step.max_num_seqs
            if waiting >= self._max_waiting and not paced:
                raise QueueFullError(
                    f"{waiting:,} requests are waiting, and max_waiting={self._max_waiting:,}. "
                    "Try again later, raise max_waiting, or use the batch calls."
                )
            self._open[output_queue] = request.sampling.n
            self._open_samples += request.sampling.n
            self._inbox.put(lambda barrier: barrier.add(request, output_queue, private_salt))
        return output_queue

    def encode_image(self, image: PromptImage) -> Future[torch.Tensor]:
        """Only run the tower on an image's `inputs`. Cancelling the future stops that."""
        self._image_rules(self.loras.resolve(None))
        if image.inputs is None:
            raise InvalidRequestError("The image has no pixels to encode.")
        future: Future[torch.Tensor] = Future()

        def encode(core: EngineCore) -> None:
            assert core.images is not None
            if self.asleep:
                with contextlib.suppress(InvalidStateError):
                    future.set_exception(EngineAsleepError(_ASLEEP))
            core.images.encode(image, future)

        def release(done: Future[torch.Tensor]) -> None:
            with contextlib.suppress(EngineClosedError):
                self._call(lambda core: core.images.release(done) if core.images else None)

        with self._lock:
            self._call(encode)
            self._calls.add(future)
        future.add_done_callback(self._calls.discard)
        future.add_done_callback(release)
        return future

    def update_weights(self, state_dict: Any) -> Future[None]:
        """Running requests finish on the old weights, and the others wait for the new ones."""
        self.check_open()
        self.loras.check_has_base("take new weights")
        tensors = self._updater.prepare(state_dict, self.loras.resolve(None))

        def update(core: EngineCore) -> None:
            if core.images is not None:
                core.images.stop(LLMError("The weights were replaced while an image was encoded."))
            # While the engine sleeps the device may be full, so the write waits for the wake.
            self._updater.apply(tensors, defer=self._sleep_mode.weights_offloaded)
            core.pool.forget_prefixes()
            core.runner.loras.follow_weights()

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
            return self._call(lambda core: self._wake(core, undone), "accepted" if undone else None)

    def reset_prefix_cache(self) -> Future[None]:
        """Running requests keep their pages, so this does not wait for them."""
        return self._call(EngineCore.forget_prefixes)

    def subscribe_to_cache(self, listener: CacheListener) -> None:
        """Tell `listener` of every public prefix that is cached, and then of each change."""
        self._call(lambda core: core.pool.subscribe(listener))

    def unsubscribe_from_cache(self, listener: CacheListener) -> None:
        self._call(lambda core: core.pool.listeners.remove(listener))

    def count_waiting_tokens(self) -> Future[int]:
        return self._call(lambda core: sum(len(seq.tokens) for seq in core.scheduler.waiting))

    def find_local_prefix(
        self,
        prompt: list[int],
        adapter: Adapter | None = None,
        images: tuple[PromptImage, ...] = (),
    ) -> Future[LocalPrefixHit]:
        """The cached pages at the start of `prompt`, which a KV transfer need not fetch."""
        return self._call(lambda core: core.transfers.find_local_prefix(prompt, adapter, images))

    def note_failed_transfer(self, reason: str) -> None:
        self._call(lambda core: core.transfers.fall_back(reason))

    def stats(self) -> Stats:
        if self.forked:  # The lock may have been held at the fork.
            return self._last_stats
        with self._lock:
            if (core := self._core) is None:
                return self._last_stats
            running = len(core.scheduler.running)
            return Stats(
                running=running,
                waiting=max(self._open_samples - running, 0),
                kv_tokens_used=core.pool.used * PAGE_SIZE,
                kv_tokens_capacity=core.pool.ceiling * PAGE_SIZE,
                backend=core.model.ops.name,
                preemptions=core.scheduler.preemptions,
                images_encoded=core.images.num_encoded if core.images else 0,
                **dict(core.totals),
            )

    def close(self) -> None:
        """Fail what is open, and wait for the thread to free the memory."""
        if not self.forked:
            self.fail("The LLM is closed.")
            if threading.current_thread() is not self._thread:
                self._thread.join(_JOIN_SECONDS)
                if self._thread.is_alive():
                    logger.warning("The engine is in a long step, and frees its memory after that.")
        self.loras.close()
        self._sleep_mode.close()
        self._updater.close()

    def check_fits(self, request: EngineRequest) -> None:
        """Refuse a request that could not run even alone."""
        check_request_fits(request, self.sizes, self.layer_count)
        if request.images:
            rules = self._image_rules(request.adapter)
            check_images(request, rules, self.hidden_size, self.sizes.step.max_num_batched_tokens)
            check_scored_images(request, rules, self.vocab_size)

    def _image_rules(self, adapter: Adapter | None) -> ImageRules:
        """Raises unless the model takes images with this adapter."""
        if self._tower is None:
            raise InvalidRequestError(self._why_no_images)
        self._tower.check_adapter(adapter)
        return self._tower.rules

    def _call(
        self,
        function: Callable[[EngineCore], T],
        after: Literal["running", "accepted"] | None = None,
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
            self._inbox.put(lambda barrier: barrier.call(function, future, after))
        return future

    def _undo_unfinished_sleep(self, sleep: Future[None]) -> None:
        if sleep.cancelled() or sleep.exception() is not None:
            with contextlib.suppress(EngineClosedError):
                self._call(lambda core: self._wake(core, {sleep}))

    def _wake(self, core: EngineCore, undone: set[Future[None]]) -> None:
        with self._lock:
            self._sleeps -= undone
            if self._sleeps:  # A later sleep stands.
                return
        self._sleep_mode.wake(core)
        with self._lock:
            self.asleep = bool(self._sleeps)

    def _abort(self, output_queue: OutputQueue) -> None:
        self._inbox.put(lambda barrier: barrier.abort(output_queue))

    def _forget(self, output_queue: OutputQueue) -> None:
        with self._lock:
            self._open_samples -= 1
            self._open[output_queue] -= 1
            if not self._open[output_queue]:
                del self._open[output_queue]

    def fail(self, reason: str) -> None:
        """Stop for good, without waiting. What is open or comes later is refused with `reason`."""
        with self._lock:
            if self._closed_because is not None:
                return
            self._closed_because = reason
            output_queues, calls = list(self._open), list(self._calls)
        self._inbox.put(lambda barrier: None)
        for output_queue in output_queues:
            output_queue.end(EngineClosedError(reason))
        wake(output_queues)
        for future in calls:
            with contextlib.suppress(InvalidStateError):
                future.set_exception(EngineClosedError(reason))

    def _serve(self) -> None:
        assert self._core is not None
        try:
            with torch.no_grad():
                self._work(self._core)
        except BaseException as error:
            logger.error("The engine has failed.", exc_info=error)
            self.fail(f"The engine has failed, and must be loaded again: {error!r}")
        self._free(self._core)
        while not self._inbox.empty():
            self._inbox.get()
        torch.cuda.empty_cache()

    def _free(self, core: EngineCore) -> None:
        self._last_stats = dataclasses.replace(self.stats(), running=0, waiting=0, kv_tokens_used=0)
        with self._lock:
            self._core = None
        try:
            # Some requests may have finished in the step that failed, and their readers still wait.
            core.wake_callers()
            core.runner.host_io.wait()
            for output_queue in list(core.groups):
                core.drop(output_queue)
            if core.images is not None:
                core.images.close(EngineClosedError(self._closed_because))
            if core.can_shrink:  # Only this thread can wait for its streams on other GPUs.
                core.runner.cache.release()
        except Exception:
            logger.exception("The engine did not stop cleanly.")
        # The traceback of an error in a user's function holds this thread's frames, and through
        # them the core. Emptying the core frees the weights even so.
        vars(core).clear()

    def _work(self, core: EngineCore) -> None:
        barrier, inbox = DrainBarrier(core), self._inbox
        # Shrinking calls CUDA, which could spoil a user's own capture, so only a step arms it.
        can_shrink, shrink_at = core.can_shrink, None
        while not self.closed:
            if not core.has_work:
                self.busy_since = None
                if not self._take_message(barrier, shrink_at):
                    core.shrink_cache()
                    shrink_at = None
                    self._take_message(barrier, None)
            elif core.is_stalled:
                self.busy_since = None
                self._take_message(barrier, core.next_deadline)
            self.busy_since = time.monotonic()
            # Take only what is in the inbox now, so that a flood of requests cannot delay the step.
            for _ in range(inbox.qsize()):
                inbox.get()(barrier)
            core.collect_images()
            barrier.open_if_drained()
            if core.has_work and not self.closed:
                core.step()
                shrink_at = time.monotonic() + _IDLE_SECONDS if can_shrink else None
                barrier.open_if_drained()
            core.loras.sweep()
            core.wake_callers()

    def _take_message(self, barrier: DrainBarrier, deadline: float | None) -> bool:
        """Wait for a message and act on it. False if none has come by the deadline."""
        timeout = None if deadline is None else max(deadline - time.monotonic(), 0)
        try:
            message = self._inbox.get(timeout=timeout)
        except queue.Empty:
            return False
        message(barrier)
        return True
