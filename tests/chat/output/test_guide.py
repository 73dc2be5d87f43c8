"""What the masks allow: checked by walking them at random, and judged by `jsonschema` and `re`."""

import json
import logging
import re
import threading
from typing import Literal

import jsonschema
import pydantic
import pytest

from inproc_llm.errors import InvalidRequestError
from tests.chat.outputs import FAMILIES
from tests.chat.support import DIM, TOOLS, Chat, allows, function, small_chat, small_tokenizer

every_family = pytest.mark.parametrize("name", FAMILIES)
both_kinds = pytest.mark.parametrize("markers", ["tokens", "text"])

POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
RICH = function(
    "book",
    ["when", "seats", "guest"],
    when={"type": "string", "format": "date"},
    seats={"type": "integer", "minimum": 1, "maximum": 9},
    note={"type": "string"},
    code={"type": "string", "pattern": "^[A-Z]{2}\\d$"},
    short={"type": "string", "minLength": 1, "maxLength": 3},
    size={"enum": ["s", "m", 3, None]},
    window={"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    tags={"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 1, "maxItems": 3},
    guest={"$ref": "#/$defs/Guest"},
)
RICH["function"]["parameters"]["$defs"] = {
    "Guest": {
        "type": "object",
        "properties": {"adult": {"type": "boolean"}, "host": {"$ref": "#/$defs/Guest"}},
        "required": ["adult"],
    }
}


def prompt_of(name, markers="tokens", **options):
    chat = small_chat(name, markers)
    return chat, chat.prompt(**dict(FAMILIES[name].options), **options)


def samples(chat, prompt, count, begin=""):
    walks = [ids for seed in range(count) if (ids := chat.sample(prompt, seed, begin))]
    assert walks
    return [chat.read(prompt, ids) for ids in walks]


@every_family
@both_kinds
def test_forced_calls(name, markers):
    family = FAMILIES[name]
    chat, required = prompt_of(name, markers, tools=TOOLS, tool_choice="required")
    assert chat.admits(required, family.thought + family.one_call)
    assert not chat.admits(required, family.thought + family.answer.format("No."))
    assert not chat.admits(required, family.thought + family.one_call.replace("3", "x"))
    assert not chat.admits(required, family.thought + family.one_call.replace("dim", "rm"))
    choice = {"type": "function", "function": {"name": "list_rooms"}}
    _, named = prompt_of(name, markers, tools=TOOLS, tool_choice=choice)
    assert not chat.admits(named, family.thought + family.one_call)
    for found in samples(chat, named, 2, family.thought):
        assert (found.text, found.calls) == ("", [("list_rooms", {})])


@every_family
@both_kinds
def test_optional_calls_bind_only_their_arguments(name, markers):
    family = FAMILIES[name]
    chat, prompt = prompt_of(name, markers, tools=TOOLS)
    assert chat.admits(prompt, family.thought + family.one_call)
    assert not chat.admits(prompt, family.thought + family.one_call.replace("3", "x"))
    guide = prompt.new_guide()
    for token in chat.ids(family.thought + family.answer.format("No call, {just} words.")):
        assert guide.mask() is None
        guide.advance(token)


@pytest.mark.parametrize("name", [name for name in FAMILIES if FAMILIES[name].two_calls])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_parallel_calls(name, choice):
    family = FAMILIES[name]
    for parallel in (True, False):
        chat, prompt = prompt_of(
            name, tools=TOOLS, tool_choice=choice, parallel_tool_calls=parallel
        )
        assert chat.admits(prompt, family.thought + family.one_call)
        assert chat.admits(prompt, family.thought + family.two_calls) == parallel


@pytest.mark.parametrize(
    "name", {family.format: name for name, family in FAMILIES.items()}.values()
)
@both_kinds
def test_every_forced_call_is_valid(name, markers):
    chat, prompt = prompt_of(name, markers, tools=[RICH], tool_choice="book")
    for found in samples(chat, prompt, 6, FAMILIES[name].thought):
        [(_, arguments)] = found.calls
        assert found.text == ""
        checker = jsonschema.FormatChecker(["date"] if arguments["when"] >= "0001" else [])
        jsonschema.validate(arguments, RICH["function"]["parameters"], format_checker=checker)


@every_family
@both_kinds
def test_a_schema_binds_the_answer_and_leaves_the_reasoning_free(name, markers):
    family = FAMILIES[name]
    chat, prompt = prompt_of(name, markers, response_format=POINT)
    assert chat.admits(prompt, family.thought + family.answer.format('{"x": 1}'))
    assert not chat.admits(prompt, family.thought + family.answer.format("Twelve."))
    if family.thought:
        assert not chat.admits(prompt, family.thought[: family.thought.index("twos")])
    for found in samples(chat, prompt, 3, family.thought):
        jsonschema.validate(prompt.parse(found.text), POINT)


