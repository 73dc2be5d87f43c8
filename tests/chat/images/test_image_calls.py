"""Images through every call of an `LLM`, with transformers as the oracle."""

import asyncio
import base64
import gc
import io
import pickle
import re
import subprocess
import sys
import threading
import weakref
from typing import Literal

import openai
import pandas as pd
import pydantic
import pytest
import torch
from PIL import Image
from transformers import AutoModelForSequenceClassification

from inproc_llm import LLM, EngineClosedError, InvalidRequestError, Request, to_records
from inproc_llm.chat import limits
from inproc_llm.chat.images import reader
from tests.batch.test_checkpoint_rows import run
from tests.chat.seeing import image, saved, text, user
from tests.conftest import assert_idle, wait_until
from tests.openai_api.support import chat_both_ways, respond_both_ways
from tests.tiny_vision import oracle_image_logprobs, oracle_inputs, picture, save_tiny_vision

A, B = picture(1), picture(2)
# transformers would take a placeholder in a reply for an image's.
BYTES = list(range(256))
GREEDY = {"max_tokens": 6, "allowed_token_ids": BYTES}


def ask(source, question="What is it?"):
    return [user(image(source), text(question))]


def data_url(source):
    return "data:image/png;base64," + base64.b64encode(saved(source)).decode()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("seeing")


@pytest.fixture(scope="module")
def oracle(folder):
    return save_tiny_vision(folder, "qwen3_vl", max_position_embeddings=2048)


@pytest.fixture(scope="module")
def shared_llm(folder, oracle):
    with LLM(folder, device="cpu", speculate=None) as llm:
        yield llm


@pytest.fixture
def llm(shared_llm):
    yield shared_llm
    assert_idle(shared_llm)


@pytest.fixture(scope="module")
def assert_answers(folder, oracle):
    def check(messages, reply):
        inputs = oracle_inputs(folder, messages)
        assert reply.prompt_token_ids == inputs["input_ids"][0].tolist()
        logprobs = oracle_image_logprobs(oracle, inputs, reply.token_ids)
        best = logprobs[len(reply.prompt_token_ids) - 1 : -1, BYTES].argmax(-1)
        assert reply.token_ids == best.tolist()

    return check


def test_chat_streams_and_a_next_turn_see_the_image(llm, assert_answers):
    async def streamed():
        stream = llm.chat_stream(ask(saved(B)), **GREEDY)
        assert "".join([delta.text async for delta in stream]) == stream.reply.text
        return stream.reply

    first, second = llm.sync.chat(ask(A), **GREEDY), asyncio.run(streamed())
    assert_answers(ask(A), first)
    assert_answers(ask(B), second)
    assert first.prompt_token_ids == second.prompt_token_ids == llm.tokenize_chat(ask(B))
    assert first.token_ids != second.token_ids
    blocking = llm.sync.chat_stream(ask(data_url(A)), **GREEDY)
    assert [token for delta in blocking for token in delta.token_ids] == first.token_ids
    later = llm.sync.chat([*pickle.loads(pickle.dumps(first)).messages, *ask(B)], **GREEDY)
    assert_answers([*ask(A), first.message, *ask(B)], later)


def test_a_call_keeps_the_image_as_it_was_when_it_was_made(llm, assert_answers):
    canvas = A.copy()
    calls = [llm.chat(ask(canvas), **GREEDY), llm.chat_batch([ask(canvas)] * 2, **GREEDY)]
    row = Request(ask(canvas))
    canvas.paste(B)
    alone, batch = map(asyncio.run, calls)
    for reply in (alone, *batch, *llm.sync.chat_batch([row], **GREEDY)):
        assert_answers(ask(A), reply)


def test_truncation_drops_an_image_whole(llm):
    whole = llm.tokenize_chat(ask(A))
    after = whole[whole.index(llm.tokenizer.convert_tokens_to_ids("<|vision_end|>")) + 1 :]
    reply = llm.sync.chat(ask(A), truncate_prompt_tokens=len(after) + 3, **GREEDY)
    assert reply.prompt_token_ids == after
    assert reply.token_ids == llm.sync.generate(after, **GREEDY).token_ids


