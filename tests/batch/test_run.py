import asyncio
import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inproc_llm import (
    ContextLengthError,
    EngineAsleepError,
    InvalidRequestError,
    Reply,
    Request,
    to_records,
)
from inproc_llm.batch.pacing import Work, run_paced
from tests.conftest import assert_idle
from tests.tiny import assert_greedy_matches, random_prompt
from tests.turnstile import Turnstile, started, until

WORDS = ["one", "two", "three", "four"]


@pytest.mark.parametrize(
    "shape", [list, tuple, iter, np.array, lambda words: pd.Series(words, index=[9, 7, 5, 3])]
)
def test_any_iterable_gives_replies_in_its_order(tiny_llm, shape):
    replies = asyncio.run(tiny_llm.chat_batch(shape(WORDS), max_tokens=3))
    assert [reply.messages[0]["content"] for reply in replies] == WORDS
    assert [r.text for r in replies] == [tiny_llm.sync.chat(w, max_tokens=3).text for w in WORDS]


def test_rows_that_end_out_of_order_match_transformers(make_llm, tiny_oracle):
    llm = make_llm(max_running=3, max_waiting=0)
    rows = [Request(random_prompt(5 + n, n), max_tokens=1 + n * 5 % 11) for n in range(20)]
    replies = llm.sync.generate_batch(rows, logprobs=0, ignore_eos=True)
    for row, reply in zip(rows, replies, strict=True):
        assert reply.prompt_token_ids == row.input
        assert len(reply.token_ids) == row.options["max_tokens"]
        assert_greedy_matches(tiny_oracle, reply)
    assert llm.sync.generate_batch([]) == []


def test_a_rows_options_win(tiny_llm):
    rows = [
        "a",
        Request("a", max_completion_tokens=2, one_of=None),
        Request("a", regex="x{3}", logprobs=1),
        Request("a", logprobs=None, top_logprobs=None),
    ]
    shared = {"max_tokens": 6, "one_of": ["yes"], "logprobs": True, "top_logprobs": 2}
    plain, short, other, bare = tiny_llm.sync.chat_batch(rows, **shared)
    assert (plain.text, len(plain.logprobs[0].top)) == ("yes", 2)
    assert short.token_ids == tiny_llm.sync.chat("a", max_tokens=2).token_ids
    assert (other.text, len(other.logprobs[0].top)) == ("xxx", 1)
    assert bare.logprobs is None
    with pytest.raises(InvalidRequestError, match="Did you mean 'max_tokens'"):
        Request("a", max_token=1)


def test_an_option_given_as_a_generator_holds_for_every_row(tiny_llm):
    replies = tiny_llm.sync.chat_batch(WORDS, one_of=iter(["yes"]), stop=map(str.lower, "S"))
    assert [reply.text for reply in replies] == ["ye"] * 4
    with pytest.raises(InvalidRequestError, match="stop has more than"):
        tiny_llm.sync.chat_batch(WORDS, stop=itertools.repeat("s"))


def test_a_seed_repeats_the_batch_but_no_two_rows(tiny_llm):
    def run():
        replies = tiny_llm.sync.chat_batch(["Hi"] * 4, n=2, seed=1, max_tokens=8, ignore_eos=True)
        return [tuple(choice.token_ids) for reply in replies for choice in reply.choices]

    assert run() == run()
    assert len(set(run())) == 8


def test_a_generator_may_reuse_its_message(tiny_llm):
    def conversations():
        messages = [{"role": "user", "content": ""}]
        for word in WORDS:
            messages[0]["content"] = word
            yield messages

    replies = tiny_llm.sync.chat_batch(conversations(), one_of=["a"])
    assert [reply.messages[0]["content"] for reply in replies] == WORDS


@pytest.mark.parametrize(("options", "ahead"), [({}, 8), ({"n": 4}, 2), ({"timeout": 600}, 4)])
def test_an_endless_input_is_read_only_as_far_as_fills_the_engine(make_llm, options, ahead):
    llm, taken = make_llm(max_running=4), itertools.count()

    async def main():
        with Turnstile(at=0) as turnstile:
            rows = (str(number) for number in taken)
            batch = await started(llm.generate_batch(rows, **options, **turnstile.options))
            await until(lambda: llm.stats().running + llm.stats().waiting >= 4)
            for _ in range(50):
                await asyncio.sleep(0)
            batch.cancel()
            await asyncio.wait([batch])

    asyncio.run(main())
    assert next(taken) == ahead


def test_a_long_batch_holds_only_its_results(make_llm):
    llm, most_tasks = make_llm(max_running=8), 0

    def rows():
        nonlocal most_tasks
        for number in range(1000):
            most_tasks = max(most_tasks, len(asyncio.all_tasks()))
            yield [number % 256]

    replies = asyncio.run(llm.generate_batch(rows(), max_tokens=1))
    assert [reply.prompt_token_ids for reply in replies] == [[n % 256] for n in range(1000)]
    assert most_tasks <= 17
    assert llm.stats().generated_tokens == 1000


