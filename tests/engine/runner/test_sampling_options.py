"""Each sampling option, against transformers' own logits processors where it has one."""

import json
import math
import shutil
from collections import Counter

import pytest
import torch
import transformers as hf

from inproc_llm import LLMError
from tests.engine.support import BACKENDS, ENDLESS, outcome, together
from tests.tiny import END, VOCAB, oracle_logprobs, random_prompt, scripted

PROMPT = random_prompt(21)
DRAWS = {"cpu": 3000, "reference": 400}


@pytest.fixture(params=BACKENDS)
def llm(request, make_llm):
    return make_llm(backend=request.param)


def openai_penalties(presence, frequency):
    """transformers has no such processor: this is the formula in OpenAI's manual."""

    def processor(ids, scores):
        counts = torch.bincount(ids[0, len(PROMPT) :], minlength=VOCAB)
        return scores - frequency * counts - presence * (counts > 0)

    return processor


def processors_for(options):
    """In the order in which transformers' `generate` applies them."""
    get = options.get
    makers = {
        "repetition_penalty": hf.RepetitionPenaltyLogitsProcessor,
        "presence_penalty": lambda value: openai_penalties(value, 0),
        "frequency_penalty": lambda value: openai_penalties(0, value),
        "logit_bias": lambda bias: hf.SequenceBiasLogitsProcessor(
            {(int(token),): float(value) for token, value in bias.items()}
        ),
        "min_tokens": lambda count: hf.MinNewTokensLengthLogitsProcessor(
            len(PROMPT), count, [END, *get("stop_token_ids", [])]
        ),
        "temperature": hf.TemperatureLogitsWarper,
        "top_k": hf.TopKLogitsWarper,
        "top_p": hf.TopPLogitsWarper,
        "min_p": hf.MinPLogitsWarper,
    }
    return hf.LogitsProcessorList(make(get(name)) for name, make in makers.items() if get(name))


@torch.no_grad()
def distributions(oracle, output, options):
    """Row `k` is what transformers would sample from after `k` tokens of `output`."""
    ids = torch.tensor([PROMPT + output])
    logits, processors = oracle(ids).logits, processors_for(options)
    lengths = range(len(PROMPT), ids.shape[1] + 1)
    return torch.cat([processors(ids[:, :n], logits[:, n - 1]) for n in lengths]).softmax(-1)


def assert_drawn_from(samples, probabilities):
    """A chi-squared test at about five standard deviations, with rare outcomes pooled."""
    counts = torch.bincount(torch.tensor(samples), minlength=len(probabilities)).double()
    expected = probabilities.double() * len(samples)
    assert not counts[expected == 0].any()
    assert counts[expected > 15].all()
    rare = expected < 8
    cells = [*zip(counts[~rare], expected[~rare], strict=True)]
    if expected[rare].sum() >= 8:
        cells.append((counts[rare].sum(), expected[rare].sum()))
    statistic = sum((seen - due) ** 2 / due for seen, due in cells)
    assert statistic < len(cells) + 5 * math.sqrt(2 * len(cells)) + 5


@pytest.mark.any_device
@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 0.4},
        {"presence_penalty": 1.5},
        {"presence_penalty": -1.5},
        {"frequency_penalty": 1.5},
        {"frequency_penalty": -0.7},
        {"logit_bias": {7: 3.5, 270: 3.0}},
        {"logit_bias": {"7": 4}},
        {"logit_bias": {END: 100}, "min_tokens": 9},
        {"logit_bias": {5: 100}, "min_tokens": 4, "stop_token_ids": [5]},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "logit_bias": {PROMPT[0]: 6}},
    ],
    ids=str,
)
def test_greedy_with_penalties_and_bias_is_transformers(llm, tiny_oracle, options):
    plain, edited = together(
        llm, [llm.generate(PROMPT, max_tokens=60, **given) for given in ({}, options)]
    )
    expected = distributions(tiny_oracle, edited.token_ids, options).argmax(-1)
    assert edited.token_ids == expected[:-1].tolist() != plain.token_ids
    if "min_tokens" in options:
        assert (len(edited.token_ids), edited.finish_reason) == (
            options["min_tokens"] + 1,
            "stop",
        )


@pytest.mark.any_device
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.4},
        {"temperature": 3.0, "top_k": 5},
        {"top_p": 0.5},
        {"min_p": 0.3},
        {"temperature": 0.7, "top_k": 30, "top_p": 0.8, "min_p": 0.05},
        {"temperature": 1.5, "top_k": 12, "repetition_penalty": 0.5, "logit_bias": {3: 4.0}},
    ],
    ids=str,
)
def test_samples_follow_transformers_distribution(llm, tiny_oracle, options):
    reply = llm.sync.generate(PROMPT, n=DRAWS[llm.stats().backend], max_tokens=1, seed=1, **options)
    samples = [choice.token_ids[0] for choice in reply.choices]
    assert_drawn_from(samples, distributions(tiny_oracle, [], options)[0])


