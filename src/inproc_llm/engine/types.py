"""What callers send to the engine, and what comes back."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from ..options import SamplingParams
from ..protocols import Guide, StopWatcher

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class LoraNeeds:
    """What an adapter asks of one device's slots. `|` gives what serves both."""

    weights: int
    vectors: int
    rank: int
    layers: frozenset[int]

    def __or__(self, other: LoraNeeds) -> LoraNeeds:
        return LoraNeeds(
            max(self.weights, other.weights),
            max(self.vectors, other.vectors),
            max(self.rank, other.rank),
            self.layers | other.layers,
        )


class PackedLora(NamedTuple):
    """An adapter's share of one device, on the host, laid out as one slot of `LoraSlots`."""

    weights: Tensor
    vectors: Tensor
    table: Tensor
    dora: tuple[int, ...]
    """The entries whose gains are still DoRA's magnitudes."""
    needs: LoraNeeds


@dataclass(frozen=True, eq=False)
class Adapter:
    """One version of a LoRA adapter. Loading its name again makes another."""

    name: str
    digest: str
    """Of its weights and scales as the engine holds them. It is the same in any process."""
    packed: tuple[PackedLora, ...] = field(repr=False)
    tower_digest: str | None = None
    """Of what it changes in the vision tower, if anything. `packed` holds none of that."""


TwoWay = Literal["none", "sliding", "all"]


@dataclass(frozen=True)
class ImageRules:
    """How a family's decoder treats the rows of an image."""

    token_id: int
    """The placeholder, whose embedding a vector replaces."""
    levels: int = 1
    """The vectors of a row. Each after the first is added after one of the first layers."""
    has_grid: bool = False
    """Whether rotary positions have three parts, and follow an image's rows and columns."""
    two_way: TwoWay = "none"
    """The layers in which a placeholder also sees the later ones of its run."""


@dataclass(frozen=True, eq=False)
class PromptImage:
    """An image at its place in a prompt.

    With neither `inputs` nor `vectors`, its rows can come only from a cache.
    """

    digest: bytes
    """Equal for two images only if one tower gives them the same vectors."""
    spans: tuple[range, ...]
    """Its runs of placeholders, in order. Together they have a row for each vector."""
    grid: tuple[int, int] | None = None
    """The rows and columns of its placeholders, if the family's positions follow them."""
    inputs: Callable[[], Mapping[str, Tensor]] | None = field(default=None, repr=False)
    """Makes the tower's inputs, on the tower's thread. They are large, so none waits in a queue."""
    vectors: Tensor | None = field(default=None, repr=False)
    """What another engine's tower has made of it: `[levels, num_rows, hidden]`, on the host."""

    @property
    def num_rows(self) -> int:
        return sum(map(len, self.spans))

    @property
    def key(self) -> tuple[bytes, int, tuple[int, int] | None]:
        """What its vectors are known by. A digest from another process may omit the shape."""
        return self.digest, self.num_rows, self.grid


class Tower(Protocol):
    """What the engine needs of a model's vision tower."""

    @property
    def rules(self) -> ImageRules: ...

    def check_adapter(self, adapter: Adapter | None) -> None:
        """Refuse images for a request whose adapter needs another tower."""

    def encode(self, inputs: Mapping[str, Tensor], is_cancelled: Callable[[], bool]) -> Tensor:
        """One image's vectors, `[levels, num_rows, hidden]`, on the host.

        The first call loads the weights. It asks `is_cancelled` between layers, and then raises
        `concurrent.futures.CancelledError`.
        """

    def unload(self) -> None:
        """Give back the device's memory until the next image. No `encode` may be running."""


@dataclass(frozen=True)
class EngineRequest:
    """One request, with checked ids and options. The engine makes `sampling.n` samples of it."""

    prompt: list[int]
    sampling: SamplingParams
    end_token_ids: frozenset[int] = frozenset()
    new_guide: Callable[[], Guide] | None = None
    new_stop_watcher: Callable[[], StopWatcher] | None = None
    stream: bool = False
    """Report tokens as they come, not only when a sample ends."""
    input_index: int = 0
    """The request's place in its batch, which is hashed into the seed."""
    default_seed: int | None = None
    """The seed to use if `sampling` has none. Without either, a random one is drawn."""
    inspect_from: int = 0
    """The first position whose hidden states, and whose prediction of the prompt, are wanted.

    What lies before it may come from the prefix cache.
    """
    exports_cache: bool = False
    """Hand over the prompt's cache in `FinishInfo`. `max_tokens` must be 1."""
    remote_prefill: RemotePrefill | None = None
    """The prompt's cache and first tokens, from another engine."""
    adapter: Adapter | None = None
    images: tuple[PromptImage, ...] = ()
    """In the prompt's order. A placeholder id outside their spans is a token like any other."""


