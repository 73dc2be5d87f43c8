"""Overlapped steps and graphs give the tokens of transformers, or of plain blocking steps."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from inproc_llm import LLMError
from inproc_llm.engine.scheduler.output import DraftPlan
from tests.pretend_gpu import Rig, load_reference, put_on_gpu, tokens_of
from tests.tiny import VOCAB, oracle_logprobs, random_prompt


@pytest.fixture(scope="module")
def model(tiny_folder):
    return load_reference(tiny_folder)


@pytest.fixture
def on_gpu(model, monkeypatch):
    return lambda **settings: Rig(model, put_on_gpu(model, monkeypatch), **settings)


def assert_greedy(oracle, prompt, output, count):
    expected = oracle_logprobs(oracle, prompt + output)[len(prompt) - 1 : -1].argmax(-1)
    assert len(output) == count
    assert output == expected.tolist()


class Drafts:
    """Drafts the known continuation while `active`, and checks what it is shown.

    It has the step in flight finished first, unless it `overlaps`. Each token is spoilt with the
    chance `wrong`.
    """

    speculator = None

    def __init__(self, *texts, active=True, overlaps=False, wrong=0.0):
        self.texts, self.active, self.overlaps, self.wrong = texts, active, overlaps, wrong
        self.observed = 0
        self.rng = random.Random(0)

    def plan(self, context):
        plan, in_flight = DraftPlan(), context.in_flight
        for seq in context.decoding:
            known = next(text for text in self.texts if text[: len(seq.tokens)] == seq.tokens)
            if self.active and in_flight and not self.overlaps:
                return DraftPlan(wait=True)
            if self.active:
                first = len(seq.tokens) + (in_flight.num_pending(seq) if in_flight else 0)
                spoilt = (token ^ (self.rng.random() < self.wrong) for token in known[first:][:3])
                plan.drafts[seq] = [min(token, VOCAB - 1) for token in spoilt]
        return plan

    def observe(self, step, seconds):
        self.observed += 1

    def receive(self, drafts):
        assert not drafts

    def release(self, seq):
        pass


def test_a_mixed_chunked_batch_matches_transformers(on_gpu, tiny_oracle):
    shapes = [(5, 30), (40, 9), (16, 17), (1, 1), (33, 2), (70, 12)]
    requests = [(random_prompt(n, n), {"max_tokens": count}) for n, count in shapes]
    rig = on_gpu(max_batch_tokens=24, max_running=4)
    for (prompt, sampling), updates in zip(requests, rig.run(requests), strict=True):
        assert_greedy(tiny_oracle, prompt, tokens_of(updates), sampling["max_tokens"])
    assert rig.core.totals["generated_tokens"] == sum(count for _, count in shapes)


def test_the_next_step_is_launched_before_the_wait_with_one_copy_each_way(on_gpu):
    rig = on_gpu()
    rig.submit([1, 2, 3], max_tokens=12)
    rig.step(4)
    rig.gpu.log.clear()
    rig.step(3)
    assert rig.gpu.log == ["copy", "launch", "launch", "copy", "wait"] * 3
    assert len(rig.gpu.pending) == 4
    rig.drain()
    assert rig.core.totals["steps"] == 12  # None is wasted on a sample that ends by length.


@pytest.mark.parametrize("stop_at", [0, 1, 10, 11])
def test_the_row_after_a_stop_token_leaves_no_trace(on_gpu, model, stop_at):
    prompt = random_prompt(21)
    text = tokens_of(Rig(model).run([(prompt, {"max_tokens": 20})])[0])
    expected = text[: text.index(text[stop_at]) + 1]
    rig = on_gpu()
    [updates] = rig.run([(prompt, {"stop_token_ids": (text[stop_at],)})])
    assert tokens_of(updates) == expected
    assert updates[-1].finish_info.reason == "stop"
    assert rig.core.totals["generated_tokens"] == len(expected)
    [updates] = rig.run([(prompt + expected, {"max_tokens": 20 - len(expected)})])
    assert updates[-1].finish_info.cached_tokens >= 16
    assert tokens_of(updates) == text[len(expected) :]


def test_pages_of_a_request_aborted_in_flight_can_be_reused_at_once(on_gpu, tiny_oracle):
    rig = on_gpu(kv_cache_tokens=32)
    doomed = rig.submit(random_prompt(20), max_tokens=10)
    rig.step(4)
    doomed.abort()
    assert rig.core.has_work  # Or else weights could be replaced under the step.
    prompt = random_prompt(22, seed=1)
    assert_greedy(tiny_oracle, prompt, tokens_of(rig.run([(prompt, {"max_tokens": 9})])[0]), 9)


def test_a_sample_with_nan_logits_fails_alone(on_gpu, model, tiny_oracle, monkeypatch):
    table = model.embedding.data.clone()
    table[270] = torch.nan
    monkeypatch.setattr(model, "embedding", type(model.embedding)(table, None, *table.shape))
    rig = on_gpu()
    broken, sound = rig.submit([270, 1], max_tokens=5), rig.submit([4, 5], max_tokens=5)
    rig.drain()
    with pytest.raises(LLMError, match="NaN"):
        broken.receive_blocking()
    assert_greedy(tiny_oracle, [4, 5], tokens_of(sound.receive_blocking()), 5)


def test_a_drafter_costs_overlap_only_while_it_drafts(on_gpu, model):
    prompt = random_prompt(9)
    text = prompt + tokens_of(Rig(model).run([(prompt, {"max_tokens": 30})])[0])
    drafter = Drafts(text, active=False)
    rig = on_gpu(drafter=drafter)
    output_queue = rig.submit(prompt, max_tokens=30)
    rig.step(6)
    assert rig.core.totals["steps"] == 5
    assert rig.gpu.pending
    drafter.active = True
    rig.step(7)
    assert rig.core.totals["accepted_tokens"] == 9
    drafter.active = False
    rig.drain()
    assert prompt + tokens_of(output_queue.receive_blocking()) == text
    # All but the first prompt, decode and draft steps, whose times include making graphs.
    assert drafter.observed == rig.core.totals["steps"] - 3


def test_graphs_made_at_load_are_the_only_ones(on_gpu, tiny_oracle):
    rig = on_gpu(graphs="load", max_batch_tokens=16, max_running=2)
    captures = 5 * 7  # Five sizes of the forward pass, and of each variant of the sampling.
    assert rig.gpu.log.count("capture") == captures
    prompt = random_prompt(90)
    assert_greedy(tiny_oracle, prompt, tokens_of(rig.run([(prompt, {"max_tokens": 6})])[0]), 6)
    rig.run([(prompt, {"max_tokens": 3, "logprobs": 1, "presence_penalty": 1.0})])
    assert rig.gpu.log.count("capture") == captures


def test_a_step_that_reads_the_host_stays_out_of_graphs(model, monkeypatch, tiny_oracle, caplog):
    rig = Rig(model, put_on_gpu(model, monkeypatch, fused=False))
    assert_greedy(tiny_oracle, [7, 8], tokens_of(rig.run([([7, 8], {"max_tokens": 6})])[0]), 6)
    assert "capture" not in rig.gpu.log
    [warning] = caplog.messages
    assert "reads a tensor on the host" in warning


OPTIONS = st.sampled_from(
    [
        {},
        {},
        {"temperature": 1.0, "top_k": 20},
        {"temperature": 0.8, "n": 2},
        {"stop_token_ids": tuple(range(0, 275, 6))},
        {"logprobs": 2},
        {"repetition_penalty": 1.3},
        {"prompt_logprobs": 1},
        {"hidden_states": (1,)},
        {"logprobs": 40, "frequency_penalty": 0.5},
        {"logprobs": 1, "logprobs_mode": "processed", "temperature": 1.0, "top_k": 9},
        {"allowed_token_ids": tuple(range(40)), "min_tokens": 3, "stop_token_ids": (1, 2, 3, 4)},
    ]
)
ARRIVALS = st.tuples(st.integers(0, 4), st.integers(1, 40), st.integers(0, 20), OPTIONS)


@settings(max_examples=12)
@given(
    st.lists(ARRIVALS, min_size=3, max_size=6),
    st.sampled_from([64, 96, 512]),
    st.sampled_from([8, 32]),
    st.sampled_from([None, 0.0, 0.3]),
    st.booleans(),
)
def test_any_mix_equals_blocking_steps(model, arrivals, cache_tokens, batch_tokens, wrong, maps):
    """With `wrong`, drafts that are spoilt so often are checked beside steps in flight."""
    prompts = [random_prompt(40, seed=length % 2)[:length] for _, length, _, _ in arrivals]

    def play(rig):
        output_queues = []
        for prompt, (delay, _, count, options) in zip(prompts, arrivals, strict=True):
            output_queues.append(rig.submit(prompt, max_tokens=count, seed=3, **options))
            rig.step(delay)
        rig.drain()
        results = [output_queue.receive_blocking() for output_queue in output_queues]
        numbers = []
        for output in (output for outputs in results for output in outputs):
            for packed in (output.logprobs, output.finish_info.prompt_logprobs):
                numbers += packed.logprobs if packed else ()
            for states in (output.finish_info.hidden_states or {}).values():
                numbers += states.flatten().tolist()
        tokens = [(tokens_of(outputs, 0), tokens_of(outputs, 1)) for outputs in results]
        return tokens, torch.tensor(numbers)

    expected = play(Rig(model))
    texts = [
        prompt + own for prompt, both in zip(prompts, expected[0], strict=True) for own in both
    ]
    drafter = None if wrong is None else Drafts(*texts, overlaps=True, wrong=wrong)
    with pytest.MonkeyPatch.context() as patch:
        gpu = put_on_gpu(model, patch, maps=maps)
        sizes = {"kv_cache_tokens": cache_tokens, "max_batch_tokens": batch_tokens}
        found = play(Rig(model, gpu, drafter, **sizes))
    assert found[0] == expected[0]
    torch.testing.assert_close(found[1], expected[1], atol=1e-4, rtol=0)


def test_a_step_says_whether_it_made_a_graph(on_gpu, monkeypatch):
    rig, steps = on_gpu(), []
    runner, collect = rig.core.runner, rig.core.runner.collect
    monkeypatch.setattr(runner, "collect", lambda step: steps.append(step) or collect(step))
    rig.run([([1, 2, 3], {"max_tokens": 4})])
    assert [step.is_atypical for step in steps] == [True, True, False, False]


def test_the_loading_threads_modes_stay_out_of_buffers_and_graphs(on_gpu, tiny_oracle):
    with torch.inference_mode(), torch.autocast("cpu"):
        rig = on_gpu(graphs="load", max_batch_tokens=4, max_running=1)
    assert_greedy(tiny_oracle, [7, 8], tokens_of(rig.run([([7, 8], {"max_tokens": 6})])[0]), 6)
