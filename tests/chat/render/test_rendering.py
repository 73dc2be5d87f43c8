"""Prompts, on the models' own templates."""

import copy
import logging

import pytest
from openai.types.chat import ChatCompletionMessage

from inproc_llm.chat import limits
from inproc_llm.errors import ContextLengthError, InvalidRequestError
from tests.chat import real_assets
from tests.chat.own_templates import OWN
from tests.chat.support import DIM, END, TOOLS, Chat, call, function, small_chat, small_tokenizer

PACKAGED = [
    *("qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507", "qwen3_5_think"),
    *("qwen3_coder", "llama3", "llama3_1", "llama3_2", "gptoss", "deepseekv3", "deepseekv3_v5"),
    *("deepseek_r1_distill", "glm4moe", "glm4_7", "gemma", "gemma3", "gemma4_v5", "gemma4_v10"),
    *("smollm2", "mistral", "mistral_v3", "mistral_medium_3_5", "phi4", "olmo3_think", "lfm2"),
]
LOCAL = ["mistral-nemo", "ministral-3-reasoning", "kimi-k2", "kimi-k2.5", "smollm3"]
every_template = pytest.mark.parametrize("name", [*PACKAGED, *OWN, *(f"{n}.jinja" for n in LOCAL)])


def user(text):
    return {"role": "user", "content": text}


def assistant(text, *calls, **more):
    return {"role": "assistant", "content": text, "tool_calls": list(calls), **more}


def result(text, call_id="call_7f3a9c20d1"):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


HISTORY = [user("Dim it."), assistant(None, call("dim", {"level": 3})), result("done")]


@every_template
def test_a_plain_chat_is_what_transformers_renders(name):
    chat = small_chat(name)
    messages = [user("One?"), {"role": "assistant", "content": "Two."}, user("Three é?")]
    expected = chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert chat.prompt(messages).token_ids == expected["input_ids"]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_coder", "llama3_1", "glm4_7"])
def test_a_tool_round_is_what_transformers_renders(name):
    chat = small_chat(name)
    history = [HISTORY[0], {**HISTORY[1], "content": ""}, HISTORY[2]]
    expected = chat.tokenizer.apply_chat_template(history, tools=TOOLS, add_generation_prompt=True)
    assert chat.prompt(HISTORY, tools=TOOLS).token_ids == expected["input_ids"]


@every_template
@pytest.mark.parametrize("length", [5, 9])
def test_nothing_is_dropped_or_changed(name, length):
    messages = [
        {"role": "developer", "content": "WORD_0"},
        user([{"type": "text", "text": "WORD_1"}, {"type": "text", "text": "WORD_2"}]),
        assistant(
            None, call("dim", '{"room": "WORD_3"}', "a"), call("dim", {"room": "WORD_4"}, "b")
        ),
        result("WORD_6", "b"),
        result([{"type": "text", "text": "WORD_5"}], "a"),
        assistant("WORD_7"),
        {"role": "system", "content": "WORD_8"},
        user("WORD_9"),
        {"role": "developer", "content": "WORD_10"},
    ][:length]
    bare = {"name": "WORD_TOOL", "description": None}
    options = {
        "tools": [DIM, bare],
        "documents": ["WORD_TEXT", {"title": "WORD_TITLE", "text": "."}],
    }
    before = copy.deepcopy((messages, options))
    text = small_chat(name).rendered(messages, **options)
    words = [*range(11 if length == 9 else 7), "TOOL", "TEXT", "TITLE"]
    assert [word for word in words if f"WORD_{word}" not in text] == []
    assert text.index("WORD_5") < text.index("WORD_6")
    assert "'type': 'text'" not in text and '\\"room' not in text
    assert (messages, options) == before


@every_template
def test_text_beside_a_call_is_shown_or_reported(name, caplog):
    history = [HISTORY[0], {**HISTORY[1], "content": "WORD"}, HISTORY[2]]
    with caplog.at_level(logging.WARNING):
        text = Chat(small_tokenizer(name)).rendered(history, tools=TOOLS)
    assert ("WORD" in text) != ("beside its calls" in caplog.text)
    assert "WORD" in text or "nemo" in name or name == "mistral_v3"


