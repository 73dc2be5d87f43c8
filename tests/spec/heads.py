"""Heads with random weights, in the layouts in which they are published."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.families import rewrite

MASK = 256


def _random(shapes, seed, norm_mean=1.0):
    generator = torch.Generator().manual_seed(seed)
    noise = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {
        name: 1.5 * x * x.shape[-1] ** -0.5 if x.ndim > 1 else norm_mean + 0.2 * x
        for name, x in noise.items()
    }


def _layer_config(target, layers):
    """`target` is the folder of the model that the head drafts for."""
    theirs = json.loads((target / "config.json").read_text())
    theirs = theirs.get("text_config", theirs)
    own = {"intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
    own |= {key: theirs[key] for key in ("vocab_size", "hidden_size")}
    return own | {"head_dim": 16, "num_hidden_layers": layers}, theirs["num_hidden_layers"]


def _layer_shapes(config, prefix, inputs, qk_norm):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    shapes = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (32, inputs)),
        **dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm") if qk_norm else (), (16,)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (inner, hidden)),
        "self_attn.q_proj": (64, inputs),
        "self_attn.o_proj": (hidden, 64),
        "mlp.down_proj": (hidden, inner),
    }
    return {f"{prefix}.{name}.weight": shape for name, shape in shapes.items()}


def draft_vocabulary(vocab_size):
    """`d2t` and `t2d` for a head that never drafts every fifth token."""
    t2d = torch.arange(vocab_size) % 5 != 3
    token_ids = t2d.nonzero()[:, 0]
    return token_ids - torch.arange(len(token_ids)), t2d


def _save(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def save_eagle3(folder, target, seed=0, **settings):
    """SpecForge's layout, with a smaller vocabulary and no embedding."""
    config, depth = _layer_config(target, 1)
    hidden, (d2t, t2d) = config["hidden_size"], draft_vocabulary(config["vocab_size"])
    shapes = _layer_shapes(config, "midlayer", 2 * hidden, qk_norm=False)
    shapes |= dict.fromkeys(("midlayer.hidden_norm.weight", "norm.weight"), (hidden,))
    shapes |= {"fc.weight": (hidden, 3 * hidden), "lm_head.weight": (len(d2t), hidden)}
    config |= {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "draft_vocab_size": len(d2t),
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [-1, 0, depth - 1]},
    }
    return _save(folder, config | settings, _random(shapes, seed) | {"d2t": d2t, "t2d": t2d})


def save_dflash(folder, target, seed=0, markov_rank=0, **settings):
    """The authors' layout, or with `markov_rank` DeepSeek's for DSpark."""
    config, depth = _layer_config(target, 2)
    hidden = config["hidden_size"]
    shapes = dict.fromkeys(("hidden_norm.weight", "norm.weight"), (hidden,))
    shapes["fc.weight"] = hidden, 2 * hidden
    for index in range(2):
        shapes |= _layer_shapes(config, f"layers.{index}", hidden, qk_norm=True)
    config |= {"model_type": "qwen3", "block_size": 6, "num_target_layers": depth}
    own = {"mask_token_id": MASK, "target_layer_ids": [0, depth - 1]}
    if markov_rank:
        config |= own | {"architectures": ["Qwen3DSparkModel"], "markov_rank": markov_rank}
        for name in ("markov_w1", "markov_w2"):
            shapes[f"markov_head.{name}.weight"] = config["vocab_size"], markov_rank
    else:
        config |= {"architectures": ["DFlashDraftModel"], "dflash_config": own}
    return _save(folder, config | settings, _random(shapes, seed))


def add_mtp(folder, seed=0):
    """Give a saved Qwen3.5 the head that published ones have, and return its tensors."""
    config = json.loads((folder / "config.json").read_text())
    tensors, hidden = load_file(folder / "model.safetensors"), config["hidden_size"]
    layer = f"layers.{config['layer_types'].index('full_attention')}."
    shapes = {f"layers.0.{n.split(layer)[1]}": x.shape for n, x in tensors.items() if layer in n}
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    shapes |= {f"{name}.weight": (hidden,) for name in norms} | {"fc.weight": (hidden, 2 * hidden)}
    own = _random(shapes, seed, norm_mean=0.0)
    tensors |= {f"mtp.{name}": x for name, x in own.items()}
    rewrite(folder, tensors, lambda old: old | {"mtp_num_hidden_layers": 1})
    return own
