"""The option `lora` in the calls that take many inputs."""

import asyncio

import pytest
import torch

from inproc_llm import InvalidRequestError, Request
from tests.adapters import random_adapter
from tests.tiny import oracle_logprobs, random_prompt


@pytest.fixture(scope="module")
def versions(tiny_oracle):
    return [random_adapter(tiny_oracle, seed) for seed in (1, 2)]


def test_a_checkpoint_knows_an_adapter_by_its_weights(tiny_llm, versions, tmp_path):
    llm, path = tiny_llm.sync, tmp_path / "rows.jsonl"

    def run(lora):
        before = tiny_llm.stats().prompt_tokens
        [reply] = llm.generate_batch([Request("Hello", lora=lora)], max_tokens=8, checkpoint=path)
        ran = tiny_llm.stats().prompt_tokens > before
        assert reply.token_ids == llm.generate("Hello", max_tokens=8, lora=lora).token_ids
        return ran

    llm.load_lora("a", versions[0])
    assert [run(None), run(False), run("a"), run("a")] == [True, False, True, False]
    llm.load_lora("a", versions[1])
    llm.load_lora("b", versions[0])
    assert [run("a"), run("b")] == [True, False]


@pytest.mark.parametrize("in_rows", [False, True])
def test_a_batch_keeps_one_version_for_all_its_rows(tiny_llm, versions, in_rows):
    llm, options = tiny_llm.sync, {"max_tokens": 8, "temperature": 0}
    row, shared = (Request("Hello", lora="a"), {}) if in_rows else ("Hello", {"lora": "a"})
    llm.load_lora("a", versions[0])
    first = llm.generate("Hello", lora="a", **options).token_ids

    def rows():
        yield row
        llm.load_lora("a", versions[1])
        yield row
        llm.unload_lora("a")
        yield row

    replies = asyncio.run(tiny_llm.generate_batch(rows(), **shared, **options))
    assert [reply.token_ids for reply in replies] == [first] * 3


def test_scores_and_embeddings_match_peft(tiny_llm, versions):
    llm, ids = tiny_llm.sync, random_prompt(40)
    base = llm.score(ids[:-1], [ids[-1:]])
    llm.load_lora("a", versions[0])
    expected = oracle_logprobs(versions[0], ids)[-2, ids[-1]].item()
    [one] = llm.score(ids[:-1], [ids[-1:]], lora="a")
    assert one.logprob == pytest.approx(expected, abs=1e-3)
    assert llm.score_batch([(ids[:-1], ids[-1:])], lora="a") == [one] != base
    with torch.no_grad():
        state = versions[0](torch.tensor([ids]), output_hidden_states=True).hidden_states[-1][:, -1]
    found = llm.embed([ids], normalize=False, lora="a")
    torch.testing.assert_close(found, state, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("bad", ["missing", "", True, 0, ["a"]])
def test_anything_but_a_loaded_name_is_refused(tiny_llm, bad):
    for call in (tiny_llm.sync.chat, tiny_llm.sync.embed, tiny_llm.sync.chat_batch):
        with pytest.raises(InvalidRequestError, match="load_lora"):
            call(["Hi"] if call.__name__ != "chat" else "Hi", lora=bad)
