"""What happens when Triton, the card or a capture lets us down."""

import sys

import pytest
import torch

from inproc_llm.engine.ops import Ops, select_ops
from inproc_llm.engine.ops.cuda.graphs import bucket
from tests.pretend_gpu import Rig, load_reference, put_on_gpu, tokens_of

CARD = torch.device("cuda", 0)
OPS_MODULE = "inproc_llm.engine.ops.cuda.ops"


def assert_plain_torch(caplog, cause):
    ops = select_ops(CARD, torch.bfloat16)
    assert (type(ops), ops.device, ops.name) == (Ops, CARD, "reference")
    [warning] = caplog.messages
    assert cause in warning


@pytest.fixture
def new_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))


def failing_probe(monkeypatch, error):
    def probe(self):
        raise error

    pytest.importorskip("triton")
    monkeypatch.setattr(f"{OPS_MODULE}.CudaOps.__init__", Ops.__init__)  # It allocates on the card.
    monkeypatch.setattr(f"{OPS_MODULE}.CudaOps.probe", probe)


def test_an_old_card(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert_plain_torch(caplog, "compute capability is 7.5")


def test_no_triton(new_card, monkeypatch, caplog):
    for name in [name for name in sys.modules if name.startswith("inproc_llm.engine.ops.cuda")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr("inproc_llm.engine.ops.cuda")
    monkeypatch.setitem(sys.modules, "triton", None)
    assert_plain_torch(caplog, "import of triton")


def test_no_c_compiler(new_card, monkeypatch, caplog):
    failing_probe(monkeypatch, RuntimeError("Failed to find C compiler"))
    assert_plain_torch(caplog, "Failed to find C compiler")


def test_a_full_card_is_not_taken_for_a_broken_one(new_card, monkeypatch):
    failing_probe(monkeypatch, torch.OutOfMemoryError("CUDA out of memory"))
    with pytest.raises(torch.OutOfMemoryError):
        select_ops(CARD, torch.bfloat16)


def test_buckets_hold_their_rows_and_waste_little():
    sizes = [bucket(rows) for rows in range(1, 4097)]
    assert all(rows <= size <= max(rows + 7, 1.25 * rows) for rows, size in enumerate(sizes, 1))
    assert all(bucket(size) == size for size in sizes)
    assert sorted(set(sizes))[:12] == [1, 2, 4, 8, 16, 24, 32, 40, 48, 56, 64, 80]


@pytest.fixture
def run_with_failures(tiny_folder, monkeypatch):
    """Makes the first captures fail, checks the tokens, and returns what the device was given."""

    def run(error, count):
        model, request = load_reference(tiny_folder), ([5], {"max_tokens": 10})
        expected = tokens_of(Rig(model).run([request])[0])
        gpu = put_on_gpu(model, monkeypatch)
        capture, errors = gpu.capture, [error] * count

        def spoilt(work):
            graph = capture(work)
            if errors:
                raise errors.pop()
            return graph

        gpu.capture = spoilt
        assert tokens_of(Rig(model, gpu).run([request])[0]) == expected
        return gpu.log

    return run


def test_a_capture_that_was_spoilt_by_chance_is_made_again(run_with_failures, caplog):
    log = run_with_failures(RuntimeError("operation failed during capture"), 2)
    assert (log.count("capture"), log.count("launch")) == (4, 16)
    assert not caplog.messages


def test_captures_that_always_fail_are_given_up_with_one_warning(run_with_failures, caplog):
    log = run_with_failures(RuntimeError("operation failed during capture"), 100)
    assert (log.count("capture"), log.count("launch")) == (4, 0)
    [warning] = caplog.messages
    assert "operation failed during capture" in warning
    assert 'graphs="load"' in warning


def test_a_capture_without_memory_is_tried_again_once_torch_has_freed_its_cache(
    run_with_failures, monkeypatch, caplog
):
    emptied = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    log = run_with_failures(torch.OutOfMemoryError("CUDA out of memory"), 1)
    assert (log.count("capture"), log.count("launch")) == (3, 18)
    assert len(emptied) == 2  # The first is at load.
    assert not caplog.messages


@pytest.mark.parametrize(("failures", "captures", "launches"), [(2, 3, 9), (100, 4, 0)])
def test_a_size_with_no_memory_for_its_graph_runs_without_and_warns_once(
    run_with_failures, caplog, failures, captures, launches
):
    log = run_with_failures(torch.OutOfMemoryError("CUDA out of memory"), failures)
    assert (log.count("capture"), log.count("launch")) == (captures, launches)
    [warning] = caplog.messages
    assert "no memory for a CUDA graph" in warning
