"""The object belongs to no event loop or thread, and leaves nothing behind."""

import asyncio
import contextlib
import copy
import gc
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from inproc_llm import LLM, EngineClosedError, InvalidRequestError, QueueFullError, Request
from tests.conftest import assert_idle, wait_until
from tests.tiny import assert_greedy_matches, random_prompt, save_tiny
from tests.turnstile import Turnstile, started

SHORT = {"max_tokens": 8, "logprobs": 0}


@pytest.fixture
def no_gc():
    """Memory must go with the last reference, and not at some later collection."""
    gc.disable()
    gc.freeze()  # A test's own `gc.collect` then skips the objects of all earlier tests.
    yield
    gc.unfreeze()
    gc.enable()


def memory_of(llm):
    """Weak references to the weights and the cache."""

    def watch(core):
        tensors = [*core.model.weights.tensors, *core.runner.cache.tensors]
        return [weakref.ref(tensor) for tensor in tensors]

    return llm._runtime.engine._call(watch).result()


def assert_freed(memory, thread):
    assert not thread.is_alive()
    assert memory and not any(ref() is not None for ref in memory)


def test_each_asyncio_run_and_thread_gets_its_own_answer(tiny_llm, tiny_oracle):
    def ask(seed):
        if seed % 2:
            return tiny_llm.sync.generate(random_prompt(20, seed), **SHORT)
        return asyncio.run(tiny_llm.generate(random_prompt(20, seed), **SHORT))

    with ThreadPoolExecutor(6) as pool:
        replies = [ask(0), ask(0), *pool.map(ask, range(12))]
    for seed, reply in zip([0, 0, *range(12)], replies, strict=True):
        assert reply.prompt_token_ids == random_prompt(20, seed)
        assert_greedy_matches(tiny_oracle, reply)


def test_two_llms_run_at_once(tiny_llm, tiny_oracle, make_llm, tmp_path):
    other_oracle = save_tiny(tmp_path, "qwen2", seed=1)
    other = make_llm(tmp_path)

    async def main():
        calls = [llm.chat("Hello", **SHORT) for llm in (tiny_llm, other) * 3]
        return await asyncio.gather(*calls)

    for oracle, reply in zip((tiny_oracle, other_oracle) * 3, asyncio.run(main()), strict=True):
        assert_greedy_matches(oracle, reply)
    other.close()
    assert_greedy_matches(tiny_oracle, tiny_llm.sync.chat("Hello", **SHORT))


def test_sync_calls_work_inside_a_running_loop(tiny_llm):
    async def main():
        expected = (await tiny_llm.chat("Hi", max_tokens=8)).text
        assert tiny_llm.sync.chat("Hi", max_tokens=8).text == expected
        assert "".join(d.text for d in tiny_llm.sync.chat_stream("Hi", max_tokens=8)) == expected

    asyncio.run(main())


async def cancel(llm, turnstile):
    task = await started(llm.chat("Hi", n=3, **turnstile.options))
    await turnstile.reached()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def time_out(llm, turnstile):
    with pytest.raises(TimeoutError, match=r"timeout=0\.2"):
        await llm.chat("Hi", n=3, timeout=0.2, **turnstile.options)


async def break_async_stream(llm, turnstile):
    turnstile.kept = llm.chat_stream("Hi", n=3, **turnstile.options)
    async for _ in turnstile.kept:
        break


async def raise_in_sync_stream(llm, turnstile):
    turnstile.kept = llm.sync.chat_stream("Hi", n=3, **turnstile.options)
    with pytest.raises(KeyError) as turnstile.error:
        for _ in turnstile.kept:
            raise KeyError


async def drop_stream(llm, turnstile):
    await anext(llm.chat_stream("Hi", n=3, **turnstile.options))


async def leave_with_block(llm, turnstile):
    async with llm.chat_stream("Hi", n=3, **turnstile.options) as turnstile.kept:
        await anext(turnstile.kept)


