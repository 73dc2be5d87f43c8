"""One worker that is sent images, on a tiny Qwen3-VL."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch

from inproc_llm.rpc import images
from tests.adapters import save_adapter
from tests.rpc.client import completions, fails_with, held
from tests.rpc.pictures import TOKENS, tensor
from tests.rpc.test_reports import Mirror
from tests.tiny import random_prompt
from tests.tiny_vision import IMAGE_TOKEN


@pytest.fixture
def worker(connect, make_llm, seeing, protocol):
    return connect(make_llm(seeing.folder), protocol)


def test_images_of_one_size_get_their_own_answers_and_prefixes(worker, seeing):
    first, other = seeing.question(1, 2), seeing.question(1, 4)
    assert first.ids == other.ids and first.answer != other.answer
    # Not even a router that calls two images by one name can make them pass for each other.
    sent = other.mm_inputs(worker.protocol)
    for item in sent.get("items", ()):
        item["content_hash"] = first.mm_inputs("tokenspeed")["items"][1]["content_hash"]
    replies = [first.ask(worker), other.ask(worker, mm_inputs=sent), first.ask(worker)]
    assert [reply.output_ids for reply in replies] == [first.answer, other.answer, first.answer]
    assert [reply.cached_tokens for reply in replies] == [0, 0, len(first.ids) // 16 * 16]
    assert worker.llm.stats().images_encoded == 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_pixels_may_be_narrower(connect, make_llm, seeing, dtype):
    worker, question = connect(make_llm(seeing.folder), "tokenspeed"), seeing.question(1)
    narrow = question.mm_inputs("tokenspeed", dtype=dtype)
    wide = question.mm_inputs("tokenspeed")
    wide["items"][0]["encoder_input"] = tensor(question.inputs["pixel_values"].to(dtype).float())
    replies = [question.ask(worker, mm_inputs=sent, return_logprob=True) for sent in (narrow, wide)]
    first, second = (list(reply.output_logprobs.token_logprobs) for reply in replies)
    assert first == pytest.approx(second, abs=1e-4)


def test_an_embedding_sees_its_image(connect, make_llm, seeing):
    worker, question = connect(make_llm(seeing.folder)), seeing.question(2)
    fields = {"tokenized": {"input_ids": question.ids}, "mm_inputs": question.mm_inputs("sglang")}
    with torch.no_grad():
        state = seeing.model.model(**question.inputs).last_hidden_state[0, -1]
    found = torch.tensor(worker.ask("Embed", **fields).embedding)
    torch.testing.assert_close(found, state / state.norm(), atol=1e-4, rtol=0)


def test_a_message_is_copied_once_for_all_its_images(connect, make_llm, seeing, monkeypatch):
    worker, question = connect(make_llm(seeing.folder)), seeing.question(1, 2, 3, 4, 5)
    split, copies = images._split, []
    monkeypatch.setattr(images, "_split", lambda *given: copies.append(1) or split(*given))
    assert question.ask(worker).output_ids == question.answer
    assert len(copies) == 2  # One for the checks, and one for the tower.


def test_an_adapter_that_changes_the_tower_takes_images_as_the_model(
    connect, make_llm, seeing, tmp_path
):
    adapted = save_adapter(tmp_path, seeing.model, base=seeing.folder, target_modules=["qkv"])
    question = seeing.question(1)
    options = {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": -1}
    answer = adapted.generate(**question.inputs, **options)[0, len(question.ids) :].tolist()
    worker = connect(make_llm(tmp_path))
    assert question.ask(worker).output_ids == answer != question.answer
    fields = {"tokenized": {"input_ids": question.ids}, "mm_inputs": question.mm_inputs("sglang")}
    assert worker.ask("Embed", **fields).prompt_tokens == len(question.ids)


def test_without_the_processors_settings_text_is_still_served(connect, make_llm, seeing, tmp_path):
    folder = shutil.copytree(seeing.folder, tmp_path / "model")
    (folder / "preprocessor_config.json").write_text("{")
    worker = connect(make_llm(folder))
    assert not worker.ask("GetModelInfo").supports_vision
    assert worker.complete(random_prompt(5)).completion_tokens == 8
    with fails_with("INVALID_ARGUMENT", "preprocessor_config.json"):
        seeing.question(1).ask(worker)


def _set(path, value):
    def change(sent):
        *parents, last = path.split()
        for name in parents:
            sent = sent[int(name) if name.isdigit() else name]
        sent[int(last) if last.isdigit() else last] = value

    return change


def _bad_tensors(pixels, grids, field):
    nans = torch.full((24, 1536), math.nan)
    return [
        (_set(pixels, None), "is missing"),
        (_set(f"{pixels} dtype", "uint8"), "'uint8'"),
        (_set(f"{pixels} shape", [2**32 - 1] * 5), "bytes for the shape"),
        (_set(f"{pixels} shape", []), "bytes for the shape"),
        (_set(f"{pixels} {field}", b""), "0 bytes"),
        (_set(f"{pixels} shape", [48, 768]), "48 rows"),
        (_set(pixels, tensor(torch.zeros(24, 7), field)), "pixel_values"),
        (_set(pixels, tensor(nans, field)), "NaN"),
        (_set(f"{grids} image_grid_thw", tensor(torch.tensor([[1, 3, 8]]), field)), "grid"),
        (
            _set(f"{grids} image_grid_thw", tensor(torch.tensor([[1, 2**40, 6]]), field)),
            f"takes ({6 * 2**40}, 1536)",
        ),
        (_set(f"{grids} image_grid_thw", tensor(torch.ones(2, 3).long(), field)), "2 rows for 1"),
        (_set(f"{grids} patches_per_image", tensor(torch.tensor([-1]), field)), "24 rows"),
        (_set(f"{grids} video_grid_thw", tensor(torch.ones(1, 3).long(), field)), "video"),
        (_set(grids, {}), "24 rows"),
    ]


def _bad_places(places):
    return [
        (_set(places, []), "placeholders"),
        (_set(f"{places} 0 offset", 0), "should all be placeholders"),
        (_set(f"{places} 0 length", 2**32 - 1), "outside"),
        (_set(f"{places} 0 length", 5), "5 placeholders, but its pixels give 6"),
    ]


BAD = {
    "sglang": [
        *_bad_tensors("pixel_values", "model_specific_tensors", "data"),
        *_bad_places("mm_placeholders"),
        (_set("im_token_id", 1), "im_token_id"),
        (_set("modalities", ["video"]), "'video'"),
        (_set("video_data", [b"mp4"]), "video"),
        (_set("audio_urls", ["a.wav"]), "audio"),
        (_set("image_urls", ["a.png"]), "image_urls"),
    ],
    "tokenspeed": [
        *_bad_tensors("items 0 encoder_input", "items 0 model_specific_tensors", "inline"),
        *_bad_places("items 0 placeholders"),
        (_set("items 0 placeholder_token_id", 1), "placeholder_token_id"),
        (_set("items 0 modality", "VIDEO"), "'video'"),
        (_set("items 0 modality", "AUDIO"), "'audio'"),
        (_set("items 0 encoder_input", {"shm": {"name": "a"}}), "shm handle"),
        (_set("items 0 encoder_input", {"remote": {}}), "remote handle"),
        (lambda sent: sent["items"].append(sent["items"][0]), "overlap"),
    ],
}


def test_bad_images_are_refused_by_name_without_the_engine(worker, seeing):
    question = seeing.question(1)
    with held(worker.llm):
        for change, text in BAD[worker.protocol]:
            change(sent := question.mm_inputs(worker.protocol))
            with fails_with("INVALID_ARGUMENT", text):
                next(question.start(worker, mm_inputs=sent, stream=True))
    assert question.ask(worker).output_ids == question.answer


def test_large_images_are_taken_and_their_memory_is_bounded(connect, make_llm, seeing, monkeypatch):
    monkeypatch.setattr(images, "MAX_HELD_BYTES", 30 << 20)
    worker, question = connect(make_llm(seeing.folder)), seeing.question(1)
    large = question.mm_inputs("sglang") | {"image_data": [bytes(20 << 20)]}
    with held(worker.llm):
        first = question.start(worker, mm_inputs=large)
        first.initial_metadata()
        with fails_with("RESOURCE_EXHAUSTED", "20 MiB of images"):
            question.ask(worker, mm_inputs=large)
    assert completions(first)[0].output_ids == question.answer
    assert question.ask(worker, mm_inputs=large).output_ids == question.answer


def test_the_router_is_told_how_to_preprocess(connect, make_llm, seeing, tiny_llm):
    size = {"shortest_edge": 1024, "longest_edge": 8192}
    llm = make_llm(seeing.folder, mm_processor_kwargs={"size": size})
    info = connect(llm, "tokenspeed").ask("GetModelInfo")
    assert (info.supports_vision, info.multimodal_encoder_dtype) == (True, "float32")
    config, processor = (
        json.loads(Path(info.tokenizer_path, name).read_text())
        for name in ("config.json", "preprocessor_config.json")
    )
    assert (config["model_type"], config["image_token_id"]) == ("qwen3_vl", IMAGE_TOKEN)
    assert (processor["size"], processor["patch_size"]) == (size, 16)
    assert not connect(tiny_llm).ask("GetModelInfo").supports_vision


def test_cache_events_stop_at_a_prompts_first_image(connect, make_llm, seeing):
    worker = connect(make_llm(seeing.folder))
    before, last, mirror = random_prompt(32), random_prompt(20, seed=1), Mirror(worker)
    for question in (seeing.question(2), seeing.question(4)):
        sent = question.mm_inputs("sglang")
        sent["mm_placeholders"][0]["offset"] += len(before)
        worker.complete(before + question.ids, mm_inputs=sent)
    worker.complete(last, max_new_tokens=1)
    mirror.read_until(before, last)
