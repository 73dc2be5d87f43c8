"""Pairs on tiny models whose peer is late, dead, mismatched or cancelled."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from inproc_llm.rpc.disagg import wire
from tests.conftest import wait_until
from tests.rpc.client import Client, completions, fails_with, held
from tests.rpc.fleet import refusing_port
from tests.rpc.pairs import (
    PROMPT,
    SMALL,
    alone,
    assert_hold_nothing,
    assert_no_prompt_was_computed,
    cancel_at_random,
    new_room,
    run_pair,
)
from tests.tiny import random_prompt, save_tiny


def test_a_decode_that_never_comes_costs_a_room_for_a_while(pair, lose_patience):
    prefill, _ = pair()
    lose_patience()
    prefill.complete(PROMPT, room=new_room(prefill))
    assert_hold_nothing(prefill)


@pytest.mark.parametrize("fate", ["never asked", "unreachable", "stopped", "aborted"])
def test_decode_computes_the_prompt_when_prefill_fails(pair, lose_patience, caplog, fate):
    prefill, decode = pair()
    with refusing_port() as nobody, held(prefill.llm):
        room = (nobody, 1) if fate == "unreachable" else new_room(prefill)
        if fate in ("stopped", "aborted"):
            next(first := prefill.start(PROMPT, room=room))
        lose_patience()
        call = decode.start(PROMPT, room=room)
        next(call)
        if fate == "stopped":
            prefill.server.stop(0)
        elif fate == "aborted":
            first.cancel()
        (done,) = completions(call)
    assert done.output_ids == alone(prefill.llm, PROMPT)
    stats = decode.llm.stats()
    assert (stats.transfer_fallbacks, stats.transferred_tokens) == (1, 0)
    assert f"127.0.0.1:{room[0]}" in caplog.text


def test_a_pair_that_is_aborted_leg_by_leg_is_no_fallback(pair, monkeypatch):
    monkeypatch.setattr("inproc_llm.rpc.disagg.decode._ABORT_SECONDS", 600)
    prefill, decode = pair()
    room = new_room(prefill)
    with held(prefill.llm):
        started = [role.start(PROMPT, room=room) for role in (prefill, decode)]
        assert all(next(call).HasField("chunk") for call in started)
        time.sleep(0.2)
        for role, call in zip((prefill, decode), started, strict=True):
            role.ask("Abort", request_id=f"room-{room[1]}")
            with fails_with("ABORTED"):
                list(call)
            time.sleep(0.2)
    stats = decode.llm.stats()
    assert (stats.transfer_fallbacks, stats.steps) == (0, 0)


def test_a_prefill_worker_that_restarts_is_reached_at_once(pair):
    prefill, decode = pair()
    prefill.server.stop(0)
    decode.complete(PROMPT, room=new_room(prefill))
    with prefill.llm.serve_grpc(prefill.port, role="prefill"):
        run_pair(Client(prefill.port), decode, random_prompt(20, seed=1))
    stats = decode.llm.stats()
    assert (stats.transfer_fallbacks, stats.transferred_tokens) == (1, 20)


def test_a_stopping_prefill_worker_waits_for_its_parcels_to_be_fetched(pair):
    prefill, decode = pair()
    room = new_room(prefill)
    prefill.complete(PROMPT, room=room)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(prefill.server.stop, 60)
        wait_until(lambda: not prefill.ask("HealthCheck").healthy)
        decode.complete(PROMPT, room=room)
    assert_no_prompt_was_computed(decode)


def _header(**changes):
    return lambda header, data: [json.dumps(json.loads(header) | changes).encode(), data]


DAMAGE = {
    "cut short": lambda header, data: [header, data[:-1]],
    "too long": lambda header, data: [header, data, b"more"],
    "nothing": lambda header, data: [],
    "silence": lambda header, data: [header, data[:100], None],
    "no JSON": lambda header, data: [b"\x80\x04pickle"],
    "no object": lambda header, data: [b"[]"],
    "no layout": _header(layout=None),
    "bad token": _header(first_tokens=[[10**6, None]]),
    "no token": _header(first_tokens=[]),
    "bad logprobs": _header(first_tokens=[[1, [[[1], ["x"]]]]]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_broken_transfer_is_computed_instead(pair, lose_patience, damage):
    """A mock prefill worker passes on a real one's transfer, damaged."""
    prefill, decode = pair()
    room, over = new_room(prefill), threading.Event()
    prefill.complete(PROMPT, room=room)
    ask = {"format": wire.FORMAT, "room": room[1], "request_id": f"room-{room[1]}"}
    fetch = prefill.channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")
    _, header, data = fetch(iter([json.dumps(ask).encode(), b'{"first_page": 0}']))

    def damaged(requests, context):
        yield wire.HEARTBEAT
        next(requests)
        for number, message in enumerate(DAMAGE[damage](header, data)):
            if number == 1:
                next(requests)
            if message is None:
                over.wait()
            else:
                yield message

    methods = {wire.METHOD: grpc.stream_stream_rpc_method_handler(damaged)}
    handler = grpc.method_handlers_generic_handler(wire.SERVICE, methods)
    mock = grpc.server(ThreadPoolExecutor(1), [handler])
    port = mock.add_insecure_port("127.0.0.1:0")
    mock.start()
    lose_patience()
    try:
        assert decode.complete(PROMPT, room=(port, room[1])).output_ids == alone(
            prefill.llm, PROMPT
        )
    finally:
        over.set()
        mock.stop(None)
    assert decode.llm.stats().transfer_fallbacks == 1


