"""Histories as agent frameworks leave them, prefills, and options that shape the prompt."""

import itertools

import numpy
import pandas
import pytest

from inproc_llm.errors import InvalidRequestError
from tests.chat.outputs import FAMILIES
from tests.chat.render.test_rendering import assistant, every_template, result, user
from tests.chat.support import TOOLS, call, small_chat

# s: system; u: user; a: assistant; e: an empty one; c: a call; C: two; x: a call with text;
# t: a result.
HISTORIES = [
    *("uu", "suu", "au", "sau", "aau", "uaau", "ua", "s", "sa", "ueu", "usu", "uasu"),
    *("tu", "st", "t", "sttau", "ct", "sctau", "sCtt", "uat", "uctu", "uctsu"),
    *("ucu", "ucau", "uCtu", "ucct", "uact", "ucut", "uctt", "uctaa", "ucteu", "uCuttau"),
]


def history(letters):
    """Messages in which each text and argument is a word of its own, and those words."""
    words = (f"WORD_{n}_" for n in itertools.count())
    messages, shown, unanswered = [], [], []
    for letter in letters:
        own = [next(words) for _ in range({"C": 2, "x": 2, "e": 0}.get(letter, 1))]
        shown += own
        if letter in "cCx":
            text = own.pop() if letter == "x" else None
            unanswered += own
            messages.append(assistant(text, *(call("dim", {"room": w}, w.lower()) for w in own)))
        elif letter == "t":
            messages.append(result(own[0], unanswered.pop(0).lower() if unanswered else "gone"))
        else:
            role = {"s": "system", "u": "user"}.get(letter, "assistant")
            messages.append({"role": role, "content": "".join(own)})
    return messages, shown


def lost_words(chat, histories):
    lost = []
    for letters, tools in itertools.product(histories, (None, TOOLS)):
        messages, words = history(letters)
        words += ["list_rooms"] if tools else []
        try:
            text = chat.rendered(messages, tools=tools)
            lost += [(letters, bool(tools), word) for word in words if word not in text]
        except InvalidRequestError as error:
            lost.append((letters, bool(tools), str(error)))
    return lost


@every_template
def test_a_trimmed_or_disordered_history_renders_whole(name):
    assert lost_words(small_chat(name), HISTORIES) == []


@pytest.mark.parametrize("name", ["llama3_1", "deepseekv3", "gptoss", "qwen3", "mistral_v3"])
def test_text_beside_calls_is_kept_in_every_round(name):
    assert lost_words(small_chat(name), ["xt", "sxtu", "uxtxt", "uxtauxt", "uuxta"]) == []


def test_a_table_as_a_result_keeps_its_labels():
    def rendered(content):
        turns = [user("a"), assistant("", call("dim", {})), result(content)]
        return small_chat("qwen3").rendered(turns)

    assert rendered(pandas.Series({"bolts": 1742})) == rendered({"bolts": 1742})
    assert rendered(pandas.DataFrame({"n": [1, None]})) == rendered([{"n": 1.0}, {"n": None}])
    rows = [row for _, row in pandas.DataFrame([user("a"), {"role": "assistant"}]).iterrows()]
    assert small_chat("qwen3").rendered(rows) == small_chat("qwen3").rendered(map(dict, rows))


@every_template
def test_a_broken_call_renders(name):
    chat = small_chat(name)

    def rendered(arguments):
        turn = assistant("", call("dim", arguments))
        return chat.rendered([user("a"), turn, result("Error.")], tools=TOOLS)

    assert "sker" in rendered('{"word": "sker') and "sker" in rendered('["sker"]')
    assert rendered("null") == rendered(None) == rendered(" ") == rendered({})
    assert rendered('"{\\"level\\": 3}"') == rendered({"level": 3})


@pytest.mark.parametrize("missing", [float("nan"), numpy.float32("nan"), pandas.NA, pandas.NaT])
def test_an_empty_cell_is_as_none(missing):
    def prompt(cell):
        keys = ("content", "refusal", "name", "tool_calls", "tool_call_id", "reasoning_content")
        turns = [user("a"), assistant(cell, call("dim", {})), result("b"), {"role": "assistant"}]
        rows = [dict.fromkeys(keys, cell) | turn for turn in [*turns, user("c")]]
        return small_chat("qwen3").prompt(rows, documents=[{"text": "d", "title": cell}])

    assert prompt(missing).token_ids == prompt(None).token_ids
    assert prompt(missing).conversation({}) == prompt(None).conversation({})


@every_template
def test_a_prefill_reaches_the_model_exactly(name):
    chat = small_chat(name)
    for prefill in ("The answer is ", "def f():\n    ", "\n  a\n\n", " "):
        messages = [user("Go."), assistant(prefill)]
        assert chat.rendered(messages, continue_final_message=True).endswith(prefill)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill", "glm4_7"])
def test_a_prefill_with_reasoning_reaches_the_model_exactly(name):
    chat = small_chat(name)

    def prompt(*last, **more):
        return chat.prompt([user("Go."), assistant(*last, **more)], continue_final_message=True)

    for prefill in ("<think>Six ", "<think>\n\n Six\n", "<think>\nSix. </think>\n So "):
        assert chat.decode(prompt(prefill).token_ids).endswith(prefill)
        assert prompt(prefill).token_ids.count(*chat.ids("<think>")) == 1
    assert chat.read(prompt("<think>Six.</think>So"), " 12").text == " 12"
    text = chat.decode(prompt("So ", reasoning_content="Six.").token_ids)
    assert text.index("<think>") < text.index("Six.") < text.index("</think>")
    assert text.endswith("So ")


@pytest.mark.parametrize("effort", ["none", "minimal"])
def test_the_least_reasoning_efforts(effort):
    for name in ("qwen3", "qwen3_5_think", "smollm2"):
        chat = small_chat(name)
        assert chat.rendered(reasoning_effort=effort) == chat.rendered(thinking=False)
    mistral = small_chat("mistral_medium_3_5")
    assert mistral.rendered(reasoning_effort=effort) == mistral.rendered()
    chat = small_chat("gptoss")
    prompt = chat.prompt(reasoning_effort=effort)
    assert prompt.token_ids == chat.prompt(reasoning_effort="low").token_ids
    reasons = prompt.new_guide is None or chat.admits(prompt, FAMILIES["gptoss"].thought)
    assert reasons == (effort == "minimal")


@pytest.mark.parametrize("mode", ["auto", "required"])
@pytest.mark.parametrize("nested", [True, False])
def test_allowed_tools(mode, nested):
    chat, call_to_dim = small_chat("qwen3"), FAMILIES["qwen3"].one_call

    def prompt(name):
        tool = {"function": {"name": name}} if nested else {"name": name}
        allowed = {"mode": mode, "tools": [{"type": "function", **tool}]}
        choice = {"type": "allowed_tools", **({"allowed_tools": allowed} if nested else allowed)}
        return chat.prompt(tools=TOOLS, tool_choice=choice)

    assert prompt("dim").token_ids == chat.prompt(tools=TOOLS).token_ids
    assert chat.admits(prompt("dim"), call_to_dim * 2)
    assert not chat.admits(prompt("list_rooms"), call_to_dim)
    assert chat.admits(prompt("dim"), "No call.") == (mode == "auto")
    with pytest.raises(InvalidRequestError, match="Did you mean 'dim'"):
        prompt("dimm")
