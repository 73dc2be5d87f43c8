"""What is known about transformers' model types."""

from __future__ import annotations

from typing import Any

from ....errors import UnsupportedModelError

RECORDABLE = frozenset(
    {
        *("cohere", "gemma", "gemma2", "gemma3_text", "gemma4_text", "glm", "glm4", "gpt2"),
        *("gpt_neox", "granite", "llama", "mistral", "olmo2", "phi", "phi3", "qwen2", "qwen3"),
        *("gemma4_unified_text", "smollm3", "starcoder2"),
    }
)
"""The types that are tested to read no tensor on the host, if the model has no experts."""
TESTED = RECORDABLE | {"gpt_oss", "mixtral", "opt", "qwen2_moe", "qwen3_moe"}
"""The test suite compares these with transformers. Any other type is compared at load."""

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
# Faults that the comparison at load is too short to expose.
_REFUSED = {
    "llama4_text": "it scales queries by a row's place in the batch, not by its position",
}


def refusal(config: Any, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"Cannot run this {config.model_type!r} model: {reason.rstrip('.')}. "
        "Run it with transformers itself."
    )


def check_config(config: Any) -> None:
    """Refuse what the config alone rules out, before any weights are fetched."""
    if config.is_encoder_decoder:
        raise refusal(config, "it has an encoder, and only decoder-only models are supported")
    if kinds := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        raise refusal(config, f"it has layers of type {', '.join(sorted(kinds))}")
    if config.model_type in _REFUSED:
        raise refusal(config, _REFUSED[config.model_type])
