"""Records go into pandas, JSON and Parquet, and a batch shows as a table."""

import datetime
import decimal
import enum
import json
import math
import pickle

import pandas as pd
import pydantic
import pytest

from inproc_llm import (
    Choice,
    InvalidRequestError,
    Logprob,
    Reply,
    Request,
    Timing,
    ToolCall,
    Usage,
    to_records,
)

Mood = enum.Enum("Mood", {"HAPPY": "happy"})


class Review(pydantic.BaseModel):
    mood: Mood
    day: datetime.date
    price: decimal.Decimal
    tags: set[str]


def reply(**fields):
    return Reply([Choice("text", [1], "stop", **fields)], Usage(), [1], Timing(0, 0), "m")


def through_parquet(records, folder):
    json.dumps(records, allow_nan=False)
    pd.DataFrame(records).to_parquet(folder / "table.parquet")
    return json.loads(pd.read_parquet(folder / "table.parquet").to_json(orient="records"))


def test_plain_records_hold_an_objects_fields(tmp_path):
    review = Review(mood="happy", day="2024-02-29", price="1.10", tags=["a"])
    replies = [
        reply(parsed=review, logprobs=[Logprob(1, "a", -math.inf)]),
        reply(tool_calls=[ToolCall("call_1", "dim", {"level": 3})]),
        ValueError("lone \ud800"),
        None,
    ]
    assert to_records(replies)[0]["parsed"] is review
    first, second, failed, _ = through_parquet(to_records(replies, plain=True), tmp_path)
    assert first["parsed"] == {"mood": "happy", "day": "2024-02-29", "price": "1.10", "tags": ["a"]}
    assert second["tool_calls"] == [{"id": "call_1", "name": "dim", "arguments": {"level": 3}}]
    assert (first["logprob"], failed["error"]) == (None, "ValueError: lone \\ud800")


@pytest.mark.parametrize(
    "values",
    [
        [{"a": 1}, {"a": "one"}],
        [{"a": [1, True]}],
        [{}, {}],
        [{"a": 2**70}],
        [{"a": 2**60 + 1}, {"a": 0.5}],
        [{"a": [[1]]}, {"a": [1]}],
    ],
)
def test_values_that_share_no_column_type_become_json_text(values, tmp_path):
    replies = [reply(parsed=value, tool_calls=[ToolCall("id", "f", value)]) for value in values]
    records = through_parquet(to_records(replies, plain=True), tmp_path)
    assert [json.loads(record["parsed"]) for record in records] == values
    assert [json.loads(record["tool_calls"][0]["arguments"]) for record in records] == values


@pytest.mark.parametrize(
    "index",
    [
        [70, 30],
        pd.to_datetime(["2024-01-02", None]),
        pd.MultiIndex.from_tuples([("a", 1), ("b", 2)]),
        pd.array([1, None], dtype="Int64"),
    ],
)
def test_records_carry_the_index_of_the_input(tiny_llm, index, tmp_path):
    rows = pd.Series([Request("a", n=2), 3], index=index)
    replies = tiny_llm.sync.chat_batch(rows, max_tokens=1, return_exceptions=True)
    labels = [record["index"] for record in to_records(replies, index=rows.index)]
    assert list(map(str, labels)) == list(map(str, rows.index[[0, 0, 1]].tolist()))
    plain = through_parquet(to_records(replies, rows.index, plain=True), tmp_path)
    assert [record["index"] is None for record in plain] == [pd.isna(x) is True for x in labels]
    assert "index" not in to_records(replies)[0]


def test_an_index_of_another_length_is_refused():
    with pytest.raises(InvalidRequestError, match="index has 2 labels, but there are 1 replies"):
        to_records([reply()], index=["a", "b"])


def test_a_batch_is_a_list_that_shows_as_a_table(tiny_llm):
    rows = [3, *["a"] * 30]
    replies = tiny_llm.sync.chat_batch(rows, one_of=["<b>"], return_exceptions=True)
    html = replies._repr_html_()
    assert (html.count("<tr>"), html.count("&lt;b&gt;"), "<b>" in html) == (21, 19, False)
    assert "31 rows, 1 failed" in html and "InvalidRequestError" in html
    assert isinstance(replies, list) and type(pickle.loads(pickle.dumps(replies))) is list
    assert "0 rows" in tiny_llm.sync.chat_batch([])._repr_html_()
