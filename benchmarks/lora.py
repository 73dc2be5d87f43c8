"""What adapters cost, with rank 16 on all linear layers.

one request    tokens a second with an adapter, and without
a batch        the same for 32 requests at once, over eight adapters
a replacement  `load_lora` from a live PEFT model, and the first token after it
"""

from __future__ import annotations

import argparse
import asyncio
import functools
import random
import time
from collections.abc import Sequence
from typing import Any

import torch

from inproc_llm import LLM

from .inputs import Prompted, model_folder, random_batch, random_request
from .report import Figures, Results

ADAPTERS = [f"adapter {number}" for number in range(8)]
_RANK = 16


def _peft_model(folder: str) -> Any:
    """Only its adapter has values, since only that is read."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    model = get_peft_model(base, LoraConfig(r=_RANK, target_modules="all-linear"))
    for name, module in model.named_modules():
        if name.endswith(("lora_A", "lora_B")):
            module.to_empty(device="cpu")
    return model


@torch.no_grad()
def _randomize(model: Any) -> Any:
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.normal_(std=0.01)
    return model


async def _tokens_a_second(llm: LLM, requests: Sequence[Prompted], loras: Sequence[Any]) -> float:
    started = time.perf_counter()
    calls = (
        llm.generate(prompt, max_tokens=length, ignore_eos=True, lora=loras[number % len(loras)])
        for number, (prompt, length) in enumerate(requests)
    )
    replies = await asyncio.gather(*calls)
    return sum(len(reply.token_ids) for reply in replies) / (time.perf_counter() - started)


def _single(llm: LLM, loras: Sequence[Any], shrink: int, repeat: int) -> Figures:
    request = random_request(random.Random(repeat), 128 // shrink, 128 // shrink)
    return {"one request, tokens/s": asyncio.run(_tokens_a_second(llm, [request], loras))}


def _batch(llm: LLM, loras: Sequence[Any], shrink: int, repeat: int) -> Figures:
    requests = random_batch(random.Random(repeat), shrink=shrink)
    row = f"32 requests over {len(ADAPTERS)} adapters, tokens/s"
    return {row: asyncio.run(_tokens_a_second(llm, requests, loras))}


def _replacement(llm: LLM, model: Any, repeat: int) -> Figures:
    def milliseconds(call: Any, *arguments: Any, **options: Any) -> float:
        started = time.perf_counter()
        call(*arguments, **options)
        return 1e3 * (time.perf_counter() - started)

    first_token = functools.partial(llm.sync.generate, [repeat], max_tokens=1, lora=ADAPTERS[0])
    return {
        "load_lora": milliseconds(llm.sync.load_lora, ADAPTERS[0], _randomize(model)),
        "a one-token request after it": milliseconds(first_token),
        "the same request again": milliseconds(first_token),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="360M", help="a folder, a hub id, or a size of SmolLM2")
    add("--device", default="auto")
    add("--quantize")
    add("--repeats", type=int, default=3)
    add("--quick", action="store_true", help="requests of an eighth of the length")
    arguments = parser.parse_args()
    folder, shrink = str(model_folder(arguments.model)), 8 if arguments.quick else 1
    model = _peft_model(folder)
    # Random prompts make replies that repeat, and lookup would draft those.
    with LLM(folder, device=arguments.device, quantize=arguments.quantize, speculate=None) as llm:
        for name in ADAPTERS:
            llm.sync.load_lora(name, _randomize(model))
        columns: dict[str, Sequence[Any]] = {"base": [False], "adapters": ADAPTERS}
        for loras in columns.values():
            _batch(llm, loras, 16, repeat=-1)
        speeds, times = Results(columns), Results(["ms"])
        # Short turns that follow each other closely see the same drift of the machine's speed.
        for workload, turns in ((_single, 3), (_batch, 1)):
            runs = {n: functools.partial(workload, llm, own, shrink) for n, own in columns.items()}
            speeds.interleave(runs, turns * arguments.repeats)
        times.interleave({"ms": functools.partial(_replacement, llm, model)}, 3 * arguments.repeats)
    print(f"\n{speeds.markdown(of_first=True)}\n\n{times.markdown()}")


if __name__ == "__main__":
    main()
