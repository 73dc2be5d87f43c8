"""The chat layer through the real engine and `llm.chat`."""

import asyncio
import contextlib
import json
import re
import subprocess
import sys
import threading
from pathlib import Path

import jsonschema
import pytest
from huggingface_hub import try_to_load_from_cache
from openai.types.chat import ChatCompletion

from inproc_llm import LLM, ContextLengthError
from inproc_llm.chat.processor import ChatProcessor
from tests.chat import real_assets
from tests.chat.output.test_guide import POINT, RICH, Home
from tests.chat.outputs import CALLS, FAMILIES
from tests.chat.support import TOOLS, function, small_chat
from tests.tiny import SMOL, random_model, scripted

EXAMPLES = Path(__file__).parents[2] / "examples"


def tiny_llm(tokenizer, width, model_type="llama", **settings):
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "max_position_embeddings": 8192}
    model = random_model(model_type, vocab_size=width, eos_token_id=tokenizer.eos_token_id, **sizes)
    return LLM(model, tokenizer=tokenizer, **settings)


def urged(token_ids):
    """Like `scripted`, but what a grammar forbids stays forbidden, and the script may run out."""

    def processor(output_ids, logits):
        logits = logits.clone()
        if len(output_ids) < len(token_ids):
            logits[token_ids[len(output_ids)]] += 1000
        return logits

    return [processor]


