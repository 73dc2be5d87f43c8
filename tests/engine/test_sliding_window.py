"""Sliding-window layers give back the pages that they have passed, and change no result."""

import pytest
import torch

from inproc_llm import DraftModel
from inproc_llm.engine import sizing
from inproc_llm.engine.limits import pages_for
from inproc_llm.engine.models.base import CacheSpec
from inproc_llm.settings import Settings
from tests.engine.runner.test_mapped_cache import run, shrink
from tests.engine.runner.test_overlap import Drafts, assert_greedy
from tests.engine.support import ALONE, together
from tests.engine.test_kv_transfer import fetch, finish
from tests.engine.test_out_of_memory import limit
from tests.engine.test_saved_states import EXACT, bits, count_rows
from tests.engine.test_sizing import CARD, MODEL
from tests.families import random_family, save_family
from tests.pretend_gpu import Rig, load_reference, put_on_gpu, tokens_of
from tests.tiny import assert_greedy_matches, random_prompt

SLIDING, FULL = "sliding_attention", "full_attention"
SMALL = {"use_sliding_window": True, "sliding_window": 24, "layer_types": [SLIDING, FULL]}
LONG = {"max_position_embeddings": 8192}
SHAPES = {
    "gpt_oss": {"sliding_window": 128},
    "gemma3_text": {
        "sliding_window": 512,
        "head_dim": 16,
        "num_hidden_layers": 6,
        "layer_types": [SLIDING] * 5 + [FULL],
    },
    "mistral": {"sliding_window": 128},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_family(folder := tmp_path_factory.mktemp("window"), "qwen2", **SMALL, **LONG)
    return folder


@pytest.fixture(scope="module")
def oracle():
    return random_family("qwen2", **SMALL, **LONG)


@pytest.fixture(scope="module")
def model(folder):
    return load_reference(folder)


def bytes_written(llm):
    """Host memory is reserved as zeros, and costs nothing until it is written."""
    cache = llm._runtime.engine._core.runner.cache
    return sum(int(x.flatten(1).any(1).sum()) * x[0].nbytes for x in cache.tensors)


@pytest.mark.parametrize("family", SHAPES)
def test_a_long_request_holds_much_less_memory(tmp_path, make_llm, monkeypatch, family):
    save_family(tmp_path, family, **SHAPES[family], **LONG)
    llm = make_llm(tmp_path, kv_cache_tokens=8192, speculate=None)
    monkeypatch.setattr(sizing, "widest_window", lambda model: 0)
    whole = make_llm(tmp_path, kv_cache_tokens=8192, speculate=None)
    prompt = random_prompt(4000)
    for _ in range(2):
        ours, theirs = (own.sync.generate(prompt, max_tokens=50, **EXACT) for own in (llm, whole))
        assert bits(ours) == bits(theirs)
        assert ours.usage.cached_tokens == theirs.usage.cached_tokens
        prompt += [*ours.token_ids, 1, 2, 3]
    assert ours.usage.cached_tokens == 4048
    share = bytes_written(llm) / bytes_written(whole)
    print(f"{family} holds {share:.0%}")
    assert share < 0.6


@pytest.mark.any_device
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_crowd_with_hits_and_preemptions_matches_transformers(folder, oracle, make_llm, backend):
    llm = make_llm(folder, backend=backend, kv_cache_tokens=256, max_batch_tokens=40)
    prompts = [random_prompt(60, seed % 2) + random_prompt(9 * seed, seed) for seed in range(5)]
    for reply in together(llm, [llm.generate(ids, max_tokens=50, **EXACT) for ids in prompts]):
        assert_greedy_matches(oracle, reply)
    assert llm.stats().preemptions and llm.stats().cached_tokens
    assert_greedy_matches(oracle, llm.sync.generate(random_prompt(250), max_tokens=6, **EXACT))
    assert llm.stats().kv_tokens_capacity == 256


def test_windows_are_kept_where_later_requests_go_on(folder, make_llm):
    llm, alone = make_llm(folder, max_batch_tokens=64), make_llm(folder, **ALONE)
    system = random_prompt(200)

    def cached_tokens(*prompts):
        replies = together(llm, [llm.generate(ids, max_tokens=70, **EXACT) for ids in prompts])
        for ids, reply in zip(prompts, replies, strict=True):
            assert bits(reply) == bits(alone.sync.generate(ids, max_tokens=70, **EXACT))
        return [reply.usage.cached_tokens for reply in replies]

    # Far from a prompt's end the window is gone at first, and kept once two prompts have parted.
    assert [cached_tokens(system + random_prompt(500, n)) for n in (1, 2, 3)] == [[0], [0], [192]]
    assert cached_tokens(system + random_prompt(500, 1)[:300] + [1]) == [496]
    system = random_prompt(200, seed=4)
    assert cached_tokens(*(system + random_prompt(500, n) for n in (1, 2, 3))) == [0, 192, 192]


def test_a_window_is_kept_for_a_request_further_back_in_the_queue(folder, make_llm):
    llm = make_llm(folder, max_batch_tokens=64)
    prompts = [random_prompt(200, n % 2) + random_prompt(500, 10 + n) for n in range(4)]
    replies = together(llm, [llm.generate(ids, max_tokens=1) for ids in prompts])
    assert [reply.usage.cached_tokens for reply in replies] == [0, 0, 192, 192]


def test_samples_share_their_prompt(folder, make_llm):
    llm = make_llm(folder, max_batch_tokens=64, **ALONE)
    rows = count_rows(llm)
    llm.sync.generate(random_prompt(500), n=4, max_tokens=1)
    assert sum(rows) == 496 + 4 * 4


def test_a_draft_model_with_a_window_keeps_all_its_pages(folder, oracle, make_llm):
    llm = make_llm(folder, speculate=DraftModel(folder), draft_tokens=3, max_batch_tokens=32)
    assert_greedy_matches(oracle, llm.sync.generate(random_prompt(150), max_tokens=60, **EXACT))
    assert llm.stats().accepted_tokens == llm.stats().drafted_tokens > 30
    parts = llm._runtime.engine._core.runner.cache.parts
    assert [part.per for part in parts] == ["window", "page", "page", "page"]
    llm.sync.sleep()
    llm.sync.wake()
    assert_greedy_matches(oracle, llm.sync.generate(random_prompt(150), max_tokens=5, **EXACT))


@pytest.mark.parametrize("maps", [True, False])
def test_overlapped_drafts_and_a_cache_that_grows_and_shrinks(model, oracle, monkeypatch, maps):
    prompt = random_prompt(100)
    text = prompt + tokens_of(Rig(model).run([(prompt, {"max_tokens": 45})])[0])
    gpu, drafts = put_on_gpu(model, monkeypatch, maps=maps), Drafts(text, overlaps=True, wrong=0.2)
    rig = Rig(model, gpu, drafts, max_batch_tokens=32)
    info = run(rig, prompt, oracle, 40)
    assert 0 < info.accepted_tokens < info.drafted_tokens
    if maps:
        shrink(rig)
    assert run(rig, text[:142], oracle).cached_tokens == 128
    assert not rig.core.pools["window"].used


def test_less_memory_is_mapped_for_a_long_request(model, monkeypatch):
    def mapped():
        rig = Rig(
            model, gpu := put_on_gpu(model, monkeypatch), max_context=2048, max_batch_tokens=96
        )
        rig.run([(random_prompt(2000), {"max_tokens": 0})])
        return gpu.memory.mapped

    ours = mapped()
    monkeypatch.setattr(sizing, "widest_window", lambda model: 0)
    assert ours < 0.6 * mapped()


def test_chunks_shrink_to_the_memory_that_can_be_mapped(model, oracle, monkeypatch):
    rig = Rig(model, put_on_gpu(model, monkeypatch), prefix_cache=False)
    grow = rig.core.pools["window"]._grow
    rig.core.pools["window"]._grow = lambda wanted: grow(min(wanted, 6))
    prompts = [random_prompt(150, seed) for seed in range(2)]
    outputs = rig.run([(prompt, {"max_tokens": 3}) for prompt in prompts])
    for prompt, updates in zip(prompts, outputs, strict=True):
        assert_greedy(oracle, prompt, tokens_of(updates), 3)


def test_a_prompt_goes_on_after_a_step_ran_out_of_memory(model, oracle, monkeypatch):
    rig, rows, prompt = Rig(model, max_batch_tokens=64), [64], random_prompt(200)
    refused = limit(monkeypatch, model.ops, "silu_and_mul", rows)
    output_queue = rig.submit(prompt, max_tokens=3)
    rig.step(2)
    rows[0] = 20
    rig.drain()
    assert refused == [64, 32] and not rig.core.scheduler.preemptions
    assert_greedy(oracle, prompt, tokens_of(output_queue.receive_blocking()), 3)


@pytest.mark.parametrize("known", [0, 40, 100, 125])
@pytest.mark.parametrize("mishap", [None, "eviction", "new weights"])
def test_only_the_last_window_travels(model, oracle, known, mishap):
    prefill, decode = Rig(model, max_batch_tokens=32), Rig(model, kv_cache_tokens=144)
    prompt = random_prompt(125)
    decode.run([([*prompt[:known], 1], {"max_tokens": 1})])
    remote_prefill = fetch(prefill, decode, prompt, lambda: mishap != "new weights")
    page, hits = model.cache_specs[0].entry_bytes, known // 16
    assert [len(entry) // page for entry in remote_prefill.entries] == [min(2, 8 - hits), 8 - hits]
    if mishap == "eviction":
        decode.run([(random_prompt(140, seed=1), {"max_tokens": 1})])
    counts = finish(decode, prompt, remote_prefill, oracle)
    assert counts == ((0, 1) if mishap == "new weights" else (125 - 16 * hits, 0))


@pytest.mark.parametrize("full_layers", [0, 6, 18])
def test_the_other_layers_get_the_memory_that_windows_do_not_need(monkeypatch, full_layers):
    def sizes(window):
        windows = [0] * full_layers + [window] * (36 - full_layers)
        specs = [CacheSpec((2, 8, 16, 128), torch.bfloat16, CARD, window=own) for own in windows]
        monkeypatch.setattr(MODEL, "cache_specs", specs)
        return sizing.choose_sizes(MODEL, 131_072, Settings())

    monkeypatch.setattr(sizing, "available_bytes", lambda device: 60 * 10**9)
    before, after = sizes(0), sizes(128)
    window_pages = after.cache.window_pages.ceiling
    assert after.max_pages > 1.5 * before.max_pages
    assert window_pages > 256 * pages_for(128 + 64)
    entries = full_layers * after.max_pages + (36 - full_layers) * window_pages
    assert entries <= 36 * before.max_pages
    assert sizes(131_072) == before
