"""From a GGUF file's metadata to what the model's config.json and generation_config.json held."""

from __future__ import annotations

import logging
import math
from typing import Any

import numpy as np

from ....errors import ModelLoadError, UnsupportedModelError
from .blocks import Array
from .header import Header

logger = logging.getLogger(__name__)

_CLASSES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "qwen2": "Qwen2",
    "qwen2_moe": "Qwen2Moe",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
}
_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen2moe": "qwen2_moe",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
}
"""By llama.cpp's architecture. Its `llama` also covers Mistral and Mixtral."""
_NOT_MODELS = {
    "adapter": "a LoRA adapter. Merge it into its model with llama.cpp's llama-export-lora",
    "mmproj": "a model's part for images or sound. Give the language model's file",
    "imatrix": "an importance matrix for the quantiser. Give the model's file",
}
_NOTES = ("rope.scaling.finetuned", "tensor_data_layout")
"""Keys that change nothing."""
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "pooling_type": (0, 3),  # None, and the last token's.
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_gating_func": (1,),  # Softmax.
    "expert_weights_scale": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
}
"""Keys that change nothing if they have these values."""
_SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "top_k": "top_k"}
_LLAMA3_CONTEXT = 8192


class _Keys:
    """The keys of the file's architecture. It notes which of them were never asked for."""

    def __init__(self, header: Header, architecture: str) -> None:
        self._header, self._prefix = header, f"{architecture}."
        own = [key for key in header.metadata if key.startswith(self._prefix)]
        self._unused = {key.removeprefix(self._prefix) for key in own} - {*_NOTES}
        for key, values in _NEUTRAL.items():
            self.allow(key, *values)

    def get(self, key: str, kind: type, *default: Any) -> Any:
        self._unused.discard(key)
        value = self._header.get(self._prefix + key, kind, *default)
        if kind in (int, float) and (value,) != default and not 0 < value < math.inf:
            raise ModelLoadError(
                f"{self._header.path} has {self._prefix}{key}={value}, not a size."
            )
        return value

    def allow(self, key: str, *values: Any) -> None:
        """Count a key as used, if it says no more than what we do anyway."""
        if self._header.metadata.get(self._prefix + key) in values:
            self._unused.discard(key)

    def check_all_used(self) -> None:
        if self._unused:
            key = self._prefix + min(self._unused)
            raise UnsupportedModelError(
                f"{self._header.path} has {key}={self._header.metadata[key]!r:.60}, which this "
                "engine would not apply, so its replies could be wrong."
            )


def check_kind(header: Header) -> None:
    """Refuse what is not a language model of a family that we read."""
    architecture = header.get("general.architecture", str, None)
    kind = "mmproj" if architecture == "clip" else header.get("general.type", str, "model")
    if kind in _NOT_MODELS:
        raise UnsupportedModelError(f"{header.path} is not a model, but {_NOT_MODELS[kind]}.")
    if header.get("general.architecture", str) not in _MODEL_TYPES:
        raise UnsupportedModelError(
            f"{header.path} has the architecture {architecture!r}, which is not supported in GGUF. "
            f"Supported: {', '.join(_MODEL_TYPES)}; Mistral and Mixtral count as llama. Load the "
            "model that it was made from, with quantize='int4' if memory is short."
        )


