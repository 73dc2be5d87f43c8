import pickle

import pandas as pd
import pytest
from IPython.lib.pretty import pretty

from inproc_llm import ContextLengthError, InvalidRequestError, Score
from tests.tiny import oracle_logprobs, random_prompt


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_pairs_equal_a_forward_pass_and_share_their_prefixes(make_llm, tiny_oracle, prefix_cache):
    llm = make_llm(prefix_cache=prefix_cache, max_running=3, max_waiting=0, max_batch_tokens=40)
    shots = random_prompt(64)
    pairs = [
        (shots + random_prompt(3, question), random_prompt(size, size))
        for question in range(5)
        for size in (1, 2, 5)
    ]
    scores = llm.sync.score_batch(iter(pairs))
    for (prompt, ids), score in zip(pairs, scores, strict=True):
        rows = oracle_logprobs(tiny_oracle, prompt + ids)[len(prompt) - 1 : -1]
        assert score.token_logprobs == pytest.approx(rows[range(len(ids)), ids].tolist(), abs=1e-3)
    assert llm.stats().cached_tokens == 64 * (len(pairs) - 1)


def test_text_scores_as_in_score(tiny_llm):
    table = pd.DataFrame({"prompt": ["One, two,", "One, two,", "A"], "answer": [" 3", " 4", "B"]})
    expected = tiny_llm.sync.score("One, two,", [" 3", " 4"]) + tiny_llm.sync.score("A", ["B"])
    assert tiny_llm.sync.score_batch(zip(table.prompt, table.answer, strict=True)) == expected
    assert tiny_llm.sync.score_batch(pairs=table.to_numpy()) == expected
    assert tiny_llm.sync.score_batch([]) == []
    with pytest.raises(InvalidRequestError, match="two columns"):
        tiny_llm.sync.score_batch(table)


def test_a_bad_pair_fails_alone_or_names_its_row(tiny_llm):
    pairs = [("a", "b"), "ab", ("a", ""), ("a" * 600, "b"), (None, "b"), ("a", "c")]
    found = tiny_llm.sync.score_batch(pairs, return_exceptions=True)
    invalid = InvalidRequestError
    assert list(map(type, found)) == [Score, invalid, invalid, ContextLengthError, invalid, Score]
    with pytest.raises(InvalidRequestError, match="Row 1: The continuation is empty") as raised:
        tiny_llm.sync.score_batch([pairs[0], pairs[2]])
    assert len(raised.value.replies) == 2


def test_scores_show_as_a_short_table_and_are_a_list(tiny_llm):
    scores = tiny_llm.sync.score_batch(["<b>"] + [("a", "b" * 50)] * 29, return_exceptions=True)
    table = scores._repr_html_()
    assert table.count("<tr>") == 21 and "30 rows, 1 failed" in table
    assert f"{scores[1].logprob:.4f}" in table and "<b>" not in table and "&lt;b&gt;" in table
    text = pretty(scores)
    assert text.endswith("... 10 more]") and max(map(len, text.splitlines())) < 170
    assert type(pickle.loads(pickle.dumps(scores))) is list
