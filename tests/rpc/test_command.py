"""`inproc-llm serve`, and the example that uses it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

from inproc_llm import DraftModel, cli
from tests.conftest import wait_until
from tests.rpc.client import fails_with
from tests.rpc.fleet import make_certificate, running, worker_processes


@pytest.fixture(autouse=True)
def leave_this_process_as_it_is(monkeypatch):
    monkeypatch.setattr(cli.signal, "signal", lambda number, handler: None)
    monkeypatch.setattr(cli.logging, "basicConfig", lambda **settings: None)


@pytest.mark.slow
def test_sigterm_drains_open_requests_and_exits_cleanly(endless_folder):
    with worker_processes(endless_folder, "--grace 600 --max-running 3") as (worker,):
        assert worker.load().max_running_requests == 3
        tokenizer_folder = Path(worker.ask("GetModelInfo").tokenizer_path)
        call = worker.start([1, 2], max_new_tokens=None, stream=True)
        next(call)
        worker.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not worker.ask("HealthCheck").healthy)
        with fails_with("UNAVAILABLE", "stopping"):
            worker.complete([1])
        assert worker.stats()["running"] == 1
        call.cancel()
        assert worker.process.wait(120) == 0
        assert not tokenizer_folder.exists()


@pytest.mark.slow
def test_the_fleet_example_gets_answers_from_both_workers():
    command = [sys.executable, Path(__file__).parents[2] / "examples" / "fleet.py"]
    env = os.environ | {"OMP_NUM_THREADS": "1", "no_proxy": "127.0.0.1"}
    with running(command, env=env, stdout=subprocess.PIPE, start_new_session=True) as example:
        try:
            output = example.stdout.read()
            assert example.wait() == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(example.pid, signal.SIGKILL)
    assert output.count("From this process") == output.count("From the other worker") == 2
    assert "Paris" in output and "Tokyo" in output and "Called directly" in output


def test_flags_reach_the_llm_and_its_server(monkeypatch, tmp_path):
    seen = {}

    class Recorder(contextlib.nullcontext):
        def __init__(self, model, **settings):
            super().__init__(self)
            seen.update(model=model, settings=settings)

        def serve_grpc(self, **worker):
            seen.update(worker=worker)
            raise KeyboardInterrupt

    monkeypatch.setattr(cli, "LLM", Recorder)
    key, certificate = make_certificate(tmp_path)
    flags = "--port 7 --role decode --prefill-hosts a b:2 --requests-per-second 0.5 --dtype float32"
    flags += " --max-running 3 --speculate small --graphs none --no-prefix-cache"
    flags += f" --max-loras 2 --lora-folders {tmp_path}"
    tls = ["--tls-key", str(key), "--tls-cert", str(certificate)]
    assert cli.main(["serve", "large", *flags.split(), *tls]) == 0
    assert seen["model"] == "large"
    assert seen["settings"] == {
        "dtype": "float32",
        "max_running": 3,
        "max_loras": 2,
        "speculate": DraftModel("small"),
        "graphs": None,
        "prefix_cache": False,
        "trust_remote_code": False,
    }
    assert isinstance(seen["worker"].pop("credentials")[0], grpc.ServerCredentials)
    assert seen["worker"] == {
        "host": "127.0.0.1",
        "port": 7,
        "protocol": "sglang",
        "role": "decode",
        "served_name": None,
        "requests_per_second": 0.5,
        "prefill_hosts": ["a", "b:2"],
        "reasoning_parser": None,
        "lora_folders": [str(tmp_path)],
        "encode_hosts": None,
    }


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ("--port 70000", "port"),
        ("--grace -1", "--grace"),
        ("--prefill-hosts a", "role='decode'"),
        ("--role encode", "protocol='tokenspeed'"),
        ("--max-running 0", "max_running"),
        (f"--tls-key {__file__}", "--tls-cert"),
    ],
)
def test_a_bad_flag_is_one_line_that_names_it(tiny_folder, capsys, flags, text):
    assert cli.main(["serve", str(tiny_folder), *flags.split(" ", 1)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert text in line


def test_a_port_in_use_is_an_error(tiny_folder, capsys):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        assert cli.main(["serve", str(tiny_folder), "--port", str(holder.getsockname()[1])]) == 1
    assert "in use" in capsys.readouterr().err
