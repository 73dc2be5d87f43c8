"""What the runner needs from a model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from ..ops import Ops
from ..ops.types import ForwardBatch
from .weights import Weights


@dataclass(frozen=True)
class CacheSpec:
    """A tensor of the cache: one entry of `shape` for each page, or for each running sequence.

    State that is kept by slot cannot be rewound or shared, so a model that has any runs without
    drafts and prefix reuse. It must read a slot as zero when the sequence is at position 0.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    per: Literal["page", "slot"] = "page"

    @property
    def entry_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Model(Protocol):
    ops: Ops
    """The back end that takes the step's inputs and samples its logits."""
    weights: Weights
    cache_specs: Sequence[CacheSpec]
    layer_count: int
    hidden_size: int
    vocab_size: int
    recordable: bool
    """Whether `forward` and `logits` keep the rules of a `Stage`."""

    def forward(
        self,
        batch: ForwardBatch,
        cache: Sequence[Tensor],
        aux_hidden_states: dict[int, Tensor] | None = None,
    ) -> Tensor:
        """The final hidden state of each row. `cache` has a tensor for each of `cache_specs`.

        Each key of `aux_hidden_states` gets that layer's hidden states, numbered as in transformers. A layer
        must cache the keys of all rows before it attends, since sequences share pages in a step.
        """

    def logits(self, hidden: Tensor) -> Tensor: ...