def calls_of(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


def streamed(llm, messages, **options):
    async def main():
        stream = llm.chat_stream(messages, **options)
        return [delta async for delta in stream], stream.reply

    deltas, reply = asyncio.run(main())
    assert "".join(delta.text for delta in deltas) == reply.text
    assert "".join(delta.reasoning for delta in deltas) == (reply.reasoning or "")
    assert [call for delta in deltas for call in delta.tool_calls] == reply.tool_calls
    return deltas, reply


@pytest.mark.parametrize("name", FAMILIES)
def test_every_format_makes_a_call_and_then_answers(name):
    family, chat = FAMILIES[name], small_chat(name)
    options = {"tools": TOOLS, "max_tokens": 300, **dict(family.options)}
    guide = chat.prompt(**options).new_guide()
    script = [*chat.write(guide, family.thought + family.one_call), chat.end]
    with tiny_llm(chat.tokenizer, chat.width) as llm:
        deltas, reply = streamed(llm, "Dim it.", logits_processors=urged(script), **options)
        assert (reply.text, calls_of(reply), reply.finish_reason) == ("", CALLS[:1], "tool_calls")
        assert reply.reasoning == ("Six twos." if family.thought else None)
        previewed = "".join(part.arguments for d in deltas for part in d.tool_call_fragments)
        assert json.loads(previewed) == CALLS[0][1]
        assert reply.prompt_token_ids == llm.tokenize_chat("Dim it.", **options)
        ChatCompletion.model_validate(reply.to_openai())

        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Dimmed."}
        messages = [*reply.messages, result]
        prompt = chat.rendered(messages, **options)
        assert "hall" in prompt and "Dimmed." in prompt
        opened = prompt.rstrip().endswith(("<think>", "thought"))
        closing = family.thought.split("twos.")[-1] * opened
        script = [*chat.ids(closing + family.answer.format("It is dim.")), chat.end]
        _, reply = streamed(llm, messages, logits_processors=urged(script), **options)
        assert (reply.text, reply.tool_calls, reply.finish_reason) == ("It is dim.", [], "stop")


def test_harmony_on_its_real_vocabulary():
    tokenizer, family = real_assets.harmony_tokenizer(), FAMILIES["gptoss"]
    with tiny_llm(tokenizer, real_assets.HARMONY_LOGITS, chat_format="harmony") as llm:
        script = tokenizer.encode(family.thought + family.one_call)
        _, reply = streamed(llm, "Dim it.", tools=TOOLS, logits_processors=urged(script))
        assert (reply.reasoning, calls_of(reply)) == ("Six twos.", CALLS[:1])
        assert reply.token_ids == script
        reply = llm.sync.chat(
            "Pick.",
            one_of=["red", "blue"],
            max_thinking_tokens=3,
            logits_processors=urged(tokenizer.encode("<|channel|>analysis<|message|>")),
        )
        assert reply.text in ("red", "blue") and reply.usage.reasoning_tokens == 3


@pytest.fixture(scope="module")
def qwen():
    with tiny_llm(real_assets.qwen_tokenizer(), real_assets.QWEN_LOGITS, "qwen3") as llm:
        yield llm


def test_qwen_thinks_freely_and_then_keeps_the_schema(qwen):
    opening = urged(qwen.tokenizer.encode("<think>\n"))
    options = {"max_thinking_tokens": 5, "logits_processors": opening, "max_tokens": 80}
    reply = qwen.sync.chat("Hi", response_format=Home, temperature=1, seed=0, n=3, **options)
    assert reply.usage.reasoning_tokens == 15
    for choice in reply.choices:
        assert choice.reasoning and isinstance(choice.parsed, Home)
    cut = qwen.sync.chat("Hi", response_format=Home, thinking=False, max_tokens=3)
    assert (cut.parsed, cut.finish_reason, cut.reasoning) == (None, "length", None)


def test_qwen_is_forced_to_a_valid_call(qwen):
    tool = function("pick", ["colour"], colour={"enum": ["red", "blue"]}, loud={"type": "boolean"})
    options = {"tools": [*TOOLS, tool], "tool_choice": "pick", "thinking": False}
    for choice in qwen.sync.chat("Hi", temperature=1, seed=0, n=3, **options).choices:
        [call] = choice.tool_calls
        jsonschema.validate(call.arguments, tool["function"]["parameters"])
        assert choice.token_ids[0] == 151_657 and choice.text == ""


def test_qwens_unflagged_markers(qwen):
    tokenizer, family = qwen.tokenizer, FAMILIES["qwen3"]
    typed = "<think></think><tool_call><|im_end|>"
    ids = qwen.tokenize_chat(typed)
    assert [token for token in ids if token >= 151_643] == [151_644, 151_645, 151_644]
    assert typed in tokenizer.decode(ids)
    script = tokenizer.encode(f"{family.thought}{family.two_calls}<|im_end|>")
    _, reply = streamed(qwen, "Hi", tools=TOOLS, logits_processors=urged(script))
    assert (reply.reasoning, reply.text, calls_of(reply)) == ("Six twos.", "", CALLS)
    assert reply.token_ids == script
    assert qwen.sync.chat("Hi", one_of=[typed], thinking=False).text == typed


def test_qwens_spare_logits_are_no_text_and_never_meet_a_constraint(qwen):
    spare = real_assets.QWEN_LOGITS - 1
    assert qwen.sync.chat("Hi", max_tokens=2, logits_processors=[scripted([spare])]).text == ""
    bound = qwen.sync.chat("Hi", regex=".{1,3}", thinking=False, logit_bias={spare: 100})
    assert spare not in bound.token_ids and 1 <= len(bound.text) <= 3


def test_a_call_cut_off_by_max_tokens_is_text(qwen):
    script = qwen.tokenizer.encode(FAMILIES["qwen3"].one_call)
    options = {"max_tokens": len(script) - 4, "logits_processors": urged(script)}
    _, reply = streamed(qwen, "Hi", tools=TOOLS, **options)
    assert (reply.tool_calls, reply.finish_reason) == ([], "length")
    assert reply.text == qwen.tokenizer.decode(script[:-4])


def test_constrained_and_free_requests_share_a_batch(make_llm):
    llm = make_llm()
    requests = [{}, {"regex": "[ab]{5}"}, {"one_of": ["x", "yy"]}, {"response_format": Home}, {}]

    async def together():
        calls = (llm.generate("Hi", max_tokens=60, **options) for options in requests)
        return await asyncio.gather(*calls)

    replies = asyncio.run(together())
    alone = [llm.sync.generate("Hi", max_tokens=60, **options) for options in requests]
    assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in alone]
    assert re.fullmatch("[ab]{5}", replies[1].text) and isinstance(replies[3].parsed, Home)


