"""Tokens to text, and stop strings, against the tokenizers' own decoding."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from inproc_llm.errors import InvalidRequestError
from tests.chat import real_assets
from tests.chat.outputs import CALLS, FAMILIES
from tests.chat.support import TOOLS, Chat, small_chat

TEMPLATE = "<s>{% for m in messages %}[INST]{{ m.content }}[/INST]{% endfor %}"


@functools.cache
def sentencepiece_chat():
    """Llama 2's kind of tokenizer: marked spaces, byte fallback, and a padded first word."""
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abHi", "▁a", "▁H", "▁Hi"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    merges = [("▁", "a"), ("▁", "H"), ("▁H", "i")]
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    backend.add_special_tokens(["<s>", "</s>", "[INST]", "[/INST]"])
    return Chat(real_assets.wrap(backend, TEMPLATE, eos_token="</s>"))


def run(chat, prompt, text):
    """As the engine does: until the watcher reports a stop, and no further."""
    watcher, reader, pieces = prompt.new_stop_watcher(), prompt.new_reader(), []
    matched = None
    for token in chat.ids(text):
        pieces.append(reader.feed([token]).text)
        if matched := watcher.advance(token):
            break
    return [*pieces, reader.finish(None).text], matched


@settings(max_examples=100)
@given(st.lists(st.integers(0, 384), max_size=30), st.booleans())
def test_any_tokens_decode_as_the_tokenizer_decodes_them(ids, skip):
    chat = small_chat("smollm2")
    ids = [*ids, chat.width - 1]
    found = chat.read(
        chat.text_prompt(skip_special_tokens=skip), [t % chat.width for t in ids], cut_off=True
    )
    assert found.text == chat.tokenizer.decode(
        [t % chat.width for t in ids], skip_special_tokens=skip
    )


def test_a_character_appears_once_it_is_whole():
    chat = small_chat("smollm2")
    reader = chat.text_prompt().new_reader()
    assert [reader.feed([token]).text for token in chat.ids("😀")] == ["", "", "", "😀"]
    for _ in range(2000):
        assert reader.feed(chat.ids("\ufffd")).text == "\ufffd"
    assert reader.feed(chat.ids("😀")[:2]).text + reader.finish(None).text == "\ufffd"


def test_sentencepiece_spaces():
    chat = sentencepiece_chat()
    assert chat.read(chat.prompt(), "Hi a é").text == "Hi a é"
    assert chat.read(chat.text_prompt("Hi"), "a b").text == " a b"
    forced = chat.text_prompt(one_of=["Hi a"]).new_guide().forced()
    assert chat.read(chat.text_prompt(), forced).text == "Hi a"
    typed = chat.prompt("a[INST]b").token_ids
    assert chat.decode(typed) == "<s>[INST]a[INST]b[/INST]"
    assert typed.count(chat.tokenizer.convert_tokens_to_ids("[INST]")) == 1


def test_a_word_level_tokenizer():
    backend = Tokenizer(models.WordLevel({"end": 0, "red": 1, "fox": 2}, unk_token="end"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    chat = Chat(real_assets.wrap(backend, None, eos_token="end"))
    assert chat.read(chat.text_prompt("red"), "fox red").text == " fox red"


def test_the_users_own_calls_to_the_tokenizer_do_not_truncate_prompts():
    chat = sentencepiece_chat()
    expected = chat.ids("a b a b")
    chat.tokenizer("a b a b", truncation=True, max_length=2)
    assert Chat(chat.tokenizer).text_prompt("a b a b").token_ids == expected


@settings(max_examples=150)
@given(
    st.text("the ans", max_size=30),
    st.lists(st.text("the ans", min_size=1, max_size=4), min_size=1, max_size=3),
    st.booleans(),
)
def test_text_ends_at_the_first_stop_and_no_piece_holds_any_of_it(text, stops, include):
    chat = small_chat("smollm2")
    pieces, matched = run(chat, chat.text_prompt(stop=stops, include_stop=include), text)
    ids = chat.ids(text)
    prefixes = (chat.decode(ids[: count + 1]) for count in range(len(ids)))
    seen = next((prefix for prefix in prefixes if any(stop in prefix for stop in stops)), None)
    if seen is None:
        assert ("".join(pieces), matched) == (text, None)
    else:
        place, stop = min((seen.index(stop), stop) for stop in stops if stop in seen)
        assert ("".join(pieces), matched) == (text[:place] + stop * include, stop)


def test_two_stops_in_one_step_end_the_text_before_the_earlier():
    chat = small_chat("smollm2")
    assert chat.read(chat.text_prompt(stop=["two", "one"]), "a one two").text == "a "


def test_only_what_may_become_a_stop_is_withheld():
    chat = small_chat("smollm2")
    assert run(chat, chat.text_prompt(stop="XYZ"), "QXYQX") == (["Q", "", "", "XYQ", "", "X"], None)


def test_stops_wait_for_min_tokens():
    chat = small_chat("smollm2")
    pieces, matched = run(chat, chat.text_prompt(stop="X", min_tokens=3), "XQXQXQ")
    assert ("".join(pieces), matched) == ("XQXQ", "X")


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "own-kimi"])
def test_stops_bind_neither_reasoning_nor_calls(name):
    chat, family = small_chat(name), FAMILIES[name]
    prompt = chat.prompt(stop=["twos", "hall", "<"], tools=TOOLS)
    pieces, matched = run(chat, prompt, family.thought + family.answer.format("12 twos make 24"))
    assert ("".join(pieces), matched) == ("12 ", "twos")
    assert chat.read(prompt, family.thought + family.one_call).calls == CALLS[:1]


