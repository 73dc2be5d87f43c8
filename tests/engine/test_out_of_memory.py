"""Running out of memory makes steps smaller, and changes no result."""

import pytest
import torch

from inproc_llm import LLMError
from inproc_llm.engine.memory import is_out_of_memory
from inproc_llm.engine.models.base import CacheSpec
from inproc_llm.engine.runner import kv_cache
from inproc_llm.engine.runner.kv_cache import KVCache
from inproc_llm.engine.scheduler import scheduler
from tests.pretend_gpu import Rig, load_reference, put_on_gpu, tokens_of
from tests.tiny import random_prompt

SHARED = random_prompt(33)
REQUESTS = [
    ([9], {"max_tokens": 20}),
    (SHARED, {"max_tokens": 8}),
    (SHARED, {"max_tokens": 8}),  # It reads pages that the failed step never wrote.
    (SHARED + random_prompt(30, 1), {"max_tokens": 8, "temperature": 1.0, "seed": 1}),
]


@pytest.fixture(scope="module")
def model(tiny_folder):
    return load_reference(tiny_folder)


def limit(patch, ops, name, rows, error=torch.OutOfMemoryError, argument=0):
    """Make an operation fail on more than `rows[0]` rows. Returns the sizes that it refused."""
    original, refused = getattr(ops, name), []

    def limited(*args):
        if len(args[argument]) > rows[0]:
            refused.append(len(args[argument]))
            raise error("no room")
        return original(*args)

    patch.setattr(ops, name, limited)
    return refused


@pytest.mark.parametrize(
    ("overlap", "error"), [(False, MemoryError), (True, torch.OutOfMemoryError)]
)
@pytest.mark.parametrize("most", [2, 16])
def test_steps_shrink_until_they_fit(model, monkeypatch, overlap, error, most):
    expected = [tokens_of(updates) for updates in Rig(model).run(REQUESTS)]
    rig = Rig(model, put_on_gpu(model, monkeypatch) if overlap else None)
    refused = limit(monkeypatch, model.ops, "silu_and_mul", [most], error)
    output_queues = [rig.submit(REQUESTS[0][0], **REQUESTS[0][1])]
    rig.step(3)
    output_queues += [rig.submit(prompt, **sampling) for prompt, sampling in REQUESTS[1:]]
    rig.drain()
    assert [
        tokens_of(output_queue.receive_blocking()) for output_queue in output_queues
    ] == expected
    assert 0 < len(refused) <= 6
    assert rig.core.scheduler.step_tokens == rig.core.scheduler.limits.max_num_batched_tokens


def test_a_decoding_sample_keeps_its_pages_and_steps_grow_again(model, monkeypatch):
    monkeypatch.setattr(scheduler, "_STEPS_BEFORE_RETRY", 4)
    rig, rows = Rig(model, max_batch_tokens=64), [40]
    limit(monkeypatch, model.ops, "silu_and_mul", rows)
    rig.submit([1, 2], max_tokens=30)
    rig.step(2)
    rig.submit(random_prompt(80), max_tokens=1)
    rig.step()
    assert [(len(seq.tokens), len(seq.page_table)) for seq in rig.core.scheduler.running] == [
        (4, 1)
    ]
    assert rig.core.scheduler.step_tokens == 32
    rows[0] = 64
    rig.step(6)
    assert rig.core.scheduler.step_tokens == 64
    rig.drain()


def test_with_no_memory_at_all_requests_fail_and_the_engine_lives(model, monkeypatch):
    rig, rows = Rig(model), [0]
    limit(monkeypatch, model.ops, "silu_and_mul", rows)
    output_queues = [rig.submit(prompt, **sampling) for prompt, sampling in REQUESTS]
    rig.drain()
    for output_queue in output_queues:
        with pytest.raises(LLMError, match="Out of memory, even for one token"):
            output_queue.receive_blocking()
    rows[0] = 512
    assert tokens_of(rig.run(REQUESTS)[2]) == tokens_of(Rig(model).run(REQUESTS)[2])


def test_another_error_is_not_retried(model, monkeypatch):
    rig = Rig(model, put_on_gpu(model, monkeypatch))
    refused = limit(monkeypatch, model.ops, "silu_and_mul", [8], ValueError)
    output_queue = rig.submit(SHARED, max_tokens=3)
    rig.drain()
    assert len(refused) == 1
    with pytest.raises(LLMError, match="A step failed"):
        output_queue.receive_blocking()


def test_logprobs_and_penalties_survive_smaller_steps(model, monkeypatch):
    options = {"max_tokens": 4, "logprobs": 1, "prompt_logprobs": 1, "presence_penalty": 1.0}
    requests = [(random_prompt(9, seed), options) for seed in range(5)]

    def play():
        results = Rig(model).run(requests)
        entries = [entry for updates in results for u in updates for entry in u.logprobs]
        entries += [
            entry for updates in results for entry in updates[-1].finish_info.prompt_logprobs
        ]
        return [e.token_ids for e in entries], torch.tensor([e.logprobs for e in entries])

    expected = play()
    refusals = [limit(monkeypatch, model.ops, name, [2]) for name in ("logprobs", "edit_logits")]
    found = play()
    assert all(refusals)
    assert found[0] == expected[0]
    torch.testing.assert_close(found[1], expected[1])


def test_the_host_allocator_is_recognised():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(caught.value)
    assert not is_out_of_memory(RuntimeError("shape mismatch"))


class Card:
    """A cache of two parts with 4 bytes an entry, on a device with little memory."""

    def __init__(self, patch, reported, real):
        self.reported, self.real, self.moves = reported, real, 0
        patch.setattr(kv_cache, "is_accelerator", lambda device: True)
        patch.setattr(kv_cache, "SPARE_BYTES", 0)
        patch.setattr(kv_cache, "available_bytes", lambda device: self.reported - self.used())
        patch.setattr(torch.Tensor, "new_empty", lambda x, shape: self.allocate(shape))
        parts = [CacheSpec((1,), torch.float32, torch.device("cpu"))] * 2
        self.cache = KVCache(parts, {"page": 10_000}, self.moved)

    def used(self):
        return sum(tensor.nbytes for tensor in self.cache.tensors)

    def moved(self):
        self.moves += 1

    def allocate(self, shape):
        if self.used() + 4 * shape[0] > self.real:
            raise torch.OutOfMemoryError
        return torch.empty(shape)


def test_the_cache_doubles_and_keeps_its_contents(monkeypatch):
    cache = Card(monkeypatch, 10**6, 10**6).cache
    assert cache.grow("page", 3) == 3
    cache.tensors[1][3] = 7
    assert cache.grow("page", 257) == 257
    assert [len(tensor) for tensor in cache.tensors] == [513, 513]
    assert cache.tensors[1][3] == 7


@pytest.mark.parametrize("reported", [4000, 10**6])
def test_a_full_card_is_not_asked_again_until_memory_is_freed(monkeypatch, reported):
    card = Card(monkeypatch, reported, real=4000)
    size = 1
    while card.cache.grow("page", size + 1) > size:
        size += 1
    assert 300 < size < 500
    moves = card.moves
    assert moves < 60
    assert card.cache.grow("page", size + 1) == size
    assert card.moves == moves
    card.real += 10_000
    card.reported += 10_000
    assert card.cache.grow("page", size + 1) == size + 1
