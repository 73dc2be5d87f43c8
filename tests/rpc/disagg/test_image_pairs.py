"""Pairs that are sent images, of which decode has no pixels."""

import json

import pytest

from inproc_llm.rpc.disagg import wire
from tests.rpc.client import completions, fails_with, held
from tests.rpc.fleet import refusing_port
from tests.rpc.pairs import (
    PROMPT,
    alone,
    assert_hold_nothing,
    assert_no_prompt_was_computed,
    new_room,
)


def test_decode_learns_the_images_from_the_transfer(pair, seeing, protocol):
    prefill, decode = pair(protocol, seeing.folder)
    first, other = seeing.question(1, 2), seeing.question(3, 2)
    # The same ids as text must not serve, or be served by, the images' pages.
    as_text = alone(decode.llm, first.ids)
    for question, cached in ((first, 0), (other, 0), (first, len(first.ids) // 16 * 16)):
        before = decode.llm.stats().cached_tokens
        replies = question.ask_pair(prefill, decode, n=2)
        assert [reply.output_ids for reply in replies] == [question.answer] * 2
        assert decode.llm.stats().cached_tokens - before == cached
    assert alone(decode.llm, first.ids) == as_text != first.answer
    stats = decode.llm.stats()
    assert (stats.transfer_fallbacks, stats.images_encoded) == (0, 0)


@pytest.mark.parametrize("fate", ["unreachable", "aborted"])
def test_decode_never_runs_a_prompt_blind(pair, seeing, protocol, fate):
    prefill, decode = pair(protocol, seeing.folder)
    question = seeing.question(1)
    with refusing_port() as nobody, held(prefill.llm):
        if fate == "unreachable":
            second = question.start(decode, False, room=(nobody, 1))
        else:
            first, second = question.start_pair(prefill, decode)
            while not prefill.stats()["waiting"]:
                pass
            first.cancel()
        with fails_with("UNAVAILABLE", "cannot run a prompt with images"):
            list(second)
        assert decode.llm.stats().steps == 0
        if fate == "unreachable":
            assert decode.complete(PROMPT, room=(nobody, 2)).completion_tokens == 8


def test_a_transfer_that_is_outdated_in_the_queue_fails(pair, seeing):
    prefill, decode = pair(model=seeing.folder)
    question, engine = seeing.question(1), decode.llm._runtime.engine
    submit = engine.submit

    def update_first(request):
        name, weight = next(iter(seeing.model.model.visual.named_parameters(prefix="model.visual")))
        engine.update_weights({name: weight + 1}).result()
        return submit(request)

    engine.submit = update_first
    with fails_with("UNAVAILABLE", "images"):
        question.ask_pair(prefill, decode)
    del engine.submit


def test_another_tower_is_a_mismatch_only_for_images(pair, seeing):
    prefill, decode = pair(model=seeing.folder)
    name, weight = next(iter(seeing.model.model.visual.named_parameters(prefix="model.visual")))
    prefill.llm.sync.update_weights({name: weight + 1})
    with fails_with("FAILED_PRECONDITION", "vision tower"):
        seeing.question(1).ask_pair(prefill, decode)
    room = new_room(prefill)
    prefill.complete(PROMPT, room=room)
    decode.complete(PROMPT, room=room)
    assert_no_prompt_was_computed(decode)


def test_an_older_decode_worker_gets_no_images_and_prefill_fails(pair, seeing, lose_patience):
    """The router passes on no reply of decode's unless prefill succeeds."""
    prefill, _ = pair(model=seeing.folder)
    question, room = seeing.question(1), new_room(prefill)
    first = question.start(prefill, room=room)
    ask = {"format": 1, "room": room[1], "request_id": f"room-{room[1]}"}
    fetch = prefill.channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")
    for call in (fetch(iter([json.dumps(ask).encode()])), first):
        with fails_with("FAILED_PRECONDITION", "Upgrade"):
            list(call)
    lose_patience()
    with fails_with("UNAVAILABLE", "No decode worker asked"):
        completions(question.start(prefill, room=new_room(prefill)))
    assert_hold_nothing(prefill)


def test_a_prefill_worker_that_saw_no_image_is_a_mismatch(pair, seeing):
    prefill, decode = pair("tokenspeed", seeing.folder)
    question, room = seeing.question(1), new_room(prefill)
    prefill.complete(question.ids, room=room)
    with fails_with("FAILED_PRECONDITION", "different images"):
        question.ask(decode, pixels=False, room=room)
