"""On the stand-in GPU, no option and no kind of draft ends overlap, or changes a token."""

import dataclasses
import weakref

import pytest
import torch

from inproc_llm import DraftModel
from inproc_llm.engine.loader.load import load_model
from inproc_llm.engine.types import EngineRequest
from inproc_llm.frontend.runtime import make_engine_request
from inproc_llm.options import SamplingParams
from inproc_llm.settings import Settings
from inproc_llm.spec import make_drafter
from tests.engine.test_kv_transfer import fetch
from tests.pretend_gpu import Rig, put_on_gpu, tokens_of
from tests.tiny import random_prompt

SETTINGS = Settings(device="cpu", backend="reference")
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 20},
        "mood": {"enum": ["happy", "angry"]},
        "remarks": {"type": "string", "maxLength": 30},
    },
    "required": ["name", "mood", "remarks"],
}
TOOLS = [{"name": "note", "parameters": SCHEMA}]
MIX = [
    {},
    {"logprobs": 0},
    {"logprobs": 5, "logprobs_mode": "processed", "top_p": 0.9},
    {"repetition_penalty": 1.1, "presence_penalty": 0.5},
    {"bad_words": ["ab", "c"], "prompt_logprobs": 1},
    {"tools": TOOLS},
    {"tools": TOOLS, "tool_choice": "required", "logprobs": 1},
    {"response_format": SCHEMA, "frequency_penalty": 0.3},
]


@pytest.fixture(scope="module")
def loaded(tiny_folder):
    return load_model(tiny_folder, SETTINGS)


@pytest.fixture
def requests(make_llm):
    runtime = make_llm(chat_template="{{ messages[-1].content }}{# tools #}")._runtime
    made = []
    for seed, options in enumerate(MIX):
        options = {"max_tokens": 70, "temperature": 1.0, "seed": seed, **options}
        parsed = runtime.parse_request(f"Question {seed}", options, chat=True)
        request = make_engine_request(runtime.encode(parsed), parsed.sampling, stream=True)
        made.append(dataclasses.replace(request, prompt=request.prompt[-20:]))
    return made


def new_rig(loaded, patch, **drafting):
    """With the real policy, which is told that a step takes as long whatever its rows."""
    drafter = make_drafter(loaded, dataclasses.replace(SETTINGS, **drafting))
    observe = drafter.observe
    drafter.observe = lambda step, seconds: observe(step, 1 + 0.1 * step.num_passes)
    draft_model = drafter.speculator and drafter.speculator.model
    return Rig(loaded.model, put_on_gpu(loaded.model, patch, draft_model=draft_model), drafter)


def play(rig, requests):
    """The tokens, and for each step whether it was launched beside one in flight."""
    output_queues = [rig.submit_request(request) for request in requests]
    overlapped, launch = [], rig.core.runner.launch_forward
    rig.core.runner.launch_forward = lambda *arguments: (
        overlapped.append(rig.core._in_flight is not None) or launch(*arguments)
    )
    rig.drain()
    return [tokens_of(own.receive_blocking()) for own in output_queues], overlapped


@pytest.mark.parametrize("drafts", ["lookup", "draft model"])
def test_a_batch_of_every_option_overlaps_with_one_read_a_step(
    loaded, requests, monkeypatch, tiny_folder, drafts
):
    expected, _ = play(Rig(loaded.model), requests)
    drafting = {"speculate": DraftModel(tiny_folder)} if drafts == "draft model" else {}
    rig = new_rig(loaded, monkeypatch, **drafting)
    found, overlapped = play(rig, requests)
    assert found == expected
    assert rig.core.totals["accepted_tokens"] > 20
    assert sum(overlapped) >= 0.9 * len(overlapped[1:])
    assert rig.gpu.log.count("wait") <= len(overlapped)


def test_masks_are_computed_while_the_forward_pass_runs(loaded, requests, monkeypatch):
    rig = Rig(loaded.model, put_on_gpu(loaded.model, monkeypatch))
    rig.submit_request(requests[-1])
    rig.step(5)
    rig.gpu.log.clear()
    rig.gpu.eager_calls = 0
    rig.step(3)
    assert rig.gpu.log == ["copy", "launch", "wait", "copy", "launch", "copy"] * 3
    assert rig.gpu.eager_calls == 0
    rig.drain()