def test_a_schema_binds_an_answer_about_an_image(llm, folder, oracle):
    class Seen(pydantic.BaseModel):
        shape: Literal["blot", "line"]

    reply = llm.sync.chat(ask(A), response_format=Seen, logprobs=0)
    assert isinstance(reply.parsed, Seen)
    logprobs = oracle_image_logprobs(oracle, oracle_inputs(folder, ask(A)), reply.token_ids)
    rows = logprobs[len(reply.prompt_token_ids) - 1 :]
    expected = rows[range(len(reply.token_ids)), reply.token_ids]
    assert [entry.logprob for entry in reply.logprobs] == pytest.approx(expected.tolist(), abs=1e-3)


def test_bad_rows_of_a_table_fail_alone(llm, assert_answers, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMAGE_PIXELS", 100_000)
    A.save(tmp_path / "a.png")
    bad = {
        "is damaged": ask(saved(B)[:-100]),
        "No such file": ask(tmp_path / "b.png"),
        "fetch_images=True": ask(str(tmp_path / "a.png")),
        "400 by 400 pixels": ask(saved(Image.new("1", (400, 400)))),
        "cannot take an image of 1 by 900": ask(Image.new("RGB", (1, 900))),
        "limit of 100 images": [user(*[image(A)] * 101)],
        "type 'video_url'": [user({"type": "video_url", "video_url": {"url": "a.mp4"}})],
        "type 'audio'": [user({"type": "audio", "audio": b"RIFF"})],
        "not of type float": ask(float("nan")),
    }
    column = pd.Series([ask(tmp_path / "a.png"), *bad.values(), ask(B)])
    first, *errors, last = llm.sync.chat_batch(column, return_exceptions=True, **GREEDY)
    assert_answers(ask(A), first)
    assert_answers(ask(B), last)
    for message, error in zip(bad, errors, strict=True):
        assert type(error) is InvalidRequestError and message in str(error)
    assert to_records([first, *errors], plain=True)[0]["text"] == first.text
    with pytest.raises(InvalidRequestError, match=r"Row 1: The image in messages\[0\]"):
        llm.sync.chat_batch(column[:2], **GREEDY)


def test_a_reward_model_sees_the_image(make_llm, tmp_path):
    save_tiny_vision(tmp_path, "gemma3")
    torch.manual_seed(0)
    judge = AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=2).eval()
    judge.save_pretrained(tmp_path)
    llm, expected = make_llm(tmp_path), []
    opening = len(llm.tokenizer.encode("<|im_start|>assistant\n", add_special_tokens=False))
    for source in (A, B):
        inputs = oracle_inputs(tmp_path, ask(source))
        inputs |= {name: inputs[name][:, :-opening] for name in ("input_ids", "token_type_ids")}
        expected.append(judge(**inputs).logits.detach())
    found = llm.sync.classify([ask(A), ask(B)])
    torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(*found, atol=1e-3)


def test_calls_that_take_no_images_say_so(llm, tiny_llm):
    calls = [
        (lambda: tiny_llm.sync.chat(ask(A)), r"is an image\. .* is a language model only"),
        (lambda: llm.sync.embed([ask(A)]), "no images"),
        (lambda: llm.sync.score(ask(A), ["a"]), "no images"),
        (lambda: llm.sync.generate({"prompt": "a", "multi_modal_data": {"image": A}}), "`chat`"),
    ]
    for call, message in calls:
        with pytest.raises(InvalidRequestError, match=message):
            call()


def test_a_checkpoint_knows_the_pixels_and_not_their_file(llm, tmp_path):
    path, file = tmp_path / "run.jsonl", tmp_path / "a.png"
    A.save(file)
    first, ran = run(llm, path, [ask(file), ask(B), "Text."])
    assert ran == 3
    assert run(llm, path, [ask(file), ask(B), "Text."]) == (first, 0)
    assert run(llm, path, [ask(saved(A, "WEBP", lossless=True)), ask(data_url(B))])[1] == 0
    B.save(file)
    [changed, *_], ran = run(llm, path, [ask(file), ask(B), "Text."])
    assert (changed.token_ids, ran) == (first[1].token_ids, 1)
    assert [run(llm, path, [[user(*map(image, two))]])[1] for two in ((A, B), (B, A))] == [1, 1]


