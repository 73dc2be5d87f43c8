"""Prefill and decode workers on tiny models, driven directly."""

import threading
import time

import grpc
import pytest

from inproc_llm.rpc import calls, service
from inproc_llm.rpc.disagg import wire
from tests.conftest import wait_until
from tests.families import save_family
from tests.rpc.client import Client, completions, fails_with, held
from tests.rpc.fleet import make_certificate
from tests.rpc.pairs import (
    PROMPT,
    SMALL,
    alone,
    assert_no_prompt_was_computed,
    new_room,
    run_in_opposite_orders,
    run_pair,
)
from tests.tiny import END, oracle_logprobs, random_model, random_prompt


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
    stats = decode.llm.stats()
    assert (stats.transferred_tokens, stats.cached_tokens) == (43, 32)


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
    first, second = (role.complete(PROMPT, room=room, **fields) for role in (prefill, decode))
    whole = prefill.complete(PROMPT, **fields)
    assert first.input_logprobs == whole.input_logprobs
    assert [*first.all_hidden_states, *second.all_hidden_states] == list(whole.all_hidden_states)
    assert not run_pair(prefill, decode, PROMPT, max_new_tokens=1, **fields)[0].all_hidden_states


def test_only_pages_that_decode_lacks_are_sent(pair, monkeypatch):
    sent, pieces = [], wire.pieces
    monkeypatch.setattr(wire, "PIECE_BYTES", 1000)
    monkeypatch.setattr(wire, "pieces", lambda e: (sent.append(p) or p for p in pieces(e)))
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
    workers = pair()
    room = new_room(workers[0])
    with held(workers[slow].llm):
        lose_patience()
        started = [worker.start(PROMPT, room=room) for worker in workers]
        assert not any(next(call).chunk.token_ids for call in started)
        time.sleep(calls.STALL_SECONDS + 0.5)
        stats = workers[1 - slow].llm.stats()
        assert (stats.running, stats.kv_tokens_used) == (0, 0)
    assert all(map(completions, started))
    stats = workers[1].llm.stats()
    assert (stats.transfer_fallbacks, stats.transferred_tokens) == (0, 37)


def test_a_pair_speaks_while_a_slow_grammar_compiles(pair, monkeypatch):
    compiled, read = threading.Event(), service.read_generate
    monkeypatch.setattr(service, "_SILENT_SECONDS", 0.01)
    monkeypatch.setattr(service, "read_generate", lambda *given: compiled.wait() and read(*given))
    workers = pair()
    room = new_room(workers[0])
    try:
        started = [worker.start(PROMPT, room=room, regex="a{9}") for worker in workers]
        assert all(next(call).HasField("chunk") for call in started)
    finally:
        compiled.set()
    assert [len(completions(call)[0].output_ids) for call in started] == [1, 8]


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
