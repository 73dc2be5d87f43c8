"""llama.cpp through its C interface: two native calls a token, and true batches."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import llama_cpp as native

from ..inputs import SAMPLED, Prompted
from ..report import cores
from . import OnTokens

_BATCH_ROWS = 8192
_QUIET = native.llama_log_callback(lambda level, text, data: None)


class _Row(NamedTuple):
    sequence: int
    position: int
    token: int
    sampled: bool


def start() -> None:
    native.llama_log_set(_QUIET, ctypes.c_void_p(0))
    native.llama_backend_init()


class Llama:
    def __init__(self, path: str, flash_attention: bool = True, avx2_only: bool = False) -> None:
        start()
        build = native.llama_print_system_info().decode()
        features = [part.split()[-3] for part in build.split("|") if part.strip().endswith("= 1")]
        if avx2_only and ("AVX2" not in features or "AVX512" in features):
            raise RuntimeError(f"{native.__file__} is not an AVX2-only build: {build}")
        self._model = native.llama_model_load_from_file(
            path.encode(), native.llama_model_default_params()
        )
        if not self._model:
            raise RuntimeError(f"llama.cpp cannot load {path}.")
        self._flash_attention = flash_attention
        self._batch = native.llama_batch_init(_BATCH_ROWS, 0, 1)
        self._contexts: dict[tuple[int, int], Any] = {}
        self._greedy = native.llama_sampler_init_greedy()
        self._random = native.llama_sampler_chain_init(native.llama_sampler_chain_default_params())
        for stage in (
            native.llama_sampler_init_top_k(SAMPLED["top_k"]),
            native.llama_sampler_init_temp(SAMPLED["temperature"]),
            native.llama_sampler_init_top_p(SAMPLED["top_p"], 1),
            native.llama_sampler_init_dist(0),
        ):
            native.llama_sampler_chain_add(self._random, stage)
        self.description = (
            f"llama-cpp-python {native.__version__}, {cores()} threads, flash attention "
            f"{'on' if flash_attention else 'off'}, built with {' '.join(features)}"
        )

    def stream(self, request: Prompted, sampled: bool, on_tokens: OnTokens) -> None:
        prompt, count = request
        context = self._empty_context(1, len(prompt) + count)
        rows = _prompt_rows(0, prompt)
        for position in range(len(prompt), len(prompt) + count):
            (token,) = self._step(context, rows, self._random if sampled else self._greedy)
            if on_tokens(1):
                return
            rows = [_Row(0, position, token, True)]

    def batch(self, requests: Sequence[Prompted]) -> list[list[int]]:
        # A gap in the sequence numbers splits a step in two, so the first to end come last.
        order = sorted(range(len(requests)), key=lambda index: -requests[index].output_tokens)
        ordered = [requests[index] for index in order]
        context = self._empty_context(len(ordered), max(len(p) + count for p, count in ordered))
        outputs = [
            self._step(context, _prompt_rows(sequence, prompt), self._greedy)
            for sequence, (prompt, _) in enumerate(ordered)
        ]
        for done in range(1, ordered[0].output_tokens):
            rows = [
                _Row(sequence, len(prompt) + done - 1, outputs[sequence][-1], True)
                for sequence, (prompt, count) in enumerate(ordered)
                if done < count
            ]
            for output, token in zip(
                outputs, self._step(context, rows, self._greedy), strict=False
            ):
                output.append(token)
        return [outputs[order.index(index)] for index in range(len(requests))]

    def _empty_context(self, sequences: int, length: int) -> Any:
        length = -(-length // 256) * 256
        if (sequences, length) not in self._contexts:
            settings = native.llama_context_default_params()
            settings.n_ctx, settings.n_seq_max = sequences * length, sequences
            settings.n_batch = _BATCH_ROWS
            settings.n_threads = settings.n_threads_batch = cores()
            settings.flash_attn_type = int(self._flash_attention)
            self._contexts[sequences, length] = native.llama_init_from_model(self._model, settings)
        context = self._contexts[sequences, length]
        native.llama_memory_clear(native.llama_get_memory(context), False)
        return context

    def _step(self, context: Any, rows: Sequence[_Row], sampler: Any) -> list[int]:
        batch = self._batch
        batch.n_tokens = len(rows)
        for index, row in enumerate(rows):
            batch.token[index], batch.pos[index] = row.token, row.position
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, row.sequence
            batch.logits[index] = row.sampled
        if status := native.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}.")
        wanted = (index for index, row in enumerate(rows) if row.sampled)
        return [native.llama_sampler_sample(sampler, context, index) for index in wanted]


def _prompt_rows(sequence: int, prompt: list[int]) -> list[_Row]:
    last = len(prompt) - 1
    return [_Row(sequence, place, token, place == last) for place, token in enumerate(prompt)]
