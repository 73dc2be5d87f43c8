import copy
import dataclasses
import json
import math
import pickle

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from inproc_llm import Choice, Logprob, Reply, Timing, ToolCall, Usage
from inproc_llm.results import text_of_token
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


def test_a_logprob_has_its_tokens_bytes_wherever_it_goes(tiny_llm):
    written = "é\ufffd".encode()
    reply = tiny_llm.sync.generate(
        "ü", logprobs=0, prompt_logprobs=0, max_tokens=5, logits_processors=[scripted(written)]
    )
    for each in (reply, pickle.loads(pickle.dumps(reply)), copy.deepcopy(reply)):
        assert b"".join(entry.bytes for entry in each.logprobs) == written
        assert each.prompt_logprobs[1].bytes == "ü".encode()[1:]
    assert json.loads(json.dumps(dataclasses.asdict(reply.logprobs[0])))["token"] == "\ufffd"
    logprobs = reply.to_openai()["choices"][0]["logprobs"]
    assert logprobs["tokens"][:2] == ["bytes:\\xc3", "bytes:\\xa9"]
    assert logprobs["text_offset"] == [0, 0, 1, 1, 1]


def answer_of(tokens, text, stop=0, reasoning=None, calls=()):
    """The place and the bytes of each token that `to_openai` reports. "|" parts the tokens."""
    pieces = [piece.encode("latin-1") for piece in tokens.split("|")]
    entries = [Logprob(0, text_of_token(piece), -place) for place, piece in enumerate(pieces)]
    choice = Choice(text, [], "stop", stop, reasoning, list(calls), logprobs=entries)
    reply = Reply([choice], Usage(), [1], Timing(0, 0), "m", messages=[choice.message])
    content = reply.to_openai()["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in content).decode(errors="replace") == text
    return [-entry["logprob"] for entry in content]


CALLS = {"calls": [ToolCall("call_1", "f", {})]}


@pytest.mark.parametrize(
    ("tokens", "text", "details", "places"),
    [
        ("<think>|Yes|\n|</think>|\n\n|Yes|<end>", "Yes", {"reasoning": "Yes"}, [5]),
        ("<think>|Hm|</think>|\n\nA|b|<end>", "Ab", {"reasoning": "Hm"}, [3, 4]),
        ("<think>|Hm", "", {"reasoning": "Hm", "stop": None}, []),
        ("<ch>|analysis|<m>|Hm|<ch>|final|<m>|final|<end>", "final", {"reasoning": "Hm"}, [7]),
        ("end|<end>", "end", {}, [0]),
        ("a|a", "aa", {}, [0, 1]),
        (" Hi| you.\n", "Hi you", {"stop": "."}, [0, 1]),
        ("ab| |ab|c", "ab", {"stop": " abc"}, [0]),
        ("ab|.", "ab.", {"stop": "."}, [0, 1]),
        ("a|<br>", "a<b", {"stop": "r"}, [0, 1]),
        ("a|<br>|b", "a<br", {"stop": ">b"}, [0, 1]),
        ("a|<pad>|b| c|<end>", "ab c", {}, [0, 2, 3]),
        ("\xf0\x9f|\xa5\x96|\xff|\xc3|<end>", "🥖\ufffd\ufffd", {}, [0, 1, 2, 3]),
        ("<think>|Hm|</think>|t|\n|<call>|t|</call>|<end>", "t", {"reasoning": "Hm", **CALLS}, [3]),
        ("One|.\n|<call>|f|</call>|\n|Two|<end>", "One.\nTwo", CALLS, [0, 1, 6]),
        ("<call>|f|</call>|<end>", "", CALLS, []),
    ],
)
def test_openais_logprobs_are_those_of_the_answers_tokens(tokens, text, details, places):
    assert answer_of(tokens, text, **details) == places


@pytest.mark.parametrize("stop", [None, ["e", "\ufffd0"]])
def test_openais_bytes_join_to_the_text_of_any_reply(tiny_llm, stop):
    options = {"n": 64, "seed": 1, "temperature": 2, "max_tokens": 60, "logprobs": 0, "stop": stop}
    for choice in tiny_llm.sync.chat("Hi", **options).to_openai()["choices"]:
        data = b"".join(bytes(entry["bytes"]) for entry in choice["logprobs"]["content"])
        assert data.decode(errors="replace") == choice["message"]["content"]


def test_an_impossible_token_has_a_logprob_that_json_takes():
    entry = Logprob(1, "a", -math.inf, [Logprob(2, "b", -math.inf)])
    reply = Reply([Choice("a", [1], "length", logprobs=[entry])], Usage(), [1], Timing(0, 0), "m")
    for each in (reply, dataclasses.replace(reply, messages=[])):
        assert json.dumps(each.to_openai(), allow_nan=False).count("-9999.0") == 2
