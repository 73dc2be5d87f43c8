"""Batch throughput through the real SMG router, against the same engine called in its process.

The requests are the main benchmark's 32, greedy and with drafts off. The router and the HTTP client
are processes of their own on the engine's cores. The smallest model is the default, since its
short steps show the router's cost the most. The target is for the main benchmark's form, which does
not stream. The streamed row adds a message, an event and the client's parsing for every token.
"""

from __future__ import annotations

import argparse
import asyncio
import functools
import multiprocessing
import random
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from inproc_llm import LLM
from tests.rpc.client import PROTOCOLS
from tests.rpc.fleet import MODEL, Router, router

from .inputs import Prompted, model_folder, random_batch
from .report import Figures, Results

COLUMNS = ("in-process", "router")
TARGET = 0.9


async def run_here(llm: LLM, requests: Sequence[Prompted], stream: bool) -> tuple[int, float]:
    """The tokens generated, and the seconds."""

    async def one(request: Prompted) -> int:
        options = {"max_tokens": request.output_tokens, "temperature": 0, "ignore_eos": True}
        if not stream:
            return len((await llm.generate(request.prompt, **options)).token_ids)
        deltas = llm.generate_stream(request.prompt, **options)
        return sum([len(delta.token_ids) async for delta in deltas])

    started = time.perf_counter()
    return sum(await asyncio.gather(*map(one, requests))), time.perf_counter() - started


def run_over_http(port: int, requests: Sequence[Prompted], stream: bool) -> tuple[int, float]:
    gateway, started = Router(port), time.perf_counter()
    with ThreadPoolExecutor(len(requests)) as pool:
        tokens = sum(pool.map(lambda request: max(gateway.counts(*request, stream)), requests))
    return tokens, time.perf_counter() - started


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="135M")
    add("--protocol", choices=PROTOCOLS, default="sglang")
    add("--repeats", type=int, default=5)
    add("--budget", type=float, default=40, help="seconds of repeats for each cell")
    add("--quick", action="store_true", help="small sizes, once: only to see that it runs")
    arguments = parser.parse_args()
    count, shrink, repeats = (4, 8, 1) if arguments.quick else (32, 1, arguments.repeats)
    rows = {False: "batch (tokens/s)", True: "batch, streamed (tokens/s)"}
    results = Results(COLUMNS)

    def run(column: str, stream: bool, repeat: int, shrink: int = shrink) -> Figures:
        # Each run has other ids, so that none finds its prompts cached.
        requests = random_batch(random.Random(f"{column} {stream} {repeat}"), count, shrink)
        if column == "router":
            tokens, seconds = client.submit(run_over_http, gateway.port, requests, stream).result()
        else:
            tokens, seconds = asyncio.run(run_here(llm, requests, stream))
        assert tokens == sum(request.output_tokens for request in requests)
        return {rows[stream]: tokens / seconds}

    with (
        LLM(model_folder(arguments.model), dtype="bfloat16", speculate=None) as llm,
        llm.serve_grpc(0, protocol=arguments.protocol, served_name=MODEL) as server,
        router([server]) as gateway,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client,
    ):
        for column in COLUMNS:
            run(column, True, -1, shrink=8)
        for stream in rows:
            runs = {column: functools.partial(run, column, stream) for column in COLUMNS}
            results.interleave(runs, repeats, arguments.budget)
    print(f"\nModel: {arguments.model}\n\n{results.markdown(of_first=True)}\n")
    kept = results.median(rows[False], "router") / results.median(rows[False], "in-process")
    print(f"The router keeps {kept:.1%} of the batch's throughput. The target is {TARGET:.0%}.")
    return int(kept < TARGET and not arguments.quick)


if __name__ == "__main__":
    sys.exit(main())
