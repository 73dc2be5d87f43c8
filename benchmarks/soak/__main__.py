"""Mixes random requests, images, cancellations, timeouts, adapters and faults on a small cache.

It passes if no caller hangs, each call ends in a result or in an error that it had reason to
expect, a sample of the results equals a solo run bit for bit, and memory, threads and tables
are as large after the last round as after the first. The seed fixes the calls, not their timing.
"""

from __future__ import annotations

import argparse
import asyncio
import faulthandler
import importlib.util
import json
import logging
import os
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from inproc_llm import LLM, DraftModel, EngineAsleepError, EngineClosedError, LLMError
from inproc_llm.chat.images.reader import ImageReader
from inproc_llm.engine.core import EngineCore

from ..inputs import model_folder
from ..report import markdown_table, progress
from . import faults
from .adapters import Adapters, save_versions
from .caller import Caller, RemoteError
from .calls import CONTEXT, IMAGE_WAYS, WAYS, Call, random_call
from .footprint import Footprint

_EVENT_LOOPS = 2
_CALLERS_A_LOOP = 12
_HANG_SECONDS = 300
_STEPS_A_CHANGE = 10
_DISTURBANCES = (faults.close_a_loop_under_its_request, faults.fork, faults.sleep_and_wake)


class Soak:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.counts: Counter[str] = Counter()
        self.problems: list[str] = []
        self._rng = random.Random(arguments.seed)
        self._ways, self._lora_share = dict(WAYS), arguments.lora_share
        for extra, module in (("grpc", "smg_grpc_proto"), ("openai", "openai")):
            if importlib.util.find_spec(module) is None:
                progress(f"No {extra} callers: the `{extra}` extra is not installed.")
                self._ways = {way: WAYS[way] for way in self._ways if not way.startswith(extra)}
        self._closing = False
        self._results: list[tuple[Call, set[str | None], Any]] = []
        folder = model_folder(arguments.model)
        common: dict[str, Any] = {"device": "cpu", "kv_cache_tokens": CONTEXT}
        common |= {"quantize": arguments.quantize, "mm_processor_kwargs": arguments.processor}
        crowded = LLM(
            folder,
            max_running=10,
            max_batch_tokens=96,
            max_loras=2,
            seed=arguments.seed,
            speculate=DraftModel(model_folder(arguments.draft)) if arguments.draft else "auto",
            draft_tokens=arguments.draft_tokens,
            **common,
        )
        solo = LLM(folder, speculate=None, prefix_cache=False, **common)
        if solo._runtime.vision is not None:
            self._ways |= IMAGE_WAYS
        self.crowded, self.solo = (
            Caller(one, "grpc" in self._ways, scratch) for one in (crowded, solo)
        )
        versions = save_versions(solo, scratch) if self._lora_share else []
        for version in versions:
            solo.sync.load_lora(version.name, version)
        self._adapters = Adapters(self.crowded, versions, arguments.seed, self.counts)
        for caller in (self.crowded, self.solo):  # Builds the tables of tokens, once and for all.
            caller.llm.sync.chat("Hi", one_of=["yes", "no"], max_tokens=1)
        faults.break_steps(crowded, random.Random(arguments.seed), arguments.faults, self.counts)

    def round(self, requests: int, *disturbances: Callable[[LLM], None]) -> None:
        """Make the calls from several event loops, while this thread causes the disturbances."""
        calls = iter(
            [random_call(self._rng, self._ways, self._lora_share) for _ in range(requests)]
        )
        if self._lora_share:
            self._adapters.load_all()
        with ThreadPoolExecutor(_EVENT_LOOPS + 1) as pool:
            runs = [pool.submit(asyncio.run, self._callers(calls)) for _ in range(_EVENT_LOOPS)]
            changes = pool.submit(self._change_adapters, runs)
            for disturb in disturbances:
                self._wait_for_steps(self._rng.randint(1, 30), runs)
                disturb(self.crowded.llm)
                self.counts[disturb.__name__.replace("_", " ")] += 1
            for run in (*runs, changes):
                run.result()

    def compare_with_solo_runs(self, share: float) -> None:
        results, self._results = self._results, []
        for call, versions, result in self._rng.sample(results, round(share * len(results))):
            options = {name: value for name, value in call.options.items() if name != "timeout"}
            each = [options | {"lora": one} for one in versions if one] if versions else [options]
            alone = (asyncio.run(self.solo.make(Call(call.way, call.prompt, one))) for one in each)
            if result not in alone:
                self.problems.append(f"The result differs from the solo run: {call} {versions}")
            self.counts["compared with a solo run" + " of an adapter" * bool(versions)] += 1
            if call.way in IMAGE_WAYS:
                self.counts["compared with images"] += 1

    def idle_footprint(self) -> Footprint:
        llm = self.crowded.llm
        while (stats := llm.stats()).running or stats.waiting:
            time.sleep(0.01)
        self._adapters.unload_all()
        for runtime in (llm._runtime, self.solo.llm._runtime):
            if held := runtime.engine._call(_empty_caches, "accepted").result():
                self.problems.append(f"The idle engine holds entries of the cache: {held}")
            if (reader := runtime.chat_processor._image_reader) is not None:
                runtime.chat_processor._image_reader = ImageReader(reader.sight, fetch=False)
            # The texts of tokens are kept once seen, so all are seen before anything is counted.
            for token in range(runtime.engine.vocab_size):
                runtime.chat_processor.token_text(token)
        return Footprint.now()

    def close_during_work(self, llm: LLM) -> None:
        self._closing = True
        llm.close()

    def _wait_for_steps(self, count: int, runs: list[Future[None]]) -> bool:
        """False if the callers have finished first."""
        due = self.crowded.llm.stats().steps + count
        while not all(run.done() for run in runs):
            if self.crowded.llm.stats().steps >= due:
                return True
            time.sleep(0.002)
        return False

    def _change_adapters(self, runs: list[Future[None]]) -> None:
        try:
            while self._lora_share and self._wait_for_steps(_STEPS_A_CHANGE, runs):
                self._adapters.change_one()
        except Exception:
            if not self._closing:
                raise

    async def _callers(self, calls: Iterator[Call]) -> None:
        async def caller() -> None:
            for call in calls:
                self.counts[await self._ending(call)] += 1
                expect_progress()

        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2 * _CALLERS_A_LOOP))
        await asyncio.gather(*(caller() for _ in range(_CALLERS_A_LOOP)))

    async def _ending(self, call: Call) -> str:
        versions = self._adapters.watch(call.options.get("lora"))
        try:
            async with asyncio.timeout(call.cancel_after) as cancellation:
                result = await self.crowded.make(call)
        except Exception as error:
            if cancellation.expired() and isinstance(error, TimeoutError):
                return "calls cancelled"
            reason = self._reason_for(call, error, versions())
            if reason is None:
                self.problems.append(f"{error!r} from {call}")
            elif reason == "calls refused while asleep":
                await asyncio.sleep(0.5)  # Or else refusals would use up the round.
            return reason or "calls with an unexpected error"
        if call.must_raise is not None:
            self.problems.append(f"No {call.must_raise.__name__} from {call}")
        self._results.append((call, versions(), result))
        return "calls with a result"

    def _reason_for(self, call: Call, error: Exception, versions: set[str | None]) -> str | None:
        if isinstance(error, TimeoutError) and "timeout" in call.options:
            return "calls timed out"
        if isinstance(error, LLMError) and faults.INJECTED in str(error):
            return "calls in a failed step"
        if self._closing and isinstance(error, EngineClosedError | RemoteError):
            return "calls failed by close"
        if isinstance(error, EngineAsleepError) or (
            type(error) is RemoteError and "asleep" in str(error)
        ):
            return "calls refused while asleep"
        if None in versions and isinstance(error, LLMError) and "no adapter named" in str(error):
            return "calls for an unloaded adapter"
        return "calls that were bad" if type(error) is call.must_raise else None


