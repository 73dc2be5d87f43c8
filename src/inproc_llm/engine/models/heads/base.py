"""What all heads have: decoder layers with a cache, and a vocabulary."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ...ops import Ops
from ...ops.types import ForwardBatch, LinearWeight, Norm
from ..base import CacheSpec
from ..config import ModelConfig
from ..layers.attention import Attention
from ..layers.mlp import GatedMlp
from ..layers.moe import MoE
from ..weights import Weights
from .config import HeadConfig


@dataclass(frozen=True)
class Vocabulary:
    """A head's way from tokens and back. Each matrix is the target's own, or else the head's."""

    embedding: LinearWeight
    lm_head: LinearWeight
    columns: Tensor | None
    """If it drafts only some tokens: each token's column in its logits, or -1."""


class HeadLayer:
    """A decoder layer whose input norm is left to the head, since the heads differ there."""

    def __init__(
        self,
        config: ModelConfig,
        ops: Ops,
        weights: Weights,
        index: int,
        in_features: int | None = None,
        causal: bool = True,
    ) -> None:
        name, shape, self.ops = f"layers.{index}", config.layers[index], ops
        self.input_norm, self.mlp_norm = (
            weights.norm(
                ops, f"{name}.{norm}", config.hidden_size, config.norm_eps, config.norm_offset
            )
            for norm in ("input_layernorm", "post_attention_layernorm")
        )
        self.attention = Attention(
            config, ops, weights, f"{name}.self_attn", shape.window, in_features, causal
        )
        self.mlp = (
            MoE(config, ops, weights, f"{name}.mlp", shape.moe)
            if shape.moe
            else GatedMlp(config, ops, weights, f"{name}.mlp", config.mlp_size)
        )

    def __call__(
        self, x: Tensor, residual: Tensor, angles: Tensor, cache: Tensor, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor]:
        """The MLP's output, and the residual stream to which it is yet to be added."""
        x = self.attention(x, angles, iter([cache]), batch)
        x, residual = self.ops.add_rms_norm(x, residual, self.mlp_norm)
        return self.mlp(x), residual


class Head:
    """A `Network` whose weights start empty. Its keys and values come from the target's states."""

    recordable = True
    layers: Sequence[HeadLayer]
    cache_specs: Sequence[CacheSpec]

    def __init__(
        self, config: HeadConfig, ops: Ops, weights: Weights, vocabulary: Vocabulary
    ) -> None:
        self.ops, self.weights, self.vocabulary = ops, weights, vocabulary
        self.aux_layers = config.aux_layers
        self.hidden_size, self.vocab_size = config.layers.hidden_size, config.layers.vocab_size
        self._layer_config = config.layers
        self._frequencies = config.layers.rotary_frequencies.to(ops.device)

    def _set_layers(self, layers: Sequence[HeadLayer]) -> None:
        self.layers = layers
        self.cache_specs = [spec for layer in layers for spec in layer.attention.cache_specs]

    def _new_norm(self, name: str, size: int | None = None) -> Norm:
        config = self._layer_config
        size = size or self.hidden_size
        return self.weights.norm(self.ops, name, size, config.norm_eps, config.norm_offset)

    def _normed(self, x: Tensor, norm: Norm) -> Tensor:
        return self.ops.add_rms_norm(x, None, norm)[0]

    def _angles(self, positions: Tensor) -> Tensor:
        return self.ops.rope_cos_sin(positions, self._frequencies, self._layer_config.rotary_scale)
