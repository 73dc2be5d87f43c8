"""Converts a Llama-type checkpoint with a byte-level BPE vocabulary for llama.cpp."""

from __future__ import annotations

import ctypes
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .inputs import CACHE, Prompted
from .report import cores, progress

_CHECK_TOKENS = 16
_SIXTEEN_BITS = ("F16", "BF16")


def weights_key(folder: Path) -> str:
    """Names what is made from a checkpoint, and changes when its weights do."""
    files = sorted((str(p.resolve()), p.stat().st_mtime) for p in folder.glob("*.safetensors"))
    return hashlib.sha256(repr(files).encode()).hexdigest()[:16]


def gguf_path(folder: Path, gguf_type: str) -> Path:
    """The converted model, which is made on first need. Quantised files come from a checked one."""
    path = CACHE / "gguf" / f"{weights_key(folder)}-{gguf_type}.gguf"
    if not path.exists():
        progress(f"Converting to {gguf_type} GGUF")
        path.parent.mkdir(parents=True, exist_ok=True)
        unchecked = path.with_suffix(".unchecked")
        if gguf_type in _SIXTEEN_BITS:
            _convert(folder, unchecked, gguf_type)
            _check(folder, unchecked)
        else:
            _quantize(gguf_path(folder, "BF16"), unchecked, gguf_type)
        unchecked.rename(path)
    return path


def _quantize(source: Path, path: Path, gguf_type: str) -> None:
    """With llama.cpp's own quantiser, which also chooses each tensor's type."""
    from .engines.llama import native, start

    start()
    settings = native.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = getattr(native, f"LLAMA_FTYPE_MOSTLY_{gguf_type}"), cores()
    if native.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)):
        raise ValueError(f"llama.cpp cannot quantise {source} to {gguf_type}.")


def _convert(folder: Path, path: Path, gguf_type: str) -> None:
    import gguf
    from safetensors import safe_open

    config = json.loads((folder / "config.json").read_text())
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if config["model_type"] != "llama" or rope.get("rope_type", "default") != "default":
        raise ValueError("Only Llama-type models with plain rotary positions can be converted.")
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(rope.get("rope_theta") or config["rope_theta"])
    _add_vocabulary(writer, folder)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    kind = gguf.GGMLQuantizationType[gguf_type]
    opened: Callable[..., Any] = safe_open
    for shard in sorted(folder.glob("*.safetensors")):
        with opened(shard, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                values = tensors.get_tensor(name).float().numpy()
                if rotated := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
                    # llama.cpp rotates neighbouring pairs; transformers, a head's two halves.
                    halves = values.reshape(rotated, 2, -1, values.shape[1])
                    values = halves.swapaxes(1, 2).reshape(values.shape)
                target = names.get_name(name, try_suffixes=(".weight",))
                assert target is not None, name
                if values.ndim == 1:
                    writer.add_tensor(target, values)
                else:
                    writer.add_tensor(target, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer: Any, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")  # The benchmarks give it ids, so it splits no text.
    writer.add_token_list(sorted(ids, key=ids.__getitem__))
    merges = tokenizer["model"]["merges"]
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])


def _check(folder: Path, path: Path) -> None:
    """Each of llama.cpp's greedy tokens is transformers' too, or all but ties with it."""
    import torch
    from transformers import AutoTokenizer

    from .engines.hugging_face import load
    from .engines.llama import Llama

    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.encode("The first eight planets, from the Sun outwards, are Mercury, Venus,")
    (output,) = Llama(str(path)).batch([Prompted(prompt, _CHECK_TOKENS)])
    with torch.no_grad():
        logits = load(str(folder))(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]
    behind = logits.max(-1).values - logits[range(len(output)), output]
    text = tokenizer.decode(output)
    if behind.max() > 0.3:
        raise ValueError(f"The converted model writes {text!r}, which transformers would not.")
    progress(f"  {int((behind == 0).sum())} of {len(output)} tokens are transformers': {text!r}")
