"""Completions and embeddings, against `generate`, `embed` and transformers."""

import json

import pytest
import torch
from openai.types import CreateEmbeddingResponse

from tests.openai_api.support import complete_both_ways, whole
from tests.tiny import END, oracle_logprobs


@pytest.mark.parametrize(
    ("prompt", "prompts"),
    [
        ("Hi", ["Hi"]),
        ([72, 105], [[72, 105]]),
        (["One", "Two and more", "One"], ["One", "Two and more", "One"]),
        ([[1, 2, 3], [4]], [[1, 2, 3], [4]]),
    ],
)
def test_each_prompt_gets_what_generate_gives(llm, client, prompt, prompts, token_by_token):
    fields = {"n": 2, "seed": 3, "temperature": 1.0, "logprobs": 2, "max_tokens": 7}
    extra = {"regex": "[a-cé😀]{9}"}
    completion, _ = complete_both_ways(
        client, prompt=prompt, best_of=2, extra_body={**extra, "return_token_ids": True}, **fields
    )
    replies = [llm.sync.generate(each, **fields, **extra) for each in prompts]
    expected = [
        {**shaped, "token_ids": choice.token_ids, "prompt_token_ids": reply.prompt_token_ids}
        for reply in replies
        for choice, shaped in zip(reply.choices, reply.to_openai()["choices"], strict=True)
    ]
    assert completion["choices"] == [{**c, "index": index} for index, c in enumerate(expected)]
    for name in ("prompt_tokens", "completion_tokens"):
        assert completion["usage"][name] == sum(getattr(reply.usage, name) for reply in replies)


def test_the_default_length_is_openais(client):
    completion, _ = complete_both_ways(client, prompt="Hi", extra_body={"ignore_eos": True})
    assert completion["usage"]["completion_tokens"] == 16


@pytest.mark.parametrize("as_ids", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_gives_the_prompt_and_its_logprobs(client, tiny_oracle, as_ids, max_tokens):
    texts = ["é, né", "x"]
    prompts = [list(text.encode()) for text in texts] if as_ids else texts
    fields = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "logit_bias": {"97": 100}}
    completion, _ = complete_both_ways(client, prompt=prompts, **fields)
    for text, choice in zip(texts, completion["choices"], strict=True):
        assert choice["text"] == text + "a" * max_tokens
        ids, logprobs = list(choice["text"].encode()), choice["logprobs"]
        table = oracle_logprobs(tiny_oracle, ids)
        expected = [table[place, token].item() for place, token in enumerate(ids[1:])]
        assert logprobs["token_logprobs"] == [None, *(pytest.approx(x, abs=1e-4) for x in expected)]
        best = [max(top.values()) for top in logprobs["top_logprobs"][1:]]
        assert best == pytest.approx(table[:-1].max(1).values.tolist(), abs=1e-4)
    logprobs = completion["choices"][0]["logprobs"]
    assert logprobs["tokens"][:3] == ["bytes:\\xc3", "bytes:\\xa9", ","]
    assert logprobs["text_offset"] == [0, 0, 1, 2, 3, 4, 4, 5, 6][: 7 + max_tokens]


def test_echo_lists_an_end_token_so_that_harnesses_can_count_from_the_end(client):
    fields = {"echo": True, "logprobs": 1, "max_tokens": 1, "logit_bias": {str(END): 100}}
    [choice] = complete_both_ways(client, prompt=[72, 105], **fields)[0]["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("Hi", ["H", "i", "<|im_end|>"])


def test_echo_places_the_tokens_of_a_truncated_prompt(client):
    fields = {"echo": True, "logprobs": 0, "extra_body": {"truncate_prompt_tokens": 2}}
    [choice] = complete_both_ways(client, prompt="Hello", max_tokens=0, **fields)[0]["choices"]
    assert (choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]) == (["l", "o"], [3, 4])


def test_echo_without_logprobs(client):
    fields = {"echo": True, "max_tokens": 2, "logit_bias": {"97": 100}, "n": 2}
    completion, _ = complete_both_ways(client, prompt=["Hi", "Ho"], **fields)
    assert [choice["text"] for choice in completion["choices"]] == ["Hiaa"] * 2 + ["Hoaa"] * 2


@pytest.mark.parametrize("given", ["Hé", [1, 2], ["Hé", "A longer one"], [[1, 2], [3]]])
@pytest.mark.parametrize(
    "extra", [{}, {"pooling": "mean", "normalize": False}, {"truncate_prompt_tokens": 2}]
)
def test_embeddings_are_those_of_embed(llm, client, given, extra):
    before = llm.stats().prompt_tokens
    expected = llm.sync.embed([given] if given == [1, 2] else given, **extra)
    tokens = llm.stats().prompt_tokens - before
    fields = {"input": given, "extra_body": extra}
    floats = whole(client.embeddings, CreateEmbeddingResponse, encoding_format="float", **fields)
    assert [row["embedding"] for row in floats["data"]] == expected.tolist()
    assert [row["index"] for row in floats["data"]] == list(range(len(expected)))
    assert floats["usage"] == {"prompt_tokens": tokens, "total_tokens": tokens}
    # Left to itself, the client asks for base64 and decodes it.
    raw = client.embeddings.with_raw_response.create(model="default", **fields)
    assert isinstance(json.loads(raw.content)["data"][0]["embedding"], str)
    assert torch.equal(torch.tensor([row.embedding for row in raw.parse().data]), expected)


def test_a_huge_text_that_is_truncated_is_not_tokenized_whole_to_count_it(llm, client, monkeypatch):
    monkeypatch.setattr(llm.tokenizer, "encode", None)
    keep = {"truncate_prompt_tokens": 5}
    found = client.embeddings.create(model="default", input="ab " * 1_000_000, extra_body=keep)
    assert found.usage.prompt_tokens == 5
    assert found.data[0].embedding == llm.sync.embed("b ab ")[0].tolist()
