"""Tiny checkpoints of the families that our own decoder runs, also in their published layouts."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.tiny import byte_tokenizer, random_model

_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 2, 2],
    },
}
_MIXTURE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
_GPT_OSS = {
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "head_dim": 16,
    "sliding_window": 9,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1000.0,
        "factor": 8.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
        "original_max_position_embeddings": 64,
    },
}
CONFIGS = {
    "qwen3_moe": {**_MIXTURE, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    "gpt_oss": _GPT_OSS,
    "qwen3_5_text": {**_HYBRID, "attention_bias": True},
    "qwen3_5_moe_text": {**_HYBRID, **_MIXTURE, "shared_expert_intermediate_size": 34},
}


def random_family(model_type, seed=0, **config):
    model = random_model(model_type, seed, **{**CONFIGS.get(model_type, {}), **config})
    # Qwen3.5 adds 1 to these weights. Gains near 2 would magnify rounding at every layer.
    for module in model.modules():
        if type(module).__name__ in ("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm"):
            module.weight.data -= 1
    return model


def save_family(folder, model_type, tokenizer=None, shard_size="1GB", **config):
    model = random_family(model_type, **config)
    model.save_pretrained(folder, max_shard_size=shard_size)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return model


def rewrite(folder, tensors, config):
    """Replace a saved model's tensors, and its config by `config(old)`."""
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    path = folder / "config.json"
    path.write_text(json.dumps(config(json.loads(path.read_text()))))


def save_mxfp4(folder, **config):
    """gpt-oss as it is published. The returned model has transformers' expansion of the experts."""
    model = save_family(folder, "gpt_oss", **{"hidden_size": 96, "intermediate_size": 64, **config})
    tensors = load_file(folder / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = tensors.pop(name).shape
            groups = (experts, outputs, inputs // 32)
            blocks = torch.randint(256, (*groups, 16), generator=generator, dtype=torch.uint8)
            # Large enough for some activations to reach the clamp.
            scales = torch.randint(121, 126, groups, generator=generator, dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            parameter.data.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    rewrite(folder, tensors, lambda old: {**old, "quantization_config": {"quant_method": "mxfp4"}})
    return model


def save_multimodal(folder, model_type, **config):
    """Qwen3.5 as it is published: inside a model that sees images, with fused experts and MTP."""
    model = save_family(folder, f"{model_type}_text", **config)
    tensors = {
        name.replace("model.", "model.language_model.", 1): tensor
        for name, tensor in model.state_dict().items()
        if not (name == "lm_head.weight" and model.config.tie_word_embeddings)
    }
    tensors["model.visual.patch_embed.proj.weight"] = torch.ones(4, 3, 2, 2, 2)
    tensors["mtp.layers.0.input_layernorm.weight"] = torch.ones(model.config.hidden_size)

    def nest(text):
        tied = text.pop("tie_word_embeddings")
        return {"model_type": model_type, "text_config": text, "tie_word_embeddings": tied}

    rewrite(folder, tensors, nest)
    return model


def round_to_int8(model):
    """Move a transformers model's weights to the values that `quantize="int8"` gives them."""
    exact = ("gate.weight", "router.weight", "in_proj_a.weight", "in_proj_b.weight")
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or name.endswith((*exact, "conv1d.weight", "_bias")):
            continue
        is_transposed = model.config.model_type == "gpt_oss" and parameter.ndim == 3
        for group in (parameter.data.mT if is_transposed else parameter.data).split(128, dim=-1):
            step = group.abs().amax(dim=-1, keepdim=True) / 127
            group.copy_((group / step).round() * step)
