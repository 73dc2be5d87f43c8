"""Our own decoder, written against `Ops`, for the families that matter most."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ...errors import UnsupportedModelError
from ..ops import Ops
from ..ops.types import Batch
from .base import CachePart
from .config import Architecture, read_architecture
from .layers.attention import Attention
from .layers.gated_delta_net import DeltaNet
from .layers.mlp import GatedMlp
from .layers.moe import Mixture
from .weights import Weights

_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"
# Vision towers, multi-token prediction heads, and buffers that old checkpoints kept.
_SKIPPED_PREFIXES = ("model.visual.", "visual.", "mtp.", "model.mtp.")
_SKIPPED_SUFFIXES = (".inv_freq",)


def why_not_native(config: Any) -> str | None:
    """Why our decoder cannot run this config with its quantisation, or None if it can."""
    try:
        read_architecture(config)
    except UnsupportedModelError as error:
        return str(error)
    return None


def build_decoder(
    config: Any, ops: Ops, quantize: str | None = None, tensors: Mapping[str, Tensor] | None = None
) -> Decoder:
    """A decoder with empty weights, for `weights.fill`.

    `tensors` are the checkpoint's, if they are at hand: a fine-tune's often contradict its config.
    """
    expanded = tensors is not None and not any(name.endswith("_blocks") for name in tensors)
    arch = read_architecture(config, expanded)
    if arch.tied_embeddings and tensors is not None and _has_own_head(tensors):
        arch = dataclasses.replace(arch, tied_embeddings=False)
    return Decoder(arch, ops, quantize)


def _own_name(stored: str) -> str | None:
    if stored.startswith(_SKIPPED_PREFIXES) or stored.endswith(_SKIPPED_SUFFIXES):
        return None
    # Inside a model that also sees images; or saved without its head, and so without a prefix.
    name = stored.replace("language_model.", "", 1)
    return name if name.startswith(("model.", _HEAD)) else f"model.{name}"


def _has_own_head(tensors: Mapping[str, Tensor]) -> bool:
    """Fine-tunes sometimes train the head apart and leave the config saying that it is tied."""
    stored = {_own_name(name): name for name in tensors}
    head, embedding = stored.get(f"{_HEAD}.weight"), stored.get(f"{_EMBEDDING}.weight")
    return bool(head and embedding and not tensors[head].equal(tensors[embedding]))


class Layer:
    def __init__(self, arch: Architecture, ops: Ops, weights: Weights, index: int):
        name, shape = f"model.layers.{index}", arch.layers[index]
        norm = partial(
            weights.norm, ops, size=arch.hidden_size, eps=arch.norm_eps, offset=arch.norm_offset
        )
        self.mixer_norm = norm(f"{name}.input_layernorm")
        self.mixer = (
            DeltaNet(arch, ops, weights, f"{name}.linear_attn", shape.delta)
            if shape.delta
            else Attention(arch, ops, weights, f"{name}.self_attn", shape.window)
        )
        self.mlp_norm = norm(f"{name}.post_attention_layernorm")
        self.mlp = (
            Mixture(arch, ops, weights, f"{name}.mlp", shape.mixture)
            if shape.mixture
            else GatedMlp(arch, ops, weights, f"{name}.mlp", arch.mlp_size)
        )


class Decoder:
    """A `Model` with empty weights."""

    recordable = True

    def __init__(self, arch: Architecture, ops: Ops, quantize: str | None = None) -> None:
        self.ops = ops
        self.layer_count = len(arch.layers)
        self.hidden_size = hidden = arch.hidden_size
        self.vocab_size = arch.vocab_size
        self.weights = weights = Weights(quantize)
        weights.rename = _own_name
        self.embedding = weights.matrix(ops, {_EMBEDDING: arch.vocab_size}, hidden)
        if arch.tied_embeddings:
            self.head = self.embedding
            weights.aliases[f"{_HEAD}.weight"] = f"{_EMBEDDING}.weight"
        else:
            self.head = weights.matrix(ops, {_HEAD: arch.vocab_size}, hidden)
        self.layers = [Layer(arch, ops, weights, index) for index in range(self.layer_count)]
        self.final_norm = weights.norm(ops, "model.norm", hidden, arch.norm_eps, arch.norm_offset)
        self.cache_parts: Sequence[CachePart] = [
            part for layer in self.layers for part in layer.mixer.cache_parts
        ]
        self.rotary_frequencies = arch.rotary_frequencies.to(ops.device)
        self.rotary_scale = arch.rotary_scale

    def forward(
        self, batch: Batch, cache: Sequence[Tensor], taps: dict[int, Tensor] | None = None
    ) -> Tensor:
        ops, caches = self.ops, iter(cache)
        angles = ops.rotary_angles(batch.positions, self.rotary_frequencies, self.rotary_scale)
        x, residual = ops.embed(self.embedding, batch.token_ids), None
        for index, layer in enumerate(self.layers):
            x, residual = ops.add_rms_norm(x, residual, layer.mixer_norm)
            if taps and index in taps:
                taps[index] = residual
            x = layer.mixer(x, angles, caches, batch)
            x, residual = ops.add_rms_norm(x, residual, layer.mlp_norm)
            x = layer.mlp(x)
        x, _ = ops.add_rms_norm(x, residual, self.final_norm)
        if taps and self.layer_count in taps:
            taps[self.layer_count] = x
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ops.linear(hidden, self.head)
