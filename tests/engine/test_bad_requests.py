"""A bad request gets a clear error and harms no other; the queue is bounded."""

import asyncio
import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from inproc_llm import (
    LLM,
    ContextLengthError,
    InvalidRequestError,
    LLMError,
    QueueFullError,
)
from inproc_llm.options import MAX_SAMPLES, MAX_STOP_LENGTH
from tests.engine.support import ENDLESS, outcome, paused, together
from tests.tiny import VOCAB, random_prompt

PROMPT = random_prompt(20)
NUMBERS = [
    *("max_tokens", "max_completion_tokens", "min_tokens", "temperature", "top_p", "top_k"),
    *("min_p", "n", "repetition_penalty", "timeout", "logprobs", "top_logprobs", "prompt_logprobs"),
]
SIGNED = ["seed", "presence_penalty", "frequency_penalty"]
BAD_OPTIONS = [
    *((name, value) for name in NUMBERS + SIGNED for value in (math.nan, math.inf, "1", [1])),
    *((name, -2) for name in NUMBERS),
    *((name, 0) for name in ("n", "repetition_penalty", "timeout")),
    *((name, 1.5) for name in ("top_p", "min_p", "top_k", "n", "max_tokens", "seed")),
    *((name, "no") for name in ("ignore_eos", "skip_special_tokens", "include_stop")),
    *(("logit_bias", v) for v in ({VOCAB: 1}, {-1: 1}, {"a": 1}, {1: math.nan}, {1: "1"}, [1])),
    *(("stop", value) for value in ("", [""], [3], 3, ["x" * (MAX_STOP_LENGTH + 1)])),
    *(("stop_token_ids", value) for value in ([VOCAB], [-1], ["a"], 3, [1.0])),
    *(("hidden_states", value) for value in ([3], [-4], ["last"], True)),
    *(("logits_processors", value) for value in ([3], abs)),
    ("n", MAX_SAMPLES + 1),
    ("logprobs", VOCAB + 1),
    ("stop", map(str, itertools.count())),
    ("tools", []),
]
BAD_PROMPTS = [
    ("", InvalidRequestError, "empty"),
    ([], InvalidRequestError, "empty"),
    (None, InvalidRequestError, "prompt"),
    (b"abc", InvalidRequestError, "prompt"),
    (["one", "two"], InvalidRequestError, "prompt|batch"),
    ([[1, 2]], InvalidRequestError, "prompt|batch"),
    ([1, 2.0], InvalidRequestError, "2.0"),
    ([1, -1], InvalidRequestError, f"-1.*{VOCAB - 1}"),
    ([1, VOCAB], InvalidRequestError, f"{VOCAB}.*{VOCAB - 1}"),
    ([2**70], InvalidRequestError, "out of range"),
    ("lone \ud800 surrogate", InvalidRequestError, "surrogate"),
    ([1] * 512, ContextLengthError, "512.*512"),
    ("x" * 9000, ContextLengthError, "9,000.*512"),
]


def beside_a_good_request(llm, calls):
    """What `calls` raise, having checked that a neighbour is none the worse."""
    options = {"max_tokens": 5, "logprobs": 1}
    expected = llm.sync.generate(PROMPT, **options)
    good, *errors = together(llm, [llm.generate(PROMPT, **options), *calls], return_exceptions=True)
    assert good.logprobs == expected.logprobs
    return errors


def test_a_bad_option_is_named(tiny_llm):
    calls = [tiny_llm.generate(PROMPT, **{name: value}) for name, value in BAD_OPTIONS]
    errors = beside_a_good_request(tiny_llm, calls)
    unclear = [
        (name, value, error)
        for (name, value), error in zip(BAD_OPTIONS, errors, strict=True)
        if not (isinstance(error, InvalidRequestError) and name in str(error))
    ]
    assert not unclear


@pytest.mark.parametrize(("prompt", "kind", "message"), BAD_PROMPTS, ids=lambda v: ascii(v)[:20])
def test_a_bad_prompt_is_explained(tiny_llm, prompt, kind, message):
    (error,) = beside_a_good_request(tiny_llm, [tiny_llm.generate(prompt)])
    with pytest.raises(kind, match=message):
        raise error


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ("Hi", {"temprature": 1}, "Did you mean 'temperature'"),
        ("Hi", {"min_tokens": 9, "max_tokens": 8}, "9.*8"),
        ("Hi", {"max_tokens": 3, "max_completion_tokens": 4}, "differ"),
        ("Hi", {"logprobs": False, "top_logprobs": 2}, "logprobs=True"),
        ([{"role": "usr", "content": "Hi"}], {}, "usr"),
        ([{"content": "Hi"}], {}, "role"),
        ([], {}, "message"),
    ],
)
def test_a_bad_chat_is_explained(tiny_llm, messages, options, message):
    (error,) = beside_a_good_request(tiny_llm, [tiny_llm.chat(messages, **options)])
    with pytest.raises(InvalidRequestError, match=message):
        raise error


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *itertools.product(
            ["max_context", "kv_cache_tokens", "max_running", "max_waiting", "max_batch_tokens"],
            [-1, math.nan, "8"],
        ),
        *[("max_context", 513), ("draft_tokens", -1), ("graphs", "always"), ("dtype", "int4")],
        *[("speculate", "yes"), ("quantize", "int3"), ("prefix_cache", "no"), ("max_runing", 2)],
    ],
)
def test_a_bad_setting_is_named(tiny_folder, name, value):
    with pytest.raises(InvalidRequestError, match=name):
        LLM(tiny_folder, **{name: value})