@every_family
def test_with_tools_and_a_schema_the_reply_is_one_or_the_other(name):
    family = FAMILIES[name]
    schema = {**POINT, "properties": {"name": {"type": "string"}, **POINT["properties"]}}
    chat, prompt = prompt_of(name, tools=TOOLS, response_format=schema)
    assert chat.admits(prompt, family.thought + family.one_call)
    assert not chat.admits(prompt, family.thought + family.answer.format("Twelve."))
    for answer in ('{"x": 1}', '{"name": "dim", "x": 1}'):
        assert chat.admits(prompt, family.thought + family.answer.format(answer))
        found = chat.read(prompt, family.thought + family.answer.format(answer))
        assert (found.text, found.calls) == (answer, [])


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_markers_inside_a_bound_answer_are_text(name):
    family = FAMILIES[name]
    answer = json.dumps(f"<|end|>{FAMILIES['qwen3'].one_call}")
    chat, prompt = prompt_of(name, "text", tools=TOOLS, response_format={"type": "string"})
    assert chat.read(prompt, family.thought + family.answer.format(answer)).text == answer


def test_a_token_cannot_both_close_the_reasoning_and_start_the_answer():
    chat, prompt = prompt_of("qwen3", "text", one_of=["yes"])
    tokens = [t for t in range(len(chat.tokenizer)) if re.match(">[^\n]", chat.decode([t]))]
    assert tokens
    guide = prompt.new_guide()
    for character in "<think>Hm.</think":
        guide.advance(*chat.ids(character))
    assert not any(allows(guide.mask(), token) for token in tokens)


def test_after_a_closed_think_block_a_schema_binds_the_first_token():
    chat, prompt = prompt_of("qwen3", response_format=POINT, thinking=False)
    mask = prompt.new_guide().mask()
    assert {chat.decode([t])[0] for t in range(chat.width) if allows(mask, t)} == {"{"}


@both_kinds
@pytest.mark.parametrize("choice", [" a", "\na", "\n\n\nb", " \n", "", "é😀", '"\\\x7f', "e\u0301"])
def test_an_answer_keeps_the_whitespace_that_its_constraint_demands(choice, markers):
    chat, prompt = prompt_of("qwen3", markers, one_of=[choice])
    assert {found.text for found in samples(chat, prompt, 6, "<think>Hm.</think>")} == {choice}


@pytest.mark.parametrize("name", [name for name in FAMILIES if FAMILIES[name].thought])
@both_kinds
@pytest.mark.parametrize("budget", [0, 4])
def test_the_thinking_budget_closes_the_reasoning(name, markers, budget):
    family = FAMILIES[name]
    chat, prompt = prompt_of(name, markers, max_thinking_tokens=budget)
    opening = family.thought[: family.thought.index("Six")].removesuffix("thought\n").rstrip()
    guide, ids = prompt.new_guide(), chat.ids(opening)
    for token in ids:
        guide.advance(token)
    while guide.mask() is None:
        ids += chat.ids("z")
        guide.advance(ids[-1])
    for token in guide.forced():
        assert [t for t in range(chat.width) if allows(guide.mask(), t)] == [token]
        guide.advance(token)
        ids.append(token)
    header = "<|start|>assistant" if name == "gptoss" else ""
    found = chat.read(prompt, ids + chat.ids(header + family.answer.format("12")))
    assert (found.reasoning, found.text) == ("z" * budget, "12")
    assert found.reasoning_tokens == budget or markers == "text"


def test_harmony_cannot_reason_again_after_its_budget():
    family = FAMILIES["gptoss"]
    chat, prompt = prompt_of("gptoss", thinking=False, tools=TOOLS)
    empty = family.thought.replace("Six twos.", "")
    assert chat.admits(prompt, empty + family.answer.format("Free text."))
    assert chat.admits(prompt, empty + family.one_call)
    assert not chat.admits(prompt, empty + empty + family.answer.format("12"))


