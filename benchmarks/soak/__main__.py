"""Mixes random requests, cancellations, timeouts and injected faults on a small cache.

It passes if no caller hangs, each call ends in a result or in an error that it had reason to
expect, a sample of the results equals a solo run bit for bit, and memory, threads and tables
are as large after the last round as after the first. The seed fixes the calls, not their timing.
"""

from __future__ import annotations

import argparse
import asyncio
import faulthandler
import importlib.util
import logging
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from inproc_llm import LLM, DraftModel, EngineAsleepError, EngineClosedError, LLMError
from inproc_llm.engine.core import EngineCore

from ..inputs import model_folder
from ..report import markdown_table, progress
from . import faults
from .caller import Caller, RemoteError
from .calls import CONTEXT, Call, random_call
from .footprint import Footprint

_EVENT_LOOPS = 2
_CALLERS_A_LOOP = 12
_HANG_SECONDS = 300
_DISTURBANCES = (faults.close_a_loop_under_its_request, faults.fork, faults.sleep_and_wake)


class Soak:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.counts: Counter[str] = Counter()
        self.problems: list[str] = []
        self._rng = random.Random(arguments.seed)
        self._grpc = importlib.util.find_spec("smg_grpc_proto") is not None
        self._closing = False
        self._results: list[tuple[Call, Any]] = []
        folder = model_folder(arguments.model)
        common: dict[str, Any] = {"device": "cpu", "kv_cache_tokens": CONTEXT}
        crowded = LLM(
            folder,
            max_running=10,
            max_batch_tokens=96,
            seed=arguments.seed,
            speculate=DraftModel(model_folder(arguments.draft)) if arguments.draft else "auto",
            draft_tokens=arguments.draft_tokens,
            **common,
        )
        self.crowded = Caller(crowded, self._grpc)
        self.solo = Caller(LLM(folder, speculate=None, prefix_cache=False, **common), self._grpc)
        for caller in (self.crowded, self.solo):  # Builds the tables of tokens, once and for all.
            caller.llm.sync.chat("Hi", one_of=["yes", "no"], max_tokens=1)
        faults.break_steps(crowded, random.Random(arguments.seed), arguments.faults, self.counts)
        if not self._grpc:
            progress("No gRPC callers: the `grpc` extra is not installed.")

    def round(self, requests: int, *disturbances: Callable[[LLM], None]) -> None:
        """Make the calls from several event loops, while this thread causes the disturbances."""
        calls = iter([random_call(self._rng, self._grpc) for _ in range(requests)])
        llm = self.crowded.llm
        with ThreadPoolExecutor(_EVENT_LOOPS) as pool:
            runs = [pool.submit(asyncio.run, self._callers(calls)) for _ in range(_EVENT_LOOPS)]
            for disturb in disturbances:
                due = llm.stats().steps + self._rng.randint(1, 30)
                while llm.stats().steps < due and not all(run.done() for run in runs):
                    time.sleep(0.002)
                disturb(llm)
                self.counts[disturb.__name__.replace("_", " ")] += 1
            for run in runs:
                run.result()

    def compare_with_solo_runs(self, share: float) -> None:
        results, self._results = self._results, []
        for call, result in self._rng.sample(results, round(share * len(results))):
            options = {name: value for name, value in call.options.items() if name != "timeout"}
            if asyncio.run(self.solo.make(Call(call.way, call.prompt, options))) != result:
                self.problems.append(f"The result differs from the solo run: {call}")
            self.counts["compared with a solo run"] += 1

    def idle_footprint(self) -> Footprint:
        llm = self.crowded.llm
        while (stats := llm.stats()).running or stats.waiting:
            time.sleep(0.01)
        for runtime in (llm._runtime, self.solo.llm._runtime):
            if held := runtime.engine._call(_empty_caches, "accepted").result():
                self.problems.append(f"The idle engine holds entries of the cache: {held}")
            # The texts of tokens are kept once seen, so all are seen before anything is counted.
            for token in range(runtime.engine.vocab_size):
                runtime.chat_processor.token_text(token)
        return Footprint.now()

    def close_during_work(self, llm: LLM) -> None:
        self._closing = True
        llm.close()

    async def _callers(self, calls: Iterator[Call]) -> None:
        async def caller() -> None:
            for call in calls:
                self.counts[await self._ending(call)] += 1
                expect_progress()

        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2 * _CALLERS_A_LOOP))
        await asyncio.gather(*(caller() for _ in range(_CALLERS_A_LOOP)))

    async def _ending(self, call: Call) -> str:
        try:
            async with asyncio.timeout(call.cancel_after) as cancellation:
                result = await self.crowded.make(call)
        except Exception as error:
            if cancellation.expired() and isinstance(error, TimeoutError):
                return "calls cancelled"
            reason = self._reason_for(call, error)
            if reason is None:
                self.problems.append(f"{error!r} from {call}")
            elif reason == "calls refused while asleep":
                await asyncio.sleep(0.5)  # Or else refusals would use up the round.
            return reason or "calls with an unexpected error"
        if call.must_raise is not None:
            self.problems.append(f"No {call.must_raise.__name__} from {call}")
        self._results.append((call, result))
        return "calls with a result"

    def _reason_for(self, call: Call, error: Exception) -> str | None:
        unavailable = isinstance(error, RemoteError) and "UNAVAILABLE" in str(error)
        if isinstance(error, TimeoutError) and "timeout" in call.options:
            return "calls timed out"
        if isinstance(error, LLMError) and faults.INJECTED in str(error):
            return "calls in a failed step"
        if self._closing and isinstance(error, EngineClosedError | RemoteError):
            return "calls failed by close"
        if isinstance(error, EngineAsleepError) or (unavailable and "asleep" in str(error)):
            return "calls refused while asleep"
        return "calls that were bad" if type(error) is call.must_raise else None


