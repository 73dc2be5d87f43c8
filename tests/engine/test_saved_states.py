"""Models with recurrent layers reuse prefixes from saved states, and give the same bits."""

import pytest

from inproc_llm.engine import sizing
from inproc_llm.engine.loader.load import load_model
from inproc_llm.engine.scheduler import scheduler
from inproc_llm.settings import Settings
from tests.engine.runner.test_mapped_cache import run, shrink
from tests.engine.runner.test_overlap import assert_greedy
from tests.engine.support import ALONE, together
from tests.engine.test_kv_transfer import fetch, finish
from tests.engine.test_out_of_memory import limit
from tests.families import random_family, save_family
from tests.pretend_gpu import Rig, load_reference, put_on_gpu, tokens_of
from tests.tiny import assert_greedy_matches, random_prompt

LONG = {"max_position_embeddings": 4096}
EXACT = {"ignore_eos": True, "logprobs": 2}
SYSTEM = random_prompt(200, seed=9)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_family(folder := tmp_path_factory.mktemp("hybrid"), "qwen3_5_text", **LONG)
    return folder


@pytest.fixture(scope="module")
def oracle():
    return random_family("qwen3_5_text", **LONG)


@pytest.fixture(scope="module")
def model(folder):
    return load_reference(folder)


def bits(reply):
    return [(choice.token_ids, choice.logprobs) for choice in reply.choices]


def assert_as_uncached(alone, reply, **options):
    assert bits(reply) == bits(alone.sync.generate(reply.prompt_token_ids, **options))


@pytest.mark.parametrize(
    ("prompt_length", "reply_length", "rewritten"),
    [(1900, 100, 0), (1900, 100, 104), (100, 1900, 0), (92, 1909, 3)],
    ids=["long prompt", "reply rendered anew", "long reply", "reply's end rendered anew"],
)
def test_a_second_turn_computes_little_of_its_history(
    folder, make_llm, prompt_length, reply_length, rewritten
):
    llm, prompt = make_llm(folder), random_prompt(prompt_length)
    history = prompt + llm.sync.generate(prompt, max_tokens=reply_length, **EXACT).token_ids
    history[len(history) - rewritten :] = random_prompt(rewritten, seed=1)
    reply = llm.sync.generate(history + random_prompt(30, seed=2), max_tokens=5, **EXACT)
    assert len(history) - reply.usage.cached_tokens < 130
    assert_as_uncached(make_llm(folder, **ALONE), reply, max_tokens=5, **EXACT)


@pytest.mark.any_device
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_hits_match_transformers(folder, oracle, make_llm, backend):
    llm, prompt = make_llm(folder, backend=backend, max_batch_tokens=50), random_prompt(90)
    for cached in (0, 144):
        reply = llm.sync.generate(prompt, max_tokens=60, **EXACT)
        assert_greedy_matches(oracle, reply)
        assert reply.usage.cached_tokens == cached
        prompt = prompt + reply.token_ids + [1, 2, 3]


def count_rows(llm):
    runner, rows = llm._runtime.engine._core.runner, []
    launch = runner.launch_forward
    runner.launch_forward = lambda step, *rest: rows.append(step.num_tokens) or launch(step, *rest)
    return rows


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_samples_and_scores_share_their_prompt(folder, make_llm, prefix_cache):
    llm = make_llm(folder, prefix_cache=prefix_cache, speculate=None)
    alone, rows = make_llm(folder, max_running=1, **ALONE), count_rows(llm)
    options = {"n": 6, "max_tokens": 4, "temperature": 1.0, "seed": 3, **EXACT}
    reply = llm.sync.generate(SYSTEM, **options)
    assert sum(rows) == 192 + 6 * (8 + 3)
    assert bits(reply)[0] == bits(alone.sync.generate(SYSTEM, **options | {"n": 1}))[0]
    assert len({tuple(choice.token_ids) for choice in reply.choices}) == 6

    rows.clear()
    prompt, endings = random_prompt(200, seed=1), [random_prompt(9, seed) for seed in range(6)]
    scores = llm.sync.score(prompt, endings)
    assert sum(rows) <= 192 + 6 * (8 + 9)
    assert scores == [alone.sync.score(prompt, [ending])[0] for ending in endings]


def test_a_batch_computes_its_system_prompt_once_and_blocks_nobody(folder, make_llm):
    llm, alone = make_llm(folder, max_batch_tokens=256), make_llm(folder, **ALONE)
    prompts = [SYSTEM + random_prompt(70, seed) for seed in range(4)] + [[1, 2, 3]]
    rows = count_rows(llm)
    replies = together(llm, [llm.generate(ids, max_tokens=3, **EXACT) for ids in prompts])
    assert [reply.usage.cached_tokens for reply in replies] == [0, 192, 192, 192, 0]
    assert rows[0] == 192 + 3
    for reply in replies:
        assert_as_uncached(alone, reply, max_tokens=3, **EXACT)


@pytest.mark.parametrize("order", [(0, 0, 1, 1, 2, 2), (0, 1, 2, 0, 1, 2)])
def test_questions_in_one_batch_compute_each_document_once(folder, make_llm, order):
    llm, alone = make_llm(folder), make_llm(folder, **ALONE)
    prompts = [random_prompt(100, n) + random_prompt(30, 10 + i) for i, n in enumerate(order)]
    replies = together(llm, [llm.generate(ids, max_tokens=3, **EXACT) for ids in prompts])
    cached = [96 * (n in order[:i]) for i, n in enumerate(order)]
    assert [reply.usage.cached_tokens for reply in replies] == cached
    for reply in replies:
        assert_as_uncached(alone, reply, max_tokens=3, **EXACT)


