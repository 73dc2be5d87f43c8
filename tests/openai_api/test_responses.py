"""The Responses API, against `llm.chat`."""

import asyncio

import pydantic
import pytest

from tests.chat.support import DIM, TOOLS, call
from tests.openai_api.support import HI, THOUGHT, call_text, respond_both_ways

FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]


class Room(pydantic.BaseModel):
    level: int


def kinds(response):
    return [item["type"] for item in response["output"]]


def test_text_logprobs_and_usage_are_those_of_chat(llm, client, token_by_token):
    extra = {"seed": 4, "regex": "[a-cé]{20}"}
    response, _ = respond_both_ways(
        client,
        input="Hi",
        instructions="Be brief.",
        max_output_tokens=9,
        temperature=0.8,
        top_logprobs=2,
        include=["message.output_text.logprobs", "reasoning.encrypted_content"],
        extra_body=extra,
    )
    messages = [{"role": "system", "content": "Be brief."}, *HI]
    reply = llm.sync.chat(messages, max_tokens=9, temperature=0.8, logprobs=2, **extra)
    [[part]] = [item["content"] for item in response["output"]]
    assert part["text"] == reply.text
    assert part["logprobs"] == reply.to_openai()["choices"][0]["logprobs"]["content"]
    assert response["status"] == response["output"][0]["status"] == "incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    usage = response["usage"]
    assert (usage["input_tokens"], usage["output_tokens"]) == (reply.usage.prompt_tokens, 9)
    assert (response["instructions"], response["temperature"]) == ("Be brief.", 0.8)


@pytest.mark.parametrize(
    ("line", "fields", "expected"),
    [
        ("", {}, ["message"]),
        (THOUGHT, {}, ["reasoning", "message"]),
        (f"{THOUGHT}Twelve.", {"reasoning": {"summary": "auto"}}, ["reasoning", "message"]),
        (f"{THOUGHT}Twelve.", {"max_output_tokens": 5}, ["reasoning"]),
        (call_text("list_rooms"), {"tool_choice": "required"}, ["function_call"]),
        (f"{call_text('list_rooms')}So.", {}, ["message", "function_call"]),
        (
            THOUGHT + call_text("dim", level=1),
            {"tool_choice": {"type": "function", "name": "dim"}},
            ["reasoning", "function_call"],
        ),
    ],
)
def test_the_items_of_the_output(actor, token_by_token, line, fields, expected):
    actor.say(line)
    response, _ = respond_both_ways(actor.client, input="Hi", tools=FLAT_TOOLS, **fields)
    assert kinds(response) == expected


def test_an_output_comes_back_as_one_turn(actor):
    actor.say(f"{THOUGHT}On it.\n{call_text('dim', level=3)}\n{call_text('list_rooms')}")
    fields = {"model": "default", "tools": FLAT_TOOLS}
    response = actor.client.responses.create(input=HI, **fields)
    reply = actor.llm.sync.chat(HI, tools=TOOLS)
    assert actor.prompts[0] == actor.prompts[1]
    thought, _, *calls = response.output
    assert (thought.content[0].text, response.output_text) == (reply.reasoning, reply.text)
    assert [made.call_id for made in calls] == [made.id for made in reply.tool_calls]
    reasoning_tokens = response.usage.output_tokens_details.reasoning_tokens
    assert reasoning_tokens == reply.usage.reasoning_tokens

    outputs = ["Dimmed.", [{"type": "input_text", "text": "Hall"}]]
    results = [
        {"type": "function_call_output", "call_id": made.call_id, "output": output}
        for made, output in zip(calls, outputs, strict=True)
    ]
    actor.client.responses.create(input=[*HI, *response.output, *results], **fields)
    results = [{"role": "tool", "content": text} for text in ("Dimmed.", "Hall")]
    assert actor.prompts[-1] == actor.chat.rendered([*reply.messages, *results], tools=TOOLS)
    assert "Six twos." in actor.prompts[-1]


def test_turns_that_were_written_by_hand_stay_apart(actor):
    actor.say("Yes.")
    said = [{"role": "assistant", "content": text} for text in ("One.", "Two.")]
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Count."}]},
        *HI,
        *said,
        {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "c", "name": "dim", "arguments": '{"level": 1}'},
        {"type": "function_call_output", "call_id": "c", "output": ""},
    ]
    actor.client.responses.create(model="default", input=items, reasoning={"effort": "none"})
    messages = [
        {"role": "developer", "content": "Count."},
        *HI,
        *said,
        {"role": "assistant", "reasoning": "Hm.", "tool_calls": [call("dim", {"level": 1}, "c")]},
        {"role": "tool", "content": ""},
    ]
    assert actor.prompts == [actor.chat.rendered(messages, thinking=False)]


def test_parse_and_the_clients_accumulator_give_a_call_or_the_typed_answer(actor):
    tools = [{"type": "function", **DIM["function"], "strict": True}]
    fields = {"model": "default", "input": "Hi", "tools": tools, "text_format": Room}

    async def main():
        async with actor.llm.openai_client().responses.stream(**fields) as stream:
            return await stream.get_final_response()

    for ask in (lambda: actor.client.responses.parse(**fields), lambda: asyncio.run(main())):
        actor.say(call_text("dim", level=3), THOUGHT + '{"level": 2}')
        assert ask().output[0].parsed_arguments == {"level": 3}
        assert ask().output_parsed == Room(level=2)