def test_a_draft_model_drafts_with_no_trip_to_the_host(loaded, monkeypatch, tiny_folder):
    rig = new_rig(loaded, monkeypatch, speculate=DraftModel(tiny_folder), draft_tokens=3)
    output_queue = rig.submit(random_prompt(9), max_tokens=41, temperature=1.0, seed=1)
    rig.step(6)
    rig.gpu.log.clear()
    rig.gpu.eager_calls = 0
    rig.step(2)
    assert rig.gpu.log == ["copy", *["launch"] * (2 + 2 * 3), "copy", "wait"] * 2
    assert rig.gpu.eager_calls == 0
    rig.drain()
    assert output_queue.receive_blocking()[-1].finish_info.accepted_tokens == 30


def test_a_draft_model_reads_a_prompt_that_another_engine_ran(loaded, monkeypatch, tiny_folder):
    prompt, prefill = random_prompt(70), Rig(loaded.model)
    decode = new_rig(loaded, monkeypatch, speculate=DraftModel(tiny_folder), draft_tokens=3)
    remote_prefill = fetch(prefill, decode, prompt)
    sampling = SamplingParams(max_tokens=22)
    output_queue = decode.submit_request(
        EngineRequest(prompt, sampling, remote_prefill=remote_prefill)
    )
    decode.drain()
    info = output_queue.receive_blocking()[-1].finish_info
    assert decode.core.totals["transferred_tokens"] == 70
    assert info.accepted_tokens == info.drafted_tokens == 15


def test_a_speculator_gets_the_layers_it_asks_for_from_the_recording(
    loaded, monkeypatch, tiny_folder, tiny_oracle
):
    drafter = make_drafter(loaded, dataclasses.replace(SETTINGS, speculate=DraftModel(tiny_folder)))
    speculator, contexts = drafter.speculator, []
    build = speculator.build
    speculator.aux_layers = (1,)
    speculator.build = lambda context: contexts.append(context) or build(context)
    gpu = put_on_gpu(loaded.model, monkeypatch, draft_model=speculator.model)
    rig = Rig(loaded.model, gpu, drafter)
    for seed in range(3):  # The last is replayed.
        prompt = random_prompt(8, seed)
        gpu.log.clear()
        rig.run([(prompt, {"max_tokens": 1})])
    assert "capture" not in gpu.log
    expected = tiny_oracle(torch.tensor([prompt]), output_hidden_states=True).hidden_states[1][0]
    torch.testing.assert_close(contexts[0].aux_hidden_states[1][:8], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("overlap", [False, True])
def test_state_that_outgrows_one_upload_is_sent_in_several(loaded, monkeypatch, overlap):
    options = {"max_tokens": 9, "repetition_penalty": 1.5, "logit_bias": {3: 2.0, 4: 2.5}}
    requests = [(random_prompt(300, seed), options) for seed in range(2)]
    expected = [tokens_of(outputs) for outputs in Rig(loaded.model).run(requests)]
    monkeypatch.setattr("inproc_llm.engine.runner.sampler._CELLS_AT_ONCE", 50)
    monkeypatch.setattr("inproc_llm.engine.runner.input_buffers._PAGES_AT_ONCE", -280)
    gpu = put_on_gpu(loaded.model, monkeypatch) if overlap else None
    rig = Rig(loaded.model, gpu, max_running=2)
    assert [tokens_of(outputs) for outputs in rig.run(requests)] == expected


def test_sleep_frees_the_token_state_that_graphs_have_used(loaded, monkeypatch):
    rig = new_rig(loaded, monkeypatch)
    rig.run([(random_prompt(9), {"max_tokens": 4, "repetition_penalty": 1.1})])
    token_state = weakref.ref(rig.core.runner.sampler._token_state)
    with rig.gpu:
        rig.core.pool.shrink()
        rig.core.runner.release_memory()
    assert token_state() is None
