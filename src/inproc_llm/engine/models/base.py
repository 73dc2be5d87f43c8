"""The interface that the model runner needs from a model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..limits import CacheGroup
from ..ops import Ops
from ..ops.types import ForwardBatch, LinearWeight
from .weights import Weights


@dataclass(frozen=True)
class CacheSpec:
    """Describes one cache tensor: an entry of `shape` for each page, or for each state slot.

    A state slot holds one running sequence's recurrent state. The model must read a slot as zero
    when its sequence is at position 0. The other cache groups are the runner's to assign.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    per: CacheGroup = "page"
    draft_log: bool = False
    """A slot's record of draft tokens that its state has not taken in yet. Zeros mean none."""
    window: int = 0
    """The sliding window of the layers that read it. They must use `ForwardBatch.for_window`."""

    @property
    def entry_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Network(Protocol):
    """Weights on a back end, with a cache: a language model, or a head that drafts for one."""

    ops: Ops
    """The back end that takes the step's inputs and samples its logits."""
    weights: Weights
    cache_specs: Sequence[CacheSpec]
    vocab_size: int
    recordable: bool
    """Whether its passes keep the rules of a `Stage`."""


class Model(Network, Protocol):
    """A language model that runs a flat batch of tokens against a paged KV cache."""

    layer_count: int
    hidden_size: int

    @property
    def embedding(self) -> LinearWeight | None:
        """The matrix of input embeddings, if `ops` can read it."""

    @property
    def lm_head(self) -> LinearWeight | None:
        """The output matrix, if `ops` can read it."""

    def forward(
        self,
        batch: ForwardBatch,
        cache: Sequence[Tensor],
        aux_hidden_states: dict[int, Tensor] | None = None,
    ) -> Tensor:
        """The final hidden states, `[num_tokens, hidden]`.

        `cache` has a tensor for each of `cache_specs`. Each key of `aux_hidden_states` gets that
        layer's hidden states, numbered as in transformers. A layer must cache the keys of all
        tokens before it attends, since sequences share pages within a step.
        """

    def logits(self, hidden: Tensor) -> Tensor: ...


def is_hybrid(model: Model) -> bool:
    """Whether it has recurrent layers."""
    return any(spec.per == "slot" for spec in model.cache_specs)


def widest_window(model: Model) -> int:
    """The most tokens that a layer with a sliding window sees, or 0 if there is none."""
    return max((spec.window for spec in model.cache_specs), default=0)
