"""What an earlier release pickled opens in this one. Never write the stored file again."""

import pickle
from pathlib import Path

import pytest

import inproc_llm
from inproc_llm import (
    DraftModel,
    DraftRequest,
    InvalidRequestError,
    Logprob,
    Score,
    ToolCall,
    Usage,
    to_records,
)


@pytest.fixture(scope="module")
def stored():
    """Results of SmolLM2-135M-Instruct, pickled by commit b494521."""
    return pickle.loads(Path(__file__).with_name("version-0.1.0.pickle").read_bytes())


def test_every_public_name_is_still_in_the_module_that_pickles_name(stored):
    assert len(stored["names"]) == 28
    for name, value in stored["names"].items():
        assert value is getattr(inproc_llm, name)


def test_a_reply_opens_whole(stored):
    reply = stored["reply"]
    answer = {"role": "assistant", "content": "The capital of France is Paris."}
    assert (reply.messages[-1], reply.finish_reason, reply.matched_stop) == (answer, "stop", 2)
    assert reply.usage == Usage(37, 8, drafted_tokens=6, accepted_tokens=1)
    likeliest = Logprob(504, "The", -0.18495137989521027)
    assert reply.logprobs[0] == Logprob(504, "The", likeliest.logprob, [likeliest])
    assert [entry.token_id for entry in reply.prompt_logprobs[1:]] == reply.prompt_token_ids[1:]
    assert reply.to_openai()["choices"][0]["logprobs"]["content"][0]["bytes"] == list(b"The")
    assert "Paris" in reply._repr_html_()
    assert pickle.loads(pickle.dumps(reply)) == reply
    states = stored["hidden"].hidden_states[-1]
    assert (states.shape, states[0, 0].item()) == ((4, 576), -0.9049806594848633)


def test_deltas_and_tool_calls_open_whole(stored):
    deltas, reply = stored["deltas"], stored["call"]
    call = ToolCall("call_5392b6f351c248d40a70e6f7", "weather", {"city": "Oslo"})
    assert [call for delta in deltas for call in delta.tool_calls] == reply.tool_calls == [call]
    assert [entry for delta in deltas for entry in delta.logprobs] == reply.logprobs
    fragments = [fragment for delta in deltas for fragment in delta.tool_call_fragments]
    assert (
        "".join(fragment.arguments for fragment in fragments).replace(" ", "") == '{"city":"Oslo"}'
    )


def test_batches_scores_stats_and_errors_open_whole(stored):
    assert type(stored["batch"][1]) is InvalidRequestError
    assert [record["text"] for record in to_records(stored["batch"])] == [" three,", None]
    assert stored["scores"] == [Score(-0.7564767003059387, [-0.7564767003059387], True, [7042])]
    assert (stored["stats"].backend, stored["stats"].generated_tokens) == ("cpu", 41)
    assert stored["tool_loop_error"].messages == [{"role": "user", "content": "Hi"}]


def test_inputs_open_whole(stored):
    request, *others = stored["inputs"]
    assert (request.input, request.options) == ("Hi", {"max_tokens": 3})
    assert others == [DraftModel("small", quantize="int8"), DraftRequest(1, [2, 3], 4)]


def test_a_reply_whose_tokens_lost_their_bytes_opens_and_converts():
    reply = pickle.loads(Path(__file__).with_name("version-0.1.0-bytes.pickle").read_bytes())
    assert (reply.text, reply.logprobs[0].token, reply.logprobs[0].bytes) == ("🥖", "\ufffd", None)
    assert reply.logprobs[-1].bytes == b"<|im_end|>"
    content = reply.to_openai()["choices"][0]["logprobs"]["content"]
    assert [entry["logprob"] for entry in content] == [e.logprob for e in reply.logprobs[:-1]]
