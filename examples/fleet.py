"""Two workers behind one OpenAI endpoint: `python examples/fleet.py [MODEL]`.

One worker is this process's own LLM, as in a notebook. The other is started as from a shell.
Needs the `grpc` extra, `smg` and `openai`.
"""

import argparse
import contextlib
import socket
import subprocess
import sys
import time

import openai

from inproc_llm import LLM

NAME = "assistant"
COUNTRIES = ("France", "Japan", "Egypt", "Peru")


@contextlib.contextmanager
def started(*arguments: str, **options):
    with subprocess.Popen([sys.executable, "-m", *arguments], text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def wait_until_ready(client: openai.OpenAI, router: subprocess.Popen, workers: int) -> None:
    while router.poll() is None:
        with contextlib.suppress(openai.APIError):
            known = client.get("../workers", cast_to=object)["workers"]
            has_tokenizer = client.get("tokenizers", cast_to=object)["tokenizers"]
            if has_tokenizer and sum(worker["is_healthy"] for worker in known) == workers:
                return
        time.sleep(0.2)
    sys.exit("The router did not start.")


def main(model: str) -> None:
    with contextlib.ExitStack() as stack:
        serve = ["inproc_llm", "serve", model, "--port", "0", "--served-name", NAME]
        other = stack.enter_context(started(*serve, stdout=subprocess.PIPE))
        llm = stack.enter_context(LLM(model))
        server = llm.serve_grpc(0, served_name=NAME)
        # Once it has loaded, it prints "Serving MODEL at URL".
        announcement = other.stdout.readline() or sys.exit("The second worker did not start.")
        urls = [server.url, announcement.split()[-1]]

        port = free_port()
        launch = ["smg.cli", "launch", "--host", "127.0.0.1", "--port", port, "--log-level", "warn"]
        launch += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        # The default policy would keep these like prompts on the worker that has their prefix.
        launch += ["--policy", "round_robin", "--worker-urls", *urls]
        router = stack.enter_context(started(*launch))
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused")
        wait_until_ready(client, router, len(urls))

        for country in COUNTRIES:
            before = llm.stats().generated_tokens
            messages = [{"role": "user", "content": f"What is the capital of {country}?"}]
            reply = client.chat.completions.create(model=NAME, messages=messages, max_tokens=20)
            where = "this process" if llm.stats().generated_tokens > before else "the other worker"
            print(f"From {where}: {reply.choices[0].message.content}")
        print("Called directly:", llm.sync.chat("Name a colour.", max_tokens=20).text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    main(parser.parse_args().model)
