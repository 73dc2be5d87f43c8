"""With recurrent layers too, the result is the one without drafts, whatever is drafted."""

import asyncio
import dataclasses
import random
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inproc_llm import LLM, DraftModel, InvalidRequestError
from inproc_llm.engine.loader.load import load_model
from inproc_llm.engine.ops.host_io import AsyncHostIO
from inproc_llm.engine.runner import model_runner
from inproc_llm.engine.scheduler.output import DraftPlan
from inproc_llm.engine.scheduler.scheduler import Scheduler
from inproc_llm.settings import Settings
from inproc_llm.spec import make_drafter
from inproc_llm.spec.policy import Policy
from tests.conftest import assert_idle
from tests.engine.support import together
from tests.families import save_family
from tests.like_a_card import PromptStream
from tests.pretend_gpu import Rig, put_on_gpu, tokens_of
from tests.spec.heads import add_mtp, save_dflash
from tests.spec.test_exactness import REQUESTS, Scripted, run_all
from tests.tiny import assert_greedy_matches, random_prompt

LONG = {"max_tokens": 40, "ignore_eos": True}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """A folder, and the same model in transformers."""
    folder = tmp_path_factory.mktemp("hybrid")
    return folder, save_family(folder, "qwen3_5_text")


@pytest.fixture(scope="module", params=["float32", "bfloat16"])
def engines(request, hybrid, tiny_folder, tmp_path_factory):
    folder, proposer = hybrid[0], Scripted()
    with_mtp = shutil.copytree(folder, tmp_path_factory.mktemp("mtp"), dirs_exist_ok=True)
    add_mtp(with_mtp)
    dspark = DraftModel(save_dflash(with_mtp / "dspark", folder, markov_rank=8))
    tight = {"dtype": request.param, "max_batch_tokens": 24, "kv_cache_tokens": 144}
    plain = LLM(folder, dtype=request.param, speculate=None, prefix_cache=False)
    drafting = [
        LLM(folder, speculate=proposer, draft_tokens=2, **tight),
        LLM(folder, speculate=proposer, draft_tokens=15, **tight),
        LLM(folder, speculate=proposer, **tight),
        LLM(folder, draft_tokens=5, **tight),
        LLM(folder, speculate=DraftModel(tiny_folder), draft_tokens=3, **tight),
        LLM(with_mtp, draft_tokens=3, **tight),
        LLM(folder, speculate=dspark, draft_tokens=4, **tight),
    ]
    yield plain, proposer, drafting
    for llm in (plain, *drafting):
        llm.close()


@settings(max_examples=15)
@given(requests=REQUESTS, wrong=st.sampled_from([0.0, 0.3, 1.0]))
def test_drafts_change_nothing(engines, requests, wrong):
    plain, proposer, drafting = engines
    expected = asyncio.run(run_all(plain, requests))
    proposer.wrong = wrong
    proposer.texts = [r.prompt_token_ids + c.token_ids for r in expected for c in r.choices]
    for llm in drafting:
        replies = asyncio.run(run_all(llm, requests))
        assert [reply.choices for reply in replies] == [reply.choices for reply in expected]
        assert_idle(llm)


def test_preempted_and_chunked_sequences_keep_their_bits_and_their_drafts(engines):
    plain, proposer, drafting = engines
    requests = [(30 + n, n, {**LONG, "logprobs": 2}) for n in range(4)]
    expected = asyncio.run(run_all(plain, requests))
    proposer.wrong, proposer.texts = 0.2, [r.prompt_token_ids + r.token_ids for r in expected]
    for llm in drafting[:2]:
        preemptions = llm.stats().preemptions
        # The mistakes are drawn as the steps go, so both must be the same in every run.
        proposer.rng = random.Random(0)
        replies = together(llm, [llm.generate(random_prompt(n, s), **o) for n, s, o in requests])
        assert [reply.choices for reply in replies] == [reply.choices for reply in expected]
        assert llm.stats().preemptions > preemptions
        assert all(0 < r.usage.accepted_tokens < r.usage.drafted_tokens for r in replies)


@pytest.mark.any_device
@pytest.mark.parametrize(("draft_tokens", "wrong"), [(15, 0.0), (7, 0.3), (None, 0.0)])
def test_drafted_replies_match_transformers(make_llm, hybrid, draft_tokens, wrong):
    (folder, oracle), prompt, proposer = hybrid, random_prompt(20), Scripted()
    expected = make_llm(folder, speculate=None).sync.generate(prompt, **LONG)
    proposer.wrong, proposer.texts = wrong, [prompt + expected.token_ids]
    llm = make_llm(folder, speculate=proposer, draft_tokens=draft_tokens)
    reply = llm.sync.generate(prompt, logprobs=0, **LONG)
    assert_greedy_matches(oracle, reply)
    assert reply.usage.accepted_tokens > 0
    if draft_tokens == 15:
        assert (reply.usage.accepted_tokens, llm.stats().steps) == (36, 4)


