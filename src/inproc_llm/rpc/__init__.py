"""Exports an engine as a gRPC worker for the Shepherd Model Gateway. gRPC is imported on use."""

from .handle import GrpcServer, serve

__all__ = ["GrpcServer", "serve"]
