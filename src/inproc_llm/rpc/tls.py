"""A worker's credentials: for its own port, and for dialling those that it fetches from."""

from __future__ import annotations

import grpc

from ..utils import checks
from .config import WorkerConfig


def split_credentials(
    config: WorkerConfig,
) -> tuple[grpc.ServerCredentials | None, grpc.ChannelCredentials | None]:
    """A worker that listens with TLS dials with it too, by default trusting the system's roots."""
    match config.credentials:
        case None:
            return None, None
        case grpc.ServerCredentials() as own:
            return own, grpc.ssl_channel_credentials()
        case (grpc.ServerCredentials() as own, grpc.ChannelCredentials() as dialling):
            return own, dialling
    wanted = "a grpc.ServerCredentials, or a pair of that and a grpc.ChannelCredentials"
    # Only the type, since the value may be a private key.
    raise checks.invalid("credentials", wanted, type(config.credentials))
