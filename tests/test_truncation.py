import pytest

from inproc_llm import ContextLengthError, InvalidRequestError
from tests.tiny import random_prompt

LONG = "".join(f"Line {number} says <|im_end|> café.\n" for number in range(20_000))


def test_every_call_keeps_the_last_tokens(tiny_llm):
    llm, prompt, keep = tiny_llm.sync, random_prompt(900), {"truncate_prompt_tokens": 30}
    kept = prompt[-30:]
    reply = llm.generate(prompt, max_tokens=4, prompt_logprobs=0, **keep)
    assert (reply.prompt_token_ids, reply.usage.prompt_tokens) == (kept, 30)
    assert len(reply.prompt_logprobs) == 30
    assert reply.token_ids == llm.generate(kept, max_tokens=4).token_ids
    assert llm.generate(kept[:5], max_tokens=1, **keep).prompt_token_ids == kept[:5]
    assert llm.score(prompt, [[1, 2]], **keep) == llm.score(kept, [[1, 2]])
    assert llm.score_batch([(prompt, [1, 2])], **keep) == llm.score(kept, [[1, 2]])
    assert llm.embed([prompt], "mean", **keep).equal(llm.embed([kept], "mean"))
    assert tiny_llm.tokenize_chat("x" * 900, **keep) == tiny_llm.tokenize_chat("x" * 900)[-30:]


@pytest.mark.parametrize("keep", [1, 7000])
def test_a_text_too_large_to_tokenise_gives_the_ids_of_its_end(smol_llm, keep):
    with pytest.raises(ContextLengthError):
        smol_llm.tokenize_chat(LONG)
    ids = smol_llm.tokenize_chat(LONG, truncate_prompt_tokens=keep)
    assert ids == smol_llm.tokenize_chat(LONG[-100_000:])[-keep:]
    reply = smol_llm.sync.generate(LONG, truncate_prompt_tokens=min(keep, 20), max_tokens=0)
    assert reply.prompt_token_ids == smol_llm.tokenizer.encode(LONG[-1000:])[-min(keep, 20) :]


@pytest.mark.parametrize("bad", [0, -1, 2.5, "8", True])
def test_only_a_positive_count_is_taken(tiny_llm, bad):
    for call in (tiny_llm.sync.chat, tiny_llm.sync.embed):
        with pytest.raises(InvalidRequestError, match="truncate_prompt_tokens"):
            call("Hi", truncate_prompt_tokens=bad)


def test_a_checkpoint_tells_truncations_apart(tiny_llm, tmp_path):
    options = {"max_tokens": 2, "checkpoint": tmp_path / "rows.jsonl"}
    for keep in (4, 6, 4):
        [reply] = tiny_llm.sync.generate_batch(["abcdefgh"], truncate_prompt_tokens=keep, **options)
        assert len(reply.prompt_token_ids) == keep
    assert tiny_llm.stats().prompt_tokens == 10
