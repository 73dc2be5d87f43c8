"""Random LoRA adapters that PEFT makes and saves. The unmerged PEFT model is their oracle."""

import copy
import warnings

import torch
from peft import LoraConfig, get_peft_model

# Each is what `LoraConfig` takes, for a Llama or a Qwen. Any request may have its own of these.
KINDS = {
    "plain": {},
    "rank-1": {"r": 1, "target_modules": ["q_proj", "v_proj"]},
    "rank-37": {"r": 37, "lora_alpha": 11},
    "rslora": {"r": 6, "use_rslora": True},
    "patterns": {
        "rank_pattern": {"k_proj": 2, "layers.1.mlp.up_proj": 9},
        "alpha_pattern": {"0.self_attn.o_proj": 3, ".*_proj": 5},
    },
    "dora": {"use_dora": True},
    "bias": {"lora_bias": True, "target_modules": ["v_proj", "gate_proj", "down_proj"]},
    "one-layer": {"layers_to_transform": [1], "target_modules": ["o_proj", "up_proj"]},
}


def random_adapter(model, seed=0, **config):
    """A PEFT model on a copy of `model`, by default with rank 4 on all linear layers."""
    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear", **config})
    with torch.random.fork_rng(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        adapted = get_peft_model(copy.deepcopy(model), config)
    return train(adapted, seed).eval()


@torch.no_grad()
def train(adapted, seed=0, size=0.05):
    """Move all that is trainable at random, in place, and far enough to change the tokens."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter += size * torch.randn(parameter.shape, generator=generator)
    return adapted


def save_adapter(folder, model, seed=0, base=None, **config):
    """Save a `random_adapter`, and return it. `LLM(folder)` needs `base`, the model's folder."""
    adapted = random_adapter(model, seed, **config)
    if base is not None:
        adapted.peft_config["default"].base_model_name_or_path = str(base)
    with warnings.catch_warnings(action="ignore"):
        adapted.save_pretrained(folder)
    return adapted