async def cancel_batch(llm, turnstile):
    task = await started(llm.chat_batch(["Hi", "Ho"], n=3, **turnstile.options))
    await turnstile.reached()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.parametrize(
    "leave",
    [
        cancel,
        time_out,
        break_async_stream,
        raise_in_sync_stream,
        drop_stream,
        leave_with_block,
        cancel_batch,
    ],
)
def test_leaving_aborts_every_sample_within_a_step(leave, make_llm, tiny_oracle, no_gc):
    llm, turnstile = make_llm(speculate=None), Turnstile(at=2)

    async def main():
        with turnstile:
            await leave(llm, turnstile)
            neighbour = await started(llm.chat("Hello", **SHORT))
        return await neighbour

    assert_greedy_matches(tiny_oracle, asyncio.run(main()))
    assert_idle(llm)
    assert turnstile.furthest <= 2


@pytest.mark.parametrize(
    "call",
    [
        lambda llm, options: llm.sync.chat("Hi", n=3, **options),
        lambda llm, options: list(llm.sync.chat_stream("Hi", n=3, **options)),
        lambda llm, options: llm.sync.chat_batch(["Hi"], n=3, **options),
        lambda llm, options: asyncio.run(llm.chat("Hi", n=3, **options)),
    ],
    ids=["sync", "stream", "batch", "asyncio.run"],
)
def test_ctrl_c_aborts(call, make_llm, interruptible):
    llm = make_llm(speculate=None)
    main_thread = threading.get_ident()
    with Turnstile(at=2) as turnstile, pytest.raises(KeyboardInterrupt):

        def interrupt():
            turnstile.wait()
            wait_until(lambda: is_waiting(main_thread))
            signal.pthread_kill(main_thread, signal.SIGINT)

        threading.Thread(target=interrupt).start()
        call(llm, turnstile.options)
    assert_idle(llm)
    assert turnstile.furthest == 2
    assert llm.sync.chat("Hi", max_tokens=2).token_ids


def is_waiting(thread):
    return sys._current_frames()[thread].f_code.co_name in ("wait", "select")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_loop_closed_under_its_task_aborts_the_request(tiny_llm):
    loop = asyncio.new_event_loop()
    with Turnstile() as turnstile:

        async def read():
            async for _ in tiny_llm.chat_stream("Hi", **turnstile.options):
                pass

        loop.run_until_complete(started(read()))
        loop.run_until_complete(turnstile.reached())
        loop.run_until_complete(asyncio.sleep(0.01))
        loop.close()
    assert_idle(tiny_llm)
    assert turnstile.furthest < 20
    assert tiny_llm.sync.chat("Hi", max_tokens=2).token_ids


def test_a_full_queue_refuses_only_the_newcomer(make_llm):
    llm = make_llm(max_running=1, max_waiting=1)

    async def main():
        with Turnstile() as turnstile:
            first = await started(llm.chat("Hi", max_tokens=4, logits_processors=[turnstile]))
            second = await started(llm.chat("Ho", max_tokens=4))
            with pytest.raises(QueueFullError, match="max_waiting=1"):
                await llm.chat("Hu")
        return await asyncio.gather(first, second)

    assert [len(reply.token_ids) for reply in asyncio.run(main())] == [4, 4]


def test_close_fails_open_work_at_once_and_later_calls_clearly(tiny_llm, tiny_oracle):
    async def main():
        with Turnstile() as turnstile:
            calls = [await started(tiny_llm.chat("Hi", **turnstile.options))]
            await turnstile.reached()
            for call in (
                tiny_llm.chat_batch(["a"] * 5, return_exceptions=True),
                anext(tiny_llm.chat_stream("b")),
                tiny_llm.update_weights(tiny_oracle.state_dict()),
            ):
                calls.append(await started(call))
            closing = asyncio.ensure_future(asyncio.to_thread(tiny_llm.close))
            errors = await asyncio.gather(*calls, return_exceptions=True)
        await closing
        return errors

    assert [type(error) for error in asyncio.run(main())] == [EngineClosedError] * 4
    tiny_llm.close()
    sync = tiny_llm.sync
    for call in (
        lambda: sync.chat("Hi"),
        lambda: next(sync.generate_stream("Hi")),
        lambda: sync.generate_batch([]),
        lambda: sync.score("a", ["b"]),
        lambda: sync.embed([]),
        lambda: sync.update_weights(tiny_oracle.state_dict()),
        sync.sleep,
        sync.wake,
    ):
        with pytest.raises(EngineClosedError, match="closed"):
            call()
    assert tiny_llm.stats().generated_tokens > 0
    assert "closed" in repr(tiny_llm)


