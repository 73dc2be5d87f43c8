"""A batch with `checkpoint=` runs each row once, and only if nothing about the row has changed."""

import asyncio
import dataclasses
import json
import shutil
import signal
import subprocess
import sys

import pydantic
import pytest

from inproc_llm import InvalidRequestError, Request
from tests.conftest import wait_until
from tests.tiny import random_model, save_tiny
from tests.turnstile import Turnstile, started, until

ROWS = ["one", "twö\u2028", "three"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def run(llm, path, rows=ROWS, **options):
    """The replies, and how many rows the engine ran for them."""
    lines = len(path.read_bytes().splitlines()) if path.exists() else 1
    steps = llm.stats().steps
    replies = llm.sync.chat_batch(rows, checkpoint=path, **{"max_tokens": 4, **options})
    ran = len(path.read_bytes().splitlines()) - lines
    assert bool(ran) == (llm.stats().steps > steps)
    return replies, ran


def test_a_second_run_returns_equal_replies_without_running(make_llm, path):
    options = {"n": 2, "logprobs": 2, "prompt_logprobs": 1, "stop": ["e", "T"]}
    first, ran = run(make_llm(), path, **options)
    assert ran == 3
    assert run(make_llm(), path, **options) == (first, 0)
    header, *records = map(json.loads, path.read_text("ascii").splitlines())
    assert header == {"format": "inproc-llm-checkpoint", "version": 2}
    texts = {record["row"]: record["choices"][0]["text"] for record in records}
    assert texts == {row: reply.text for row, reply in enumerate(first)}


def test_only_new_changed_and_failed_rows_run(tiny_llm, path, caplog):
    first, _ = run(tiny_llm, path, [*ROWS, 3], return_exceptions=True)
    assert not caplog.records
    second, ran = run(tiny_llm, path, ["one", "changed", "three", "mended", "new"])
    assert (second[0], second[2], ran) == (first[0], first[2], 3)
    assert "has a row 1" in caplog.text
    assert run(tiny_llm, path) == (first[:3], 0)


@pytest.mark.parametrize(
    "fault", [{"text": None}, {"finish_reason": "Stop"}, {"token_ids": ["1"]}, {"logprobs": [[1]]}]
)
def test_a_row_with_a_damaged_value_runs_again(tiny_llm, path, fault, caplog):
    [first], _ = run(tiny_llm, path, ["a"])
    header, record = map(json.loads, path.read_text().splitlines())
    record["choices"][0] |= fault
    path.write_text(f"{json.dumps(header)}\n{json.dumps(record)}\n")
    [second], ran = run(tiny_llm, path, ["a"])
    assert (second.choices, ran) == (first.choices, 1)
    assert "damaged" in caplog.text
    assert run(tiny_llm, path, ["a"]) == ([second], 0)


def test_integers_that_were_saved_with_a_point_come_back_as_integers(tiny_llm, path):
    options = {"one_of": ["é"], "logprobs": 1}
    first, _ = run(tiny_llm, path, **options)
    records = [json.loads(line, parse_int=float) for line in path.read_text().splitlines()]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    second, ran = run(tiny_llm, path, **options)
    assert (repr(list(map(dataclasses.asdict, second))), ran) == (
        repr(list(map(dataclasses.asdict, first))),
        0,
    )


def test_equal_prompts_in_other_places_are_other_rows(tiny_llm, path):
    first, ran = run(tiny_llm, path, ["a"] * 3, temperature=1, max_tokens=8)
    assert ran == len({reply.text for reply in first}) == 3
    assert run(tiny_llm, path, ["a"] * 3, temperature=1, max_tokens=8) == (first, 0)


def test_every_option_that_changes_a_reply_changes_its_row(tiny_llm, path):
    pair = {"type": "object", "properties": {"a": {"const": 1}, "b": {"const": 2}}}
    swapped = {**pair, "properties": dict(reversed(pair["properties"].items()))}
    variants = [
        {},
        {"max_tokens": 3},
        {"temperature": 0.5},
        {"temperature": 0.5, "seed": 0},
        {"logprobs": 0},
        {"logprobs": 0, "logprobs_mode": "processed"},
        {"allowed_token_ids": [97, 98]},
        {"allowed_token_ids": [97]},
        {"bad_words": ["a", "b"]},
        {"bad_words": ["a"]},
        {"logit_bias": {5: -float("inf")}},
        {"stop": "a"},
        {"regex": "a+"},
        {"regex": "b+"},
        {"one_of": ["a"]},
        {"response_format": pair},
        {"response_format": swapped},
    ]
    for expected in (1, 0):
        for options in variants:
            assert run(tiny_llm, path, ["a"], **options)[1] == expected, options
    for same in ({"timeout": 60}, {"max_tokens": None, "max_completion_tokens": 4}, {"n": 1}):
        assert run(tiny_llm, path, ["a"], **same)[1] == 0
    for same in (
        {"allowed_token_ids": [98, 97]},
        {"bad_words": ["b", "a"]},
        {"add_special_tokens": False},
    ):
        assert run(tiny_llm, path, ["a"], **same)[1] == 0
    assert run(tiny_llm, path, [Request("a", one_of=("a",))])[1] == 0
    assert run(tiny_llm, path, [Request("a", one_of=iter(["a"]))])[1] == 0
    assert [run(tiny_llm, path, ["a"], stop=stop)[1] for stop in (["x", "y"], ["y", "x"])] == [1, 0]


def test_a_row_is_known_by_the_weights_values_not_their_place(make_llm, tiny_folder, path):
    run(make_llm(), path)
    moved = shutil.copytree(tiny_folder, path.parent / "moved")
    assert run(make_llm(moved), path)[1] == 0
    assert run(make_llm(moved, dtype="bfloat16"), path)[1] == 3
    save_tiny(path.parent / "other", seed=1)
    assert run(make_llm(path.parent / "other"), path)[1] == 3


def test_an_update_changes_the_weights_identity(tiny_llm, tiny_oracle, path):
    first, _ = run(tiny_llm, path)
    name = "model.embed_tokens.weight"
    nudged = tiny_oracle.state_dict()[name].clone()
    nudged[100, 7] += 1e-3
    tiny_llm.sync.update_weights({name: nudged})
    assert run(tiny_llm, path)[1] == 3
    tiny_llm.sync.update_weights(tiny_oracle.state_dict())
    assert run(tiny_llm, path) == (first, 0)


def test_a_row_that_waited_for_an_update_is_not_filed_under_the_old_weights(make_llm, path):
    llm = make_llm()

    async def main():
        with Turnstile() as turnstile:
            busy = await started(llm.chat("Hi", max_tokens=4, logits_processors=[turnstile]))
            await turnstile.reached()
            update = await started(llm.update_weights(random_model(seed=1).state_dict()))
            batch = await started(llm.chat_batch(ROWS, max_tokens=4, checkpoint=path))
            await until(lambda: llm.stats().waiting == 3)
        await asyncio.gather(busy, update, batch)

    asyncio.run(main())
    assert run(make_llm(), path)[1] == 3


class Verdict(pydantic.BaseModel):
    ok: bool


def dim(on: bool):
    """Dim the light."""


def test_parsed_values_and_tool_calls_come_back(make_llm, path):
    template = (
        '{{ tools | tojson }} <tool_call>\n{"name": ..., "arguments": ...}\n</tool_call>'
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    llm = make_llm(chat_template=template, chat_format="hermes")
    rows = [
        Request("a", response_format=Verdict),
        Request("a", tools=[dim], tool_choice="required", parallel_tool_calls=False),
    ]
    first, _ = run(llm, path, rows, max_tokens=150)
    second, ran = run(llm, path, rows, max_tokens=150)
    assert (second, ran) == (first, 0)
    assert isinstance(second[0].parsed, Verdict)
    assert second[1].tool_calls[0].name == "dim"


@pytest.mark.parametrize("options", [{"hidden_states": [1]}, {"logits_processors": [max]}])
def test_what_cannot_be_stored_is_refused(tiny_llm, path, options):
    with pytest.raises(InvalidRequestError, match=f"^{next(iter(options))} cannot be stored"):
        run(tiny_llm, path, **options)
    assert not path.exists()
    with pytest.raises(InvalidRequestError, match=r"^Row 1: .* cannot be stored"):
        run(tiny_llm, path, ["a", Request("a", **options)])


def test_a_cancelled_batch_keeps_its_rows_and_frees_the_file(make_llm, path):
    llm, rows = make_llm(max_running=2), [str(number) for number in range(12)]
    options = {"max_tokens": 4, "temperature": 1, "seed": 3}

    async def main():
        def cancelling():
            yield from rows[:9]
            asyncio.current_task().cancel()
            yield from rows[9:]

        await llm.chat_batch(cancelling(), checkpoint=path, **options)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    replies, ran = run(llm, path, rows, **options)
    assert 3 <= ran <= 6
    assert [r.text for r in replies] == [r.text for r in llm.sync.chat_batch(rows, **options)]


@pytest.mark.slow
def test_a_killed_process_loses_nothing(tiny_llm, tiny_folder, path):
    script = f"""
import itertools
from inproc_llm import LLM
llm = LLM({str(tiny_folder)!r}, max_running=4)
llm.sync.chat_batch(map(str, itertools.count()), max_tokens=4, checkpoint={str(path)!r})
"""
    with subprocess.Popen([sys.executable, "-c", script]) as writer:
        try:
            wait_until(lambda: path.exists() and path.read_bytes().count(b"\n") > 40, 120)
            with pytest.raises(InvalidRequestError, match="Another batch"):
                run(tiny_llm, path)
        finally:
            writer.send_signal(signal.SIGKILL)
    stored = path.read_bytes().count(b"\n") - 1
    rows = [str(number) for number in range(stored + 20)]
    replies = tiny_llm.sync.chat_batch(rows, max_tokens=4, checkpoint=path)
    assert path.read_bytes().count(b"\n") == len(rows) + 1
    expected = tiny_llm.sync.chat_batch(rows, max_tokens=4)
    assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in expected]