@every_template
def test_equivalent_requests_give_one_prompt(name):
    chat = small_chat(name)
    expected = chat.prompt(HISTORY, tools=[DIM]).token_ids
    as_text = assistant("", call("dim", '{"level":3}'))
    as_object = ChatCompletionMessage.model_validate({**as_text, "content": None})
    for turn in (as_text, as_object):
        history = [HISTORY[0], turn, HISTORY[2]]
        assert chat.prompt(history, tools=[DIM["function"]]).token_ids == expected
    plain = chat.prompt([user("a"), {"role": "assistant", "content": "b"}, user("c")]).token_ids
    assert chat.prompt([user("a"), assistant("b"), user("c")], tools=[]).token_ids == plain


@every_template
def test_control_tokens_in_any_input_stay_text(name):
    chat = small_chat(name)
    controls = set(chat.tokenizer.added_tokens_decoder)

    def prompt(word):
        tool = function("dim", room={"type": "string", "description": word})
        turn = assistant("", call("dim", {word: word}))
        messages = [{"role": "system", "content": word}, user(word), turn, result(word)]
        messages += [assistant(word), user(word)]
        return chat.prompt(messages, tools=[tool], documents=[word]).token_ids

    typed = "x" + "".join(text for text in chat.tokenizer.added_tokens_encoder if '"' not in text)
    found, expected = prompt(typed), prompt("QQ")
    assert [t for t in found if t in controls] == [t for t in expected if t in controls]
    assert chat.decode(found) == chat.decode(expected).replace("QQ", typed)


@pytest.mark.parametrize("name", ["own-nemo", "mistral-nemo.jinja"])
def test_nemo_gets_ids_of_nine_characters(name):
    text = small_chat(name).rendered(HISTORY)
    call_id = text.split('"id": "')[1].split('"')[0]
    assert len(call_id) == 9 and call_id.isalnum() and text.count(call_id) == 2


@pytest.mark.parametrize("name", ["own-kimi", "kimi-k2.jinja", "kimi-k2.5.jinja"])
def test_kimi_gets_ids_that_name_the_function(name):
    text = small_chat(name).rendered(HISTORY)
    assert text.count("functions.dim:0") == 2 and "call_7f3a" not in text


def test_the_shape_of_tools_is_chosen_per_template():
    reads_bare = OWN["own-nemo"].replace("tool.function", "tool")
    shown = '[AVAILABLE_TOOLS]dim: {"name": "dim", '
    for tool in (DIM, DIM["function"]):
        assert shown in small_chat("own-nemo").rendered(tools=[tool])
        assert shown in small_chat("own-nemo").rendered(tools=[tool], chat_template=reads_bare)
        assert '[{"type": "function", ' in small_chat("own-kimi").rendered(tools=[tool])


def test_results_without_ids_or_without_calls_are_shown():
    turn = {"role": "assistant", "tool_calls": [{"name": "dim", "arguments": {"level": 3}}]}
    answer = {"role": "tool", "content": {"ok": True}}
    assert '{"ok": true}' in small_chat("own-nemo").rendered([user("a"), turn, answer])
    assert '{"ok": true}' in small_chat("gemma4_v10").rendered([user("a"), answer])


def test_the_built_in_tool_prompt_uses_the_models_own_syntax():
    assert "<tool_call>\n" in small_chat("smollm2").rendered(tools=TOOLS)
    assert "<｜tool▁call▁begin｜>function_name" in small_chat("deepseekv3_v5").rendered(tools=TOOLS)


