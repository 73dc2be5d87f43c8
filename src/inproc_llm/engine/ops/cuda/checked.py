"""Runs a Triton kernel only once it has matched the reference, and plain torch if it has not."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ...memory import is_out_of_memory
from ..reference.ops import Ops
from ..types import ForwardBatch
from . import kernels
from .self_test import PlainOps, disagreement, trials

logger = logging.getLogger(__name__)

_MOST_SPLIT_TILES = 1024
# The places of arguments that no kernel is compiled for: the number of alternatives, and the layer.
_READ_WHILE_RUNNING = {"logprobs": (3, 4), "lora_add": (3,)}
# The places of tensors whose first dimension is a size of the model, and not the step's rows.
_WEIGHTS = {"mrope_cos_sin": (2, 3)}


class CheckedOps(Ops):
    """A kernel is tried in all its tilings on the first call of each shape, which comes at load."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.fallbacks: dict[str, str] = {}
        """The operations that run in plain torch after all, and why."""
        self._trusted: dict[Hashable, bool] = {}
        self._reference = PlainOps(device, dtype)
        self._arrivals = torch.zeros(_MOST_SPLIT_TILES, dtype=torch.int32, device=device)

    def probe(self) -> None:
        """Raise if Triton cannot run here at all: with no C compiler, say."""
        with self._on_device():
            kernels.silu_and_mul(torch.zeros(1, 2, dtype=self.dtype, device=self.device))

    def _run(self, name: str, *arguments: Any) -> tuple[Tensor, ...]:
        # Tensors that are written in place are contiguous already.
        arguments = tuple(x.contiguous() if isinstance(x, Tensor) else x for x in arguments)
        kernel, reference = getattr(kernels, name), getattr(self._reference, name)
        varying, weights = _READ_WHILE_RUNNING.get(name, ()), _WEIGHTS.get(name, ())
        compiled_for = ((place, x) for place, x in enumerate(arguments) if place not in varying)
        key = (name, *(_signature(x, place in weights) for place, x in compiled_for))
        with self._on_device():
            if key not in self._trusted:
                self._trusted[key] = self._try(name, kernel, reference, arguments)
            result = (kernel if self._trusted[key] else reference)(*arguments)
        return () if result is None else result if isinstance(result, tuple) else (result,)

    def _on_device(self) -> torch.cuda.device:
        """Triton launches on the current device, wherever the tensors are."""
        return torch.cuda.device(self.device if self.device.type == "cuda" else -1)

    def _try(
        self, name: str, kernel: Callable[..., Any], reference: Callable[..., Any], arguments: Any
    ) -> bool:
        try:
            faults = (disagreement(kernel, reference, trial) for trial in trials(name, arguments))
            fault = next(filter(None, faults), None)
        except Exception as error:  # Triton raises many kinds.
            if is_out_of_memory(error):
                raise
            fault = f"it raised {error!r}"
        if fault is not None:
            self._arrivals.zero_()  # A faulty kernel may have left a count behind.
        if fault is not None and name not in self.fallbacks:
            self.fallbacks[name], self.name = fault, Ops.name
            logger.warning(
                "The Triton kernel for %s failed its check, so plain torch does that part, more "
                "slowly: %s. Another version of torch and Triton may mend it.",
                name,
                fault,
            )
        return fault is None


def _signature(argument: Any, is_weight: bool = False) -> Hashable:
    """All that a kernel is compiled for: not its rows, or any tensor's contents."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.shape if is_weight else argument.shape[1:]
    if isinstance(argument, ForwardBatch):
        return argument.ahead is not None
    if dataclasses.is_dataclass(argument):
        argument = tuple(vars(argument).values())
    if isinstance(argument, tuple | list):
        return tuple(_signature(part, is_weight=True) for part in argument)
    return argument  # type: ignore[no-any-return]
