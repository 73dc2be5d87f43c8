"""What the engine and its readers cost beside the model, next to an earlier commit's.

The model is tiny, so that it costs next to nothing, and 256 requests run at once.

tokens   CPU time a token of the whole process, for each kind of request
thread   the engine thread's CPU time a step, less its time in the C kernels. Each step also
         sleeps for as long as a quick GPU step, which is when the readers run
busy     one request with logprobs and a penalty beside a pure-Python loop, against a plain one
"""

from __future__ import annotations

import argparse
import asyncio
import functools
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from inproc_llm import LLM

from .baseline import LAST_RELEASE, baseline_environment
from .inputs import SMOL
from .report import Figures, Results

STREAMS = 256
_STEP_SECONDS = 0.005
_WINDOW = 48  # Steps, over which every stream fills three pages.
_NARROW = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_RANDOM: dict[str, Any] = {"temperature": 2.0, "ignore_eos": True}
_EXTRAS: dict[str, Any] = {"logprobs": 0, "repetition_penalty": 1.1}
_KINDS: dict[str, tuple[bool, dict[str, Any]]] = {
    "plain": (False, {}),
    "a penalty": (False, {"repetition_penalty": 1.1}),
    "logprobs": (False, {"logprobs": 0}),
    "streamed": (True, {}),
    "all three": (True, _EXTRAS),
}


def _prompts(count: int) -> list[list[int]]:
    return [random.choices(range(256), k=20) for _ in range(count)]


async def _request(llm: LLM, prompt: list[int], streamed: bool, **options: Any) -> None:
    """It reads each token's logprob, if there is one, as a caller who asked for them would."""
    if streamed:
        async for delta in llm.generate_stream(prompt, **options):
            sum(entry.logprob for entry in delta.logprobs or ())
    else:
        sum(entry.logprob for entry in (await llm.generate(prompt, **options)).logprobs or ())


def tokens(folder: str, quick: bool) -> Figures:
    async def run(llm: LLM, length: int, streamed: bool, options: dict[str, Any]) -> float:
        given = {"max_tokens": length, **_RANDOM, **options}
        started = time.process_time()
        await asyncio.gather(*(_request(llm, p, streamed, **given) for p in _prompts(STREAMS)))
        return 1e6 * (time.process_time() - started) / (STREAMS * length)

    with LLM(folder, device="cpu") as llm:
        asyncio.run(run(llm, 4, *_KINDS["all three"]))
        return {
            f"CPU time a token, {name} (microseconds)": asyncio.run(
                run(llm, 8 if quick else 200, *kind)
            )
            for name, kind in _KINDS.items()
        }


def thread(folder: str, quick: bool) -> Figures:
    from inproc_llm.engine.ops.cpu import program

    native, own_times = program._native, [0.0]
    left_at = [0.0]

    def run_kernels(*arguments: Any) -> None:
        own_times.append(own_times[-1] + time.thread_time() - left_at[0])
        native.run(*arguments)
        time.sleep(_STEP_SECONDS)
        left_at[0] = time.thread_time()

    async def milliseconds(llm: LLM, lengths: Sequence[int], queued: int) -> list[float]:
        """The mean over a window of steps, once the outputs have reached each of `lengths`."""
        requests = (_request(llm, p, True, **_RANDOM) for p in _prompts(STREAMS + queued))
        readers = list(map(asyncio.create_task, requests))
        while (stats := llm.stats()).running < STREAMS or stats.waiting < queued:
            await asyncio.sleep(0.001)
        starts = [len(own_times) + length for length in lengths]
        while len(own_times) <= max(starts) + _WINDOW:
            assert not any(reader.done() for reader in readers[:STREAMS]), "A stream ended early."
            await asyncio.sleep(0.01)
        for reader in reversed(readers):
            reader.cancel()
        await asyncio.wait(readers)
        while llm.stats().running:
            await asyncio.sleep(0.01)
        return [1000 * (own_times[n + _WINDOW] - own_times[n]) / _WINDOW for n in starts]

    lengths, queued = ((16,), 100) if quick else ((16, 1000), 9000)
    figures = {}
    for name, speculate in (("drafts off", None), ("default", "auto")):
        with LLM(folder, device="cpu", speculate=speculate) as llm:  # type: ignore[arg-type]
            program._native = SimpleNamespace(run=run_kernels)  # type: ignore[assignment]
            times = asyncio.run(milliseconds(llm, lengths, 0))
            times += asyncio.run(milliseconds(llm, lengths[:1], queued))
            program._native = native
        rows = [*(f"after {n:,} tokens" for n in lengths), f"with {queued:,} requests queued"]
        figures |= {
            f"engine thread, {name}, {row} (ms)": t for row, t in zip(rows, times, strict=True)
        }
    return figures


def busy(folder: str, quick: bool) -> Figures:
    def seconds(llm: LLM, options: dict[str, Any]) -> float:
        given = {"max_tokens": 4 if quick else 100, **_RANDOM, **options}
        caller = threading.Thread(target=llm.sync.generate, args=_prompts(1), kwargs=given)
        started = time.perf_counter()
        caller.start()
        while caller.is_alive():
            sum(range(100))
        return time.perf_counter() - started

    def share(model: str) -> float:
        with LLM(model, device="cpu", speculate=None) as llm:
            for options in ({}, _EXTRAS):
                llm.sync.generate([1], max_tokens=2, **options)
            plain, with_extras, with_extras_again, plain_again = (
                seconds(llm, options) for options in ({}, _EXTRAS, _EXTRAS, {})
            )
        return 100 * (plain + plain_again) / (with_extras + with_extras_again)

    # The tiny model's step often ends before the loop has woken, and so never waits for the GIL.
    models = {"the tiny model": folder, **({} if quick else {"SmolLM2-135M": SMOL["135M"]})}
    return {
        f"busy, {name}: logprobs and a penalty (% of a plain request's speed)": share(model)
        for name, model in models.items()
    }


_WORKLOADS = {function.__name__: function for function in (tokens, thread, busy)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--workloads", nargs="+", choices=_WORKLOADS, default=list(_WORKLOADS))
    add("--baseline", default=LAST_RELEASE, help='the earlier commit, or "" for none')
    add("--repeats", type=int, default=3)
    add("--quick", action="store_true", help="only to see that it runs")
    add("--measure", metavar="FOLDER", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        figures: dict[str, float] = {}
        for name in arguments.workloads:
            figures |= _WORKLOADS[name](arguments.measure, arguments.quick)
        print(json.dumps(figures))
        return

    def run(environment: dict[str, str], repeat: int) -> Figures:
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--measure", folder]
        # With one thread, no time that a kernel's helper spends spinning is counted.
        variables = {**os.environ, **environment, "OMP_NUM_THREADS": "1"}
        output = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=variables)
        return dict(json.loads(output))

    from tests.tiny import save_tiny

    columns: dict[str, dict[str, str]] = {"now": {}}
    if arguments.baseline:
        columns[arguments.baseline] = baseline_environment(arguments.baseline)
    with tempfile.TemporaryDirectory() as folder:
        heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
        save_tiny(folder, max_position_embeddings=8192, **_NARROW, **heads)
        results = Results(columns)
        runs = {name: functools.partial(run, environment) for name, environment in columns.items()}
        results.interleave(runs, 1 if arguments.quick else arguments.repeats)
    print(f"\n{results.markdown()}")


if __name__ == "__main__":
    main()
