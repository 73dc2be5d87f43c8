"""Which tensors a GGUF file of some config must have, and transformers' names for them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ....errors import ModelLoadError, UnsupportedModelError
from .header import Header, TensorInfo

ROPE_FREQS = "rope_freqs.weight"
_MLP = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
_MIXTRAL_MLP = {"gate": "w1", "up": "w3", "down": "w2"}


class Placed(NamedTuple):
    """A tensor of the file, or one expert's part of it."""

    info: TensorInfo
    interleaved_head: int = 0
    """The size of a head, if the file has the two halves of each head's outputs interleaved."""


class _Wanted(NamedTuple):
    stored: str
    name: str
    """For a stack of experts, with `{}` in place of the expert's number."""
    shape: tuple[int, ...]


def place_tensors(header: Header, config: Mapping[str, Any]) -> dict[str, Placed]:
    """The tensors under the names that a transformers checkpoint has for them."""
    left = dict(header.tensors)
    # llama.cpp rotates neighbouring outputs of a Llama's head, and transformers its two halves.
    is_llama = header.metadata["general.architecture"] == "llama"
    placed: dict[str, Placed] = {}
    for stored, name, shape in _wanted(header, config):
        if (info := left.pop(stored, None)) is None:
            raise ModelLoadError(f"{header.path} lacks the tensor {stored}.")
        # Dimensions of size 1 may be left out.
        if [size for size in info.shape if size != 1] != [size for size in shape if size != 1]:
            raise ModelLoadError(
                f"In {header.path}, {stored} has the shape {info.shape}, but the file's own sizes "
                f"make it {shape}."
            )
        info = TensorInfo(info.path, info.type, shape, info.start)
        if "{}" in name:
            placed |= {name.format(n): Placed(info.expert(n)) for n in range(shape[0])}
        else:
            is_rotated = is_llama and (".attn_q." in stored or ".attn_k." in stored)
            placed[name] = Placed(info, config["head_dim"] if is_rotated else 0)
    if left:
        raise UnsupportedModelError(
            f"{header.path} has tensors that a {config['model_type']} model has no place for, such "
            f"as {next(iter(left))}. Without them its replies could be wrong."
        )
    return placed


def _wanted(header: Header, config: Mapping[str, Any]) -> Iterator[_Wanted]:
    hidden = config["hidden_size"]
    yield _Wanted("token_embd.weight", "model.embed_tokens.weight", (config["vocab_size"], hidden))
    for index in range(config["num_hidden_layers"]):
        is_stacked = f"blk.{index}.ffn_up.0.weight" not in header.tensors
        for stored, name, shape in (*_attention(config), *_mlp(config, is_stacked)):
            yield _Wanted(f"blk.{index}.{stored}", f"model.layers.{index}.{name}", shape)
    yield _Wanted("output_norm.weight", "model.norm.weight", (hidden,))
    if not config["tie_word_embeddings"]:
        yield _Wanted("output.weight", "lm_head.weight", (config["vocab_size"], hidden))
    if ROPE_FREQS in header.tensors and header.metadata["general.architecture"] == "llama":
        yield _Wanted(ROPE_FREQS, ROPE_FREQS, (config["head_dim"] // 2,))


def _module(stored: str, name: str, *shape: int, bias: bool = False) -> Iterator[_Wanted]:
    yield _Wanted(f"{stored}.weight", f"{name}.weight", shape)
    if bias:
        yield _Wanted(f"{stored}.bias", f"{name}.bias", shape[:1])


def _attention(config: Mapping[str, Any]) -> Iterator[_Wanted]:
    family, hidden, head = config["model_type"], config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    bias = config.get("attention_bias", False)
    yield from _module("attn_norm", "input_layernorm", hidden)
    for part, outputs in (("q", queries), ("k", keys), ("v", keys)):
        name, has_bias = f"self_attn.{part}_proj", bias or family.startswith("qwen2")
        yield from _module(f"attn_{part}", name, outputs, hidden, bias=has_bias)
    yield from _module("attn_output", "self_attn.o_proj", hidden, queries, bias=bias)
    for part in "qk" if family.startswith("qwen3") else "":
        yield from _module(f"attn_{part}_norm", f"self_attn.{part}_norm", head)


def _mlp(config: Mapping[str, Any], is_stacked: bool) -> Iterator[_Wanted]:
    hidden, width = config["hidden_size"], config["intermediate_size"]

    def gated(
        suffix: str, name: str, width: int, *experts: int, parts: Mapping[str, str] = _MLP
    ) -> Iterator[_Wanted]:
        for part, own in parts.items():
            shape = (*experts, hidden, width) if part == "down" else (*experts, width, hidden)
            bias = config.get("mlp_bias", False)
            yield from _module(f"ffn_{part}{suffix}", f"{name}.{own}", *shape, bias=bias)

    yield from _module("ffn_norm", "post_attention_layernorm", hidden)
    if count := config.get("num_local_experts"):
        block, parts = "block_sparse_moe", _MIXTRAL_MLP
    elif count := config.get("num_experts"):
        block, parts, width = "mlp", _MLP, config["moe_intermediate_size"]
    else:
        yield from gated("", "mlp", width)
        return
    yield from _module("ffn_gate_inp", f"{block}.gate", count, hidden)
    if is_stacked:
        yield from gated("_exps", f"{block}.experts.{{}}", width, count, parts=parts)
    else:  # As in the first files of Mixtral.
        for expert in range(count):
            yield from gated(f".{expert}", f"{block}.experts.{expert}", width, parts=parts)
    if shared := config.get("shared_expert_intermediate_size"):
        yield from gated("_shexp", "mlp.shared_expert", shared)
        yield from _module("ffn_gate_inp_shexp", "mlp.shared_expert_gate", 1, hidden)
