import dataclasses
import json
import pickle

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from inproc_llm import Choice, Reply, Timing, ToolCall, Usage
from tests.tiny import END, scripted


def test_a_chat_reply_is_a_valid_chat_completion(tiny_llm):
    says = [scripted([*"aé".encode(), END])]
    reply = tiny_llm.sync.chat("Hi", n=2, logprobs=True, top_logprobs=2, logits_processors=says)
    completion = ChatCompletion.model_validate_json(json.dumps(reply.to_openai()), strict=True)
    assert [choice.message.content for choice in completion.choices] == ["aé", "aé"]
    first = completion.choices[0].logprobs.content[0]
    assert (first.token, first.bytes, len(first.top_logprobs)) == ("a", [97], 2)
    assert first.logprob == reply.logprobs[0].logprob
    assert completion.usage.total_tokens == len(reply.prompt_token_ids) + 8


@pytest.mark.parametrize("logprobs", [None, 2])
def test_a_generated_reply_is_a_valid_completion(tiny_llm, logprobs):
    says = [scripted(b"abc")]
    reply = tiny_llm.sync.generate("Hi", max_tokens=3, logprobs=logprobs, logits_processors=says)
    [choice] = Completion.model_validate_json(json.dumps(reply.to_openai()), strict=True).choices
    assert (choice.text, choice.finish_reason) == ("abc", "length")
    assert choice.logprobs is None if logprobs is None else choice.logprobs.text_offset == [0, 1, 2]


def test_tool_calls_are_valid_too():
    call = ToolCall("call_1", "dim", {"room": "café"})
    choice = Choice("", [1], "tool_calls", reasoning="Hm.", tool_calls=[call])
    reply = Reply([choice], Usage(), [1], Timing(0, 0), "m", messages=[choice.message])
    message = ChatCompletion.model_validate(reply.to_openai(), strict=True).choices[0].message
    assert json.loads(message.tool_calls[0].function.arguments) == {"room": "café"}


def test_results_are_frozen_and_pickle_without_the_engine(tiny_llm):
    stream = tiny_llm.sync.chat_stream("Hi", max_tokens=3, logprobs=1, prompt_logprobs=1)
    values = [*stream, stream.reply, tiny_llm.stats(), *tiny_llm.sync.score("a", ["b"])]
    for value in values:
        assert pickle.loads(pickle.dumps(value)) == value
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(value, dataclasses.fields(value)[0].name, None)
    reply = tiny_llm.sync.chat("Hi", max_tokens=2, hidden_states=[1])
    assert pickle.loads(pickle.dumps(reply)).hidden_states[1].equal(reply.hidden_states[1])


def test_messages_continue_the_conversation(tiny_llm):
    reply = tiny_llm.sync.chat("Hi", logits_processors=[scripted([*b"Ho", END])])
    assert str(reply) == "Ho"
    assert reply.messages == [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Ho"},
    ]
    assert 0 < reply.timing.first_token <= reply.timing.total
