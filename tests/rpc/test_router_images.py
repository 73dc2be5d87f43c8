"""Images through the real router: to one worker, a pair, and an encode/prefill/decode trio."""

import base64
import io
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.rpc.fleet import LETTERS, MODEL, router
from tests.rpc.pairs import assert_hold_nothing, assert_no_prompt_was_computed
from tests.rpc.pictures import TEXT, Seeing
from tests.rpc.test_router import assert_same_logprobs
from tests.tiny_vision import picture

pytestmark = pytest.mark.slow

PATIENT = ("--policy", "round_robin", "--worker-wedge-secs", 0)
OPTIONS = {"max_tokens": 30, "logprobs": True, "top_logprobs": 2, "extra_body": LETTERS}


def content(*pictures):
    """Images come first, since the router moves them there for Qwen."""
    parts = []
    for image in pictures:
        image.save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        parts.append({"type": "image_url", "image_url": {"url": url}})
    return [*parts, {"type": "text", "text": TEXT}]


def assert_answers_as_in_process(gateway, llm, parts):
    messages = [{"role": "user", "content": parts}]
    local = llm.sync.chat(messages, max_tokens=30, logprobs=2, **LETTERS)
    remote = gateway.chat(messages, **OPTIONS)
    assert remote.usage.prompt_tokens == local.usage.prompt_tokens
    assert remote.choices[0].message.content == local.text
    assert_same_logprobs(remote.choices[0].logprobs.content, local)
    return local.text


@pytest.mark.parametrize(
    ("protocol", "roles"),
    [
        ("sglang", [None]),
        ("tokenspeed", [None]),
        ("sglang", ["prefill", "decode"]),
        ("tokenspeed", ["prefill", "decode"]),
        ("tokenspeed", ["encode", "prefill", "decode"]),
    ],
    ids=str,
)
def test_a_fleet_answers_as_in_process_and_holds_nothing_after_a_burst(
    connect, make_llm, seeing, lose_patience, protocol, roles
):
    llm = make_llm(seeing.folder)
    workers = [
        connect(make_llm(seeing.folder, max_running=4), protocol, role=role, served_name=MODEL)
        for role in roles
    ]
    by_role = {role or "workers": [worker] for role, worker in zip(roles, workers, strict=True)}
    with router(by_role.pop("workers", ()), *PATIENT, **by_role) as gateway:
        # Sides that are multiples of 32 are not resized.
        questions = [content(picture(seed), picture(0, 64, 128)) for seed in range(1, 5)]
        texts = [assert_answers_as_in_process(gateway, llm, parts) for parts in questions]
        assert len(set(texts)) == len(texts)
        # The router splits a pair's samples into requests only if the prompt has no image.
        twice = gateway.chat([{"role": "user", "content": questions[0]}], n=2, **OPTIONS)
        assert [choice.message.content for choice in twice.choices] == [texts[0]] * 2
        assert_answers_as_in_process(gateway, llm, content(picture(5), picture(5)))

        def one(number):
            if number % 3:
                parts = content(picture(number + 10), picture(0))
                with gateway.abandoned_chat(parts, max_tokens=300, stream=number % 2 == 0):
                    time.sleep(0.3 * random.Random(number).random() ** 2)
            else:
                reply = gateway.chat(
                    [{"role": "user", "content": questions[number % 4]}], **OPTIONS
                )
                assert reply.choices[0].message.content == texts[number % 4]

        lose_patience()
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(one, range(36)))
        assert_hold_nothing(*workers)
    encoded = [worker.stats()["images_encoded"] for worker in workers]
    assert encoded[0] >= 5 and not any(encoded[1:])
    if len(workers) > 1:
        assert_no_prompt_was_computed(workers[-1])


def test_a_trio_tries_again_when_a_decode_worker_refuses(connect, make_llm, seeing):
    """The router then gives the next attempt the same rooms, and does not send the images again."""
    llm = make_llm(seeing.folder)
    encoder, prefill, *decoders = (
        connect(make_llm(seeing.folder), "tokenspeed", role=role, served_name=MODEL)
        for role in ("encode", "prefill", "decode", "decode")
    )
    with router((), *PATIENT, encode=[encoder], prefill=[prefill], decode=decoders) as gateway:
        decoders[0].llm.sync.sleep()
        for seed in range(4):
            assert_answers_as_in_process(gateway, llm, content(picture(seed)))
        assert_hold_nothing(encoder, prefill, *decoders)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "gemma4_unified"])
def test_the_routers_other_families(connect, make_llm, tmp_path, protocol, family):
    Seeing(tmp_path, family)
    llm = make_llm(tmp_path)
    worker = connect(make_llm(tmp_path), protocol, served_name=MODEL)
    size = (96, 64) if family == "qwen3_5" else (40, 28)
    with router([worker], *PATIENT) as gateway:
        assert_answers_as_in_process(gateway, llm, content(picture(1, *size), picture(2, *size)))
