"""Tiny checkpoints of the families that run through transformers' modelling code."""

from functools import partial

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.families import save_family
from tests.tiny import SMALL, byte_tokenizer, random_model

WINDOW = 9
_ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA3 = {**_ALTERNATING, "head_dim": 16, "query_pre_attn_scalar": 7}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 8,
    "global_head_dim": 16,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": SMALL["vocab_size"],
    "hidden_size_per_layer_input": 10,
    "final_logit_softcapping": 3.0,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1000.0,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [2.0, 3.0, 5.0, 7.0, 9.0, 11.0],
}
CONFIGS = {
    "cohere": {"logit_scale": 0.6},
    "gemma": {"head_dim": 16},
    "gemma2": {**_GEMMA3, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA3,
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": {
        **{name: value for name, value in _GEMMA4.items() if "per_layer" not in name},
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "glm": {"head_dim": 16},
    "glm4": {"head_dim": 16},
    "gpt2": {"pad_token_id": 256, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"rotary_pct": 0.5},
    "granite": {
        "logits_scaling": 0.5,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.7,
    },
    "mixtral": {**_EXPERTS, "sliding_window": WINDOW, "output_router_logits": True},
    "olmo2": {},
    "opt": {"ffn_dim": 100, "word_embed_proj_dim": 40},
    "phi": {},
    "phi3": {"sliding_window": WINDOW},
    # Its window never reaches the attention function.
    "qwen2_moe": {
        **_ALTERNATING,
        "use_sliding_window": True,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 20,
        "shared_expert_intermediate_size": 30,
    },
    "smollm3": {"no_rope_layers": [1, 0]},
    "starcoder2": {"sliding_window": WINDOW},
}
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "head_dim": 8,
    "image_size": 28,
    "patch_size": 14,
}


def save_with_vision(folder, model_type, text_type, vision=_VISION, **config):
    """A model that also sees images, as the larger Gemmas and Mistrals are published."""
    text = {**SMALL, **CONFIGS.get(text_type, {}), "pad_token_id": 256}
    parts = {"text_config": {**text, "model_type": text_type}, "vision_config": dict(vision)}
    config = AutoConfig.for_model(model_type, **parts, **config)
    with torch.random.fork_rng():
        model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    weights = random_model(text_type, **text).state_dict()
    named = {name.replace("model.", "model.language_model.", 1): w for name, w in weights.items()}
    assert not model.load_state_dict(named, strict=False).unexpected_keys
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model.eval()


def _saver(model_type, **config):
    return partial(save_family, model_type=model_type, **{**CONFIGS.get(model_type, {}), **config})


CHECKPOINTS = {
    **{model_type: _saver(model_type) for model_type in CONFIGS},
    "gemma3-published": partial(save_with_vision, model_type="gemma3", text_type="gemma3_text"),
    "gemma4-published": partial(save_with_vision, model_type="gemma4", text_type="gemma4_text"),
    "gemma4_unified-published": partial(
        save_with_vision,
        model_type="gemma4_unified",
        text_type="gemma4_unified_text",
        vision={"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 8, "output_proj_dims": 8},
    ),
    "mistral3-published": partial(
        save_with_vision, model_type="mistral3", text_type="mistral", tie_word_embeddings=False
    ),
    "gemma4-experts": _saver(
        "gemma4_text",
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=20,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        num_kv_shared_layers=0,
    ),
    # Variants of the decoder's families that the decoder does not run.
    "llama-gelu": _saver("llama", hidden_act="gelu"),
    "qwen2-dynamic": _saver(
        "qwen2", rope_parameters={"rope_type": "dynamic", "rope_theta": 1000.0, "factor": 2.0}
    ),
}
