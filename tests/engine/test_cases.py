"""Faults that other engines shipped. No batch, cache or draft may change a result."""

import math

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from inproc_llm import ContextLengthError
from inproc_llm.engine import memory
from inproc_llm.engine.limits import PAGE_SIZE
from inproc_llm.engine.scheduler.scheduler import Scheduler
from tests.engine.support import (
    ALONE,
    BACKENDS,
    ENDLESS,
    Foresight,
    outcome,
    stream,
    streamed,
    together,
)
from tests.tiny import (
    END,
    assert_greedy_matches,
    byte_tokenizer,
    random_prompt,
    save_tiny,
    scripted,
)

PROMPT = random_prompt(11)
WORDS = [" the", " end", "less", " road", "ing"]


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(params=["sampled in the step", "scripted"])
def drafting(request, make_llm, backend):
    """An engine whose perfect drafter has one token come alone and then six at once.

    Gives the ten distinct tokens that it writes, and a function that streams them.
    """
    proposer = Foresight()
    llm = make_llm(backend=backend, speculate=proposer, draft_tokens=5)
    steering = {}
    if request.param == "scripted":
        steering["logits_processors"] = [scripted(list(b"abcdefghij"))]
    else:
        steering |= {"temperature": 5, "seed": 1}
    output = llm.sync.generate(PROMPT, max_tokens=10, **steering).token_ids
    assert len(set(output)) == 10
    proposer.texts = [PROMPT + output]

    def run(**options):
        before = llm.stats()
        deltas, reply = stream(llm, PROMPT, logprobs=0, **steering, **options)
        after = llm.stats()
        assert reply.usage.completion_tokens == len(reply.token_ids) == len(reply.logprobs)
        assert after.generated_tokens - before.generated_tokens == len(reply.token_ids)
        assert reply.usage.accepted_tokens < len(reply.token_ids)
        return [len(delta.token_ids) for delta in deltas], reply

    return output, run


@pytest.mark.any_device
def test_a_stop_token_inside_an_accepted_draft_ends_it_there(drafting):
    output, run = drafting
    for offset in range(1, 7):
        sizes, reply = run(stop_token_ids=[output[offset]], max_tokens=10)
        assert (sizes, reply.token_ids) == ([1, offset], output[: 1 + offset])
        assert (reply.finish_reason, reply.matched_stop) == ("stop", output[offset])


@pytest.mark.any_device
def test_a_stop_and_max_tokens_in_one_draft_the_earlier_wins(drafting):
    output, run = drafting
    for stop_at, count, reason in [(3, 3, "stop"), (5, 5, "stop"), (6, 5, "length")]:
        sizes, reply = run(stop_token_ids=[output[stop_at - 1]], max_tokens=5)
        assert (sizes, reply.token_ids) == ([1, count - 1], output[:count])
        assert reply.finish_reason == reason


@pytest.mark.any_device
@pytest.mark.parametrize("offset", range(1, 7))
def test_the_end_token_inside_an_accepted_draft(make_llm, offset):
    script = [*b"abcdefg"[:offset], END, *b"never"]
    llm = make_llm(speculate=Foresight(PROMPT + script), draft_tokens=5)
    deltas, reply = stream(llm, PROMPT, logits_processors=[scripted(script)])
    assert (reply.text, reply.token_ids) == ("abcdefg"[:offset], script[: offset + 1])
    assert (len(deltas), reply.finish_reason) == (2, "stop")
    assert reply.usage.completion_tokens == llm.stats().generated_tokens == offset + 1


