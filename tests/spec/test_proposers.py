"""Each source of drafts, through the engine."""

import pytest

from inproc_llm import DraftModel, InvalidRequestError, ModelLoadError
from tests.tiny import SMOL, random_prompt, save_tiny, scripted

LONG = {"max_tokens": 41, "ignore_eos": True}


def runner_of(llm):
    return llm._runtime.engine._call(lambda core: core.runner).result()


@pytest.mark.any_device
def test_the_default_copies_from_the_prompt(make_llm, real_weights):
    llm = make_llm(SMOL, dtype="float32")
    # It learns from real timings, on which a test must not depend.
    llm._runtime.engine._call(lambda core: setattr(core.drafter, "observe", lambda *_: None))
    text = "The committee will meet on Tuesday to review the budget for the new library wing."
    reply = llm.sync.generate(f"{text}\n{text}\nThe committee", max_tokens=14)
    assert reply.text.strip() == text.removeprefix("The committee ")
    assert reply.usage.accepted_tokens >= 6


def test_a_repeated_request_is_drafted_from_recent_outputs(make_llm):
    llm = make_llm(draft_tokens=7)
    first, again = (llm.sync.generate(random_prompt(20), **LONG) for _ in range(2))
    assert again.token_ids == first.token_ids
    assert again.usage.accepted_tokens == 35 > first.usage.accepted_tokens


@pytest.mark.any_device
def test_text_that_a_grammar_forces_is_the_draft(make_llm):
    llm = make_llm(draft_tokens=8)
    reply = llm.sync.generate("x", regex="abcdefghijklmnopqrstuvwxyz[01]")
    assert reply.text[:26] == "abcdefghijklmnopqrstuvwxyz"
    assert llm.stats().steps <= 6


@pytest.mark.any_device
def test_drafts_respect_a_thinking_budget(make_llm):
    template = "{{ messages[0].content }}<think>\n{# </think> #}"
    options = {
        "max_thinking_tokens": 9,
        "one_of": ["yes", "no"],
        "logit_bias": {ord("a"): 20},
        "max_tokens": 40,
    }
    plain = make_llm(chat_template=template, speculate=None).sync.chat("aaaaaaaa", **options)
    drafted = make_llm(chat_template=template, draft_tokens=6).sync.chat("aaaaaaaa", **options)
    assert drafted.choices == plain.choices
    assert drafted.reasoning == "a" * 9
    assert drafted.usage.accepted_tokens > 0


@pytest.mark.any_device
@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "top_p": 0.9, "seed": 3}])
def test_a_copy_of_the_model_is_always_accepted_even_when_sampling(make_llm, tiny_folder, options):
    llm = make_llm(speculate=DraftModel(tiny_folder), draft_tokens=4, max_batch_tokens=16)
    usage = llm.sync.generate(random_prompt(70), **LONG, **options).usage
    assert usage.accepted_tokens == usage.drafted_tokens == 32


@pytest.mark.any_device
def test_the_draft_model_shares_the_targets_prefix_hits(make_llm, tiny_folder):
    llm = make_llm(speculate=DraftModel(tiny_folder), draft_tokens=4)
    first = llm.sync.generate(random_prompt(100), max_tokens=30, ignore_eos=True)
    usage = llm.sync.generate([*random_prompt(100), *first.token_ids, 9, 8, 7], **LONG).usage
    assert usage.cached_tokens == 128
    assert usage.accepted_tokens == usage.drafted_tokens == 32


@pytest.mark.any_device
def test_the_draft_model_keeps_up_through_other_drafts_and_preemption(make_llm, tiny_folder):
    """Only a draft model whose cache has no hole is always right."""
    tight = {"kv_cache_tokens": 160, "max_batch_tokens": 16}
    llm = make_llm(speculate=DraftModel(tiny_folder), draft_tokens=3, **tight)
    prompts = [random_prompt(30, seed) for seed in range(4)]
    replies = llm.sync.generate_batch(prompts, temperature=2.0, seed=1, **LONG)
    again = llm.sync.generate_batch(prompts, temperature=2.0, seed=1, **LONG)
    assert [reply.token_ids for reply in again] == [reply.token_ids for reply in replies]
    stats = llm.stats()
    assert stats.preemptions > 0
    assert stats.accepted_tokens > 0.97 * stats.drafted_tokens > 100


