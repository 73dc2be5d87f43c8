"""What travels of sliding-window layers and of trained heads, also to and from an older worker."""

import pytest

from inproc_llm import DraftModel
from inproc_llm.engine import sizing
from inproc_llm.rpc.disagg import wire
from tests.engine.test_sliding_window import SMALL
from tests.families import save_family
from tests.rpc.disagg.test_disaggregation import assert_is_greedy
from tests.rpc.pairs import assert_no_prompt_was_computed, run_pair
from tests.spec.heads import save_dflash, save_eagle3
from tests.tiny import random_prompt

PROMPT = random_prompt(100)


def as_an_older_worker(patch, message_with):
    """One message lacks the fields that came with windows and heads."""
    send_json = wire.send_json

    async def send(stream, **fields):
        if message_with in fields:
            del fields["windows"], fields["head"]
        await send_json(stream, **fields)

    patch.setattr(wire, "send_json", send)


@pytest.mark.parametrize("older", [None, "prefill", "decode"])
def test_window_layers_travel_or_the_prompt_is_computed(
    connect, make_llm, tmp_path, monkeypatch, older
):
    oracle = save_family(tmp_path, "qwen2", **SMALL)
    decode = connect(make_llm(tmp_path), role="decode")
    if older:
        as_an_older_worker(monkeypatch, "layout" if older == "prefill" else "first_page")
    if older == "prefill":
        monkeypatch.setattr(sizing, "widest_window", lambda model: 0)
    prefill = connect(make_llm(tmp_path), role="prefill")
    for ids in (PROMPT[:20], PROMPT, PROMPT, PROMPT[:50]):
        for done in run_pair(prefill, decode, ids, n=2, return_logprob=True):
            assert_is_greedy(done, oracle, ids)
    if older == "decode":  # Only the second prompt needs pages that the window has passed.
        assert decode.llm.stats().transfer_fallbacks == 1
    else:
        assert_no_prompt_was_computed(decode)


def head_cache(llm, pages):
    """The head's last layer in the first pages of a cache that has had one request."""
    return llm._runtime.engine._core.runner.cache.tensors[-1][1 : 1 + pages]


@pytest.mark.parametrize("save_head", [save_eagle3, save_dflash])
@pytest.mark.parametrize("sender", ["same head", "another head", "no head"])
def test_a_heads_cache_travels_only_to_the_same_head(
    connect, make_llm, tiny_folder, tiny_oracle, tmp_path, save_head, sender
):
    def llm_with(seed):
        head = DraftModel(save_head(tmp_path / str(seed), tiny_folder, seed))
        return make_llm(speculate=head, draft_tokens=3)

    alone, decode = llm_with(0), connect(llm_with(0), role="decode")
    theirs = make_llm() if sender == "no head" else llm_with(int(sender == "another head"))
    head_cache(decode.llm, 7).fill_(float("nan"))
    (done,) = run_pair(connect(theirs, role="prefill"), decode, PROMPT, return_logprob=True)
    assert_is_greedy(done, tiny_oracle, PROMPT)
    assert_no_prompt_was_computed(decode)
    assert decode.llm.stats().drafted_tokens
    alone.sync.generate(PROMPT, max_tokens=1)
    expected = head_cache(alone, 6)
    assert expected.flatten(1).any(1).all()
    assert head_cache(decode.llm, 6).equal(expected if sender == "same head" else 0 * expected)
