"""Whatever is drafted, the result is the one without drafts, bit for bit."""

import asyncio
import logging
import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from inproc_llm import LLM, DraftModel
from tests.conftest import assert_idle
from tests.spec.heads import save_dflash, save_eagle3
from tests.tiny import END, VOCAB, oracle_logprobs, random_prompt, save_tiny

BUDGET = 24


class Scripted:
    """Knows the right continuations, and spoils each token with the chance `wrong`."""

    def __init__(self):
        self.texts, self.wrong, self.rng = [], 0.0, random.Random(0)
        self.live = set()

    def propose(self, requests):
        self.live |= {request.id for request in requests}
        return [self._draft(list(request.tokens)) for request in requests]

    def release(self, id):
        self.live.discard(id)

    def _draft(self, tokens):
        text = next((text for text in self.texts if text[: len(tokens)] == tokens), [])
        right = [*text[len(tokens) :], 7, 7, 7]  # Overlong, and running past the end.
        return [(t + 1) % VOCAB if self.rng.random() < self.wrong else t for t in right]


def step_sizes(llm):
    """A list that gets the number of rows in each step."""
    sizes = []

    def watch(core):
        launch = core.runner.launch_forward
        core.runner.launch_forward = lambda step, *rest: (
            sizes.append(step.num_tokens) or launch(step, *rest)
        )

    llm._runtime.engine._call(watch).result()
    return sizes


@pytest.fixture(scope="module", params=["float32", "bfloat16"])
def engines(request, tiny_folder, tmp_path_factory):
    other = tmp_path_factory.mktemp("other")
    save_tiny(other, "qwen3", seed=5, head_dim=8, max_position_embeddings=48, vocab_size=260)
    heads = [
        save_eagle3(other / "eagle3", tiny_folder),
        save_dflash(other / "dflash", tiny_folder),
        save_dflash(other / "dspark", tiny_folder, markov_rank=8),
    ]
    proposer = Scripted()
    tight = {"dtype": request.param, "max_batch_tokens": BUDGET, "kv_cache_tokens": 144}
    plain = LLM(tiny_folder, dtype=request.param, speculate=None, prefix_cache=False)
    drafting = [
        LLM(tiny_folder, speculate=proposer, draft_tokens=6, **tight),
        LLM(tiny_folder, speculate=proposer, **tight),
        LLM(tiny_folder, draft_tokens=5, **tight),
        LLM(tiny_folder, speculate=DraftModel(tiny_folder), draft_tokens=4, **tight),
        LLM(tiny_folder, speculate=DraftModel(other), draft_tokens=3, **tight),
        *(LLM(tiny_folder, speculate=DraftModel(head), draft_tokens=3, **tight) for head in heads),
        LLM(tiny_folder, speculate=DraftModel(heads[0]), **tight),
    ]
    yield plain, proposer, [(llm, step_sizes(llm)) for llm in drafting]
    for llm in (plain, *drafting):
        llm.close()


OPTIONS = st.fixed_dictionaries(
    {"max_tokens": st.integers(1, 40), "seed": st.integers(0, 9)},
    optional={
        "temperature": st.sampled_from([0.3, 1.0, 5.0]),
        "top_p": st.just(0.8),
        "top_k": st.just(5),
        "n": st.integers(2, 3),
        "repetition_penalty": st.just(1.4),
        "frequency_penalty": st.just(-0.6),
        "logit_bias": st.just({65: 4.0, 66: -math.inf}),
        "stop": st.just(["AA", "e"]),
        "stop_token_ids": st.just(list(range(0, 256, 16))),
        "logprobs": st.integers(0, 2),
        "allowed_token_ids": st.just([*range(32, 127), END]),
        "bad_words": st.just(["AA", "a is", "Z"]),
        "regex": st.just(r"([a-d]{2} is [A-Z]\. ){1,3}"),
    },
)


@st.composite
def any_options(draw):
    drawn = draw(OPTIONS)
    if "logprobs" in drawn:
        drawn["logprobs_mode"] = draw(st.sampled_from(["raw", "processed"]))
    if "regex" in drawn:  # A grammar that has to write a bad word leaves no token.
        drawn.pop("bad_words", None)
    else:
        drawn["min_tokens"] = min(draw(st.sampled_from([0, 7])), drawn["max_tokens"])
    return drawn


REQUESTS = st.lists(
    st.tuples(st.integers(1, 50), st.integers(0, 2), any_options()), min_size=1, max_size=5
)


async def run_all(llm, requests):
    calls = (llm.generate(random_prompt(n, seed), **options) for n, seed, options in requests)
    return await asyncio.gather(*calls)


