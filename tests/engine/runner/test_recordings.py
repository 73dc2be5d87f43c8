"""When graphs are made, and that no kernel's first trial falls inside one."""

import pytest

from inproc_llm import DraftModel
from inproc_llm.engine.loader import load
from inproc_llm.engine.ops.host_io import AsyncHostIO
from inproc_llm.engine.ops.replay import Eager
from inproc_llm.engine.ops.request_table import DRAFT
from inproc_llm.engine.runner import input_buffers, model_runner, sampler
from inproc_llm.settings import Settings
from inproc_llm.spec import make_drafter
from tests.engine.runner.test_mapped_cache import run
from tests.engine.test_out_of_memory import limit
from tests.pretend_gpu import PretendGpu, Rig, load_reference, put_on_gpu
from tests.tiny import random_prompt

SMALL = {"max_batch_tokens": 4, "max_running": 1}


@pytest.fixture(scope="module")
def model(tiny_folder):
    return load_reference(tiny_folder)


def sleep_and_wake(rig):
    with rig.gpu:
        rig.core.pool.shrink()
        rig.core.runner.release_memory()
        rig.core.runner.prepare()


def test_common_sizes_are_made_at_load_and_the_others_on_first_need(
    model, monkeypatch, tiny_oracle
):
    monkeypatch.setattr("inproc_llm.engine.sizing._DRAFT_OUTPUTS", 1)
    gpu = put_on_gpu(model, monkeypatch, early=True)
    rig = Rig(model, gpu, max_batch_tokens=16, max_running=1)
    captures = 3 + 4 * 2  # The forward pass at 1, 2 and 16 rows, and four variants at 1 and 2.
    assert gpu.log.count("capture") == captures
    assert rig.core.runner.sampler._token_state is None
    run(rig, random_prompt(34), tiny_oracle)
    rig.run([([1], {"max_tokens": 2, "logprobs": 1})])
    assert gpu.log.count("capture") == captures
    run(rig, random_prompt(7), tiny_oracle)
    assert gpu.log.count("capture") == captures + 1
    sleep_and_wake(rig)
    assert gpu.log.count("capture") == 2 * captures + 1


def test_nothing_is_made_early_for_a_cache_that_will_move(model, monkeypatch):
    rig = Rig(model, put_on_gpu(model, monkeypatch, maps=False, early=True), **SMALL)
    assert "capture" not in rig.gpu.log


def test_a_stage_that_cannot_be_recorded_is_not_run_at_every_size(model, monkeypatch):
    gpu, rows = put_on_gpu(model, monkeypatch, fused=False, early=True), []
    forward = model.forward
    monkeypatch.setattr(model, "forward", lambda *args: rows.append(0) or forward(*args))
    sleep_and_wake(Rig(model, gpu, max_batch_tokens=8))
    assert len(rows) == 3  # The warm-up, and one try each at load and on waking.


@pytest.mark.parametrize("graphs", ["lazy", "load"])
def test_a_size_that_does_not_fit_does_not_fail_the_load(model, monkeypatch, tiny_oracle, graphs):
    gpu = put_on_gpu(model, monkeypatch, early=True)
    limit(monkeypatch, model.ops, "silu_and_mul", [1])
    rig = Rig(model, gpu, graphs=graphs, max_batch_tokens=2, max_running=1)
    run(rig, random_prompt(3), tiny_oracle)


def test_a_capture_that_is_spoilt_at_load_is_not_left_for_a_step(model, monkeypatch, tiny_oracle):
    gpu, errors = put_on_gpu(model, monkeypatch), [RuntimeError("operation failed during capture")]
    capture = gpu.capture

    def spoilt_once(work):
        if errors:
            raise errors.pop()
        return capture(work)

    gpu.capture = spoilt_once
    rig = Rig(model, gpu, graphs="load", max_batch_tokens=1)
    gpu.log.clear()
    run(rig, [1], tiny_oracle)
    assert "capture" not in gpu.log


@pytest.mark.parametrize("most", [2, 1])
def test_with_graphs_made_at_load_running_out_of_memory_brings_no_capture(
    model, monkeypatch, tiny_oracle, caplog, most
):
    rig = Rig(model, put_on_gpu(model, monkeypatch), graphs="load", **SMALL)
    with monkeypatch.context() as patch:
        limit(patch, model.ops, "silu_and_mul", [most])
        rig.gpu.log.clear()
        # Hidden states are taken outside the graph, so they need memory of their own.
        rig.run([(random_prompt(4), {"max_tokens": 1, "hidden_states": (1,)})])
    assert "capture" not in rig.gpu.log
    rig.gpu.log.clear()
    run(rig, [1, 2, 3], tiny_oracle, 1)
    assert "capture" not in rig.gpu.log
    are_dropped = any("graphs were dropped" in message for message in caplog.messages)
    assert are_dropped == ("launch" not in rig.gpu.log) == (most == 1)
    if are_dropped:
        sleep_and_wake(rig)
        rig.gpu.log.clear()
        run(rig, [1], tiny_oracle, 1)
        assert "launch" in rig.gpu.log and "capture" not in rig.gpu.log


class Watching(Eager):
    """Knows whether a stage is running."""

    is_running = False

    def run(self, stages):
        self.is_running = True
        super().run(stages)
        self.is_running = False


def test_no_first_trial_falls_inside_a_stage(tiny_folder, monkeypatch):
    """A trial reads the host, which would cost that stage its graphs."""
    pytest.importorskip("triton")
    from inproc_llm.engine.ops.cuda.ops import CudaOps

    watching, trials, gpu = Watching(), [], PretendGpu()
    # Every trial fails, so plain torch does the work.
    monkeypatch.setattr(
        CudaOps, "_try", lambda ops, name, *_: trials.append((name, watching.is_running))
    )
    monkeypatch.setattr(CudaOps, "new_replayer", lambda ops: watching)
    monkeypatch.setattr(load, "select_ops", lambda device, dtype, _: CudaOps(device, dtype))
    monkeypatch.setattr(model_runner, "select_host_io", lambda device: AsyncHostIO(device, gpu))
    monkeypatch.setattr(sampler, "_CELLS_AT_ONCE", 5)
    monkeypatch.setattr(input_buffers, "_PAGES_AT_ONCE", -2 * DRAFT - 10)  # 14 cells at once.
    gpu.give = lambda work: work()
    settings = Settings(device="cpu", speculate=DraftModel(tiny_folder), draft_tokens=2)
    loaded = load.load_model(tiny_folder, settings)
    drafter = make_drafter(loaded, settings)
    rig = Rig(loaded.model, None, drafter, max_batch_tokens=24, max_running=2)
    assert {"attention", "append_drafts", "fill_rows"} <= {name for name, _ in trials}
    trials.clear()
    every_path = [
        {"temperature": 1.0, "top_k": 5},
        {"logprobs": 2, "logprobs_mode": "processed"},
        {"repetition_penalty": 1.2, "logprobs": 1},
        {"allowed_token_ids": tuple(range(30))},
        {"logits_processors": (lambda tokens, logits: logits,)},
        {"hidden_states": (1,)},
    ]
    rig.run([(random_prompt(13), {"max_tokens": 4, **options}) for options in every_path])
    assert rig.core.totals["drafted_tokens"]
    assert not trials
    # These two have a width of the request's choosing.
    unrecorded = [{"prompt_logprobs": 3}, {"logprobs": 40}]
    rig.run([(random_prompt(9), {"max_tokens": 2, **options}) for options in unrecorded])
    assert not trials
