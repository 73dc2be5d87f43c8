"""The operations that models are written against, in several back ends with one interface."""

from __future__ import annotations

import logging

import torch

from .lane import Lane, OverlappedLane
from .reference import Ops

__all__ = ["Ops", "select_lane", "select_ops"]

logger = logging.getLogger(__name__)


def select_ops(device: torch.device, dtype: torch.dtype, backend: str = "auto") -> Ops:
    """The fastest back end that works on `device`, or the reference one if asked for."""
    if backend == "auto" and device.type == "cpu":
        try:
            from .cpu import CpuOps
        except ImportError as error:
            logger.warning(
                "The C kernels are not available (%s), so the model runs on plain torch, several "
                "times slower. Install GCC or Clang and reinstall inproc-llm to get them.",
                error,
            )
        else:
            return CpuOps(dtype)
    return Ops(device, dtype)


def select_lane(ops: Ops, input_words: int, most_tokens: int) -> Lane:
    if ops.device.type != "cuda":
        return Lane(ops, input_words)
    from .cuda.stream import CudaQueue

    return OverlappedLane(ops, CudaQueue(ops.device), input_words, most_tokens)
