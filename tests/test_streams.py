import asyncio

import pytest

from inproc_llm import InvalidRequestError, LLMError
from tests.conftest import assert_idle
from tests.engine.support import lockstep
from tests.tiny import END, scripted
from tests.turnstile import Turnstile, started

SAMPLED = {"max_tokens": 12, "n": 4, "seed": 5, "logprobs": 1}


async def collect(stream):
    return [delta async for delta in stream]


@pytest.mark.parametrize("name", ["chat", "generate"])
@pytest.mark.parametrize("blocking", [False, True])
def test_deltas_join_to_the_reply_of_the_plain_call(tiny_llm, name, blocking):
    stream = getattr(tiny_llm.sync if blocking else tiny_llm, f"{name}_stream")("Hi", **SAMPLED)
    deltas = list(stream) if blocking else asyncio.run(collect(stream))
    plain = getattr(tiny_llm.sync, name)("Hi", **SAMPLED)
    assert len({tuple(choice.token_ids) for choice in plain.choices}) == 4
    for index, choice in enumerate(stream.reply.choices):
        own = [delta for delta in deltas if delta.index == index]
        assert "".join(delta.text for delta in own) == choice.text == plain.choices[index].text
        assert [token for delta in own for token in delta.token_ids] == choice.token_ids
        assert [entry for delta in own for entry in delta.logprobs] == choice.logprobs
        reasons = [delta.finish_reason for delta in own]
        assert reasons == [None] * (len(own) - 1) + [choice.finish_reason]


def test_a_stream_starts_on_first_use_with_the_messages_it_was_given(tiny_llm):
    messages = [{"role": "user", "content": "Hi"}]
    expected = tiny_llm.tokenize_chat(messages)
    stream = tiny_llm.sync.chat_stream(messages, max_tokens=1)
    messages[0]["content"] = "Changed"
    messages.append({"role": "user", "content": "More"})
    assert tiny_llm.stats().waiting + tiny_llm.stats().steps == 0
    with pytest.raises(LLMError, match="iterate"):
        _ = stream.reply
    list(stream)
    assert stream.reply.prompt_token_ids == expected


def test_a_bad_option_fails_before_the_loop(tiny_llm):
    with pytest.raises(InvalidRequestError, match="max_tokens"):
        tiny_llm.chat_stream("Hi", max_token=3)


def test_a_stream_that_was_left_has_no_more_deltas(tiny_llm):
    stream = tiny_llm.sync.chat_stream("Hi", n=2, ignore_eos=True)
    with stream:
        next(stream)
    assert list(stream) == []


def test_one_stream_may_be_read_from_several_event_loops(tiny_llm):
    async def one(stream):
        return await anext(stream)

    stream = tiny_llm.chat_stream("Hi", logits_processors=[scripted([*b"abcdef", END])])
    deltas = [asyncio.run(one(stream)), *asyncio.run(collect(stream))]
    assert "".join(delta.text for delta in deltas) == "abcdef"


def test_display_outside_a_notebook_prints_and_obeys_no_escape_sequence(tiny_llm, capsys):
    says = [scripted([*b"one\x1b[2J\ntwo", END])]
    reply = asyncio.run(tiny_llm.chat_stream("Hi", logits_processors=says).display())
    assert reply.text == "one\x1b[2J\ntwo"
    assert capsys.readouterr().out == "one\\x1b[2J\ntwo\n"
    tiny_llm.sync.chat_stream("Hi", logits_processors=says, max_tokens=2, n=2).display()
    assert capsys.readouterr().out == "on\n[cut off]\n[choice 1]\non\n[cut off]\n"


def test_an_interrupt_while_decoding_text_aborts_a_blocking_stream(tiny_llm, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("inproc_llm.frontend.output_processor.OutputProcessor._read", interrupt)
    with Turnstile(at=2) as turnstile:
        stream = tiny_llm.sync.generate_stream([1, 2], **turnstile.options)
        with pytest.raises(KeyboardInterrupt):
            next(stream)
    assert_idle(tiny_llm)
    assert turnstile.furthest < 20


def test_a_stream_whose_iterator_was_dropped_says_that_it_was_aborted(tiny_llm):
    with Turnstile(at=2) as turnstile:
        stream = tiny_llm.sync.chat_stream("Hi", **turnstile.options)
        next(iter(stream))
    for _ in range(2):
        with pytest.raises(LLMError, match="aborted before its end"):
            list(stream)


def test_an_iterator_that_is_kept_or_never_used_loses_nothing(tiny_llm):
    stream = tiny_llm.sync.chat_stream("Hi", logits_processors=[scripted([*b"abcdef", END])])
    with lockstep(tiny_llm):
        iter(stream)
        first, kept = next(stream), iter(stream)
        assert first.text + next(kept).text + "".join(delta.text for delta in kept) == "abcdef"
    assert (list(stream), stream.reply.text) == ([], "abcdef")


async def time_out(stream):
    with pytest.raises(TimeoutError):
        while True:
            await asyncio.wait_for(anext(stream), 0.05)


async def leave_a_loop(stream):
    async for _ in stream:
        break


async def take_the_first(stream):
    assert (await anext(aiter(stream))).token_ids


@pytest.mark.parametrize("interrupt", [time_out, leave_a_loop, take_the_first])
def test_an_async_stream_that_was_interrupted_says_that_it_was_aborted(tiny_llm, interrupt):
    async def main():
        with Turnstile(at=2) as turnstile:
            stream = tiny_llm.chat_stream("Hi", **turnstile.options)
            await interrupt(stream)
        with pytest.raises(LLMError, match="aborted before its end"):
            await collect(stream)

    asyncio.run(main())


def test_a_stream_that_failed_does_not_end_as_if_complete(tiny_llm):
    stream = tiny_llm.sync.chat_stream("Hi", logits_processors=[lambda ids, logits: 1 / 0])
    with pytest.raises(ZeroDivisionError):
        next(stream)
    with pytest.raises(LLMError, match="aborted before its end"):
        next(stream)


def test_a_second_reader_is_refused_and_the_first_goes_on(tiny_llm):
    async def main():
        with Turnstile(at=0) as turnstile:
            stream = tiny_llm.chat_stream("Hi", max_tokens=3, logits_processors=[turnstile])
            first = await started(collect(stream))
            with pytest.raises(LLMError, match="one reader"):
                await anext(stream)
        return [token for delta in await first for token in delta.token_ids]

    assert asyncio.run(main()) == tiny_llm.sync.chat("Hi", max_tokens=3).token_ids
