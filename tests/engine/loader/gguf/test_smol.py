"""The real SmolLM2 in Q4_K_M, as llama.cpp's quantiser makes it."""

import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from inproc_llm import LLM
from tests.gguf_files import smol_gguf
from tests.rpc.fleet import MODEL, router
from tests.tiny import SMOL, assert_greedy_matches

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
# The second model's memory, since the first also pays for imports.
MEASURE = """
import sys, psutil
from inproc_llm.engine.loader.load import load_model
from inproc_llm.settings import Settings

first = load_model(sys.argv[1], Settings(device="cpu"))
before = psutil.Process().memory_info().rss
second = load_model(sys.argv[1], Settings(device="cpu", tokenizer=first.tokenizer))
print(psutil.Process().memory_info().rss - before, second.model.weights.nbytes)
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return smol_gguf(tmp_path_factory.mktemp("smol"))


def test_it_chats_from_the_one_file_and_behind_the_router(path):
    expected = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        QUESTION, add_generation_prompt=True
    )
    with LLM(path, device="cpu") as llm:
        reply = llm.sync.chat(QUESTION)
        assert reply.prompt_token_ids == expected["input_ids"]
        assert "Paris" in reply.text and reply.finish_reason == "stop"
        with llm.serve_grpc(0, served_name=MODEL) as server, router([server]) as gateway:
            served = gateway.chat(QUESTION)
        assert served.choices[0].message.content == reply.text
        assert served.usage.prompt_tokens == len(reply.prompt_token_ids)


def test_its_logprobs_are_those_of_transformers_own_load(path):
    theirs = AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32
    )
    with LLM(path, device="cpu", dtype="float32") as llm:
        assert_greedy_matches(theirs.eval(), llm.sync.chat(QUESTION, logprobs=0), tolerance=5e-3)


def test_it_takes_little_more_memory_than_its_file(path):
    output = subprocess.check_output([sys.executable, "-c", MEASURE, path], text=True)
    resident, counted = map(int, output.split())
    assert 0.9 * path.stat().st_size < min(resident, counted)
    assert max(resident, counted) <= 1.2 * path.stat().st_size
