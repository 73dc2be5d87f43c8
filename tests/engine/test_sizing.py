"""What the sizes leave for sampling on an accelerator, at Qwen3-4B's shape."""

from types import SimpleNamespace

import pytest
import torch

from inproc_llm.engine import sizing
from inproc_llm.engine.models.base import CacheSpec
from inproc_llm.settings import Settings

CARD, PAGE_BYTES = torch.device("cuda", 0), 36 * 2**16
MODEL = SimpleNamespace(
    ops=SimpleNamespace(device=CARD, activation_dtype=torch.bfloat16),
    cache_specs=[CacheSpec((2, 8, 16, 128), torch.bfloat16, CARD)] * 36,
    vocab_size=151_936,
)


def cache_bytes(patch, room, **settings):
    patch.setattr(sizing, "available_bytes", lambda device: room)
    return sizing.choose_sizes(MODEL, 4096, Settings(**settings)).max_pages * PAGE_BYTES


def test_logits_and_the_token_state_are_set_aside(monkeypatch):
    logits, token_state = 467e6, 312e6
    expected = 0.8 * (3e9 - logits - token_state)
    assert cache_bytes(monkeypatch, 3 * 10**9) == pytest.approx(expected, abs=PAGE_BYTES)


def test_a_nearly_full_card_still_gets_a_cache(monkeypatch):
    assert cache_bytes(monkeypatch, 6 * 10**8) == pytest.approx(240e6, abs=PAGE_BYTES)
    assert cache_bytes(monkeypatch, 6 * 10**8, kv_cache_tokens=3200) == 200 * PAGE_BYTES
