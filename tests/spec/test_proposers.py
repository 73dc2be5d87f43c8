"""Each source of drafts, through the engine."""

import pytest

from inproc_llm import DraftModel, InvalidRequestError, ModelLoadError
from tests.tiny import SMOL, random_prompt, save_tiny, scripted

LONG = {"max_tokens": 41, "ignore_eos": True}


def draft_runner(llm):
    return llm._runtime.engine._call(lambda core: core.drafter._sources[-1].runner).result()


def test_the_default_copies_from_the_prompt(make_llm):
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


def test_text_that_a_grammar_forces_is_the_draft(make_llm):
    llm = make_llm(draft_tokens=8)
    reply = llm.sync.generate("x", regex="abcdefghijklmnopqrstuvwxyz[01]")
    assert reply.text[:26] == "abcdefghijklmnopqrstuvwxyz"
    assert llm.stats().steps <= 6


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


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "top_p": 0.9, "seed": 3}])
def test_a_copy_of_the_model_is_always_accepted_even_when_sampling(make_llm, tiny_folder, options):
    llm = make_llm(speculate=DraftModel(tiny_folder), draft_tokens=4, max_batch_tokens=16)
    usage = llm.sync.generate(random_prompt(70), **LONG, **options).usage
    assert usage.accepted_tokens == usage.drafted_tokens == 32
    assert draft_runner(llm).pool.used == 0


def test_the_draft_model_has_prefix_hits_of_its_own(make_llm, tiny_folder):
    llm = make_llm(speculate=DraftModel(tiny_folder), draft_tokens=4)
    llm.sync.generate(random_prompt(100), max_tokens=4)
    rows, cost = [], draft_runner(llm).cost
    cost.observe = lambda count, seconds: rows.append(count)
    usage = llm.sync.generate([*random_prompt(100), 9, 8, 7], **LONG).usage
    assert usage.cached_tokens == 96
    assert rows[0] == 104 - 96
    assert usage.accepted_tokens == usage.drafted_tokens == 32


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
        DraftModel(SMOL, quantize="int4")


def test_the_draft_model_leaves_most_memory_to_the_target(make_llm, tiny_folder):
    llm = make_llm(speculate=DraftModel(tiny_folder))
    assert 0 < draft_runner(llm).pool.ceiling * 16 < llm.stats().kv_tokens_capacity / 4


def test_the_draft_model_is_recorded_again_on_waking(make_llm, tiny_folder):
    llm = make_llm(speculate=DraftModel(tiny_folder), draft_tokens=4, graphs="load")
    llm.sync.sleep()
    recordings = draft_runner(llm).steps.replayer._recordings
    assert not recordings
    llm.sync.wake()
    assert len(recordings) == 2
    assert llm.sync.generate(random_prompt(20), **LONG).usage.accepted_tokens == 32
