"""How a step's inputs reach the device and its results come back: blocking, or overlapped.

The host's side of each buffer is a memoryview, which unlike torch and NumPy never gives up the GIL.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from ..memory import map_zeros


class Transfer:
    """A fixed int32 tensor on the device that the host writes, or reads. Copies block."""

    def __init__(self, device: torch.device, words: int) -> None:
        block = map_zeros(4 * words)
        self._words = memoryview(block).cast("i")
        self._host = torch.frombuffer(block, dtype=torch.int32)
        self.tensor = self._host.to(device)

    def begin_upload(self) -> memoryview:
        """Where to write what `upload` will send. It may hold stale values."""
        return self._words

    def upload(self, count: int) -> None:
        if self.tensor is not self._host:
            self.tensor[:count].copy_(self._host[:count])

    def download(self, count: int) -> Callable[[], memoryview]:
        """Ask for the first words. The result waits for all work so far, and returns them."""
        if self.tensor is not self._host:
            self._host[:count].copy_(self.tensor[:count])
        return lambda: self._words


class HostIO:
    """Uploads and downloads for a device whose calls return when their work is done."""

    overlaps = False
    """Whether a step may be launched while the one before is still running."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def attach(self) -> None:
        """Make the calling thread the one that drives the device. Harmless twice."""

    def new_transfer(self, words: int) -> Transfer:
        return Transfer(self._device, words)

    def copy_out(self, x: Tensor) -> memoryview:
        """The bytes of a tensor of 32-bit words. They are there once the next download is."""
        return x.cpu().numpy().data.cast("B")

    def wait(self) -> None:
        """Return once the device has done all that it was given."""


class DeviceEvent(Protocol):
    """A place in a `DeviceStream`, as a CUDA event is."""

    def set(self) -> None:
        """Record the event after all the work that is now in the stream."""

    def wait(self) -> None:
        """Return once the device has passed it; at once if it was never set."""


class DeviceStream(Protocol):
    """Work that a device does in order, some time after it is given."""

    def attach(self) -> None: ...

    def pinned(self, words: int) -> Tensor:
        """An int32 host buffer that `copy` can read or write while the host goes on."""

    def copy(self, target: Tensor, source: Tensor, words: int) -> None: ...

    def new_event(self) -> DeviceEvent: ...

    def wait(self) -> None:
        """Return once the calling thread's work is done."""


class _AsyncTransfer(Transfer):
    """Takes turns between two pinned buffers, since two steps may be in flight."""

    def __init__(self, device: torch.device, stream: DeviceStream, words: int) -> None:
        self.tensor = torch.zeros(words, dtype=torch.int32, device=device)
        self.events = [stream.new_event() for _ in range(2)]
        self._stream = stream
        pinned = [stream.pinned(words) for _ in range(2)]
        views = [buffer.numpy().data for buffer in pinned]
        self._turns = itertools.cycle(list(zip(pinned, views, self.events, strict=True)))
        self._next_turn()

    def begin_upload(self) -> memoryview:
        self._next_turn()
        self._copied.wait()
        return self._words

    def upload(self, count: int) -> None:
        self._stream.copy(self.tensor, self._host, count)
        self._copied.set()

    def download(self, count: int) -> Callable[[], memoryview]:
        self._next_turn()
        words, copied = self._words, self._copied
        if count:
            self._stream.copy(self._host, self.tensor, count)
        copied.set()

        def read() -> memoryview:
            copied.wait()
            return words

        return read

    def _next_turn(self) -> None:
        self._host, self._words, self._copied = next(self._turns)


class AsyncHostIO(HostIO):
    """Copies are queued in a stream, and the host waits only for a step's results."""

    overlaps = True

    def __init__(self, device: torch.device, stream: DeviceStream) -> None:
        super().__init__(device)
        self._stream = stream
        self._events: list[DeviceEvent] = []

    def attach(self) -> None:
        self._stream.attach()

    def new_transfer(self, words: int) -> Transfer:
        transfer = _AsyncTransfer(self._device, self._stream, words)
        self._events += transfer.events
        return transfer

    def copy_out(self, x: Tensor) -> memoryview:
        words = x.view(torch.int32).flatten()
        pinned = self._stream.pinned(len(words))
        self._stream.copy(pinned, words, len(words))
        return pinned.numpy().data.cast("B")

    def wait(self) -> None:
        for event in self._events:  # These cover steps that another thread launched.
            event.wait()
        self._stream.wait()
