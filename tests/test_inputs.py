"""Inputs are captured when they are given, and read on the thread that gave them."""

import asyncio
import dataclasses
import inspect
import itertools
import sqlite3
import sys
import threading
from collections import deque
from unittest import mock

import numpy as np
import pandas
import pydantic
import pytest
import torch

from inproc_llm import LLM, InvalidRequestError, Request
from inproc_llm.frontend.blocking import run_blocking
from tests.conftest import assert_idle
from tests.tiny import assert_greedy_matches

TEMPLATE = "{{ user.name if user }}:{% for m in messages %}{{ m.content }}{% endfor %}"


def text_of(reply):
    return bytes(reply.prompt_token_ids).decode()


def changing_requests(count):
    """The same objects every time, changed in place."""
    schema, variables, part = {}, {"user": {}}, {"type": "text"}
    messages = [{"role": "user", "content": [part]}]
    for number in range(count):
        schema["const"], variables["user"]["name"], part["text"] = number, number, f"q{number}"
        yield messages, {"response_format": schema, "chat_template_kwargs": variables}


def in_a_generator(llm, requests):
    return llm.sync.chat_batch(Request(messages, **options) for messages, options in requests)


def in_a_list(llm, requests):
    return llm.sync.chat_batch([Request(messages, **options) for messages, options in requests])


def in_one_request(llm, requests):
    def rows(request):
        for request.input, request.options in requests:
            yield request

    return asyncio.run(llm.chat_batch(rows(Request(""))))


def gathered(llm, requests, call=LLM.chat):
    calls = [call(llm, messages, **options) for messages, options in requests]

    async def main():
        return await asyncio.gather(*calls)

    return asyncio.run(main())


def in_batches_that_start_later(llm, requests):
    batches = gathered(llm, requests, lambda llm, one, **options: llm.chat_batch([one], **options))
    return [reply for [reply] in batches]


def in_tool_loops(llm, requests):
    return gathered(llm, requests, lambda llm, one, **options: llm.run_tools(one, [], **options))


def in_streams(llm, requests):
    streams = [llm.sync.chat_stream(messages, **options) for messages, options in requests]
    return [stream.display() for stream in streams]


def in_async_streams(llm, requests):
    return gathered(llm, requests, lambda llm, one, **more: llm.chat_stream(one, **more).display())


@pytest.mark.parametrize(
    "ask",
    [
        *(in_a_generator, in_a_list, in_one_request, gathered, in_batches_that_start_later),
        *(in_tool_loops, in_streams, in_async_streams),
    ],
)
def test_each_request_is_as_it_was_when_it_was_given(make_llm, ask):
    replies = ask(make_llm(chat_template=TEMPLATE), changing_requests(50))
    assert [(r.parsed, text_of(r)) for r in replies] == [(n, f"{n}:q{n}") for n in range(50)]


def test_a_batchs_own_options_do_not_change_while_it_runs(tiny_llm):
    schema = {"const": 1}

    def rows():
        yield "a"
        schema["const"] = 2
        yield "a"

    assert [r.parsed for r in tiny_llm.sync.chat_batch(rows(), response_format=schema)] == [1, 1]


class Model(pydantic.BaseModel, extra="allow"):
    role: str
    content: list


Plain = dataclasses.make_dataclass("Plain", ["role", "content"], frozen=True, slots=True)


@pytest.mark.parametrize("container", [list, tuple, deque, iter])
@pytest.mark.parametrize("kind", [dict, Model, Plain])
def test_messages_of_every_kind_are_copied(tiny_llm, kind, container):
    part = {"type": "text", "text": "Hi"}
    stream = tiny_llm.sync.chat_stream(container([kind(role="user", content=[part])]), max_tokens=1)
    part["text"] = "Changed"
    assert stream.display().prompt_token_ids == tiny_llm.tokenize_chat("Hi")


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, bytearray])
def test_a_buffer_of_ids_may_be_filled_again(tiny_llm, kind):
    ids = kind([1, 2])
    calls = [
        tiny_llm.generate(ids, max_tokens=1),
        tiny_llm.generate_batch([ids], max_tokens=1),
        tiny_llm.score([5], [ids]),
        tiny_llm.embed([ids]),
    ]
    ids[0] = 9
    reply, [row], [score], vectors = map(asyncio.run, calls)
    assert reply.prompt_token_ids == row.prompt_token_ids == score.token_ids == [1, 2]
    assert vectors.equal(tiny_llm.sync.embed([[1, 2]]))


