"""The cache grows and shrinks in place, on a stand-in for the driver."""

import gc
import os

import pytest
import torch

from inproc_llm import LLM, DraftModel, LLMError
from inproc_llm.engine import engine
from inproc_llm.engine.loader.load import load_model
from inproc_llm.engine.models.base import CacheSpec
from inproc_llm.engine.ops.cuda import address_range
from inproc_llm.engine.runner import kv_cache, mapped_cache
from inproc_llm.engine.runner.mapped_cache import MappedKVCache, new_kv_cache
from inproc_llm.settings import Settings
from inproc_llm.spec import make_drafter
from tests.conftest import wait_until
from tests.engine.runner.test_overlap import assert_greedy
from tests.engine.test_kv_transfer import fetch, finish
from tests.families import save_family
from tests.pretend_gpu import Rig, load_reference, put_on_gpu, tokens_of
from tests.pretend_memory import PretendMemory
from tests.tiny import assert_greedy_matches, random_prompt

CPU = torch.device("cpu")
ENTRY = PretendMemory.granularity
PAGE = CacheSpec((ENTRY // 4,), torch.float32, CPU)
SLOT = CacheSpec((ENTRY // 2,), torch.float32, CPU, "slot")


@pytest.fixture(scope="module")
def model(tiny_folder):
    return load_reference(tiny_folder)


@pytest.fixture
def memory(monkeypatch):
    """Takes the host for a card, on which a cache of two parts grows by four pages."""
    memory = PretendMemory()
    monkeypatch.setattr(kv_cache, "is_accelerator", lambda device: True)
    monkeypatch.setattr(kv_cache, "SPARE_BYTES", 0)
    monkeypatch.setattr(mapped_cache, "VirtualMemory", lambda device: memory)
    monkeypatch.setattr(mapped_cache, "available_bytes", lambda device: memory.free_bytes())
    monkeypatch.setattr(mapped_cache, "_STEP_BYTES", 8 * ENTRY)
    return memory


def new_cache(parts=(PAGE, PAGE), wait=lambda: None):
    return new_kv_cache(
        parts, {"page": 1000, "slot": 5}, lambda: pytest.fail("The cache has moved."), wait
    )


def test_it_grows_in_small_steps_at_one_address(memory):
    cache = new_cache()
    addresses = [tensor.data_ptr() for tensor in cache.tensors]
    assert memory.mapped == 2 * ENTRY
    assert not cache.tensors[0][0].any()
    for page in range(1, 1001):
        assert cache.grow("page", page) == page
        cache.tensors[1][page] = page
        assert 0 <= memory.mapped // (2 * ENTRY) - 1 - page < max(4, page / 32)
    assert [tensor.data_ptr() for tensor in cache.tensors] == addresses
    assert cache.tensors[1][:, 0].tolist() == list(range(1001))
    assert memory.attempts < 250


def test_printing_a_tensor_reads_none_of_it(memory):
    assert "nan" not in f"{new_cache().tensors[0]} {new_cache().tensors}"


def test_what_torch_has_cached_is_freed_for_a_second_try(memory, monkeypatch):
    cache = new_cache()
    memory.hidden = memory.free_bytes()
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: setattr(memory, "hidden", 0))
    assert cache.grow("page", 3) == 3


@pytest.mark.parametrize("hidden", [0, 10**6])
def test_a_failure_maps_nothing_and_is_not_repeated_until_memory_is_freed(
    memory, monkeypatch, hidden
):
    """With `hidden` memory, the first tensor grows and the second cannot."""
    cache, emptied = new_cache(), []
    memory.capacity, memory.hidden = 15 * ENTRY + hidden, hidden
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    assert cache.grow("page", 9) == 0
    assert (memory.mapped, len(emptied)) == (2 * ENTRY, 1)
    assert [cache.grow("page", pages) for pages in (4, 6, 7)] == [4, 6, 6]
    assert memory.mapped == 14 * ENTRY
    before = memory.attempts, len(emptied)
    assert cache.grow("page", 7) == cache.grow("page", 9) == 6
    assert (memory.attempts, len(emptied)) == before
    memory.capacity += ENTRY
    assert cache.grow("page", 7) == 7


def test_growth_leaves_room_for_activations(memory, monkeypatch):
    monkeypatch.setattr(kv_cache, "SPARE_BYTES", 10 * ENTRY)
    cache, memory.capacity = new_cache(), 20 * ENTRY
    assert [cache.grow("page", pages) for pages in (4, 5)] == [4, 4]


def test_shrinking_waits_for_the_device_and_undoes_part_of_a_large_growth(memory, monkeypatch):
    monkeypatch.setattr(address_range, "_LARGEST_MAPPING", 10 * ENTRY)
    seen = []
    cache = new_cache((PAGE, SLOT), wait=lambda: seen.append(memory.mapped))
    memory.wait = lambda: seen.append(memory.mapped)
    assert (cache.grow("page", 100), cache.grow("slot", 5)) == (100, 5)
    cache.tensors[0][15] = 7
    full = memory.mapped
    cache.shrink({"page": 15})
    assert seen == [full, full]
    assert memory.mapped == (21 + 2) * ENTRY
    assert cache.tensors[0][15, 0] == 7
    assert (cache.grow("page", 30), cache.grow("slot", 1)) == (30, 1)
    assert memory.mapped >= (31 + 4) * ENTRY


def test_each_device_has_its_own_memory_and_the_host_none(memory, monkeypatch):
    cards = {torch.device("cpu", 0): PretendMemory(), torch.device("cpu", 1): PretendMemory()}
    first, second = cards.values()
    monkeypatch.setattr(kv_cache, "is_accelerator", cards.__contains__)
    monkeypatch.setattr(mapped_cache, "VirtualMemory", cards.get)
    cache = new_cache([CacheSpec(PAGE.shape, PAGE.dtype, device) for device in (*cards, CPU)])
    second.capacity = 6 * ENTRY
    assert [cache.grow("page", pages) for pages in (9, 5)] == [0, 5]
    assert first.mapped == second.mapped == 6 * ENTRY
    for tensor in cache.tensors:
        tensor[5] = 7
    cache.copy_entries("page", {5: 1})
    assert [tensor[1, 0] for tensor in cache.tensors] == [7, 7, 7]
    cache.release()
    assert first.mapped == second.mapped == ENTRY
    assert not cache.tensors[2].any()


def test_addresses_last_as_long_as_any_view_and_a_forked_child_leaves_them(memory, monkeypatch):
    gc.disable()
    try:
        view = new_cache().tensors[0][0]
        assert len(memory.reservations) == 1
        del view
        assert not memory.reservations and not memory.mappings
    finally:
        gc.enable()
    cache, pid = new_cache(), os.getpid()
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: pid + 1)
        del cache
    assert len(memory.reservations) == 2


def test_a_driver_that_fails_midway_leaves_a_cache_that_copies(memory):
    reserve = memory.reserve

    def reserve_once(size):
        if memory.reservations:
            raise RuntimeError("cuMemAddressReserve failed with CUDA error 801")
        return reserve(size)

    memory.reserve = reserve_once
    assert not isinstance(new_cache(), MappedKVCache)
    assert not memory.reservations


# In an engine


def run(rig, prompt, oracle, count=3):
    [updates] = rig.run([(prompt, {"max_tokens": count})])
    assert_greedy(oracle, prompt, tokens_of(updates), count)
    return updates[-1].finish_info


def shrink(rig):
    with rig.gpu:
        rig.core.shrink_cache()


@pytest.mark.parametrize("maps", [True, False])
def test_graphs_outlive_growth_unless_the_cache_is_copied(model, monkeypatch, tiny_oracle, maps):
    rig = Rig(model, put_on_gpu(model, monkeypatch, maps=maps), max_batch_tokens=32)
    run(rig, random_prompt(32), tiny_oracle, 1)
    rig.gpu.log.clear()
    run(rig, random_prompt(96, 1), tiny_oracle, 1)
    assert ("capture" in rig.gpu.log) != maps
    assert rig.core.can_shrink == maps


def test_a_card_that_is_full_fails_only_what_cannot_fit(model, monkeypatch, tiny_oracle):
    rig = Rig(model, put_on_gpu(model, monkeypatch))
    page = sum(spec.entry_bytes for spec in model.cache_specs)
    rig.gpu.memory.capacity = kv_cache.SPARE_BYTES + 4 * page
    with pytest.raises(LLMError, match="cannot grow to hold 60 tokens"):
        rig.run([(random_prompt(60), {"max_tokens": 1})])
    run(rig, random_prompt(17), tiny_oracle)
    run(rig, random_prompt(40, 1), tiny_oracle)


def test_an_idle_cache_keeps_the_latest_prefixes_for_both_models(
    tiny_folder, monkeypatch, tiny_oracle
):
    settings = Settings(
        device="cpu", backend="reference", speculate=DraftModel(tiny_folder), draft_tokens=2
    )
    loaded = load_model(tiny_folder, settings)
    drafter = make_drafter(loaded, settings)
    gpu = put_on_gpu(loaded.model, monkeypatch, draft_model=drafter.speculator.model)
    rig, old, new = Rig(loaded.model, gpu, drafter), random_prompt(50), random_prompt(34, 1)
    run(rig, old, tiny_oracle, 1)
    run(rig, new, tiny_oracle, 1)
    full, rig.core.pool._idle_allowance = gpu.memory.mapped, 2
    shrink(rig)
    assert rig.core.pool.size == 2
    assert gpu.memory.mapped < full
    info = run(rig, new, tiny_oracle, 7)
    assert info.cached_tokens == 32
    assert info.accepted_tokens == info.drafted_tokens > 0
    assert run(rig, old, tiny_oracle, 1).cached_tokens == 0


def test_a_transfer_finds_its_pages_after_they_have_moved(model, monkeypatch, tiny_oracle):
    prefill, prompt = Rig(model), random_prompt(70)
    decode = Rig(model, put_on_gpu(model, monkeypatch))
    decode.run([(random_prompt(33, 1), {"max_tokens": 1}), (prompt[:49], {"max_tokens": 1})])
    remote_prefill = fetch(prefill, decode, prompt)
    decode.core.pool._idle_allowance = 2
    shrink(decode)  # Of the three pages that it counts on, this evicts one and moves two.
    decode.core.pool._idle_allowance = 0
    decode.run([(random_prompt(20, 2), {"max_tokens": 1})])  # This evicts those two.
    finish(decode, prompt, remote_prefill, tiny_oracle)
    assert decode.core.totals["transfer_fallbacks"] == 0


def test_recurrent_state_is_given_back_too(tmp_path, memory, make_llm, monkeypatch):
    monkeypatch.setattr(engine, "_IDLE_SECONDS", 0.01)
    oracle = save_family(tmp_path, "qwen3_5_text")
    llm = make_llm(tmp_path, backend="reference", kv_cache_tokens=256, max_running=3)
    least = memory.mapped
    for _ in range(2):
        attempts = memory.attempts
        for reply in llm.sync.generate_batch([[1, 2], [3]], max_tokens=2, logprobs=0):
            assert_greedy_matches(oracle, reply)
        assert memory.attempts > attempts
        wait_until(lambda: memory.mapped == least)


def test_calls_in_a_row_keep_the_memory_and_sleep_and_the_end_give_it_back(
    tiny_folder, tiny_oracle, memory, monkeypatch
):
    def ask():
        reply = llm.sync.generate(random_prompt(40), max_tokens=2, logprobs=0)
        assert_greedy_matches(tiny_oracle, reply)

    monkeypatch.setattr(engine, "_IDLE_SECONDS", 600)
    gc.disable()
    try:
        llm = LLM(tiny_folder, backend="reference", kv_cache_tokens=256, prefix_cache=False)
        least = memory.mapped
        ask()
        attempts = memory.attempts
        ask()
        assert memory.attempts == attempts and memory.mapped > least
        llm.sync.sleep()
        assert memory.mapped == least
        llm.sync.wake()
        ask()
        memory.check()
        llm = None
        assert not memory.reservations
    finally:
        gc.enable()


def test_calls_that_run_no_step_do_not_put_off_the_shrinking(make_llm, memory, monkeypatch):
    monkeypatch.setattr(engine, "_IDLE_SECONDS", 0.05)
    llm = make_llm(backend="reference", kv_cache_tokens=256, prefix_cache=False)
    least = memory.mapped
    llm.sync.generate(random_prompt(40), max_tokens=1)
    poll = llm._runtime.engine.count_waiting_tokens
    wait_until(lambda: poll().result() == 0 and memory.mapped == least)
