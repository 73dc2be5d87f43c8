"""Qwen3's config for transformers 5.17, where importing the original takes seconds."""

# Annotations are not postponed here, since `strict` checks the values against them.
from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig


@strict
class Qwen3Config(PreTrainedConfig):
    """The fields and defaults of transformers' class of this name."""

    model_type = "qwen3"
    vocab_size: int = 151936
    hidden_size: int = 4096
    intermediate_size: int = 22016
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = 32
    head_dim: int = 128
    hidden_act: str = "silu"
    max_position_embeddings: int = 32768
    initializer_range: float = 0.02
    rms_norm_eps: float = 1e-6
    use_cache: bool = True
    tie_word_embeddings: bool = False
    rope_parameters: dict[str, Any] | None = None
    attention_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    attention_dropout: float | int = 0.0
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    def __post_init__(self, **extra: Any) -> None:
        if not self.use_sliding_window:
            self.sliding_window = None
        if self.num_key_value_heads is None:
            self.num_key_value_heads = self.num_attention_heads
        if self.layer_types is None:
            slides = self.sliding_window is not None
            self.layer_types = [
                "sliding_attention" if slides and n >= self.max_window_layers else "full_attention"
                for n in range(self.num_hidden_layers)
            ]
        super().__post_init__(**extra)  # type: ignore[no-untyped-call]
