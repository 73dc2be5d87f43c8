"""Any valid arguments, in any key order, pass each format's grammar and come back equal."""

import json
import random

import jsonschema
import pytest

from inproc_llm.chat.formats import FORMATS, gemma
from tests.chat import real_assets
from tests.chat.outputs import FAMILIES
from tests.chat.support import Chat, allows, function, small_chat

BY_FORMAT = {family.format: name for name, family in FAMILIES.items()}
every_format = pytest.mark.parametrize("name", BY_FORMAT.values())
both_kinds = pytest.mark.parametrize("markers", ["tokens", "text"])
one_of_each_syntax = pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_coder", "glm4_7", "gemma4_v10"]
)

KEYS = ["a", "ab", "B", "book", "first name", "x-y", "é", "name", "type"]
PLAIN = ["word", " ", "\n", "\t", "é😀", '"', "\\", "/", "{", "007", "True", "```", "<b>"]
PAGE = function(
    "page", ["book"], book={"type": "string"}, first={"type": "integer"}, count={"type": "integer"}
)


def written(name, arguments, tool="f", *, escaped=False):
    """A call as its model writes it, with the keys in the order that they have."""
    format_ = FAMILIES[name].format
    if format_ == "gemma4":
        return f"<|tool_call>call:{tool}{_gemma(arguments)}<tool_call|>"
    text = FORMATS[format_].calls.write([(tool, arguments)])
    if escaped and format_ not in ("qwen-xml", "glm"):
        return text.replace(json.dumps(arguments, ensure_ascii=False), json.dumps(arguments))
    return text


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(member)}" for key, member in value.items()) + "}"
    return f"[{','.join(map(_gemma, value))}]" if isinstance(value, list) else gemma._written(value)


def prompt_for(chat, name, tool, choice="required"):
    return chat.prompt(tools=[tool], tool_choice=choice, **dict(FAMILIES[name].options))


def passes(chat, prompt, text, thought=""):
    """Whether the masks allow the tokenizer's own tokens for `text`, and then its end."""
    guide, ids = prompt.new_guide(), chat.ids(text)
    chat.write(guide, thought)
    for token in ids if ids[-1] in prompt.end_token_ids else [*ids, chat.end]:
        if not allows(guide.mask(), token):
            return False
        guide.advance(token)
    return True


def assert_round_trip(chat, name, prompt, arguments, tool="f", **style):
    thought, text = FAMILIES[name].thought, written(name, arguments, tool, **style)
    assert passes(chat, prompt, text, thought), text
    found = chat.read(prompt, thought + text)
    assert (found.text, json.dumps(found.calls)) == ("", json.dumps([(tool, arguments)]))
    assert found.previews() == found.calls