def model_config(header: Header) -> dict[str, Any]:
    """The config, apart from the tensor `rope_freqs` and the special tokens."""
    architecture = header.get("general.architecture", str)
    keys, tensors = _Keys(header, architecture), header.tensors
    hidden, heads = keys.get("embedding_length", int), keys.get("attention.head_count", int)
    head_dim = keys.get("attention.key_length", int, hidden // heads)
    if "token_embd.weight" not in tensors:
        raise ModelLoadError(f"{header.path} has no weights: token_embd.weight is missing.")
    config = {
        "model_type": _MODEL_TYPES[architecture],
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": keys.get("feed_forward_length", int),
        "num_hidden_layers": keys.get("block_count", int),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.get("attention.head_count_kv", int, heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys.get("context_length", int),
        "rms_norm_eps": float(keys.get("attention.layer_norm_rms_epsilon", float)),
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    config["rope_parameters"] = _rotary(keys, config["max_position_embeddings"])
    if architecture == "llama":
        config |= _llama_family(keys, header)
    elif architecture.endswith("moe"):
        config |= _qwen_experts(keys, header, shared=architecture == "qwen2moe")
    keys.allow("vocab_size", config["vocab_size"])
    keys.allow("attention.value_length", head_dim)
    keys.allow("rope.dimension_count", head_dim)
    keys.check_all_used()
    return config | {"architectures": [f"{_CLASSES[config['model_type']]}ForCausalLM"]}


def _llama_family(keys: _Keys, header: Header) -> dict[str, Any]:
    window = keys.get("attention.sliding_window", int, 0) or None
    if experts := keys.get("expert_count", int, 0):
        return {
            "model_type": "mixtral",
            "sliding_window": window,
            "num_local_experts": experts,
            "num_experts_per_tok": keys.get("expert_used_count", int),
        }
    if window:
        return {"model_type": "mistral", "sliding_window": window}
    return {
        "attention_bias": "blk.0.attn_q.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in header.tensors,
    }


def _qwen_experts(keys: _Keys, header: Header, shared: bool) -> dict[str, Any]:
    def width(key: str, tensor: str) -> int:
        # Older files leave the widths out.
        info = header.tensors.get(f"blk.0.{tensor}.weight")
        return int(keys.get(key, int, *([info.shape[-1]] if info else [])))

    config = {
        "num_experts": keys.get("expert_count", int),
        "num_experts_per_tok": keys.get("expert_used_count", int),
        "moe_intermediate_size": width("expert_feed_forward_length", "ffn_down_exps"),
        "norm_topk_prob": keys.get("expert_weights_norm", bool, not shared),
    }
    if shared:
        size = width("expert_shared_feed_forward_length", "ffn_down_shexp")
        config["shared_expert_intermediate_size"] = size
    return config


def _rotary(keys: _Keys, context: int) -> dict[str, Any]:
    plain = {"rope_type": "default", "rope_theta": float(keys.get("rope.freq_base", float, 1e4))}
    kind = keys.get("rope.scaling.type", str, "linear")
    older = keys.get("rope.scale_linear", float, 0)
    factor = float(keys.get("rope.scaling.factor", float, 0) or older or 1)
    original = keys.get("rope.scaling.original_context_length", int, 0) or context
    if kind == "none" or (kind == "linear" and factor == 1):
        return plain
    if kind == "linear":
        return plain | {"rope_type": kind, "factor": factor}
    if kind != "yarn":
        raise UnsupportedModelError(
            f"Rotary scaling {kind!r} is not supported in GGUF. Supported: linear, yarn, llama3."
        )
    yarn = {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
    for name in ("beta_fast", "beta_slow"):
        if value := keys.get(f"rope.scaling.yarn_{name}", float, 0):
            yarn[name] = float(value)
    return plain | yarn


def llama3_rotary(plain: dict[str, Any], divisors: Array, header: Header) -> dict[str, Any]:
    """The parameters from which the converter computed `rope_freqs`, a divisor for each frequency.

    Slow frequencies are divided by the whole factor and fast ones by 1, with a ramp between.
    """
    factor = round(float(divisors.max()), 4)
    if factor == 1 and np.allclose(divisors, 1):
        return plain
    exponents = np.arange(len(divisors)) / len(divisors)
    turns = _LLAMA3_CONTEXT / (2 * math.pi * plain["rope_theta"] ** exponents)
    low, high = 1.0, 4.0
    with np.errstate(all="ignore"):
        ramp = (factor / divisors - 1) / (factor - 1)
        if (within := abs(ramp - 0.5) < 0.499).sum() > 1:
            slope, low = np.polyfit(ramp[within], turns[within], 1)
            low, high = round(float(low), 4), round(float(low + slope), 4)
        again = factor / (1 + ((turns - low) / (high - low)).clip(0, 1) * (factor - 1))
    if plain["rope_type"] != "default" or not np.allclose(again, divisors, rtol=1e-4, atol=0):
        raise UnsupportedModelError(
            f"{header.path} scales its rotary frequencies (rope_freqs) otherwise than Llama 3, "
            "which is not supported."
        )
    return plain | {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": _LLAMA3_CONTEXT,
    }


def sampling_defaults(header: Header) -> dict[str, Any]:
    def get(key: str) -> Any:
        return header.get(f"general.sampling.{key}", int if key == "top_k" else float, None)

    given = {name: get(key) for key, name in _SAMPLING.items() if get(key) is not None}
    for key in filter(get, ("mirostat", "xtc_probability")):
        logger.warning("%s recommends sampling with %s, which this engine lacks.", header.path, key)
    return {**given, "do_sample": bool(given), "repetition_penalty": get("penalty_repeat")}
