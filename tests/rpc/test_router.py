"""The real `smg` router, driven by the `openai` client, in front of real workers."""

import itertools
import json
import shutil
import time

import openai
import pytest

from inproc_llm import LLM
from tests.chat import real_assets
from tests.conftest import assert_idle, wait_until
from tests.rpc.client import PROTOCOLS, Client
from tests.rpc.fleet import MODEL, router
from tests.tiny import SMOL, random_prompt, save_tiny

pytestmark = pytest.mark.slow

QUESTION = "What is the capital of France?"
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "Today's weather.", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
NAMED = {"type": "function", "function": {"name": "weather"}}
AS_CITY = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Weather in Paris? 天气 <b>"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [
            {
                "id": "call_1",
                "type": "function",
                "function": {"name": "weather", "arguments": '{"city": "Paris"}'},
            }
        ],
    },
    {"role": "tool", "tool_call_id": "call_1", "content": "Rain."},
]


class Tap:
    """Notes the jobs that reach an engine, and can make the model say something."""

    def __init__(self, llm, monkeypatch):
        self.jobs, self.script = [], None
        self._tokenizer = llm.tokenizer
        self._submit = llm._runtime.engine.submit
        monkeypatch.setattr(llm._runtime.engine, "submit", self.submit)

    def submit(self, job, **options):
        self.jobs.append(job)
        if self.script is not None:
            wanted = self._tokenizer.encode(self.script, add_special_tokens=False)

            def prefer(output_ids, logits):
                logits[wanted[min(len(output_ids), len(wanted) - 1)]] += 1000
                return logits

            object.__setattr__(job.sampling, "logits_processors", (prefer,))
        return self._submit(job, **options)


@pytest.fixture(scope="module", params=PROTOCOLS)
def smol(request, smol_llm):
    server = smol_llm.serve_grpc(0, protocol=request.param, served_name=MODEL)
    with server, router([server]) as gateway:
        gateway.protocol = request.param
        yield gateway
    assert_idle(smol_llm)


def assert_same_logprobs(entries, local):
    # The router hides the end token, and its logprob with it.
    for found, wanted in zip(entries, local.logprobs[:-1], strict=True):
        assert found.logprob == pytest.approx(wanted.logprob, abs=1e-4)
        assert [top.token for top in found.top_logprobs] == [top.token for top in wanted.top]


