"""The output formats, and how to tell which one a model has."""

from __future__ import annotations

from dataclasses import replace

from ..tokenizer.vocabulary import Vocabulary
from . import harmony
from .base import ChatFormat, Thinking
from .gemma import GemmaCalls
from .json_calls import BareJsonCalls, ListedJsonCalls, TaggedJsonCalls
from .named_json import NamedJson
from .xml_calls import XmlCalls

THINK = Thinking("<think>", "</think>")
_DEEPSEEK_SECTION = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")

HARMONY = ChatFormat(
    "harmony",
    harmony.HarmonyCalls(),
    Thinking(harmony.ANALYSIS, harmony.END),
    ends=(harmony.RETURN, harmony.CALL),
    channels=True,
)
# For templates with no tools, or with calls that we cannot read: we write the tool prompt.
PLAIN = ChatFormat("plain", TaggedJsonCalls(bare=True), THINK)

# A template has the first format whose `signs` all occur in it.
_DETECTED = (
    replace(HARMONY, name="harmony-template", signs=(harmony.CHANNEL, harmony.START, harmony.CALL)),
    ChatFormat(
        "gemma4",
        GemmaCalls(),
        Thinking("<|channel>", "<channel|>", label="thought"),
        ends=("<turn|>", "<|tool_response>"),
        signs=("<|tool_call>",),
    ),
    ChatFormat(
        "kimi",
        NamedJson(
            head=("<|tool_call_begin|>", "functions."),
            middle=("<|tool_call_argument_begin|>",),
            tail=("<|tool_call_end|>",),
            section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
            numbered=True,
        ),
        THINK,
        ends=("<|im_end|>",),
        signs=("<|tool_calls_section_begin|>",),
    ),
    ChatFormat(
        "deepseek-r1",
        NamedJson(
            head=("<｜tool▁call▁begin｜>", "function", "<｜tool▁sep｜>"),
            middle=("\n", "```json", "\n"),
            tail=("\n", "```", "<｜tool▁call▁end｜>"),
            section=_DEEPSEEK_SECTION,
        ),
        THINK,
        signs=(_DEEPSEEK_SECTION[0], "```json"),
    ),
    ChatFormat(
        "deepseek",
        NamedJson(
            head=("<｜tool▁call▁begin｜>",),
            middle=("<｜tool▁sep｜>",),
            tail=("<｜tool▁call▁end｜>",),
            section=_DEEPSEEK_SECTION,
        ),
        THINK,
        signs=(_DEEPSEEK_SECTION[0],),
    ),
    ChatFormat(
        "mistral",
        NamedJson(head=("[TOOL_CALLS]",), middle=("[ARGS]",)),
        Thinking("[THINK]", "[/THINK]"),
        signs=("[TOOL_CALLS]", "[ARGS]"),
    ),
    ChatFormat("mistral-nemo", ListedJsonCalls(), None, signs=("[TOOL_CALLS]",)),
    ChatFormat(
        "glm",
        XmlCalls(
            head=("<tool_call>",),
            after_name=("\n",),
            key=("<arg_key>", "</arg_key>"),
            before_value=("\n", "<arg_value>"),
            after_value="</arg_value>",
            tail=("</tool_call>",),
        ),
        THINK,
        ends=("<|user|>", "<|observation|>"),
        signs=("<tool_call>", "<arg_key>"),
    ),
    ChatFormat(
        "qwen-xml",
        XmlCalls(
            head=("<tool_call>", "\n", "<function="),
            after_name=(">", "\n"),
            key=("<parameter=", ">"),
            before_value=(),
            after_value="</parameter>",
            tail=("</function>", "\n", "</tool_call>"),
            padding="\n",
        ),
        THINK,
        ends=("<|im_end|>",),
        signs=("<tool_call>", "<function=", "<parameter="),
    ),
    ChatFormat(
        "hermes",
        TaggedJsonCalls(),
        THINK,
        ends=("<|im_end|>",),
        signs=("<tool_call>", "arguments"),
    ),
    ChatFormat(
        "llama3",
        BareJsonCalls(),
        THINK,
        ends=("<|eot_id|>", "<|eom_id|>"),
        signs=("<|start_header_id|>", "ipython"),
    ),
)
FORMATS = {format_.name: format_ for format_ in (HARMONY, *_DETECTED, PLAIN)}


def choose(name: str, template: str, vocabulary: Vocabulary) -> ChatFormat:
    """The format called `name`, or else the one that is detected from the template.

    A detected format keeps its reasoning markers only if the template mentions them.
    """
    if name in FORMATS:
        return FORMATS[name]
    found = next((f for f in _DETECTED if all(sign in template for sign in f.signs)), PLAIN)
    # R1's distillations have its template, but were not taught its calls and lack their tokens.
    if "<｜Assistant｜>" in vocabulary.added and found.calls.opener not in vocabulary.added:
        found = PLAIN
    if found.thinking is None or found.thinking.close in template:
        return found
    return replace(found, thinking=found.thinking if found.thinking.open in template else None)
