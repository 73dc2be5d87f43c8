"""Logprobs, prompt logprobs and hidden states against transformers, however a request is run."""

import pytest
import torch

from tests.engine.support import BACKENDS, ENDLESS, Foresight, together
from tests.tiny import VOCAB, oracle_logprobs, random_prompt

PROMPT = random_prompt(150)
SAMPLED = {"temperature": 1.3, "seed": 0, "max_tokens": 40, "presence_penalty": 1.0, **ENDLESS}
LAYERS = [0, 1, 2, -1, -3]


def assert_entries(llm, entries, token_ids, expected, top):
    assert [entry.token_id for entry in entries] == token_ids
    for entry, row in zip(entries, expected, strict=True):
        assert len({other.token_id for other in entry.top}) == top
        found = [other.logprob for other in entry.top]
        assert found == pytest.approx(row.topk(top).values.tolist(), abs=1e-3)
        for one in (entry, *entry.top):
            assert one.logprob == pytest.approx(row[one.token_id].item(), abs=1e-3)
        if entry.token_id < 128:
            assert entry.token == llm.tokenizer.decode([entry.token_id])


def assert_inspected(llm, oracle, reply, top, prompt_top):
    prompt = reply.prompt_token_ids
    assert reply.prompt_logprobs[0] is None
    of_prompt = oracle_logprobs(oracle, prompt)[:-1]
    assert_entries(llm, reply.prompt_logprobs[1:], prompt[1:], of_prompt, prompt_top)
    for choice in reply.choices:
        run = prompt + choice.token_ids[:-1]
        of_output = oracle_logprobs(oracle, run)[len(prompt) - 1 :][: len(choice.token_ids)]
        assert_entries(llm, choice.logprobs, choice.token_ids, of_output, top)
        with torch.no_grad():
            states = oracle(torch.tensor([run]), output_hidden_states=True).hidden_states
        expected = {layer: states[layer][0] for layer in LAYERS}
        torch.testing.assert_close(choice.hidden_states, expected, atol=1e-3, rtol=0)


@pytest.mark.any_device
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("how", ["plain", "chunked", "cached", "preempted", "drafted"])
def test_inspection_is_transformers(make_llm, tiny_oracle, backend, how):
    proposer = Foresight()
    settings = {
        "chunked": {"max_batch_tokens": 13},
        "preempted": {"kv_cache_tokens": 352, "max_batch_tokens": 64},
        "drafted": {"speculate": proposer, "draft_tokens": 5},
    }
    llm = make_llm(backend=backend, **settings.get(how, {}))
    if how in ("cached", "drafted"):
        output = llm.sync.generate(PROMPT, **SAMPLED).token_ids
        # Right for a while, and then a token too early.
        proposer.texts = [PROMPT + output[:9] + output[10:], PROMPT + output]
    asked = {**SAMPLED, "hidden_states": LAYERS}
    first, second = together(
        llm,
        [
            llm.generate(PROMPT, logprobs=4, prompt_logprobs=0, **asked),
            llm.generate(PROMPT[::-1], logprobs=0, prompt_logprobs=3, n=2, **asked),
        ],
    )
    assert_inspected(llm, tiny_oracle, first, top=4, prompt_top=0)
    assert_inspected(llm, tiny_oracle, second, top=0, prompt_top=3)
    assert bool(llm.stats().preemptions) == (how == "preempted")
    if how == "drafted":
        assert 0 < first.usage.accepted_tokens < first.usage.drafted_tokens


@pytest.mark.any_device
@pytest.mark.parametrize("length", [1, 2, 16, 17])
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_the_shortest_requests(tiny_llm, tiny_oracle, length, max_tokens):
    options = {"logprobs": VOCAB, "prompt_logprobs": 1, "hidden_states": LAYERS, "n": 2}
    for _ in range(2):
        reply = tiny_llm.sync.generate(PROMPT[:length], max_tokens=max_tokens, **options)
        assert_inspected(tiny_llm, tiny_oracle, reply, top=VOCAB, prompt_top=1)


def test_openai_spellings_and_asking_for_nothing(tiny_llm):
    def logprobs(**options):
        return tiny_llm.sync.generate(PROMPT, max_tokens=3, **options).logprobs

    assert logprobs(logprobs=True) == logprobs(logprobs=0) != logprobs(logprobs=1)
    assert logprobs(logprobs=True, top_logprobs=2) == logprobs(logprobs=2)
    assert logprobs(logprobs=False) is None
    reply = tiny_llm.sync.generate(PROMPT, max_tokens=1)
    assert reply.logprobs is reply.prompt_logprobs is reply.hidden_states is None


@pytest.mark.any_device
def test_hidden_states_are_the_callers_own(tiny_llm):
    states = tiny_llm.sync.generate(PROMPT, max_tokens=1, hidden_states=[-1]).hidden_states[-1]
    before = states.clone()
    tiny_llm.sync.generate(PROMPT[::-1], max_tokens=4, hidden_states=[-1])
    assert torch.equal(states, before)
    weight = torch.ones(states.shape[1], requires_grad=True)
    (states @ weight).sum().backward()  # A probe can be trained on them.
    torch.testing.assert_close(weight.grad, states.sum(0))
