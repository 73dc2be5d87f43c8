"""Reading every output format, with its markers as tokens and as plain text."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inproc_llm.chat.formats import FORMATS
from inproc_llm.chat.output.parser import OutputLayout, Parser, Phase
from inproc_llm.chat.tokenizer.detokenizer import Markers
from inproc_llm.chat.tokenizer.vocabulary import Vocabulary
from tests.chat.outputs import ARGUMENTS, CALLS, FAMILIES
from tests.chat.support import TOOLS, call, function, small_chat, small_tokenizer

every_family = pytest.mark.parametrize("name", FAMILIES)
both_kinds = pytest.mark.parametrize("markers", ["tokens", "text"])


def read(name, output, markers="tokens", cut_off=False, **options):
    chat = small_chat(name, markers)
    options = {"tools": TOOLS, **dict(FAMILIES[name].options), **options}
    return chat.read(chat.prompt(**options), output, cut_off=cut_off)


@every_family
@both_kinds
def test_reasoning_answer_and_calls(name, markers):
    family = FAMILIES[name]
    assert small_chat(name, markers).chat_processor.format_name == family.format
    reasoning = "Six twos." if family.thought else ""
    for tools in (TOOLS, None):
        found = read(name, family.thought + family.answer.format("12 é"), markers, tools=tools)
        assert (found.reasoning, found.text, found.calls) == (reasoning, "12 é", [])
    for output, calls in ((family.one_call, CALLS[:1]), (family.two_calls, CALLS)):
        if output:
            found = read(name, family.thought + output, markers)
            assert (found.reasoning, found.text, found.calls) == (reasoning, "", calls)
            assert found.previews() == calls


@every_family
@both_kinds
def test_a_cut_off_call_is_text_wherever_it_is_cut(name, markers):
    family, chat = FAMILIES[name], small_chat(name, markers)
    prompt = chat.prompt(tools=TOOLS, **dict(family.options))
    ids = chat.ids(family.one_call)
    for count in range(1, len(ids)):
        written = chat.decode(ids[:count])
        if "\ufffd" in written or (name == "gptoss" and "to=f" not in written):
            continue
        found = chat.read(prompt, chat.ids(family.thought) + ids[:count], cut_off=True)
        if found.calls:
            # Only the end of the list or section that holds the call is missing.
            assert found.calls == CALLS[:1] and '"hall"}' in written
            assert family.format in ("mistral-nemo", "kimi", "deepseek", "deepseek-r1")
        else:
            assert found.text == written


@every_family
def test_a_broken_or_unoffered_call_is_text(name):
    family = FAMILIES[name]
    unoffered = family.one_call.replace("dim", "rm")
    broken = family.one_call.replace("3,", "3,,").replace("<arg_value>3", "3")
    broken = broken.replace("<parameter=room>", "room")
    for output in (unoffered, broken):
        found = read(name, family.thought + output)
        assert (found.text, found.calls) == (output.removesuffix("<|call|>"), [])


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"llama3_1", "gptoss"}))
def test_text_around_a_call_is_kept(name):
    family = FAMILIES[name]
    found = read(name, f"{family.thought}One moment.\n\n{family.one_call}\nDone.")
    assert (found.text, found.calls) == ("One moment.\n\nDone.", CALLS[:1])
    assert read(name, f"{family.thought}One moment.\n\n{family.one_call}\n").text == "One moment."


_WORDS = st.text('ab é😀"\\{}<>/:,\n', max_size=12)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | _WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("kv"), inner),
    max_leaves=6,
)
_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}


@pytest.mark.parametrize(
    "name",
    [
        *("qwen3", "qwen3_5_think", "qwen3_coder", "llama3_1", "deepseekv3", "deepseekv3_v5"),
        *("glm4moe", "glm4_7", "gemma4_v5", "gemma4_v10", "gptoss", "mistral_medium_3_5"),
        *("mistral-nemo.jinja", "ministral-3-reasoning.jinja", "kimi-k2.jinja", "kimi-k2.5.jinja"),
    ],
)
def test_whatever_the_models_own_template_writes_is_read_back(name):
    chat = small_chat(name)
    question = {"role": "user", "content": "Go."}

    @settings(max_examples=15)
    @given(st.dictionaries(st.sampled_from(["x", "long_name", "y-z"]), _VALUES, max_size=3))
    def check(arguments):
        kinds = {
            k: "null" if v is None else _KINDS.get(type(v), "object") for k, v in arguments.items()
        }
        tools = [function("set-it", **{key: {"type": kind} for key, kind in kinds.items()})]
        written = json.dumps(arguments) if name.startswith("deepseek") else arguments
        call_id = "functions.set-it:0" if "kimi" in name else "a1b2c3d4e"
        turn = {
            "role": "assistant",
            "content": "",
            "tool_calls": [call("set-it", written, call_id)],
        }
        text = chat.tokenizer.apply_chat_template([question, turn], tokenize=False)
        opener = {"llama3_1": '{"name": "set-it"', "gptoss": " to=functions"}.get(name)
        start = text.rindex(opener or FORMATS[chat.chat_processor.format_name].calls.opener)
        prompt = chat.prompt(tools=tools, thinking=None)
        ids = chat.ids(text[start:])
        ends = {*prompt.end_token_ids, *chat.ids("<｜end▁of▁sentence｜>")[: "deepseek" in name]}
        ids = ids[: next((n for n, token in enumerate(ids) if token in ends), len(ids))]
        closed = "</think>" * chat.decode(prompt.token_ids).rstrip().endswith("<think>")
        found = chat.read(prompt, chat.ids(closed) + ids)
        assert (found.text, found.calls) == ("", [("set-it", arguments)])
        assert found.previews() == found.calls

    check()


def parse(format_name, chunks, cut_off):
    vocabulary = Vocabulary(small_tokenizer("smollm2"), 400)
    tools = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
    parser = Parser(
        OutputLayout(FORMATS[format_name], Markers(vocabulary), Phase.OPENING, (), tools)
    )
    for chunk in chunks:
        parser.push(chunk)
    parser.close(cut_off=cut_off)
    return parser.delta.text, parser.delta.reasoning, parser.delta.tool_calls


@pytest.mark.parametrize(
    "name", {family.format: name for name, family in FAMILIES.items()}.values()
)
@settings(max_examples=60)
@given(data=st.data())
def test_damaged_output_reads_the_same_however_it_is_cut_and_loses_nothing(name, data):
    family = FAMILIES[name]
    text = family.thought + (family.two_calls or family.one_call)
    for _ in range(data.draw(st.integers(0, 3))):
        start, source = (data.draw(st.integers(0, len(text))) for _ in range(2))
        removed, copied = (data.draw(st.integers(0, 20)) for _ in range(2))
        text = text[:start] + text[source : source + copied] + text[start + removed :]
    text += " §"
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=12)))
    chunks = [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    cut_off = data.draw(st.booleans())
    whole = parse(family.format, [text], cut_off)
    assert parse(family.format, chunks, cut_off) == parse(family.format, text, cut_off) == whole
    kept = repr(whole)
    assert "§" in kept
    assert kept.count("hall") >= text.count("hall") or name == "gptoss" or whole[2]


@pytest.mark.parametrize("name", FORMATS)
def test_what_a_syntax_writes_it_reads(name):
    text, _, calls = parse(name, [FORMATS[name].calls.write(CALLS)], cut_off=False)
    assert (text, [(made.name, made.arguments) for made in calls]) == ("", CALLS)


def test_arguments_stream_before_the_call_is_final():
    chat = small_chat("qwen3")
    reader = chat.prompt(tools=TOOLS).new_reader()
    first = reader.feed(chat.ids('<tool_call>\n{"name": "dim", "arguments": {"level": 3'))
    second = reader.feed(chat.ids("}}\n</tool_call>"))
    assert (first.tool_calls, first.fragments[0].name) == ([], "dim")
    assert "".join(part.arguments for part in first.fragments + second.fragments) == '{"level": 3}'
    assert [made.arguments for made in second.tool_calls] == [{"level": 3}]


def test_glm_calls_a_function_that_takes_nothing():
    found = read("glm4_7", "</think><tool_call>list_rooms</tool_call>")
    assert (found.text, found.calls) == ("", [("list_rooms", {})])


def test_call_ids_differ_between_calls_and_turns():
    chat = small_chat("qwen3")
    twice = chat.ids(FAMILIES["qwen3"].one_call * 2)
    prompts = [chat.prompt(question, tools=TOOLS) for question in ("a", "b")]
    assert len({made.id for p in prompts for made in p.new_reader().feed(twice).tool_calls}) == 4


def test_a_closed_think_block_in_the_prompt_makes_everything_text():
    found = read("qwen3", "12 <think>x</think>", thinking=False)
    assert (found.reasoning, found.text) == ("", "12 <think>x</think>")


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("qwen3", 'A request looks like {"name": "dim", "arguments": {}}.'),
        ("qwen3", '{"name": "dim", "arguments": {}}'),
        ("qwen3", "Use <think> tags, then </think>.\n"),
        ("smollm2", '{"name": "dim", "arguments": {}} is how a request looks.'),
        ("llama3_1", '{"name": "dim"}'),
        ("llama3_1", ' {"name": "Ada", "parameters": {}}'),
        ("qwen3", '<tool_call>{"name": "dim", "arguments": {"level": NaN}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "dim", "arguments": {"room": "\\ud83d"}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "dim", "arguments": [1]}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "dim", "arguments": ' + "[" * 5000),
        ("gemma4_v10", "<|tool_call>call:dim" + "{a:" * 5000),
    ],
    ids=lambda value: value[:30],
)
def test_what_only_looks_like_a_call_or_reasoning_is_text(name, output):
    found = read(name, output)
    assert (found.text, found.reasoning, found.calls) == (output, "", [])


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("qwen3", '<tool_call>{"arguments": {"level": 3, "room": "hall"}, "name": "dim"}'),
        ("qwen3", f"<tool_call>{json.dumps({'name': 'dim', 'arguments': json.dumps(ARGUMENTS)})}"),
        ("smollm2", json.dumps({"name": "dim", "arguments": ARGUMENTS}, indent=2) + "\n"),
        ("llama3_1", "<|python_tag|>" + FAMILIES["llama3_1"].one_call),
        ("llama3_1", json.dumps({"type": "function", "name": "dim", "parameters": ARGUMENTS})),
    ],
)
def test_variants_of_a_call(name, output):
    found = read(name, output)
    assert (found.text, found.calls, found.previews()) == ("", CALLS[:1], CALLS[:1])


def test_a_sound_call_after_a_broken_one():
    broken = '<tool_call>{"name": "dim", "arguments": {"level": </tool_call>'
    found = read("qwen3", broken + FAMILIES["qwen3"].one_call)
    assert (found.text, found.calls, found.previews()) == (broken, CALLS[:1], CALLS[:1])


@both_kinds
def test_a_closing_tag_inside_a_string_is_part_of_it(markers):
    output = FAMILIES["qwen3"].one_call.replace("hall", "a </tool_call> b")
    assert read("qwen3", output, markers).calls[0][1]["room"] == "a </tool_call> b"


def test_a_marker_spelled_in_ordinary_tokens_is_text_where_it_has_a_token():
    chat, output = small_chat("qwen3"), FAMILIES["qwen3"].one_call
    spelled = [token for character in output for token in chat.ids(character)]
    found = chat.read(chat.prompt(tools=TOOLS), spelled)
    assert (found.text, found.calls) == (output, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "  007\n\n    indented\n", "  007\n\n    indented\n"),
        ({"type": "string"}, "True", "True"),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "false", False),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "number"}, "3", 3),
        ({"type": "integer"}, "many", "many"),
        ({}, "[1]", [1]),
    ],
)
def test_untyped_values_take_their_type_from_the_schema(schema, text, value):
    output = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>"
    [(_, arguments)] = read("qwen3_coder", output, tools=[function("f", x=schema)]).calls
    assert repr(arguments) == repr({"x": value})


@both_kinds
@pytest.mark.parametrize("ending", ["", "\n</think>\n\n"])
def test_a_call_inside_the_reasoning_counts_only_without_an_answer(markers, ending):
    inside = "<think>\nDim it.\n" + FAMILIES["qwen3"].one_call
    found = read("qwen3", inside + ending, markers)
    assert (found.reasoning, found.text, found.calls) == ("Dim it.", "", CALLS[:1])
    found = read("qwen3", inside + "\n</think>\n\nDone.", markers)
    assert (found.reasoning, found.text, found.calls) == (inside[8:], "Done.", [])
    assert read("qwen3", inside + ending, markers, cut_off=True).calls == []


def test_without_parallel_calls_a_second_one_inside_the_reasoning_stays_there():
    found = read("qwen3", "<think>" + FAMILIES["qwen3"].two_calls, parallel_tool_calls=False)
    assert found.calls == CALLS[:1] and "list_rooms" in found.reasoning


_FINAL = "<|channel|>final<|message|>"
_ANALYSIS = "<|channel|>analysis<|message|>Hm."
_ARGUMENTS = "<|message|>" + json.dumps(ARGUMENTS)


@pytest.mark.parametrize(
    ("output", "reasoning", "text", "calls"),
    [
        (f"{_FINAL}Tuesday.<|end|><|return|>", "", "Tuesday.", 0),
        ("<|channel|>final Tuesday.<|return|>", "", "Tuesday.", 0),
        ("Tuesday.<|return|>", "", "Tuesday.", 0),
        (f"{_ANALYSIS}<|end|><|start|>assistant<|channel|>fin", "Hm.", "", 0),
        (f"{_ANALYSIS}<|end|>Tuesday.", "Hm.", "Tuesday.", 0),
        (f"{_ANALYSIS}<|end|><|start|><|start|>robot{_FINAL}Tuesday.", "Hm.", "Tuesday.", 0),
        (f"{_ANALYSIS}<|start|>assistant{_FINAL}Tuesday.", "Hm.", "Tuesday.", 0),
        (f"{_ANALYSIS}{_FINAL}Tuesday.", "Hm.", "Tuesday.", 0),
        (f"{_ANALYSIS}<|end|><|start|>assistant{_ANALYSIS}", "Hm.\n\nHm.", "", 0),
        ("<|channel|><|message|>Tuesday.", "", "Tuesday.", 0),
        ("<|channel|>commentary?<|message|>Tuesday.", "", "Tuesday.", 0),
        (f" to=functions.dim<|channel|>commentary json{_ARGUMENTS}<|call|>", "", "", 1),
        (f"<|channel|>commentary to=functions.dim<|channel|>commentary{_ARGUMENTS}", "", "", 1),
        (f" to=functions.dim<|channel|>analysis to=functions.dim code{_ARGUMENTS}", "", "", 1),
        (
            "<|channel|>commentary<|message|>On it.<|end|><|start|>assistant"
            + FAMILIES["gptoss"].one_call,
            *("", "On it.", 1),
        ),
        (
            "<|channel|>analysis to=python code<|message|>1+1<|call|>",
            *("", "<|channel|>analysis to=python code<|message|>1+1", 0),
        ),
    ],
)
def test_harmony_forgives(output, reasoning, text, calls):
    found = read("gptoss", output)
    assert (found.reasoning, found.text, found.calls) == (reasoning, text, CALLS[:calls])


@every_family
def test_nothing_is_scanned_twice(name):
    """However long a value grows, the parser keeps only a marker's worth of unread text."""
    family, chat = FAMILIES[name], small_chat(name, "text")
    reader = chat.prompt(tools=TOOLS, **dict(family.options)).new_reader()
    output = family.thought.replace("twos", "<" * 300) + family.one_call.replace("hall", "<" * 300)
    for token in chat.ids(output):
        reader.feed([token])
        assert len(reader.parser.cursor.unread) < 40
