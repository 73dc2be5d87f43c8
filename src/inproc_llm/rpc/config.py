"""A worker's settings, checked before anything is started."""

from __future__ import annotations

import ipaddress
import re
from dataclasses import dataclass
from typing import Any

from ..errors import InvalidRequestError
from ..utils import checks

PROTOCOLS = ("sglang", "tokenspeed")
ROLES = ("prefill", "decode")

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
    prefill_hosts: frozenset[tuple[str, int | None]] | None
    """The hosts that decode may dial, each with its allowed port, or None for any port."""
    reasoning_parser: bool | None = None
    """Whether the router has a reasoning parser for this model, which its requests do not tell."""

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
) -> WorkerConfig:
    if protocol not in PROTOCOLS:
        raise checks.invalid("protocol", " or ".join(map(repr, PROTOCOLS)), protocol)
    if role is not None and role not in ROLES:
        raise checks.invalid("role", "None, 'prefill' or 'decode'", role)
    if not isinstance(served_name, str) or not served_name.strip():
        raise checks.invalid("served_name", "a name", served_name)
    if requests_per_second is not None:
        requests_per_second = checks.positive("requests_per_second", requests_per_second)
    if prefill_hosts is not None:
        if role != "decode":
            raise InvalidRequestError("prefill_hosts has no effect unless role='decode'.")
        prefill_hosts = frozenset(map(_peer, checks.items("prefill_hosts", prefill_hosts)))
    if reasoning_parser is not None:
        reasoning_parser = checks.flag("reasoning_parser", reasoning_parser)
    elif any(word in served_name.lower() for word in _PARSED_NAMES):
        reasoning_parser = True
    return WorkerConfig(
        host=plain_host("host", host),
        port=checks.integer("port", port, 0, 65_535),
        protocol=protocol,
        role=role,
        served_name=served_name,
        requests_per_second=requests_per_second,
        credentials=credentials,
        prefill_hosts=prefill_hosts,
        reasoning_parser=reasoning_parser,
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


def _peer(entry: Any) -> tuple[str, int | None]:
    name = "Each of prefill_hosts"
    if isinstance(entry, str) and (match := re.fullmatch(r"(\[.*\]|[^:]*):(\d{1,5})", entry)):
        return plain_host(name, match[1]), checks.integer("A port", int(match[2]), 1, 65_535)
    return plain_host(name, entry), None
