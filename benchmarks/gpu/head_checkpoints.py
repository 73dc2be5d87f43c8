"""Heads of random weights for a Qwen3 model, in the shapes of those published for Qwen3-4B."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

_Shapes = dict[str, tuple[int, ...]]
_DRAFT_VOCAB_SIZE = 32_000
_DFLASH_LAYERS = 5


def write_eagle3(folder: Path, sizes: Mapping[str, int]) -> Path:
    hidden, depth = sizes["hidden_size"], sizes["num_hidden_layers"]
    drafted = min(_DRAFT_VOCAB_SIZE, sizes["vocab_size"] // 2)
    shapes = _layer(sizes, "midlayer", 2 * hidden) | {
        "midlayer.hidden_norm": (hidden,),
        "norm": (hidden,),
        "fc": (hidden, 3 * hidden),
        "lm_head": (drafted, hidden),
    }
    config = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "draft_vocab_size": drafted,
        "eagle_aux_hidden_state_layer_ids": [2, depth // 2, max(depth - 3, 0)],
    }
    return _write(folder, {**sizes, **config}, shapes, d2t=torch.arange(drafted))


def write_dflash(folder: Path, sizes: Mapping[str, int]) -> Path:
    hidden, depth = sizes["hidden_size"], sizes["num_hidden_layers"]
    count = min(_DFLASH_LAYERS, depth)
    shapes: _Shapes = {"hidden_norm": (hidden,), "norm": (hidden,), "fc": (hidden, count * hidden)}
    for prefix in (f"layers.{index}" for index in range(count)):
        shapes |= _layer(sizes, prefix, hidden)
        shapes |= {f"{prefix}.self_attn.{name}_norm": (sizes["head_dim"],) for name in "qk"}
    layer_ids = [index * depth // count for index in range(count)]
    config = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "num_hidden_layers": count,
        "num_target_layers": depth,
        "block_size": 16,
        "dflash_config": {"mask_token_id": sizes["vocab_size"] - 1, "target_layer_ids": layer_ids},
    }
    return _write(folder, {**sizes, **config}, shapes)


def _layer(sizes: Mapping[str, int], prefix: str, inputs: int) -> _Shapes:
    hidden, inner = sizes["hidden_size"], sizes["intermediate_size"]
    queries = sizes["num_attention_heads"] * sizes["head_dim"]
    keys = sizes["num_key_value_heads"] * sizes["head_dim"]
    shapes: _Shapes = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (keys, inputs)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (inner, hidden)),
        "self_attn.q_proj": (queries, inputs),
        "self_attn.o_proj": (hidden, queries),
        "mlp.down_proj": (hidden, inner),
    }
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _write(folder: Path, config: dict[str, Any], shapes: _Shapes, **others: Tensor) -> Path:
    torch.manual_seed(0)
    tensors = {f"{name}.weight": _weight(shape).bfloat16() for name, shape in shapes.items()}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors | others, folder / "model.safetensors")
    return folder


def _weight(shape: tuple[int, ...]) -> Tensor:
    return torch.ones(shape) if len(shape) == 1 else torch.randn(shape).mul_(shape[1] ** -0.5)
