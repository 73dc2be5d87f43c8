"""What the two completion endpoints share: how a reply is delivered, and a chunk's frame."""

from __future__ import annotations

from collections import defaultdict

from ..openai_shapes import usage_of
from ..results import Reply
from .errors import Failure
from .fields import Json, take_flag, take_include_usage
from .logprobs import LogprobFollower


class Delivery:
    """The fields that say how a completion is sent."""

    def __init__(self, fields: Json) -> None:
        self.stream = take_flag(fields, "stream")
        self.include_usage = take_include_usage(fields)
        self.return_token_ids = take_flag(fields, "return_token_ids")


class ChunkWriter:
    """The base of both endpoints' `Writer`s."""

    def __init__(self, header: Json, delivery: Delivery, requests: int = 1) -> None:
        self._header = header
        self._delivery = delivery
        self._requests = requests
        self._replies: list[Reply] = []
        self._followers: defaultdict[int, LogprobFollower] = defaultdict(LogprobFollower)

    def fail(self, failure: Failure) -> list[Json]:
        return [failure.body]

    def _chunk(self, index: int, **choice: object) -> Json:
        blank = {"index": index, "finish_reason": None, "logprobs": None}
        return {**self._header, "choices": [{**blank, **choice}]}

    def _ids(self, **ids: list[int]) -> Json:
        return ids if self._delivery.return_token_ids else {}

    def _after(self, reply: Reply) -> list[Json]:
        """Note a request's end. After the last one comes the usage, if it was asked for."""
        self._replies.append(reply)
        self._followers.clear()
        if len(self._replies) < self._requests or not self._delivery.include_usage:
            return []
        return [{**self._header, "choices": [], "usage": usage_of(self._replies)}]
