"""Runs the vision tower beside the steps, on its own thread, once for each image that needs it."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent import futures
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from dataclasses import dataclass, field

from torch import Tensor

from ..errors import InvalidRequestError, LLMError
from .scheduler.sequence import Sequence, SequenceGroup
from .types import PromptImage, Tower

# The tower stays busy, but does not fill memory with vectors for which the KV cache has no room.
_MOST_QUEUED = 4
# A prefix hit mostly ends a few rows before an image does, so the next question needs its vectors.
_IDLE_BYTES = 256 * 2**20
_NO_PIXELS = (
    "This prompt has to be run here, because its cache did not arrive or was preempted, but this "
    "worker was not given its images. Send the request again."
)

User = SequenceGroup | Future[Tensor]


class ImageNotCachedError(LLMError):
    """A request has neither pixels nor vectors for rows that are not in the KV cache."""


@dataclass(eq=False)
class _Job:
    key: Hashable
    cancelled: threading.Event = field(default_factory=threading.Event)
    users: set[User] = field(default_factory=set)
    vectors: Tensor | None = None


class ImageEncoder:
    """Its methods belong to the engine thread. Requests that show one image share its vectors."""

    def __init__(
        self, tower: Tower, hidden_size: int, keeps_idle: bool, wake: Callable[[], None]
    ) -> None:
        """Any thread may call `wake`, to have the engine thread call `collect`."""
        self.rules = tower.rules
        self.num_encoded = 0
        self.failures: list[tuple[SequenceGroup, LLMError]] = []
        """The requests that cannot get an image's vectors, for the caller to take and end."""
        self._tower, self._hidden_size = tower, hidden_size
        self._idle_bytes = _IDLE_BYTES if keeps_idle else 0
        self._wake = wake
        self._thread = ThreadPoolExecutor(1, "inproc-llm-vision")
        self._jobs: dict[Hashable, _Job] = {}
        self._unfinished: dict[Future[Tensor | LLMError], _Job] = {}
        self._idle: OrderedDict[Hashable, int] = OrderedDict()  # Bytes, least recently used first.
        self._used_by: dict[User, set[_Job]] = {}
        self._waiting: set[Sequence] = set()  # Until the next job ends, these need no second look.

    @property
    def is_busy(self) -> bool:
        return bool(self._unfinished)

    def must_wait(self, seq: Sequence, cached_tokens: Callable[[Sequence], int]) -> bool:
        """Whether it lacks vectors for the rows after its prefix hit. If so, they are asked for."""
        if seq in self._waiting:
            return True
        group, images = seq.group, seq.group.images
        assert images is not None
        for image in images.missing(cached_tokens(seq)):
            vectors = None
            if image.key not in self._jobs and image.inputs is None:
                self.failures.append((group, ImageNotCachedError(_NO_PIXELS)))
            elif image.key in self._jobs or len(self._unfinished) < _MOST_QUEUED:
                vectors = self._use(image, group).vectors
            if vectors is None:
                self._waiting.add(seq)
            else:
                images.vectors[image.key] = vectors
        return seq in self._waiting

    def is_waiting(self, seq: Sequence) -> bool:
        return seq in self._waiting

    def encode(self, image: PromptImage, future: Future[Tensor]) -> None:
        """For a caller who wants only the vectors. It must `release` the future once it is done."""
        if not future.done() and (vectors := self._use(image, future).vectors) is not None:
            _settle(future, vectors)

    def release(self, user: User) -> None:
        """A request has ended. What only it was waiting for is cancelled."""
        self._waiting = {seq for seq in self._waiting if seq.group is not user}
        for job in self._used_by.pop(user, ()):
            job.users.remove(user)
            if job.users or self._jobs.get(job.key) is not job:
                continue
            if job.vectors is None:
                self._cancel(job)
            else:
                self._idle[job.key] = job.vectors.nbytes
                self._trim_idle(self._idle_bytes)

    def collect(self) -> None:
        """Take in what the tower has finished."""
        for run in [run for run in self._unfinished if run.done()]:
            job, outcome = self._unfinished.pop(run), run.result()
            self._waiting.clear()
            if job.cancelled.is_set():
                continue
            if isinstance(outcome, Tensor):
                job.vectors = outcome
                self.num_encoded += 1
            else:
                del self._jobs[job.key]
            for user in job.users:
                if isinstance(user, Future):
                    _settle(user, outcome)
                elif isinstance(outcome, LLMError):
                    self.failures.append((user, copy.copy(outcome)))

    def forget_idle(self) -> None:
        self._trim_idle(0)

    def stop(self, error: LLMError) -> None:
        """Forget all vectors, and wait for the tower to be still. No request may be running.

        Waiting requests will ask again. Callers of `encode` get `error`.
        """
        for user in self._used_by:
            if isinstance(user, Future):
                _settle(user, error)
            elif user.images is not None:
                user.images.forget(job.key for job in self._used_by[user])
        for job in list(self._jobs.values()):
            self._cancel(job)
        self._used_by, self._idle = {}, OrderedDict()
        self._waiting.clear()
        futures.wait(self._unfinished)

    def unload(self, error: LLMError) -> None:
        """As `stop`, and give back the tower's memory."""
        self.stop(error)
        self._tower.unload()

    def close(self, error: LLMError) -> None:
        self.stop(error)
        self._thread.shutdown()

    def _use(self, image: PromptImage, user: User) -> _Job:
        job = self._jobs.get(image.key) or self._start(image)
        self._idle.pop(job.key, None)
        job.users.add(user)
        self._used_by.setdefault(user, set()).add(job)
        return job

    def _start(self, image: PromptImage) -> _Job:
        job = self._jobs[image.key] = _Job(image.key)
        shape, wake = (self.rules.levels, image.num_rows, self._hidden_size), self._wake
        run = self._thread.submit(_run_tower, self._tower, image, shape, job.cancelled)
        self._unfinished[run] = job
        run.add_done_callback(lambda _: wake())
        return job

    def _cancel(self, job: _Job) -> None:
        del self._jobs[job.key]
        job.cancelled.set()

    def _trim_idle(self, most_bytes: int) -> None:
        excess = sum(self._idle.values()) - most_bytes
        while excess > 0:
            key, size = self._idle.popitem(last=False)
            del self._jobs[key]
            excess -= size


def _run_tower(
    tower: Tower, image: PromptImage, shape: tuple[int, ...], cancelled: threading.Event
) -> Tensor | LLMError:
    """An error is returned as a copy, since its traceback would hold the tower's weights."""
    assert image.inputs is not None
    if cancelled.is_set():
        return LLMError("The image was not needed any more.")
    try:
        vectors = tower.encode(image.inputs(), cancelled.is_set)
    except LLMError as error:
        return copy.copy(error)
    except Exception as error:
        return LLMError(f"The vision tower failed on an image: {error!r}")
    if vectors.shape != shape:
        return InvalidRequestError(
            f"An image has {image.num_rows:,} placeholders in the prompt, but the vision tower "
            f"made {vectors.shape[1]:,} vectors of it."
        )
    return vectors


def _settle(future: Future[Tensor], outcome: Tensor | LLMError) -> None:
    with contextlib.suppress(InvalidStateError):  # Its caller may cancel it at any moment.
        if isinstance(outcome, Tensor):
            future.set_result(outcome)
        else:
            future.set_exception(copy.copy(outcome))
