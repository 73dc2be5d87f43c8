"""Arrivals in an engine that the test steps by hand, also with overlapped steps."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inproc_llm.engine import kv_transfer
from inproc_llm.engine.limits import pages_for
from inproc_llm.engine.types import EngineRequest, RemotePrefill
from inproc_llm.options import SamplingParams
from tests.engine.runner.test_overlap import Drafts, assert_greedy
from tests.pretend_gpu import Rig, load_reference, put_on_gpu, tokens_of
from tests.tiny import random_prompt

PROMPT = random_prompt(70)


@pytest.fixture(scope="module")
def model(tiny_folder):
    return load_reference(tiny_folder)


@pytest.fixture(params=["blocking", "overlapped"])
def new_rig(request, model, monkeypatch):
    def new_rig(**settings):
        gpu = put_on_gpu(model, monkeypatch) if request.param == "overlapped" else None
        return Rig(model, gpu, **settings)

    return new_rig


def fetch(prefill, decode, prompt, is_current=lambda: True):
    output_queue = prefill.submit_request(
        EngineRequest(prompt, SamplingParams(max_tokens=1), exports_cache=True)
    )
    prefill.drain()
    (update,) = output_queue.receive_blocking()
    local_hit, layout = (
        decode.core.transfers.find_local_prefix(prompt),
        prefill.core.transfers.layout,
    )
    pages, entries = pages_for(len(prompt)) - len(local_hit.pages), []
    for part, entry in zip(
        layout.parts + layout.head_parts, update.finish_info.exported_cache, strict=True
    ):
        entries.append(bytearray(entry[-pages * part.entry_bytes :]))
    if layout.head != decode.core.transfers.layout.head:
        del entries[len(layout.parts) :]
    return RemotePrefill(
        local_hit, entries, [(update.token_ids[0], None)], is_current, lambda: None
    )


def finish(decode, prompt, remote_prefill, oracle):
    output_queue = decode.submit_request(
        EngineRequest(prompt, SamplingParams(max_tokens=6), remote_prefill=remote_prefill)
    )
    decode.drain()
    assert_greedy(oracle, prompt, tokens_of(output_queue.receive_blocking()), 6)
    assert not remote_prefill.entries
    return decode.core.totals["transferred_tokens"], decode.core.totals["transfer_fallbacks"]


@pytest.mark.parametrize("pressure", [1, 70, 90, 127])
def test_promised_pages_survive_their_eviction(new_rig, tiny_oracle, pressure):
    prefill, decode = new_rig(), new_rig(kv_cache_tokens=128)
    decode.run([(PROMPT, {"max_tokens": 1})])
    remote_prefill = fetch(prefill, decode, PROMPT)
    assert len(remote_prefill.local_hit.pages) == 4 and decode.core.pool.used == 0
    decode.run([(random_prompt(pressure, seed=1), {"max_tokens": 1})])
    assert finish(decode, PROMPT, remote_prefill, tiny_oracle) == (6, 0)


def test_pages_that_were_cached_since_the_fetch_are_shared(new_rig, tiny_oracle):
    prefill, decode = new_rig(), new_rig()
    remote_prefill = fetch(prefill, decode, PROMPT)
    decode.run([(PROMPT[:40], {"max_tokens": 1})])
    assert finish(decode, PROMPT, remote_prefill, tiny_oracle) == (38, 0)


@pytest.mark.parametrize("mishap", ["flush", "new weights", "no memory"])
def test_an_arrival_that_cannot_be_trusted_is_computed(new_rig, tiny_oracle, monkeypatch, mishap):
    prefill, decode = new_rig(), new_rig()
    decode.run([(PROMPT[:40], {"max_tokens": 1})])
    remote_prefill = fetch(prefill, decode, PROMPT, is_current=lambda: mishap != "new weights")
    if mishap == "flush":
        decode.core.pool.forget_prefixes()
    elif mishap == "no memory":

        def fail(tensor, places):
            raise MemoryError

        monkeypatch.setattr(kv_transfer, "_indices", fail)
    assert finish(decode, PROMPT, remote_prefill, tiny_oracle) == (0, 1)


def test_an_arrival_is_drafted_for_at_once_also_beside_a_step_in_flight(new_rig):
    prefill = new_rig()
    text = PROMPT + tokens_of(prefill.run([(PROMPT, {"max_tokens": 5})])[0])
    decode = new_rig(drafter=Drafts(text, active=True), max_batch_tokens=8)
    remote_prefill = fetch(prefill, decode, PROMPT)
    decode.submit(random_prompt(60, seed=1), max_tokens=0)
    decode.step(2)
    output_queue = decode.submit_request(
        EngineRequest(
            PROMPT, SamplingParams(max_tokens=5), stream=True, remote_prefill=remote_prefill
        ),
    )
    decode.drain()
    [output] = output_queue.receive_blocking()
    assert output.token_ids == text[70:]
    assert (output.finish_info.drafted_tokens, output.finish_info.accepted_tokens) == (3, 3)


@settings(max_examples=5)
@given(st.lists(st.tuples(st.integers(1, 70), st.booleans(), st.integers(0, 3)), max_size=8))
def test_arrivals_among_local_requests_in_a_small_cache(new_rig, tiny_oracle, requests):
    prefill, decode = new_rig(), new_rig(kv_cache_tokens=128, max_running=3, max_batch_tokens=32)
    output_queues = []
    for number, (length, arrives, steps) in enumerate(requests):
        prompt = random_prompt(70, seed=number % 2)[:length]
        remote_prefill = fetch(prefill, decode, prompt) if arrives else None
        output_queues.append(
            (
                prompt,
                decode.submit_request(
                    EngineRequest(
                        prompt, SamplingParams(max_tokens=18), remote_prefill=remote_prefill
                    ),
                ),
            )
        )
        decode.step(steps)
    decode.drain()
    for prompt, output_queue in output_queues:
        assert_greedy(tiny_oracle, prompt, tokens_of(output_queue.receive_blocking()), 18)
    assert decode.core.totals["transfer_fallbacks"] == 0
