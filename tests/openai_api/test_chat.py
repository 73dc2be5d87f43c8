"""Chat completions, against `llm.chat`."""

import asyncio
import json

import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.chat.support import TOOLS
from tests.openai_api.support import HI, THOUGHT, call_text, chat_both_ways


class Room(pydantic.BaseModel):
    name: str
    level: int


@pytest.mark.parametrize(
    ("fields", "extra"),
    [
        ({"max_tokens": 12}, {}),
        ({"max_tokens": 0}, {}),
        ({"max_completion_tokens": 20, "n": 3, "seed": 1, "temperature": 1.5}, {"top_k": 40}),
        ({"max_tokens": 9, "logprobs": True, "top_logprobs": 2, "n": 2, "seed": 0}, {}),
        ({"max_tokens": 9, "logit_bias": {"97": 100}, "stop": ["aaa"]}, {"include_stop": True}),
        ({"frequency_penalty": 1.0, "logprobs": True}, {"regex": "[a-cé]{7}"}),
    ],
)
def test_text_ids_and_usage_are_those_of_chat(llm, client, fields, extra):
    extra_body = {**extra, "return_token_ids": True}
    completion, chunks = chat_both_ways(client, messages=HI, extra_body=extra_body, **fields)
    reply = llm.sync.chat(HI, **fields, **extra)
    assert completion["model"] == reply.model
    assert completion["prompt_token_ids"] == reply.prompt_token_ids
    assert chunks[-2]["prompt_token_ids"] == reply.prompt_token_ids
    ours = zip(reply.choices, reply.to_openai()["choices"], strict=True)
    assert completion["choices"] == [{**shaped, "token_ids": c.token_ids} for c, shaped in ours]
    usage, counted = completion["usage"], reply.usage
    assert usage["prompt_tokens"] == counted.prompt_tokens
    assert usage["completion_tokens"] == counted.completion_tokens
    assert chunks[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] == counted.cached_tokens


def test_reasoning_and_calls_go_out_and_come_back(actor):
    actor.say(f"{THOUGHT}{call_text('dim', level=3)}\n{call_text('list_rooms')}")
    completion, _ = chat_both_ways(actor.client, messages=HI, tools=TOOLS)
    reply = actor.llm.sync.chat(HI, tools=TOOLS)
    [choice] = completion["choices"]
    assert choice["message"] == {**reply.message, "content": None}
    assert (choice["finish_reason"], len(reply.tool_calls)) == ("tool_calls", 2)
    details = completion["usage"]["completion_tokens_details"]
    assert details["reasoning_tokens"] == reply.usage.reasoning_tokens > 0

    message = actor.client.chat.completions.create(model="default", messages=HI, tools=TOOLS)
    results = [{"role": "tool", "tool_call_id": c.id, "content": "Done."} for c in reply.tool_calls]
    actor.say("It is dim.")
    messages = [*HI, message.choices[0].message, *results]
    actor.client.chat.completions.create(model="default", messages=messages, tools=TOOLS)
    assert actor.prompts[-1] == actor.chat.rendered([*reply.messages, *results], tools=TOOLS)


def test_a_call_that_is_cut_off_is_text_in_a_stream_too(actor):
    actor.say(line := call_text("dim", level=3, room="the long hall"))
    length = len(actor.llm.sync.chat(HI, tools=TOOLS).token_ids) - 6
    completion, _ = chat_both_ways(actor.client, messages=HI, tools=TOOLS, max_tokens=length)
    [choice] = completion["choices"]
    assert choice["finish_reason"] == "length" and "tool_calls" not in choice["message"]
    assert '"dim"' in choice["message"]["content"] and line.startswith(choice["message"]["content"])


def test_parse_gives_a_call_or_the_typed_answer(actor):
    parse = actor.client.chat.completions.parse
    fields = {"messages": HI, "tools": [openai.pydantic_function_tool(Room)]}
    actor.say(call_text("Room", name="hall", level=1), THOUGHT + '{"name": "den", "level": 2}')
    called, answered = (
        parse(model="default", response_format=Room, **fields).choices[0].message for _ in range(2)
    )
    assert called.tool_calls[0].function.parsed_arguments == Room(name="hall", level=1)
    assert (called.parsed, answered.parsed) == (None, Room(name="den", level=2))
    assert answered.reasoning_content == "Six twos."


def test_the_clients_own_accumulator_rebuilds_the_completion(actor):
    actor.say(f"{THOUGHT}On it. {call_text('dim', level=3)}")
    tools = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]
    fields = {"model": "default", "messages": HI, "tools": tools, "n": 3, "logprobs": True}

    async def main():
        chat = actor.llm.openai_client().chat
        async with chat.completions.stream(**fields) as stream:
            return await stream.get_final_completion(), await chat.completions.parse(**fields)

    rebuilt, expected = asyncio.run(main())
    for choice, other in zip(rebuilt.choices, expected.choices, strict=True):
        assert choice.message.content == other.message.content == "On it."
        assert choice.message.reasoning_content == "Six twos."
        assert json.loads(choice.message.tool_calls[0].function.arguments) == {"level": 3}
        assert choice.logprobs.content == other.logprobs.content != []


def test_logprobs_come_with_their_text(actor, token_by_token):
    actor.say(f"{THOUGHT}The answer is twelve, né?")
    _, chunks = chat_both_ways(actor.client, messages=HI, logprobs=True)
    parts = [chunk["choices"][0] for chunk in chunks[:-1]]
    texts = [part for part in parts if part["delta"].get("content")]
    assert len(texts) > 5 and parts[-1]["logprobs"] == {"content": []}
    for part in texts:
        spelled = b"".join(bytes(entry["bytes"]) for entry in part["logprobs"]["content"])
        assert spelled.decode() == part["delta"]["content"]


PIECES = ["a", "a", " ", "\n", "é", "Six", "The answer", "<|im_start|>", call_text("list_rooms")]


@settings(max_examples=40)
@given(
    thought=st.sampled_from(["", THOUGHT, "<think>a a</think>"]),
    pieces=st.lists(st.sampled_from(PIECES), max_size=6),
    stop=st.sampled_from([None, "aaé", "ns", " \n"]),
    tools=st.sampled_from([[], TOOLS]),
)
def test_streamed_logprobs_add_up_to_the_whole(actor, token_by_token, thought, pieces, stop, tools):
    actor.say(thought + "".join(pieces))
    chat_both_ways(actor.client, messages=HI, logprobs=True, stop=stop, tools=tools)
