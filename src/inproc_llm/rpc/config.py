"""A worker's settings, checked before anything is started."""

from __future__ import annotations

import ipaddress
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

from ..errors import InvalidRequestError
from ..utils import checks

PROTOCOLS = ("sglang", "tokenspeed")
ROLES = ("prefill", "decode", "encode")

Hosts: TypeAlias = frozenset[tuple[str, int | None]]
"""The hosts that a worker may dial, each with its allowed port, or None for any port."""

# The router picks a reasoning parser by itself for a name that holds one of these.
_PARSED_NAMES = ("qwen", "gemma-4", "gemma4", "glm45", "glm47")
_HOST_NAME = re.compile(r"[a-z0-9_]([a-z0-9_.-]{0,251}[a-z0-9_])?")


@dataclass(frozen=True)
class WorkerConfig:
    host: str
    port: int
    protocol: str
    role: str | None
    served_name: str
    requests_per_second: float | None
    credentials: Any
    prefill_hosts: Hosts | None
    reasoning_parser: bool | None = None
    """Whether the router has a reasoning parser for this model, which its requests do not tell."""
    lora: str | Literal[False] | None = None
    """The adapter for the requests that name none, as the option `lora`."""
    lora_folders: tuple[Path, ...] = ()
    """The real paths of the folders from which a remote caller may load adapters."""
    encode_hosts: Hosts | None = None

    @property
    def exposed(self) -> bool:
        try:
            return not ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host != "localhost"


def parse_config(
    *,
    host: Any,
    port: Any,
    protocol: Any,
    role: Any,
    served_name: Any,
    requests_per_second: Any,
    credentials: Any,
    prefill_hosts: Any,
    reasoning_parser: Any = None,
    lora: Any = None,
    lora_folders: Any = None,
    encode_hosts: Any = None,
) -> WorkerConfig:
    if protocol not in PROTOCOLS:
        raise checks.invalid("protocol", " or ".join(map(repr, PROTOCOLS)), protocol)
    if role is not None and role not in ROLES:
        raise checks.invalid("role", "None, 'prefill', 'decode' or 'encode'", role)
    if protocol != "tokenspeed" and (role == "encode" or encode_hosts is not None):
        what = "role='encode'" if role == "encode" else "encode_hosts"
        raise InvalidRequestError(
            f"{what} needs protocol='tokenspeed', the only one with encode workers."
        )
    if not isinstance(served_name, str) or not served_name.strip():
        raise checks.invalid("served_name", "a name", served_name)
    if requests_per_second is not None:
        requests_per_second = checks.positive("requests_per_second", requests_per_second)
    if reasoning_parser is not None:
        reasoning_parser = checks.flag("reasoning_parser", reasoning_parser)
    elif any(word in served_name.lower() for word in _PARSED_NAMES):
        reasoning_parser = True
    if not (lora is None or lora is False or isinstance(lora, str)):
        raise checks.invalid("lora", "the name of a loaded adapter, or False", lora)
    if isinstance(lora_folders, str | os.PathLike):
        lora_folders = [lora_folders]
    folders = () if lora_folders is None else checks.items("lora_folders", lora_folders)
    if folders and protocol != "sglang":
        raise InvalidRequestError("lora_folders has no effect unless protocol='sglang'.")
    return WorkerConfig(
        host=plain_host("host", host),
        port=checks.integer("port", port, 0, 65_535),
        protocol=protocol,
        role=role,
        served_name=served_name,
        requests_per_second=requests_per_second,
        credentials=credentials,
        prefill_hosts=_hosts("prefill_hosts", prefill_hosts, role, "decode"),
        reasoning_parser=reasoning_parser,
        lora=lora,
        lora_folders=tuple(map(_folder, folders)),
        encode_hosts=_hosts("encode_hosts", encode_hosts, role, "prefill"),
    )


def plain_host(name: str, value: Any) -> str:
    """Normalise a host name or an IP address. Anything else, such as a URI scheme, is refused."""
    if isinstance(value, str):
        try:
            return str(ipaddress.ip_address(value.removeprefix("[").removesuffix("]")))
        except ValueError:
            if _HOST_NAME.fullmatch(value.lower()):
                return value.lower()
    raise checks.invalid(name, "a host name or an IP address", value)


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _folder(entry: Any) -> Path:
    # An empty string, as from an unset shell variable, would allow the working folder.
    path = os.path.expanduser(entry) if isinstance(entry, str | os.PathLike) else ""
    if not os.path.isdir(path):
        raise checks.invalid("Each of lora_folders", "a folder", entry)
    return Path(path).resolve()


def _hosts(name: str, given: Any, role: Any, dialling_role: str) -> Hosts | None:
    if given is None:
        return None
    if role != dialling_role:
        raise InvalidRequestError(f"{name} has no effect unless role={dialling_role!r}.")
    return frozenset(_peer(f"Each of {name}", entry) for entry in checks.items(name, given))


def _peer(name: str, entry: Any) -> tuple[str, int | None]:
    if isinstance(entry, str) and (match := re.fullmatch(r"(\[.*\]|[^:]*):(\d{1,5})", entry)):
        return plain_host(name, match[1]), checks.integer("A port", int(match[2]), 1, 65_535)
    return plain_host(name, entry), None
