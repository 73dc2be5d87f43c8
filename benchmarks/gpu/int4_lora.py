"""This engine's speed with adapters, as a share of the base's, and with 4-bit weights."""

from __future__ import annotations

import json
import random
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from ..report import Figures
from .plan import Checks, Context
from .rates import decode_rate, prefill_rate
from .rows import adapter_row, decode_row, prefill_row

_RANK, _ADAPTERS = 16, 8


def save_random_adapter(folder: Path, base: Path) -> None:
    """On all the linear layers of a checkpoint, in PEFT's layout, which needs no PEFT to write."""
    tensors = {}
    for path in base.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in filter(lambda name: name.endswith("_proj.weight"), file.keys()):
                outputs, inputs = file.get_slice(name).get_shape()
                module = f"base_model.model.{name.removesuffix('.weight')}"
                tensors[f"{module}.lora_A.weight"] = torch.randn(_RANK, inputs) * inputs**-0.5
                tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, _RANK) * 0.01
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def measure(context: Context) -> Checks:
    rng, shrink = random.Random(0), context.scale.shrink

    def rate(count: int, *each: dict[str, str]) -> float:
        sizes = (max(count // shrink, 1), max(32 // shrink, 1), max(128 // shrink, 4))
        return max(decode_rate(llm, rng, *sizes, each or ({},)) for _ in range(2))

    def adapted(count: int) -> Figures:
        return {adapter_row(count): 100 * rate(count, *adapters) / rate(count)}

    def decode(count: int) -> Figures:
        return {f"int4, {decode_row(count, 32)}": rate(count)}

    def prefill() -> Figures:
        return {f"int4, {prefill_row(4096)}": prefill_rate(llm, rng, 4096 // shrink)}

    folder, names = context.folder / "adapter", [f"adapter-{n}" for n in range(_ADAPTERS)]
    save_random_adapter(folder, context.model_folder)
    adapters = [{"lora": name} for name in names]
    with context.load(context.model_folder, speculate=None) as llm:
        for name in names:
            llm.sync.load_lora(name, folder)
        for count in (1, 32):
            yield f"adapters, {count} at once", partial(adapted, count)
    with context.load(context.model_folder, speculate=None, quantize="int4") as llm:
        for count in (1, 32):
            yield f"int4, {count} at once", partial(decode, count)
        yield "int4, prefill", prefill