@pytest.mark.parametrize("width", [415, 416, 417])
def test_masks_are_as_wide_as_the_logits_and_allow_no_id_without_a_token(width):
    chat = Chat(small_tokenizer("qwen3"), width)
    for prompt in (chat.text_prompt(regex=".*"), chat.prompt(regex=".*")):
        mask = prompt.new_guide().mask()
        assert len(mask) == 4 * -(-width // 32)
        assert allows(mask, *chat.ids("a"))
        assert int.from_bytes(mask, "little") >> len(chat.tokenizer) == 0


def test_a_free_request_has_no_guide():
    chat = small_chat("qwen3")
    assert chat.prompt().new_guide is None
    assert chat.prompt(thinking=False, response_format={"type": "text"}).new_guide is None
    assert chat.prompt(tools=TOOLS, tool_choice="none").new_guide is None


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    good: bool | None = None


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"regex": r"\d{2}/[a-c]+\n"}, r"[0-9]{2}/[a-c]+\n"),
        ({"one_of": ("yes", "yes!", "no")}, "yes|yes!|no"),
        ({"grammar": 'root ::= "a" num\nnum ::= [0-9]+'}, "a[0-9]+"),
        ({"grammar": 'start: "(" start ")" | X\nX: "x"'}, r"\(*x\)*"),
        ({"response_format": POINT}, r'\{"x": -?[0-9]+\}'),
        ({"response_format": json_schema(POINT)}, r'\{"x": -?[0-9]+\}'),
        ({"response_format": {"type": "json_schema", "schema": POINT}}, r'\{"x": -?[0-9]+\}'),
        ({"response_format": {"type": "json_object"}}, r"\{.*\}"),
        ({"response_format": list[bool]}, r"\[((true|false)(, )?)*\]"),
    ],
)
def test_each_kind_of_constraint_works_in_generate(options, pattern):
    chat = small_chat("qwen3")
    for found in samples(chat, chat.text_prompt(**options), 5):
        assert re.fullmatch(pattern, found.text)


def test_a_pydantic_class_gives_an_instance():
    chat = small_chat("qwen3")
    prompt = chat.text_prompt(response_format=Home)
    assert {type(prompt.parse(f.text).pet) for f in samples(chat, prompt, 8)} == {Cat, Dog}
    assert prompt.parse('{"pet": {"kind": "c') is None


def test_a_union_of_classes_gives_an_instance_of_one():
    chat = small_chat("qwen3")
    prompt = chat.text_prompt(response_format=Cat | Dog)
    assert {type(prompt.parse(f.text)) for f in samples(chat, prompt, 8)} == {Cat, Dog}


def test_keys_and_punctuation_are_forced():
    chat = small_chat("qwen3")
    assert chat.decode(chat.text_prompt(response_format=Home).new_guide().forced()).startswith(
        '{"pet": {"kin'
    )


def test_objects_are_left_open_where_closing_them_would_change_the_schema():
    chat = small_chat("qwen3")
    other = {"properties": {"y": {"type": "null"}}, "required": ["y"]}
    for schema in ({"allOf": [POINT, other]}, {**POINT, "additionalProperties": True}):
        assert chat.admits(chat.text_prompt(response_format=schema), '{"x": 1, "y": null}')
    assert not chat.admits(chat.text_prompt(response_format=POINT), '{"x": 1, "y": null}')


def test_closing_objects_does_not_hide_that_alternatives_overlap(caplog):
    wider = {**POINT, "properties": {**POINT["properties"], "y": {}}, "required": ["x", "y"]}
    prompt = small_chat("qwen3").prompt(response_format={"oneOf": [wider, POINT]})
    assert prompt.parse('{"x": 1}') == {"x": 1} and not caplog.records
    assert prompt.parse('{"x": 1, "y": 2}') is None and "oneOf" in caplog.text


def test_under_ignore_eos_a_finished_grammar_allows_only_end_tokens():
    chat = small_chat("qwen3")
    guide = chat.text_prompt(one_of=["a"], ignore_eos=True).new_guide()
    guide.advance(*chat.ids("a"))
    for _ in range(3):
        allowed = {t for t in range(chat.width) if allows(guide.mask(), t)}
        assert allowed == chat.chat_processor.end_token_ids
        guide.advance(chat.end)


def test_a_forbidden_token_fails_the_request():
    chat = small_chat("qwen3")
    with pytest.raises(InvalidRequestError, match="could not be kept"):
        chat.text_prompt(one_of=["a"]).new_guide().advance(*chat.ids("b"))


ELSEWHERE = {"$ref": "other.json"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "a", "one_of": ["a"]}, "not regex and one_of"),
        ({"response_format": ELSEWHERE}, "response_format cannot be enforced.*other.json"),
        ({"response_format": {"enum": []}}, "Unsatisfiable"),
        ({"response_format": {"$ref": "#/nowhere"}}, "cannot be enforced"),
        ({"response_format": {"type": "json"}}, "cannot be enforced"),
        ({"response_format": {"type": "json_schema"}}, "must be a JSON schema"),
        ({"response_format": {"name": "x", "schema": POINT}}, "must be a JSON schema"),
        ({"response_format": "json"}, "must be a JSON schema"),
        ({"response_format": threading.Thread}, "has no JSON schema"),
        ({"response_format": {"const": 10**5000}}, "too long to write out"),
        ({"regex": "(?=a)a"}, "regex cannot be enforced"),
        ({"regex": "[a&&b]"}, "regex cannot be enforced"),
        ({"regex": ""}, "is empty"),
        ({"regex": 5}, "must be a string"),
        ({"grammar": "root ::= ("}, "not valid GBNF"),
        ({"grammar": "start: missing"}, "grammar cannot be enforced"),
        ({"one_of": []}, "at least one"),
        ({"one_of": "yes"}, "must be a list"),
        ({"one_of": [1]}, "at least one string"),
        ({"one_of": ["a"], "min_tokens": 2}, "min_tokens cannot go with"),
        ({"max_thinking_tokens": -1}, "at least 0"),
        (
            {"tools": [function("f", x=ELSEWHERE)], "tool_choice": "required"},
            "'f' cannot be enforced",
        ),
    ],
)
def test_what_cannot_be_enforced_is_refused_at_once(options, message):
    with pytest.raises(InvalidRequestError, match=re.compile(message, re.S)):
        small_chat("qwen3").prompt(**options)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "gemma4_v10"])