def random_schema(chance, words, depth):
    """A schema, and a function that draws a value for it."""

    def text():
        return "".join(chance.choices(words, k=chance.randint(0, 4)))

    def one_of(*values):
        return lambda: chance.choice(values)

    kind = chance.choice(["scalar"] * 3 + ["array", "tuple", "map", "object"] * (depth < 2))
    if kind == "object" or not depth:
        drawn = {key: random_schema(chance, words, depth + 1) for key in chance.sample(KEYS, 4)}
        required = chance.sample(list(drawn), chance.randint(0, 3))

        def draw():
            keys = [key for key in drawn if key in required or chance.random() < 0.7]
            return {key: drawn[key][1]() for key in chance.sample(keys, len(keys))}

        listed = {key: schema for key, (schema, _) in drawn.items()}
        return {"type": "object", "properties": listed, "required": required}, draw
    if kind != "scalar":
        inner, item = random_schema(chance, words, depth + 1)
        if kind == "array":
            return {"type": "array", "items": inner}, lambda: [
                item() for _ in range(one_of(0, 2)())
            ]
        if kind == "tuple":
            pair = {"type": "array", "prefixItems": [inner, {"type": "boolean"}], "minItems": 2}
            return pair, lambda: [item(), True]
        keyed = {"type": "object", "additionalProperties": inner}
        return keyed, lambda: {key: item() for key in chance.sample(KEYS, 2)}
    return chance.choice(
        [
            *[({"type": "string"}, text)] * 3,
            ({"type": "string", "minLength": 1}, lambda: text() + "z"),
            ({"type": "string", "maxLength": 4}, one_of("", "é😀", " a\n", '"\\')),
            ({"type": "string", "pattern": "^a|z$"}, one_of("a b", "b z", 'a"')),
            ({"type": "string", "format": "uri"}, one_of("https://a.b/c?d=1#e", "urn:x:1")),
            ({"type": ["string", "null"], "minLength": 8}, one_of(None, "long enough")),
            ({"type": ["string", "integer"], "pattern": "px$"}, one_of(12, "12px")),
            ({"type": "integer"}, one_of(0, -7, 10**20)),
            ({"type": "number"}, one_of(0.5, -3, 1e-07, 1e22)),
            ({"type": "number", "minimum": 0, "maximum": 1}, one_of(0, 1.0, 0.25, 3e-05)),
            ({"type": "number", "minimum": 0.1, "maximum": 0.95}, one_of(0.1, 0.9, 0.95)),
            ({"type": "integer", "minimum": 1, "maximum": 5}, one_of(1, 3, 5)),
            ({"type": ["number", "string"]}, one_of(3.1, "3.10", "1e5")),
            ({"type": ["boolean", "null"]}, one_of(True, False, None)),
            ({"enum": ["1", "1é", 2, None]}, one_of("1", "1é", 2, None)),
        ]
    )


@every_format
@both_kinds
def test_any_valid_arguments_in_any_order(name, markers):
    chat, chance = small_chat(name, markers), random.Random(f"{name} {markers}")
    format_ = FORMATS[FAMILIES[name].format]
    # Each marker comes with a word after it. Directly before the next tag, it would be the end.
    own = [f"{marker}q" for marker in format_.calls.markers if marker not in format_.ends]
    for _ in range(5):
        schema, draw = random_schema(chance, PLAIN + own * 2, 0)
        tool = {"name": "f", "parameters": schema}
        prompt = prompt_for(chat, name, tool, chance.choice(["auto", "required"]))
        for _ in range(3):
            jsonschema.validate(arguments := draw(), schema)
            assert_round_trip(chat, name, prompt, arguments, escaped=chance.random() < 0.3)


@every_format
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_each_key_comes_at_most_once_and_the_required_ones_come(name, choice):
    chat, thought = small_chat(name), FAMILIES[name].thought
    prompt = prompt_for(chat, name, PAGE, choice)
    whole = {"count": 2, "book": "Emma", "first": 1}
    assert_round_trip(chat, name, prompt, whole, "page")
    twice = written(name, whole, "page").replace("first", "count")
    for text in (twice, written(name, {"count": 2}, "page"), written(name, {}, "page")):
        assert not passes(chat, prompt, text, thought)


@both_kinds
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("qwen3_coder", ["</parameter>", "a\n</parameter>\nb", "a\n</parameter>\n", "\n\n"]),
        ("qwen3_coder", ["<parameter=x>1</parameter>.", "</function>\n</tool_call>", ""]),
        ("glm4_7", ["</arg_value>", "</arg_value> ", "</arg_value></arg_value>", "</tool_call>"]),
        ("gemma4_v10", ['<|"|>', 'say <|"|>hi<|"|>', '<|"|> ', "}<tool_call|>", "a,b:c"]),
    ],
)
def test_a_value_may_hold_the_marker_that_closes_it(name, markers, values):
    chat = small_chat(name, markers)
    listed = {"x": {"type": "string"}, "y": {"type": "array", "items": {"type": "string"}}}
    prompt = prompt_for(chat, name, function("f", ["x", "y"], **listed))
    for value in values:
        assert_round_trip(chat, name, prompt, {"x": value, "y": [value]})
        assert_round_trip(chat, name, prompt, {"y": [value], "x": value})


