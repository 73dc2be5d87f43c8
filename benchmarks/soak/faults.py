"""Things that go wrong inside the engine and around it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import random
import signal
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from inproc_llm import LLM, EngineClosedError
from inproc_llm.engine.core import EngineCore

INJECTED = "injected by the soak"


def break_steps(llm: LLM, rng: random.Random, chance: float, counts: Counter[str]) -> None:
    """From now on, each step may fail: before it writes its pages, or after."""

    def install(core: EngineCore) -> None:
        runner = core.runner
        forward, sampling, collect = runner.launch_forward, runner.launch_sampling, runner.collect

        def maybe_raise(name: str, kind: type[Exception], share: float) -> None:
            if rng.random() < chance * share:
                counts[name] += 1
                raise kind(INJECTED)

        def failing(call: Callable[..., Any], allocations: float, errors: float) -> Any:
            def wrapped(*arguments: Any) -> Any:
                maybe_raise("failed allocation", torch.OutOfMemoryError, allocations)
                maybe_raise("error in mid-step", RuntimeError, errors)
                return call(*arguments)

            return wrapped

        vars(runner).update(
            launch_forward=failing(forward, 0.3, 0.1),
            launch_sampling=failing(sampling, 0.3, 0.1),
            collect=failing(collect, 0, 0.2),
        )

    llm._runtime.engine._call(install).result()


def close_a_loop_under_its_request(llm: LLM) -> None:
    async def read() -> None:
        with contextlib.suppress(Exception):  # It may be hit by another fault first.
            async for _ in llm.generate_stream([1, 2, 3], max_tokens=50, ignore_eos=True):
                pass

    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda loop, context: None)  # "Task was destroyed", as intended.
    task = loop.create_task(read())
    loop.run_until_complete(asyncio.wait([task], timeout=0.002))
    loop.close()


def sleep_and_wake(llm: LLM) -> None:
    llm.sync.sleep()
    llm.sync.wake()


def fork(llm: LLM) -> None:
    """The child must be refused at once, and be able to close its copy."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child == 0:
        signal.alarm(60)
        try:
            llm.sync.generate([1], max_tokens=1)
        except EngineClosedError:
            llm.close()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == 0, f"The forked child ended with status {status}."
