"""The engine's CUDA stream, as a `DeviceQueue`."""

from __future__ import annotations

import torch
from torch import Tensor


class CudaMarker:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._event = torch.cuda.Event()

    def set(self) -> None:
        self._event.record(torch.cuda.current_stream(self._device))

    def wait(self) -> None:
        if not self._event.query():
            self._event.synchronize()


class CudaQueue:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def attach(self) -> None:
        pass

    def pinned(self, words: int) -> Tensor:
        return torch.zeros(words, dtype=torch.int32, device="cpu", pin_memory=True)

    def copy(self, target: Tensor, source: Tensor, words: int) -> None:
        target[:words].copy_(source[:words], non_blocking=True)

    def new_marker(self) -> CudaMarker:
        return CudaMarker(self._device)

    def wait(self) -> None:
        torch.cuda.current_stream(self._device).synchronize()