def test_another_tower_or_processor_runs_only_the_rows_with_images_again(
    llm, folder, oracle, make_llm, tmp_path
):
    path, rows = tmp_path / "run.jsonl", ["Text.", ask(A)]
    first, _ = run(llm, path, rows)
    other = make_llm(folder, fetch_images=True)
    assert run(other, path, rows) == (first, 0)
    name, weight = next((n, w) for n, w in oracle.state_dict().items() if "merger.linear" in n)
    other.sync.update_weights({name: -weight})
    darker = make_llm(folder, mm_processor_kwargs={"image_mean": [0.9] * 3})
    for changed in (other, darker):
        [plain, seen], ran = run(changed, path, rows)
        assert (plain, ran) == (first[0], 1)
        assert seen.prompt_token_ids == first[1].prompt_token_ids


def test_a_batch_reads_few_pillow_images_ahead(llm, monkeypatch):
    read, taken, opened = reader.ImageReader.read, [], threading.Event()
    monkeypatch.setattr(reader.ImageReader, "read", lambda *given: opened.wait(60) and read(*given))

    async def main():
        rows = (taken.append(row) or ask(A) for row in range(40))
        batch = asyncio.create_task(llm.chat_batch(rows, max_tokens=1))
        for _ in range(200):
            await asyncio.sleep(0)
        held = len(taken)
        opened.set()
        return held, len(await batch)

    assert asyncio.run(main()) == (32, 40)


def test_files_that_are_slow_to_come_hold_up_no_other_call(llm, monkeypatch):
    read, arrived, waiting = reader.read_file, threading.Event(), []

    def slowly(source, **options):
        if source == data_url(B):
            waiting.append(source)
            arrived.wait(60)
        return read(source, **options)

    async def main():
        batch = asyncio.create_task(llm.chat_batch([ask(data_url(B))] * 32, max_tokens=1))
        try:
            await asyncio.to_thread(wait_until, lambda: len(waiting) == 32, 10)
            await llm.chat(ask(saved(A)), max_tokens=1)
            assert not batch.done()
        finally:
            arrived.set()
            await batch

    monkeypatch.setattr(reader, "read_file", slowly)
    asyncio.run(main())


def test_a_tool_shows_its_images_to_the_model(llm, tmp_path):
    def look():
        return next(values)

    A.save(tmp_path / "a.png")
    cases = [
        (A, []),
        ({"plot": A, "n": 2}, ['{"plot":"image 1","n":2}']),
        ([text("Here \ud800"), image(tmp_path / "a.png")], ["Here \\ud800"]),
        ([{"type": "image_url", "image_url": {"url": data_url(A)}}], []),
    ]
    values = (value for value, _ in cases)
    for _, texts in cases:
        reply = llm.sync.run_tools("Go.", [look], tool_choice=look, max_tokens=80)
        *start, result, _ = reply.messages
        assert result["role"] == "tool"
        assert [part["text"] for part in result["content"] if "text" in part] == texts
        by_hand = [*start, result | {"content": [*map(text, texts), image(A)]}]
        expected = llm.sync.chat(by_hand, tools=[look], max_tokens=80)
        assert reply.prompt_token_ids == expected.prompt_token_ids
        assert reply.token_ids == expected.token_ids


