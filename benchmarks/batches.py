"""A batch of 10,000 rows against one of 1,000: the time a row, and the memory beyond the results.

The model is tiny and random, so what is measured is the library's own work around it.
"""

from __future__ import annotations

import argparse
import gc
import random
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from inproc_llm import LLM, Reply

from .inputs import model_folder
from .report import Results

_OPTIONS: dict[str, Any] = {"max_tokens": 2, "ignore_eos": True, "progress": False}
# Room for the running rows. A model this narrow could otherwise keep every prompt as a prefix.
_KV_CACHE_TOKENS = 32_768


def save_small_model(folder: str) -> None:
    """A real vocabulary, and a cache so narrow that any machine can reserve it."""
    tokenizer = AutoTokenizer.from_pretrained(model_folder("135M"))
    sizes: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    config = LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=8192, **sizes
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def questions(count: int, seed: float) -> Iterator[str]:
    rng = random.Random(seed)
    return (f"{rng.randrange(10**5)} + {rng.randrange(10**5)} =" for _ in range(count))


def run(llm: LLM, count: int, seed: float, checkpoint: Path | None = None) -> list[Reply]:
    return llm.sync.generate_batch(questions(count, seed), checkpoint=checkpoint, **_OPTIONS)


def times(llm: LLM, count: int, _repeat: int) -> dict[str, float]:
    def microseconds_a_row(seed: float, checkpoint: Path | None = None) -> float:
        gc.collect()
        started = time.perf_counter()
        replies = run(llm, count, seed, checkpoint)
        return 1e6 * (time.perf_counter() - started) / len(replies)

    with tempfile.TemporaryDirectory() as folder:
        stored = (random.random(), Path(folder) / "run.jsonl")
        figures = {
            "a row (µs)": microseconds_a_row(random.random()),
            "a row, with a checkpoint (µs)": microseconds_a_row(*stored),
        }
        steps = llm.stats().steps
        figures["a row, resumed (µs)"] = microseconds_a_row(*stored)
        assert llm.stats().steps == steps, "A stored row ran again."
    return figures


def memory(llm: LLM, count: int) -> dict[str, float]:
    """Python's allocations. The results are what is freed when they are dropped.

    The rest includes the index for lookup drafts, which grows until it holds 131,072 tokens.
    """
    gc.collect()
    tracemalloc.start()
    replies = run(llm, count, random.random())
    gc.collect()
    held, peak = tracemalloc.get_traced_memory()
    del replies
    results = held - tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return {
        "results, a row (kB)": results / count / 1e3,
        "peak beyond the results (MB)": (peak - results) / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="only to see that it runs")
    arguments = parser.parse_args()
    counts = {f"{n:,} rows": n for n in ((30, 300) if arguments.quick else (1000, 10_000))}
    results = Results(counts)
    with tempfile.TemporaryDirectory() as folder:
        save_small_model(folder)
        with LLM(folder, device="cpu", kv_cache_tokens=_KV_CACHE_TOKENS) as llm:
            run(llm, min(counts.values()), random.random())
            runs = {column: partial(times, llm, count) for column, count in counts.items()}
            results.interleave(runs, 1 if arguments.quick else arguments.repeats, budget=30)
            for column, count in counts.items():
                results.add(column, memory(llm, count))
    print(f"\n{results.markdown(of_first=True)}")


if __name__ == "__main__":
    main()
