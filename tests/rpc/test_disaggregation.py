"""Prefill and decode workers on tiny models, driven directly."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from inproc_llm.rpc import calls, kv_wire, service
from tests.conftest import wait_until
from tests.families import save_family
from tests.rpc.client import Client, completions, fails_with, held
from tests.rpc.fleet import make_certificate, refusing_port
from tests.rpc.pairs import (
    assert_hold_nothing,
    assert_no_prompt_was_computed,
    cancel_at_random,
    new_room,
    run_in_opposite_orders,
    run_pair,
)
from tests.tiny import END, oracle_logprobs, random_model, random_prompt, save_tiny

PROMPT = random_prompt(37)
SMALL = {"max_running": 4, "kv_cache_tokens": 256}


@pytest.fixture
def pair(connect, make_llm, tiny_folder):
    """Makes a prefill and a decode worker, and checks afterwards that they hold nothing."""
    made = []

    def pair(protocol="sglang", model=tiny_folder, **settings):
        for role in ("prefill", "decode"):
            made.append(connect(make_llm(model, **settings), protocol, role=role))
        return made[-2:]

    yield pair
    assert_hold_nothing(*(worker for worker in made if worker.server.running))


@pytest.fixture
def lose_patience(monkeypatch):
    """Called as late as possible, so that a slow machine cannot run into the limit by chance."""
    return lambda: monkeypatch.setattr(calls, "STALL_SECONDS", 2.5)


def alone(llm, ids, max_tokens=8):
    return llm.sync.generate(ids, max_tokens=max_tokens, ignore_eos=True).token_ids


def assert_is_greedy(done, oracle, ids):
    output = list(done.output_ids)
    best = oracle_logprobs(oracle, ids + output)[len(ids) - 1 : -1].max(-1)
    assert output == best.indices.tolist()
    assert done.output_logprobs.token_logprobs == pytest.approx(best.values.tolist(), abs=1e-3)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_pair_gives_the_tokens_of_transformers_and_decode_runs_no_prompt(
    pair, protocol, backend, tiny_oracle
):
    prefill, decode = pair(protocol, backend=backend, max_batch_tokens=4, speculate=None)
    lengths = (1, 15, 16, 17, 32, 100)
    for ids in (random_prompt(length, seed=length) for length in lengths):
        (done,) = run_pair(prefill, decode, ids, return_logprob=True, stream=len(ids) % 2 == 0)
        assert_is_greedy(done, tiny_oracle, ids)
    stats = decode.llm.stats()
    assert (stats.transferred_tokens, stats.steps) == (sum(lengths), 7 * len(lengths))
    assert prefill.llm.stats().generated_tokens == len(lengths)


def test_recurrent_state_travels_too(pair, tmp_path):
    oracle = save_family(tmp_path, "qwen3_5_text")
    prefill, decode = pair(model=tmp_path, max_running=2)
    for ids in (PROMPT, PROMPT, PROMPT[:1]):
        for done in run_pair(prefill, decode, ids, n=3, return_logprob=True):
            assert_is_greedy(done, oracle, ids)
    assert decode.llm.stats().transferred_tokens == 75


@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize(
    "fields",
    [
        {"n": 5, "temperature": 1, "return_logprob": True, "top_logprobs_num": 2},
        {"temperature": 1, "frequency_penalty": -2, "repetition_penalty": 2},
        {"regex": "[a-c]{2}[0-9]{3}", "ignore_eos": False},
        {"logit_bias": {"97": 100}, "stop": ["a"]},
        {"logit_bias": {"97": 100}, "stop": ["aaa"]},
        {"logit_bias": {str(END): 100}, "ignore_eos": False},
        {"logit_bias": {str(END): 100}, "ignore_eos": False, "min_new_tokens": 3},
        {"max_new_tokens": 1, "n": 2},
        {"max_new_tokens": 0, "n": 2},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_options_mean_what_they_do_on_one_worker(pair, fields, prefix_cache):
    def essence(samples):
        for done in samples:
            for name in ("cached_tokens", "spec_draft_tokens", "spec_accepted_tokens"):
                done.ClearField(name)
        return samples

    prefill, decode = pair("tokenspeed", max_running=2, prefix_cache=prefix_cache)
    found = run_pair(prefill, decode, PROMPT, sampling_seed=3, **fields)
    assert essence(found) == essence(completions(prefill.start(PROMPT, sampling_seed=3, **fields)))
    assert decode.llm.stats().transferred_tokens == (37 if found[0].output_ids else 0)


def test_each_leg_reports_the_positions_that_it_ran(pair):
    prefill, decode = pair()
    room = new_room(prefill)
    fields = {"return_logprob": True, "logprob_start_len": 0, "return_hidden_states": True}
    first, second = (leg.complete(PROMPT, room=room, **fields) for leg in (prefill, decode))
    whole = prefill.complete(PROMPT, **fields)
    assert first.input_logprobs == whole.input_logprobs
    assert [*first.all_hidden_states, *second.all_hidden_states] == list(whole.all_hidden_states)
    assert not run_pair(prefill, decode, PROMPT, max_new_tokens=1, **fields)[0].all_hidden_states


def test_only_pages_that_decode_lacks_are_sent(pair, monkeypatch):
    sent, pieces = [], kv_wire.pieces
    monkeypatch.setattr(kv_wire, "PIECE_BYTES", 1000)
    monkeypatch.setattr(kv_wire, "pieces", lambda e: (sent.append(p) or p for p in pieces(e)))
    prefill, decode = pair()
    run_pair(prefill, decode, PROMPT)
    three_pages, longer = len(b"".join(sent)), PROMPT + random_prompt(20, seed=1)
    sent.clear()
    (done,) = run_pair(prefill, decode, longer)
    assert (done.cached_tokens, done.output_ids) == (32, alone(prefill.llm, longer))
    assert len(b"".join(sent)) == three_pages * 2 / 3
    assert decode.llm.stats().transferred_tokens == 37 + 25
    assert decode.load().disaggregation.kv_transfer_speed_gb_s > 0


def test_the_first_step_after_a_transfer_checks_a_draft_within_the_budget(pair, tiny_llm):
    wanted = PROMPT + alone(tiny_llm, PROMPT, 13)

    class Perfect:
        def propose(self, requests):
            return [wanted[len(request.tokens) :][: request.limit] for request in requests]

    prefill, decode = pair(speculate=Perfect(), draft_tokens=8, max_batch_tokens=4)
    (done,) = run_pair(prefill, decode, PROMPT, max_new_tokens=13)
    assert done.output_ids == wanted[37:]
    assert (decode.llm.stats().steps, done.spec_accepted_tokens) == (3, 9)


@pytest.mark.parametrize("pairs", [1, 2])
def test_opposite_orders_at_small_workers_all_finish(pair, protocol, tiny_llm, pairs):
    prefills, decodes = zip(*(pair(protocol, **SMALL) for _ in range(pairs)), strict=True)
    prompts = [random_prompt(48, n % 3) + random_prompt(n, n) for n in range(64)]
    outputs = run_in_opposite_orders(prefills, decodes, prompts, 32, max_new_tokens=20)
    replies = tiny_llm.sync.generate_batch(prompts, max_tokens=20, ignore_eos=True)
    assert outputs == [reply.token_ids for reply in replies]
    assert_no_prompt_was_computed(*decodes)


def test_parcels_that_nobody_fetches_are_bounded_and_hold_up_no_pair(pair):
    prefill, decode = pair(**SMALL)
    prompts = [random_prompt(128, seed) for seed in range(4)]
    rooms = [new_room(prefill) for _ in prompts]
    orphans = [prefill.start(ids, room=room) for ids, room in zip(prompts, rooms, strict=True)]
    queues = lambda: prefill.load().disaggregation  # noqa: E731
    wait_until(
        lambda: queues().prefill_inflight_queue_reqs == queues().prefill_prealloc_queue_reqs == 2
    )
    assert prefill.llm.stats().kv_tokens_used == 0
    large = random_prompt(240, seed=9)
    assert run_pair(prefill, decode, large)[0].output_ids == alone(prefill.llm, large)
    for ids, room in zip(prompts[::-1], rooms[::-1], strict=True):
        assert decode.complete(ids, room=room).output_ids == alone(prefill.llm, ids)
    assert all(map(completions, orphans))
    assert_no_prompt_was_computed(decode)


def test_cancelling_or_aborting_a_finished_prefill_keeps_its_parcel(pair, protocol):
    prefill, decode = pair(protocol)
    room = new_room(prefill)
    call = prefill.start(PROMPT, room=room, stream=True)
    assert not next(call).chunk.token_ids
    while not next(call).HasField("complete"):
        pass
    call.cancel()
    prefill.ask("Abort", request_id=f"room-{room[1]}")
    with fails_with("ALREADY_EXISTS"):
        prefill.complete(PROMPT, room=room)
    decode.complete(PROMPT, room=room)
    assert_no_prompt_was_computed(decode)


@pytest.mark.parametrize("slow", [0, 1], ids=["prefill", "decode"])
def test_a_busy_peer_is_waited_for_with_no_slot_held(pair, lose_patience, slow):
    legs = pair()
    room = new_room(legs[0])
    with held(legs[slow].llm):
        lose_patience()
        started = [leg.start(PROMPT, room=room) for leg in legs]
        assert not any(next(call).chunk.token_ids for call in started)
        time.sleep(calls.STALL_SECONDS + 0.5)
        stats = legs[1 - slow].llm.stats()
        assert (stats.running, stats.kv_tokens_used) == (0, 0)
    assert all(map(completions, started))
    stats = legs[1].llm.stats()
    assert (stats.transfer_fallbacks, stats.transferred_tokens) == (0, 37)


def test_a_pair_speaks_while_a_slow_grammar_compiles(pair, monkeypatch):
    compiled, read = threading.Event(), service.read_generate
    monkeypatch.setattr(service, "_SILENT_SECONDS", 0.01)
    monkeypatch.setattr(service, "read_generate", lambda *given: compiled.wait() and read(*given))
    legs = pair()
    room = new_room(legs[0])
    try:
        started = [leg.start(PROMPT, room=room, regex="a{9}") for leg in legs]
        assert all(next(call).HasField("chunk") for call in started)
    finally:
        compiled.set()
    assert [len(completions(call)[0].output_ids) for call in started] == [1, 8]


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
    monkeypatch.setattr("inproc_llm.rpc.decode._ABORT_SECONDS", 600)
    prefill, decode = pair()
    room = new_room(prefill)
    with held(prefill.llm):
        started = [leg.start(PROMPT, room=room) for leg in (prefill, decode)]
        assert all(next(call).HasField("chunk") for call in started)
        time.sleep(0.2)
        for leg, call in zip((prefill, decode), started, strict=True):
            leg.ask("Abort", request_id=f"room-{room[1]}")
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
    ask = {"format": kv_wire.FORMAT, "room": room[1], "request_id": f"room-{room[1]}"}
    fetch = prefill.channel.stream_stream(f"/{kv_wire.SERVICE}/{kv_wire.METHOD}")
    _, header, data = fetch(iter([json.dumps(ask).encode(), b'{"first_page": 0}']))

    def damaged(requests, context):
        yield kv_wire.HEARTBEAT
        next(requests)
        for number, message in enumerate(DAMAGE[damage](header, data)):
            if number == 1:
                next(requests)
            if message is None:
                over.wait()
            else:
                yield message

    methods = {kv_wire.METHOD: grpc.stream_stream_rpc_method_handler(damaged)}
    handler = grpc.method_handlers_generic_handler(kv_wire.SERVICE, methods)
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
    ask = {"format": kv_wire.FORMAT, "room": 1, "request_id": "room-1"}
    encoded = [m if isinstance(m, bytes) else json.dumps(ask | m).encode() for m in messages]
    with fails_with(code):
        list(prefill.channel.stream_stream(f"/{kv_wire.SERVICE}/{kv_wire.METHOD}")(iter(encoded)))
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
    for leg in (prefill, decode):
        with fails_with("INVALID_ARGUMENT", "512 tokens"):
            next(leg.start([1] * 512, room=room))


def test_both_legs_follow_a_weight_update(pair):
    prefill, decode = pair()
    model = random_model(seed=1)
    run_pair(prefill, decode, PROMPT)
    prefill.llm.sync.update_weights(model.state_dict())
    with fails_with("FAILED_PRECONDITION", "weights"):
        run_pair(prefill, decode, PROMPT)
    decode.llm.sync.update_weights(model.state_dict())
    assert_is_greedy(run_pair(prefill, decode, PROMPT, return_logprob=True)[0], model, PROMPT)


def test_decode_dials_only_what_it_may(pair, connect):
    (prefill, anywhere), (other, _) = pair(), pair()
    decode = connect(anywhere.llm, role="decode", prefill_hosts=[f"127.0.0.1:{prefill.port}"])
    run_pair(prefill, decode, PROMPT)
    with fails_with("PERMISSION_DENIED", "prefill_hosts"):
        next(decode.start(PROMPT, room=new_room(other)))
    run_pair(other, connect(anywhere.llm, role="decode", prefill_hosts=["127.0.0.1"]), PROMPT)
    request = decode.request(PROMPT, room=new_room(prefill))
    request.disaggregated_params.bootstrap_host = f"ipv4:127.0.0.1:{other.port},127.0.0.1"
    with fails_with("INVALID_ARGUMENT", "bootstrap_host"):
        next(anywhere.stub.Generate(request))
    assert_no_prompt_was_computed(decode)


def test_a_transfer_over_mutual_tls(make_llm, tmp_path):
    key, certificate = (path.read_bytes() for path in make_certificate(tmp_path))
    own = grpc.ssl_server_credentials([(key, certificate)], certificate, True)
    dialling = grpc.ssl_channel_credentials(certificate, key, certificate)
    servers = [
        make_llm().serve_grpc(0, role=role, credentials=(own, dialling))
        for role in ("prefill", "decode")
    ]
    prefill, decode = (Client(server.port, credentials=dialling) for server in servers)
    run_pair(prefill, decode, PROMPT)
    assert_no_prompt_was_computed(decode)


@pytest.mark.slow
def test_cancellations_at_random_moments_leave_nothing(pair, lose_patience):
    prefill, decode = pair(**SMALL)
    lose_patience()
    cancel_at_random(prefill, decode, [random_prompt(20 + n % 70, n % 9) for n in range(200)], 0.05)
    assert_hold_nothing(prefill, decode)
    assert run_pair(prefill, decode, PROMPT)[0].output_ids == alone(prefill.llm, PROMPT)