def test_the_openai_client_takes_images(llm):
    expected = llm.sync.chat(ask(A), **GREEDY)
    extra = {"extra_body": {"allowed_token_ids": BYTES, "max_tokens": 6}}
    with llm.sync.openai_client() as client:
        part = {"type": "image_url", "image_url": {"url": data_url(A), "detail": "auto"}}
        completion, _ = chat_both_ways(client, messages=[user(part, text("What is it?"))], **extra)
        assert completion["choices"][0]["message"]["content"] == expected.text

        part = {"type": "input_image", "image_url": data_url(A), "detail": "auto"}
        question = {"type": "input_text", "text": "What is it?"}
        response, _ = respond_both_ways(client, input=[user(part, question)], **extra)
        assert response["output"][0]["content"][0]["text"] == expected.text
        assert response["usage"]["input_tokens"] == expected.usage.prompt_tokens

        function = {"name": "look", "arguments": "{}"}
        items = [
            user(question),
            {"type": "function_call", "call_id": "a", **function},
            {"type": "function_call_output", "call_id": "a", "output": [part]},
        ]
        messages = [
            user(question),
            {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]},
            {"role": "tool", "tool_call_id": "a", "content": [image(A)]},
        ]
        response = client.responses.create(model="default", input=items, **extra)
        assert response.output_text == llm.sync.chat(messages, **GREEDY).text

        for bad, message in [
            (part | {"image_url": data_url(A)[:-200]}, "is damaged"),
            (part | {"image_url": "a.png"}, "fetch_images=True"),
            ({"type": "input_image", "file_id": "file-1"}, "'file_id'"),
            ({"type": "input_file", "file_data": "AAAA"}, "'input_file'"),
        ]:
            with pytest.raises(openai.BadRequestError, match=message):
                client.responses.create(model="default", input=[user(bad)], stream=True)


def shown_colours(html):
    files = re.findall(r'<img src="data:image/jpeg;base64,([^"]+)"', html)
    thumbnails = [Image.open(io.BytesIO(base64.b64decode(file))) for file in files]
    assert all(max(one.size) <= 128 for one in thumbnails)
    return [round(one.getpixel((0, 0))[0] / 30) for one in thumbnails]


def test_a_notebook_shows_small_thumbnails_and_reads_no_file_for_them(llm, tmp_path):
    reds = [Image.new("RGB", (300, 20), (30 * level, 0, 0)) for level in range(8)]
    reds[1].save(tmp_path / "a.png")
    rows = [ask(tmp_path / "a.png"), "Text.", ask(b""), [user(*map(image, reds))]]
    replies = llm.sync.chat_batch(rows, max_tokens=1, return_exceptions=True)
    (tmp_path / "a.png").unlink()
    assert shown_colours(replies[0]._repr_html_()) == [1]
    assert shown_colours(replies[1]._repr_html_()) == []
    assert "and 2 before these" in replies[3]._repr_html_()
    assert shown_colours(replies._repr_html_()) == [1, 2, 3, 4, 5, 6, 7]
    assert "images" not in llm.sync.chat_batch(["Text."], max_tokens=1)._repr_html_()


def test_closing_ends_the_threads_and_results_do_not_hold_the_model(folder, oracle):
    def reading():
        return {one for one in threading.enumerate() if one.name.startswith("inproc-llm-image")}

    before, llm = reading(), LLM(folder, device="cpu")
    gc.disable()
    try:
        kept = llm.sync.chat_batch([ask(A), ask(b"")], max_tokens=1, return_exceptions=True)
        with pytest.raises(InvalidRequestError):
            llm.sync.chat(ask(b""))
        own, alive = reading() - before, [weakref.ref(llm), weakref.ref(llm._runtime)]
        llm.close()
        wait_until(lambda: not any(thread.is_alive() for thread in own), 10)
        with pytest.raises(EngineClosedError):
            llm.sync.chat(ask(A))
        del llm
        assert own and kept and [ref() for ref in alive] == [None, None]
    finally:
        gc.enable()


@pytest.mark.slow
def test_text_needs_no_pillow_and_images_no_torchvision(folder, oracle):
    script = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[3:]))
from inproc_llm import LLM, InvalidRequestError
llm = LLM(sys.argv[1], device="cpu")
print(llm.sync.chat("Hi", max_tokens=2).finish_reason)
parts = [{"type": "image", "image": sys.argv[2]}]
try:
    llm.sync.chat([{"role": "user", "content": parts}], max_tokens=1)
    print(llm.stats().images_encoded)
except InvalidRequestError as error:
    print(error)
"""
    for missing, expected in (("PIL", "inproc-llm[images]"), ("httpx", "1")):
        command = [sys.executable, "-c", script, folder, data_url(A), "torchvision", missing]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.stdout.startswith("length\n") and expected in done.stdout, done.stderr
