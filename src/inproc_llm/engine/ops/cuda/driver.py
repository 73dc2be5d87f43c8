"""Three calls of the CUDA driver that keep the GIL.

Each of torch's versions gives it up, and beside a busy cell waits 5 ms to get it back. All three
only queue work. Each says whether it succeeded; if not, nothing was queued and torch's will do.
"""

from __future__ import annotations

import ctypes
from ctypes import c_size_t, c_void_p

import torch
from torch import Tensor


class Driver:
    def __init__(self, device: torch.device, library: str = "libcuda.so.1") -> None:
        self._device = device
        self._library: ctypes.PyDLL | None
        try:
            self._library = None if torch.version.hip else ctypes.PyDLL(library)
        except OSError:
            self._library = None

    def copy(self, target: Tensor, source: Tensor, size: int) -> bool:
        """Between the device and pinned memory."""
        addresses = c_void_p(target.data_ptr()), c_void_p(source.data_ptr())
        return self._queue("cuMemcpyAsync", *addresses, c_size_t(size))

    def record(self, event: int) -> bool:
        return bool(event) and self._queue("cuEventRecord", c_void_p(event))

    def launch(self, graph: int) -> bool:
        return bool(graph) and self._queue("cuGraphLaunch", c_void_p(graph))

    def _queue(self, name: str, *arguments: c_void_p | c_size_t) -> bool:
        # The driver works in the calling thread's context, which is the current device's.
        if self._library is None or torch.cuda.current_device() != self._device.index:
            return False
        stream = c_void_p(torch.cuda.current_stream(self._device).cuda_stream)
        return bool(getattr(self._library, name)(*arguments, stream) == 0)
