"""`inproc-llm serve MODEL`: runs a gRPC worker from a shell."""

from __future__ import annotations

import argparse
import json
import logging
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .errors import InvalidRequestError, LLMError
from .llm import LLM
from .rpc.config import PROTOCOLS, ROLES, parse_config
from .rpc.handle import require_extra
from .settings import DraftModel, LLMSettings
from .utils import checks

_COUNTS = (
    "max_context",
    "kv_cache_tokens",
    "max_running",
    "max_waiting",
    "max_batch_tokens",
    "draft_tokens",
    "max_loras",
    "seed",
)
_TEXTS = (
    "device",
    "device_map",
    "dtype",
    "quantize",
    "backend",
    "revision",
    "gguf_file",
    "tokenizer",
)
_WORKER = (
    "host",
    "port",
    "protocol",
    "role",
    "requests_per_second",
    "prefill_hosts",
    "reasoning_parser",
    "lora_folders",
    "encode_hosts",
)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    # SIGTERM and SIGINT now both interrupt loading or serving. A second signal cuts draining short.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _serve(arguments)
    except KeyboardInterrupt:
        pass
    except (LLMError, OSError, ModuleNotFoundError) as error:
        print(f"inproc-llm: {error}", file=sys.stderr)
        return 1
    return 0


def _serve(arguments: argparse.Namespace) -> None:
    require_extra()
    worker = {name: getattr(arguments, name) for name in _WORKER}
    worker["credentials"] = _credentials(arguments)
    # Loading may take minutes, so the other arguments are checked first.
    parse_config(served_name=arguments.served_name or arguments.model, **worker)
    checks.number("--grace", arguments.grace, 0)
    with LLM(arguments.model, **_settings(arguments)) as llm:
        server = llm.serve_grpc(served_name=arguments.served_name, **worker)
        try:
            print(f"Serving {arguments.model} at {server.url}", flush=True)
            server.wait()
        finally:
            server.stop(arguments.grace)


def _settings(arguments: argparse.Namespace) -> dict[str, Any]:
    names = LLMSettings.__optional_keys__
    given = {k: v for k, v in vars(arguments).items() if k in names and v is not None}
    if given.get("speculate", "auto") not in ("auto", "none"):
        given["speculate"] = DraftModel(given["speculate"])
    return given | {name: None for name in ("speculate", "graphs") if given.get(name) == "none"}


def _credentials(arguments: argparse.Namespace) -> Any:
    import grpc

    paths = (arguments.tls_key, arguments.tls_cert, arguments.tls_ca)
    if not any(paths):
        return None
    key, certificate, roots = (None if path is None else path.read_bytes() for path in paths)
    if key is None or certificate is None:
        raise InvalidRequestError("TLS needs both --tls-key and --tls-cert.")
    return (
        grpc.ssl_server_credentials([(key, certificate)], roots, roots is not None),
        grpc.ssl_channel_credentials(roots, key, certificate),
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="inproc-llm")
    serve = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "serve", help="run a gRPC worker for an SMG router, until SIGTERM or Ctrl-C"
    )
    serve.add_argument("model", help="a hub id, a folder or a GGUF file")

    add = serve.add_argument_group("worker").add_argument
    add("--port", type=int, default=50051, help="0 picks a free one (default: %(default)s)")
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--protocol", choices=PROTOCOLS, default="sglang", help="default: %(default)s")
    add("--role", choices=ROLES, help="one half of a prefill/decode pair, or its image encoder")
    add("--served-name", metavar="NAME", help="the model id that clients ask for")
    add("--requests-per-second", type=float, metavar="RATE")
    add("--prefill-hosts", nargs="+", metavar="HOST[:PORT]", help="all that decode may dial")
    add("--encode-hosts", nargs="+", metavar="HOST[:PORT]", help="all that prefill may dial")
    add("--reasoning-parser", action=argparse.BooleanOptionalAction, help="the router has one")
    add("--lora-folders", nargs="+", metavar="FOLDER", help="where callers may load adapters from")
    add("--grace", type=float, default=30, metavar="SECONDS", help="for open requests at the end")
    add("--tls-key", type=Path, metavar="PEM")
    add("--tls-cert", type=Path, metavar="PEM")
    add("--tls-ca", type=Path, metavar="PEM", help="peers must show a certificate that it signed")

    add = serve.add_argument_group("engine", "As the settings of LLM.").add_argument
    for name in _TEXTS:
        add(f"--{name.replace('_', '-')}")
    for name in _COUNTS:
        add(f"--{name.replace('_', '-')}", type=int, metavar="N")
    add("--speculate", metavar="auto|none|MODEL")
    add("--graphs", choices=("lazy", "load", "none"))
    add("--chat-template", type=Path, metavar="FILE")
    add("--chat-format")
    add("--mm-processor-kwargs", type=json.loads, metavar="JSON")
    add("--prefix-cache", action=argparse.BooleanOptionalAction)
    add("--trust-remote-code", action="store_true")
    return parser