def test_chat_equals_a_local_call(smol, smol_llm, monkeypatch):
    local = smol_llm.sync.chat(QUESTION, logprobs=2)
    tap = Tap(smol_llm, monkeypatch)
    reply = smol.chat(QUESTION, logprobs=True, top_logprobs=2)
    (choice,) = reply.choices
    assert tap.jobs[0].prompt == local.prompt_token_ids
    assert (choice.message.content, choice.finish_reason) == (local.text, "stop")
    assert "Paris" in local.text
    assert reply.usage.completion_tokens == local.usage.completion_tokens
    assert reply.usage.prompt_tokens_details.cached_tokens == 32
    assert_same_logprobs(choice.logprobs.content, local)
    chunks = list(smol.chat(QUESTION, stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == local.text
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_completions_and_stops(smol, smol_llm):
    create, prompt = smol.openai.completions.create, "One, two, three,"
    local = smol_llm.sync.generate(prompt, max_tokens=8)
    (choice,) = create(model=MODEL, prompt=prompt, max_tokens=8).choices
    assert (choice.text, choice.finish_reason) == (local.text, "length")
    assert create(model=MODEL, prompt=prompt, max_tokens=0).choices[0].text == ""
    for stop in (" France", "of Fr"):
        (choice,) = smol.chat(QUESTION, stop=[stop], max_tokens=12).choices
        wanted = smol_llm.sync.chat(QUESTION, stop=stop)
        assert (choice.message.content, choice.finish_reason) == (wanted.text, "stop")


def test_several_samples(smol):
    options = {"n": 3, "temperature": 2, "max_tokens": 8}
    reply = smol.chat("Invent a word.", **options)
    assert len({choice.message.content for choice in reply.choices}) == 3
    chunks = smol.chat("Invent a word.", stream=True, **options)
    assert sorted(c.choices[0].index for c in chunks if c.choices[0].finish_reason) == [0, 1, 2]
    if smol.protocol == "tokenspeed":
        first, second = (smol.chat("Invent a word.", seed=1, **options) for _ in range(2))
        assert first.choices == second.choices


def test_a_schema_and_forced_calls(smol, smol_llm):
    text = smol.chat(QUESTION, response_format=AS_CITY).choices[0].message.content
    assert text == smol_llm.sync.chat(QUESTION, response_format=AS_CITY).text
    assert json.loads(text) == {"city": "Paris"}
    for choice in (NAMED, "required"):
        reply = smol.chat(QUESTION, tools=TOOLS, tool_choice=choice, max_tokens=100)
        function = reply.choices[0].message.tool_calls[0].function
        assert (function.name, json.loads(function.arguments)) == ("weather", {"city": "Paris"})


def test_responses_and_messages(smol, smol_llm):
    wanted = smol_llm.sync.chat(QUESTION).text
    assert (
        smol.openai.responses.create(model=MODEL, input=QUESTION, temperature=0).output_text
        == wanted
    )
    body = {"model": MODEL, "max_tokens": 30, "messages": [{"role": "user", "content": QUESTION}]}
    assert smol.http("/v1/messages", body)["content"][0]["text"] == wanted


def test_embeddings(smol, smol_llm):
    options = {"model": MODEL, "input": QUESTION, "encoding_format": "float"}
    if smol.protocol == "tokenspeed":
        with pytest.raises(openai.APIStatusError, match="501"):
            smol.openai.embeddings.create(**options)
        return
    found = smol.openai.embeddings.create(**options).data[0].embedding
    assert found == pytest.approx(smol_llm.sync.embed([QUESTION])[0].tolist(), abs=1e-5)


def test_a_bad_request_is_a_400_also_when_streamed(smol):
    with pytest.raises(openai.BadRequestError, match="regex"):
        smol.chat(QUESTION, stream=True, extra_body={"regex": "("})


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_ends_its_request(smol, smol_llm, stream):
    before = smol_llm.stats().generated_tokens
    with smol.abandoned_chat(QUESTION, stream=stream, max_tokens=4000, ignore_eos=True):
        wait_until(lambda: smol_llm.stats().generated_tokens > before + 2)
    assert_idle(smol_llm)
    assert smol_llm.stats().generated_tokens - before < 4000


@pytest.mark.parametrize("elsewhere", [False, True], ids=["same host", "another host"])
def test_a_custom_template_with_tools_gives_the_local_prompt(
    make_llm, protocol, elsewhere, monkeypatch
):
    llm = make_llm(SMOL, dtype="float32", chat_template=real_assets.template("qwen2_5"))
    server = llm.serve_grpc(0, protocol=protocol, served_name=MODEL)
    if elsewhere:
        shutil.rmtree(Client(server.port, protocol).ask("GetModelInfo").tokenizer_path)
    local = llm.sync.chat(HISTORY, tools=TOOLS, max_tokens=6)
    tap = Tap(llm, monkeypatch)
    with router([server]) as gateway:
        reply = gateway.chat(HISTORY, tools=TOOLS, max_tokens=6)
    assert llm.tokenizer.decode(tap.jobs[0].prompt) == llm.tokenizer.decode(local.prompt_token_ids)
    assert tap.jobs[0].prompt == local.prompt_token_ids
    assert reply.choices[0].message.content == local.text


def _has_sent_its_events(llm):
    listeners = llm._runtime.engine._call(lambda core: list(core.pool.listeners)).result()
    return [len(one.changes) for one in listeners if hasattr(one, "changes")] == [0]


def test_a_prefix_goes_where_it_is_cached_and_traffic_leaves_a_stopped_worker(make_llm, protocol):
    llms = [make_llm(SMOL, dtype="float32") for _ in range(2)]
    servers = [llm.serve_grpc(0, protocol=protocol, served_name=MODEL) for llm in llms]
    prefixes = [" ".join(map(str, random_prompt(60, seed))) for seed in range(2)]
    # Local calls fill the caches, so only the workers' events can tell the router about them.
    llms[0].sync.chat(prefixes[0], max_tokens=1)
    with router(servers, "--worker-warmup-secs", 0) as gateway:
        llms[1].sync.chat(prefixes[1], max_tokens=1)
        wait_until(lambda: all(map(_has_sent_its_events, llms)))
        time.sleep(5)  # The router does not tell when it has read them.
        for question, owner in enumerate([1, 1, 0, 0, 1, 0]):
            before = llms[owner].stats().cached_tokens
            gateway.chat(f"{prefixes[owner]} Question {question}?", max_tokens=1)
            assert llms[owner].stats().cached_tokens - before > 200
        servers[0].stop()
        before = llms[1].stats().generated_tokens
        for _ in range(3):
            gateway.chat(prefixes[0], max_tokens=1)
        assert llms[1].stats().generated_tokens == before + 3


def _tiny_with(folder, tokenizer, logits, ends, model_type, **config):
    sizes = {"vocab_size": logits, "hidden_size": 32, "max_position_embeddings": 2048}
    save_tiny(folder, model_type, tokenizer=tokenizer, eos_token_id=sorted(ends), **sizes, **config)
    return LLM(folder)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    vocabulary = real_assets.qwen_tokenizer(), real_assets.QWEN_LOGITS, real_assets.QWEN_END_IDS
    with _tiny_with(tmp_path_factory.mktemp("qwen"), *vocabulary, "qwen3", head_dim=16) as llm:
        yield llm


@pytest.fixture(scope="module")
def harmony_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harmony")
    ids = real_assets.HARMONY_LOGITS, real_assets.HARMONY_END_IDS
    experts = {"num_local_experts": 2, "num_experts_per_tok": 1, "intermediate_size": 32}
    _tiny_with(
        folder, real_assets.harmony_tokenizer(), *ids, "gpt_oss", head_dim=16, **experts
    ).close()
    return folder


def _answer(gateway, tap, script, messages=QUESTION, **options):
    tap.script = script
    return gateway.chat(messages, max_tokens=80, **options).choices[0].message


def _call(message):
    (call,) = message.tool_calls
    return call.function.name, json.loads(call.function.arguments)


def test_qwen3_round_trips(qwen, protocol, monkeypatch):
    tap, thought = Tap(qwen, monkeypatch), "<think>\nIt is Paris.\n</think>\n\n"
    server = qwen.serve_grpc(0, protocol=protocol, served_name=MODEL, reasoning_parser=True)
    parsers = ["--tool-call-parser", "qwen", "--reasoning-parser", "qwen3"]
    with server, router([server], *parsers) as gateway:
        call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'
        message = _answer(gateway, tap, f"{thought}{call}<|im_end|>", HISTORY, tools=TOOLS)
        assert tap.jobs[-1].prompt == qwen.tokenize_chat(HISTORY, tools=TOOLS)
        assert message.reasoning_content.strip() == "It is Paris."
        assert _call(message) == ("weather", {"city": "Rome"})

        # The model would write a city that the schema forbids.
        script = thought + '{"city":"Oslo"}<|im_end|>'
        message = _answer(gateway, tap, script, response_format=AS_CITY)
        assert message.reasoning_content.strip() == "It is Paris."
        assert json.loads(message.content)["city"] in ("Paris", "Rome")
        message = _answer(gateway, tap, script, tools=TOOLS, tool_choice=NAMED)
        assert message.reasoning_content.strip() == "It is Paris."
        assert _call(message)[1]["city"] in ("Paris", "Rome")

        no_thinking = {"chat_template_kwargs": {"enable_thinking": False}}
        message = _answer(gateway, tap, script, response_format=AS_CITY, extra_body=no_thinking)
        assert tap.jobs[-1].prompt == qwen.tokenize_chat(QUESTION, thinking=False)
        assert json.loads(message.content)["city"] in ("Paris", "Rome")


@pytest.mark.parametrize("flags", [(), ("--reasoning-parser", "qwen3")], ids=["none", "a parser"])
def test_constraints_hold_when_the_worker_is_not_told_of_a_parser(
    qwen, protocol, flags, monkeypatch
):
    tap, script = Tap(qwen, monkeypatch), "<think>\nIt is Paris.\n</think>\n\nYes<|im_end|>"
    server = qwen.serve_grpc(0, protocol=protocol, served_name=MODEL)
    with server, router([server], *flags) as gateway:
        message = _answer(gateway, tap, script, response_format=AS_CITY)
        assert tap.jobs[-1].prompt == qwen.tokenize_chat(QUESTION)
        assert json.loads(message.content)["city"] in ("Paris", "Rome")
        message = _answer(gateway, tap, script, tools=TOOLS, tool_choice=NAMED)
        assert _call(message)[1]["city"] in ("Paris", "Rome")
        regex = {"extra_body": {"regex": "Yes|No"}}
        assert _answer(gateway, tap, script, **regex).content in ("Yes", "No")
        chunks = gateway.chat(QUESTION, stream=True, **regex)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) in ("Yes", "No")
        free = _answer(gateway, tap, script)
        if flags:
            assert (free.reasoning_content.strip(), free.content.strip()) == ("It is Paris.", "Yes")
        else:
            assert free.content == script.removesuffix("<|im_end|>")


def test_a_prompt_that_opens_the_reasoning_where_the_router_has_no_parser(qwen, make_llm):
    template = real_assets.template("qwen3_thinking_2507")
    llm = make_llm(qwen._runtime.info.name, chat_template=template)
    with router([llm.serve_grpc(0, served_name=MODEL, reasoning_parser=False)]) as gateway:
        reply = gateway.chat(QUESTION, response_format=AS_CITY, max_tokens=40)
    assert json.loads(reply.choices[0].message.content)["city"] in ("Paris", "Rome")


@pytest.mark.parametrize("parser", [None, False])
def test_a_prompt_that_opens_the_reasoning_needs_word_of_the_parser(qwen, make_llm, parser, caplog):
    template = real_assets.template("qwen3_thinking_2507")
    llm = make_llm(qwen._runtime.info.name, chat_template=template)
    with llm.serve_grpc(0, served_name=MODEL, reasoning_parser=parser):
        assert ("--no-reasoning-parser" in caplog.text) == (parser is None)


def test_harmony_round_trips(make_llm, harmony_folder, protocol, monkeypatch):
    llm = make_llm(harmony_folder, backend="reference")
    tap = Tap(llm, monkeypatch)
    thought = "<|channel|>analysis<|message|>It is Paris.<|end|><|start|>assistant<|channel|>"
    call = 'commentary to=functions.weather<|constrain|>json<|message|>{"city":"Rome"}<|call|>'
    with router([llm.serve_grpc(0, protocol=protocol, served_name=MODEL)], harmony=True) as gateway:
        message = _answer(gateway, tap, f"{thought}final<|message|>Paris.<|return|>")
        assert (message.reasoning_content, message.content) == ("It is Paris.", "Paris.")
        # The router words Harmony's system and developer messages in its own way.
        asked = f"<|start|>user<|message|>{QUESTION}<|end|><|start|>assistant"
        assert llm.tokenizer.decode(tap.jobs[-1].prompt).endswith(asked)
        for choice in ("auto", "required", NAMED):
            message = _answer(
                gateway, tap, thought + call, HISTORY, tools=TOOLS, tool_choice=choice
            )
            assert _call(message) == ("weather", {"city": "Rome"})
            assert message.reasoning_content == "It is Paris."
        script = thought + 'final<|constrain|>json<|message|>{"city":"Oslo"}<|return|>'
        message = _answer(gateway, tap, script, response_format=AS_CITY)
        assert message.reasoning_content == "It is Paris."
        assert json.loads(message.content)["city"] in ("Paris", "Rome")


def test_no_end_token_of_harmony_shows_as_text(make_llm, harmony_folder, protocol, monkeypatch):
    llm = make_llm(harmony_folder, backend="reference")
    tap, answer = Tap(llm, monkeypatch), '{"city":"Rome"}'
    call = f"<|channel|>commentary to=functions.weather<|constrain|>json<|message|>{answer}"
    with router([llm.serve_grpc(0, protocol=protocol, served_name=MODEL)], harmony=True) as gateway:
        for end in ("<|return|>", "<|call|>", "<|endoftext|>"):
            script = f"<|channel|>final<|constrain|>json<|message|>{answer}{end}"
            for options in ({"logprobs": True}, {"response_format": AS_CITY}):
                assert _answer(gateway, tap, script, **options).content == answer
                chunks = list(gateway.chat(QUESTION, stream=True, **options))
                assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer
                assert chunks[-1].choices[0].finish_reason == "stop"
            message = _answer(gateway, tap, call + end, tools=TOOLS)
            assert _call(message) == ("weather", {"city": "Rome"})


def test_another_client_gets_harmonys_end_tokens_as_sampled(make_llm, harmony_folder):
    llm = make_llm(harmony_folder, backend="reference")
    ends = llm.tokenizer.convert_tokens_to_ids(["<|return|>", "<|call|>", "<|endoftext|>"])
    with llm.serve_grpc(0) as server:
        client = Client(server.port)
        for named, end in itertools.product(([], ends[:1], ends[1:2]), ends):
            options = {"stop_token_ids": named, "ignore_eos": False, "logit_bias": {str(end): 100}}
            assert list(client.complete([1, 2], **options).output_ids) == [end]
        client.channel.close()


def test_the_router_leaves_harmony_off_when_the_engine_does(make_llm, harmony_folder, monkeypatch):
    template = "{% for m in messages %}Asked: {{ m.content }}{% endfor %}"
    llm = make_llm(
        harmony_folder, backend="reference", chat_format="template", chat_template=template
    )
    tap = Tap(llm, monkeypatch)
    with router([llm.serve_grpc(0, served_name=MODEL)]) as gateway:
        assert _answer(gateway, tap, "Paris.<|return|>").content == "Paris."
    assert tap.jobs[0].prompt == llm.tokenize_chat(QUESTION)
