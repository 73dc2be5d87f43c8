"""Joins the text layer to the engine: what `LLM` and its servers share."""

from __future__ import annotations

import asyncio
import hashlib
import itertools
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..chat.images.reader import Picture
from ..chat.messages import has_images
from ..chat.processor import ChatProcessor
from ..chat.prompt import PlacedImage, Prompt
from ..engine.engine import Engine
from ..engine.loader.forks import run_fork_safely
from ..engine.loader.head_start import HeadStart
from ..engine.loader.load import load_model
from ..engine.sizing import choose_sizes
from ..engine.types import Adapter, EngineRequest, PromptImage
from ..errors import InvalidRequestError, ModelLoadError
from ..inputs import check_one_input
from ..options import ChatOptions, GenerateOptions, SamplingParams, given_options, resolve_sampling
from ..settings import Settings
from ..spec import make_drafter
from ..utils import checks
from .advice import Advice
from .output_processor import OutputProcessor

# Up to this many characters, encoding takes less time than the trip to a thread.
_QUICK_CHARACTERS = 8192
_MAX_CHAINED_ERRORS = 16
# More than one batch call takes, so that its slow servers hold up no other call's images.
_MOST_IMAGE_THREADS = 64
# These may compile a grammar or a template, or build the tables for one.
_SLOW_OPTIONS = frozenset({"response_format", "regex", "grammar", "one_of"}) | (
    ChatOptions.__optional_keys__ - GenerateOptions.__optional_keys__
)


@dataclass(frozen=True)
class ParsedRequest:
    """A call's input, with its option names and sampling checked, not yet encoded."""

    content: Any
    given: Mapping[str, Any]
    sampling: SamplingParams
    chat: bool
    default_seed: int | None = None
    adapter: Adapter | None = None
    """The version that was loaded when the call was made."""


