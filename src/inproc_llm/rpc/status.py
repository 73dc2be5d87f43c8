"""The worker's health, load and settings, as the router and `grpc.health.v1` ask for them."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import time
from concurrent.futures import Future
from datetime import UTC, datetime
from typing import Any

import grpc
from grpc_health.v1 import health_pb2

from ..engine.limits import PAGE_SIZE
from ..errors import EngineClosedError, InvalidRequestError
from ..frontend.runtime import Runtime
from .calls import Calls, send
from .config import WorkerConfig
from .disagg.base import DisaggRole
from .health import stuck_because
from .protocols import CallError, Protocol

_ENGINE = "inproc-llm"
_WATCH_SECONDS = 0.25
_STEP_WAIT_SECONDS = 0.25


class Status:
    """Answers health, load and server info calls, without waiting for a long engine step."""

    def __init__(
        self,
        runtime: Runtime,
        config: WorkerConfig,
        protocol: Protocol,
        calls: Calls,
        role: DisaggRole | None,
    ) -> None:
        self._runtime = runtime
        self._engine = runtime.engine
        self._config = config
        self._protocol = protocol
        self._calls = calls
        self._role = role
        self._started = datetime.now(UTC)
        self._last_count = (time.monotonic(), self._engine.stats().generated_tokens)
        self._throughput = 0.0
        self._counting: Future[int] | None = None
        self._waiting_tokens = 0

    def problem(self) -> str | None:
        """Why the worker should get no requests; None while it is healthy, however busy."""
        try:
            self._engine.check_open()
        except EngineClosedError as error:
            return str(error)
        if self._calls.draining:
            return "The worker is stopping."
        if self._engine.asleep:
            return "The engine is asleep."
        return stuck_because(self._engine)

    async def health_check(self, request: Any, context: Any) -> Any:
        problem = self.problem()
        return self._protocol.build("HealthCheckResponse", healthy=not problem, message=problem)

    async def check(self, request: Any, context: Any) -> Any:
        response = self._serving_status(request.service)
        if response.status == response.SERVICE_UNKNOWN:
            raise CallError(grpc.StatusCode.NOT_FOUND, f"Unknown service {request.service!r}.")
        return response

    async def watch(self, request: Any, context: Any) -> None:
        last = None
        while True:
            stopping = self._calls.draining
            if (response := self._serving_status(request.service)) != last:
                await send(context, last := response)
            if stopping:
                return
            await asyncio.sleep(_WATCH_SECONDS)

    async def server_info(self, request: Any, context: Any) -> Any:
        sizes, config = self._engine.sizes, self._config
        capacity = sizes.max_pages * PAGE_SIZE
        return self._protocol.build(
            "GetServerInfoResponse",
            server_args={
                "served_model_name": config.served_name,
                "context_length": sizes.step.max_model_len,
                "max_running_requests": sizes.step.max_num_seqs,
                "max_total_tokens": capacity,
                "page_size": PAGE_SIZE,
                "disaggregation_mode": config.role or "null",
                # Otherwise the router adds free text, for reasoning, to a forced call's grammar.
                "constrained_decoding_start": "after_reasoning",
            },
            scheduler_info={
                **dataclasses.asdict(self._engine.stats()),
                "open_transfers": self._role.transfers if self._role else 0,
                "transfer_bytes": self._role.held_bytes if self._role else 0,
            },
            active_requests=self._calls.count,
            is_paused=self._engine.asleep,
            start_time=self._started,
            uptime_seconds=(datetime.now(UTC) - self._started).total_seconds(),
            max_total_num_tokens=capacity,
            server_type="grpc",
            sglang_version=_ENGINE,
            tokenspeed_version=_ENGINE,
        )

    async def loads(self, request: Any, context: Any) -> Any:
        if request.dp_rank:
            raise InvalidRequestError(f"dp_rank is {request.dp_rank}, but there is only rank 0.")
        await self._count_waiting_tokens()
        stats, max_running = self._engine.stats(), self._engine.sizes.step.max_num_seqs
        usage = stats.kv_tokens_used / stats.kv_tokens_capacity
        self._measure_throughput(stats.generated_tokens)
        # A call that waits for the throttle or for its peer is not yet in the engine.
        total = max(stats.running + stats.waiting, self._calls.count)
        waiting = total - stats.running
        load = self._protocol.build(
            "SchedulerLoad",
            num_running_reqs=stats.running,
            num_waiting_reqs=waiting,
            num_total_reqs=total,
            num_waiting_uncached_tokens=min(self._waiting_tokens, 2**31 - 1),
            num_used_tokens=stats.kv_tokens_used,
            max_total_num_tokens=stats.kv_tokens_capacity,
            max_running_requests=max_running,
            token_usage=usage,
            active_token_usage=usage,
            utilization=stats.running / max_running,
            gen_throughput=self._throughput,
            cache_hit_rate=stats.cached_tokens / max(stats.prompt_tokens, 1),
            queues={"waiting": waiting},
            disaggregation=self._role.metrics() if self._role else None,
            speculative={"accept_rate": stats.accepted_tokens / max(stats.drafted_tokens, 1)},
        )
        return self._protocol.build(
            "GetLoadsResponse",
            timestamp=datetime.now(UTC).isoformat(),
            version=_ENGINE,
            dp_rank_count=1,
            loads=[load],
            aggregate={
                "total_running_reqs": stats.running,
                "total_waiting_reqs": waiting,
                "total_reqs": total,
                "avg_token_usage": usage,
                "avg_throughput": self._throughput,
                "avg_utilization": load.utilization,
            },
        )

    def _serving_status(self, service: str) -> Any:
        response = health_pb2.HealthCheckResponse
        if service not in ("", self._protocol.service.full_name):
            return response(status=response.SERVICE_UNKNOWN)
        return response(status=response.NOT_SERVING if self.problem() else response.SERVING)

    def _measure_throughput(self, generated: int) -> None:
        """The rate since the last poll that is at least a second old."""
        now, (then, before) = time.monotonic(), self._last_count
        if now - then >= 1:
            self._throughput = (generated - before) / (now - then)
            self._last_count = (now, generated)

    async def _count_waiting_tokens(self) -> None:
        """Ask the engine thread how many tokens are queued. In a long step, keep the last count."""
        if self._counting is None or self._counting.done():
            self._counting = self._engine.count_waiting_tokens()
            self._counting.add_done_callback(self._keep_count)
            with contextlib.suppress(TimeoutError):
                counted = asyncio.shield(asyncio.wrap_future(self._counting))
                await asyncio.wait_for(counted, _STEP_WAIT_SECONDS)

    def _keep_count(self, counting: Future[int]) -> None:
        if not counting.cancelled() and counting.exception() is None:
            self._waiting_tokens = counting.result()
