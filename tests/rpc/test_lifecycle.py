"""Starting, limits, aborts and stopping."""

import gc
import importlib.util
import socket
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import grpc
import pytest

from inproc_llm import LLM, EngineClosedError, InvalidRequestError
from inproc_llm.rpc import calls, config
from tests.conftest import assert_idle, wait_until
from tests.rpc.client import Client, completions, fails_with, held
from tests.rpc.fleet import make_certificate

ENDLESS = {"max_new_tokens": None, "stream": True}


@pytest.fixture
def endless(connect, make_llm, endless_folder, protocol):
    return connect(make_llm(endless_folder), protocol)


def test_remote_and_local_requests_share_a_batch(endless):
    call = endless.start([1, 2], **ENDLESS)
    next(call)
    running = []

    def look(output_ids, logits):
        running.append(endless.llm.stats().running)
        return logits

    endless.llm.sync.generate([3], max_tokens=1, logits_processors=[look])
    call.cancel()
    assert running == [2]


def test_it_serves_while_the_main_thread_is_busy(worker):
    done = []
    thread = threading.Thread(target=lambda: done.append(worker.complete([1], max_new_tokens=2)))
    thread.start()
    while thread.is_alive():
        sum(range(1000))
    assert done[0].completion_tokens == 2


def test_abort_ends_all_samples_of_all_calls_with_the_id_and_no_other(endless):
    twins = [endless.start([1, 2], id="twin", n=3, **ENDLESS) for _ in range(2)]
    other = endless.start([1, 2], id="other", max_new_tokens=None)
    wait_until(lambda: endless.llm.stats().running == 7)
    assert endless.ask("Abort", request_id="twin").success
    for call in twins:
        with fails_with("ABORTED"):
            list(call)
    wait_until(lambda: endless.llm.stats().running == 1)
    assert endless.ask("Abort", request_id="twin").success
    assert endless.ask("Abort", request_id="never seen").success
    assert endless.complete([1, 2], id="twin").completion_tokens == 8
    assert not other.done()
    other.cancel()
    assert_idle(endless.llm)


def test_a_closed_connection_ends_its_requests(endless):
    call = endless.start([1, 2], max_new_tokens=None, n=2)
    call.initial_metadata()
    endless.channel.close()
    assert_idle(endless.llm)


def test_overload_is_resource_exhausted(connect, make_llm, protocol):
    worker = connect(make_llm(max_running=2, max_waiting=2), protocol)
    with held(worker.llm):
        accepted = [worker.start([1, 2]) for _ in range(3)]
        for call in accepted:
            call.initial_metadata()
        with fails_with("RESOURCE_EXHAUSTED", "max_waiting"):
            worker.complete([1, 2])
    assert [len(completions(call)) for call in accepted] == [1, 1, 1]
    with fails_with("RESOURCE_EXHAUSTED", "larger than max"):
        worker.complete([1], regex="a" * (17 << 20))


def test_the_throttle_holds_few_waiters_and_lets_them_leave(connect, tiny_llm):
    worker = connect(tiny_llm, requests_per_second=0.001)
    worker.complete([1])
    waiting = worker.start([1], id="second")
    wait_until(lambda: worker.load().num_waiting_reqs == 1)
    with fails_with("RESOURCE_EXHAUSTED", "requests_per_second=0.001"):
        worker.complete([1])
    with fails_with("INVALID_ARGUMENT"):
        worker.complete([])
    assert tiny_llm.sync.generate([1], max_tokens=1).usage.completion_tokens == 1
    worker.ask("Abort", request_id="second")
    with fails_with("ABORTED"):
        list(waiting)


def test_throttled_callers_all_get_their_turn(connect, tiny_llm):
    worker = connect(tiny_llm, requests_per_second=4.5)
    started = [worker.start([1], max_new_tokens=1) for _ in range(6)]
    assert [len(completions(call)) for call in started] == [1] * 6


def test_a_client_that_stops_reading_is_dropped_and_stalls_nobody(
    connect, make_llm, endless_folder, monkeypatch
):
    monkeypatch.setattr(calls, "STALL_SECONDS", 0.3)
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    worker = connect(make_llm(endless_folder), client_options=small_window)
    stalled = worker.start([1], return_logprob=True, top_logprobs_num=250, n=4, **ENDLESS)
    next(stalled)
    assert worker.complete([1, 2]).completion_tokens == 8
    assert_idle(worker.llm)
    with fails_with("DEADLINE_EXCEEDED", "read nothing"):
        list(stalled)


