"""A checkpoint that an earlier release wrote resumes in this one. Never write these files again."""

import shutil
from pathlib import Path

import pydantic

from inproc_llm import Logprob, Request

QUESTION = "What is the capital of France?"


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12)


CHATS = [
    QUESTION,
    Request("Say “café”.", n=2, seed=1, temperature=0.7, stop=["\n", "."], logit_bias={5: -1}),
    Request(QUESTION, response_format=City),
    Request(QUESTION, one_of=["Paris", "Lyon"], logprobs=1),
]


def test_version_1_resumes_without_running(smol_llm, tmp_path, caplog):
    stored = Path(__file__).with_name("version-1.jsonl")
    path = Path(shutil.copy(stored, tmp_path))
    steps = smol_llm.stats().steps
    plain, sampled, parsed, chosen = smol_llm.sync.chat_batch(CHATS, max_tokens=24, checkpoint=path)
    [continued] = smol_llm.sync.generate_batch(
        ["One, two,"], max_tokens=2, prompt_logprobs=0, checkpoint=path
    )
    assert (smol_llm.stats().steps, path.read_bytes()) == (steps, stored.read_bytes())
    assert not caplog.records

    answer = {"role": "assistant", "content": "The capital of France is Paris."}
    assert plain.messages == [{"role": "user", "content": QUESTION}, answer]
    assert (plain.finish_reason, plain.matched_stop, plain.usage.prompt_tokens) == ("stop", 2, 37)
    assert (sampled.choices[1].text, sampled.choices[1].matched_stop) == ("I have a coffee", ".")
    assert parsed.parsed == City(name="Paris,")
    top = [Logprob(504, "The", -0.18495137989521027)]
    assert chosen.logprobs[0] == Logprob(38634, "Paris", -3.1831107139587402, top)
    assert (continued.text, continued.finish_reason) == (" three,", "length")
    assert continued.prompt_logprobs[:2] == [None, Logprob(28, ",", -3.6199121475219727)]