def test_an_optional_tool_that_cannot_be_enforced_takes_any_object(name, caplog):
    chat, family = Chat(small_tokenizer(name)), FAMILIES[name]
    tools = [function("odd", level=ELSEWHERE), DIM]
    with caplog.at_level(logging.WARNING):
        prompt, _ = (chat.prompt(tools=tools, **dict(family.options)) for _ in range(2))
    assert ["'odd'" in record.message for record in caplog.records] == [True]
    assert chat.admits(prompt, family.one_call.replace("dim", "odd"))
    assert not chat.admits(prompt, family.one_call.replace("3", "x"))


def chain(links, link):
    definitions = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(links)}
    return {"$ref": "#/$defs/d0", "$defs": {**definitions, f"d{links}": {"type": "null"}}}


def holder(inner):
    return {"type": "object", "properties": {"a": inner}, "required": ["a"]}


def keyed_by_pattern(count):
    return {f"^k{n}$": {} for n in range(count)}


def rules(links, sign):
    lines = (f'r{n} {sign} (r{n + 1} "a")' for n in range(links))
    return "\n".join([*lines, f'r{links} {sign} "b"'])


@pytest.mark.parametrize(
    ("make", "allowed"),
    [
        (lambda n: {"response_format": chain(n, holder)}, 245),
        (lambda n: {"response_format": chain(n, lambda inner: {"allOf": [inner]})}, 50),
        (lambda n: {"grammar": "start: %json " + json.dumps(chain(n, holder))}, 245),
        (lambda n: {"grammar": "start: r0\n" + rules(n, ":")}, 495),
        (lambda n: {"grammar": "start: T0\n" + rules(n, ":").replace("r", "T")}, 495),
        (lambda n: {"grammar": "root ::= r0\n" + rules(n, "::=")}, 100),
        (
            lambda n: {
                "tools": [{"name": "f", "parameters": chain(n, holder)}],
                "tool_choice": "f",
            },
            50,
        ),
        (lambda n: {"response_format": {"properties": {f"p{k}": {} for k in range(n)}}}, 200),
        (lambda n: {"response_format": {"required": [f"p{k}" for k in range(n)]}}, 200),
        (lambda n: {"response_format": {"const": {f"p{k}": 1 for k in range(n)}}}, 200),
        (lambda n: {"response_format": {"allOf": [{"required": [str(k)]} for k in range(n)]}}, 20),
        (lambda n: {"response_format": {"patternProperties": keyed_by_pattern(n)}}, 20),
        (lambda n: {"response_format": {"pattern": "a?" * n}}, 200),
        (lambda n: {"regex": "a?" * n}, 200),
        (lambda n: {"regex": "(a|)" * n}, 200),
        (lambda n: {"grammar": "start: " + '"a"{0,2} ' * n}, 200),
        (lambda n: {"grammar": f"start: T\nT: {'U ' * (n // 10)}\nU: /{'a*' * 10}/"}, 200),
    ],
    ids=range(17),
)
def test_what_would_exhaust_the_native_stack_or_memory_is_refused(make, allowed):
    chat = small_chat("gemma4_v10")
    assert chat.prompt(**make(allowed)).new_guide().mask() is not None
    with pytest.raises(InvalidRequestError, match="the limit of"):
        chat.prompt(**make(6000))


def test_a_wide_schema_is_not_taken_for_a_deep_one():
    definitions = {f"d{n}": holder({"type": "null"}) for n in range(600)}
    schema = {"anyOf": [{"$ref": f"#/$defs/{name}"} for name in definitions], "$defs": definitions}
    chat = small_chat("qwen3")
    assert chat.admits(chat.text_prompt(response_format=schema), '{"a": null}')


def test_signs_inside_literals_are_not_taken_for_grammar():
    chat, choices = small_chat("qwen3"), [f"%json [{n}? // (" for n in range(6000)]
    assert chat.admits(chat.text_prompt(one_of=choices), choices[-1])