@pytest.fixture(scope="module")
def wordy_folder(tmp_path_factory):
    """The tiny model with a few tokens of several letters, from id 259 on."""
    vocab = byte_tokenizer().get_vocab()
    vocab |= {word.replace(" ", "Ġ"): 259 + place for place, word in enumerate(WORDS)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    folder = tmp_path_factory.mktemp("wordy")
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>")
    save_tiny(folder, tokenizer=wrapped, max_position_embeddings=8192)
    return folder


@pytest.mark.parametrize("drafted", [False, True])
@pytest.mark.parametrize(
    ("options", "text", "count", "matched"),
    [
        ({"stop": ["road", "less"]}, " the end", 3, "less"),
        ({"stop": ["ad", "ro"]}, " the endless ", 4, "ro"),
        ({"stop": "ndless ro"}, " the e", 4, "ndless ro"),
        ({"stop": "ndless ro", "include_stop": True}, " the endless ro", 4, "ndless ro"),
        ({"stop": "ndless row"}, " the endless roading", 6, END),
        ({"stop": "roading on"}, " the endless roading", 6, END),
        ({"stop": "ndless ro", "max_tokens": 3}, " the endless", 3, None),
    ],
    ids=str,
)
def test_stop_strings_across_tokens(wordy_folder, make_llm, drafted, options, text, count, matched):
    script = [*range(259, 259 + len(WORDS)), END]
    llm = make_llm(wordy_folder, speculate=Foresight(PROMPT + script) if drafted else None)
    deltas, reply = stream(llm, PROMPT, logits_processors=[scripted(script)], **options)
    assert (reply.text, reply.token_ids, reply.matched_stop) == (text, script[:count], matched)
    assert len(deltas) == (2 if drafted else count)


def test_an_emoji_that_arrives_byte_by_byte_appears_once_whole(tiny_llm):
    script = scripted([*"a🦉b".encode(), END])
    deltas, _ = stream(tiny_llm, PROMPT, logits_processors=[script], stop="🦊")
    assert [delta.text for delta in deltas] == ["a", "", "", "", "🦉", "b", ""]


def test_real_replacement_characters_do_not_hold_back_the_stream(wordy_folder, make_llm):
    text = "\ufffd" * 2000
    script = [*text.encode(), END]
    llm = make_llm(wordy_folder, speculate=Foresight(PROMPT + script), draft_tokens=29)
    deltas, reply = stream(llm, PROMPT, logits_processors=[scripted(script)], stop="never")
    assert reply.text == text
    assert {len(delta.text) for delta in deltas[1:]} == {10}


@pytest.mark.any_device
@pytest.mark.parametrize("length", [pages * PAGE_SIZE + d for pages in (1, 2) for d in (-1, 0, 1)])
def test_prompts_that_end_at_a_page_boundary(make_llm, tiny_oracle, backend, length):
    llm = make_llm(backend=backend)
    options = {"max_tokens": PAGE_SIZE + 2, "logprobs": 0, **ENDLESS}
    in_a_row = [llm.sync.generate(random_prompt(length), **options) for _ in range(2)]
    at_once = together(llm, [llm.generate(random_prompt(length, 1), **options) for _ in range(2)])
    for first, second in (in_a_row, at_once):
        assert_greedy_matches(tiny_oracle, first)
        assert_greedy_matches(tiny_oracle, second)
        reusable = (length - 1) // PAGE_SIZE * PAGE_SIZE
        assert (first.usage.cached_tokens, second.usage.cached_tokens) == (0, reusable)


@pytest.mark.any_device
def test_a_page_is_reused_only_after_the_same_prefix(make_llm, tiny_oracle, backend):
    llm = make_llm(backend=backend)
    a, b, c = (random_prompt(PAGE_SIZE, seed) for seed in range(3))
    options = {"max_tokens": 20, "logprobs": 0, **ENDLESS}
    answer = llm.sync.generate(a + b, **options).token_ids
    for prompt, pages in [(c + b + c, 0), (b + a, 0), (a + a + b, 1), (a + b + answer + c, 3)]:
        reply = llm.sync.generate(prompt, **options)
        assert_greedy_matches(tiny_oracle, reply)
        assert reply.usage.cached_tokens == pages * PAGE_SIZE


@pytest.mark.any_device
@pytest.mark.parametrize("drafted", [False, True])
def test_eight_requests_in_a_cache_for_three(make_llm, backend, drafted):
    prompts = [random_prompt(32) + random_prompt(5, seed=row + 1) for row in range(8)]
    options = {"temperature": 1, "max_tokens": 40, "repetition_penalty": 1.2, **ENDLESS}
    options |= {"frequency_penalty": 0.5, "presence_penalty": 0.3, "min_tokens": 30}

    def run(llm):
        streams = [llm.generate_stream(p, seed=row, **options) for row, p in enumerate(prompts)]
        return [reply for _, reply in together(llm, map(streamed, streams))]

    expected = run(make_llm(backend=backend, **ALONE))
    proposer = Foresight(*(reply.prompt_token_ids + reply.token_ids for reply in expected))
    cache = 32 + 3 * 48
    llm = make_llm(backend=backend, kv_cache_tokens=cache, speculate=proposer if drafted else None)
    assert list(map(outcome, run(llm))) == list(map(outcome, expected))
    stats = llm.stats()
    assert stats.preemptions and bool(stats.accepted_tokens) == drafted
    assert (stats.prompt_tokens, stats.generated_tokens) == (8 * 37, 8 * 40)


@pytest.mark.any_device
def test_a_prompt_that_can_never_fit_fails_at_once_and_alone(make_llm, tiny_oracle):
    llm = make_llm(kv_cache_tokens=64)
    calls = [llm.generate(random_prompt(n), logprobs=0, **ENDLESS) for n in (100, 10, 63)]
    error, short, tight = together(llm, calls, return_exceptions=True)
    with pytest.raises(ContextLengthError, match=r"100 tokens.*64 tokens.*kv_cache_tokens"):
        raise error
    for reply, count in [(short, 54), (tight, 1)]:
        assert (len(reply.token_ids), reply.finish_reason) == (count, "length")
        assert_greedy_matches(tiny_oracle, reply)


@pytest.mark.any_device
@pytest.mark.parametrize("prefix_cache", [True, False])
def test_four_streamed_samples_with_a_seed(make_llm, backend, prefix_cache, steps):
    llm = make_llm(backend=backend, prefix_cache=prefix_cache, speculate=None)
    options = {"n": 4, "seed": 3, "max_tokens": 12, "stop_token_ids": list(range(20))}
    prompt = random_prompt(10 * PAGE_SIZE + 1)
    _, reply = stream(llm, prompt, **options)
    assert len({tuple(choice.token_ids) for choice in reply.choices}) == 4
    assert {choice.finish_reason for choice in reply.choices} == {"stop", "length"}
    # The prompt ran once. Where steps overlap, a sample that stops has one more row in flight.
    stopped = sum(choice.finish_reason == "stop" for choice in reply.choices)
    wasted = sum(steps) - 10 * PAGE_SIZE - reply.usage.completion_tokens
    assert 0 <= wasted <= stopped * llm._runtime.engine._core.runner.host_io.overlaps
    assert outcome(stream(llm, prompt, **options)[1]) == outcome(reply)


def test_drafts_keep_logprobs_and_never_bring_a_banned_token(make_llm, tiny_oracle, backend):
    proposer = Foresight()
    llm = make_llm(backend=backend, speculate=proposer, draft_tokens=5)
    options = {"max_tokens": 20, "logprobs": 2, **ENDLESS}
    free = llm.sync.generate(PROMPT, **options).token_ids
    banned = next(token for token in free[3:] if token not in free[:3])
    ban = {"logit_bias": {banned: -math.inf}}
    expected = llm.sync.generate(PROMPT, **options, **ban)
    proposer.texts = [PROMPT + free]
    assert_greedy_matches(tiny_oracle, llm.sync.generate(PROMPT, **options))
    reply = llm.sync.generate(PROMPT, **options, **ban)
    assert reply.usage.accepted_tokens and banned not in reply.token_ids
    assert reply.token_ids == expected.token_ids
    found, due = ([entry.logprob for entry in one.logprobs] for one in (reply, expected))
    assert found == pytest.approx(due, abs=0 if backend == "auto" else 1e-4)


@pytest.mark.parametrize("draft_tokens", [3, 8, 30])
def test_thinking_that_ends_mid_draft_is_followed_by_the_schema(make_llm, draft_tokens):
    template = "{{ messages[0].content }}{% if add_generation_prompt %}<think>\n{% endif %}"
    wish = [*b"Hm.\n</think>\n\nno", *[END] * 20]

    def wishful(output_ids, logits):
        logits[wish[len(output_ids)]] += 100
        logits[END] += 50
        return logits

    options = {"response_format": {"enum": [404]}, "logits_processors": [wishful]}
    proposer = Foresight()
    llm = make_llm(chat_template=template, speculate=proposer, draft_tokens=draft_tokens)
    proposer.texts = [llm.tokenize_chat("Hi", **options) + wish]
    reply = llm.sync.chat("Hi", **options)
    assert (reply.reasoning, reply.text, reply.parsed) == ("Hm.", "404", 404)
    assert reply.usage.accepted_tokens >= 9


@pytest.fixture
def steps(monkeypatch):
    """The rows of each step, having checked that each has a page."""
    rows, schedule = [], Scheduler.schedule

    def noting(scheduler, plan, in_flight):
        if (step := schedule(scheduler, plan, in_flight)) is None:
            return None
        ends = {seq: len(seq.tokens) for seq in step.decodes}
        for seq, own in step.others.items():
            ends[seq] = (len(seq.tokens) - 1 if own.start is None else own.start) + own.num_tokens
        assert all(end <= len(seq.page_table) * PAGE_SIZE for seq, end in ends.items())
        rows.append(len(step.decodes) + sum(own.num_tokens for own in step.others.values()))
        return step

    monkeypatch.setattr(Scheduler, "schedule", noting)
    return rows


@pytest.mark.any_device
@pytest.mark.parametrize("budget", [1, 2, 9, 24])
def test_drafts_count_against_the_step_and_its_pages(make_llm, budget, steps):
    prompts = [random_prompt(length, seed=length) for length in (3, 15, 40, 16, 9)]
    options = {"max_tokens": 25, **ENDLESS}
    alone = make_llm(**ALONE)
    expected = [alone.sync.generate(prompt, **options) for prompt in prompts]
    proposer = Foresight(*(reply.prompt_token_ids + reply.token_ids for reply in expected))
    llm = make_llm(speculate=proposer, draft_tokens=20, max_batch_tokens=budget, kv_cache_tokens=96)
    steps.clear()
    replies = together(llm, [llm.generate(prompt, **options) for prompt in prompts])
    assert list(map(outcome, replies)) == list(map(outcome, expected))
    assert max(steps) == budget
    assert bool(llm.stats().accepted_tokens) == (budget > 1)


def test_a_long_context_loads_in_little_memory(tmp_path, make_llm, monkeypatch):
    oracle = save_tiny(tmp_path, max_position_embeddings=262_144)
    free = memory.psutil.virtual_memory()._replace(available=4_000_000)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: free)
    llm = make_llm(tmp_path)
    capacity = llm.stats().kv_tokens_capacity
    assert 1000 < capacity < 10_000
    assert_greedy_matches(oracle, llm.sync.generate(random_prompt(900), max_tokens=4, logprobs=0))
    with pytest.raises(ContextLengthError, match=f"KV cache holds {capacity:,}"):
        llm.sync.generate(random_prompt(capacity + 1))