class Runtime:
    """A loaded model with its chat processor and its engine.

    It holds no reference to the `LLM`, so the `LLM` can be garbage collected, which closes it.
    """

    def __init__(self, source: Any, settings: Settings, head_start: HeadStart) -> None:
        loaded = load_model(source, settings, head_start)
        model = loaded.model
        self.settings = settings
        self.info = loaded.info
        self.tokenizer = loaded.tokenizer
        self.vision = loaded.vision
        self.device, self.dtype = model.ops.device, model.ops.dtype
        try:
            resolve_sampling({}, self.info.sampling_defaults, model.vocab_size)
        except InvalidRequestError as error:
            raise ModelLoadError(f"In generation_config.json: {error}") from error
        self.chat_processor = ChatProcessor(
            self.tokenizer,
            model_type=self.info.config.model_type,
            logits_width=model.vocab_size,
            context=settings.max_context or self.info.context,
            end_token_ids=self.info.end_token_ids,
            chat_template=settings.chat_template,
            chat_format=settings.chat_format,
            sight=self.vision,
            why_no_images=self.info.why_no_images,
            fetch_images=settings.fetch_images,
        )
        try:
            drafter = make_drafter(loaded, settings)
            draft_model = drafter.speculator.model if drafter and drafter.speculator else None
            sizes = choose_sizes(model, self.info.context, settings, draft_model)
            self.engine = Engine(loaded, sizes, settings, drafter)
        except MemoryError as error:
            raise ModelLoadError(
                f"There is no room for the KV cache and buffers of {self.info.name}: {error}. Free "
                "some memory, or lower kv_cache_tokens or max_batch_tokens."
            ) from error
        self.advice = Advice(self.info, self.chat_processor, sizes.step.max_model_len)
        self._request_numbers = itertools.count()
        # A slow server or a large file must not hold up the event loop's own threads.
        self._image_threads = ThreadPoolExecutor(_MOST_IMAGE_THREADS, "inproc-llm-image")
        self.pace = 2 * sizes.step.max_num_seqs
        """How many samples a batch call keeps submitted: enough to fill the engine twice."""
        self.on_close: list[Callable[[], object]] = []
        """Callbacks that run, latest first, before the engine closes. They stop the servers."""

    @classmethod
    def load(cls, source: Any, settings: Settings, head_start: HeadStart) -> Runtime:
        try:
            return run_fork_safely(lambda: cls(source, settings, head_start))
        except BaseException as error:
            # A notebook keeps the last traceback, whose frames would hold the weights.
            link: BaseException | None = error
            for _ in range(_MAX_CHAINED_ERRORS):
                if link is not None:
                    traceback.clear_frames(link.__traceback__)
                    link = link.__cause__ or link.__context__
            raise

    @property
    def state(self) -> str:
        engine = self.engine
        return (
            "closed" if engine.closed or engine.forked else "asleep" if engine.asleep else "ready"
        )

    def describe(self) -> dict[str, Any]:
        """The facts that an `LLM` shows in a notebook."""
        quantize = f", {self.info.quantization} weights" if self.info.quantization else ""
        stats = self.engine.stats()
        busy = f"{stats.running:,} running, {stats.waiting:,} waiting"
        return {
            "state": busy if self.state == "ready" and stats.running else self.state,
            "device": f"{self.device} ({self.engine.backend} kernels)",
            "dtype": str(self.dtype).removeprefix("torch.") + quantize,
            "context": f"{self.engine.sizes.step.max_model_len:,} tokens",
            "KV cache": f"{stats.kv_tokens_used:,} of up to {stats.kv_tokens_capacity:,} tokens",
            "chat format": self.chat_processor.format_name,
            **({"adapters": ", ".join(names)} if (names := self.engine.loras.names) else {}),
        }

    def parse_request(
        self,
        content: Any,
        options: Mapping[str, Any],
        *,
        chat: bool,
        will_run: bool = True,
        pinned: dict[str | None, Adapter | None] | None = None,
    ) -> ParsedRequest:
        """Requests that share `pinned` get the same version of an adapter: the first one found."""
        given = given_options(options, chat=chat)
        sampling = resolve_sampling(given, self.info.sampling_defaults, self.engine.vocab_size)
        check_one_input(content, chat=chat)
        adapter = self.resolve_lora(given.get("lora"), pinned)
        seed = self.next_seed(sampling) if will_run else None
        return ParsedRequest(content, given, sampling, chat, seed, adapter)

    def resolve_lora(
        self, option: Any, pinned: dict[str | None, Adapter | None] | None = None
    ) -> Adapter | None:
        if isinstance(option, str | None):
            pinned = {} if pinned is None else pinned
            if option not in pinned:
                pinned[option] = self.engine.loras.resolve(option)
            return pinned[option]
        if checks.is_flag(option) and not option:
            return self.engine.loras.resolve(False)
        raise checks.invalid("lora", "the name that `load_lora` was given, or False", option)

    def check_generates(self) -> None:
        """Refuse whatever needs the logits of a model that has none."""
        if not self.info.generates:
            calls = "`classify` and `embed`" if self.info.score_head else "`embed`"
            raise InvalidRequestError(
                f"{self.info.name} has no language-model head, so it can neither generate nor "
                f"score text. It answers {calls} only."
            )

    def next_seed(self, sampling: SamplingParams) -> int | None:
        """The seed that the engine's own gives to the next request that has none.

        It is drawn when the call is made, since requests are encoded on threads, in any order.
        """
        if self.settings.seed is None or sampling.seed is not None:
            return None
        key = f"{self.settings.seed:x} {next(self._request_numbers)}".encode()
        return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest())

    def encode(self, parsed: ParsedRequest) -> Prompt:
        encode = self.chat_processor.encode_chat if parsed.chat else self.chat_processor.encode_text
        return encode(parsed.content, parsed.given, parsed.sampling)

    async def encode_off_loop(self, parsed: ParsedRequest) -> Prompt:
        """As `encode`, but a long prompt, a grammar or an image does not hold up the event loop."""
        self.engine.check_open()
        self.check_generates()
        if parsed.chat and has_images(parsed.content):
            try:
                return await asyncio.wrap_future(self._image_threads.submit(self.encode, parsed))
            except RuntimeError:
                self.engine.check_open()  # Another thread may just have closed the pool.
                raise
        harmony = parsed.chat and self.chat_processor.format_name == "harmony"
        if (
            harmony
            or parsed.given.keys() & _SLOW_OPTIONS
            or _size(parsed.content) > _QUICK_CHARACTERS
        ):
            return await asyncio.to_thread(self.encode, parsed)
        return self.encode(parsed)

    def submit(
        self,
        prompt: Prompt,
        parsed: ParsedRequest,
        *,
        stream: bool,
        row: int = 0,
        paced: bool = False,
    ) -> OutputProcessor:
        self.check_generates()
        self.advice.check_request(parsed.chat, parsed.given, parsed.sampling)
        request = make_engine_request(
            prompt,
            parsed.sampling,
            stream=stream,
            input_index=row,
            default_seed=parsed.default_seed,
            adapter=parsed.adapter,
            images=self.engine_images(prompt.images),
        )
        output_queue = self.engine.submit(request, paced=paced)
        return OutputProcessor(
            output_queue, prompt, parsed.sampling, self.chat_processor.token_text, self.info.name
        )

    def engine_images(self, images: Sequence[PlacedImage]) -> tuple[PromptImage, ...]:
        return tuple(
            PromptImage(
                picture.digest,
                spans,
                picture.layout.grid,
                inputs=partial(_tower_inputs, self.vision, picture),
            )
            for picture, spans in images
        )

    def close(self) -> None:
        try:
            while self.on_close and not self.engine.forked:
                self.on_close.pop()()
        finally:
            self.engine.close()
            if not self.engine.forked:
                self._image_threads.shutdown(wait=False)


def make_engine_request(prompt: Prompt, sampling: SamplingParams, **details: Any) -> EngineRequest:
    return EngineRequest(
        prompt.token_ids,
        sampling,
        prompt.end_token_ids,
        prompt.new_guide,
        prompt.new_stop_watcher,
        **details,
    )


def _tower_inputs(vision: Any, picture: Picture) -> Any:
    return vision.process(picture.decode())


def _size(content: Any) -> float:
    """A cheap estimate of a prompt's characters; infinite for shapes that take longer to tell."""
    if isinstance(content, str):
        return len(content)
    if not isinstance(content, list) or len(content) > _QUICK_CHARACTERS:
        return math.inf
    fields = (
        value for item in content for value in (item.values() if type(item) is dict else [item])
    )
    return sum(
        len(value) if isinstance(value, str) else 1 if isinstance(value, int | None) else math.inf
        for value in fields
    )
