"""Calls into the C extension: run at once, or recorded and replayed."""

from __future__ import annotations

import contextlib
import math
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ....errors import InvalidRequestError
from ..replay import Stage
from . import _native
from .buffers import NUMPY_TYPES, ActivationPool

Argument = Tensor | float | None
_ISA_VARIABLE = "INPROC_LLM_CPU_ISA"
# The methods of a tensor that neither read nor write its values. `__get__` is any property.
_METADATA_AND_VIEWS = frozenset(
    {"__get__", "__len__", "data_ptr", "dim", "is_contiguous", "size", "untyped_storage", "view"}
)


def instruction_sets() -> list[str]:
    """Those that this machine can run, fastest first."""
    return [name for name in ("avx512", "avx2", "portable") if _native.kernels(name)]


def _default_threads() -> int:
    """torch's count, which follows OMP_NUM_THREADS, within what this process may really use."""
    counts = [torch.get_num_threads()]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        counts.append(math.ceil(int(quota) / int(period)))
    return min(counts)


@dataclass
class Recording:
    """A stage's calls at its largest size. The kernels take the real number of rows at replay."""

    rows: int
    pool: ActivationPool
    calls: bytes = b""
    held: list[Tensor] = field(default_factory=list)
    """Tensors from outside the pool whose addresses are in `calls`."""


class _OnlyViews(TorchFunctionMode):
    """Refuses torch's own operations during a recording, since a replay would leave them out."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", repr(func))
        if name == "__getitem__":
            places = args[1] if isinstance(args[1], tuple) else (args[1],)
            allowed = all(isinstance(place, int | slice | None) for place in places)
        else:
            allowed = name in _METADATA_AND_VIEWS
        if not allowed:
            raise RuntimeError(
                f"torch's `{name}` was called while a step was being recorded. Only the C kernels "
                "can be replayed, so the operation needs one in `CpuOps`."
            )
        return func(*args, **(kwargs or {}))


class CpuRuntime:
    """A thread pool and the kernels of one instruction set."""

    def __init__(self, instruction_set: str | None = None, threads: int | None = None) -> None:
        available = instruction_sets()
        self.instruction_set = instruction_set or os.environ.get(_ISA_VARIABLE) or available[0]
        if self.instruction_set not in available:
            raise InvalidRequestError(
                f"{_ISA_VARIABLE} is {self.instruction_set!r}, but this machine can run only "
                f"{', '.join(available)}."
            )
        self._kernels = {
            name: (address, struct.Struct(f"P{signature}"))
            for name, (address, signature) in _native.kernels(self.instruction_set).items()
        }
        self._thread_pool = _native.new_thread_pool(threads or _default_threads())
        self._recording: Recording | None = None

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if self._recording is not None:
            return self._recording.pool.empty(shape, dtype)
        # Unlike torch.empty, this keeps the GIL.
        return torch.from_numpy(np.empty(shape, NUMPY_TYPES[dtype]))

    def call(self, kernel: str, rows: int | None, *arguments: Argument) -> None:
        """The caller has checked the tensors. Kernels check the indices that they read.

        `rows` is None for a kernel that reads its amount of work from its inputs.
        """
        address, layout = self._kernels[kernel]
        values = (a.data_ptr() if isinstance(a, Tensor) else a or 0 for a in arguments)
        call = layout.pack(address, *values)
        recording = self._recording
        if recording is None:
            _native.run(self._thread_pool, ((call, 1 if rows is None else rows),))
            return
        if rows not in (None, recording.rows):
            raise ValueError(f"{kernel} has {rows} rows in a stage of {recording.rows}.")
        recording.calls += call
        recording.held += (
            a for a in arguments if isinstance(a, Tensor) and not recording.pool.owns(a)
        )

    def record(self, stage: Stage, pool: ActivationPool) -> Recording:
        self._recording = recording = Recording(stage.max_rows, pool)
        try:
            with _OnlyViews():
                stage.run(stage.max_rows)
        finally:
            self._recording = None
        return recording

    def replay(self, recordings: Sequence[tuple[Recording, int]]) -> None:
        for recording, rows in recordings:
            if rows > recording.rows:
                raise ValueError(f"Cannot replay {rows} rows of a stage of {recording.rows}.")
        _native.run(
            self._thread_pool, tuple((recording.calls, rows) for recording, rows in recordings)
        )


class ProgramReplayer:
    """A `Replayer` that needs one recording for each stage, and no padding."""

    def __init__(self, runtime: CpuRuntime) -> None:
        self.attempts = 0
        self._runtime = runtime
        self._recordings: dict[Stage, Recording] = {}

    def padded(self, stage: Stage, rows: int) -> int:
        return rows

    def prepare(self, stage: Stage) -> None:
        if stage not in self._recordings:
            self.attempts += 1
            self._recordings[stage] = self._runtime.record(stage, ActivationPool())

    def run(self, stages: Sequence[tuple[Stage, int]]) -> None:
        for stage, _ in stages:
            self.prepare(stage)
        self._runtime.replay([(self._recordings[stage], rows) for stage, rows in stages])

    def forget(self, stage: Stage) -> None:
        self._recordings.pop(stage, None)

    def clear(self) -> None:
        self._recordings.clear()