def test_a_generator_as_an_option_serves_every_row_of_a_batch(make_llm):
    def ping(): ...

    llm = make_llm()
    replies = llm.sync.chat_batch(["a", "b"], tools=iter([ping]), tool_choice=ping, max_tokens=1)
    expected = [llm.tokenize_chat(text, tools=[ping]) for text in "ab"]
    assert [reply.prompt_token_ids for reply in replies] == expected


def test_what_may_be_slow_is_encoded_off_the_event_loop(make_llm, monkeypatch):
    llm, threads, encode = make_llm(), [], ChatProcessor.encode_chat

    def recording(*arguments):
        threads.append(threading.current_thread())
        return encode(*arguments)

    def on_the_loop(messages="Hi", **options):
        with contextlib.suppress(ContextLengthError):
            asyncio.run(llm.chat(messages, max_tokens=1, **options))
        return threads.pop() is threading.current_thread()

    monkeypatch.setattr(ChatProcessor, "encode_chat", recording)
    assert on_the_loop(temperature=0.5)
    assert not on_the_loop(regex="a")
    assert not on_the_loop(thinking=False)
    assert not on_the_loop(max_thinking_tokens=1)
    assert not on_the_loop(chat_template="{{ messages[0].content }}")
    assert not on_the_loop([{"role": "assistant", "content": "", "reasoning": "a" * 10_000}])
    monkeypatch.setattr(llm._runtime.chat_processor, "format_name", "harmony")
    assert not on_the_loop()


SCHEMAS = [
    POINT,
    Home.model_json_schema(),
    RICH["function"]["parameters"],
    {"type": "array", "items": {"type": "string", "maxLength": 12}, "minItems": 2, "maxItems": 3},
    {"type": "object", "additionalProperties": {"type": "boolean"}, "maxProperties": 2},
    {"allOf": [{"type": "string", "pattern": "^[a-z]+$"}, {"maxLength": 6}]},
    {"anyOf": [{"type": "number", "minimum": 0.5, "maximum": 2}, {"const": 'é\n"😀'}]},
    {"type": "array", "prefixItems": [{"type": "null"}, POINT], "items": False, "minItems": 2},
]


@pytest.mark.parametrize("samples", [1, pytest.param(8, marks=pytest.mark.slow)])
def test_every_finished_sample_of_the_real_smollm2_is_valid(smol_llm, samples):
    async def main():
        options = {"temperature": 1.0, "n": samples, "max_tokens": 40 if samples == 1 else 150}
        return await asyncio.gather(
            *(
                smol_llm.chat("Invent some JSON.", response_format=schema, seed=seed, **options)
                for seed, schema in enumerate(SCHEMAS)
            )
        )

    finished = 0
    for schema, reply in zip(SCHEMAS, asyncio.run(main()), strict=True):
        for choice in reply.choices:
            if choice.finish_reason == "stop":
                finished += 1
                jsonschema.validate(json.loads(choice.text), schema)
                assert choice.parsed == json.loads(choice.text)
    assert finished >= 0.6 * samples * len(SCHEMAS)


def run_example(name, model):
    if model != SMOL and not try_to_load_from_cache(model, "model.safetensors"):
        pytest.skip(f"{model} is large and not downloaded: run examples/{name} once")
    command = [sys.executable, str(EXAMPLES / name), model]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()


@pytest.mark.slow
def test_the_tools_example_completes_a_real_loop(same_text_everywhere):
    _, call, result, answer = run_example("tools.py", SMOL.replace("135M", "1.7B"))[:4]
    assert call == 'assistant: count_stock({"item": "bolts"})'
    assert result == "tool: 1742"
    assert answer.startswith("assistant: ") and "1742" in answer.replace(",", "")


@pytest.mark.slow
def test_the_structured_example(same_text_everywhere):
    person, mood, year = run_example("structured.py", SMOL.replace("135M", "360M"))
    assert person == "Person(name='Mira', age=34, city='Lisbon')"
    assert mood in ("positive", "negative") and len(year) == 4


@pytest.mark.slow
def test_the_structured_example_keeps_its_shapes_on_the_smallest_model():
    person, mood, year = run_example("structured.py", SMOL)
    assert re.fullmatch(r"Person\(name=.*, age=\d+, city=.*\)", person)
    assert mood in ("positive", "negative") and year.isdecimal()