def test_close_from_a_users_function_does_not_deadlock(tiny_llm):
    def closer(output_ids, logits):
        tiny_llm.close()
        return logits

    with pytest.raises(EngineClosedError):
        tiny_llm.sync.chat("Hi", logits_processors=[closer])


def explode(output_ids, logits):
    raise ZeroDivisionError


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_close_frees_memory_whatever_holds_the_object(tiny_folder, backend, no_gc):
    with LLM(tiny_folder, backend=backend) as llm:
        memory, thread = memory_of(llm), llm._runtime.engine._thread
        kept = [llm.sync.chat("Hi", max_tokens=2, hidden_states=[1]), llm.sync.chat_stream("Hi")]
        next(kept[1])
        with pytest.raises(ZeroDivisionError) as from_the_engines_thread:
            llm.sync.chat("Hi", logits_processors=[explode])
        with pytest.raises(ZeroDivisionError) as from_an_awaited_call:
            asyncio.run(llm.chat("Hi", logits_processors=[explode]))
        with pytest.raises(InvalidRequestError) as from_an_update:
            llm.sync.update_weights({"model.norm.weight": torch.zeros(1)})
    assert_freed(memory, thread)
    assert from_the_engines_thread.tb and from_an_awaited_call.tb and from_an_update.tb


def test_dropping_the_last_reference_frees_it(tiny_folder, no_gc):
    llm = LLM(tiny_folder)
    memory, thread = memory_of(llm), llm._runtime.engine._thread
    kept = [
        llm.sync.chat("Hi", max_tokens=2),
        llm.sync.chat_stream("Hi", max_tokens=2).display(),
        llm.sync.chat_batch(["Hi", 3], max_tokens=2, return_exceptions=True),
        llm.sync.chat_batch(["Hi"], logits_processors=[explode], return_exceptions=True),
        llm.sync.score("a", ["b"]),
    ]
    for fails in (
        lambda sync: sync.chat("Hi", temperature=-1),
        lambda sync: sync.chat("Hi", timeout=1e-9),
        lambda sync: sync.chat_batch([3]),
        lambda sync: sync.chat_batch(Request("Hi", top_n=1) for _ in range(2)),
    ):
        try:
            fails(llm.sync)
        except (InvalidRequestError, TimeoutError):
            kept.append("failed")
    del llm
    assert_freed(memory, thread)
    assert len(kept) == 9


@pytest.mark.parametrize(
    "fails",
    [
        lambda llm: llm.chat_batch([3]),
        lambda llm: llm.chat_batch([Request("Hi", top_p=3)]),
        lambda llm: llm.chat_batch(["Hi", "a" * 900, "a" * 900], max_tokens=400),
        lambda llm: llm.score_batch([("a", "b"), ("a", "")]),
    ],
)
def test_an_awaited_batch_that_fails_does_not_keep_the_llm(tiny_folder, no_gc, fails):
    async def main(llm):
        with contextlib.suppress(InvalidRequestError):
            return await fails(llm)

    llm = LLM(tiny_folder)
    assert asyncio.run(main(llm)) is None
    alive = weakref.ref(llm)
    del llm
    assert alive() is None


def test_dropping_it_frees_the_text_layer_without_the_collector(tiny_folder, no_gc):
    llm = LLM(tiny_folder)
    llm.sync.chat("<|im_end|>", one_of=["a"], stop="b")
    tokenizer = weakref.ref(llm.tokenizer)
    del llm
    wait_until(lambda: tokenizer() is None, 20)