@pytest.mark.filterwarnings("error")
def test_arrays_and_numpy_numbers_are_good_input(tiny_llm):
    expected = tiny_llm.sync.generate(PROMPT, max_tokens=4, temperature=0.5, seed=1)
    options = {"max_tokens": np.int64(4), "temperature": np.float32(0.5), "seed": np.uint8(1)}
    for prompt in (np.array(PROMPT), torch.tensor(PROMPT), tuple(PROMPT), [*np.array(PROMPT)]):
        reply = tiny_llm.sync.generate(prompt, **options)
        assert (outcome(reply), reply.prompt_token_ids) == (outcome(expected), PROMPT)


def test_changing_a_list_after_the_call_changes_nothing(tiny_llm):
    expected = tiny_llm.sync.generate(PROMPT, max_tokens=4, logit_bias={1: 2.0})

    async def meddle():
        prompt, bias = list(PROMPT), {1: 2.0}
        with paused(tiny_llm):
            task = asyncio.create_task(tiny_llm.generate(prompt, max_tokens=4, logit_bias=bias))
            await asyncio.sleep(0)
            prompt[:] = [VOCAB + 5]
            bias[2] = 100
        return await task

    assert outcome(asyncio.run(meddle())) == outcome(expected)


@pytest.mark.parametrize("max_waiting", [0, 3])
def test_beyond_max_waiting_requests_are_refused_until_there_is_room(make_llm, max_waiting):
    llm = make_llm(max_running=2, max_waiting=max_waiting)
    accepted = 2 + max_waiting
    for _ in range(2):
        calls = [llm.generate(PROMPT, max_tokens=3, **ENDLESS) for _ in range(accepted + 2)]
        results = together(llm, calls, return_exceptions=True)
        assert [len(reply.token_ids) for reply in results[:accepted]] == [3] * accepted
        for error in results[accepted:]:
            assert isinstance(error, QueueFullError)
            assert f"max_waiting={max_waiting}" in str(error)


def test_a_caller_that_waits_for_each_reply_is_never_refused(make_llm):
    llm = make_llm(max_running=1, max_waiting=0)

    async def one_by_one():
        return [await llm.generate(PROMPT, max_tokens=1) for _ in range(100)]

    assert len(asyncio.run(one_by_one())) == 100


def test_requests_start_in_order_and_no_more_than_max_running(make_llm):
    llm = make_llm(max_running=3)
    started, running = [], set()

    def noting(row):
        def processor(output_ids, logits):
            running.add(llm.stats().running)
            if row not in started:
                started.append(row)
            return logits

        return [processor]

    rows = range(10)
    together(
        llm, [llm.generate(PROMPT, max_tokens=1 + r, logits_processors=noting(r)) for r in rows]
    )
    assert started == list(rows)
    assert max(running) == 3


@pytest.mark.parametrize("signal", [StopIteration, StopAsyncIteration])
def test_a_processor_that_runs_out_does_not_pass_for_the_streams_end(tiny_llm, signal):
    def processor(output_ids, logits):
        raise signal

    async def read():
        return [d async for d in tiny_llm.generate_stream(PROMPT, logits_processors=[processor])]

    with pytest.raises(LLMError, match=signal.__name__):
        asyncio.run(read())
    with pytest.raises(LLMError, match=signal.__name__):
        list(tiny_llm.sync.generate_stream(PROMPT, logits_processors=[processor]))


@pytest.mark.parametrize(
    "call",
    [
        lambda llm: llm.sync.score("a", ["b"]),
        lambda llm: llm.sync.sleep(),
        lambda llm: list(llm.sync.generate_stream("a")),
        lambda llm: asyncio.run(llm.generate("a")),
    ],
)
def test_a_processor_that_calls_its_own_llm_fails_and_does_not_hang(tiny_llm, call):
    with pytest.raises(LLMError, match="cannot call its own LLM"):
        tiny_llm.sync.generate(PROMPT, logits_processors=[lambda *_: call(tiny_llm)])
    assert len(tiny_llm.sync.generate(PROMPT, max_tokens=2, ignore_eos=True).token_ids) == 2


def test_no_memory_for_one_reply_fails_it_alone(tiny_llm, monkeypatch):
    def out_of_memory(parts):
        raise MemoryError

    monkeypatch.setattr("inproc_llm.engine.outputs.torch", SimpleNamespace(cat=out_of_memory))
    with pytest.raises(LLMError, match="MemoryError"):
        tiny_llm.sync.generate(PROMPT, max_tokens=2, hidden_states=[0])
    assert len(tiny_llm.sync.generate(PROMPT, max_tokens=2, ignore_eos=True).token_ids) == 2
