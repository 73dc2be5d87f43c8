"""Encode, prefill and decode workers, driven as the router would."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest

from inproc_llm import InvalidRequestError
from inproc_llm.rpc import health, images
from inproc_llm.rpc.disagg import wire
from inproc_llm.rpc.disagg.prefill import PrefillRole
from tests.conftest import wait_until
from tests.rpc.client import completions, fails_with, held
from tests.rpc.fleet import refusing_port
from tests.rpc.pairs import SMALL, assert_hold_nothing, assert_no_prompt_was_computed, new_room
from tests.rpc.pictures import Seeing, bootstrap_info


@pytest.fixture
def trio(connect, make_llm, seeing):
    """Makes the three workers, and checks afterwards that they hold nothing."""
    made = []

    def trio(folder=seeing.folder, **settings):
        for role in ("encode", "prefill", "decode"):
            made.append(connect(make_llm(folder, **settings), "tokenspeed", role=role))
        encoder, *pair = made[-3:]

        def ask(question, **fields):
            return question.ask_pair(*pair, question.encode(encoder), **fields)[0].output_ids

        return SimpleNamespace(
            encoder=encoder, prefill=pair[0], decode=pair[1], pair=pair, all=made[-3:], ask=ask
        )

    yield trio
    assert_hold_nothing(*(worker for worker in made if worker.server.running))


@pytest.fixture
def patient(monkeypatch):
    """No time limit ends a room, so whatever is released was released on purpose."""
    monkeypatch.setattr("inproc_llm.rpc.calls.STALL_SECONDS", 3600)


def encoded(workers):
    return [worker.llm.stats().images_encoded for worker in workers.all]


def test_only_the_encoder_runs_the_tower_and_only_past_the_prefix_hit(trio, seeing, patient):
    workers = trio()
    first, other = seeing.question(2, 1), seeing.question(4, 1)
    assert [workers.ask(first), workers.ask(other)] == [first.answer, other.answer]
    assert encoded(workers) == [3, 0, 0]
    workers.encoder.ask("FlushCache")
    assert workers.ask(first) == first.answer
    assert workers.ask(first, max_new_tokens=0) == []
    assert encoded(workers) == [3, 0, 0]
    assert_no_prompt_was_computed(workers.decode)


def test_prefill_may_ask_before_the_encode_call_comes(trio, seeing):
    workers, question = trio(), seeing.question(1, 2)
    rooms = [new_room(workers.encoder) for _ in range(2)]
    first, second = question.start_pair(*workers.pair, rooms)
    wait_until(lambda: workers.encoder.stats()["open_transfers"] == 2)
    question.encode(workers.encoder, rooms)
    assert completions(first) and completions(second)[0].output_ids == question.answer


def test_a_hit_that_is_lost_before_the_prompt_runs_is_made_up_for(trio, seeing, monkeypatch):
    workers, question = trio(), seeing.question(2)
    workers.ask(question)
    engine = workers.prefill.llm._runtime.engine
    submit, with_vectors = engine.submit, []

    def evict_first(request):
        with_vectors.append(request.images[0].vectors is not None)
        engine.reset_prefix_cache()
        return submit(request)

    monkeypatch.setattr(engine, "submit", evict_first)
    assert workers.ask(question) == question.answer
    assert with_vectors == [False, True]


def test_a_recurrent_model_is_served_where_its_pages_outlast_its_states(trio, tmp_path):
    seeing = Seeing(tmp_path, "qwen3_5")
    workers = trio(tmp_path)
    for question in (seeing.question(2), seeing.question(2, text="What do you see in there?")):
        assert workers.ask(question) == question.answer


def test_a_cancelled_request_frees_its_rooms_at_once(trio, seeing, patient):
    workers, question = trio(), seeing.question(1, 2)
    early, late = new_room(workers.encoder), new_room(workers.encoder)
    items = question.mm_inputs("tokenspeed")["items"]
    question.encode(workers.encoder, [early], items[:1])
    started = question.start_pair(*workers.pair, [early, late])
    wait_until(lambda: workers.encoder.stats()["open_transfers"] == 2)
    assert workers.encoder.stats()["transfer_bytes"] > 0
    for call in started:
        call.cancel()
    assert_hold_nothing(*workers.all)
    question.encode(workers.encoder, [late], items[1:])
    assert workers.encoder.stats()["open_transfers"] == 0


def test_a_peer_that_never_comes_costs_a_room_for_a_while(trio, seeing, lose_patience):
    workers, question = trio(), seeing.question(1)
    lose_patience()
    question.encode(workers.encoder)
    with fails_with("UNAVAILABLE", "No encode request came"):
        question.ask_pair(*workers.pair, [new_room(workers.encoder)])
    assert encoded(workers) == [0, 0, 0]


def test_an_encoder_that_is_gone_fails_the_request(trio, seeing, patient):
    workers, question = trio(), seeing.question(1)
    with refusing_port() as nobody, fails_with("UNAVAILABLE", f"encode worker 127.0.0.1:{nobody}"):
        question.ask_pair(*workers.pair, [(nobody, 1)])
    with held(workers.encoder.llm):
        first, second = question.start_pair(*workers.pair, question.encode(workers.encoder))
        wait_until(lambda: workers.prefill.stats()["transfer_bytes"])
        workers.encoder.server.stop(0)
        for call, text in ((first, "encode worker"), (second, "pixels")):
            with fails_with("UNAVAILABLE", text):
                list(call)


def test_an_encoder_that_is_stuck_fails_the_request(trio, seeing, lose_patience):
    workers, question = trio(), seeing.question(1)
    lose_patience()
    with held(workers.encoder.llm):
        first, second = question.start_pair(*workers.pair, question.encode(workers.encoder))
        wait_until(lambda: workers.prefill.stats()["transfer_bytes"])
        # All three workers share the limit, so the held step is made to look old instead.
        engine = workers.encoder.llm._runtime.engine
        engine.busy_since -= health.STUCK_SECONDS
        with fails_with("UNAVAILABLE", "stuck"):
            list(first)
        second.cancel()


def test_a_request_that_decode_never_joins_leaves_its_rooms_for_the_next_attempt(trio, seeing):
    workers, question = trio(), seeing.question(1)
    assert workers.ask(question) == question.answer
    rooms = question.encode(workers.encoder)
    info = {"encode_bootstrap_info": bootstrap_info(rooms)}
    first = question.start(workers.prefill, False, room=new_room(workers.prefill), **info)
    next(first)
    time.sleep(0.1)  # Time in which it must not dial.
    first.cancel()
    assert_hold_nothing(workers.prefill)
    assert question.ask_pair(*workers.pair, rooms)[0].output_ids == question.answer


def test_vectors_from_before_an_update_do_not_pass_for_the_new_towers(trio, seeing, monkeypatch):
    workers, question = trio(), seeing.question(1)
    name, weight = next(iter(seeing.model.model.visual.named_parameters(prefix="model.visual")))
    reserve = PrefillRole._reserve

    async def update_first(*given):
        for worker in workers.pair:
            await worker.llm.update_weights({name: weight + 1})
        await reserve(*given)

    monkeypatch.setattr(PrefillRole, "_reserve", update_first)
    with fails_with("FAILED_PRECONDITION", "the vision tower is"):
        workers.ask(question)


def test_the_client_hears_why_the_encoder_refused(trio, seeing, patient, monkeypatch):
    monkeypatch.setattr(images, "MAX_HELD_BYTES", 1)
    workers, question = trio(), seeing.question(1)
    (bad,) = question.mm_inputs("tokenspeed")["items"]
    bad["encoder_input"] = {"shm": {"name": "pixels"}}

    def assert_both_fail(code, text, items=None):
        rooms = [new_room(workers.encoder)]
        with fails_with(code, text):
            question.encode(workers.encoder, rooms, items)
        for _ in range(2):  # The client hears only of the router's last attempt.
            with fails_with(code, text):
                question.ask_pair(*workers.pair, rooms)

    assert_both_fail("INVALID_ARGUMENT", "shm handle", [bad])
    kept = question.encode(workers.encoder)
    assert_both_fail("RESOURCE_EXHAUSTED", "MiB of images")
    assert question.ask_pair(*workers.pair, kept)[0].output_ids == question.answer
    assert_hold_nothing(*workers.all)
    with fails_with("UNAVAILABLE", "An earlier attempt"):
        question.ask_pair(*workers.pair, kept)


def test_mix_ups_are_errors(trio, seeing, lose_patience):
    workers, question = trio(), seeing.question(1)
    encoder, prefill, decode = workers.all
    with fails_with("FAILED_PRECONDITION", "different images"):
        question.ask_pair(prefill, decode, seeing.question(3).encode(encoder))
    with fails_with("FAILED_PRECONDITION", "role='encode'"):
        question.ask_pair(prefill, decode, [new_room(decode)])
    with fails_with("FAILED_PRECONDITION", "role='encode'"):
        question.ask(encoder, room=new_room(prefill))
    with fails_with("INVALID_ARGUMENT", "one room for each"):
        question.ask(prefill, pixels=False, room=new_room(prefill))
    info = {"encode_bootstrap_info": bootstrap_info([new_room(encoder)])}
    with fails_with("INVALID_ARGUMENT", "only the prefill worker"):
        question.ask(decode, pixels=False, room=new_room(prefill), **info)
    rooms = question.encode(encoder)
    with fails_with("ALREADY_EXISTS"):
        question.encode(encoder, rooms)
    name, weight = next(iter(seeing.model.model.visual.named_parameters(prefix="model.visual")))
    encoder.llm.sync.update_weights({name: weight + 1})
    with fails_with("FAILED_PRECONDITION", "the vision tower is"):
        question.ask_pair(prefill, decode, rooms)


def test_prefill_dials_only_its_encode_hosts(trio, connect, seeing):
    workers, question = trio(), seeing.question(1)
    hosts = [f"127.0.0.1:{workers.encoder.port}"]
    strict = connect(workers.prefill.llm, "tokenspeed", role="prefill", encode_hosts=hosts)
    info = {"encode_bootstrap_info": bootstrap_info([new_room(workers.decode)])}
    with fails_with("PERMISSION_DENIED", "encode_hosts"):
        next(question.start(strict, False, room=new_room(strict), **info))
    (reply,) = question.ask_pair(strict, workers.decode, question.encode(workers.encoder))
    assert reply.output_ids == question.answer


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"role": "encode"}, "protocol='tokenspeed'"),
        ({"role": "encode", "protocol": "tokenspeed"}, "sees images"),
        ({"role": "prefill", "encode_hosts": ["a"]}, "protocol='tokenspeed'"),
        ({"protocol": "tokenspeed", "encode_hosts": ["a"]}, "role='prefill'"),
    ],
)
def test_settings_that_cannot_work_are_refused(tiny_llm, settings, text):
    with pytest.raises(InvalidRequestError, match=text):
        tiny_llm.serve_grpc(0, **settings)


def test_a_burst_in_three_orders_passes_budgets_for_one(trio, seeing, monkeypatch, patient):
    monkeypatch.setattr(wire, "MAX_BUDGET_BYTES", 1)
    workers = trio(**SMALL)
    questions = [seeing.question(*seeds) for seeds in [(1, 2), (3, 2), (2, 1), (4, 1)]] * 3
    rooms = [[new_room(workers.encoder) for _ in range(2)] for _ in questions]
    wave = [(*each, new_room(workers.prefill)) for each in zip(questions, rooms, strict=True)]
    firsts = [
        question.start(
            workers.prefill, False, room=room, encode_bootstrap_info=bootstrap_info(encode_rooms)
        )
        for question, encode_rooms, room in wave
    ]
    seconds = [question.start(workers.decode, False, room=room) for question, _, room in wave[::-1]]
    for question, encode_rooms, _ in random.Random(0).sample(wave, len(wave)):
        question.encode(workers.encoder, encode_rooms)
    replies = [completions(call)[0].output_ids for call in seconds[::-1]]
    assert replies == [question.answer for question in questions]
    assert all(map(completions, firsts))


@pytest.mark.slow
def test_cancellations_at_random_moments_leave_nothing(trio, seeing, lose_patience):
    workers = trio(**SMALL)
    questions = [seeing.question(seed, seed + 1) for seed in range(6)]
    assert workers.ask(questions[0]) == questions[0].answer
    lose_patience()

    def one(number):
        chance, question = random.Random(number), questions[number % 6]
        rooms = [new_room(workers.encoder) for _ in range(2)]
        if is_early := chance.random() < 0.5:
            question.encode(workers.encoder, rooms)
        started = question.start_pair(*workers.pair, rooms)
        if not is_early and chance.random() < 0.9:
            question.encode(workers.encoder, rooms)
        for call in chance.sample(started, chance.choice([0, 1, 2, 2])):
            time.sleep(0.2 * chance.random() ** 3)
            call.cancel()
        return question, started

    with ThreadPoolExecutor(8) as pool:
        for question, (first, second) in list(pool.map(one, range(80))):
            with contextlib.suppress(grpc.RpcError):
                assert completions(second)[0].output_ids == question.answer
            first.cancel()
    assert_hold_nothing(*workers.all)
    assert workers.ask(questions[1]) == questions[1].answer