def test_successive_tokens_have_independent_noise(tiny_llm):
    def four_sided_die(output_ids, logits):
        return torch.where(torch.arange(VOCAB) < 4, 0.0, -math.inf)

    options = {"temperature": 1, "seed": 2, "logits_processors": [four_sided_die]}
    reply = tiny_llm.sync.generate([1], n=8, max_tokens=100, **options)
    throws = torch.tensor([choice.token_ids for choice in reply.choices])
    for first, second in [(throws[:, ::2], throws[:, 1::2]), (throws[::2], throws[1::2])]:
        assert_drawn_from((4 * first + second).flatten().tolist(), torch.full((16,), 1 / 16))


@pytest.mark.any_device
def test_each_request_of_a_batch_keeps_its_own_options(llm, tiny_oracle):
    mix = [
        {"temperature": 2.0, "top_k": 3},
        {"temperature": 0.5, "top_p": 0.3, "presence_penalty": 2.0},
        {"temperature": 1.0, "min_p": 0.6, "repetition_penalty": 1.5},
        {"temperature": 1.0, "top_k": 1},
    ]
    common = {"max_tokens": 30, "seed": 3, **ENDLESS}
    replies = together(llm, [llm.generate(PROMPT, **common, **options) for options in mix])
    for options, reply in zip(mix, replies, strict=True):
        allowed = distributions(tiny_oracle, reply.token_ids, options) > 0
        assert allowed[range(30), reply.token_ids].all()
        assert outcome(reply) == outcome(llm.sync.generate(PROMPT, **common, **options))


@pytest.mark.any_device
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1e-30},
        {"temperature": 1e-60},
        {"top_p": 1e-9},
        {"top_p": 1e-60},
        {"min_p": 1.0},
        {"top_k": 1, "temperature": 1e4},
        {"temperature": 0, "top_p": 0.9, "top_k": 50},
    ],
    ids=str,
)
def test_the_extreme_of_each_filter_is_greedy(llm, options):
    greedy = llm.sync.generate(PROMPT, max_tokens=12)
    assert outcome(llm.sync.generate(PROMPT, max_tokens=12, **options)) == outcome(greedy)


def test_a_seed_repeats_and_no_seed_does_not(llm):
    def sample(**options):
        reply = llm.sync.generate(PROMPT, temperature=1, max_tokens=12, **ENDLESS, **options)
        return tuple(reply.token_ids)

    state = torch.random.get_rng_state()
    seeds = [0, 1, -1, 2**32, 2**64, 2**64 + 1, None, None]
    assert len({sample(seed=seed) for seed in seeds}) == len(seeds)
    assert {sample(seed=5, top_k=k) for k in (None, 0, -1, VOCAB, 10**12)} == {sample(seed=5)}
    assert torch.equal(torch.random.get_rng_state(), state)


@pytest.mark.any_device
def test_a_seed_gives_the_same_sample_on_both_back_ends(make_llm):
    options = {"temperature": 0.9, "top_p": 0.9, "seed": 4, "n": 3, "max_tokens": 20}
    first, second = (make_llm(backend=name).sync.generate(PROMPT, **options) for name in BACKENDS)
    assert outcome(first) == outcome(second)


def test_unset_options_come_from_the_generation_config(tiny_folder, tmp_path, make_llm):
    defaults = {"temperature": 0.6, "top_k": 4, "repetition_penalty": 1.4}
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, **defaults}))
    sampling, plain = make_llm(folder), make_llm()

    def run(llm, **options):
        return outcome(llm.sync.generate(PROMPT, max_tokens=25, seed=6, **options))

    assert run(sampling) == run(plain, **defaults) != run(plain)
    assert run(sampling, top_k=0) == run(plain, **{**defaults, "top_k": 0})
    assert run(sampling, temperature=0, repetition_penalty=1) == run(plain)
    assert run(plain, top_k=9) == run(plain, top_k=9, temperature=1) != run(plain)


def test_lengths(make_llm):
    llm = make_llm(max_context=40)
    for options, count in [
        ({}, 19),
        ({"max_tokens": 10**12}, 19),
        ({"max_completion_tokens": 3}, 3),
        ({"max_tokens": 0}, 0),
        ({"min_tokens": 30}, 19),
    ]:
        reply = llm.sync.generate(PROMPT, **ENDLESS, **options)
        assert (len(reply.token_ids), reply.finish_reason) == (count, "length")
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (21, count)
    assert len(llm.sync.generate(random_prompt(39)).token_ids) == 1


