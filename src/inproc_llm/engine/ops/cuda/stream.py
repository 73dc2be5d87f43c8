"""The calling thread's CUDA stream, as a `DeviceStream` and as a `Capturer`."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from .driver import Driver
from .graphs import Graph

# torch keeps the state of a capture for the whole process, so engines must take turns.
_ONE_CAPTURE = threading.Lock()


class CudaEvent:
    def __init__(self, device: torch.device, driver: Driver) -> None:
        self._device = device
        self._driver = driver
        self._event = torch.cuda.Event()

    def set(self) -> None:
        # torch makes the handle when it first records the event.
        if not self._driver.record(self._event.cuda_event):
            self._event.record(torch.cuda.current_stream(self._device))

    def wait(self) -> None:
        if not self._event.query():  # Unlike `synchronize`, `query` keeps the GIL.
            self._event.synchronize()


class CudaStream:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._driver = Driver(device)
        self._attached = False

    def attach(self) -> None:
        """Give this thread a stream of its own, so that steps and the user's work do not queue
        behind each other. Both settings are the thread's, and nobody else sees them."""
        if self._attached:
            return
        self._attached = True
        torch.cuda.set_device(self._device)
        current = torch.cuda.current_stream(self._device)
        if current == torch.cuda.default_stream(self._device):
            own = torch.cuda.Stream(self._device)
            own.wait_stream(current)
            torch.cuda.set_stream(own)

    def pinned(self, words: int) -> Tensor:
        with torch.cuda.device(self._device):  # Or else it would open a context on device 0.
            return torch.zeros(words, dtype=torch.int32, device="cpu", pin_memory=True)

    def copy(self, target: Tensor, source: Tensor, words: int) -> None:
        if not self._driver.copy(target, source, 4 * words):
            target[:words].copy_(source[:words], non_blocking=True)

    def new_event(self) -> CudaEvent:
        return CudaEvent(self._device, self._driver)

    def wait(self) -> None:
        torch.cuda.current_stream(self._device).synchronize()


class CudaCapturer:
    """Captures CUDA graphs without the device-wide wait and the GC run of `torch.cuda.graph`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._driver = Driver(device)
        # torch hands out each priority's streams in a ring, and users rarely draw on this one.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._pool_owner: torch.cuda.CUDAGraph | None = None

    def capture(self, run: Callable[[], None]) -> Graph:
        graph, driver = torch.cuda.CUDAGraph(), self._driver
        pool = self._pool_owner.pool() if self._pool_owner else torch.cuda.graph_pool_handle()
        with _ONE_CAPTURE, torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            try:
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                run()
            finally:
                try:
                    graph.capture_end()
                except RuntimeError:
                    self._mend(pool)
                    raise
        self._pool_owner = self._pool_owner or graph
        handle = graph.raw_cuda_graph_exec()

        def launch() -> None:
            if not driver.launch(handle):
                graph.replay()

        return launch

    def release(self) -> None:
        torch.cuda.current_stream(self._device).synchronize()
        self._pool_owner = None

    def _mend(self, pool: tuple[int, int]) -> None:
        """After a spoilt capture, torch's allocators and random generator think it goes on."""
        # Nothing can tell the allocator of pinned memory, which would refuse this pool for good.
        self._pool_owner = None
        with contextlib.suppress(RuntimeError, AttributeError):
            torch._C._cuda_endAllocateToPool(self._device.index, pool)
            torch._C._cuda_releasePool(self._device.index, pool)
        with contextlib.suppress(RuntimeError):
            trivial = torch.cuda.CUDAGraph()
            trivial.capture_begin(capture_error_mode="thread_local")
            try:
                torch.zeros(1, device=self._device)
            finally:
                trivial.capture_end()
