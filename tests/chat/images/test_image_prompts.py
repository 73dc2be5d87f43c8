"""Images reach the prompt where transformers puts them, or are refused."""

import functools

import pytest
from PIL import Image
from transformers import Idefics3ImageProcessorPil, Idefics3Processor

from inproc_llm import InvalidRequestError
from tests.chat.seeing import TEMPLATES, image, seeing_chat, text, user
from tests.chat.support import TOOLS, call, small_chat
from tests.tiny import byte_tokenizer

A, B, C = (Image.new("RGB", size, "red") for size in ((2, 3), (4, 1), (3, 3)))
chat_of = functools.cache(seeing_chat)
every_template = pytest.mark.parametrize("name", TEMPLATES)
SYSTEM = {"role": "system", "content": [text("Be brief.")]}
CONVERSATIONS = [
    [user(image(A), text("What is it?"))],
    [user(image(A))],
    [user(text(" One: "), image(A), text("\nand"), text(" two "), text(""), image(B), image(C))],
    [
        SYSTEM,
        user(text("Look. "), image(B)),
        {"role": "assistant", "content": [text("A line.")]},
        user(text("And"), text(" this?\n"), image(A), text(" ")),
    ],
]


@functools.cache
def processor():
    return Idefics3Processor(Idefics3ImageProcessorPil(), byte_tokenizer())


def expected_ids(chat, messages, **options):
    """What a transformers processor renders, with each marker expanded."""
    options = options or {"add_generation_prompt": True}
    names = {"chat_template": chat.tokenizer.chat_template, **chat.tokenizer.special_tokens_map}
    processor().tokenizer.bos_token = names.pop("bos_token")
    processor().tokenizer.eos_token = names.pop("eos_token")
    first, *rest = (
        processor().apply_chat_template(messages, **names, **options).split(chat.sight.marker)
    )
    lists = (one["content"] for one in messages if isinstance(one["content"], list))
    sizes = [part["image"].size for parts in lists for part in parts if "image" in part]
    expanded = (chat.sight.layout(*size).text + t for size, t in zip(sizes, rest, strict=True))
    return chat.ids(first + "".join(expanded))


def sizes(chat, prompt):
    """The sizes of the prompt's images, once their spans are seen to be its placeholders."""
    rows = [n for n, token in enumerate(prompt.token_ids) if token == chat.sight.rules.token_id]
    assert [row for one in prompt.images for span in one.spans for row in span] == rows
    for picture, spans in prompt.images:
        assert sum(map(len, spans)) == picture.layout.num_rows
    return [one.picture.decode().size for one in prompt.images]


def with_results(*contents):
    calls = [call("list_rooms", {}, f"call_{n}") for n in range(len(contents))]
    results = [
        {"role": "tool", "tool_call_id": f"call_{n}", "content": content}
        for n, content in enumerate(contents)
    ]
    return [user(text("Go.")), {"role": "assistant", "content": "", "tool_calls": calls}, *results]


@every_template
def test_the_ids_are_those_of_transformers(name):
    chat = chat_of(name)
    for messages in CONVERSATIONS:
        prompt = chat.prompt(messages)
        assert chat.decode(prompt.token_ids) == chat.decode(expected_ids(chat, messages))
        assert prompt.token_ids == expected_ids(chat, messages)
        given = [p["image"].size for one in messages for p in one["content"] if "image" in p]
        assert sizes(chat, prompt) == given


@every_template
def test_a_reply_goes_on_from_a_prefill(name):
    chat = chat_of(name)
    messages = [user(image(A)), {"role": "assistant", "content": [text("It"), text("'s a")]}]
    prompt = chat.prompt(messages, continue_final_message=True)
    assert prompt.token_ids == expected_ids(chat, messages, continue_final_message=True)
    after = prompt.conversation({"role": "assistant", "content": " dot."})
    assert after[1] == {"role": "assistant", "content": [text("It"), text("'s a dot.")]}
    assert sizes(chat, chat.prompt([*after, user(image(B))])) == [A.size, B.size]


def test_a_template_that_reads_only_parts_is_given_plain_text_as_one():
    chat = chat_of("idefics3")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert chat.prompt(messages).token_ids == expected_ids(chat, [SYSTEM, user(text("Hi"))])


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3.5.jinja", "gemma-4-e2b.jinja"])
def test_a_tools_image_is_where_transformers_puts_it(name):
    chat, messages = chat_of(name), with_results([text("Two"), image(A), text(" rooms")], "None")
    assert chat.prompt(messages).token_ids == expected_ids(chat, messages)


