"""EAGLE-3 and multi-token prediction: one layer that drafts a token at each pass.

The row at a position pairs a state there with the token after it, and predicts the token after
that. The state is the target's where it has one, and otherwise the head's own last output.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from ...ops import Ops
from ...ops.types import ForwardBatch, Norm
from ..weights import Weights
from .base import Head, HeadLayer, Vocabulary
from .config import Eagle3Config, HeadConfig


class AutoregressiveHead(Head, ABC):
    _final_norm: Norm
    _feeds_back_normed: bool

    @abstractmethod
    def states_of(self, aux_hidden_states: Sequence[Tensor]) -> Tensor:
        """The head's states, `[num_tokens, hidden]`, from the target's."""

    @abstractmethod
    def _layer_input(self, states: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """What the layer attends with, and its residual stream."""

    def store(
        self, states: Tensor, next_ids: Tensor, positions: Tensor, slots: Tensor, cache: Tensor
    ) -> None:
        """Cache the rows' keys and values. With one layer, those need no attention."""
        x, _ = self._layer_input(states, self.ops.embed(self.vocabulary.embedding, next_ids))
        self.layers[0].attention.store(x, self._angles(positions), cache, slots)

    def forward(self, states: Tensor, batch: ForwardBatch, cache: Tensor) -> tuple[Tensor, Tensor]:
        """The input of the output matrix, and the states for the next pass."""
        embeddings = self.ops.embed(self.vocabulary.embedding, batch.token_ids)
        x, residual = self._layer_input(states, embeddings)
        x, residual = self.layers[0](x, residual, self._angles(batch.positions), cache, batch)
        normed, total = self.ops.add_rms_norm(x, residual, self._final_norm)
        return normed, normed if self._feeds_back_normed else total


class Eagle3Head(AutoregressiveHead):
    def __init__(
        self, config: Eagle3Config, ops: Ops, weights: Weights, vocabulary: Vocabulary
    ) -> None:
        super().__init__(config, ops, weights, vocabulary)
        count, size = len(config.aux_layers), config.target_hidden_size
        self._aux_norms = [
            self._new_norm(f"fc_norm.{n}", size) for n in range(count * config.fc_norm)
        ]
        self._input_norm = (
            self._new_norm("input_norm", count * size) if config.norm_before_fc else None
        )
        self._fc = weights.linear(ops, {"fc": self.hidden_size}, count * size)
        self._hidden_norm = self._new_norm("layers.0.hidden_norm")
        self._set_layers([HeadLayer(config.layers, ops, weights, 0, 2 * self.hidden_size)])
        self._final_norm = self._new_norm("norm")
        self._norm_before_residual = config.norm_before_residual
        self._feeds_back_normed = config.norm_output

    def states_of(self, aux_hidden_states: Sequence[Tensor]) -> Tensor:
        normed = list(map(self._normed, aux_hidden_states, self._aux_norms))
        x = self.ops.concat(normed or aux_hidden_states)
        return self._fc(self._normed(x, self._input_norm) if self._input_norm else x)

    def _layer_input(self, states: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._normed(states, self._hidden_norm)
        x = self.ops.concat([self._normed(embeddings, self.layers[0].input_norm), normed])
        return x, normed if self._norm_before_residual else states


class MtpHead(AutoregressiveHead):
    """Qwen3.5's own head, which reads the target's final states."""

    _feeds_back_normed = True

    def __init__(
        self, config: HeadConfig, ops: Ops, weights: Weights, vocabulary: Vocabulary
    ) -> None:
        super().__init__(config, ops, weights, vocabulary)
        self._embedding_norm = self._new_norm("pre_fc_norm_embedding")
        self._hidden_norm = self._new_norm("pre_fc_norm_hidden")
        self._fc = weights.linear(ops, {"fc": self.hidden_size}, 2 * self.hidden_size)
        self._set_layers([HeadLayer(config.layers, ops, weights, 0)])
        self._final_norm = self._new_norm("norm")

    def states_of(self, aux_hidden_states: Sequence[Tensor]) -> Tensor:
        return aux_hidden_states[0]

    def _layer_input(self, states: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        pair = (
            self._normed(embeddings, self._embedding_norm),
            self._normed(states, self._hidden_norm),
        )
        x = self._fc(self.ops.concat(pair))
        return self.ops.add_rms_norm(x, None, self.layers[0].input_norm)
