import asyncio

import pytest

from inproc_llm import InvalidRequestError, LLMError
from tests.conftest import assert_idle
from tests.tiny import END, scripted
from tests.turnstile import Turnstile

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
