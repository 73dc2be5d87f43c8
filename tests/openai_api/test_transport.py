"""Timeouts, aborts, loops and threads, and what a client keeps alive."""

import asyncio
import gc
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from inproc_llm import LLM
from tests import test_lifecycle
from tests.conftest import assert_idle, wait_until
from tests.openai_api.support import HI, add_options
from tests.turnstile import Turnstile

CHAT = {"model": "default", "messages": HI}
no_gc = test_lifecycle.no_gc


@pytest.fixture
def turnstile(llm, monkeypatch):
    """Holds each request at its third token. At the end, the request must have been aborted."""
    with Turnstile() as turnstile:
        add_options(llm, monkeypatch, lambda *_: turnstile.options)
        yield turnstile
    assert_idle(llm)
    assert turnstile.furthest <= 3
    wait_until(lambda: all(thread.name != "inproc-llm-sync" for thread in threading.enumerate()))


def test_clients_work_from_several_loops_and_threads(llm, client):
    shared, expected = llm.openai_client(), llm.sync.chat(HI, max_tokens=8).text
    assert (type(shared), type(client)) == (openai.AsyncOpenAI, openai.OpenAI)

    async def main():
        stream = await shared.chat.completions.create(max_tokens=8, stream=True, **CHAT)
        blocking = client.chat.completions.create(max_tokens=8, stream=True, **CHAT)
        return [
            (await shared.chat.completions.create(max_tokens=8, **CHAT)).choices[0].message.content,
            client.chat.completions.create(max_tokens=8, **CHAT).choices[0].message.content,
            "".join([chunk.choices[0].delta.content or "" async for chunk in stream]),
            "".join(chunk.choices[0].delta.content or "" for chunk in blocking),
        ]

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda _: asyncio.run(main()), range(6))) == [[expected] * 4] * 6


def test_the_environment_does_not_redirect_a_client(llm, monkeypatch):
    for name in ("OPENAI_BASE_URL", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, "http://127.0.0.1:0/elsewhere")
    client = llm.sync.openai_client().with_options(max_retries=1)
    assert client.chat.completions.create(max_tokens=1, **CHAT).usage.completion_tokens == 1


@pytest.mark.parametrize("limit", [{"timeout": 0.1}, {"extra_body": {"timeout": 0.1}}])
def test_a_timeout_aborts_a_blocking_call(client, turnstile, limit):
    with pytest.raises(openai.APITimeoutError):
        client.chat.completions.create(**CHAT, **limit)


def test_a_timeout_aborts_an_awaited_call(llm, turnstile):
    client = llm.openai_client().with_options(timeout=0.1)
    with pytest.raises(openai.APITimeoutError):
        asyncio.run(client.responses.create(model="default", input="Hi"))


@pytest.mark.parametrize("blocking", [False, True])
def test_a_timeout_aborts_a_stream_that_stalls(llm, client, turnstile, blocking):
    fields = {**CHAT, "stream": True, "timeout": 0.3}

    async def read():
        if blocking:
            return list(client.chat.completions.create(**fields))
        return [
            chunk async for chunk in await llm.openai_client().chat.completions.create(**fields)
        ]

    # Before version 3, openai lets the transport's own error through.
    with pytest.raises(Exception, match="timed out") as raised:
        asyncio.run(read())
    assert raised.typename in ("APITimeoutError", "ReadTimeout")


def test_closing_a_blocking_stream_aborts_a_prompt_that_is_not_yet_read(llm, client, monkeypatch):
    with Turnstile() as turnstile:
        add_options(llm, monkeypatch, lambda prompt, _: turnstile.options if prompt == "b" else {})
        with client.completions.create(model="default", prompt=["a", "b"], stream=True):
            turnstile.wait()
    assert_idle(llm)
    assert turnstile.furthest <= 3


def test_closing_a_blocking_stream_ends_another_threads_loop(client, turnstile):
    stream = client.chat.completions.create(stream=True, **CHAT)
    next(stream)
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(list, stream)
        stream.close()
        assert not any(chunk.choices[0].finish_reason for chunk in reading.result(60))


def test_dropping_a_blocking_stream_aborts(client, turnstile, no_gc):
    next(client.chat.completions.create(stream=True, **CHAT))
    gc.collect()
    wait_until(lambda: all(thread.name != "inproc-llm-sync" for thread in threading.enumerate()))


def test_an_interrupt_aborts_a_blocking_call(client, turnstile, interruptible):
    def interrupt():
        turnstile.wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        client.chat.completions.create(**CHAT)


@pytest.mark.parametrize("leave", ["close", "close while reading", "cancel", "cancel a stream"])
def test_leaving_aborts_an_awaited_request(llm, turnstile, leave):
    async def main():
        create = llm.openai_client().chat.completions.create
        stream = None if leave == "cancel" else await create(stream=True, **CHAT)

        async def read():
            return [chunk async for chunk in stream] if stream else await create(**CHAT)

        task = None if leave == "close" else asyncio.create_task(read())
        await turnstile.reached()
        if leave.startswith("close"):
            await stream.close()
        else:
            task.cancel()
        if task:
            await asyncio.wait([task])
            assert task.cancelled() if "cancel" in leave else task.result()
        # The loop's end would abort it too.
        turnstile.open()
        await asyncio.to_thread(assert_idle, llm)

    asyncio.run(main())


def test_a_client_keeps_its_llm_until_it_is_closed(tiny_folder, no_gc):
    llm = LLM(tiny_folder, device="cpu")
    blocking, awaited, alive = llm.sync.openai_client(), llm.openai_client(), weakref.ref(llm)
    del llm
    long = {**CHAT, "max_tokens": 400, "extra_body": {"ignore_eos": True}}

    async def main():
        await awaited.chat.completions.create(max_tokens=1, **CHAT)
        async with await awaited.chat.completions.create(stream=True, **long) as stream:
            await anext(stream)
        with pytest.raises(openai.BadRequestError):
            await awaited.chat.completions.create(max_tokens=-1, stream=True, **CHAT)
        await awaited.close()

    asyncio.run(main())
    list(blocking.responses.create(model="default", input="Hi", max_output_tokens=2, stream=True))
    with blocking.chat.completions.create(stream=True, **long) as stream:
        next(stream)
    with pytest.raises(openai.APITimeoutError):
        blocking.chat.completions.create(timeout=0, **long)
    with pytest.raises(openai.BadRequestError):
        blocking.completions.create(model="default", prompt=["a", "a" * 600], stream=True)
    assert alive() is not None
    blocking.close()
    assert alive() is None
