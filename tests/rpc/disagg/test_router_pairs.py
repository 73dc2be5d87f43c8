"""Prefill and decode workers with a real model, in processes of their own, behind `smg`."""

import contextlib
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest

from tests.conftest import wait_until
from tests.rpc.client import PROTOCOLS
from tests.rpc.fleet import MODEL, router, worker_processes
from tests.rpc.pairs import assert_hold_nothing, run_in_opposite_orders
from tests.rpc.test_router import AS_CITY, QUESTION, assert_same_logprobs
from tests.tiny import SMOL

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

SMALL = "--dtype float32 --max-running 4 --kv-cache-tokens 192 --draft-tokens 3"
PREFILL, DECODE = f"--role prefill {SMALL}", f"--role decode {SMALL}"
# The router's own clocks would measure the machine's speed. A deadlock still times the client out.
PATIENT = "--policy round_robin --pd-admission-wait-secs 600 --worker-wedge-secs 0"
BURST = [f"{number} + 1 =" for number in range(64)]
BURST_TOKENS = 3


@pytest.fixture(scope="module", params=PROTOCOLS)
def processes(request):
    with worker_processes(
        SMOL, PREFILL, PREFILL, DECODE, DECODE, protocol=request.param
    ) as started:
        yield started


@pytest.fixture
def fleet(processes):
    """The workers with empty caches. Afterwards they must hold nothing."""
    for worker in processes:
        worker.ask("FlushCache")
    yield SimpleNamespace(prefill=processes[:2], decode=processes[2:])
    assert_hold_nothing(*processes)


@pytest.fixture(scope="module")
def burst(smol_llm):
    """A single engine's replies."""
    return smol_llm.sync.chat_batch(BURST, max_tokens=BURST_TOKENS)


@contextlib.contextmanager
def computes_no_prompt(*decoders):
    """Yields a counter, which afterwards has what the workers' totals gained."""
    totals = ("prompt", "cached", "transferred", "accepted")
    names = [*(f"{name}_tokens" for name in totals), "transfer_fallbacks"]
    counted, before = Counter(), [decode.stats() for decode in decoders]
    yield counted
    for decode, old in zip(decoders, before, strict=True):
        new = decode.stats()
        assert new["transferred_tokens"] > old["transferred_tokens"]
        counted.update({name: new[name] - old[name] for name in names})
    assert counted["transfer_fallbacks"] == 0
    assert counted["transferred_tokens"] + counted["cached_tokens"] == counted["prompt_tokens"]


def ask(gateway, question, **options):
    return gateway.chat(question, **options).choices[0].message.content


def test_a_pair_answers_as_a_single_engine_does(fleet, smol_llm):
    local = smol_llm.sync.chat(QUESTION, logprobs=2)
    options = {"logprobs": True, "top_logprobs": 2}
    decode = fleet.decode[0]
    with (
        router(prefill=fleet.prefill[:1], decode=[decode]) as gateway,
        computes_no_prompt(decode) as counted,
    ):
        choices = gateway.chat(QUESTION, n=2, **options).choices
        assert [choice.message.content for choice in choices] == [local.text] * 2
        for choice in choices:
            assert_same_logprobs(choice.logprobs.content, local)
        deltas = [chunk.choices[0] for chunk in gateway.chat(QUESTION, stream=True, **options)]
        assert "".join(delta.delta.content or "" for delta in deltas) == local.text
        streamed = [entry for delta in deltas if delta.logprobs for entry in delta.logprobs.content]
        if len(streamed) == len(local.logprobs):  # A stream may show the end token's too.
            streamed.pop()
        assert_same_logprobs(streamed, local)

        text = ask(gateway, QUESTION, response_format=AS_CITY)
        assert text == smol_llm.sync.chat(QUESTION, response_format=AS_CITY).text
        assert json.loads(text) == {"city": "Paris"}

        response = gateway.openai.responses.create(model=MODEL, input=QUESTION, temperature=0)
        assert response.output_text == local.text
        body = {
            "model": MODEL,
            "max_tokens": 30,
            "messages": [{"role": "user", "content": QUESTION}],
        }
        assert gateway.http("/v1/messages", body)["content"][0]["text"] == local.text
    assert counted["cached_tokens"] > 0
    assert counted["accepted_tokens"] > 0


@pytest.mark.parametrize("pairs", [1, 2])
def test_a_burst_through_the_router_finishes(fleet, burst, pairs):
    prefill, decode = fleet.prefill[:pairs], fleet.decode[:pairs]
    with (
        router((), *PATIENT.split(), prefill=prefill, decode=decode) as gateway,
        computes_no_prompt(*decode) as counted,
        ThreadPoolExecutor(32) as pool,
    ):
        texts = list(pool.map(lambda q: ask(gateway, q, max_tokens=BURST_TOKENS), BURST))
    assert texts == [reply.text for reply in burst]
    # Any more would show that the router had timed out and tried again.
    assert counted["prompt_tokens"] == sum(len(reply.prompt_token_ids) for reply in burst)


@pytest.mark.parametrize("pairs", [1, 2])
def test_a_burst_in_opposite_orders_finishes(fleet, burst, pairs):
    prefill, decode = fleet.prefill[:pairs], fleet.decode[:pairs]
    prompts = [reply.prompt_token_ids for reply in burst]
    fields = {"max_new_tokens": BURST_TOKENS, "ignore_eos": False}
    with computes_no_prompt(*decode):
        outputs = run_in_opposite_orders(prefill, decode, prompts, 32, **fields)
    assert outputs == [reply.token_ids for reply in burst]


def test_survivors_serve_after_a_prefill_worker_is_killed(fleet, burst):
    survivor, decode = fleet.prefill[0], fleet.decode[0]

    def attempt(question):
        try:
            return ask(gateway, question, max_tokens=BURST_TOKENS)
        except openai.APIStatusError as error:
            return error

    with (
        worker_processes(SMOL, PREFILL, protocol=decode.protocol) as (victim,),
        router((), *PATIENT.split(), prefill=[victim, survivor], decode=[decode]) as gateway,
        ThreadPoolExecutor(32) as pool,
    ):
        answers = pool.map(attempt, BURST[:32])
        wait_until(lambda: victim.stats()["open_transfers"], 240)
        victim.process.kill()
        for answer, reply in zip(answers, burst, strict=False):
            assert answer == reply.text or answer.status_code >= 500
        assert_hold_nothing(survivor, decode)
        # The failures may have opened the router's circuit breaker, for a minute.
        wait_until(lambda: attempt(BURST[0]) == burst[0].text, 240)


def test_a_pair_serves_after_200_clients_hang_up(fleet, burst):
    prefill, decode = fleet.prefill[0], fleet.decode[0]

    def hang_up(number):
        options = {"stream": number % 2 == 0, "max_tokens": 100, "ignore_eos": True}
        with gateway.abandoned_chat(BURST[number % 64], **options):
            time.sleep(1.5 * random.Random(number).random() ** 4)

    with router(prefill=[prefill], decode=[decode]) as gateway:
        before = decode.stats()["generated_tokens"]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(hang_up, range(200)))
        assert_hold_nothing(prefill, decode)
        assert decode.stats()["generated_tokens"] - before < 200 * 100 / 2
        with computes_no_prompt(decode):
            assert ask(gateway, BURST[0], max_tokens=BURST_TOKENS) == burst[0].text