@pytest.mark.slow
def test_the_llm_that_imported_torch_is_freed_like_any_other(tmp_path):
    save_tiny(tmp_path, "gpt2", pad_token_id=256)  # It imports transformers' modelling code too.
    script = f"""
import gc, weakref
gc.disable()
from inproc_llm import LLM
llm = LLM({str(tmp_path)!r})
weight = llm._runtime.engine._call(lambda core: weakref.ref(core.model.weights.tensors[0])).result()
del llm
assert weight() is None
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=240)


def test_a_call_keeps_its_llm_alive(tiny_folder):
    assert len(asyncio.run(LLM(tiny_folder).chat("Hi", max_tokens=3)).token_ids) == 3
    stream = LLM(tiny_folder).sync.chat_stream("Hi", max_tokens=3)
    assert sum(len(delta.token_ids) for delta in stream) == 3


def test_a_failed_load_keeps_no_weights_in_its_traceback(tiny_folder):
    with pytest.raises(InvalidRequestError, match="max_context") as failure:
        LLM(tiny_folder, max_context=10**6)
    held = [type(value).__name__ for entry in failure.traceback for value in entry.locals.values()]
    assert not {"Decoder", "LoadedModel", "Weights"} & set(held)


def test_async_with_closes(tiny_folder):
    async def main():
        async with LLM(tiny_folder) as llm:
            await llm.chat("Hi", max_tokens=1)
        with pytest.raises(EngineClosedError):
            await llm.chat("Hi")

    asyncio.run(main())


def test_an_llm_says_why_it_cannot_be_copied(tiny_llm):
    for clone in (pickle.dumps, copy.copy, copy.deepcopy):
        with pytest.raises(TypeError, match="load one in each process"):
            clone(tiny_llm)


def children_and_sockets():
    process = psutil.Process()
    return {*process.children(), *(found.laddr for found in process.net_connections())}


def global_state():
    return {
        "environment": dict(os.environ),
        "switch interval": sys.getswitchinterval(),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "loop policy": asyncio.get_event_loop_policy(),
        "random": (random.getstate(), np.random.get_state()[1].tolist()),
        "torch random": torch.get_rng_state().tolist(),
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "gc": (gc.isenabled(), gc.get_threshold()),
    }


def test_it_changes_no_global_state_and_prints_nothing(tiny_folder, tiny_oracle, capfd):
    before, threads, opened = global_state(), set(threading.enumerate()), children_and_sockets()
    capfd.readouterr()
    with LLM(tiny_folder) as llm:
        llm.sync.chat_batch(["Hi", "Ho"], max_tokens=4, temperature=1)
        llm.sync.embed(["Hi"])
        llm.sync.update_weights(tiny_oracle.state_dict())
        assert global_state() == before
        assert children_and_sockets() <= opened  # Earlier tests' may close meanwhile.
        assert capfd.readouterr() == ("", "")
        llm.sync.chat_batch(["Hi"], max_tokens=1, progress=True)
    wait_until(lambda: set(threading.enumerate()) <= threads)


def test_a_forked_child_gets_a_clear_error_and_the_parent_goes_on(tiny_llm):
    expected = tiny_llm.sync.chat("Hi", max_tokens=4).token_ids
    if (child := os.fork()) == 0:
        code = 1
        try:
            tiny_llm.sync.chat("Hi")
        except EngineClosedError as error:
            tiny_llm.stats()
            tiny_llm.close()
            code = int("forked" not in str(error))
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0
    assert tiny_llm.sync.chat("Hi", max_tokens=4).token_ids == expected


@pytest.mark.slow
def test_the_interpreter_exits_cleanly_with_work_in_flight(tiny_folder):
    script = f"""
from inproc_llm import LLM
llm = LLM({str(tiny_folder)!r})
stream = llm.sync.chat_stream("Hi", n=200, ignore_eos=True)
next(stream)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_a_request_under_a_closed_event_loop_does_not_keep_the_llm(tiny_folder, no_gc):
    llm, loop = LLM(tiny_folder), asyncio.new_event_loop()
    loop.set_exception_handler(lambda loop, context: None)
    with Turnstile() as turnstile:
        task = loop.create_task(llm.generate([1, 2], **turnstile.options))
        loop.run_until_complete(turnstile.reached())
        loop.close()
    assert_idle(llm)
    watched = weakref.ref(llm)
    del llm, task

    def collected():
        gc.collect()
        return watched() is None

    wait_until(collected, 20)