@pytest.mark.parametrize(
    ("options", "text", "count", "matched"),
    [
        ({}, "ab;c", 6, END),
        ({"skip_special_tokens": False}, "a<|im_start|>b;c", 6, END),
        ({"ignore_eos": True}, "ab;cdd", 8, None),
        ({"ignore_eos": True, "stop_token_ids": [END]}, "ab;c", 6, END),
        ({"stop_token_ids": [ord(";")]}, "ab", 4, ord(";")),
        ({"stop_token_ids": [ord(";")], "include_stop": True}, "ab;", 4, ord(";")),
        ({"stop": "b;"}, "a", 4, "b;"),
        ({"stop": ["b;"], "include_stop": True}, "ab;", 4, "b;"),
        ({"stop": "b", "min_tokens": 4}, "ab;c", 6, END),
        ({"stop": "im_start"}, "ab;c", 6, END),
    ],
    ids=str,
)
def test_what_ends_a_reply(tiny_llm, options, text, count, matched):
    script = [*b"a", 257, *b"b;c", END, *b"d"]
    reply = tiny_llm.sync.generate(
        PROMPT, max_tokens=8, logits_processors=[scripted(script)], **options
    )
    assert (reply.text, len(reply.token_ids), reply.matched_stop) == (text, count, matched)
    assert reply.finish_reason == ("length" if matched is None else "stop")


@pytest.mark.any_device
def test_processors_run_in_order_on_the_output_so_far(llm, tiny_oracle):
    seen = {}

    def negate_in_place(output_ids, logits):
        seen[tuple(output_ids)] = logits.log_softmax(-1)
        return logits.neg_()

    def ban_the_best(output_ids, logits):
        return logits.index_fill(0, logits.argmax(), -math.inf).double()

    processors = [negate_in_place, ban_the_best]
    reply = llm.sync.generate(
        PROMPT, max_tokens=9, logprobs=0, logits_processors=processors, **ENDLESS
    )
    output = reply.token_ids
    raw = oracle_logprobs(tiny_oracle, PROMPT + output)[len(PROMPT) - 1 : -1]
    assert output == raw.argsort(-1)[:, 1].tolist()
    found = torch.stack([seen[tuple(output[:count])] for count in range(9)])
    torch.testing.assert_close(found, raw, atol=1e-3, rtol=0)
    reported = [entry.logprob for entry in reply.logprobs]
    assert reported == pytest.approx(raw[range(9), output].tolist(), abs=1e-3)


@pytest.mark.any_device
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_bad_processor_fails_its_own_request_only(llm, temperature):
    def raises(output_ids, logits):
        return logits if len(output_ids) < 2 else 1 / 0

    def exits(output_ids, logits):
        raise SystemExit

    def stops_iteration(output_ids, logits):
        return next(iter(()))

    bad = {
        raises: (ZeroDivisionError, "division"),
        exits: (LLMError, "SystemExit"),
        stops_iteration: (Exception, "StopIteration"),
        lambda ids, logits: None: (LLMError, "NoneType"),
        lambda ids, logits: logits[:5]: (LLMError, rf"\({VOCAB},\).*\(5,\)"),
        lambda ids, logits: logits * math.nan: (LLMError, "NaN"),
        lambda ids, logits: logits.index_fill(0, torch.tensor(9), math.nan): (LLMError, "NaN"),
        lambda ids, logits: logits - math.inf: (LLMError, "ruled out"),
    }
    options = {"max_tokens": 6, "temperature": temperature, "seed": 7, "n": 2, "logprobs": 1}
    calls = [llm.generate(PROMPT, logits_processors=[f], **options) for f in bad]
    *errors, good = together(llm, [*calls, llm.generate(PROMPT, **options)], return_exceptions=True)
    for error, (kind, message) in zip(errors, bad.values(), strict=True):
        with pytest.raises(kind, match=message):
            raise error
    assert outcome(good) == outcome(llm.sync.generate(PROMPT, **options))


@pytest.mark.any_device
def test_an_infinite_logit_is_certain(llm):
    def force(output_ids, logits):
        return logits.index_fill(0, torch.tensor(65), math.inf)

    reply = llm.sync.generate(PROMPT, n=4, top_p=0.9, max_tokens=3, logits_processors=[force])
    assert Counter(choice.text for choice in reply.choices) == {"AAA": 4}
