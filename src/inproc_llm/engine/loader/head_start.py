"""The parts of a load that need no GIL, done on threads while transformers is being imported."""

from __future__ import annotations

import importlib
import logging
import math
import mmap
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors import safe_open

from ...settings import Settings
from ..memory import available_bytes
from ..models.placement import resolve_dtype, single_device
from ..ops import Ops, warm_up_gpu
from .files import weights_at_hand

if TYPE_CHECKING:
    from ..ops.cpu.buffers import WeightArena

logger = logging.getLogger(__name__)

_BYTES_AT_ONCE = 32 << 20
"""Few enough that a thread stops promptly, and enough that it seldom waits for the GIL."""
_MOST_OF_FREE_MEMORY = 1 / 3
"""What is reserved counts as taken when the loader checks for room, so much must be left."""
_MAY_BE_SKIPPED = re.compile("lm_head|visual|vision|audio|mtp")
_QUANTIZED_BITS: dict[str | None, int] = {"int8": 8, "int4": 4}
_FLOAT_BYTES = {"BF16": 2, "F16": 2, "F32": 4}


class HeadStart:
    """Reads the weights' files into the page cache, and gets their device ready for them.

    It downloads nothing and reports nothing: the load meets the same faults, in their order.
    """

    def __init__(self) -> None:
        self._stopped = threading.Event()
        self._threads: list[threading.Thread] = []
        self._arena: WeightArena | None = None

    def begin(self, model: Any, settings: Settings) -> None:
        if sys.platform == "linux" and isinstance(model, str | os.PathLike):
            _attempt(partial(self._begin, model, settings))

    def hand_over(self, back_ends: Iterable[Ops]) -> None:
        """Have the CPU's back end make its matrices in the memory that is ready."""
        self.wait()
        if self._arena is None:
            return
        from ..ops.cpu import CpuOps

        for ops in back_ends:
            if isinstance(ops, CpuOps):
                ops.use_arena(self._arena)

    def wait(self) -> None:
        """Stop the threads. One that is starting a GPU gets to its end first."""
        self._stopped.set()
        for thread in self._threads:
            if thread.is_alive():
                thread.join()

    def close(self) -> None:
        """Stop, and give back the memory that no matrix has taken."""
        self.wait()
        if self._arena is not None:
            self._arena.trim()
            self._arena = None

    def _begin(self, model: str | os.PathLike[str], settings: Settings) -> None:
        device = single_device(settings)
        has_kernels = settings.backend == "auto"
        if has_kernels and device is not None and device.type == "cuda":
            # Two threads that import parts of one package can deadlock, so Triton is imported here.
            _attempt(partial(importlib.import_module, "..ops.cuda.ops", __package__))
            self._start(partial(warm_up_gpu, device))
        paths = weights_at_hand(model, settings.revision, settings.gguf_file)
        room = available_bytes(torch.device("cpu")) * _MOST_OF_FREE_MEMORY
        if not 0 < sum(path.stat().st_size for path in paths) <= room:
            return
        self._start(partial(self._read, paths))
        if has_kernels and device == torch.device("cpu"):
            from ..ops.cpu.buffers import WeightArena

            total, largest = _weight_bytes(paths, settings)
            if 0 < total <= room:
                self._arena = WeightArena()
                memory = self._arena.reserve(total)
                # The largest tensor is in memory twice while it is read. Leave room for that.
                self._start(partial(self._touch, memory[:-largest]))

    def _start(self, work: Callable[[], None]) -> None:
        thread = threading.Thread(target=_attempt, args=(work,), name="inproc-llm-head-start")
        self._threads.append(thread)
        thread.start()

    def _read(self, paths: list[Path]) -> None:
        for path in paths:
            with path.open("rb") as file, open(os.devnull, "wb") as nowhere:
                while os.sendfile(nowhere.fileno(), file.fileno(), None, _BYTES_AT_ONCE):
                    if self._stopped.is_set():
                        return

    def _touch(self, memory: memoryview) -> None:
        """Getting new pages from the system takes longer than writing the weights to them."""
        values = np.frombuffer(memory, np.uint8)
        for start in range(0, len(values), _BYTES_AT_ONCE):
            if self._stopped.is_set():
                return
            values[start : start + _BYTES_AT_ONCE : mmap.PAGESIZE] = 0


def _attempt(work: Callable[[], object]) -> None:
    try:
        work()
    except Exception as error:
        logger.debug("The load goes on without a head start: %s", str(error))


def _weight_bytes(paths: list[Path], settings: Settings) -> tuple[int, int]:
    """No more bytes than the matrices will take, and those of the largest in its file."""
    dtype = resolve_dtype(settings.dtype)
    if paths[0].suffix != ".safetensors":
        # A GGUF file's header is slow to read, and its weights keep their size unless told not to.
        size = 0 if dtype or settings.quantize else sum(path.stat().st_size for path in paths)
        return size * 9 // 10, size // 8
    # A config may state 16 bits for weights that are stored in 32.
    bits = _QUANTIZED_BITS.get(settings.quantize) or 8 * (dtype or torch.bfloat16).itemsize
    sizes = [size for path in paths for size in _matrix_sizes(path, bits)]
    return sum(loaded for loaded, _ in sizes), max((stored for _, stored in sizes), default=0)


def _matrix_sizes(path: Path, bits: int) -> Iterator[tuple[int, int]]:
    """The loaded and the stored bytes of each matrix that is sure to be loaded."""
    with safe_open(path, framework="pt") as file:
        for name in file.keys():  # noqa: SIM118
            part = file.get_slice(name)
            shape, width = part.get_shape(), _FLOAT_BYTES.get(part.get_dtype())
            if width and len(shape) > 1 and not _MAY_BE_SKIPPED.search(name):
                yield math.prod(shape) * bits // 8, math.prod(shape) * width
