"""A model that says what a test tells it to, and strict readers of what a client receives."""

import json
from collections import defaultdict

import openai.types.responses
import pydantic
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.chat.support import small_chat
from tests.chat.test_through_llm import urged

HI = [{"role": "user", "content": "Hi"}]
THOUGHT = "<think>\nSix twos.\n</think>\n\n"


def call_text(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def add_options(llm, monkeypatch, more):
    """JSON cannot carry a logits processor, so `more(content, options)` adds one on the way."""
    parse = llm._runtime.parse_request

    def parse_with_more(content, options, **details):
        added = more(content, options) if details.get("will_run", True) else {}
        return parse(content, {**options, **added}, **details)

    monkeypatch.setattr(llm._runtime, "parse_request", parse_with_more)


class Actor:
    """A tiny model with Qwen3's template. It writes `lines` in turn, and then repeats the last."""

    def __init__(self, llm, monkeypatch):
        self.llm, self.chat = llm, small_chat("qwen3")
        self.client = llm.sync.openai_client()
        self.lines, self.prompts = [], []
        add_options(llm, monkeypatch, self._script)

    def say(self, *lines):
        self.lines = list(lines)

    def _script(self, content, options):
        line = self.lines.pop(0) if len(self.lines) > 1 else self.lines[0]
        prompt = self.chat.prompt(content, **options)
        self.prompts.append(self.chat.decode(prompt.token_ids))
        ids = self.chat.write(prompt.new_guide(), line) if prompt.new_guide else self.chat.ids(line)
        assert ids is not None, f"the request's grammar forbids {line!r}"
        return {"logits_processors": urged([*ids, self.chat.end])}


# The client builds its objects without validation, so these read the JSON as it was sent.


def sent_events(response):
    lines = [line for line in response.iter_lines() if line.startswith("data: ")]
    assert lines.pop() == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def whole(endpoint, kind, **fields):
    body = json.loads(endpoint.with_raw_response.create(model="default", **fields).content)
    kind.model_validate(body)
    return body


def streamed(endpoint, **fields):
    with endpoint.with_streaming_response.create(model="default", stream=True, **fields) as sent:
        assert sent.headers["content-type"] == "text/event-stream"
        return sent_events(sent)


def chat_both_ways(client, **fields):
    """A chat completion, and the chunks of the same request, which must add up to it."""
    completion = whole(client.chat.completions, ChatCompletion, **fields)
    chunks = streamed(client.chat.completions, stream_options={"include_usage": True}, **fields)
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk)
    for choice, parts in zip(completion["choices"], _by_choice(chunks, completion), strict=True):
        message, deltas = choice["message"], [part["delta"] for part in parts]
        assert deltas[0] == {"role": "assistant"}
        for key in ("content", "reasoning_content"):
            texts = [delta[key] for delta in deltas if key in delta]
            assert ("".join(texts) if texts else None) == message.get(key)
        calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
        expected = enumerate(message.get("tool_calls", ()))
        assert calls == [{"index": index, **call} for index, call in expected]
    return completion, chunks


def complete_both_ways(client, **fields):
    completion = whole(client.completions, _Echoed if fields.get("echo") else Completion, **fields)
    chunks = streamed(client.completions, stream_options={"include_usage": True}, **fields)
    for chunk in chunks:
        _Echoed.model_validate(chunk)
    for choice, parts in zip(completion["choices"], _by_choice(chunks, completion), strict=True):
        assert "".join(part["text"] for part in parts) == choice["text"]
    return completion, chunks


class _Echoed:
    """`Completion`, but for two nulls that OpenAI itself sends and that type does not admit.

    They are the `finish_reason` of a chunk in mid-stream, and the first prompt token's logprob.
    """

    @staticmethod
    def model_validate(body):
        body = json.loads(json.dumps(body))
        for choice in body["choices"]:
            choice["finish_reason"] = choice["finish_reason"] or "stop"
            if (logprobs := choice["logprobs"]) and logprobs["token_logprobs"][:1] == [None]:
                logprobs["token_logprobs"][0], logprobs["top_logprobs"][0] = 0, {}
        Completion.model_validate(body)


def _by_choice(chunks, completion):
    """Each choice's parts, after checking what both endpoints have in common."""
    assert len({(chunk["id"], chunk["created"], chunk["model"]) for chunk in chunks}) == 1
    assert chunks[0]["model"] == completion["model"]
    assert chunks[-1]["choices"] == [] and not any("usage" in chunk for chunk in chunks[:-1])
    assert uncached(chunks[-1]["usage"]) == uncached(completion["usage"])
    found = defaultdict(list)
    for chunk in chunks[:-1]:
        [part] = chunk["choices"]
        found[part["index"]].append(part)
    for choice in completion["choices"]:
        parts = found[choice["index"]]
        reasons = [part["finish_reason"] for part in parts]
        assert reasons == [None] * (len(parts) - 1) + [choice["finish_reason"]]
        ids = [token for part in parts for token in part.get("token_ids", ())]
        assert ids == choice.get("token_ids", [])
        logprobs = defaultdict(list)
        for part in parts:
            for key, values in (part["logprobs"] or {}).items():
                logprobs[key] += values
        assert (dict(logprobs) or None) == choice["logprobs"]
    return [found[index] for index in range(len(found))]


def uncached(usage):
    """The second of two equal requests finds its prompt in the prefix cache."""
    return {**usage, "prompt_tokens_details": None, "input_tokens_details": None}


_EVENT = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)


def respond_both_ways(client, **fields):
    """A response, and the events of the same request, which must add up to it."""
    response = whole(client.responses, openai.types.responses.Response, **fields)
    events = streamed(client.responses, **fields)
    for event in events:
        _EVENT.validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[0]["type"] == "response.created"
    assert events[-1]["type"] == f"response.{response['status']}"
    last = events[-1]["response"]
    assert uncached(last["usage"]) == uncached(response["usage"])
    for index, (item, expected) in enumerate(zip(last["output"], response["output"], strict=True)):
        assert {**item, "id": None} == {**expected, "id": None}
        own = [event for event in events if event.get("output_index") == index]
        assert own[0]["type"] == "response.output_item.added"
        assert (own[-1]["type"], own[-1]["item"]) == ("response.output_item.done", item)
        assert {event["item_id"] for event in own[1:-1]} == {item["id"]}
        deltas = [event for event in own if event["type"].endswith(".delta")]
        part = item["content"][0] if "content" in item else {"text": item["arguments"]}
        assert "".join(event["delta"] for event in deltas) == part["text"]
        logprobs = [entry for event in deltas for entry in event.get("logprobs", ())]
        assert logprobs == part.get("logprobs", [])
    return response, events