def test_stop_drains_refuses_newcomers_and_frees_the_port(worker):
    stopper = threading.Thread(target=worker.server.stop, args=(60,))
    with held(worker.llm):
        call = worker.start([1, 2])
        call.initial_metadata()
        stopper.start()
        wait_until(lambda: not worker.ask("HealthCheck").healthy)
        with fails_with("UNAVAILABLE", "stopping"):
            worker.complete([1, 2])
        assert not worker.server.wait(0)
    assert completions(call)[0].completion_tokens == 8
    stopper.join()
    worker.server.stop()
    assert worker.server.wait() and "stopped" in repr(worker.server)
    with worker.llm.serve_grpc(worker.port) as again:
        assert again.url == f"grpc://127.0.0.1:{worker.port}"


def test_closing_the_llm_stops_its_servers_and_fails_their_requests(endless):
    folder = Path(endless.ask("GetModelInfo").tokenizer_path)
    second = endless.llm.serve_grpc(0)
    call = endless.start([1, 2], **ENDLESS)
    next(call)
    endless.llm.close()
    with fails_with("UNAVAILABLE"):
        list(call)
    assert not (endless.server.running or second.running or folder.exists())
    with pytest.raises(EngineClosedError):
        endless.llm.serve_grpc(0)


def test_the_handle_keeps_the_llm_alive_and_the_thread_does_not(tiny_folder):
    llm = LLM(tiny_folder)
    server, alive = llm.serve_grpc(0), weakref.ref(llm)
    client = Client(server.port)
    del llm
    gc.collect()
    assert client.complete([1]).completion_tokens == 8
    del server
    gc.collect()
    assert alive() is None
    socket.create_server(("127.0.0.1", client.port)).close()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_port_in_use_is_an_error(sglang, host):
    with pytest.raises(OSError, match=f"{sglang.port}: the port is in use"):
        sglang.llm.serve_grpc(sglang.port, host=host)
    assert sglang.complete([1]).completion_tokens == 8


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"port": 70_000}, "port"),
        ({"port": "50051"}, "port"),
        ({"host": "unix:worker.sock"}, "host"),
        ({"host": ""}, "host"),
        ({"protocol": "vllm"}, "'sglang' or 'tokenspeed'"),
        ({"role": "both"}, "role"),
        ({"served_name": ""}, "served_name"),
        ({"served_name": "my-GPT-OSS"}, "Harmony"),
        ({"requests_per_second": 0}, "requests_per_second"),
        ({"credentials": b"secret"}, "ServerCredentials.*not <class 'bytes'>"),
        ({"prefill_hosts": ["127.0.0.1"]}, "role='decode'"),
        ({"role": "decode", "prefill_hosts": "127.0.0.1"}, "a list"),
        ({"role": "decode", "prefill_hosts": ["grpc://127.0.0.1:1"]}, "prefill_hosts"),
    ],
)
def test_bad_settings_are_named(tiny_llm, settings, text):
    with pytest.raises(InvalidRequestError, match=text):
        tiny_llm.serve_grpc(**{"port": 0, **settings})


def test_only_loopback_counts_as_private():
    def exposed(host):
        return config.WorkerConfig(host, 0, "sglang", None, "name", None, None, None).exposed

    assert not any(map(exposed, ["127.0.0.1", "127.0.0.2", "::1", "localhost"]))
    assert all(map(exposed, ["0.0.0.0", "::", "192.0.2.1", "worker.example"]))


def test_an_exposed_worker_warns_unless_it_has_tls(tiny_llm, tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr(config.WorkerConfig, "exposed", True)
    with pytest.warns(UserWarning, match="without credentials"):
        tiny_llm.serve_grpc(0).stop()
    key, certificate = (path.read_bytes() for path in make_certificate(tmp_path))
    credentials = grpc.ssl_server_credentials([(key, certificate)])
    with tiny_llm.serve_grpc(0, credentials=credentials) as server:
        assert server.url.startswith("grpcs://")
        trusting = Client(server.port, credentials=grpc.ssl_channel_credentials(certificate))
        assert trusting.complete([1]).completion_tokens == 8
        with fails_with("UNAVAILABLE"):
            Client(server.port).complete([1])
    assert not [warning for warning in recwarn if "credentials" in str(warning.message)]


def test_without_the_extra_it_says_what_to_install(tiny_llm, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"pip install '\.\[grpc\]'"):
        tiny_llm.serve_grpc(0)


def test_the_package_and_its_command_import_neither_grpc_nor_torch():
    code = "import sys, inproc_llm.cli; assert not {'grpc', 'torch'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