def _empty_caches(core: EngineCore) -> dict[str, int]:
    """How full they are varies from round to round, so whatever is left after this has leaked.

    Returns how many entries are held in each cache group that has any, and how many images.
    """
    core.forget_prefixes()
    core.runner.recordings.clear()
    if core.drafter is not None:
        core.drafter.free_memory()
    held: dict[str, int] = {group: pool.used for group, pool in core.pools.items()}
    held["images"] = len(core.images._jobs) if core.images else 0
    return {name: count for name, count in held.items() if count}


def expect_progress() -> None:
    """If this is not called again in time, show every thread's stack and fail."""
    faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    add = parser.add_argument
    add("--model", default="135M")
    add("--draft", help="a draft model or a trained head, beside lookup drafts")
    add("--draft-tokens", type=int, help="fix the draft length, so that drafts always run")
    add("--quantize", help="as the setting of LLM, such as int4")
    add("--processor", type=json.loads, help="mm_processor_kwargs, in JSON, for smaller images")
    add("--lora-share", type=float, default=0.4, help="of the calls that name an adapter")
    add("--rounds", type=int, default=8)
    add("--requests", type=int, default=250, help="in each round")
    add("--compare", type=float, default=0.1, help="the share of results to repeat alone")
    add("--faults", type=float, default=0.01, help="the chance that a step fails")
    add("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("inproc_llm").setLevel(logging.CRITICAL)  # It reports each injected fault.

    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # gRPC's own fork handlers can abort a child.
    with tempfile.TemporaryDirectory() as scratch:
        return _run(Soak(arguments, Path(scratch)), arguments)


def _run(soak: Soak, arguments: argparse.Namespace) -> int:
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

    totals = (
        *("steps", "preemptions", "cached_tokens"),
        *("drafted_tokens", "accepted_tokens", "images_encoded"),
    )
    rows = [*sorted(soak.counts.items()), *((name, getattr(stats, name)) for name in totals)]
    print(markdown_table(["", "count"], ([name, str(count)] for name, count in rows)))
    print("\n".join(soak.problems) or "No problems.")
    return int(bool(soak.problems))


if __name__ == "__main__":
    sys.exit(main())
