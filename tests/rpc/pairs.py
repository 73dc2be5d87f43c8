"""Drives a prefill and a decode worker directly, as the router would."""

import contextlib
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from tests.rpc.client import completions
from tests.tiny import random_prompt

PROMPT = random_prompt(37)
SMALL = {"max_running": 4, "kv_cache_tokens": 256}
_rooms = itertools.count(1)


def alone(llm, ids, max_tokens=8):
    return llm.sync.generate(ids, max_tokens=max_tokens, ignore_eos=True).token_ids


def new_room(prefill):
    return (prefill.port, next(_rooms))


def run_pair(prefill, decode, ids, **fields):
    """The completions of the decode worker."""
    room = new_room(prefill)
    first, second = (role.start(ids, room=room, **fields) for role in (prefill, decode))
    completions(first)
    return completions(second)


def holdings(worker):
    stats = worker.stats()
    names = ("running", "waiting", "kv_tokens_used", "open_transfers", "transfer_bytes")
    return {name: stats[name] for name in names if stats[name]} or worker.load().num_total_reqs


def assert_hold_nothing(*workers):
    deadline = time.monotonic() + 120
    while any(held := [holdings(worker) for worker in workers]):
        assert time.monotonic() < deadline, held
        time.sleep(0.05)


def assert_no_prompt_was_computed(*decoders):
    for stats in (decode.stats() for decode in decoders):
        assert stats["transfer_fallbacks"] == 0
        assert stats["transferred_tokens"] + stats["cached_tokens"] == stats["prompt_tokens"] > 0


def run_in_opposite_orders(prefills, decodes, prompts, at_once, **fields):
    """Each wave goes to the prefill workers first to last, and to decode last to first."""
    outputs = []
    for start in range(0, len(prompts), at_once):
        wave = [
            (prefills[n % len(prefills)], decodes[n // 2 % len(decodes)], prompts[n])
            for n in range(start, min(start + at_once, len(prompts)))
        ]
        rooms = [new_room(prefill) for prefill, _, _ in wave]
        firsts, seconds = [], []
        for (prefill, _, ids), room in zip(wave, rooms, strict=True):
            firsts.append(prefill.start(ids, room=room, **fields))
            firsts[-1].initial_metadata()
        for (_, decode, ids), room in zip(wave[::-1], rooms[::-1], strict=True):
            seconds.insert(0, decode.start(ids, room=room, **fields))
            seconds[0].initial_metadata()
        outputs += [list(completions(call)[0].output_ids) for call in seconds]
        assert all(len(completions(call)) == 1 for call in firsts)
    return outputs


def cancel_at_random(prefill, decode, prompts, latest):
    """Start a pair for each prompt, and cancel or abort one call or both in `latest` seconds."""

    def one(number):
        chance, room = random.Random(number), new_room(prefill)
        workers = chance.sample([prefill, decode], 2)
        started = [
            worker.start(prompts[number], room=room, stream=number % 2 == 0) for worker in workers
        ]
        for worker, call in list(zip(workers, started, strict=True))[: chance.choice([1, 2, 2, 2])]:
            time.sleep(latest * chance.random() ** 3)
            if chance.random() < 0.5:
                call.cancel()
            else:
                call.initial_metadata()
                worker.ask("Abort", request_id=f"room-{room[1]}")
        return started

    with ThreadPoolExecutor(8) as pool:
        started = [call for pair in pool.map(one, range(len(prompts))) for call in pair]
    for call in started:
        with contextlib.suppress(grpc.RpcError):
            list(call)
    assert {call.code().name for call in started} == {"OK", "CANCELLED", "ABORTED"}
