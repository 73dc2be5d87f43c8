"""Our own decoder, written against `Ops`, for the families that matter most."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...errors import UnsupportedModelError
from ..ops import Ops
from ..ops.types import ForwardBatch
from .base import CacheSpec
from .config import ModelConfig, read_model_config
from .layers.attention import Attention
from .layers.gated_delta_net import DraftLogs, GatedDeltaNet
from .layers.mlp import GatedMlp
from .layers.moe import MoE
from .stored import StoredMatrix
from .weights import Weights

_EMBEDDING, _LM_HEAD = "model.embed_tokens", "lm_head"
# Vision towers, multi-token prediction heads, and buffers that old checkpoints kept.
_SKIPPED_PREFIXES = ("visual.", "vision_model.", "connector.", "mtp.")
_SKIPPED_SUFFIXES = (".inv_freq",)


def why_not_native(config: Any) -> str | None:
    """Why our decoder cannot run this config with its quantisation, or None if it can."""
    try:
        read_model_config(config)
    except UnsupportedModelError as error:
        return str(error)
    return None


def build_decoder(
    config: Any,
    ops: Ops,
    quantize: str | None = None,
    tensors: Mapping[str, Tensor] | None = None,
    matrices: Mapping[str, StoredMatrix] | None = None,
) -> Decoder:
    """A decoder with empty weights, for `weights.fill`.

    `tensors` are the checkpoint's, if they are at hand: a fine-tune's often contradict its config.
    `matrices` are its quantised ones.
    """
    expanded = tensors is not None and not any(name.endswith("_blocks") for name in tensors)
    model_config = read_model_config(config, expanded)
    stored = {own: one for name, one in (matrices or {}).items() if (own := _own_name(name))}
    if model_config.tied_embeddings and _has_own_head(tensors or {}, stored):
        model_config = dataclasses.replace(model_config, tied_embeddings=False)
    names = {*stored, *map(_own_name, tensors or ())}
    has_lm_head = model_config.tied_embeddings or tensors is None or f"{_LM_HEAD}.weight" in names
    return Decoder(model_config, ops, quantize, stored, has_lm_head)


def _own_name(stored: str) -> str | None:
    is_skipped = stored.removeprefix("model.").startswith(_SKIPPED_PREFIXES)
    if is_skipped or stored.endswith(_SKIPPED_SUFFIXES):
        return None
    # A multimodal checkpoint adds one of these, and one without an LM head lacks "model.".
    name = stored.replace("language_model.", "", 1).replace("text_model.", "", 1)
    return name if name.startswith(("model.", _LM_HEAD, "score.")) else f"model.{name}"


def _has_own_head(tensors: Mapping[str, Tensor], stored: Mapping[str, StoredMatrix]) -> bool:
    """Fine-tunes train the head apart, and quantisers round it, under a config that ties it."""
    plain = {_own_name(name): name for name in tensors}
    pair = (f"{_LM_HEAD}.weight", f"{_EMBEDDING}.weight")
    if not all(name in plain or name in stored for name in pair):
        return False
    if any(name in stored for name in pair):
        return True
    return not tensors[plain[pair[0]]].equal(tensors[plain[pair[1]]])


class Layer:
    """One decoder layer: attention or a Gated DeltaNet, then an MLP or MoE, each with its norm."""

    def __init__(self, model_config: ModelConfig, ops: Ops, weights: Weights, index: int):
        name, shape = f"model.layers.{index}", model_config.layers[index]
        norm = partial(
            weights.norm,
            ops,
            size=model_config.hidden_size,
            eps=model_config.norm_eps,
            offset=model_config.norm_offset,
        )
        self.mixer_norm = norm(f"{name}.input_layernorm")
        self.mixer = (
            GatedDeltaNet(model_config, ops, weights, f"{name}.linear_attn", shape.delta)
            if shape.delta
            else Attention(model_config, ops, weights, f"{name}.self_attn", shape.window)
        )
        self.mlp_norm = norm(f"{name}.post_attention_layernorm")
        self.mlp = (
            MoE(model_config, ops, weights, f"{name}.mlp", shape.moe)
            if shape.moe
            else GatedMlp(model_config, ops, weights, f"{name}.mlp", model_config.mlp_size)
        )


class Decoder:
    """Our own decoder-only transformer, as a `Model`. Its weights start empty."""

    recordable = True

    def __init__(
        self,
        model_config: ModelConfig,
        ops: Ops,
        quantize: str | None = None,
        stored: Mapping[str, StoredMatrix] | None = None,
        has_lm_head: bool = True,
    ) -> None:
        """Without a head the embedding stands in, so that a step is the same for every model."""
        self.ops, self.has_lm_head = ops, has_lm_head
        self.layer_count = len(model_config.layers)
        self.hidden_size = hidden = model_config.hidden_size
        self.vocab_size = model_config.vocab_size
        self.weights = weights = Weights(quantize, stored)
        weights.rename = _own_name
        self.embedding = weights.vocabulary(ops, _EMBEDDING, self.vocab_size, hidden)
        if not has_lm_head:
            self.lm_head = self.embedding
        elif model_config.tied_embeddings:
            self.lm_head = self.embedding
            weights.aliases[f"{_LM_HEAD}.weight"] = f"{_EMBEDDING}.weight"
        else:
            self.lm_head = weights.vocabulary(ops, _LM_HEAD, self.vocab_size, hidden)
        self.layers = [
            Layer(model_config, ops, weights, index) for index in range(self.layer_count)
        ]
        self.final_norm = weights.norm(
            ops, "model.norm", hidden, model_config.norm_eps, model_config.norm_offset
        )
        self.cache_specs: Sequence[CacheSpec] = [
            spec for layer in self.layers for spec in layer.mixer.cache_specs
        ]
        self._num_layer_specs = len(self.cache_specs)
        self.rotary_frequencies = model_config.rotary_frequencies.to(ops.device)
        self.rotary_scale = model_config.rotary_scale
        axes = model_config.rotary_axes
        self._rotary_axes = None if axes is None else axes.to(ops.device)

    def add_draft_logs(self, longest: int) -> None:
        """Let the recurrent layers check drafts of up to `longest` tokens.

        `cache_specs` then ends with a log for each such layer, and the span that the logs hold.
        """
        mixers = (layer.mixer for layer in self.layers)
        logs = [one.draft_log_spec(longest) for one in mixers if isinstance(one, GatedDeltaNet)]
        spans = CacheSpec((2,), torch.int32, self.ops.device, "slot", draft_log=True)
        self.cache_specs = [*self.cache_specs[: self._num_layer_specs], *logs, spans]

    def forward(
        self,
        batch: ForwardBatch,
        cache: Sequence[Tensor],
        aux_hidden_states: dict[int, Tensor] | None = None,
    ) -> Tensor:
        ops, caches, drafts = self.ops, iter(cache), None
        if logs := cache[self._num_layer_specs : len(self.cache_specs)]:
            drafts = DraftLogs(ops.count_drafts(logs[-1], batch), iter(logs))
        angles, images = self._angles(batch), batch.images
        x, residual = ops.embed(self.embedding, batch.token_ids), None
        if images is not None:
            x = ops.place_rows(x, images.vectors[0], images.is_image, add=False)
        for index, layer in enumerate(self.layers):
            x, residual = ops.add_rms_norm(x, residual, layer.mixer_norm)
            if aux_hidden_states and index in aux_hidden_states:
                aux_hidden_states[index] = residual
            if isinstance(layer.mixer, GatedDeltaNet):
                x = layer.mixer(x, caches, batch, drafts)
            else:
                x = layer.mixer(x, angles, caches, batch)
            x, residual = ops.add_rms_norm(x, residual, layer.mlp_norm)
            x = layer.mlp(x)
            if images is not None and index + 1 < len(images.vectors):  # Qwen3-VL's DeepStack.
                x = ops.place_rows(x, images.vectors[index + 1], images.is_image, add=True)
        x, _ = ops.add_rms_norm(x, residual, self.final_norm)
        if aux_hidden_states and self.layer_count in aux_hidden_states:
            aux_hidden_states[self.layer_count] = x
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ops.linear(hidden, self.lm_head)

    def _angles(self, batch: ForwardBatch) -> Tensor:
        """In text that follows no image, the three parts of a position are equal."""
        rotary = self.rotary_frequencies, self.rotary_scale
        if batch.images is None or self._rotary_axes is None:
            return self.ops.rope_cos_sin(batch.positions, *rotary)
        offsets = batch.images.rope_offsets
        return self.ops.mrope_cos_sin(batch.positions, offsets, self._rotary_axes, *rotary)
