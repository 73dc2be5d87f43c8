"""What runs beside the imports changes no result, and leaves nothing behind."""

import contextlib
import gc
import sys
import threading
import weakref

import numpy as np
import pytest
import torch

from inproc_llm import LLM, ModelLoadError
from inproc_llm.engine.loader import head_start, sources
from inproc_llm.engine.loader.head_start import HeadStart
from inproc_llm.engine.loader.load import load_model
from inproc_llm.engine.ops.cpu.buffers import WeightArena
from inproc_llm.settings import Settings
from inproc_llm.utils.collector import collector_paused
from tests.gguf_files import tiny_gguf

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture
def reserved(monkeypatch):
    """The address, the size and a weak reference of each block that is reserved."""
    blocks, reserve = [], WeightArena.reserve

    def watched(arena, size):
        memory = reserve(arena, size)
        blocks.append((np.frombuffer(memory, np.uint8).ctypes.data, size, weakref.ref(memory.obj)))
        return memory

    monkeypatch.setattr(WeightArena, "reserve", watched)
    return blocks


def helpers():
    return [thread for thread in threading.enumerate() if "head-start" in thread.name]


@pytest.mark.parametrize(
    "options",
    [{}, {"quantize": "int8"}, {"quantize": "int4"}, {"dtype": "float32"}, {"gguf_file": "m.gguf"}],
)
def test_the_same_weights_are_made_in_the_memory_that_is_ready(
    options, tiny_folder, tmp_path, reserved
):
    if "gguf_file" in options:
        tiny_folder = tmp_path
        tiny_gguf(tmp_path / "m.gguf", "llama", "Q4_K_M")
    settings = Settings(device="cpu", **options)
    with contextlib.closing(HeadStart()) as early:
        early.begin(tiny_folder, settings)
        loaded = load_model(tiny_folder, settings, early)
    plain = load_model(tiny_folder, settings)
    [(address, size, _)] = reserved
    tensors = loaded.model.weights.tensors
    assert any(address <= tensor.data_ptr() < address + size for tensor in tensors)
    assert size <= loaded.model.weights.nbytes
    assert all(map(torch.equal, tensors, plain.model.weights.tensors))
    assert loaded.info.weight_digests == plain.info.weight_digests


@pytest.mark.parametrize("outgrown", [False, True])
def test_an_arena_gives_back_only_what_no_tensor_took(outgrown):
    arena = WeightArena()
    memory = np.frombuffer(arena.reserve(1 << 20), np.uint8)
    memory[:] = 1
    taken = arena.zeros((5000,), torch.uint8)
    arena.zeros((2 << 20,), torch.uint8) if outgrown else arena.trim()
    assert taken.all()
    assert not memory[1 << 16 :].any()


@pytest.mark.parametrize("error", [KeyboardInterrupt, ModelLoadError])
def test_a_load_that_ends_early_leaves_nothing(error, tiny_folder, reserved, monkeypatch):
    def fail(*args):
        raise error("stop")

    monkeypatch.setattr(sources, "read_tokenizer", fail)
    with pytest.raises(error) as caught:
        LLM(tiny_folder, device="cpu")
    assert caught.traceback
    assert [block() for _, _, block in reserved] == [None]
    assert not helpers()
    assert gc.isenabled()


def test_nothing_is_reserved_when_memory_is_short(tiny_folder, reserved, monkeypatch):
    size = (tiny_folder / "model.safetensors").stat().st_size
    monkeypatch.setattr(head_start, "available_bytes", lambda device: 2 * size)
    LLM(tiny_folder, device="cpu").close()
    assert not reserved


def test_a_model_loads_when_no_helper_can_start(tiny_folder, monkeypatch):
    start = threading.Thread.start

    def refuse(thread):
        if "head-start" in thread.name:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with LLM(tiny_folder, device="cpu") as llm:
        assert llm.sync.generate([1], max_tokens=1).token_ids


def test_a_gpu_is_started_on_another_thread_and_its_failure_waits(tiny_folder, monkeypatch, caplog):
    calls = []

    def warm_up(device):
        calls.append((device.type, threading.current_thread() is threading.main_thread()))
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(head_start, "single_device", lambda settings: torch.device("cuda", 0))
    monkeypatch.setattr(head_start, "warm_up_gpu", warm_up)
    for backend in ("auto", "reference"):
        with contextlib.closing(HeadStart()) as early:
            early.begin(tiny_folder, Settings(backend=backend))
    assert calls == [("cuda", False)]
    assert not helpers()
    assert not [record for record in caplog.records if record.levelname != "DEBUG"]


def test_the_collector_is_left_as_the_program_had_it():
    gc.disable()
    try:
        with collector_paused():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()
    gc.freeze()
    try:
        with collector_paused():
            assert not gc.isenabled()
            many = [[] for _ in range(100_000)]
        assert many
        assert gc.isenabled()
        assert gc.get_freeze_count()
    finally:
        gc.unfreeze()
