"""Takes prompt logprobs and hidden states from a step's forward pass, outside the recording."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..limits import StepLimits
from ..memory import in_pieces
from ..models.base import Model
from ..ops.host_io import HostIO
from ..ops.request_table import NUM_LOGPROBS, SAMPLE_ROW_WORDS
from ..types import PackedLogprobs
from .step_output import unpack_logprobs

# The logits of a long prompt would not fit in memory at once.
_PROMPT_ROWS_AT_ONCE = 128


class Inspection(NamedTuple):
    """What one sequence wants to see of its rows in a step."""

    rows: range
    layers: Sequence[int]
    next_token_ids: Sequence[int]
    """For the first of the rows, the prompt's tokens whose logprobs they predict."""
    num_logprobs: int


@dataclass
class Inspected:
    hidden_states: dict[int, Tensor]
    width: int
    blocks: list[tuple[memoryview, memoryview]]
    """Ids and logprobs, which arrive with the step's results."""

    def prompt_logprobs(self) -> PackedLogprobs:
        logprobs = PackedLogprobs(self.width)
        for block in self.blocks:
            logprobs.extend(unpack_logprobs(self.width, *block))
        return logprobs


class Inspector:
    """Prompt logprobs are only queued, so steps go on overlapping. Hidden states are waited for."""

    def __init__(self, model: Model, limits: StepLimits, host_io: HostIO) -> None:
        self._model = model
        self._host_io = host_io
        self._next_token_ids = host_io.new_transfer(limits.max_num_batched_tokens)

    def inspect(
        self, wanted: Sequence[Inspection], hidden: Tensor, layers: Mapping[int, Tensor]
    ) -> list[Inspected]:
        words = self._next_token_ids.begin_upload()
        for rows, _, token_ids, _ in wanted:
            words[rows.start : rows.start + len(token_ids)] = array("i", token_ids)
        self._next_token_ids.upload(wanted[-1].rows.stop)
        return [self._inspect(one, hidden, layers) for one in wanted]

    def _inspect(
        self, wanted: Inspection, hidden: Tensor, layers: Mapping[int, Tensor]
    ) -> Inspected:
        model, rows, width = self._model, wanted.rows, wanted.num_logprobs + 1
        hidden_states = {
            layer: layers[layer % (model.layer_count + 1)][rows.start : rows.stop].to(
                "cpu", torch.float32, copy=True
            )
            for layer in wanted.layers
        }
        blocks = []

        def add_block(some: Sequence[int]) -> None:
            own = slice(some[0], some[-1] + 1)
            tokens = self._next_token_ids.tensor[own]
            settings = tokens.new_zeros(len(some), SAMPLE_ROW_WORDS)
            settings[:, NUM_LOGPROBS].fill_(wanted.num_logprobs)
            ids = tokens.new_empty(len(some), width)
            values = tokens.new_empty(len(some), width, dtype=torch.float32)
            model.ops.logprobs(model.logits(hidden[own]), tokens.clone(), settings, ids, values)
            blocks.append((self._host_io.copy_out(ids), self._host_io.copy_out(values)))

        predicting = rows[: len(wanted.next_token_ids)]
        for first in range(0, len(predicting), _PROMPT_ROWS_AT_ONCE):
            in_pieces(add_block, predicting[first : first + _PROMPT_ROWS_AT_ONCE])
        return Inspected(hidden_states, width, blocks)
