"""DFlash and DSpark: a few layers that draft a whole block of tokens in one pass.

The block is the newest token and then mask tokens. It attends to keys and values that every layer
makes straight from the target's states, so they depend on no draft, and never need recomputing.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ...ops import Ops
from ...ops.types import ForwardBatch
from ..weights import Weights
from .base import Head, HeadLayer, Vocabulary
from .config import DFlashConfig


class DFlashHead(Head):
    def __init__(
        self, config: DFlashConfig, ops: Ops, weights: Weights, vocabulary: Vocabulary
    ) -> None:
        super().__init__(config, ops, weights, vocabulary)
        self.config = config
        inputs = len(config.aux_layers) * config.target_hidden_size
        self._fc = weights.linear(ops, {"fc": self.hidden_size}, inputs)
        self._hidden_norm = self._new_norm("hidden_norm")
        layers = [
            HeadLayer(config.layers, ops, weights, index, causal=causal)
            for index, causal in enumerate(config.causal)
        ]
        self._set_layers(layers)
        self._final_norm = self._new_norm("norm")
        sizes = {"markov_w1": self.vocab_size, "markov_w2": config.draft_vocab_size}
        self._markov = [
            weights.vocabulary(ops, f"markov_head.{name}", outputs, config.markov_rank)
            for name, outputs in sizes.items()
            if config.markov_rank
        ]

    def store(
        self,
        aux_hidden_states: Sequence[Tensor],
        positions: Tensor,
        slots: Tensor,
        cache: Sequence[Tensor],
    ) -> None:
        projected = self._fc(self.ops.concat(aux_hidden_states))
        x, angles = self._normed(projected, self._hidden_norm), self._angles(positions)
        for layer, own in zip(self.layers, cache, strict=True):
            layer.attention.store(x, angles, own, slots)

    def forward(self, batch: ForwardBatch, cache: Sequence[Tensor]) -> Tensor:
        """The blocks' input of the output matrix. The target's states later replace their keys."""
        ops, angles = self.ops, self._angles(batch.positions)
        x, residual = ops.embed(self.vocabulary.embedding, batch.token_ids), None
        for layer, own in zip(self.layers, cache, strict=True):
            x, residual = ops.add_rms_norm(x, residual, layer.input_norm)
            x, residual = layer(x, residual, angles, own, batch)
        return ops.add_rms_norm(x, residual, self._final_norm)[0]

    def markov_bias(self, previous_ids: Tensor) -> Tensor:
        """What DSpark adds to a row's logits, once the token before it is known."""
        table, output = self._markov
        return self.ops.linear(self.ops.embed(table, previous_ids), output)