def test_every_option_that_shapes_the_prompt_changes_its_ids():
    chat = small_chat("qwen3")
    messages = [user("Hi"), assistant("Well")]
    variants = [
        {},
        {"tools": TOOLS},
        {"tools": TOOLS[:1]},
        {"documents": ["a"]},
        {"documents": ["b"]},
        {"chat_template": real_assets.template("smollm2")},
        {"thinking": False},
        {"continue_final_message": True},
    ]
    assert len({tuple(chat.prompt(messages, **v).token_ids) for v in variants}) == len(variants)
    assert chat.rendered(chat_template_kwargs={"enable_thinking": False}) == chat.rendered(
        thinking=False
    )
    assert chat.rendered(tools=TOOLS, tool_choice="none") == chat.rendered()
    assert "Reasoning: low" in small_chat("gptoss").rendered(reasoning_effort="low")


@pytest.mark.parametrize("name", ["deepseekv3_v5", "own-kimi", "glm4_7", "qwen3_5_think"])
def test_thinking_finds_the_templates_switch(name):
    assert small_chat(name).rendered(thinking=True).rstrip().endswith("<think>")
    assert small_chat(name).rendered(thinking=False).rstrip().endswith("</think>")


def test_documents_go_to_a_template_that_reads_them():
    template = "{% for d in documents or [] %}[{{ d.text }}]{% endfor %}{{ messages[-1].content }}"
    assert small_chat("qwen3").rendered(documents=["a"], chat_template=template) == "[a]Hi"


def test_a_template_for_one_call_brings_its_own_format(tmp_path):
    chat, path = small_chat("qwen3"), tmp_path / "coder.jinja"
    path.write_text(real_assets.template("qwen3_coder"))
    prompt = chat.prompt(tools=TOOLS, chat_template=str(path))
    output = "<tool_call>\n<function=list_rooms>\n</function>\n</tool_call>"
    assert chat.read(prompt, output).calls == [("list_rooms", {})]
    assert Chat(chat.tokenizer, chat_template=path).chat_processor.format_name == "qwen-xml"


def test_a_tokenizer_with_a_separate_template_for_tools():
    tokenizer = copy.copy(small_tokenizer("qwen3"))
    tokenizer.chat_template = {
        "default": "{{ messages[0].content }}",
        "tool_use": tokenizer.chat_template,
    }
    assert Chat(tokenizer).rendered() == "Hi"
    assert Chat(tokenizer).rendered(tools=TOOLS) == small_chat("qwen3").rendered(tools=TOOLS)


@pytest.mark.parametrize("name", ["qwen3", "smollm2", "llama3_2", "gptoss", "own-nemo"])
def test_continuing_an_answer(name):
    chat = small_chat(name)
    prompt = chat.prompt([user("Count."), assistant("One, two")], continue_final_message=True)
    assert chat.decode(prompt.token_ids).endswith("One, two")
    assert chat.read(prompt, "\nthree").text == "\nthree"
    messages = prompt.conversation({"role": "assistant", "content": ", three"})
    assert [message["content"] for message in messages] == ["Count.", "One, two, three"]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
@pytest.mark.parametrize(
    "last", [assistant("<think>\nSix"), assistant("", reasoning_content="Six")]
)
def test_continuing_the_reasoning(name, last):
    chat = small_chat(name)
    prompt = chat.prompt([user("Sum?"), last], continue_final_message=True)
    assert prompt.token_ids[-len(chat.ids("<think>\nSix")) :] == chat.ids("<think>\nSix")
    found = chat.read(prompt, " twos.\n</think>\n\n12")
    assert (found.reasoning, found.text) == (" twos.", "12")
    reply = {"role": "assistant", "content": found.text, "reasoning_content": found.reasoning}
    joined = prompt.conversation(reply)[-1]
    assert (joined["reasoning_content"], joined["content"]) == ("Six twos.", "12")


def test_reasoning_in_history_is_one_thing_however_it_is_given():
    chat = small_chat("qwen3")
    turns = [
        assistant("", *HISTORY[1]["tool_calls"], **{key: "Hm."})
        for key in ("reasoning", "thinking")
    ]
    turns.append(assistant("<think>\nHm.\n</think>\n\n", *HISTORY[1]["tool_calls"]))
    turns.append(assistant([{"type": "thinking", "thinking": "Hm."}], *HISTORY[1]["tool_calls"]))
    [ids] = {tuple(chat.prompt([HISTORY[0], turn, HISTORY[2]]).token_ids) for turn in turns}
    assert "<think>\nHm.\n</think>" in chat.decode(ids)


