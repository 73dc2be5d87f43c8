"""How a step's inputs reach the device and its tokens come back: blocking, or overlapped."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..memory import map_zeros
from .reference.ops import Ops


class HostIO:
    """Uploads inputs and downloads results, for a device whose calls block until they are done."""

    overlaps = False
    """Whether a step may be launched while the one before is still running."""

    def __init__(self, ops: Ops, input_words: int) -> None:
        self._ops = ops
        block = map_zeros(4 * input_words)
        self.words = memoryview(block).cast("i")
        """Where inputs are written. Unlike torch and NumPy, a memoryview keeps the GIL."""
        self._host = torch.frombuffer(block, dtype=torch.int32)
        self.inputs = self._host.to(ops.device)
        """Where the model reads them."""

    def attach(self) -> None:
        """Make the calling thread the one that drives the device. Harmless twice."""

    def send(self, count: int) -> None:
        """Copy the start of `words` to `inputs`. `words` may be changed at once."""
        if self.inputs is not self._host:
            self.inputs[:count].copy_(self._host[:count])

    def fetch(self, tokens: Tensor, count: int) -> Callable[[], list[int]]:
        """Ask for the first tokens. The result waits for all work so far, and returns them."""
        return lambda: self._ops.download(tokens, count) if count else []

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


@dataclass(frozen=True)
class _Buffer:
    tensor: Tensor
    words: memoryview
    copied: DeviceEvent


class AsyncHostIO(HostIO):
    """One transfer each way a step, and no wait but for the tokens. Two steps may be in flight."""

    overlaps = True

    def __init__(self, ops: Ops, stream: DeviceStream, input_words: int, most_tokens: int) -> None:
        super().__init__(ops, input_words)
        self.inputs = torch.zeros_like(self.inputs)  # Never the host's own memory.
        self._stream = stream
        self._to_device = itertools.cycle([self._new_buffer(input_words) for _ in range(2)])
        self._token_buffers = [self._new_buffer(most_tokens) for _ in range(2)]
        self._to_host = itertools.cycle(self._token_buffers)

    def attach(self) -> None:
        self._stream.attach()

    def send(self, count: int) -> None:
        buffer = next(self._to_device)
        buffer.copied.wait()
        buffer.words[:count] = self.words[:count]
        self._stream.copy(self.inputs, buffer.tensor, count)
        buffer.copied.set()

    def fetch(self, tokens: Tensor, count: int) -> Callable[[], list[int]]:
        buffer = next(self._to_host)
        if count:
            self._stream.copy(buffer.tensor, tokens, count)
        buffer.copied.set()

        def read() -> list[int]:
            buffer.copied.wait()
            return buffer.words[:count].tolist()

        return read

    def wait(self) -> None:
        for buffer in self._token_buffers:  # Steps, whichever thread launched them.
            buffer.copied.wait()
        self._stream.wait()

    def _new_buffer(self, words: int) -> _Buffer:
        tensor = self._stream.pinned(words)
        return _Buffer(tensor, tensor.numpy().data, self._stream.new_event())
