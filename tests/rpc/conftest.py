import contextlib

import pytest

from tests.rpc.client import PROTOCOLS, Client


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


@pytest.fixture(scope="session")
def endless_folder(tmp_path_factory):
    """A tiny model with so long a context that no test sees a request reach it."""
    from tests.tiny import save_tiny

    folder = tmp_path_factory.mktemp("endless")
    save_tiny(folder, max_position_embeddings=1 << 20)
    return folder
