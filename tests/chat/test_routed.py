"""Prompts that a router rendered, and the structural tags that it sends."""

import json

import pytest

from inproc_llm.errors import InvalidRequestError
from tests.chat.outputs import FAMILIES
from tests.chat.support import shared_file, small_chat

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
OSLO = '{"city": "Oslo"}'
ASSISTANT = "<|start|>user<|message|>Hi<|end|><|start|>assistant"
THOUGHT = FAMILIES["gptoss"].thought
WX = "<|channel|>commentary to=functions.wx<|constrain|>json<|message|>"
FINAL = "<|channel|>final<|constrain|>json<|message|>"
KIMI = "<|tool_call_begin|>functions.wx:0<|tool_call_argument_begin|>"


def tag(begin, end="", content=None):
    return {
        "begin": begin,
        "content": content or {"type": "json_schema", "json_schema": CITY},
        "end": end,
    }


def triggered(*tags):
    return json.dumps({"format": {"type": "triggered_tags", "tags": tags, "at_least_one": True}})


_LISTED = {
    "type": "tags_with_separator",
    "tags": [tag('{"name": "wx", "arguments": ', "}")],
    "separator": ", ",
    "at_least_one": True,
}
_ANALYSIS = tag("<|channel|>analysis<|message|>", "<|end|>", {"type": "any_text"})
# The router's name for each case, our own copy of its shape, the template, and a valid output.
CASES = {
    "harm/required": (
        triggered(tag("<|start|>assistant" + WX), tag(WX)),
        "gptoss",
        f"{WX}{OSLO}<|call|>",
    ),
    "harm/named": (triggered(tag(WX)), "gptoss", f"{THOUGHT}{WX}{OSLO}<|call|>"),
    "harm/json_schema": (triggered(_ANALYSIS, tag(FINAL)), "gptoss", THOUGHT + FINAL + OSLO),
    "mistral/required": (
        triggered(tag("[TOOL_CALLS] [", "]", _LISTED)),
        "own-nemo",
        "[TOOL_CALLS] [" + ", ".join([f'{{"name": "wx", "arguments": {OSLO}}}'] * 2) + "]",
    ),
    "kimik2/required": (
        triggered(tag("<|tool_calls_section_begin|>" + KIMI, "<|tool_call_end|>")),
        "own-kimi",
        f"<|tool_calls_section_begin|>{KIMI}{OSLO}<|tool_call_end|><|tool_calls_section_end|>",
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("markers", ["tokens", "text"])
@pytest.mark.parametrize("origin", ["own", "captured"])
def test_structural_tags(case, markers, origin):
    text, name, output = CASES[case]
    if origin == "captured":
        text = json.loads(shared_file("router-constraints.json"))[case]["structural_tag"]
    chat = small_chat(name, markers)
    prompt = chat.routed(ASSISTANT, text)
    assert chat.admits(prompt, output)
    assert not chat.admits(prompt, output.replace('"Oslo"', "5"))
    assert not chat.admits(prompt, "Hello.")
    assert not chat.admits(prompt, "")
    if output.endswith("<|call|>"):
        assert not chat.admits(prompt, output.removesuffix("<|call|>"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (triggered(tag("a", content={"type": "json_schema", "style": "glm_xml"})), "glm_xml"),
        (triggered(tag("a", content={"type": "sequence"})), "node type 'sequence'"),
        (
            triggered(tag("a", content={"type": "json_schema", "json_schema": {"not": {}}})),
            "enforced",
        ),
        (triggered(tag("a")).replace("true", "false"), "at_least_one"),
        (triggered("a"), "lacks a 'begin'"),
        ('{"format": {"type": "regex"}}', "format type 'regex'"),
        ('{"structures": []}', "lacks a 'format'"),
        ("{", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=range(9),
)
def test_other_tags_are_refused(text, message):
    with pytest.raises(InvalidRequestError, match=message):
        small_chat("glm4_7").routed("Hi", text)


def test_a_tag_is_a_constraint_like_the_others():
    with pytest.raises(InvalidRequestError, match="one constraint"):
        small_chat("own-nemo").routed("Hi", triggered(tag("a")), regex="a")


@pytest.mark.parametrize(
    ("ending", "first", "admitted"),
    [
        ("", None, {"", "<think>Hm.</think>"}),
        ("", False, {""}),
        ("", True, {"<think>Hm.</think>", "Hm.</think>"}),
        ("<think>\n", False, {"<think>Hm.</think>", "Hm.</think>"}),
        ("<think>\nLet me", None, {"<think>Hm.</think>", "Hm.</think>"}),
        ("<think>\n\n</think>\n\n", True, {""}),
    ],
)
def test_the_end_of_the_prompt_decides_whether_reasoning_comes_first(ending, first, admitted):
    chat = small_chat("qwen3")
    rendered = "<|im_start|>user\nA stray <think><|im_end|>\n<|im_start|>assistant\n" + ending
    prompt = chat.routed(rendered, reasoning_first=first, response_format=CITY)
    leads = ("", "<think>Hm.</think>", "Hm.</think>")
    assert {lead for lead in leads if chat.admits(prompt, lead + OSLO)} == admitted


def test_harmony_constraints_and_stops_bind_the_final_message():
    chat = small_chat("gptoss")
    output = THOUGHT + "<|channel|>final<|message|>12 twos"
    assert chat.admits(chat.routed(ASSISTANT, regex="[0-9]+ twos"), output)
    assert chat.read(chat.routed(ASSISTANT, stop="twos"), output).text == "12 "
    assert chat.admits(chat.routed("A plain completion: ", regex="[0-9]+"), "12")
