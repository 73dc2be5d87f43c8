import socket

import pytest

from inproc_llm import LLM
from inproc_llm.engine.types import EngineOutput
from inproc_llm.frontend.output_processor import OutputProcessor
from tests.chat import test_through_llm
from tests.chat.support import small_chat
from tests.conftest import assert_idle
from tests.openai_api.support import Actor


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    """Nothing may connect or look up a name. Libraries swallow errors, so attempts are counted."""
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("These tests have no network.")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    yield
    assert attempts == []


@pytest.fixture(scope="session")
def shared_llm(tiny_folder):
    with LLM(tiny_folder, device="cpu", speculate=None) as llm:
        yield llm


@pytest.fixture
def llm(shared_llm):
    yield shared_llm
    assert_idle(shared_llm)


@pytest.fixture
def client(llm):
    with llm.sync.openai_client() as client:
        yield client


@pytest.fixture(scope="session")
def actors_llm():
    chat = small_chat("qwen3")
    with test_through_llm.tiny_llm(chat.tokenizer, chat.width, device="cpu", speculate=None) as llm:
        yield llm


@pytest.fixture
def actor(actors_llm, monkeypatch):
    yield Actor(actors_llm, monkeypatch)
    assert_idle(actors_llm)


@pytest.fixture
def token_by_token(monkeypatch):
    """Streams give one token a delta, however far the engine is ahead of their reader."""
    read = OutputProcessor._read

    def singly(output):
        count = len(output.token_ids)
        for start in range(count or 1):
            logprobs = output.logprobs and output.logprobs.between(start, start + 1)
            end = output.finish_info if start + 1 >= count else None
            yield EngineOutput(output.sample, output.token_ids[start : start + 1], logprobs, end)

    def read_singly(self, outputs):
        return read(self, [single for output in outputs for single in singly(output)])

    monkeypatch.setattr(OutputProcessor, "_read", read_singly)
