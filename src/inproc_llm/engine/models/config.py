"""Reads a transformers config into the few facts that our decoder is built from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ...errors import UnsupportedModelError
from ..ops.formats import MXFP4

QWEN3_5 = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
QWEN3_VL = ("qwen3_vl", "qwen3_vl_moe")
IDEFICS3 = ("idefics3", "smolvlm")
"""These wrap a language model of any type."""
_PLAIN = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
MODEL_TYPES = (*_PLAIN, "gpt_oss", *QWEN3_5, *QWEN3_VL, *IDEFICS3)
_MIXTURES = ("gpt_oss", "qwen3_moe", "qwen3_5_moe_text", "qwen3_vl_moe_text")
# Frequencies of the other kinds change with a sequence's length, under its cached keys.
_SCALED_ROTARY_TYPES = ("linear", "llama3", "yarn")


@dataclass(frozen=True)
class MoEShape:
    count: int
    top_k: int
    size: int
    """The inner width of an expert."""
    renormalize: bool
    shared_size: int = 0
    """The inner width of a further expert that every token goes through."""
    gpt_oss: bool = False
    """Whether experts have gpt-oss's biases, clamped activation, tensor names and layouts."""
    limit: float = 0.0
    alpha: float = 1.0
    mxfp4: bool = False


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int


@dataclass(frozen=True)
class LayerShape:
    window: int
    """The sliding window in tokens, or 0 for full attention."""
    delta: DeltaShape | None
    """Set if the layer has a Gated DeltaNet in place of attention."""
    moe: MoEShape | None
    """Set if the layer has a mixture of experts in place of a dense MLP."""


