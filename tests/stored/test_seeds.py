"""A seed gives the tokens that it gave in an earlier release. Never write the stored file again."""

import json
from pathlib import Path

import pytest

from inproc_llm import Request

OPTIONS = [
    {"temperature": 1.0},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.05, "n": 2},
    {"temperature": 1.0, "repetition_penalty": 1.3, "presence_penalty": 0.4},
    {"temperature": 0.9, "frequency_penalty": 0.3, "logit_bias": {28: 2.1, 30: -1.7}},
    {"temperature": 1.0, "min_tokens": 9, "stop_token_ids": [28, 30], "logprobs": 2},
    {"temperature": 1.0, "regex": r"( [a-z]{2,7}){5}\.", "repetition_penalty": 1.1},
]


def sample(llm):
    replies = llm.sync.generate_batch(
        [Request("Once upon a time", seed=seed, **own) for seed, own in enumerate(OPTIONS)],
        max_tokens=20,
    )
    tokens = [[choice.token_ids for choice in reply.choices] for reply in replies]
    return tokens, [[top.logprob for top in entry.top] for entry in replies[4].logprobs]


def test_seeds_give_the_tokens_of_commit_b494521(smol_llm):
    tokens, logprobs = json.loads(Path(__file__).with_name("seeds.json").read_text())
    found = sample(smol_llm)
    assert found[0] == tokens
    assert found[1] == [pytest.approx(row, abs=1e-4) for row in logprobs]
