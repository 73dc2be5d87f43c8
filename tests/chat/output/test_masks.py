"""Masks for a whole step are those that each guide gives token by token."""

import random

import pytest

from inproc_llm import InvalidRequestError
from inproc_llm.protocols import MaskRequest
from tests.chat.support import allows, small_chat

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [{"name": "weather", "parameters": CITY}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
CASES = [
    ({"response_format": CITY}, '<think>\nHm.\n</think>\n\n{"city": "Lima"}'),
    ({"tools": TOOLS}, f"<think>\nHm.\n</think>\n\nSure.\n{CALL}\n{CALL}"),
    ({"tools": TOOLS, "response_format": CITY}, f"<think>\n</think>\n\n{CALL}"),
    ({"max_thinking_tokens": 4, "one_of": ["yes", "no"]}, "<think>abcd</think>\n\nyes"),
    ({"bad_words": ["Hmm", "Oslo!"], "tools": TOOLS}, f"<think>Hm.</think>\n\n{CALL}"),
]


def written(guides, drafts, chat):
    size = 4 * -(-chat.width // 32)
    out = memoryview(bytearray(size * sum(len(draft) + 1 for draft in drafts)))
    requests = list(map(MaskRequest, guides, drafts))
    results, count = guides[0].mask_writer.write(requests, out)
    assert count * size <= len(out)
    return [
        own
        if isinstance(own, Exception)
        else [None if index is None else bytes(out[index * size :][:size]) for index in own]
        for own in results
    ]


@pytest.mark.parametrize("markers", [True, False])
@pytest.mark.parametrize(("options", "text"), CASES)
def test_a_mask_after_a_draft_token_is_right_or_known_to_be_wrong(options, text, markers):
    chat, rng = small_chat("qwen3", markers), random.Random(0)
    prompt, ids = chat.prompt(**options), chat.ids(text)
    guide, expected = prompt.new_guide(), []
    for token in ids:
        expected.append(guide.mask())
        if not allows(expected[-1], token):
            break
        guide.advance(token)
    ids, trusted = ids[: len(expected) - 1], 0
    for _ in range(10):
        guide, place = prompt.new_guide(), 0
        while place < len(ids):
            right = ids[place : place + rng.randint(0, 9)]
            [masks] = written([guide], [[*right, rng.randrange(chat.width)]], chat)
            assert masks[0] == expected[place]
            for offset, token in enumerate(ids[place:][: len(right) + 1], 1):
                guide.advance(token)
                place += 1
                if offset > len(right) or not guide.next_mask_was_right():
                    break
                assert masks[offset] == expected[place]
                trusted += 1
    assert trusted > 3 * len(ids) > 0


def test_many_grammars_at_once_give_each_its_own_mask_and_its_own_error():
    chat = small_chat("qwen3", True)
    prompts = [chat.text_prompt(regex=f"{letter}+!") for letter in "abcdefghijklmnopqrst"]
    prompts += [chat.prompt(tools=TOOLS), chat.text_prompt(bad_words=["a"])]
    guides = [prompt.new_guide() for prompt in prompts]
    assert not guides[3].only_matcher.consume_token(*chat.ids("!"))  # It is now in error.
    found = written(guides, [[]] * len(guides), chat)
    assert isinstance(found.pop(3), InvalidRequestError)
    del prompts[3]
    assert found == [[prompt.new_guide().mask()] for prompt in prompts]
