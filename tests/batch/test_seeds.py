"""The setting `seed` in a batch, and in one that is resumed."""

import asyncio
import io

import pandas
import pytest

from inproc_llm import Request
from tests.batch.test_checkpoint_rows import run

SAMPLED = {"temperature": 2, "max_tokens": 6, "ignore_eos": True}
ROWS = ["a"] * 6


def tokens(replies):
    return [tuple(reply.token_ids) for reply in replies]


@pytest.mark.parametrize("same_engine", [True, False])
def test_a_resumed_batch_gives_the_rows_of_an_uninterrupted_one(make_llm, tmp_path, same_engine):
    whole = make_llm(seed=5)
    expected, following = (tokens(whole.sync.chat_batch(ROWS, **SAMPLED)) for _ in range(2))
    assert len({*expected, *following}) == 12

    llm, path = make_llm(seed=5), tmp_path / "run.jsonl"
    run(llm, path, ROWS[:2], **SAMPLED)
    pandas.read_json(io.StringIO(path.read_text()), lines=True).to_json(
        path, orient="records", lines=True
    )
    llm = llm if same_engine else make_llm(seed=5)
    replies, ran = run(llm, path, ROWS, **SAMPLED)
    assert (tokens(replies), ran) == (expected, 4)
    if not same_engine:
        assert tokens(llm.sync.chat_batch(ROWS, **SAMPLED)) == following


def test_the_setting_counts_only_for_rows_that_it_seeds(make_llm, tmp_path):
    path = tmp_path / "run.jsonl"
    rows = [Request("a", temperature=0), Request("a", seed=1), "a"]
    ran = [run(make_llm(seed=seed), path, rows, **SAMPLED)[1] for seed in (None, 5, -5, 5)]
    assert ran == [3, 1, 1, 0]


def test_batches_that_run_together_give_what_they_give_in_turn(make_llm):
    def batches(llm):
        return [llm.chat_batch(ROWS, **SAMPLED) for _ in range(2)]

    async def together(llm):
        return await asyncio.gather(*batches(llm))

    in_turn = map(asyncio.run, batches(make_llm(seed=5, max_running=1)))
    at_once = asyncio.run(together(make_llm(seed=5, max_running=1)))
    assert list(map(tokens, at_once)) == list(map(tokens, in_turn))
