"""The seam for drafters that run on the device, as a part of the step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ..limits import StepLimits
from ..models.base import Model
from ..ops.replay import Replayer, Stage
from .input_buffers import InputBuffers
from .step_output import OutputBuffers


@dataclass(frozen=True)
class SpeculatorContext:
    """The runner's fixed tensors, from which a speculator builds its stages."""

    limits: StepLimits
    inputs: InputBuffers
    outputs: OutputBuffers
    cache: Sequence[Tensor]
    """The target's tensors and then the speculator's own. All share one page table."""
    aux_hidden_states: Mapping[int, Tensor]
    """`[max_num_batched_tokens, hidden]` for each of `aux_layers`, from the step's forward pass."""
    target_vocab_size: int


class SpeculatorStages(Protocol):
    @property
    def all(self) -> Sequence[Stage]: ...

    def follow(self, replayer: Replayer, num_tokens: int) -> None:
        """Before the target's forward pass: bring its own KV cache up to date with the step."""

    def propose(self, replayer: Replayer, num_seqs: int, num_passes: int) -> None:
        """After verification: leave drafts in the request table, with `Ops.append_drafts`."""


class Speculator(Protocol):
    """A model that drafts with no trip to the host. The runner owns its cache and recordings."""

    model: Model
    max_context: int
    max_draft_tokens: int
    aux_layers: Sequence[int]
    """The target's layers whose hidden states it reads, numbered as in transformers."""

    def build(self, context: SpeculatorContext) -> SpeculatorStages: ...
