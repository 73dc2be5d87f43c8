"""Rows of format 1, under a text layer that has changed since they were written."""

import dataclasses
import json
from datetime import datetime

import pydantic
import pytest
from tokenizers import processors

from inproc_llm import Choice
from inproc_llm.batch.checkpoint_keys import RowKeys
from inproc_llm.batch.checkpoint_rows import to_record
from tests.batch.test_checkpoint_rows import run
from tests.tiny import END, byte_tokenizer

# The first release's grammar allowed any number of digits.
TEXT = '{"on": [{"id": 1}], "at": "2024-12-12T07:29:27.807127163715111Z"}'


def write_version_1(llm, path, options, text, *, ids=None):
    """A file whose one row has `text` as the reply to the chat "a", or to `ids`."""
    runtime = llm._runtime
    parsed = runtime.parse_request(ids or "a", {"max_tokens": 4, **options}, chat=ids is None)
    key = RowKeys(runtime).version_1_key(0, parsed, runtime.encode(parsed))
    choice = Choice(text, [*text.encode(), END], "stop", END)
    reply = dataclasses.replace(llm.sync.generate("a", max_tokens=1), choices=[choice])
    lines = [
        {"format": "inproc-llm-checkpoint", "version": 1},
        {"row": 0, "key": key, **to_record(reply)},
    ]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def event(at=datetime, **fields):
    item = dataclasses.make_dataclass("Item", (fields or {"id": int}).items())
    return dataclasses.make_dataclass("Event", [("on", list[item]), ("at", at)])


def model(at):
    return pydantic.create_model("Event", on=(list[dict], ...), at=(at, ...))


@pytest.mark.parametrize(
    ("before", "now", "runs"),
    [
        (event(), event(), 0),
        (event(), event(id=bool), 1),
        (event(), event(name=(str | None)), 1),
        (event(), dataclasses.make_dataclass("Event", [("at", datetime)]), 1),
        (event(), event(pydantic.NaiveDatetime), 1),
        (model(datetime), model(datetime), 0),
        (model(datetime), model(pydantic.NaiveDatetime), 1),
    ],
)
def test_a_text_that_todays_grammar_would_not_write_counts_if_it_is_a_value_of_the_type(
    tiny_llm, tmp_path, before, now, runs
):
    path = tmp_path / "run.jsonl"
    write_version_1(tiny_llm, path, {"response_format": before}, TEXT)
    [reply], ran = run(tiny_llm, path, ["a"], response_format=now)
    assert (ran, reply.text == TEXT) == (runs, not runs)


def test_a_row_with_two_start_tokens_runs_again_unless_they_are_asked_for(make_llm, tmp_path):
    tokenizer, start = byte_tokenizer(), "<|endoftext|>"
    tokenizer.bos_token = start
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{start} $A", special_tokens=[(start, 256)]
    )
    llm, path = make_llm(tokenizer=tokenizer, seed=5), tmp_path / "run.jsonl"
    write_version_1(llm, path, {}, "old", ids=[256, 256, 97])
    options = {"max_tokens": 4, "checkpoint": path}
    [old] = llm.sync.generate_batch([start + "a"], add_special_tokens=True, **options)
    [new] = llm.sync.generate_batch([start + "a"], **options)
    assert (old.text, new.prompt_token_ids) == ("old", [256, 97])
    assert new.text != "old"