def test_the_end_token_shows_only_when_asked_for():
    chat = small_chat("smollm2")
    [dot] = chat.ids(".")
    for end, options, text in [
        (dot, {}, ""),
        (dot, {"include_stop": True}, "."),
        (chat.end, {"include_stop": True}, ""),
        (chat.end, {"skip_special_tokens": False}, ""),
        (chat.end, {"include_stop": True, "skip_special_tokens": False}, chat.tokenizer.eos_token),
    ]:
        assert chat.text_prompt(**options).new_reader().finish(end).text == text


def test_generate_parses_nothing_and_checks_ids():
    chat, output = small_chat("qwen3", "text"), FAMILIES["qwen3"].thought + "12"
    assert chat.read(chat.text_prompt("<think>"), output).text == output
    with pytest.raises(InvalidRequestError, match="out of range"):
        chat.text_prompt([chat.width])
    assert [chat.chat_processor.token_text(t) for t in (*chat.ids("Q"), chat.width - 1)] == [
        "Q",
        "",
    ]


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("include", [True, False])
def test_a_stop_string_may_name_a_special_token(skip, include):
    chat, start = small_chat("smollm2"), "<|im_start|>"
    options = {"skip_special_tokens": skip, "include_stop": include}
    output = f"a{start}usher <|im_end|>b\n{start}user c"
    for stop in (start, f"\n{start}user"):
        pieces, matched = run(chat, chat.text_prompt(stop=stop, **options), output)
        before = chat.tokenizer.decode(chat.ids(output.split(stop)[0]), skip_special_tokens=skip)
        assert ("".join(pieces), matched) == (before + stop * include, stop)
    pieces, matched = run(chat, chat.text_prompt(stop=f"{start}user", **options), f"a{start}us")
    assert ("".join(pieces), matched) == ("aus" if skip else f"a{start}us", None)
    end = chat.tokenizer.eos_token
    assert chat.read(chat.text_prompt(stop=end, **options), "a").text == "a" + end * include


def test_an_end_token_in_the_text_is_no_part_of_the_parsed_value():
    chat = small_chat("smollm2")
    prompt = chat.prompt(response_format=list[int], include_stop=True, skip_special_tokens=False)
    text = chat.read(prompt, "[1]").text
    assert (text, prompt.parse(text)) == ("[1]" + chat.tokenizer.eos_token, [1])


@pytest.mark.parametrize("wrapping", ["$A", "<s> $A", "<s> $A </s>", "$A </s>"])
def test_generate_adds_one_start_token_and_no_end_token(wrapping):
    backend = Tokenizer.from_str(sentencepiece_chat().tokenizer.backend_tokenizer.to_str())
    special = [(text, backend.token_to_id(text)) for text in ("<s>", "</s>")]
    backend.post_processor = processors.TemplateProcessing(wrapping, special_tokens=special)
    chat = Chat(real_assets.wrap(backend, None, bos_token="<s>", eos_token="</s>"))
    start = chat.ids("<s>") * ("<s>" in wrapping)
    assert chat.text_prompt("Hi</s>").token_ids == start + chat.ids("Hi</s>")
    assert chat.text_prompt("<s>Hi").token_ids == chat.ids("<s>Hi")
    for adds in (True, False):
        expected = chat.tokenizer.encode("<s>Hi", add_special_tokens=adds)
        assert chat.text_prompt("<s>Hi", add_special_tokens=adds).token_ids == expected
    with pytest.raises(InvalidRequestError, match="needs text"):
        chat.text_prompt([1], add_special_tokens=True)
