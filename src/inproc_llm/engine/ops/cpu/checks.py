"""What is checked of a tensor before its pointer crosses into C."""

from __future__ import annotations

import torch
from torch import Tensor


def checked(x: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    if x.shape != shape or x.dtype != dtype or not x.is_cpu or not x.is_contiguous():
        raise ValueError(
            f"Expected a contiguous {dtype} tensor of shape {shape} on the CPU, but got "
            f"{x.dtype} of shape {tuple(x.shape)} and strides {x.stride()} on {x.device}."
        )
    return x


def indices(x: Tensor, *shape: int) -> Tensor:
    return checked(x, *shape, dtype=torch.int32)


def optional(x: Tensor | None, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor | None:
    return None if x is None else checked(x, *shape, dtype=dtype)