@one_of_each_syntax
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "integer", "minimum": 10, "maximum": 120}, 13),
        ({"type": "number", "minimum": 2e-5, "maximum": 5e-5}, 3e-5),
        ({"type": "string", "pattern": "^(ab)+$", "maxLength": 3}, "ab"),
        ({"type": "string", "format": "time", "pattern": r"^\d\d:\d\d$"}, "09:30"),
        ({"type": "string", "maxLength": 2**53 - 1}, "a"),
        ({"type": "array", "maxItems": 2**53 - 1}, [1]),
        ({"type": "object", "properties": []}, {}),
        ({"type": ["number", "string"]}, "3.10"),
    ],
)
def test_a_value_at_the_edge_of_its_schema(name, schema, value):
    chat = small_chat(name)
    prompt = prompt_for(chat, name, function("f", ["x"], x=schema))
    assert_round_trip(chat, name, prompt, {"x": value})
    guide = prompt.new_guide()
    chat.write(guide, FAMILIES[name].thought)
    for token in chat.ids(written(name, {"x": value})):
        guide.forced()
        guide.advance(token)


@pytest.mark.parametrize("name", ["qwen3", "own-ministral", "deepseekv3", "gptoss"])
def test_arguments_may_be_indented(name):
    chat, thought = small_chat(name), FAMILIES[name].thought
    arguments = {"x": [{"a": 1}, {}], "y": []}
    prompt = prompt_for(chat, name, function("f", x={"type": "array"}, y={"type": "array"}))
    flat = written(name, arguments)
    text = flat.replace(json.dumps(arguments), json.dumps(arguments, indent=4))
    assert passes(chat, prompt, text, thought)
    assert chat.read(prompt, thought + text).calls == [("f", arguments)]
    assert not passes(chat, prompt, text.replace("[\n", "[\n\n"), thought)


def test_a_model_that_would_end_too_early_or_go_on_too_long_is_led_out_of_its_string():
    chat = small_chat("qwen3_coder")
    prompt = prompt_for(chat, "qwen3_coder", function("f", "xy", x={}, y={}))
    first = "<tool_call>\n<function=f>\n<parameter=x>\na\n</parameter>\n<"
    assert chat.write(prompt.new_guide(), first + "/") is None
    assert chat.write(prompt.new_guide(), f"{first}parameter=y>\nb\n</parameter>\n<p") is None


def test_qwens_own_tokens_inside_a_value():
    chat = Chat(real_assets.qwen_tokenizer(), real_assets.QWEN_LOGITS)
    value = 'print("<think>a</think><tool_call></tool_call>")\n<|fim_pad|>'
    assert 151_658 in chat.ids(value)
    tool = function("f", ["x"], x={"type": "string"}, y={"type": "string", "maxLength": 2000})
    for name in ("qwen3", "qwen3_coder"):
        template = real_assets.template(name)
        prompt = chat.prompt(tools=[tool], chat_template=template)
        assert_round_trip(chat, name, prompt, {"y": "<b>Two words.</b>\n", "x": value})
    answer = json.dumps(value)
    assert passes(chat, chat.prompt(response_format={"type": "string"}, thinking=False), answer)


@one_of_each_syntax
def test_more_keys_than_a_rule_has_bits(name):
    chat, keys = small_chat(name), [f"k{n}" for n in range(600)]
    tool = function("f", ["k300"], **{key: {"type": "integer"} for key in keys})
    prompt = prompt_for(chat, name, tool)
    assert_round_trip(chat, name, prompt, {"k599": 1, "k300": 2, "k0": 3, "k70": 4})
    assert not passes(chat, prompt, written(name, {"k599": 1}), FAMILIES[name].thought)
    prompt = prompt_for(chat, name, function("f", keys[:70], **dict.fromkeys(keys[:70], True)))
    assert_round_trip(chat, name, prompt, dict.fromkeys(keys[:70], 1))