def test_rows_that_are_in_memory_are_copied_at_the_call(tiny_llm):
    series, array, named = pandas.Series(["a"]), np.array([[97]]), {"first": "a"}
    request, words = Request("a"), {"a"}
    inputs = (series, array, named.values(), [request], words)
    calls = [tiny_llm.generate_batch(rows, max_tokens=1) for rows in inputs]
    series[0] = named["first"] = request.input = "z"
    array[0] = 0
    words.clear()
    assert [[text_of(reply) for reply in asyncio.run(call)] for call in calls] == [["a"]] * 5


@pytest.mark.parametrize("ids", [range(60_000), dict.fromkeys(range(60_000)).keys()])
def test_a_collection_as_long_as_a_vocabulary_is_not_taken_for_an_endless_one(ids):
    assert list(Request("a", allowed_token_ids=ids).options["allowed_token_ids"]) == list(ids)


def test_what_cannot_be_copied_is_still_refused_when_it_is_awaited(tiny_llm):
    loop = {"role": "user"}
    loop["content"] = [loop]
    calls = {
        "holds itself": tiny_llm.chat([loop]),
        "messages has more than": tiny_llm.chat(itertools.repeat({"role": "user", "content": ""})),
        "type lock": tiny_llm.chat([{"role": "user", "content": threading.Lock()}]),
    }
    for message, call in calls.items():
        with pytest.raises(InvalidRequestError, match=message):
            asyncio.run(call)


def test_calls_that_capture_are_still_coroutine_functions(tiny_llm):
    assert inspect.iscoroutinefunction(tiny_llm.chat)
    double = mock.create_autospec(LLM, instance=True)
    double.chat.return_value = "mocked"
    assert asyncio.run(double.chat("Hi", max_tokens=1)) == "mocked"


def test_blocking_calls_read_a_sqlite_cursor_on_the_callers_thread(tiny_llm):
    database = sqlite3.connect(":memory:")

    def words():
        for (word,) in database.execute("values ('a'), ('b'), ('c')"):
            yield word

    def ask():
        sync = tiny_llm.sync
        assert [text_of(r) for r in sync.generate_batch(words(), max_tokens=1)] == ["a", "b", "c"]
        assert len(sync.chat_batch(inputs=words(), one_of=words())) == 3
        assert [score.token_ids for score in sync.score("x", words())] == [[97], [98], [99]]
        assert len(sync.embed(words())) == 3
        conversation = ({"role": "user", "content": word} for word in words())
        assert len(sync.chat(conversation, max_tokens=1).messages) == 4

    async def inside_a_loop():
        ask()

    ask()
    asyncio.run(inside_a_loop())
    database.close()


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit, OSError])
def test_whatever_ends_a_generator_keeps_the_finished_rows_and_frees_the_file(
    make_llm, tmp_path, kind
):
    llm, options = make_llm(max_running=1), {"max_tokens": 1, "checkpoint": tmp_path / "run.jsonl"}

    def rows():
        yield from "abcdef"
        raise kind

    with pytest.raises(kind) as failure:
        llm.sync.generate_batch(rows(), **options)
    assert [text_of(reply) for reply in failure.value.replies[:4]] == list("abcd")
    assert_idle(llm)
    assert len(llm.sync.generate_batch(list("abcdef"), **options)) == 6


def test_an_exit_in_any_task_reaches_the_blocking_caller():
    async def leave():
        sys.exit(3)

    async def in_another_task():
        await asyncio.gather(leave(), asyncio.sleep(60))

    for coroutine in (leave, in_another_task):
        with pytest.raises(SystemExit, match="3"):
            run_blocking(coroutine())


def test_numpy_booleans_mean_what_pythons_do(tiny_llm):
    reply = tiny_llm.sync.chat("Hi", max_tokens=1, logprobs=np.True_, prompt_logprobs=np.False_)
    assert (reply.logprobs[0].top, reply.prompt_logprobs) == ([], None)
    rows = [Request("Hi", logprobs=np.True_), Request("Hi", logprobs=np.False_)]
    on, off = tiny_llm.sync.chat_batch(rows, max_tokens=1, logprobs=np.True_, top_logprobs=2)
    assert (len(on.logprobs[0].top), off.logprobs) == (2, None)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_top_p_of_zero_keeps_only_the_likeliest_token(make_llm, tiny_oracle, backend):
    options = {"top_p": 0, "temperature": 2, "max_tokens": 12, "logprobs": 0}
    assert_greedy_matches(tiny_oracle, make_llm(backend=backend).sync.chat("Hi", **options))