def fails(output_ids, logits):
    raise KeyError("mine")


def test_with_return_exceptions_a_bad_row_holds_its_error(tiny_llm):
    rows = [
        "a",
        float("nan"),
        "x" * 600,
        Request("a", temperature=-1),
        Request("a", logits_processors=[fails]),
        Request("a", timeout=1e-9),
        "b",
    ]
    results = tiny_llm.sync.chat_batch(rows, max_tokens=2, return_exceptions=True)
    invalid = InvalidRequestError
    kinds = [Reply, invalid, ContextLengthError, invalid, KeyError, TimeoutError, Reply]
    assert list(map(type, results)) == kinds


def test_otherwise_the_error_names_the_row_and_keeps_what_had_finished(make_llm):
    llm = make_llm(max_running=1)
    with pytest.raises(ContextLengthError, match=r"^Row 5: The prompt has") as failure:
        llm.sync.chat_batch(["a"] * 5 + ["x" * 600] + ["a"] * 50, max_tokens=2)
    kept = failure.value.replies
    assert [type(reply) for reply in kept[:4]] == [Reply] * 4
    assert kept[5] is None and len(kept) < 10
    assert_idle(llm)
    with pytest.raises(KeyError, match="row 1 of the batch"):
        llm.sync.chat_batch(["a", Request("a", logits_processors=[fails])], max_tokens=2)


def test_an_error_in_the_input_stops_the_rows_in_flight(tiny_llm):
    def rows():
        yield "a"
        raise OSError("the disk")

    with Turnstile() as turnstile, pytest.raises(OSError, match="the disk"):
        tiny_llm.sync.chat_batch(rows(), return_exceptions=True, **turnstile.options)
    assert_idle(tiny_llm)
    assert turnstile.furthest <= 2


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ("one prompt", {}, "inputs must be a list"),
        ({"role": "user", "content": "a"}, {}, "inputs must be a list"),
        (None, {}, "inputs must be a list"),
        (pd.DataFrame({"prompt": WORDS}), {}, "one column"),
        (WORDS, {"temprature": 1}, "^Unknown option"),
        (WORDS, {"stream": True}, "call `chat_stream`"),
        (WORDS, {"top_p": 2}, "^top_p"),
        (WORDS, {"progress": "yes"}, "progress must be"),
    ],
)
def test_a_fault_of_the_whole_batch_is_raised_at_once(tiny_llm, inputs, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        tiny_llm.sync.chat_batch(inputs, return_exceptions=True, **options)


def test_a_sleeping_engine_is_no_rows_fault(tiny_llm):
    tiny_llm.sync.sleep()
    with pytest.raises(EngineAsleepError):
        tiny_llm.sync.chat_batch(itertools.repeat("a"), return_exceptions=True)


def test_one_bar_shows_rows_speed_and_time_left(tiny_llm, capsys, tmp_path):
    options = {"max_tokens": 2, "return_exceptions": True, "checkpoint": tmp_path / "run.jsonl"}
    tiny_llm.sync.chat_batch(WORDS[:2], **options)
    assert capsys.readouterr() == ("", "")
    tiny_llm.sync.chat_batch([*WORDS, 3], progress=True, **options)
    shown = capsys.readouterr().err
    assert shown.count("\n") == 1
    last = shown.split("\r")[-1]
    assert "5/5 rows" in last and "<00:00" in last and "tokens/s, 2 resumed, 1 failed" in last
    tiny_llm.sync.chat_batch(iter(WORDS), progress=True, max_tokens=1)
    assert capsys.readouterr().err.split("\r")[-1].startswith("4 rows [")


def test_replies_go_into_a_dataframe(tiny_llm):
    rows = [Request("a", n=2), 3, Request("b", logprobs=0)]
    replies = tiny_llm.sync.chat_batch(rows, one_of=["yes"], return_exceptions=True)
    table = pd.DataFrame(to_records(replies))
    assert table[["row", "sample"]].values.tolist() == [[0, 0], [0, 1], [1, 0], [2, 0]]
    assert table["text"].dropna().tolist() == ["yes"] * 3
    assert table["error"].notna().tolist() == [False, False, True, False]
    assert table["logprob"][3] == sum(entry.logprob for entry in replies[2].logprobs)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 6), st.integers(0, 5)), max_size=25), st.integers(1, 8))
def test_pacing_runs_everything_once_and_starts_nothing_without_room(works, room):
    running, done = [], []

    def work(place, size, turns):
        async def run():
            assert sum(running) < room
            running.append(size)
            for _ in range(turns):
                await asyncio.sleep(0)
            running.remove(size)
            done.append(place)

        return Work(run, size)

    asyncio.run(run_paced((work(place, *shape) for place, shape in enumerate(works)), room))
    assert sorted(done) == list(range(len(works)))
