"""Reads a transformers config into the few facts that our decoder is built from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ...errors import UnsupportedModelError

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
# Frequencies of the other kinds change with a sequence's length, under its cached keys.
_SCALED_ROTARY_TYPES = ("linear", "llama3", "yarn")


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    query_heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]
    """One for each layer; 0 is full attention."""
    norm_eps: float
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    rotary_frequencies: Tensor
    rotary_scale: float


def read_architecture(config: Any) -> Architecture:
    family = config.model_type
    if family not in MODEL_TYPES:
        raise UnsupportedModelError(
            f"Model type {family!r} is not supported. Supported: {', '.join(MODEL_TYPES)}."
        )
    if config.hidden_act not in ("silu", "swish"):
        raise UnsupportedModelError(f"The activation {config.hidden_act!r} is not supported.")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    attention_bias = family in ("llama", "qwen3") and bool(config.attention_bias)
    frequencies, scale = _rotary(config, head_dim)
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        query_heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        windows=_windows(config),
        norm_eps=config.rms_norm_eps,
        qk_norm=family == "qwen3",
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(config.mlp_bias),
        tied_embeddings=bool(config.tie_word_embeddings),
        rotary_frequencies=frequencies,
        rotary_scale=scale,
    )


def _windows(config: Any) -> tuple[int, ...]:
    window = getattr(config, "sliding_window", None) or 0
    if config.model_type in ("llama", "mistral"):
        return (window if config.model_type == "mistral" else 0,) * int(config.num_hidden_layers)
    by_type = {"full_attention": 0, "sliding_attention": window}
    if unknown := set(config.layer_types) - by_type.keys():
        raise UnsupportedModelError(f"Layers of type {sorted(unknown)} are not supported.")
    return tuple(by_type[kind] for kind in config.layer_types)


def _rotary(config: Any, head_dim: int) -> tuple[Tensor, float]:
    kind = config.rope_parameters["rope_type"]
    if kind == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32, device="cpu") / head_dim
        return 1.0 / config.rope_parameters["rope_theta"] ** exponents, 1.0
    if kind not in _SCALED_ROTARY_TYPES:
        raise UnsupportedModelError(
            f"Rotary scaling {kind!r} is not supported. "
            f"Supported: {', '.join(_SCALED_ROTARY_TYPES)}."
        )
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    return frequencies.float(), float(scale)
