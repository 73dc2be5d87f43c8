"""Statuses and codes, and which fields are accepted."""

import asyncio
import json
import subprocess
import sys
from functools import partial

import openai
import pytest
from openai.types import Model
from openai.types.responses import Response, ResponseErrorEvent

from inproc_llm.openai_api.backend import Backend
from inproc_llm.openai_api.errors import Failure
from inproc_llm.openai_api.routes import answer
from tests.openai_api.support import HI, add_options
from tests.turnstile import Turnstile

BODIES = {
    "/chat/completions": {"messages": HI, "max_tokens": 3},
    "/completions": {"prompt": "Hi", "max_tokens": 3},
    "/responses": {"input": "Hi", "max_output_tokens": 3},
    "/embeddings": {"input": "Hi"},
}
CHAT, TEXT, RESPONSES, EMBEDDINGS = BODIES
UNSUPPORTED = "unsupported_parameter"


def post(client, path, **fields):
    return client.post(path, body={"model": "default", **BODIES[path], **fields}, cast_to=object)


def refusal(kind, client, path, **fields):
    with pytest.raises(kind) as raised:
        post(client, path, **fields)
    assert raised.value.body.keys() == {"message", "type", "param", "code"}
    return raised.value


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"user": "u", "store": True, "metadata": {"a": "b"}, "service_tier": "auto"}),
        (CHAT, {"modalities": ["text"], "audio": None, "stop": [], "tools": [], "n": None}),
        (CHAT, {"response_format": {"type": "text"}, "prediction": {"content": "a"}}),
        (CHAT, {"stream_options": {"include_obfuscation": False}, "logprobs": False}),
        (TEXT, {"suffix": None, "best_of": 1, "echo": False, "logit_bias": {}, "user": "u"}),
        (RESPONSES, {"store": True, "include": [], "truncation": "disabled", "background": False}),
        (RESPONSES, {"text": {"format": {"type": "text"}, "verbosity": "medium"}, "tools": []}),
        (EMBEDDINGS, {"user": "u", "dimensions": None}),
    ],
)
def test_fields_that_change_nothing_are_accepted(client, path, fields):
    def result(body):
        return body.get("choices") or body.get("data") or body["output"][0]["content"]

    assert result(post(client, path, **fields)) == result(post(client, path))


@pytest.mark.parametrize(
    ("path", "fields", "param", "code"),
    [
        (CHAT, {"modalities": ["text", "audio"]}, "modalities", UNSUPPORTED),
        (CHAT, {"functions": [{"name": "f"}]}, "functions", UNSUPPORTED),
        (CHAT, {"web_search_options": {}}, "web_search_options", UNSUPPORTED),
        (CHAT, {"hidden_states": [1]}, "hidden_states", UNSUPPORTED),
        (CHAT, {"stream_options": {"more": 1}}, "stream_options.more", UNSUPPORTED),
        (CHAT, {"guided_regex": "a"}, "guided_regex", "unknown_parameter"),
        (CHAT, {"messages": None}, "messages", "missing_required_parameter"),
        (TEXT, {"suffix": "end"}, "suffix", UNSUPPORTED),
        (TEXT, {"best_of": 3, "n": 2}, "best_of", UNSUPPORTED),
        (TEXT, {"tools": []}, "tools", "unknown_parameter"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id", UNSUPPORTED),
        (RESPONSES, {"prompt": {"id": "p"}}, "prompt", UNSUPPORTED),
        (RESPONSES, {"truncation": "auto"}, "truncation", UNSUPPORTED),
        (RESPONSES, {"include": ["output_text.logprobs"]}, "include", "unsupported_value"),
        (RESPONSES, {"n": 2}, "n", UNSUPPORTED),
        (RESPONSES, {"max_tokens": 4}, "max_tokens", UNSUPPORTED),
        (RESPONSES, {"text": {"verbosity": "low"}}, "text.verbosity", UNSUPPORTED),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0]", "unsupported_value"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "input[0]", "unsupported_value"),
        (RESPONSES, {"input": [{"role": "user"}]}, "input[0]", "missing_required_parameter"),
        (EMBEDDINGS, {"dimensions": 8}, "dimensions", UNSUPPORTED),
    ],
)
def test_what_we_lack_is_refused_by_name(client, path, fields, param, code):
    error = refusal(openai.BadRequestError, client, path, **fields)
    assert (error.type, error.code) == ("invalid_request_error", code)
    assert error.param.startswith(param) and param in error.message


