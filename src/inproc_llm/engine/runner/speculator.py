"""The seam for drafters that run on the device, as a part of the step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ..limits import StepLimits
from ..models.base import Network
from ..ops.replay import Replayer, Stage
from ..scheduler.output import SchedulerOutput
from .input_buffers import InputBuffers
from .step_output import OutputBuffers


@dataclass(frozen=True)
class SpeculatorContext:
    """The runner's fixed tensors, from which a speculator builds its stages."""

    limits: StepLimits
    inputs: InputBuffers
    outputs: OutputBuffers
    cache: Sequence[Tensor]
    """The target's tensors and then the speculator's own, which use the full page table."""
    aux_hidden_states: Mapping[int, Tensor]
    """`[max_num_batched_tokens, hidden]` for each of `aux_layers`, from the step's forward pass."""
    target_vocab_size: int


class SpeculatorStages(Protocol):
    @property
    def all(self) -> Sequence[Stage]: ...

    def before_forward(self, replayer: Replayer, step: SchedulerOutput) -> None:
        """A model of its own brings its KV cache up to date here, from the step's tokens."""

    def after_sampling(self, replayer: Replayer, step: SchedulerOutput) -> None:
        """A head does so here. Then drafts are left in the table, with `Ops.append_drafts`."""


class Speculator(Protocol):
    """A model that drafts with no trip to the host. The runner owns its cache and recordings."""

    identity: str
    """Equal for two heads only if they make the same keys and values of the same states."""
    max_context: int
    max_draft_tokens: int
    bytes_of_a_pass: int
    """The weights that one pass reads, from which its cost is first guessed."""
    block_size: int
    """The rows that a sequence has in its one pass, or 0 if each draft token takes a pass."""
    lookahead: int
    """1 if its keys at a position depend on the token after it, and otherwise 0."""
    aux_layers: Sequence[int]
    """The target's layers whose hidden states it reads, numbered as in transformers."""

    @property
    def model(self) -> Network: ...

    def build(self, context: SpeculatorContext) -> SpeculatorStages: ...
