"""What the caller's side spares itself: deltas for a reader that lags, and unread logprobs."""

import copy
import dataclasses
import pickle
import threading

from inproc_llm import Logprob
from inproc_llm.frontend import logprobs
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
    monkeypatch.setattr(logprobs, "Logprob", lambda *fields: made.append(1) or Logprob(*fields))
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