def _empty_caches(core: EngineCore) -> dict[str, int]:
    """How full they are varies from round to round, so whatever is left after this has leaked.

    Returns how many entries are held in each cache group that has any.
    """
    core.pool.forget_prefixes()
    core.runner.recordings.clear()
    if core.drafter is not None:
        core.drafter.free_memory()
    return {group: pool.used for group, pool in core.pools.items() if pool.used}


def expect_progress() -> None:
    """If this is not called again in time, show every thread's stack and fail."""
    faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    add = parser.add_argument
    add("--model", default="135M")
    add("--draft", help="a draft model or a trained head, beside lookup drafts")
    add("--draft-tokens", type=int, help="fix the draft length, so that drafts always run")
    add("--rounds", type=int, default=8)
    add("--requests", type=int, default=250, help="in each round")
    add("--compare", type=float, default=0.1, help="the share of results to repeat alone")
    add("--faults", type=float, default=0.01, help="the chance that a step fails")
    add("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("inproc_llm").setLevel(logging.CRITICAL)  # It reports each injected fault.

    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # gRPC's own fork handlers can abort a child.
    soak = Soak(arguments)
    footprints = []
    for number in range(1, arguments.rounds + 1):
        expect_progress()
        soak.round(arguments.requests, *_DISTURBANCES)
        soak.compare_with_solo_runs(arguments.compare)
        footprints.append(soak.idle_footprint())
        progress(f"Round {number}: {footprints[-1]}; {len(soak.problems)} problems")
    soak.problems += footprints[-1].growth_since(footprints[0])
    soak.round(100, soak.close_during_work)
    stats = soak.crowded.llm.stats()
    soak.crowded.close()
    soak.solo.close()
    faulthandler.cancel_dump_traceback_later()

    totals = ("steps", "preemptions", "cached_tokens", "drafted_tokens", "accepted_tokens")
    rows = [*sorted(soak.counts.items()), *((name, getattr(stats, name)) for name in totals)]
    print(markdown_table(["", "count"], ([name, str(count)] for name, count in rows)))
    print("\n".join(soak.problems) or "No problems.")
    return int(bool(soak.problems))


if __name__ == "__main__":
    sys.exit(main())
