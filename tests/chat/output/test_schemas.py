"""The schemas that Pydantic, Zod and MCP servers write, judged by `jsonschema` and Pydantic."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import random
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from tests.chat.formats.test_arguments import (
    assert_round_trip,
    one_of_each_syntax,
    passes,
    prompt_for,
)
from tests.chat.support import Chat, function, small_chat, small_tokenizer

INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def admitted(schema, value):
    chat = small_chat("qwen3")
    text = json.dumps(value, ensure_ascii=False)
    return chat.admits(chat.text_prompt(response_format=schema), text)


def keyed(*required, **listed):
    return {"type": "object", "properties": listed, "required": list(required)}


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


MOMENT = "2024-02-29T09:30:00"
TYPES = [
    (datetime.datetime, [MOMENT, MOMENT + ".25+01:00"], ["2023-02-29T09:30:00", "0000-01-01"]),
    (pydantic.NaiveDatetime, [MOMENT], [MOMENT + "Z"]),
    (pydantic.AwareDatetime, [MOMENT + "Z"], [MOMENT]),
    (datetime.time, ["09:30:00", "09:30:00Z"], ["23:59:60", "09:30:00." + "1" * 10]),
    (datetime.timedelta, ["PT1H30S", "-P1DT0.5S", "P2W"], ["P", "PT", "an hour"]),
    (pydantic.AnyUrl, ["https://example.org/a?b=c%20d#e", "http://[::1]:80/"], ["no url"]),
    (ipaddress.IPv6Address, ["::", "1::2:3", "::ffff:1.2.3.4"], ["1::2::3"]),
    (tuple[int, str], [[1, "a"]], [[1], ["a", 1], [1, "a", 2]]),
    (dict[Colour, int], [{"blue": 1, "red": 2}, {}], [{"green": 1}]),
    (set[Colour], [["blue", "red"], []], [["red", "red"]]),
    (pathlib.Path, ["/a b/c"], [1]),
    (pydantic.SecretStr, ["hush"], [1]),
    (pydantic.UUID4, ["9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d"], ["9b1deb4d"]),
    (decimal.Decimal, ["-1.50", 2.5], [None, "much"]),
    (dict[int, str], [{"-1": "a"}], [{"a": "b"}]),
    (Annotated[int, pydantic.Field(ge=-(2**63), lt=2**63)], [2**63 - 1, -(2**63)], [2**63]),
    (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], [{"kind": "dog"}], [{}]),
]


@pytest.mark.parametrize(("type_", "valid", "invalid"), TYPES, ids=range(len(TYPES)))
def test_pydantics_types(type_, valid, invalid):
    model = pydantic.create_model("Holder", x=(type_, ...))
    prompt = small_chat("qwen3").text_prompt(response_format=model)
    for value in valid:
        assert admitted(model, {"x": value})
        assert prompt.parse(json.dumps({"x": value})) == model(x=value)
    assert [value for value in invalid if admitted(model, {"x": value})] == []


@one_of_each_syntax
def test_pydantics_types_in_a_forced_call(name):
    chat = small_chat(name)
    fields = {f"x{n}": (type_, ...) for n, (type_, _, _) in enumerate(TYPES)}
    prompt = prompt_for(chat, name, pydantic.create_model("f", **fields))
    arguments = {f"x{n}": valid[0] for n, (_, valid, _) in reversed(list(enumerate(TYPES)))}
    assert_round_trip(chat, name, prompt, arguments)


PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
    r"[A-Za-z]{2,}$"
)
AB = {"a": INTEGER, "b": INTEGER}
OBJECTS = [{}, {"a": 1}, {"b": 2}, {"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": "x"}]
# Each schema, and values of which the grammar admits just those that `jsonschema` does.
EXACT = [
    ({"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER}, OBJECTS),
    ({"type": "object", "propertyNames": {"pattern": "^a"}}, OBJECTS),
    ({"patternProperties": {"^a": INTEGER}, "additionalProperties": False}, OBJECTS),
    ({**keyed(**AB), "minProperties": 2}, OBJECTS),
    ({**keyed("b", **AB), "maxProperties": 1}, OBJECTS),
    ({**keyed(**AB), "dependentRequired": {"a": ["b"]}}, OBJECTS),
    ({**keyed(**AB), "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, OBJECTS),
    ({"allOf": [keyed(a=INTEGER), keyed("b", b=INTEGER, a={"maximum": 0})]}, OBJECTS),
    (keyed(a={"not": {}}, b={"anyOf": [{"not": {}}, INTEGER]}), OBJECTS),
    ({"const": {"a": 1}}, OBJECTS),
    ({"type": "string", "pattern": PYDANTIC_DECIMAL}, ["1.5", "-.5", "", "+", "x"]),
    ({"type": "string", "format": "email", "pattern": ZOD_EMAIL}, ["a.b@c.de", "a..b@c.de", "a"]),
    ({"type": "string", "pattern": r"^(?!\s*$)"}, ['a"\nb', "a", " "]),
    ({"type": "string", "format": "colour"}, ["red", 1]),
    ({"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**64 - 1}, [2**64 - 1, 2**64, -5]),
    ({"type": "integer", "exclusiveMinimum": -12, "maximum": 105.5}, range(-14, 108)),
    ({"type": "integer", "minimum": 1, "multipleOf": 5}, [0, 5, 7]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 1e308}, [0, 1e-9, 2.5e30, -1e-9, 3]),
    ({"type": "number", "minimum": 1e-5, "maximum": 1}, [1e-5, 9e-6, 0.5, 1.0, 1e20]),
    ({"type": "array", "prefixItems": [STRING, INTEGER], "items": False}, [[], ["a"], ["a", 1, 1]]),
    (
        {"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3},
        [[1] * n for n in range(5)],
    ),
    ({"enum": [1, 2, "a"], "not": {"const": 2}}, [1, 2, "a"]),
    ({"not": {"type": "null"}}, [None, 1]),
    (keyed("a", a=INTEGER, b={"$ref": "#"}), [{"a": 1, "b": {"a": 2}}, {"a": 1, "b": {}}]),
    (keyed(a=INTEGER, b={"$ref": "#/properties/a"}), [{"b": 1}, {"b": "x"}]),
]


@pytest.mark.parametrize(("schema", "values"), EXACT, ids=range(len(EXACT)))
def test_what_a_grammar_enforces(schema, values):
    validator = jsonschema.Draft202012Validator(schema)
    assert [v for v in values if admitted(schema, v) != validator.is_valid(v)] == []
    chat = small_chat("qwen3")
    prompt = chat.text_prompt(response_format=schema)
    for ids in filter(None, (chat.sample(prompt, seed, limit=40) for seed in range(3))):
        value = json.loads(chat.read(prompt, ids).text)
        assert validator.is_valid(value)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "array", "items": [STRING], "additionalItems": INTEGER}, ["a", 1], ["a", "b"]),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({**keyed(**AB), "dependencies": {"a": ["b"]}}, {"b": 1}, {"a": 1}),
        ({"type": "object", "properties": {"a": {"required": True}}}, {"a": 1}, {}),
        ({"type": "string", "nullable": True}, None, 1),
        ({"type": "array", "items": STRING, "enum": ["a", "b"]}, ["a"], ["c"]),
        ({"$ref": "#n", "definitions": {"x": {"id": "#n", **INTEGER}}}, 1, "a"),
        ({"type": "dict", "properties": {"a": {"type": "float"}}}, {"a": 0.5}, {"a": "x"}),
    ],
)
def test_other_dialects(schema, valid, invalid, caplog):
    assert admitted(schema, valid) and not admitted(schema, invalid)
    assert small_chat("qwen3").text_prompt(response_format=schema).parse(json.dumps(valid)) == valid
    assert not caplog.records


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "keyword"),
    [
        ({"oneOf": [INTEGER, {"type": "number", "minimum": 2}]}, 1, 3, "oneOf"),
        ({"type": "string", "not": {"const": "a"}}, "b", "a", "not"),
        ({"type": "array", "items": INTEGER, "uniqueItems": True}, [1, 2], [1, 1], "uniqueItems"),
        ({"type": "array", "contains": STRING}, [1, "a"], [1], "contains"),
        ({**keyed(**AB), "dependencies": {"a": keyed("b")}}, {"b": 1}, {"a": 1}, "required"),
        ({**keyed(**AB), "if": keyed("a"), "then": keyed("b")}, {}, {"a": 1}, "required"),
        ({"type": "string", "pattern": r"^(\p{L})\1$"}, "éé", "ab", "pattern"),
    ],
)
def test_what_no_grammar_enforces_is_validated_at_the_end(schema, valid, invalid, keyword, caplog):
    prompt = small_chat("qwen3").text_prompt(response_format=schema)
    assert admitted(schema, valid) and not admitted(schema, None)
    assert prompt.parse(json.dumps(valid)) == valid and not caplog.records
    assert prompt.parse(json.dumps(invalid)) is None
    assert keyword in caplog.text and ".parsed is None" in caplog.text


@pytest.mark.parametrize("seed", range(4))
def test_a_range_admits_every_number_in_it_and_no_other(seed):
    chance, chat = random.Random(seed), small_chat("qwen3")
    for _ in range(12):
        ends = sorted(round(chance.uniform(-30, 30), chance.randint(0, 3)) for _ in range(2))
        step = chance.choice([None, None, 0.01, 0.25])
        scale = "" if step else chance.choice(["", "", "e-7", "e20"])
        keywords = (chance.choice([k, f"exclusive{k.title()}"]) for k in ("minimum", "maximum"))
        bounds = {k: float(f"{end}{scale}") for k, end in zip(keywords, ends, strict=True)}
        schema = {"type": "number", **bounds}
        prompt = chat.text_prompt(response_format=schema | ({"multipleOf": step} if step else {}))
        near = [round(end + d, n) for end in ends for d in (-0.01, 0, 0.01) for n in range(4)]
        for value in {float(f"{number + 0}{scale}") for number in near}:
            valid = jsonschema.Draft202012Validator(schema).is_valid(value)
            valid &= not step or not decimal.Decimal(str(value)) % decimal.Decimal(str(step))
            assert passes(chat, prompt, json.dumps(value)) == valid, (schema, step, value)


def test_a_decimal_step_is_checked_in_decimal():
    schema = {"type": "number", "multipleOf": 0.01}
    assert admitted(schema, 0.07) and not admitted(schema, 0.075)
    assert small_chat("qwen3").text_prompt(response_format=schema).parse("0.07") == 0.07


def test_a_tool_with_a_keyword_that_no_grammar_enforces_is_reported_once(caplog):
    chat = Chat(small_tokenizer("qwen3"))
    tool = function("f", x={"type": "array", "uniqueItems": True})
    prompt, _ = (prompt_for(chat, "qwen3", tool, choice) for choice in ("required", "auto"))
    assert ["'f' has uniqueItems" in record.message for record in caplog.records] == [True]
    assert_round_trip(chat, "qwen3", prompt, {"x": [1, 2]})


def test_an_answer_keeps_its_required_keys_in_order_and_loses_no_optional_one():
    schema = keyed("a", "c", a=INTEGER, b=INTEGER, c=INTEGER)
    assert admitted(schema, {"a": 1, "c": 3, "b": 2})
    assert not admitted(schema, {"c": 3, "a": 1})


def test_600_optional_keys():
    schema = keyed("k300", **{f"k{n}": STRING for n in range(600)})
    assert admitted(schema, {"k0": "a", "k300": "b", "k599": "c"})
    assert not admitted(schema, {"k0": "a", "k599": "c"})


@one_of_each_syntax
def test_pythons_type_names_are_read_as_jsons(name):
    def tool(object_, number, array, any_):
        listed = {"a": {"type": array, "items": {"type": number}}, "b": any_, "type": STRING}
        return {"name": "f", "parameters": {"type": object_, "properties": listed}}

    chat = small_chat(name)
    prompt = prompt_for(chat, name, tool("dict", "float", "tuple", {"type": "any"}))
    assert (
        prompt.token_ids == prompt_for(chat, name, tool("object", "number", "array", {})).token_ids
    )
    assert_round_trip(chat, name, prompt, {"b": {"c": 1}, "a": [0.5]})
