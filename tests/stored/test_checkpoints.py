"""A checkpoint that an earlier release wrote resumes in this one. Never write these files again."""

import dataclasses
import enum
import shutil
from pathlib import Path
from typing import Annotated

import pydantic
import pytest
from typing_extensions import TypedDict

from inproc_llm import Logprob, Request

QUESTION = "What is the capital of France?"


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12)


CHATS = [
    QUESTION,
    Request("Say “café”.", n=2, seed=1, temperature=0.7, stop=["\n", "."], logit_bias={5: -1}),
    Request(QUESTION, response_format=City),
    Request(QUESTION, one_of=["Paris", "Lyon"], logprobs=1),
]


def test_version_1_resumes_without_running(smol_llm, tmp_path, caplog):
    stored = Path(__file__).with_name("version-1.jsonl")
    path = Path(shutil.copy(stored, tmp_path))
    steps = smol_llm.stats().steps
    plain, sampled, parsed, chosen = smol_llm.sync.chat_batch(CHATS, max_tokens=24, checkpoint=path)
    [continued] = smol_llm.sync.generate_batch(
        ["One, two,"], max_tokens=2, prompt_logprobs=0, checkpoint=path
    )
    assert (smol_llm.stats().steps, path.read_bytes()) == (steps, stored.read_bytes())
    assert not caplog.records

    answer = {"role": "assistant", "content": "The capital of France is Paris."}
    assert plain.messages == [{"role": "user", "content": QUESTION}, answer]
    assert (plain.finish_reason, plain.matched_stop, plain.usage.prompt_tokens) == ("stop", 2, 37)
    assert (sampled.choices[1].text, sampled.choices[1].matched_stop) == ("I have a coffee", ".")
    assert parsed.parsed == City(name="Paris,")
    top = [Logprob(504, "The", -0.18495137989521027)]
    assert chosen.logprobs[0] == Logprob(38634, "Paris", -3.1831107139587402, top)
    assert (continued.text, continued.finish_reason) == (" three,", "length")
    assert continued.prompt_logprobs[:2] == [None, Logprob(28, ",", -3.6199121475219727)]


def formats(**fields):
    """Types that version 1 knew by their names alone, so that edited ones had the same keys."""
    return [dataclasses.make_dataclass("Place", fields.items()), TypedDict("Place", fields)]


def weather(city: str):
    """The weather in a city."""


NAME = Annotated[str, pydantic.Field(max_length=12)]
TYPED = [
    *(Request(QUESTION, response_format=kind) for kind in formats(name=NAME)),
    Request(QUESTION, response_format=formats(name=NAME)[0], max_tokens=3),
    Request(QUESTION, response_format=Annotated[int, pydantic.Field(ge=10, le=19)]),
    Request(QUESTION, response_format=enum.Enum("Town", {"A": "Paris", "B": "Lyon"})),
    Request(QUESTION, one_of={"🥖", "🥖🥖"}, logprobs=0),
]
EDITED = [
    *(Request(QUESTION, response_format=kind) for kind in formats(capital=bool)),
    Request(QUESTION, response_format=formats(capital=bool)[0], max_tokens=3),
    Request(QUESTION, response_format=Annotated[int, pydantic.Field(ge=20, le=29)]),
    Request(QUESTION, response_format=enum.Enum("Town", {"A": "Oslo", "B": "Lima"})),
]
CALL = Request("How is Oslo?", tools=[weather], tool_choice="required", parallel_tool_calls=False)


def resume(llm, name, rows, folder):
    """The replies, and how many rows were run for them."""
    stored = Path(__file__).with_name(name)
    path = Path(shutil.copy(stored, folder))
    replies = llm.sync.chat_batch(rows, max_tokens=32, checkpoint=path)
    assert path.read_bytes().startswith(stored.read_bytes())
    return replies, path.read_bytes().count(b"\n") - stored.read_bytes().count(b"\n")


@pytest.mark.parametrize(
    ("name", "rows"), [("version-1-types.jsonl", [*TYPED, CALL]), ("version-2.jsonl", TYPED)]
)
def test_rows_with_unchanged_types_resume(smol_llm, tmp_path, caplog, name, rows):
    replies, ran = resume(smol_llm, name, rows, tmp_path)
    assert (ran, caplog.records) == (0, [])
    place, mapping, cut_off, number, town, bread = replies[:6]
    assert place.parsed.name == mapping.parsed["name"] == "Paris,"
    assert (cut_off.finish_reason, town.parsed.value) == ("length", "Paris")
    assert 10 <= number.parsed <= 19
    assert b"".join(entry.bytes for entry in bread.logprobs[:-1]) == bread.text.encode()


def test_a_version_1_row_runs_again_if_its_text_does_not_fit_the_edited_type(smol_llm, tmp_path):
    (place, mapping, cut_off, number, town), ran = resume(
        smol_llm, "version-1-types.jsonl", EDITED, tmp_path
    )
    assert ran == 5
    assert {type(place.parsed.capital), type(mapping.parsed["capital"])} == {bool}
    assert '{"capital": '.startswith(cut_off.text)
    assert (number.parsed // 10, town.parsed.name in "AB") == (2, True)
    steps = smol_llm.stats().steps
    for rows in (EDITED, TYPED):  # The file now has rows of both versions.
        smol_llm.sync.chat_batch(rows, max_tokens=32, checkpoint=tmp_path / "version-1-types.jsonl")
    assert smol_llm.stats().steps == steps
