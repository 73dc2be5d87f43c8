"""What the caller's side spares itself: deltas for a reader that lags, and unread logprobs."""

import asyncio
import copy
import dataclasses
import pickle
import threading

from inproc_llm import Logprob
from inproc_llm.engine.output_queue import OutputQueue, SampleOutput, wake
from inproc_llm.frontend import logprobs
from inproc_llm.utils.deferred import build_many
from tests.conftest import assert_idle
from tests.tiny import random_prompt

OPTIONS = {"max_tokens": 30, "ignore_eos": True, "logprobs": 2}


def test_a_reader_that_lags_gets_what_has_piled_up_as_one_delta(tiny_llm):
    def slow_start(output_ids, logits):
        assert len(output_ids) != 1 or has_read.wait(60)
        return logits

    has_read = threading.Event()
    stream = tiny_llm.sync.generate_stream([1, 2], logits_processors=[slow_start], **OPTIONS)
    first = next(stream)
    has_read.set()
    assert_idle(tiny_llm)
    [rest] = stream
    whole = tiny_llm.sync.generate([1, 2], **OPTIONS)
    assert (len(rest.token_ids), rest.finish_reason) == (29, "length")
    assert (first.text + rest.text, first.logprobs + rest.logprobs) == (whole.text, whole.logprobs)


def test_logprobs_become_objects_only_as_far_as_they_are_read(tiny_llm, monkeypatch):
    made = []

    def count_and_build(*arguments):
        objects = build_many(*arguments)
        made.extend(objects)
        return objects

    monkeypatch.setattr(logprobs, "build_many", count_and_build)
    reply = tiny_llm.sync.generate(
        random_prompt(9), **{**OPTIONS, "logprobs": 200}, prompt_logprobs=200
    )
    assert not made
    assert type(reply.logprobs) is list and len(made) == 30
    assert type(reply.logprobs[3].top) is list and len(made) == 30 + 200
    assert reply.logprobs is reply.logprobs and len(made) == 30 + 200


def test_nobody_can_tell_that_logprobs_were_deferred(tiny_llm):
    def unread():
        return tiny_llm.sync.generate([1, 2], prompt_logprobs=1, **OPTIONS)

    expected = dataclasses.asdict(unread().choices[0])
    assert expected["logprobs"][0]["top"][1]["top"] == []
    for clone in (
        lambda x: pickle.loads(pickle.dumps(x)),
        copy.copy,
        copy.deepcopy,
        dataclasses.replace,
    ):
        reply = clone(unread())
        assert dataclasses.asdict(reply.choices[0]) == expected
        assert reply.prompt_logprobs == unread().prompt_logprobs
    assert b"Vocabulary" not in pickle.dumps(unread())
    assert "top=[Logprob(" in repr(unread().logprobs[0])


def test_logprobs_equal_those_made_by_hand_and_share_no_list(tiny_llm):
    entries = tiny_llm.sync.generate([1, 2], **{**OPTIONS, "logprobs": 0}).logprobs
    entries[0].top.append(entries[1])
    for entry in entries[1:]:
        assert entry == Logprob(entry.token_id, entry.token, entry.logprob)


def test_among_many_streams_only_a_first_output_and_an_end_wake_a_reader_at_once():
    async def main():
        loop, held = asyncio.get_running_loop(), []
        loop.call_later = lambda seconds, *call: held.append(call)
        queues = [OutputQueue(None, lambda queue: None) for _ in range(40)]
        samples = [SampleOutput(0, None) for _ in queues]

        async def step(token):
            for sample in samples:
                sample.token_ids.append(token)
            wake(queues)
            for _ in range(4):
                await asyncio.sleep(0)

        async def waiting_readers():
            readers = [asyncio.create_task(queue.receive()) for queue in queues]
            await asyncio.sleep(0)
            return readers

        for queue, sample in zip(queues, samples, strict=True):
            queue.add(sample)
        readers = await waiting_readers()
        await step(1)
        assert all(reader.done() for reader in readers)
        readers = await waiting_readers()
        await step(2)
        queues[0].end()
        await step(3)
        assert [reader.done() for reader in readers] == [True] + [False] * 39
        for function, *arguments in held:
            function(*arguments)
        return [outputs[0].token_ids for outputs in await asyncio.gather(*readers)]

    assert asyncio.run(main()) == [[2, 3]] * 40
