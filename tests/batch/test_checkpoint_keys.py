"""A stored row is reused only when all that decides its reply is the same."""

import dataclasses
import datetime
import enum
import subprocess
from typing import Annotated, Literal

import pydantic
import pytest
from typing_extensions import TypedDict

from inproc_llm.engine.loader.identity import config_facts
from tests.batch.test_checkpoint_rows import run
from tests.engine.loader.test_load import edit
from tests.families import save_family
from tests.tiny import byte_tokenizer, random_model, save_tiny


def dataclass_of(value):
    return dataclasses.make_dataclass("Row", [("a", Literal[value])])


KINDS = {
    "dataclass": dataclass_of,
    "TypedDict": lambda value: TypedDict("Row", {"a": Literal[value]}),
    "Annotated": lambda value: Annotated[int, pydantic.Field(ge=value, le=value)],
    "Literal": lambda value: Literal[value],
    "Enum": lambda value: enum.Enum("Row", {"A": value}),
    "list": lambda value: list[pydantic.create_model("Row", a=(Literal[value], ...))],
    "tuple": lambda value: tuple[dataclass_of(value)],
    "union": lambda value: dataclass_of(value) | None,
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_an_edited_type_runs_again_and_a_redefined_one_does_not(tiny_llm, path, kind):
    for value, expected in ((1, 1), (2, 1), (1, 0), (2, 0)):
        [reply], ran = run(tiny_llm, path, ["a"], response_format=kind(value), max_tokens=12)
        assert ran == expected
        assert str(3 - value) not in reply.text


def test_a_time_counts_by_whether_it_needs_an_offset(tiny_llm, path):
    for kind in (pydantic.NaiveDatetime, pydantic.AwareDatetime):
        [reply], ran = run(tiny_llm, path, ["a"], response_format=kind, max_tokens=60)
        assert (type(reply.parsed), ran) == (datetime.datetime, 1)


def test_a_tool_counts_by_its_schema_though_the_template_shows_only_its_name(make_llm, path):
    template = (
        "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
        '<tool_call>\n{"name": ..., "arguments": ...}\n</tool_call>'
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    llm = make_llm(chat_template=template, chat_format="hermes")
    for level, expected in ((1, 1), (2, 1), (1, 0)):

        def dim(level: Literal[level]): ...

        forced = {"tools": [dim], "tool_choice": dim, "thinking": False, "max_tokens": 120}
        [reply], ran = run(llm, path, ["a"], **forced)
        assert (reply.tool_calls[0].arguments, ran) == ({"level": level}, expected)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 1}),
        ("mistral", {"sliding_window": 3}),
        ("llama", {"rms_norm_eps": 0.5}),
        ("granite", {"logits_scaling": 4.0}),
    ],
)
def test_an_edited_config_runs_again_under_the_same_weights_id(make_llm, path, family, change):
    folder = path.with_name("model")
    (save_family if family == "qwen3_moe" else save_tiny)(folder, family)
    first = make_llm(folder)
    run(first, path)
    edit(folder / "config.json", transformers_version="9.0.0", use_cache=False, pad_token_id=3)
    assert run(make_llm(folder), path)[1] == 0
    edit(folder / "config.json", **change)
    second = make_llm(folder)
    assert run(second, path)[1] == 3
    # Workers of different releases compare this id.
    assert first._runtime.engine.weights_id == second._runtime.engine.weights_id


def test_a_model_in_memory_resumes_the_rows_of_its_folder(make_llm, tiny_oracle, path):
    run(make_llm(), path)
    assert run(make_llm(tiny_oracle, tokenizer=byte_tokenizer()), path)[1] == 0


def test_a_field_that_a_later_transformers_adds_does_not_count(monkeypatch):
    config = random_model("qwen3").config
    before = config_facts(config)
    monkeypatch.setattr(type(config), "new_knob", 7, raising=False)
    config.new_knob = 7
    assert config_facts(config) == before
    config.new_knob = 8
    assert config_facts(config) == before | {"new_knob": 8}


def test_a_tokenizer_that_spells_the_output_otherwise_runs_again(make_llm, path):
    run(make_llm(), path)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<extra>"])
    assert run(make_llm(tokenizer=tokenizer), path)[1] == 3


def test_a_reply_that_a_small_cache_cut_off_runs_again_with_a_larger_one(make_llm, path):
    options = {"rows": ["a"], "max_tokens": 40, "ignore_eos": True}
    small, large = make_llm(kv_cache_tokens=32), make_llm()
    [cut_off], _ = run(small, path, **options)
    assert len(cut_off.token_ids) < 40
    assert run(small, path, **options)[1] == 0
    [whole], ran = run(large, path, **options)
    assert (len(whole.token_ids), ran) == (40, 1)
    assert run(large, path, **options)[1] == 0


def test_parts_of_characters_keep_their_bytes(tiny_llm, path):
    for _ in range(2):
        [reply], _ = run(tiny_llm, path, ["a"], one_of=["é"], logprobs=3)
        assert [entry.bytes for entry in reply.logprobs] == [b"\xc3", b"\xa9", b"<|im_end|>"]
        tops = [top for top in reply.logprobs[0].top if top.token_id < 256]
        assert [top.bytes for top in tops] == [bytes([top.token_id]) for top in tops]


def test_sed_during_a_run_loses_no_row(make_llm, path):
    llm = make_llm(max_running=4)

    def rows():
        for number in range(200):
            if number in (17, 120):
                subprocess.run(["sed", "-i", "s/absent/x/", path], check=True)
            yield str(number)

    replies, ran = run(llm, path, rows(), max_tokens=1)
    assert ran == 200
    assert run(llm, path, map(str, range(200)), max_tokens=1) == (replies, 0)
