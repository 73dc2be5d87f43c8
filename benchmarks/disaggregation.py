"""A prefill/decode pair against a single worker, each behind the real SMG router on loopback.

Every worker is a process with half of the cores' worth of threads, so the pair has twice the
single worker's hardware. A lone request, which uses one worker at a time, shows what the transfer
costs. The longest pause of a stream, while a long prompt comes in, shows what it buys.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

from tests.rpc.client import PROTOCOLS, Client
from tests.rpc.fleet import Router, router, worker_processes

from .inputs import model_folder, random_request
from .report import Figures, Results, cores

_SETTINGS = "--dtype bfloat16 --speculate none"
_ENDLESS = 4096


class Contender:
    """`decode` is the pair's second worker, which times its transfers."""

    def __init__(self, gateway: Router, decode: Client | None = None) -> None:
        self._gateway = gateway
        self._decode = decode
        self._rng = random.Random(0)
        self._requests = 0

    def first_token(self, prompt_tokens: int, repeat: int) -> Figures:
        before = self._transferred()
        figures = {f"{prompt_tokens:,} tokens: first token (ms)": 1e3 * self._parsed(prompt_tokens)}
        if self._decode is not None:
            gigabytes, seconds = (b - a for a, b in zip(before, self._transferred(), strict=True))
            figures[f"{prompt_tokens:,} tokens: transfer (ms)"] = 1e3 * seconds
            figures[f"{prompt_tokens:,} tokens: transfer (GB/s)"] = gigabytes / seconds
        return figures

    def longest_pause(self, prompt_tokens: int, repeat: int) -> Figures:
        self._requests += 1
        stream = self._gateway.counts(*random_request(self._rng, 16, _ENDLESS), stream=True)
        next(count for count in stream if count > 3)
        times = [time.perf_counter()]
        with ThreadPoolExecutor(1) as pool:
            intruder = pool.submit(self._parsed, prompt_tokens)
            for _ in stream:
                times.append(time.perf_counter())
                if intruder.done():
                    break
        stream.close()
        intruder.result()
        pause = max(later - earlier for earlier, later in itertools.pairwise(times))
        return {f"a stream's longest pause beside {prompt_tokens:,} tokens (ms)": 1e3 * pause}

    def _parsed(self, prompt_tokens: int) -> float:
        """The seconds to the first token of a new prompt."""
        self._requests += 1
        request, started = random_request(self._rng, prompt_tokens, 2), time.perf_counter()
        counts = self._gateway.counts(*request, stream=True)
        return min(time.perf_counter() - started for count in counts if count)

    def _transferred(self) -> tuple[float, float]:
        """Gigabytes and seconds so far, from the means that the worker reports."""
        if self._decode is None:
            return 0, 0
        assert self._decode.stats()["transfer_fallbacks"] == 0
        means = self._decode.load().disaggregation
        seconds = means.kv_transfer_latency_ms / 1e3 * self._requests
        return means.kv_transfer_speed_gb_s * seconds, seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="135M")
    add("--protocol", choices=PROTOCOLS, default="sglang")
    add("--prompts", type=int, nargs="+", default=[128, 512, 1024], metavar="TOKENS")
    add("--repeats", type=int, default=5)
    add("--budget", type=float, default=15, help="seconds of repeats for each cell")
    add("--quick", action="store_true", help="small sizes, once: only to see that it runs")
    arguments = parser.parse_args()
    prompts, repeats = ([64], 1) if arguments.quick else (arguments.prompts, arguments.repeats)

    threads = max(cores() // 2, 1)
    flags = (f"{_SETTINGS} {role}" for role in ("", "--role prefill", "--role decode"))
    folder, protocol = model_folder(arguments.model), arguments.protocol
    with (
        worker_processes(folder, *flags, protocol=protocol, threads=threads) as workers,
        router(workers[:1]) as single,
        router(prefill=workers[1:2], decode=workers[2:]) as pair,
    ):
        contenders = {"single worker": Contender(single), "pair": Contender(pair, workers[2])}
        results = Results(contenders)
        for contender in contenders.values():
            contender.first_token(min(prompts), -1)
        cells = [(Contender.first_token, tokens) for tokens in prompts]
        for measure, tokens in [*cells, (Contender.longest_pause, max(prompts))]:
            runs = {name: functools.partial(measure, c, tokens) for name, c in contenders.items()}
            results.interleave(runs, repeats, arguments.budget)
    print(f"\nModel: {arguments.model}. Threads in each worker: {threads}.\n")
    print(results.markdown(of_first=True))


if __name__ == "__main__":
    main()