@dataclass(frozen=True)
class ModelConfig:
    """The sizes and features of a model that our decoder runs."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    query_heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[LayerShape, ...]
    norm_eps: float
    norm_offset: float
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    sinks: bool
    attention_gate: bool
    tied_embeddings: bool
    rotary_frequencies: Tensor
    rotary_scale: float
    rotary_axes: Tensor | None = None
    """If positions have three parts: the one that each frequency takes, 0 to 2, in int32."""


def read_model_config(outer_config: Any, expanded: bool = False) -> ModelConfig:
    """Raises `UnsupportedModelError`, with the reason, for what our decoder cannot run.

    `expanded` means that the weights are floating-point, even if the config still says MXFP4.
    """
    family = outer_config.model_type
    if family not in MODEL_TYPES:
        raise UnsupportedModelError(
            f"Model type {family!r} is not supported. Supported: {', '.join(MODEL_TYPES)}."
        )
    config = outer_config.get_text_config()
    if family in IDEFICS3 and (family := config.model_type) not in _PLAIN:
        raise UnsupportedModelError(f"Its language model, of type {family!r}, is not supported.")
    if config.hidden_act not in ("silu", "swish"):
        raise UnsupportedModelError(f"The activation {config.hidden_act!r} is not supported.")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    attention_bias = family not in ("mistral", "qwen2") and bool(config.attention_bias)
    frequencies, scale = _rotary(config, head_dim)
    mxfp4 = _is_mxfp4(outer_config) and not expanded
    return ModelConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=getattr(config, "intermediate_size", 0),
        query_heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        layers=tuple(_layer(config, index, mxfp4) for index in range(config.num_hidden_layers)),
        norm_eps=config.rms_norm_eps,
        norm_offset=float(family in QWEN3_5),
        qk_norm=family.startswith("qwen3"),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(config.mlp_bias),
        sinks=family == "gpt_oss",
        attention_gate=family in QWEN3_5,
        tied_embeddings=bool(config.tie_word_embeddings or outer_config.tie_word_embeddings),
        rotary_frequencies=frequencies,
        rotary_scale=scale,
        rotary_axes=_rotary_axes(config, family, len(frequencies)),
    )


def states_mxfp4(config: Any) -> bool:
    return dict(getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4"


def _is_mxfp4(config: Any) -> bool:
    if not states_mxfp4(config):
        return False
    if config.hidden_size % MXFP4.group or config.intermediate_size % MXFP4.group:
        raise UnsupportedModelError(
            f"MXFP4 needs widths that are multiples of {MXFP4.group}, but the config has "
            f"{config.hidden_size} and {config.intermediate_size}."
        )
    return True


def _layer(config: Any, index: int, mxfp4: bool) -> LayerShape:
    family = config.model_type
    window = getattr(config, "sliding_window", None) or 0
    moe = _moe(config, index, mxfp4)
    if family in ("llama", "qwen3_vl_text", "qwen3_vl_moe_text"):
        return LayerShape(0, None, moe)
    if family in ("mistral", "qwen3_moe"):
        return LayerShape(window, None, moe)
    kind = config.layer_types[index]
    if kind == "full_attention":
        return LayerShape(0, None, moe)
    if kind == "sliding_attention" and family not in QWEN3_5:
        return LayerShape(window, None, moe)
    if kind == "linear_attention" and family in QWEN3_5:
        delta = DeltaShape(
            config.linear_num_key_heads,
            config.linear_num_value_heads,
            config.linear_key_head_dim,
            config.linear_value_head_dim,
            config.linear_conv_kernel_dim,
        )
        return LayerShape(0, delta, moe)
    raise UnsupportedModelError(f"Layers of type {kind!r} are not supported in {family}.")


def _moe(config: Any, index: int, mxfp4: bool) -> MoEShape | None:
    family = config.model_type
    if family not in _MIXTURES or not config.num_experts:
        return None
    count, top_k = config.num_experts, config.num_experts_per_tok
    if not 0 < top_k <= count:
        raise UnsupportedModelError(f"The config sends each token to {top_k} of {count} experts.")
    if family == "gpt_oss":
        return MoEShape(
            count,
            top_k,
            config.intermediate_size,
            renormalize=True,
            gpt_oss=True,
            # Older versions of transformers keep these in the model's code.
            limit=getattr(config, "swiglu_limit", 7.0),
            alpha=getattr(config, "swiglu_alpha", 1.702),
            mxfp4=mxfp4,
        )
    size = config.moe_intermediate_size
    if family == "qwen3_5_moe_text":
        return MoEShape(count, top_k, size, True, config.shared_expert_intermediate_size)
    if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
        return None
    return MoEShape(
        count, top_k, size, family == "qwen3_vl_moe_text" or bool(config.norm_topk_prob)
    )


def _rotary_axes(config: Any, family: str, count: int) -> Tensor | None:
    """The frequencies take turns, until rows and columns have had their sections."""
    if family not in (*QWEN3_5, *QWEN3_VL):
        return None
    default = [11, 11, 10] if family in QWEN3_5 else [24, 20, 20]
    sections = config.rope_parameters.get("mrope_section") or default
    if not isinstance(sections, list | tuple) or list(map(type, sections)) != [int] * 3:
        raise UnsupportedModelError(f"Its mrope_section is {sections!r}, and not three sizes.")
    axes = [index % 3 if index < 3 * sections[index % 3] else 0 for index in range(count)]
    return torch.tensor(axes, dtype=torch.int32, device="cpu")


def _rotary(config: Any, head_dim: int) -> tuple[Tensor, float]:
    parameters = config.rope_parameters
    kind = parameters["rope_type"]
    if kind == "default":
        share = parameters.get("partial_rotary_factor", 1) if config.model_type in QWEN3_5 else 1
        rotated = int(head_dim * share)
        exponents = torch.arange(0, rotated, 2, dtype=torch.float32, device="cpu") / rotated
        return 1.0 / parameters["rope_theta"] ** exponents, 1.0
    if kind not in _SCALED_ROTARY_TYPES:
        raise UnsupportedModelError(
            f"Rotary scaling {kind!r} is not supported. "
            f"Supported: {', '.join(_SCALED_ROTARY_TYPES)}."
        )
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    return frequencies.float(), float(scale)