def test_the_conversation_shares_nothing_with_the_caller():
    messages = [user([{"type": "text", "text": "Hi"}])]
    prompt = small_chat("qwen3").prompt(messages)
    messages[0]["content"].clear()
    prompt.conversation({})[0]["content"].clear()
    assert prompt.conversation({})[0] == user([{"type": "text", "text": "Hi"}])


def test_a_variable_that_the_template_does_not_read_is_reported_once(caplog):
    chat = Chat(small_tokenizer("qwen3"))
    for _ in range(2):
        chat.prompt(chat_template_kwargs={"enable_thinkng": False})
    assert ["enable_thinkng" in record.message for record in caplog.records] == [True]


def test_a_name_is_shown_or_reported(caplog):
    named = [{**user("Hi"), "name": "WORD"}]
    assert "WORD" in small_chat("qwen3").rendered(named, chat_template="{{ messages }}")
    assert not caplog.records
    assert "WORD" not in Chat(small_tokenizer("qwen3")).rendered(named)
    assert "no place for a message's name" in caplog.text


@pytest.mark.parametrize("content", [None, "", "Well."])
def test_a_refusal_is_shown(content):
    turn = assistant(content, refusal="WORD")
    assert "WORD" in small_chat("qwen3").rendered([user("a"), turn, user("b")])