@pytest.mark.parametrize(
    ("messages", "code"),
    [
        ([b"junk"], "DATA_LOSS"),
        ([{"format": 99}], "FAILED_PRECONDITION"),
        ([{}, {"first_page": 3}], "DATA_LOSS"),
        ([{}, {"first_page": -1}], "DATA_LOSS"),
    ],
)
def test_a_bad_fetch_is_refused(pair, messages, code):
    prefill, decode = pair()
    prefill.complete(PROMPT, room=(prefill.port, 1))
    ask = {"format": wire.FORMAT, "room": 1, "request_id": "room-1"}
    encoded = [m if isinstance(m, bytes) else json.dumps(ask | m).encode() for m in messages]
    with fails_with(code):
        list(prefill.channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")(iter(encoded)))
    if len(messages) == 1:  # It never got into the room.
        decode.complete(PROMPT, room=(prefill.port, 1))
        assert_no_prompt_was_computed(decode)


@pytest.mark.parametrize(
    ("config", "settings", "text"),
    [
        ({"seed": 1}, {}, "weights"),
        ({"num_key_value_heads": 3}, {}, "cache shapes"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}, {}, "position"),
        ({}, {"dtype": "bfloat16"}, "torch.float32 on the first and torch.bfloat16 on the second"),
    ],
)
def test_a_mismatched_pair_is_an_error(pair, connect, make_llm, tmp_path, config, settings, text):
    save_tiny(tmp_path, **config)
    prefill, _ = pair()
    decode = connect(make_llm(tmp_path, **settings), role="decode")
    with fails_with("FAILED_PRECONDITION", text):
        run_pair(prefill, decode, PROMPT)
    assert_hold_nothing(decode)


def test_other_mix_ups_are_errors(pair, sglang):
    prefill, decode = pair()
    with fails_with("FAILED_PRECONDITION", "no role"):
        sglang.complete(PROMPT, room=new_room(prefill))
    for _ in range(20):  # The refusal comes at once, and must never be lost in a race.
        with fails_with("FAILED_PRECONDITION", "role='prefill'"):
            decode.complete(PROMPT, room=new_room(sglang))
    room = new_room(prefill)
    prefill.complete(PROMPT, room=room)
    with fails_with("FAILED_PRECONDITION", "different prompts"):
        decode.complete([0, *PROMPT[1:]], room=room)
    for role in (prefill, decode):
        with fails_with("INVALID_ARGUMENT", "512 tokens"):
            next(role.start([1] * 512, room=room))


@pytest.mark.slow
def test_cancellations_at_random_moments_leave_nothing(pair, lose_patience):
    prefill, decode = pair(**SMALL)
    lose_patience()
    cancel_at_random(prefill, decode, [random_prompt(20 + n % 70, n % 9) for n in range(200)], 0.05)
    assert_hold_nothing(prefill, decode)
    assert run_pair(prefill, decode, PROMPT)[0].output_ids == alone(prefill.llm, PROMPT)