@pytest.mark.parametrize(
    "options", [{"regex": "(the quick brown fox [0-9] ){3}"}, {"allowed_token_ids": [65], **LONG}]
)
def test_grammars_and_lookup_draft_by_default(make_llm, hybrid, options):
    expected, found = (
        make_llm(hybrid[0], **drafting).sync.generate("AAAAAAAA", logprobs=1, **options)
        for drafting in ({"speculate": None}, {})
    )
    assert found.choices == expected.choices
    assert found.usage.accepted_tokens > 0


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_draft_that_the_host_cuts_short_leaves_no_trace(make_llm, hybrid, monkeypatch, overlaps):
    """The reasoning ends inside a draft, so the device accepts tokens that the host then drops."""
    template = {"chat_template": "{{ messages[0].content }}<think>\n{# </think> #}"}
    options = {"max_thinking_tokens": 11, "regex": "a{9}[ab]{6}", "logit_bias": {ord("a"): 20}}
    expected = make_llm(hybrid[0], speculate=None, **template).sync.chat("a", logprobs=2, **options)
    resync, in_flight = Scheduler.resync, []

    def watch(scheduler, seq, step):
        in_flight.append(step is not None)
        resync(scheduler, seq, step)

    def always_draft(policy, context):
        return DraftPlan({seq: [ord("a")] * 6 for seq in context.decoding})

    monkeypatch.setattr(Scheduler, "resync", watch)
    monkeypatch.setattr(Policy, "plan", always_draft)
    if overlaps:
        monkeypatch.setattr(
            model_runner, "select_host_io", lambda device: AsyncHostIO(device, PromptStream())
        )
    reply = make_llm(hybrid[0], **template).sync.chat("a", logprobs=2, **options)
    assert reply.choices == expected.choices
    assert set(in_flight) == {overlaps}


@pytest.mark.parametrize("prompt_length", [5, 12, 16, 17])
def test_a_state_saved_inside_an_accepted_run_gives_the_same_bits(make_llm, hybrid, prompt_length):
    plain, proposer = make_llm(hybrid[0], speculate=None, prefix_cache=False), Scripted()
    prompt, options = random_prompt(prompt_length), {"ignore_eos": True, "logprobs": 2}
    history = prompt + plain.sync.generate(prompt, max_tokens=150, **options).token_ids
    proposer.texts = [history]
    llm = make_llm(hybrid[0], speculate=proposer, draft_tokens=15)
    assert llm.sync.generate(prompt, max_tokens=150, **options).usage.accepted_tokens > 120
    found, expected = (
        own.sync.generate([*history, 1], max_tokens=4, **options) for own in (llm, plain)
    )
    assert found.usage.cached_tokens >= 128
    assert found.choices == expected.choices


def test_only_a_model_that_drafts_keeps_logs(make_llm, hybrid):
    def logs(**settings):
        specs = make_llm(hybrid[0], **settings)._runtime.engine._core.model.cache_specs
        return [spec.shape[0] for spec in specs if spec.draft_log]

    assert logs(speculate=None) == logs(draft_tokens=0) == []
    assert logs(draft_tokens=3) == [3, 3, 2]


def test_what_a_hybrid_cannot_do_is_refused_by_name(make_llm, hybrid):
    with pytest.raises(InvalidRequestError, match=r"draft_tokens is 16.*at most 15"):
        make_llm(hybrid[0], draft_tokens=16)
    with pytest.raises(InvalidRequestError, match="cannot draft"):
        make_llm(hybrid[0], speculate=DraftModel(hybrid[0]))


@pytest.mark.parametrize(("drafts", "maps"), [("lookup", False), ("draft model", True)])
def test_drafts_overlap_on_the_pretend_gpu(hybrid, tiny_folder, monkeypatch, drafts, maps):
    plain = Settings(device="cpu", backend="reference")
    loaded = load_model(hybrid[0], plain)
    # Among so few tokens, lookup and an unrelated model are right often, and wrong often.
    options = {**LONG, "logit_bias": {65: 30.0, 66: 26.0}, "temperature": 1.0, "logprobs": 0}
    requests = [([65] * (3 + 9 * n), {**options, "seed": n}) for n in range(3)]
    expected = Rig(loaded.model).run(requests)
    speculate = "auto" if drafts == "lookup" else DraftModel(tiny_folder)
    drafter = make_drafter(loaded, dataclasses.replace(plain, speculate=speculate))
    observe, overlapped = drafter.observe, []
    drafter.observe = lambda step, seconds: observe(step, 1 + 0.1 * step.num_passes)
    draft_model = drafter.speculator and drafter.speculator.model
    gpu = put_on_gpu(loaded.model, monkeypatch, draft_model=draft_model, maps=maps)
    rig = Rig(loaded.model, gpu, drafter, max_batch_tokens=20)
    launch = rig.core.runner.launch_forward

    def watch(step, *rest):
        overlapped.append(rig.core._in_flight and any(one.num_logits > 1 for one in step.others))
        return launch(step, *rest)

    rig.core.runner.launch_forward = watch
    assert [*map(tokens_of, rig.run(requests))] == [*map(tokens_of, expected)]
    assert 0 < rig.core.totals["accepted_tokens"] < rig.core.totals["drafted_tokens"]
    assert any(overlapped)
    assert "launch" in gpu.log
