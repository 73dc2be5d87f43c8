import contextlib

import pytest

from inproc_llm.rpc import calls
from tests.rpc.client import PROTOCOLS, Client
from tests.rpc.pairs import assert_hold_nothing
from tests.tiny import save_tiny


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param


@pytest.fixture
def connect(make_llm):
    """Serves an `LLM` on a free port, and returns a client with the handle as `.server`."""
    with contextlib.ExitStack() as stack:

        def connect(llm, protocol="sglang", client_options=(), **settings):
            server = llm.serve_grpc(0, protocol=protocol, **settings)
            stack.callback(server.stop, 0)
            client = Client(server.port, protocol, options=client_options)
            client.server, client.llm = server, llm
            stack.callback(client.channel.close)
            return client

        yield connect


@pytest.fixture
def worker(connect, tiny_llm, protocol):
    return connect(tiny_llm, protocol)


@pytest.fixture
def sglang(connect, tiny_llm):
    return connect(tiny_llm)


@pytest.fixture
def pair(connect, make_llm, tiny_folder):
    """Makes a prefill and a decode worker, and checks afterwards that they hold nothing."""
    made = []

    def pair(protocol="sglang", model=tiny_folder, **settings):
        for role in ("prefill", "decode"):
            made.append(connect(make_llm(model, **settings), protocol, role=role))
        return made[-2:]

    yield pair
    assert_hold_nothing(*(worker for worker in made if worker.server.running))


@pytest.fixture
def lose_patience(monkeypatch):
    """Called as late as possible, so that a slow machine cannot run into the limit by chance."""
    return lambda: monkeypatch.setattr(calls, "STALL_SECONDS", 2.5)


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """A tiny Qwen3-VL, which makes questions about pictures."""
    from tests.rpc.pictures import Seeing

    return Seeing(tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="session")
def endless_folder(tmp_path_factory):
    """A tiny model with so long a context that no test sees a request reach it."""
    folder = tmp_path_factory.mktemp("endless")
    save_tiny(folder, max_position_embeddings=1 << 20)
    return folder
