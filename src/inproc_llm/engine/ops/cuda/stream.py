"""The calling thread's CUDA stream, as a `DeviceStream` and as a `Capturer`."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any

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
        self._torch = tuple(int(number) for number in torch.__version__.split(".")[:2])
        # A pool lasts as long as one of its graphs. This one is trivial, and is never launched.
        self._pool_owner: torch.cuda.CUDAGraph | None = None
        self._workspace_owners: dict[int, torch.cuda.CUDAGraph] = {}

    @property
    def _workspaces_outlive_graphs(self) -> bool:
        """Whether cuBLAS's workspace stays in the pool of each thread's first capture.

        Later graphs use it too. `torch.compile` may drop it at any time, and from then on only the
        life of that pool keeps it from being freed under them.
        """
        return self._torch < (2, 12)

    def capture(self, run: Callable[[], None]) -> Graph:
        with _ONE_CAPTURE, torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            if self._pool_owner is None:
                self._pool_owner = self._record(self._touch, torch.cuda.graph_pool_handle())
            if self._workspaces_outlive_graphs:
                self._workspace_owners.setdefault(threading.get_ident(), self._pool_owner)
            graph = self._record(run, self._pool_owner.pool())
        driver, handle = self._driver, graph.raw_cuda_graph_exec()

        def launch() -> None:
            if not driver.launch(handle):
                graph.replay()

        return launch

    def release(self) -> None:
        torch.cuda.current_stream(self._device).synchronize()
        if not self._workspaces_outlive_graphs:
            self._pool_owner = None

    def _record(self, run: Callable[[], None], pool: Any) -> torch.cuda.CUDAGraph:
        graph, has_begun = torch.cuda.CUDAGraph(), False
        if self._torch == (2, 13):
            # Its `capture_begin` waits for the default stream with the capture already open, which
            # would leave other threads that much longer to spoil it.
            torch.cuda.default_stream(self._device).synchronize()
        try:
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            has_begun = True
            run()
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                if not _has_ended(graph):
                    self._mend(pool, has_begun)
                raise
        return graph

    def _touch(self) -> None:
        """torch warns of a graph that is empty."""
        torch.zeros(1, device=self._device)

    def _mend(self, pool: tuple[int, int], has_begun: bool) -> None:
        """After a spoilt capture, undo what this version of torch leaves as if it went on."""
        with contextlib.suppress(RuntimeError, AttributeError):
            if self._torch < (2, 13):
                # Nothing can tell the allocator of pinned memory, which refuses this pool for good.
                self._pool_owner = None
                torch._C._cuda_endAllocateToPool(self._device.index, pool)
                torch._C._cuda_releasePool(self._device.index, pool)
            elif self._torch == (2, 13) and has_begun:
                torch._C._cuda_releasePool(self._device.index, pool)
        # A capture that succeeds puts the random generator right.
        with contextlib.suppress(RuntimeError):
            trivial = torch.cuda.CUDAGraph()
            trivial.capture_begin(capture_error_mode="thread_local")
            try:
                self._touch()
            finally:
                trivial.capture_end()


def _has_ended(graph: torch.cuda.CUDAGraph) -> bool:
    """Whether only its instantiation failed. Such a graph releases its pool by itself."""
    try:
        graph.pool()
    except RuntimeError:
        return False
    return True