class RawLogprob(NamedTuple):
    """A token first, then the likeliest tokens at its position."""

    token_ids: list[int]
    logprobs: list[float]


@dataclass(slots=True)
class PackedLogprobs:
    """The `RawLogprob` of each of some positions, end to end in two arrays.

    The engine thread appends to them without making an object for each token.
    """

    width: int
    """The entries of one position: its token, and the alternatives."""
    token_ids: array[int] = field(default_factory=lambda: array("i"))
    logprobs: array[float] = field(default_factory=lambda: array("f"))

    def __len__(self) -> int:
        return len(self.logprobs) // self.width

    def __iter__(self) -> Iterator[RawLogprob]:
        for start in range(0, len(self.logprobs), self.width):
            end = start + self.width
            yield RawLogprob(self.token_ids[start:end].tolist(), self.logprobs[start:end].tolist())

    def append(self, entry: RawLogprob) -> None:
        self.token_ids.extend(entry.token_ids)
        self.logprobs.extend(entry.logprobs)

    def append_from(self, rows: PackedLogprobs, row: int) -> None:
        """Append the start of one position of `rows`, which may be wider."""
        start = row * rows.width
        end = start + self.width
        self.token_ids += rows.token_ids[start:end]
        self.logprobs += rows.logprobs[start:end]

    def extend(self, other: PackedLogprobs) -> None:
        self.token_ids += other.token_ids
        self.logprobs += other.logprobs

    def between(self, start: int, stop: int) -> PackedLogprobs:
        entries = slice(start * self.width, stop * self.width)
        return PackedLogprobs(self.width, self.token_ids[entries], self.logprobs[entries])


@dataclass(frozen=True, slots=True)
class FinishInfo:
    """How a sample ended. Times are from `time.monotonic`."""

    reason: Literal["stop", "length"]
    matched_stop: str | int | None
    cached_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    first_token_at: float
    finished_at: float
    prompt_logprobs: PackedLogprobs | None
    """In sample 0 only, for the prompt's tokens from `inspect_from + 1` on."""
    hidden_states: dict[int, Tensor] | None
    exported_cache: list[memoryview] | None = None
    """In sample 0 only: the prompt's bytes in each part of the cache."""


@dataclass(slots=True)
class EngineOutput:
    """New tokens of one sample. Its last output has the `finish_info`."""

    sample: int
    token_ids: list[int]
    logprobs: PackedLogprobs | None
    finish_info: FinishInfo | None


@dataclass(eq=False)
class ReservedPage:
    page: int
    copy: dict[int, Tensor] | None = None
    """Its contents in each tensor of its cache group, once it has been evicted."""


@dataclass(frozen=True)
class LocalPrefixHit:
    """A prompt's first pages, which this engine has and need not fetch.

    The pages are not held. One that is evicted while this object lives is first copied to the host.
    """

    pages: list[ReservedPage]
    epoch: int
    window_pages: list[ReservedPage]
    """Those of the sliding-window layers for the same tokens, as far as a reply sees them."""


@dataclass(eq=False)
class RemotePrefill:
    """What a prefill engine made of a prompt. Its samples start from here instead of running it."""

    local_hit: LocalPrefixHit | None
    entries: list[bytearray]
    """For each part of the cache: the pages after those of `local_hit`, or the state.

    A head's parts come last, and are left out unless both engines have the same head.
    """
    first_tokens: list[tuple[int, RawLogprob | None]]
    is_current: Callable[[], bool]
    """Whether this engine still has the weights that it was made with."""
    on_spent: Callable[[], None]
    """Called on the engine thread once no sample needs the entries."""
    unplaced: int = field(init=False)

    def __post_init__(self) -> None:
        self.unplaced = len(self.first_tokens)

    def spend(self) -> None:
        self.local_hit, self.entries = None, []
        self.on_spent()
