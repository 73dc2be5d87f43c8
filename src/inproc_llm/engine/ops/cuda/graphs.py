"""Which sizes of a step are recorded as graphs, and when."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.overrides import TorchFunctionMode

from ...memory import is_out_of_memory
from ..replay import Stage

logger = logging.getLogger(__name__)

# Another thread can spoil a capture by chance, so one failure is not the end.
_FAILURES_IN_A_ROW = 3
_WAYS_OUT = 'If other threads use the GPU, load with graphs="load" or graphs=None'
_HOST_READS = frozenset(
    {"tolist", "item", "cpu", "numpy", "nonzero", "unique", "__bool__", "__int__", "__float__"}
)


Graph = Callable[[], None]
"""Launches what was captured."""


class Capturer(Protocol):
    def capture(self, run: Callable[[], None]) -> Graph:
        """Record the device work of `run` without doing it. Graphs share their scratch memory."""

    def release(self) -> None:
        """Wait for the graphs that are running, and let go of that memory if that is safe."""


def bucket(rows: int) -> int:
    """Round `rows` up to 1, 2, 4, a multiple of 8, or from 64 on one of four sizes a doubling."""
    step = 1 << (rows - 1).bit_length() if rows <= 8 else max(8, 1 << (rows - 1).bit_length() - 3)
    return -(-rows // step) * step


class GraphReplayer:
    """A `Replayer` that captures a CUDA graph for each stage and padded size.

    The first run of each size is an ordinary one, which also compiles its kernels.
    """

    def __init__(self, capturer: Capturer) -> None:
        self._capturer = capturer
        self._graphs: dict[tuple[Stage, int], Graph | None] = {}
        # These outlive the graphs. They are weak, because a stage holds the tensors that it uses.
        self._known_legal: WeakKeyDictionary[Stage, set[int]] = WeakKeyDictionary()
        self._given_up: WeakSet[Stage] = WeakSet()
        self._failures = 0
        self._has_warned_of_memory = False
        self.attempts = 0
        """How many runs have been followed by a capture, which takes far longer than a step."""

    def padded(self, stage: Stage, rows: int) -> int:
        return rows if stage in self._given_up else min(bucket(rows), stage.max_rows)

    def prepare(self, stage: Stage) -> None:
        sizes = {self.padded(stage, rows) for rows in range(1, stage.max_rows + 1)}
        # Largest first, so that the others fit in its scratch memory.
        for rows in sorted(sizes, reverse=True):
            # A spoilt capture is repeated now, since none may be left for a step to make.
            while (stage, rows) not in self._graphs and stage not in self._given_up:
                try:
                    self._run_and_capture(stage, rows)
                except Exception as error:
                    if not is_out_of_memory(error):
                        raise
                    self._go_without(stage, rows)

    def run(self, stages: Sequence[tuple[Stage, int]]) -> None:
        for key in stages:
            stage, rows = key
            if graph := self._graphs.get(key):
                graph()
            elif key in self._graphs or stage in self._given_up:
                stage.run(rows)
            else:
                self._run_and_capture(stage, rows)

    def forget(self, stage: Stage) -> None:
        self._graphs = {key: graph for key, graph in self._graphs.items() if key[0] is not stage}

    def clear(self) -> None:
        if self._graphs:
            self._capturer.release()
            self._graphs.clear()

    def _run_and_capture(self, stage: Stage, rows: int) -> None:
        if rows in self._known_legal.get(stage, ()):
            stage.run(rows)
        else:
            with _HostReads() as reads:
                stage.run(rows)
            if reads.first is not None:
                self._give_up(stage, f"it reads a tensor on the host, with `{reads.first}`")
                return
            self._known_legal.setdefault(stage, set()).add(rows)
        self.attempts += 1
        try:
            self._graphs[stage, rows] = self._capture(lambda: stage.run(rows))
            self._failures = 0
        except Exception as error:
            if is_out_of_memory(error):
                self._go_without(stage, rows)
                return
            self._failures += 1
            logger.debug("A capture failed.", exc_info=error)
            if self._failures >= _FAILURES_IN_A_ROW:
                self._give_up(stage, f"the capture failed with {error!r}. {_WAYS_OUT}")

    def _capture(self, run: Callable[[], None]) -> Graph:
        try:
            return self._capturer.capture(run)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        # During a capture torch cannot free its cached blocks. This is outside the handler, whose
        # traceback holds the failed attempt's tensors.
        torch.cuda.empty_cache()
        return self._capturer.capture(run)

    def _go_without(self, stage: Stage, rows: int) -> None:
        self._graphs[stage, rows] = None
        logger.log(
            logging.INFO if self._has_warned_of_memory else logging.WARNING,
            "There is no memory for a CUDA graph of %d rows, so such steps run without, which is "
            "slower. Free some memory, or lower kv_cache_tokens or max_batch_tokens.",
            rows,
        )
        self._has_warned_of_memory = True

    def _give_up(self, stage: Stage, reason: str) -> None:
        if not self._given_up:
            logger.warning(
                "Part of each step runs without CUDA graphs, which is slower: %s.", reason
            )
        self._given_up.add(stage)


class _HostReads(TorchFunctionMode):
    """Notices what would break a capture, before one is tried."""

    first: str | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _HOST_READS and self.first is None and isinstance(args[0], torch.Tensor):
            self.first = name
        return func(*args, **(kwargs or {}))
