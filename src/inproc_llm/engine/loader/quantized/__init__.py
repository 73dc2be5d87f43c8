"""Readers of quantised safetensors checkpoints, one for each scheme.

A reader repacks a layer without loss into a `QuantFormat`. The config says which reader it is and
rules out what cannot be read. The tensors decide the rest, since layers of one model differ.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ....errors import ModelLoadError
from .awq import Awq
from .bitsandbytes import Bitsandbytes
from .compressed_tensors import CompressedTensors
from .fp8 import Fp8
from .gptq import Gptq
from .scheme import Scheme, SplitCheckpoint, unsupported

__all__ = ["Bitsandbytes", "Scheme", "method_name", "read_scheme", "split_checkpoint"]

_SCHEMES: dict[str, type[Scheme]] = {
    "awq": Awq,
    "bitsandbytes": Bitsandbytes,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
}
_QUANTIZED_TENSOR = re.compile(r"\.(qweight|weight_packed|absmax)$")


def read_scheme(config: Mapping[str, Any], name: str) -> Scheme | None:
    """The reader for a config.json. None for plain weights, and for gpt-oss's own MXFP4."""
    parts = [part for part in (config, config.get("text_config")) if isinstance(part, Mapping)]
    # MLX writes the second key.
    stated = [part.get(key) for part in parts for key in ("quantization_config", "quantization")]
    # Early versions of llm-compressor write this one, also for weights that are only pruned.
    if isinstance(early := config.get("compression_config"), Mapping) and "config_groups" in early:
        stated.append(early)
    if (fields := next(filter(None, stated), None)) is None:
        return None
    if not isinstance(fields, Mapping):
        raise ModelLoadError(f"The quantization_config of {name} is {fields!r}, not an object.")
    # transformers has saved compressed-tensors' own fields one level down, and still reads that.
    if isinstance(inner := fields.get("quantization_config"), Mapping):
        fields = {**fields, **inner}
    method = _method(fields)
    if method == "mxfp4" and config.get("model_type") == "gpt_oss":
        return None
    if method not in _SCHEMES:
        known = ", ".join(scheme.name for scheme in _SCHEMES.values())
        advice = f"The schemes that are read are {known} and GGUF. "
        raise unsupported(name, method_name(fields), advice)
    try:
        scheme = _SCHEMES[method](fields, name)
    except (AttributeError, TypeError) as error:
        raise ModelLoadError(f"Cannot use the quantization_config of {name}: {error}") from error
    # Other mixtures can run through transformers, which keeps each expert apart.
    if scheme.has_act_order and str(config.get("model_type")).startswith("qwen3_5_moe"):
        raise unsupported(name, f"{scheme.name} with act-order in Qwen3.5's experts")
    return scheme


def split_checkpoint(
    scheme: Scheme | None, tensors: Mapping[str, Tensor], name: str
) -> SplitCheckpoint:
    """A checkpoint's plain tensors, and its quantised matrices."""
    if scheme is not None:
        return scheme.split(tensors)
    if found := next(filter(_QUANTIZED_TENSOR.search, tensors), None):
        raise ModelLoadError(
            f"{name} has quantised tensors, such as {found}, but its config has no "
            "quantization_config to say how they are to be read."
        )
    return SplitCheckpoint(tensors, {})


def method_name(fields: Mapping[str, Any]) -> str:
    """The method that a `quantization_config` states, as people write it."""
    method = _method(fields)
    return _SCHEMES[method].name if method in _SCHEMES else method.replace("mxfp4", "MXFP4")


def _method(fields: Mapping[str, Any]) -> str:
    if (method := fields.get("quant_method")) is not None:
        return str(getattr(method, "value", method)).lower()
    if fields.get("load_in_4bit") or fields.get("load_in_8bit"):
        return "bitsandbytes"
    return "MLX" if "bits" in fields else "an unnamed method"
