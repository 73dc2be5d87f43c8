"""What int8 costs in perplexity, how fast a mixture of experts decodes, and a 4B model's memory.

python -m benchmarks.models [perplexity] [moe] [memory] [--quick]
"""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from inproc_llm import LLM

from . import quantized
from .inputs import SMOL, random_request
from .report import Figures, Results, hardware, markdown_table, progress
from .workloads import peak_resident_bytes

QWEN3_4B = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": True,
}
# Qwen3-30B-A3B at half its widths, with half its experts and a quarter of its layers.
MID_MOE = {
    "model_type": "qwen3_moe",
    "vocab_size": 49_152,
    "hidden_size": 1024,
    "moe_intermediate_size": 384,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 128,
}
_QUICK = {"num_hidden_layers": 1, "vocab_size": 49_152}


def save_random(folder: Path, shape: dict[str, Any]) -> int:
    """Write a random bf16 checkpoint, a tensor at a time, and return its number of weights."""
    config = AutoConfig.for_model(**shape, dtype="bfloat16")
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOL["135M"]).save_pretrained(folder)
    with torch.device("meta"):
        parameters = dict(AutoModelForCausalLM.from_config(config).named_parameters())
    # Drawing every weight would take minutes. A prime length keeps rows from repeating.
    pool = (0.02 * torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))).bfloat16()
    files = {name: f"model-{index:05}.safetensors" for index, name in enumerate(parameters)}
    for index, (name, parameter) in enumerate(parameters.items()):
        count = parameter.numel()
        values = pool.roll(7919 * index).repeat(math.ceil(count / len(pool)))[:count]
        values = values + 1 if "norm" in name else values
        save_file({name: values.view(parameter.shape)}, folder / files[name], {"format": "pt"})
    index_text = json.dumps({"metadata": {}, "weight_map": files})
    (folder / "model.safetensors.index.json").write_text(index_text)
    return sum(parameter.numel() for parameter in parameters.values())


def perplexity(quick: bool) -> str:
    chosen = argparse.Namespace(model=None, quick=quick, formats=("bf16", "int8"), dtype="bfloat16")
    return next(quantized.perplexity(chosen))


def moe(quick: bool) -> str:
    """One request, 32 tokens in and 64 out, greedy, with no drafts and no prefix reuse."""
    count = 8 if quick else 64
    with tempfile.TemporaryDirectory() as folder:
        weights = save_random(Path(folder), MID_MOE | _QUICK if quick else MID_MOE)
        peer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).eval()
        row = f"Random Qwen3-MoE of {weights / 1e9:.1f}B weights, decoded tokens/s"

        def ours(prompt: list[int], tokens: int) -> None:
            llm.sync.generate(prompt, max_tokens=tokens, ignore_eos=True, temperature=0)

        def theirs(prompt: list[int], tokens: int) -> None:
            ids = torch.tensor([prompt])
            peer.generate(ids, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False)

        def rate(generate: Callable[[list[int], int], None], repeat: int) -> Figures:
            prompt = random_request(random.Random(repeat), 32, count).prompt
            seconds = []
            for tokens in (1, 1 + count):  # The difference leaves out the prompt.
                started = time.perf_counter()
                generate(prompt, tokens)
                seconds.append(time.perf_counter() - started)
            return {row: count / (seconds[1] - seconds[0])}

        with LLM(folder, device="cpu", speculate=None, prefix_cache=False) as llm:
            runs = {"inproc_llm": ours, "transformers": theirs}
            for generate in runs.values():
                generate([1, 2, 3], 4)
            results = Results(runs)
            results.interleave({name: partial(rate, run) for name, run in runs.items()}, 3)
    return results.markdown()


def memory(quick: bool) -> str:
    """The peak resident memory of a fresh process that loads the model and answers once."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        weights = save_random(Path(folder), QWEN3_4B | _QUICK if quick else QWEN3_4B)
        for quantize in (None, "int8"):
            progress(f"memory: {quantize or 'bf16'}")
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peak, seconds = process.submit(_load_and_answer, folder, quantize).result()
            rows.append([quantize or "bf16", f"{peak / 1e9:.2f}", f"{seconds:.0f}"])
    title = f"Qwen3-4B's shape, {weights / 1e9:.2f}B random weights"
    return markdown_table([title, "Peak memory, GB", "Seconds to load"], rows)


def _load_and_answer(folder: str, quantize: Any) -> tuple[int, float]:
    started = time.perf_counter()
    with LLM(folder, device="cpu", quantize=quantize) as llm:
        seconds = time.perf_counter() - started
        llm.sync.chat("Why is the sky blue?", max_tokens=8, ignore_eos=True)
    return peak_resident_bytes(), seconds


def main() -> None:
    parts = {part.__name__: part for part in (perplexity, moe, memory)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that it runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    for name in arguments.parts or parts:
        report = parts[name](arguments.quick)
        print(report if hardware() in report else f"{report}\n\n{hardware()}", end="\n\n")


if __name__ == "__main__":
    main()