@pytest.mark.parametrize("path", BODIES)
def test_no_bad_value_is_a_server_error(llm, path):
    names = "model messages prompt input instructions stream stream_options echo best_of n tools "
    names += "tool_choice text reasoning include encoding_format logprobs top_logprobs lora"
    items = [{"type": kind, "content": [7]} for kind in ("reasoning", "function_call", [])]
    values = (-1, "", "a", [], ["a"], [None], [["a"], 1], {"a": []}, *([item] for item in items))
    bodies = [{**BODIES[path], name: value} for name in names.split() for value in values]

    # The client itself would take most of the time.
    async def main():
        ask = partial(answer, Backend(llm, llm._runtime), "POST", f"/v1{path}")
        return [await ask(json.dumps(body).encode()) for body in bodies]

    answers = asyncio.run(main())
    statuses = [one.status for one in answers if isinstance(one, Failure)]
    assert set(statuses) == {400} and len(statuses) > 165
    for one in answers:
        if path == RESPONSES and not isinstance(one, Failure):
            Response.model_validate(one)  # It repeats fields of its request.


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, TEXT, RESPONSES])
def test_a_stream_is_refused_with_a_status_too(client, path, stream):
    error = refusal(openai.BadRequestError, client, path, temperature=-1, stream=stream)
    assert "temperature must be" in error.message
    long = "a" * 600
    fields = {CHAT: {"messages": [{"role": "user", "content": long}]}, RESPONSES: {"input": long}}
    fields = fields.get(path, {"prompt": ["Hi", long], "max_tokens": 400, "ignore_eos": True})
    error = refusal(openai.BadRequestError, client, path, stream=stream, **fields)
    assert error.code == "context_length_exceeded"


def test_the_engines_states(make_llm):
    llm = make_llm(max_running=1, max_waiting=1)
    client = llm.sync.openai_client()
    with Turnstile() as turnstile, llm.sync.generate_stream("Hi", n=2, **turnstile.options) as busy:
        next(busy)
        assert refusal(openai.RateLimitError, client, CHAT).code == "rate_limit_exceeded"
    llm.sync.sleep()
    error = refusal(openai.InternalServerError, client, CHAT)
    assert (error.status_code, error.code) == (503, "engine_asleep")
    llm.close()
    error = refusal(openai.InternalServerError, client, EMBEDDINGS)
    assert (error.status_code, error.code) == (503, "engine_closed")


@pytest.mark.parametrize("path", [CHAT, TEXT, RESPONSES])
def test_an_error_in_mid_stream_is_raised(llm, client, path, monkeypatch):
    def failing(output_ids, logits):
        if len(turnstile(output_ids, output_ids)) == 2:
            raise ArithmeticError("Too hard.")
        return logits

    add_options(llm, monkeypatch, lambda *_: {"logits_processors": [failing]})
    body = {**BODIES[path], "stream": True}
    with Turnstile() as turnstile:
        stream = client.post(
            path, body=body, cast_to=object, stream=True, stream_cls=openai.Stream[object]
        )
    with pytest.raises(openai.APIError, match="Too hard") as raised:
        list(stream)
    assert raised.value.code == "server_error"
    assert refusal(openai.InternalServerError, client, path).status_code == 500
    if path == RESPONSES:
        create = client.responses.with_streaming_response.create
        with Turnstile() as turnstile, create(model="default", input="Hi", stream=True) as sent:
            turnstile.open()
            last = list(filter(None, sent.iter_lines()))[-1]
        ResponseErrorEvent.model_validate(json.loads(last.removeprefix("data: ")))


def test_the_blocking_client_refuses_to_wait_on_the_engines_own_thread(llm, client):
    def asking(output_ids, logits):
        return post(client, CHAT)

    with pytest.raises(openai.InternalServerError, match="engine's"):
        llm.sync.generate("Hi", max_tokens=1, logits_processors=[asking])


def test_other_endpoints_are_not_found(client):
    for call in (lambda: client.responses.retrieve("resp_1"), client.files.list):
        with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
            call()


def test_without_adapters_any_name_is_the_model_with_one_warning(llm, client, caplog):
    name = llm.sync.chat(HI, max_tokens=1).model
    [listed] = client.models.list().data
    assert Model.model_validate(listed.to_dict()).id == client.models.retrieve(name).id == name
    for model in (name, "default", None, "gpt-4o", "gpt-4o"):
        assert post(client, CHAT, model=model)["model"] == name
    [warning] = caplog.messages
    assert "model='gpt-4o'" in warning
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("gpt-4o")


def test_the_package_is_an_extra():
    code = "import sys; sys.modules['openai'] = None; import inproc_llm.llm, inproc_llm.openai_api"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr.endswith("pip install '.[openai]'\n")
