"""Reads a model's config, and refuses the kinds of checkpoint that cannot be run."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from ...errors import ModelLoadError, UnsupportedModelError
from .qwen3_config import Qwen3Config

_IMPORTS_ARE_SLOW = transformers.__version__.startswith("5.17.")
"""There, any model's config class and AutoTokenizer pull in torch._dynamo and sympy."""
# Models that also see images, and whose language model treats plain text as it would alone.
_WRAPPERS = ("gemma3", "gemma4", "gemma4_unified", "idefics3", "mistral3", "smolvlm")
SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
)


class LlamaConfig(PreTrainedConfig):
    """The fields of transformers' class of this name, by which it also finds the tokenizer.

    Importing the original pulls in accelerate and torch.distributed, which takes seconds.
    """

    model_type = "llama"
    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2
    tie_word_embeddings: bool = False
    rope_parameters: dict[str, Any] | None = None
    attention_bias: bool = False
    mlp_bias: bool = False

    def __post_init__(self, **extra: Any) -> None:
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        super().__post_init__(**extra)  # type: ignore[no-untyped-call]
        self.validate_rope()


def is_known(model_type: Any) -> bool:
    """Whether transformers has code of its own for this type."""
    return isinstance(model_type, str) and model_type in CONFIG_MAPPING


def read_config(folder: Path, raw: Mapping[str, Any], name: str, trust_remote_code: bool) -> Any:
    """`raw` is the content of the folder's config.json."""
    model_type = raw.get("model_type")
    if not is_known(model_type) and not (trust_remote_code and "auto_map" in raw):
        advice = (
            "It brings its own code, which trust_remote_code=True would run."
            if "auto_map" in raw
            else "Check `model_type` in its config.json, or upgrade transformers."
        )
        raise UnsupportedModelError(
            f"transformers does not know the model type {model_type!r} of {name}. {advice}"
        )
    try:
        config: Any
        if model_type == "llama" and _is_plain(raw):
            config = LlamaConfig.from_dict(copy.deepcopy(dict(raw)))
        elif (config := _quick_qwen3(folder, model_type)) is None:
            # Code that ships with a known type is older than transformers' own.
            config = AutoConfig.from_pretrained(folder, trust_remote_code=not is_known(model_type))
    except Exception as error:  # transformers raises many kinds.
        raise ModelLoadError(f"Cannot use the config.json of {name}: {error}") from error
    # transformers picks the tokenizers of some models by their hub id.
    config.name_or_path = name
    check_sizes(config.get_text_config(), name)
    return config


def _quick_qwen3(folder: Path, model_type: Any) -> Qwen3Config | None:
    if _IMPORTS_ARE_SLOW and model_type == "qwen3":
        with contextlib.suppress(Exception):  # transformers' own class then reports the fault.
            return Qwen3Config.from_pretrained(folder)
    return None


def _is_plain(raw: Mapping[str, Any]) -> bool:
    """Whether a Llama config has no oddly typed value that transformers should report."""
    defaults = vars(LlamaConfig)
    return all(
        type(raw[field]) is (int if field in (*SIZES, "head_dim") else type(defaults[field]))
        for field in LlamaConfig.__annotations__.keys() & raw.keys()
        if not field.endswith(("_token_id", "rope_parameters")) and field != "model_type"
    )


def check_sizes(config: Any, name: str) -> None:
    for field in SIZES:
        size = vars(config).get(field)
        if isinstance(size, int) and size <= 0:
            raise ModelLoadError(f"The config.json of {name} has {field}={size}, not a size.")
    heads, shared = (vars(config).get(f"num_{kind}_heads") for kind in ("attention", "key_value"))
    if isinstance(heads, int) and isinstance(shared, int) and heads % shared:
        raise ModelLoadError(
            f"The config.json of {name} has {heads} attention heads, which {shared} key and value "
            "heads cannot serve evenly."
        )


def text_config_of(config: Any) -> Any:
    """transformers' own config of the language model: the config itself, or a copy of its part."""
    if isinstance(config, LlamaConfig | Qwen3Config):
        return AutoConfig.for_model(**config.to_dict())
    if config.model_type in _WRAPPERS:
        text_config = copy.deepcopy(config.text_config)
        text_config.tie_word_embeddings |= bool(config.tie_word_embeddings)
        return text_config
    if (text_config := config.get_text_config()) is not config and config.sub_configs:
        raise UnsupportedModelError(
            f"Model type {config.model_type!r} wraps a {text_config.model_type!r} language model "
            "in a way that is not supported. Load a text-only checkpoint."
        )
    return config
