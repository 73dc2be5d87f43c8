"""The whole engine on the device, with small float32 models that must match transformers."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from inproc_llm import LLM, DraftModel, Reply
from inproc_llm.engine.core import EngineCore
from tests.families import round_to_int8, save_family, save_mxfp4
from tests.tiny import oracle_logprobs, random_model, random_prompt, save_tiny
from tests.transformers_families import CHECKPOINTS

from ..report import Figures
from .plan import Checks, Context

_TOLERANCE = 2e-3
# With an MLP so wide that a full step's activations take 400 MB.
_WIDE = {
    "hidden_size": 64,
    "head_dim": 32,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
}
_FAMILIES: dict[str, tuple[Callable[[Path], Any], str | None]] = {
    "Qwen3-MoE in int8": (partial(save_family, model_type="qwen3_moe"), "int8"),
    "gpt-oss in MXFP4": (save_mxfp4, None),
    "Qwen3.5-MoE": (partial(save_family, model_type="qwen3_5_moe_text"), None),
    "Gemma 2, through transformers": (CHECKPOINTS["gemma2"], None),
}


@dataclass
class Subject:
    context: Context
    folder: Path
    oracle: Any

    def load(self, **settings: Any) -> LLM:
        return self.context.load(self.folder, **{"speculate": None, **settings})

    def run(self, llm: LLM, count: int = 32, **options: Any) -> list[Reply]:
        """Prompts of many lengths, which together outgrow the cache's first size."""
        count, longest = (count, 400) if self.context.scale.on_card else (3, 40)
        prompts = [random_prompt(1 + 137 * n % longest, n) for n in range(count)]
        options = {"max_tokens": longest // 10, "ignore_eos": True, "progress": False, **options}
        return llm.sync.generate_batch(prompts, **options)

    def assert_greedy(self, replies: list[Reply]) -> None:
        """Each token is transformers' likeliest, but for a near tie."""
        for reply in replies:
            prompt, output = reply.prompt_token_ids, reply.token_ids
            expected = oracle_logprobs(self.oracle, prompt + output)[len(prompt) - 1 : -1]
            chosen = expected[range(len(output)), output]
            torch.testing.assert_close(chosen, expected.amax(-1), atol=_TOLERANCE, rtol=0)
            if reply.logprobs:
                found = torch.tensor([entry.logprob for entry in reply.logprobs])
                torch.testing.assert_close(found, chosen, atol=_TOLERANCE, rtol=0)

    def batches(self, **settings: Any) -> None:
        with self.load(**settings) as llm:
            self.assert_greedy(self.run(llm))  # With no logprobs to read, steps overlap.
            self.assert_greedy(self.run(llm, 8, logprobs=2))

    def second_turn(self, **settings: Any) -> None:
        """It begins from a saved state, or from the pages of a window, where the model has them."""
        options = {"max_tokens": 60, "ignore_eos": True, "logprobs": 0}
        with self.load(max_running=4, **settings) as llm:
            first = llm.sync.generate(random_prompt(100), **options)
            second = llm.sync.generate([*first.prompt_token_ids, *first.token_ids, 1], **options)
        self.assert_greedy([first, second])
        assert second.usage.cached_tokens >= 144, second.usage

    def sampling(self) -> None:
        drawn = {"temperature": 0.9, "seed": 1}
        modes = [{**drawn, "top_p": 0.9, "top_k": 50}, {**drawn, "repetition_penalty": 1.3}]
        with self.load() as llm, self.load(device="cpu", backend="reference") as plain:
            for options in modes:
                found, expected = (self.run(each, 8, **options) for each in (llm, plain))
                same = sum(a.token_ids == b.token_ids for a, b in zip(found, expected, strict=True))
                assert same >= len(found) - 1, f"Only {same} replies are the CPU's, with {options}."

    def drafts(self) -> None:
        with self.load(speculate=DraftModel(self.folder), draft_tokens=3) as llm:
            self.assert_greedy(self.run(llm, 8))
            stats = llm.stats()
        assert stats.accepted_tokens > 0.9 * stats.drafted_tokens, stats

    def training_loop(self) -> None:
        trained = Subject(self.context, self.folder, random_model("qwen3", seed=1, **_WIDE))
        weights = trained.oracle.state_dict()
        with self.load() as llm:
            self.run(llm, 4)
            llm.sync.update_weights(
                {k: v.to(self.context.scale.device) for k, v in weights.items()}
            )
            trained.assert_greedy(self.run(llm, 4))
            llm.sync.sleep()
            llm.sync.wake()
            trained.assert_greedy(self.run(llm, 4))

    def in_place(self) -> None:
        """The cache grows, shrinks and grows again under the graphs that were made at load."""
        with self.load(max_batch_tokens=256) as llm:
            on_engine = llm._runtime.engine._call

            def state(core: EngineCore) -> tuple[int, int]:
                return core.runner.cache.tensors[0].data_ptr(), core.runner.replayers[0].attempts

            at_load = on_engine(state).result()
            # This model's pages are so small that requests alone would fill few mappings.
            on_engine(lambda core: core.runner.cache.grow("page", core.pool.ceiling // 64)).result()
            self.assert_greedy(self.run(llm))
            if self.context.scale.on_card:
                on_engine(EngineCore.shrink_cache).result()
            replies = self.run(llm)
            self.assert_greedy(replies)
            assert any(reply.usage.cached_tokens for reply in replies), "No prefix was kept."
            if self.context.scale.on_card:
                assert on_engine(state).result() == at_load, "The cache moved, or a step captured."

    def short_of_memory(self) -> None:
        """torch's allocator is given a limit, so the rest of the card stays free for others.

        The prompt has a size that is not recorded at load, since a graph needs no new memory.
        """
        scale = self.context.scale
        with self.load() as llm:
            self.run(llm, 2)
            with _allocator_limit(200 * 2**20) if scale.on_card else contextlib.nullcontext():
                reply = llm.sync.generate(random_prompt(3500 // scale.shrink), max_tokens=8)
        self.assert_greedy([reply])
        self._excuse("Out of memory in a step", required=scale.on_card)
        self._excuse("no memory for a CUDA graph", required=False)

    def shared_with_a_thread(self, graphs: str | None) -> None:
        """Replies are always right. At these sizes even "lazy" makes every graph at load."""
        sizes = {"kv_cache_tokens": 4096, "max_batch_tokens": 64, "max_running": 16}
        with self.load(graphs=graphs, **sizes) as llm:
            replies, failures = self._beside_a_thread(llm)
        self.assert_greedy(replies)
        assert not any(failures.values()), failures

    def spoilt_captures(self) -> Figures:
        """Penalties are recorded on first need, so the other thread's calls may fail meanwhile."""
        with self.load(max_batch_tokens=64, max_running=16) as llm:
            replies, failures = self._beside_a_thread(llm, presence_penalty=1e-6)
        self.assert_greedy(replies)
        self._excuse("without CUDA graphs", required=False)
        return {f"calls that a capture broke: {name}": count for name, count in failures.items()}

    def _beside_a_thread(self, llm: LLM, **options: Any) -> tuple[list[Reply], Counter[str]]:
        done = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            meddling = pool.submit(_meddle, self.context.scale.device, done)
            try:
                replies = self.run(llm, 16, **options)
            finally:
                done.set()
        return replies, meddling.result()

    def _excuse(self, words: str, required: bool) -> None:
        warnings = self.context.warnings
        assert not required or any(words in text for text in warnings), f"No warning of {words!r}."
        warnings[:] = [text for text in warnings if words not in text]


@contextlib.contextmanager
def _allocator_limit(further_bytes: int) -> Iterator[None]:
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + further_bytes
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def _meddle(device: str, done: threading.Event) -> Counter[str]:
    """What a notebook does with a GPU, over and over. Returns how often each call failed."""
    x = torch.ones(256, 256, device=device)
    calls = {
        "products": lambda: (x @ x).sum().item(),
        "empty_cache": lambda: (x.repeat(16, 1).shape, torch.cuda.empty_cache()),
        "random numbers": lambda: torch.randn(8, device=device),
        "synchronize": getattr(torch, device).synchronize,
    }
    failures = Counter(dict.fromkeys(calls, 0))
    while not done.is_set():
        for name, call in calls.items():
            try:
                call()
            except RuntimeError:
                failures[name] += 1
        time.sleep(0.002)
    return failures


def features(context: Context) -> Checks:
    folder = context.folder / "features"
    subject = Subject(context, folder, save_tiny(folder, "qwen3", **_WIDE))
    yield "overlapped graphs on a growing cache", subject.batches
    yield (
        "chunks and preemption",
        partial(subject.batches, kv_cache_tokens=640, max_batch_tokens=96),
    )
    yield "a cache that stays in place", subject.in_place
    yield "seeded sampling", subject.sampling
    yield "drafts", subject.drafts
    yield "new weights, sleep and wake", subject.training_loop
    yield "out of memory", subject.short_of_memory
    for graphs in (None, "load", "lazy"):
        yield f"another thread, graphs={graphs!r}", partial(subject.shared_with_a_thread, graphs)
    yield "another thread during captures", subject.spoilt_captures


def families(context: Context) -> Checks:
    def check(name: str, scenario: Callable[..., None]) -> None:
        save, quantize = _FAMILIES[name]
        folder = context.folder / name
        oracle = save(folder)
        if quantize:
            round_to_int8(oracle)
        scenario(Subject(context, folder, oracle), quantize=quantize, max_batch_tokens=600)

    for name in _FAMILIES:
        yield name, partial(check, name, Subject.batches)
    for name in ("gpt-oss in MXFP4", "Qwen3.5-MoE"):
        yield f"{name}, a second turn", partial(check, name, Subject.second_turn)
