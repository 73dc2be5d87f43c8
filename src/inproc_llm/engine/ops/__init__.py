"""The operations that models are written against, in several back ends with one interface."""

from __future__ import annotations

import logging

import torch

from ..memory import is_out_of_memory
from .host_io import AsyncHostIO, HostIO
from .reference.ops import Ops

__all__ = ["Ops", "select_host_io", "select_ops", "warm_up_gpu"]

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
    if backend == "auto" and device.type == "cuda":
        try:
            return _cuda_ops(device, dtype)
        except Exception as error:  # Triton raises many kinds.
            if is_out_of_memory(error):
                raise
            logger.warning(
                "The Triton kernels cannot run on %s (%s), so the model runs on plain torch, many "
                "times slower. They need a card of compute capability 8.0 or more, the `triton` "
                "package, and the C compiler and Python headers that it builds its launcher with.",
                device,
                error,
            )
    return Ops(device, dtype)


def warm_up_gpu(device: torch.device) -> None:
    """Pay what the first `select_ops` would: the CUDA context, and Triton's set-up."""
    with torch.cuda.device(device):
        _cuda_ops(device, torch.bfloat16)


def _cuda_ops(device: torch.device, dtype: torch.dtype) -> Ops:
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        raise RuntimeError(f"its compute capability is {major}.{minor}")
    from .cuda.ops import CudaOps

    if device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    ops = CudaOps(device, dtype)
    ops.probe()
    return ops


def select_host_io(device: torch.device) -> HostIO:
    if device.type != "cuda":
        return HostIO(device)
    from .cuda.stream import CudaStream

    return AsyncHostIO(device, CudaStream(device))