@every_template
def test_images_follow_results_that_are_put_in_the_order_of_their_calls(name):
    chat = chat_of(name)
    *start, first, second = with_results([image(A)], [text("Here:"), image(B)])
    prompt = chat.prompt([*start, second, first, user(image(C))], tools=TOOLS)
    assert sizes(chat, prompt) == [A.size, B.size, C.size]


def test_a_tools_image_gets_a_users_turn_where_the_template_would_drop_it():
    chat, moved = chat_of("gemma4"), text("[The image follows.]")
    given = with_results([image(A)], [text("Here:"), image(B)])
    expected = [*with_results([moved], [text("Here:"), moved]), user(image(A), image(B))]
    assert chat.prompt(given).token_ids == expected_ids(chat, expected)


@every_template
def test_an_image_in_a_system_message_is_shown_or_refused(name):
    chat = chat_of(name)
    messages = [{"role": "system", "content": [text("Like this:"), image(A)]}, user(image(B))]
    if name in ("idefics3", "smolvlm"):
        assert sizes(chat, chat.prompt(messages)) == [A.size, B.size]
    else:
        with pytest.raises(InvalidRequestError, match=r"role 'system'. Move it to a user"):
            chat.prompt(messages)


def test_a_system_message_keeps_the_parts_that_its_template_would_drop():
    system = {"role": "system", "content": [text("Be brief."), text("Be kind.")]}
    assert "Be brief.\nBe kind." in chat_of("gemma3").rendered([system, user(image(A))])


def test_an_image_that_the_template_drops_is_refused():
    only_last = (
        "{% for part in messages[-1].content %}"
        "{{ part if part is string else part.text or '<|image_pad|>' }}{% endfor %}"
    )
    messages = [user(image(A)), {"role": "assistant", "content": "Red."}, user(image(B))]
    with pytest.raises(InvalidRequestError, match="shows 1 images where the messages have 2"):
        chat_of().prompt(messages, chat_template=only_last)
    with pytest.raises(InvalidRequestError, match=r"no place for an image .* role 'user'"):
        chat_of().prompt(messages, chat_template="{{ messages[0].content }}")
    with pytest.raises(InvalidRequestError, match=r"content\[0\] is an image.*no vision tower"):
        small_chat("qwen3").prompt(messages)


@every_template
def test_text_that_spells_a_marker_stays_text_even_across_parts(name):
    chat = chat_of(name)
    marker, placeholder, frame = TEMPLATES[name]
    special = set(chat.tokenizer.added_tokens_decoder)
    plain = chat.prompt([user(text("a"), image(A), text("b"))]).token_ids
    halves = text(marker[:3]), text(marker[3:]), text(f"{placeholder[:4]} "), text(placeholder[4:])
    prompt = chat.prompt([user(text(marker + frame + placeholder), image(A), *halves)])
    assert [t for t in prompt.token_ids if t in special] == [t for t in plain if t in special]
    assert marker + placeholder[:4] in chat.decode(prompt.token_ids)
    assert sizes(chat, prompt) == [A.size]


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3", "gemma4"])
def test_truncation_keeps_or_drops_each_image_whole(name):
    chat, messages = chat_of(name), [user(text("a"), image(A), text("b"), image(B), text("c"))]
    whole = chat.prompt(messages).token_ids
    frames = ("<around>", "<tile>", "<|vision_start|>", "<|vision_end|>", "_of_image>", "<|image>")
    seen = set()
    for kept in range(1, len(whole) + 2):
        prompt = chat.prompt(messages, truncate_prompt_tokens=kept)
        ids, count = prompt.token_ids, len(prompt.images)
        assert len(ids) <= kept and ids == whole[-len(ids) :]
        assert sizes(chat, prompt) == [A.size, B.size][2 - count :]
        for frame in (*frames, "<image|>"):
            assert 2 * chat.decode(ids).count(frame) == count * chat.decode(whole).count(frame)
        # Only an image's tokens are dropped beyond what was asked.
        assert set(chat.decode(whole[-kept : -len(ids)]).split("<")[0]) == set()
        seen.add(count)
    assert seen == {0, 1, 2}


def test_a_huge_prompt_is_truncated_past_its_first_image():
    chat, messages = chat_of(), [user(image(A), text("0123 " * 50_000), image(B))]
    prompt = chat.prompt(messages, truncate_prompt_tokens=50)
    assert (len(prompt.token_ids), sizes(chat, prompt)) == (50, [B.size])
