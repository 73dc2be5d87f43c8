"""GGUF files as llama.cpp's converter writes them, made with the `gguf` package.

`tiny_gguf(path, "qwen3", "Q4_K_M")` writes a random model, and returns it in transformers with the
weights that `gguf` reads from the file.
"""

import json
import re
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, TokenType
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.chat.real_assets import CACHE
from tests.tiny import SMOL, byte_tokenizer, random_model

TYPES = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K")
_SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": {"tie_word_embeddings": True},
    "qwen2_moe": {**_EXPERTS, "shared_expert_intermediate_size": 512},
    "qwen3": {"head_dim": 128, "tie_word_embeddings": True},
    "qwen3_moe": {**_EXPERTS, "head_dim": 64, "norm_topk_prob": True},
}
# With only the libraries that the quantiser links.
_LLAMA_CPP = [
    "llama.cpp=9222=cpu_*",
    "mkl=2026",
    "libgcc",
    "libstdcxx",
    "libvulkan-loader",
    "openssl=3",
]
# Where a K-quant's 16-bit scales lie in its block, and what gives weights of about 0.1.
_K_SCALES = {"Q4_K": {0: 3e-4, 2: 22e-4}, "Q5_K": {0: 15e-5, 2: 23e-4}, "Q6_K": {208: 7e-5}}


def tiny_gguf(path, family="llama", types="Q8_0", *, config=None, seed=0, **options):
    """K-quants need widths of 256. The other arguments are `write_gguf`'s."""
    model = random_model(family, seed, **{**_SIZES, **FAMILIES[family], **(config or {})})
    write_gguf(path, model, options.pop("tokenizer", None) or byte_tokenizer(), types, **options)
    return model


def smol_gguf(folder, kind="Q4_K_M"):
    """The real SmolLM2, quantised by llama.cpp."""
    whole, path = folder / "SmolLM2-BF16.gguf", folder / f"SmolLM2-{kind}.gguf"
    program = _llama_quantize()
    model = AutoModelForCausalLM.from_pretrained(SMOL)
    write_gguf(whole, model, AutoTokenizer.from_pretrained(SMOL), "BF16", pre="smollm")
    subprocess.run([program, whole, path, kind], check=True, capture_output=True)
    whole.unlink()
    return path


def _llama_quantize():
    prefix = CACHE.with_name("llama.cpp")
    if found := shutil.which("llama-quantize", path=prefix / "bin") or shutil.which(
        "llama-quantize"
    ):
        return found
    if not shutil.which("micromamba"):
        pytest.skip("needs llama.cpp's llama-quantize, or micromamba to install it")
    create = ["micromamba", "create", "--yes", "--quiet", "--no-deps", "--channel", "conda-forge"]
    subprocess.run([*create, "--prefix", prefix, *_LLAMA_CPP], check=True)
    return prefix / "bin" / "llama-quantize"


def write_gguf(path, model, tokenizer, types, *, pre="gpt-2", keys=None, edit=None, split=0):
    """Write a model, whose weights become those that the file holds.

    `types` is a type for all matrices, "Q4_K_M", or a function of a tensor's name in the file.
    `keys` are set in the metadata, or with None left out; `edit` may change the dict of tensors,
    which are (bytes or values, type); `split` is the most tensors in one part.
    """
    config = model.config
    architecture = re.sub("mi.tral", "llama", config.model_type.replace("_", ""))
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split)
    _add_config(writer, config)
    add_tokenizer(writer, tokenizer, config.vocab_size, pre)
    for key, value in (keys or {}).items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    tensors, random = {}, np.random.default_rng(0)
    for name, values in _tensors(model, architecture):
        heads = config.num_attention_heads if "attn_q." in name else config.num_key_value_heads
        # llama.cpp rotates neighbouring outputs of a head, and transformers the head's two halves.
        rows = torch.arange(len(values))
        if architecture == "llama" and re.search(r"attn_[qk]\.", name):
            rows = rows.view(heads, 2, -1).mT.flatten()
        kind = "F32" if values.ndim == 1 or "gate_inp" in name else _type_of(name, types)
        tensors[name] = (quantize(values[rows].float().numpy(), kind, random), kind)
        values[rows] = torch.from_numpy(dequantize(*tensors[name])).to(values.dtype)
    if config.rope_parameters["rope_type"] == "llama3":
        exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
        plain = config.rope_parameters["rope_theta"] ** -exponents
        tensors["rope_freqs.weight"] = ((plain / model.model.rotary_emb.inv_freq).numpy(), "F32")
    if edit:
        edit(tensors)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=GGMLQuantizationType[kind])
    finish(writer)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(values, kind, random):
    """`gguf` cannot make K-quants, so those get random codes and scales in place of the values."""
    if kind not in _K_SCALES:
        return gguf.quantize(values, GGMLQuantizationType[kind])
    weights, size = gguf.GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    blocks = random.integers(0, 256, (values.size // weights, size), np.uint8)
    spread = random.uniform(0.5, 1.5, (len(blocks), 1))
    for place, scale in _K_SCALES[kind].items():
        blocks[:, place : place + 2] = (spread * scale).astype(np.float16).view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


def dequantize(data, kind):
    return gguf.dequantize(data, GGMLQuantizationType[kind])


def add_tokenizer(writer, tokenizer, size, pre):
    """A byte-level BPE tokenizer of transformers, filled up to `size` tokens."""
    tokens = {id_: token for token, id_ in tokenizer.get_vocab().items()}
    types = dict.fromkeys(tokens, TokenType.NORMAL) | {
        id_: TokenType.CONTROL if token.special else TokenType.USER_DEFINED
        for id_, token in tokenizer.added_tokens_decoder.items()
    }
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([tokens.get(id_, f"[PAD{id_}]") for id_ in range(size)])
    writer.add_token_types([types.get(id_, TokenType.UNUSED) for id_ in range(size)])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    for name in ("bos", "eos", "unk", "pad"):
        if (id_ := getattr(tokenizer, f"{name}_token_id")) is not None:
            getattr(writer, f"add_{name}_token_id")(id_)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _type_of(name, types):
    if types == "Q4_K_M":  # The mix, as in a tied model of two layers.
        is_fine = re.match(r"token_embd|output|blk\.1\.(attn_v|ffn_down)", name)
        return "Q6_K" if is_fine else "Q4_K"
    return types(name) if callable(types) else types


def _add_config(writer, config):
    rope = config.rope_parameters
    writer.add_type("model")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if head_dim := getattr(config, "head_dim", None):
        writer.add_key_length(head_dim)
        writer.add_value_length(head_dim)
    if writer.arch == "llama":
        writer.add_vocab_size(config.vocab_size)
        writer.add_rope_dimension_count(
            head_dim or config.hidden_size // config.num_attention_heads
        )
    if hasattr(config, "num_experts_per_tok"):
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if hasattr(config, "moe_intermediate_size"):
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if hasattr(config, "shared_expert_intermediate_size"):
        writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)


def _tensors(model, architecture):
    """Views of the model's parameters, under the names that `gguf` has for them."""
    arch = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        parts = {name: parameter.data}
        if name.endswith("experts.gate_up_proj"):
            gate, up = parameter.data.chunk(2, dim=1)
            parts = {name.replace("_up", ""): gate, name.replace("gate_", ""): up}
        elif "shared_expert_gate" in name:
            parts = {name: parameter.data[0]}
        for own, values in parts.items():
            whole = own if own.endswith((".weight", ".bias")) else f"{own}.weight"
            yield names.get_name(whole, try_suffixes=(".weight", ".bias")), values