def test_a_state_is_saved_where_two_prompts_have_parted(folder, make_llm):
    llm = make_llm(folder)
    prompts = [SYSTEM + random_prompt(70, seed) for seed in range(3)]
    cached = [llm.sync.generate(ids, max_tokens=1).usage.cached_tokens for ids in prompts]
    assert cached == [0, 0, 192]


def test_hidden_states_come_after_a_hit_too(folder, make_llm):
    llm, alone = make_llm(folder), make_llm(folder, **ALONE)
    expected, rows = alone.sync.embed([SYSTEM]), count_rows(llm)
    assert all(llm.sync.embed([SYSTEM]).equal(expected) for _ in range(2))
    assert rows == [192, 8, 8]


@pytest.mark.any_device
def test_sleep_and_new_weights_drop_the_states(folder, make_llm):
    llm, other = make_llm(folder), random_family("qwen3_5_text", seed=1, **LONG)

    def cached_tokens():
        reply = llm.sync.generate(SYSTEM, max_tokens=2, **EXACT)
        assert_greedy_matches(other, reply)
        return reply.usage.cached_tokens

    llm.sync.generate(SYSTEM, max_tokens=1)
    llm.sync.update_weights(other.state_dict())
    assert [cached_tokens(), cached_tokens()] == [0, 192]
    llm.sync.sleep()
    llm.sync.wake()
    assert [cached_tokens(), cached_tokens()] == [0, 192]


def test_the_allowance_is_bounded_and_without_any_nothing_is_cached(folder, make_llm, monkeypatch):
    model = load_model(folder, Settings()).model
    page, state = (
        sum(spec.entry_bytes for spec in model.cache_specs if spec.per == per)
        for per in ("page", "slot")
    )

    def sizes(room, **settings):
        monkeypatch.setattr(sizing, "available_bytes", lambda device: room)
        return sizing.choose_sizes(model, 4096, Settings(max_running=1, **settings))

    found = sizes(10**7)
    assert found.cache.saved_states * state == pytest.approx(10**7 / 2 / 8, rel=0.03)
    assert found.max_pages * page + found.cache.saved_states * state <= 10**7 / 2
    assert sizes(10**10).cache.saved_states == 512
    assert sizes(10**7, kv_cache_tokens=256).cache.saved_states == 4
    assert sizes(16 * page + 3 * state, kv_cache_tokens=256).cache.saved_states == 0
    llm = make_llm(folder, max_running=1, kv_cache_tokens=256, speculate=None)
    replies = [llm.sync.generate(SYSTEM, max_tokens=2, **EXACT) for _ in range(2)]
    assert replies[1].usage.cached_tokens == 0
    assert bits(replies[0]) == bits(replies[1])


@pytest.mark.parametrize("maps", [True, False])
def test_overlapped_steps_save_and_restore(model, oracle, monkeypatch, maps):
    rig, prompt = Rig(model, put_on_gpu(model, monkeypatch, maps=maps)), random_prompt(75)
    history = prompt + tokens_of(rig.run([(prompt, {"max_tokens": 56})])[0])
    if maps:
        rig.run([(random_prompt(75, seed=1), {"max_tokens": 1})])
        shrink(rig)
    assert run(rig, history, oracle).cached_tokens == 128
    assert run(rig, [*prompt, 1], oracle).cached_tokens == 64
    assert not rig.core.pools["saved"].used


def test_a_step_that_ran_out_of_memory_leaves_no_state_behind(model, oracle, monkeypatch):
    rig, prompt = Rig(model), random_prompt(75)
    refused = limit(monkeypatch, model.ops, "silu_and_mul", [40])
    [updates] = rig.run([(prompt, {"max_tokens": 3, "n": 2})])
    assert refused == [64]
    for sample in range(2):
        assert_greedy(oracle, prompt, tokens_of(updates, sample), 3)


def test_trying_larger_steps_does_not_restart_a_prompt_for_ever(model, oracle, monkeypatch):
    monkeypatch.setattr(scheduler, "_STEPS_BEFORE_RETRY", 3)
    rig, prompt = Rig(model, max_batch_tokens=16), random_prompt(60)
    limit(monkeypatch, model.ops, "silu_and_mul", [8])
    output_queue = rig.submit(prompt, max_tokens=3)
    rig.step(20)
    assert not rig.core.has_work
    assert_greedy(oracle, prompt, tokens_of(output_queue.receive_blocking()), 3)


@pytest.mark.parametrize("is_current", [True, False])
def test_an_arrival_uses_cached_pages_that_have_no_state(model, oracle, is_current):
    prefill, decode = Rig(model), Rig(model)
    decode.run([(SYSTEM[:120], {"max_tokens": 1})])
    prompt = SYSTEM[:100] + random_prompt(30)
    remote_prefill = fetch(prefill, decode, prompt, lambda: is_current)
    assert finish(decode, prompt, remote_prefill, oracle) == ((34, 0) if is_current else (0, 1))
