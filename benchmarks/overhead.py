"""The engine thread's own CPU time a step, at 256 streams, with the model stubbed out.

Everything else is real: scheduling, drafting, staging, accepting and waking the readers. The stub
sleeps for as long as a quick GPU step, which is when the readers run.
"""

from __future__ import annotations

import argparse
import asyncio
import random
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, logging

from inproc_llm import LLM
from inproc_llm.engine.core import EngineCore
from inproc_llm.engine.ops.replay import Eager, Stage

from .inputs import model_folder, random_request
from .report import Results

STREAMS = 256
_PROMPT_TOKENS = 20
_STEP_SECONDS = 0.005
_WINDOW = 48  # Steps, over which every stream fills three pages.


class StubbedModel(Eager):
    """Stands in for the recorded step: samples random ids, and notes the time at each call."""

    def __init__(self, outputs: int) -> None:
        self._logits = torch.empty(0, 0)
        self._sampled = torch.randint(256, 30_000, (4093, outputs), dtype=torch.int32).unbind()
        self.cpu_times: list[float] = []

    def run(self, stages: Sequence[tuple[Stage, int]]) -> tuple[torch.Tensor, ...]:
        self.cpu_times.append(time.thread_time())
        time.sleep(_STEP_SECONDS)
        return self._logits, self._sampled[len(self.cpu_times) % len(self._sampled)]


def save_small_model(folder: str) -> None:
    """A real vocabulary, and a cache so narrow that any machine can reserve it."""
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(model_folder("135M"))
    sizes: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    config = LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=8192, **sizes
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


async def milliseconds_a_step(llm: LLM, lengths: Sequence[int], queued: int) -> list[float]:
    """The mean over a window of steps, once the outputs have reached each of `lengths`."""
    engine = llm._runtime.engine
    stub = StubbedModel(engine.sizes.step.max_num_logits)

    def install(core: EngineCore) -> None:
        core.runner.replayer = stub

    async def read(prompt: list[int]) -> None:
        async for _ in llm.generate_stream(prompt, ignore_eos=True):
            pass

    await asyncio.wrap_future(engine._call(install, "accepted"))
    rng = random.Random()
    prompts = [random_request(rng, _PROMPT_TOKENS, 0).prompt for _ in range(STREAMS + queued)]
    readers = [asyncio.create_task(read(prompt)) for prompt in prompts]
    while (stats := llm.stats()).running < STREAMS or stats.waiting < queued:
        await asyncio.sleep(0.001)
    starts = [len(stub.cpu_times) + length for length in lengths]
    while len(stub.cpu_times) <= max(starts) + _WINDOW:
        assert not any(reader.done() for reader in readers[:STREAMS]), "A stream ended early."
        await asyncio.sleep(0.01)
    for reader in reversed(readers):
        reader.cancel()
    await asyncio.wait(readers)
    times = stub.cpu_times
    return [1000 * (times[start + _WINDOW] - times[start]) / _WINDOW for start in starts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="only to see that it runs")
    arguments = parser.parse_args()
    lengths, queued = ((16, 64), 100) if arguments.quick else ((16, 500, 2000), 9000)

    def run(llm: LLM) -> dict[str, float]:
        times = asyncio.run(milliseconds_a_step(llm, lengths, 0))
        rows = [f"after {length:,} output tokens (ms)" for length in lengths]
        (behind_queue,) = asyncio.run(milliseconds_a_step(llm, lengths[:1], queued))
        figures = dict(zip(rows, times, strict=True))
        return figures | {f"with {queued:,} requests queued (ms)": behind_queue}

    with tempfile.TemporaryDirectory() as folder:
        save_small_model(folder)
        with (
            LLM(folder, device="cpu", speculate=None, max_running=STREAMS) as plain,
            LLM(folder, device="cpu", max_running=STREAMS) as default,
        ):
            runs = {"speculate=None": lambda _: run(plain), "default": lambda _: run(default)}
            results = Results(runs)
            results.interleave(runs, 1 if arguments.quick else arguments.repeats)
    print(f"\n{results.markdown(of_first=True)}")


if __name__ == "__main__":
    main()
