"""Processed logprobs, allowed tokens, bad words and the engine's seed, against transformers."""

import asyncio
import math

import pytest
import torch
import transformers as hf

from inproc_llm import InvalidRequestError, LLMError
from tests.engine.runner.test_sampling_options import PROMPT, distributions
from tests.engine.support import BACKENDS, ENDLESS, Foresight, outcome, together
from tests.tiny import END, VOCAB, oracle_logprobs


@pytest.fixture(params=BACKENDS)
def llm(request, make_llm):
    return make_llm(backend=request.param)


@pytest.mark.any_device
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7},
        {"temperature": 1.3, "top_k": 3},
        {"temperature": 0.8, "top_p": 0.6, "min_p": 0.2, "repetition_penalty": 1.4},
        {"temperature": 0, "frequency_penalty": 0.8, "logit_bias": {7: 3.0}},
        {"temperature": 1.0, "min_tokens": 6, "logit_bias": {END: 3.0}},
    ],
    ids=str,
)
@pytest.mark.parametrize("top", [5, 40])
def test_processed_logprobs_are_those_of_the_distribution_sampled(llm, tiny_oracle, options, top):
    common = {"max_tokens": 12, "seed": 1, "logprobs": top, **options}
    raw, reply = together(
        llm, [llm.generate(PROMPT, logprobs_mode=mode, **common) for mode in ("raw", "processed")]
    )
    assert reply.token_ids == raw.token_ids
    expected = distributions(tiny_oracle, reply.token_ids, options).log()
    unedited = oracle_logprobs(tiny_oracle, PROMPT + raw.token_ids)[len(PROMPT) - 1 :]
    for entry, raw_entry, row, raw_row in zip(
        reply.logprobs, raw.logprobs, expected, unedited, strict=False
    ):
        assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=1e-3)
        assert raw_entry.logprob == pytest.approx(raw_row[entry.token_id].item(), abs=1e-3)
        possible = [value for value in row.topk(top).values.tolist() if value > -math.inf]
        assert [other.logprob for other in entry.top] == pytest.approx(possible, abs=1e-3)
        assert row[[other.token_id for other in entry.top]].tolist() == pytest.approx(
            possible, abs=1e-3
        )


@pytest.mark.any_device
def test_processed_logprobs_follow_a_constraint(llm):
    reply = llm.sync.generate(PROMPT, regex="[ab]c", logprobs=3, logprobs_mode="processed")
    choice, forced, _ = reply.logprobs
    assert {other.token for other in choice.top} == {"a", "b"}
    assert sum(math.exp(other.logprob) for other in choice.top) == pytest.approx(1)
    assert (forced.token, forced.logprob, len(forced.top)) == ("c", 0, 1)


def test_allowed_token_ids_are_a_ban_on_all_the_others(llm):
    allowed, options = [3, 9, 200, 274], {"max_tokens": 30, "temperature": 1.5, "seed": 2}
    ban = {token: -math.inf for token in range(VOCAB) if token not in allowed}
    found, expected, free = together(
        llm,
        [
            llm.generate(PROMPT, allowed_token_ids=allowed, logit_bias={9: 1.0, 10: 99}, **options),
            llm.generate(PROMPT, logit_bias=ban | {9: 1.0}, **options),
            llm.generate(PROMPT, **options),
        ],
    )
    assert outcome(found) == outcome(expected)
    assert set(found.token_ids) <= set(allowed) < {*allowed, *free.token_ids}

    def lift_every_ban(output_ids, logits):
        return torch.zeros_like(logits)

    reply = llm.sync.generate(
        PROMPT, allowed_token_ids=allowed, logits_processors=[lift_every_ban], **options
    )
    assert set(reply.token_ids) == set(allowed)


@pytest.mark.any_device
@pytest.mark.parametrize("drafted", [False, True])
def test_bad_words_are_those_of_transformers(make_llm, tiny_oracle, drafted):
    letters = dict.fromkeys(b"abc ", 9.0)
    options = {"max_tokens": 40, "logit_bias": letters, "frequency_penalty": 0.3, **ENDLESS}
    free = make_llm().sync.generate(PROMPT, **options)
    text = free.text.replace(" ", "")
    words = [text[5:7], text[9:12]]
    proposer = Foresight(PROMPT + free.token_ids)
    llm = make_llm(speculate=proposer if drafted else None, draft_tokens=5 if drafted else None)
    for _ in range(2):  # The second time, every draft is right.
        reply = llm.sync.generate(PROMPT, bad_words=words, **options)
        proposer.texts = [PROMPT + reply.token_ids]
        ban = hf.NoBadWordsLogitsProcessor([list(word.encode()) for word in words])
        rows = distributions(tiny_oracle, reply.token_ids, options).log()
        expected = [
            ban(torch.tensor([[0, 0, 0, *reply.token_ids[:count]]]), rows[count, None]).argmax()
            for count in range(40)
        ]
        assert reply.token_ids == expected != free.token_ids
        assert not any(word in reply.text for word in words)


def test_bad_words_with_a_real_tokenizer_cover_the_leading_space(smol_llm):
    prompt, options = "The capital of France is", {"max_tokens": 12}
    assert smol_llm.sync.generate(prompt, **options).text.startswith(" Paris")
    assert "Paris" not in smol_llm.sync.generate(prompt, bad_words=["Paris"], **options).text
    chosen = smol_llm.sync.generate(prompt, one_of=[" Paris", " Lyon"], bad_words=["Lyon"])
    assert chosen.text == " Paris"


@pytest.mark.any_device
def test_a_constraint_that_needs_a_bad_word_is_an_error(llm):
    with pytest.raises(LLMError, match="bad_words"):
        llm.sync.generate(PROMPT, regex="xyz", bad_words=["yz"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allowed_token_ids": []}, "allowed_token_ids is empty"),
        ({"allowed_token_ids": [VOCAB]}, "out of range"),
        ({"bad_words": [""]}, "Each of bad_words"),
        ({"bad_words": [[1, 2]]}, "Each of bad_words"),
        ({"bad_words": ["\ud800"]}, "Each of bad_words is not valid Unicode"),
        ({"logprobs": 0, "logprobs_mode": "sampled"}, "'raw' or 'processed'"),
        ({"logprobs_mode": "processed"}, "no effect without logprobs"),
    ],
)
def test_bad_values_are_refused(tiny_llm, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        tiny_llm.sync.generate(PROMPT, **options)


def test_the_engines_seed_follows_the_order_of_the_calls(make_llm):
    options = {"temperature": 1.0, "max_tokens": 12, **ENDLESS}

    def run(llm, detour=False):
        async def calls():
            # The first is encoded on a thread, so the second reaches the engine before it.
            constrained = llm.generate(PROMPT, regex="[a-z]{9}", temperature=1.0)
            return await asyncio.gather(
                constrained, *(llm.generate(PROMPT, **options) for _ in "ab")
            )

        if detour:  # Neither takes a place in the order.
            llm.sync.generate(PROMPT, seed=3, **options)
            llm.tokenize_chat("Hi")
        replies = asyncio.run(calls()) + llm.sync.generate_batch([PROMPT] * 2, **options)
        return [tuple(reply.token_ids) for reply in replies]

    first = run(make_llm(seed=5))
    assert len(set(first)) == 5
    assert run(make_llm(seed=5), detour=True) == first
    assert not set(run(make_llm(seed=6))) & set(first)
    own = {"seed": 1, **options}
    assert outcome(make_llm(seed=5).sync.generate(PROMPT, **own)) == outcome(
        make_llm().sync.generate(PROMPT, **own)
    )
