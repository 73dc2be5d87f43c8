"""The real router, and workers in processes of their own, all on loopback."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request

import openai

from tests.chat.real_assets import o200k_directory
from tests.rpc.client import Client

MODEL = "served"
# The router drops the logprob of a byte that is no text, as most of a random model's are.
LETTERS = {"regex": "[a-z]{20}"}
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def make_certificate(folder):
    """The paths of a key, and of a self-signed certificate for 127.0.0.1."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=worker -days 1"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *names], check=True, capture_output=True)
    return key, certificate


@contextlib.contextmanager
def refusing_port():
    """A port that is ours, and at which nothing listens."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def worker_processes(model, *flags_of_each, protocol="sglang", threads=1):
    """Runs `inproc-llm serve` for each string of flags. Each client has its `.process`."""
    command = [sys.executable, "-m", "inproc_llm", "serve", model, "--port", 0]
    command += ["--served-name", MODEL, "--protocol", protocol]
    with contextlib.ExitStack() as stack:
        # A worker that is killed cannot remove its own files.
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        options = {"stdout": subprocess.PIPE, "env": os.environ | {"TMPDIR": scratch}}
        options["env"]["OMP_NUM_THREADS"] = str(threads)
        processes = [
            stack.enter_context(running([*command, *flags.split()], **options))
            for flags in flags_of_each
        ]
        clients = []
        for process in processes:
            line = process.stdout.readline()
            assert line.startswith("Serving"), "the worker did not start"
            clients.append(Client(int(line.rpartition(":")[2]), protocol))
            clients[-1].process = process
            stack.callback(clients[-1].channel.close)
        yield clients


class Router:
    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key="none",
            max_retries=0,
            timeout=240,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def chat(self, messages, **options):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return self.openai.chat.completions.create(model=MODEL, messages=messages, **options)

    def http(self, path, body=None):
        with self._open(path, body) as response:
            return json.load(response)

    def counts(self, ids, tokens, stream):
        """Generates so many greedy tokens, and yields how many there are as the news comes."""
        sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body = {"model": MODEL, "input_ids": ids, "sampling_params": sampling, "stream": stream}
        if not stream:
            yield self.http("/generate", body)[0]["meta_info"]["completion_tokens"]
            return
        with self._open("/generate", body) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))["meta_info"]["completion_tokens"]

    def _open(self, path, body):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"content-type": "application/json"}
        )
        return _direct.open(request, timeout=240)

    @contextlib.contextmanager
    def abandoned_chat(self, question, **options):
        """Sends a request, and on leaving hangs up without having read the answer."""
        body = {"model": MODEL, "messages": [{"role": "user", "content": question}], **options}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            headers = {"content-type": "application/json"}
            connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
            yield

    def ready(self, workers):
        try:
            self.http("/readiness")
            healthy = [w for w in self.http("/workers")["workers"] if w["is_healthy"]]
            return len(healthy) == workers and bool(self.http("/v1/tokenizers")["tokenizers"])
        except (OSError, http.client.HTTPException):
            return False


@contextlib.contextmanager
def router(workers=(), *flags, prefill=(), decode=(), encode=(), harmony=False):
    """`smg launch` over anything with a `.port`, once it is ready."""

    def url(worker):
        return f"grpc://127.0.0.1:{worker.port}"

    command = [sys.executable, "-m", "smg.cli", "launch"]
    command += ["--log-level", "warn", "--worker-startup-check-interval", 1, *flags]
    mode = "--epd-disaggregation" if encode else "--pd-disaggregation"
    command += ["--worker-urls", *map(url, workers)] if workers else [mode]
    for worker in encode:
        command += ["--encode", url(worker), worker.port]
    for worker in prefill:
        command += ["--prefill", url(worker), worker.port]
    for worker in decode:
        command += ["--decode", url(worker)]
    with refusing_port() as no_hub, tempfile.TemporaryDirectory() as scratch:
        with refusing_port() as port, refusing_port() as metrics_port:
            command += ["--host", "127.0.0.1", "--port", port]
            command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port]
        # The router would download a tokenizer that it cannot find, and Harmony's vocabulary.
        env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{no_hub}", "HF_HOME": scratch}
        env["TIKTOKEN_ENCODINGS_BASE"] = str(o200k_directory()) if harmony else scratch
        with running(command, env=env, stdout=sys.__stderr__) as process:
            found, deadline = Router(port), time.monotonic() + 120
            while not found.ready(len(workers) + len(prefill) + len(decode) + len(encode)):
                assert process.poll() is None and time.monotonic() < deadline, "no router"
                time.sleep(0.1)
            with found.openai:
                yield found