@settings(max_examples=20)
@given(requests=REQUESTS, wrong=st.sampled_from([0.0, 0.3, 1.0]))
def test_drafts_change_nothing(engines, requests, wrong):
    plain, proposer, drafting = engines
    expected = asyncio.run(run_all(plain, requests))
    proposer.wrong = wrong
    proposer.texts = [r.prompt_token_ids + c.token_ids for r in expected for c in r.choices]
    for llm, sizes in drafting:
        replies = asyncio.run(run_all(llm, requests))
        assert [reply.choices for reply in replies] == [reply.choices for reply in expected]
        assert all(r.usage.accepted_tokens <= r.usage.drafted_tokens for r in replies)
        assert max(sizes) <= BUDGET
        assert_idle(llm)
    assert not proposer.live


@pytest.mark.parametrize(("wrong", "accepted", "steps"), [(0.0, 24, 7), (1.0, 0, 31)])
def test_acceptance_is_counted(make_llm, wrong, accepted, steps):
    options = {"max_tokens": 31, "ignore_eos": True}
    expected = make_llm(speculate=None).sync.generate([1, 2, 3], **options)
    proposer = Scripted()
    proposer.texts, proposer.wrong = [[1, 2, 3, *expected.token_ids]], wrong
    llm = make_llm(speculate=proposer, draft_tokens=4)
    usage, stats = llm.sync.generate([1, 2, 3], **options).usage, llm.stats()
    assert (usage.accepted_tokens, stats.accepted_tokens, stats.steps) == (
        accepted,
        accepted,
        steps,
    )
    assert usage.drafted_tokens == stats.drafted_tokens == (24 if accepted else 26 * 4 + 3 + 2 + 1)


def test_sampling_with_drafts_follows_the_model(make_llm, tiny_oracle):
    """A chi-squared test on the second and third tokens, which drafted rows decide."""
    prompt, allowed, count = [5, 6, 7], [10, 11, 12], 3000

    class Always10:
        def propose(self, requests):
            return [[10, 10]] * len(requests)

    llm = make_llm(speculate=Always10(), draft_tokens=2, max_running=64)
    bias = {token: -math.inf for token in range(VOCAB) if token not in allowed}
    reply = llm.sync.generate(prompt, n=count, seed=0, max_tokens=4, logit_bias=bias)
    assert reply.usage.accepted_tokens > count // 10

    def chance(path):
        rows = oracle_logprobs(tiny_oracle, prompt + list(path))[len(prompt) - 1 : -1, allowed]
        return math.prod(
            row[allowed.index(t)] for row, t in zip(rows.softmax(-1), path, strict=True)
        )

    seen = Counter(tuple(choice.token_ids[:3]) for choice in reply.choices)
    paths = [(a, b, c) for a in allowed for b in allowed for c in allowed]
    statistic = sum((seen[p] - count * chance(p)) ** 2 / (count * chance(p)) for p in paths)
    assert statistic < 54.05  # The 99.9th percentile, for 26 degrees of freedom.


def fail(error):
    raise error


@pytest.mark.parametrize(
    "answer",
    [
        lambda requests: fail(RuntimeError("broken")),
        lambda requests: fail(SystemExit()),
        lambda requests: None,
        lambda requests: [],
        lambda requests: iter(lambda: [1], None),
        lambda requests: [None],
        lambda requests: ["text"],
        lambda requests: [[3, -1, 4]],
        lambda requests: [[VOCAB]],
        lambda requests: [[1.5]],
        lambda requests: requests[0].tokens.clear(),
    ],
)
def test_a_broken_proposer_is_logged_once_and_costs_only_speed(make_llm, caplog, answer):
    proposer = type("Broken", (), {"propose": staticmethod(answer)})()
    expected = make_llm(speculate=None).sync.generate("abc", max_tokens=12)
    with caplog.at_level(logging.WARNING, "inproc_llm"):
        reply = make_llm(speculate=proposer, draft_tokens=3).sync.generate("abc", max_tokens=12)
    assert reply.choices == expected.choices
    assert len(caplog.records) == 1


@pytest.mark.parametrize("convert", [torch.tensor, np.array, tuple, iter])
def test_a_draft_may_be_any_sequence(make_llm, convert):
    expected = make_llm(speculate=None).sync.generate([1], max_tokens=4, ignore_eos=True).token_ids

    class Converting:
        def propose(self, requests):
            return [convert(expected[1:])]

    llm = make_llm(speculate=Converting(), draft_tokens=8)
    assert llm.sync.generate([1], max_tokens=4, ignore_eos=True).usage.accepted_tokens == 2