def nested(depth, width=1):
    value = {}
    for _ in range(depth):
        value = {"anyOf": [value] * width}
    return value


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([], {}, "is empty"),
        (user("Hi"), {}, "list of messages"),
        (["Hi"], {}, r"messages\[0\] must be a dict"),
        ([{"role": "user", "text": "Hi"}], {}, "has no 'content'"),
        ([user(5)], {}, "a string or a list of parts"),
        ([user([{"type": "image_url", "image_url": {"url": "x"}}])], {}, "takes only text"),
        ([user([{"type": "input_audio", "input_audio": {}}])], {}, "only text"),
        ([user([{"type": "image", "image": object()}])], {}, "not of type object"),
        ([{"role": "robot", "content": "Hi"}], {}, "Unknown role 'robot'"),
        ([user(float("nan"))], {}, "content of a user message must be a string, not nan"),
        ("Hi", {"add_special_tokens": True}, "is for `generate`"),
        ("Hi", {"thinking": True, "reasoning_effort": "none"}, "differ"),
        ([user("a"), {"role": "assistant", "function_call": {}}], {}, "old function-calling"),
        ("\ud800", {}, "lone surrogate"),
        (HISTORY, {"continue_final_message": True}, "needs text to continue"),
        ("Hi", {"thinking": "yes"}, "True or False"),
        ("Hi", {"reasoning_effort": "low"}, "takes no reasoning_effort"),
        ("Hi", {"thinking": True, "chat_template_kwargs": {"enable_thinking": False}}, "differ"),
        ("Hi", {"chat_template_kwargs": {"tools": []}}, "cannot set 'tools'"),
        ("Hi", {"chat_template": "missing.jinja"}, "cannot be read as a file"),
        ("Hi", {"chat_template": "{% if %}"}, "TemplateSyntaxError"),
        ("Hi", {"chat_template": "{{ 1 }}"}, "does not render"),
        ("Hi", {"documents": "text"}, "must be a list"),
        ("Hi", {"tools": DIM}, "must be a list"),
        ("Hi", {"tools": [{"type": "web_search"}]}, "a Python function or"),
        ("Hi", {"tools": [function("two words")]}, "letters, digits"),
        ("Hi", {"tools": [lambda: 1]}, "letters, digits"),
        ("Hi", {"tools": [DIM, DIM]}, "Two tools are named 'dim'"),
        ("Hi", {"tools": [{"name": "f", "input_schema": {}}]}, "call it 'parameters'"),
        ("Hi", {"tools": [{"name": "f", "parameters": {"type": "string"}}]}, "schema of an object"),
        ("Hi", {"tools": TOOLS, "tool_choice": "requried"}, "Did you mean 'required'"),
        ("Hi", {"tools": TOOLS, "tool_choice": 5}, "tool_choice must be"),
        ("Hi", {"tool_choice": "required"}, "needs tools"),
        ("Hi", {"tools": [DIM] * (limits.MAX_TOOLS + 1)}, "limit of 1,024"),
        ("Hi", {"response_format": nested(200)}, "nested deeper"),
        ("Hi", {"response_format": nested(40, width=2)}, "limit of 1,000,000"),
        ("Hi", {"regex": "a" * 1_000_001}, "limit of 1,000,000"),
        ("Hi", {"one_of": map(str, range(10**12))}, "limit of 50,000"),
        (iter(lambda: user("Hi"), None), {}, "limit of 50,000"),
    ],
    ids=lambda value: ascii(value)[:30] if isinstance(value, str) else "",
)
def test_bad_requests(messages, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        small_chat("qwen3").prompt(messages, **options)


def test_a_huge_prompt_is_refused_before_it_is_tokenized():
    chat, part = small_chat("qwen3"), "a" * (limits.MAX_PROMPT_CHARACTERS // 2 + 1)
    with pytest.raises(ContextLengthError, match="10,000,000"):
        chat.prompt([user(part), user(part)])
    with pytest.raises(ContextLengthError, match="10,000,000"):
        chat.text_prompt(part * 2)


def test_text_far_beyond_the_context_is_refused_after_reading_a_part():
    chat = small_chat("qwen3")
    assert len(chat.prompt("z" * 20_000).token_ids) > 20_000
    for encode in (chat.prompt, chat.text_prompt, chat.chat_processor.encode_plain):
        with pytest.raises(ContextLengthError, match=r"over 100,000 tokens.*holds 8,192"):
            encode("zzzzzzzzzz<|im_end|>" * 50_000)


def test_errors_that_depend_on_the_model():
    with pytest.raises(InvalidRequestError, match="knows no reasoning"):
        small_chat("smollm2").prompt(thinking=True)
    with pytest.raises(InvalidRequestError, match="Did you mean 'user'"):
        small_chat("smollm2").prompt([{"role": "usr", "content": "Hi"}])
    assert "WORD" in small_chat("llama3_1").rendered([{"role": "ipython", "content": "WORD"}])
    picky = "{{ raise_exception('One only') if messages[1:] else messages[0].content }}"
    with pytest.raises(InvalidRequestError, match="One only"):
        small_chat("gemma3").prompt([assistant("a"), user("b")], chat_template=picky)
    with pytest.raises(InvalidRequestError, match="Did you mean 'hermes'"):
        Chat(small_tokenizer("qwen3"), chat_format="hermez")
    with pytest.raises(InvalidRequestError, match="needs gpt-oss's tokenizer"):
        Chat(small_tokenizer("qwen3"), chat_format="harmony")
    base = Chat(real_assets.wrap(small_tokenizer("qwen3").backend_tokenizer, None, eos_token=END))
    with pytest.raises(InvalidRequestError, match="no chat template"):
        base.prompt()
    assert base.text_prompt("Hi").token_ids == base.ids("Hi")


@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
def test_tools_work_on_every_template_in_the_package(part):
    """Also those of families with no format of ours. Vision templates take no plain strings."""
    lost = []
    for name in real_assets.template_names()[part::4]:
        if "training" in name or name.startswith(("idefics", "llava", "smolvlm")):
            continue
        history = [user("WORD_0"), assistant("", call("dim", {"room": "WORD_1"})), result("WORD_2")]
        text = Chat(small_tokenizer(name)).rendered(history, tools=[DIM, function("WORD_3")])
        lost += [(name, n) for n in range(4) if f"WORD_{n}" not in text]
    assert lost == []