def test_drafting_stops_at_the_draft_models_own_context(make_llm, tmp_path):
    save_tiny(tmp_path, max_position_embeddings=32)
    llm = make_llm(speculate=DraftModel(tmp_path), draft_tokens=4)
    script = scripted(list(range(100, 160)))
    reply = llm.sync.generate([1] * 20, logits_processors=[script], **LONG)
    assert reply.token_ids == list(range(100, 141))
    assert reply.usage.drafted_tokens == 8 * 4 + 3 + 2 + 1


def test_a_draft_model_that_cannot_be_used_is_a_clear_error(make_llm, tmp_path):
    with pytest.raises(InvalidRequestError, match="another vocabulary"):
        make_llm(speculate=DraftModel(SMOL))
    with pytest.raises(ModelLoadError, match="does not exist"):
        make_llm(speculate=DraftModel(tmp_path / "missing"))
    with pytest.raises(InvalidRequestError, match="quantize"):
        DraftModel(SMOL, quantize="int2")


def test_the_draft_models_cache_counts_against_the_memory(make_llm, tiny_folder, monkeypatch):
    monkeypatch.setattr("inproc_llm.engine.sizing.available_bytes", lambda device: 2**26)
    alone, drafted = make_llm(), make_llm(speculate=DraftModel(tiny_folder))
    assert drafted.stats().kv_tokens_capacity == alone.stats().kv_tokens_capacity / 2


def test_the_draft_model_is_recorded_again_on_waking(make_llm, tiny_folder):
    llm = make_llm(speculate=DraftModel(tiny_folder), draft_tokens=4, graphs="load")
    llm.sync.sleep()
    recordings = runner_of(llm).replayers[1]._recordings
    assert not recordings
    llm.sync.wake()
    assert len(recordings) == 3
    assert llm.sync.generate(random_prompt(20), **LONG).usage.accepted_tokens == 32


@pytest.mark.any_device
@pytest.mark.parametrize("draft_tokens", [None, 4])
def test_a_draft_model_with_learned_positions_survives_its_context(
    make_llm, tmp_path, draft_tokens
):
    save_tiny(tmp_path, "gpt2", max_position_embeddings=64, num_key_value_heads=6)
    options = {"max_tokens": 20, "temperature": 1, "seed": 1, "ignore_eos": True}
    prompts = [random_prompt(length) for length in (100, 55, 3)]
    drafted = make_llm(speculate=DraftModel(tmp_path), draft_tokens=draft_tokens)
    found, expected = (llm.sync.generate_batch(prompts, **options) for llm in (drafted, make_llm()))
    assert [reply.token_ids for reply in found] == [reply.token_ids for reply in expected]


def test_a_processor_with_state_sees_each_position_once_beside_a_budget(make_llm):
    class Oracle:
        known = ()

        def propose(self, requests):
            return [self.known[len(request.tokens) :] for request in requests]

    def run(**drafting):
        lengths = []

        def by_calls(output_ids, logits):
            lengths.append(len(output_ids))
            logits[97 + len(lengths) % 20] += 9
            return logits

        llm = make_llm(chat_template="{{ messages[-1].content }}{# <think> </think> #}", **drafting)
        options = {"max_tokens": 30, "max_thinking_tokens": 4, "logits_processors": [by_calls]}
        reply = llm.sync.chat("hi<think>", **options)
        assert lengths == list(range(30))
        assert bool(reply.usage.accepted_tokens) == (drafting["speculate"] is not None)
        return reply.prompt_token_ids + reply.token_ids

    Oracle.known = run(speculate=None)
    assert run(speculate=Oracle(), draft_tokens=6) == Oracle.known


def test_a_guide_that_ran_ahead_of_a_failed_step_starts_again(make_llm, monkeypatch):
    llm, failures = make_llm(draft_tokens=4), [MemoryError()]
    ops = llm._runtime.engine._core.model.ops
    verify = ops.verify

    def fail_once(sampled, *arguments):
        if len(sampled) > 2 and failures:
            raise failures.pop()
        verify(sampled, *arguments)

    monkeypatch.setattr(ops, "verify", fail_once)
    options = {"regex": "abcdefghij[0-9]", "logits_processors": [lambda ids, logits: logits]}
    reply = llm.sync.generate("x", **options)
    assert not failures and reply.text[:-1] == "abcdefghij"
