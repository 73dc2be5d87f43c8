"""A stand-in for a CUDA stream and its graphs, on the CPU, as lazy as CUDA is allowed to be.

Queued copies and graph launches run only when something waits for them, so a pinned buffer that is
reused too early gives wrong tokens. A capture runs nothing and a replay runs none of the model's
Python, so a stale address or a host read gives wrong tokens too.
"""

import contextlib
from collections import deque

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from inproc_llm.engine.core import EngineCore
from inproc_llm.engine.loader.load import load_model
from inproc_llm.engine.ops.cuda.graphs import GraphReplayer
from inproc_llm.engine.ops.host_io import AsyncHostIO
from inproc_llm.engine.ops.request_table import SAMPLE_ROW_WORDS
from inproc_llm.engine.output_queue import OutputQueue
from inproc_llm.engine.runner import kv_cache, mapped_cache, model_runner
from inproc_llm.engine.runner.recordings import Recordings
from inproc_llm.engine.sizing import choose_sizes
from inproc_llm.engine.types import EngineRequest
from inproc_llm.options import SamplingParams
from inproc_llm.settings import Settings
from tests.pretend_memory import PretendMemory

_aten = torch.ops.aten
_DEPEND_ON_DATA = {
    _aten._local_scalar_dense.default,
    _aten.nonzero.default,
    _aten.masked_select.default,
    _aten.bincount.default,
}


def poisoned(shape, dtype):
    return torch.full(shape, torch.nan if dtype.is_floating_point else 2**7 - 1, dtype=dtype)


@contextlib.contextmanager
def unobserved():
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


class PretendGpu(TorchDispatchMode):
    """A `DeviceStream` and a `Capturer`. While entered, it keeps torch calls in stream order."""

    def __init__(self):
        super().__init__()
        self.pending = deque()
        self.given = self.done = 0
        self.log = []
        self.tape = None
        self.eager_calls = 0
        """The torch calls outside graphs, any of which a real device could make wait."""
        self.memory = PretendMemory(self.wait)

    def give(self, work):
        self.pending.append(work)
        self.given += 1

    def run_until(self, place):
        with unobserved():
            while self.done < place:
                self.done += 1
                self.pending.popleft()()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.is_view or func is _aten._unsafe_view.default:
            return func(*args, **kwargs)
        if self.tape is None:
            self.eager_calls += 1
            self.wait()
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            self.tape.append(lambda: func(*args, **kwargs))
            return kwargs.get("out", args[0])
        if func in _DEPEND_ON_DATA:
            raise RuntimeError(f"{func} is not permitted while a stream is capturing")
        return self._record(lambda: func(*args, **kwargs), func(*args, **kwargs))

    def _record(self, call, like):
        def blank(x):  # Integers may be used as indices before the capture ends.
            return torch.full_like(x, torch.nan if x.is_floating_point() else 0)

        results = tree_map_only(torch.Tensor, blank, like)

        def replay():
            for target, value in zip(tree_leaves(results), tree_leaves(call()), strict=True):
                if target is not None:
                    target.copy_(value)

        self.tape.append(replay)
        return results

    def kernel(self, function, like=lambda *args, **kwargs: None):
        """`function` as one launch, whatever it does inside. `like` gives its result's shape."""

        def launch(*args, **kwargs):
            with unobserved():
                if self.tape is not None:
                    return self._record(lambda: function(*args, **kwargs), like(*args, **kwargs))
                self.eager_calls += 1
                self.wait()
                return function(*args, **kwargs)

        return launch

    # DeviceQueue

    def attach(self):
        pass

    def pinned(self, words):
        return poisoned((words,), torch.int32)

    def copy(self, target, source, words):
        self.log.append("copy")
        self.give(lambda: target[:words].copy_(source[:words]))

    def new_event(self):
        return _Event(self)

    def wait(self):
        self.run_until(self.given)

    # Capturer

    def capture(self, run):
        self.log.append("capture")
        tape = self.tape = []
        try:
            run()
        finally:
            self.tape = None

        def launch():
            self.log.append("launch")
            self.give(lambda: [work() for work in tape])

        return launch

    def release(self):
        self.wait()


class _Event:
    def __init__(self, gpu):
        self.gpu, self.place = gpu, 0

    def set(self):
        self.place = self.gpu.given

    def wait(self):
        if self.place > self.gpu.done:
            self.gpu.log.append("wait")
        self.gpu.run_until(self.place)


def load_reference(folder):
    return load_model(folder, Settings(device="cpu", backend="reference")).model


class Rig:
    """An engine loop that the test drives by hand, with or without a pretended GPU."""

    def __init__(self, model, gpu=None, drafter=None, images=None, **settings):
        settings = Settings(**{"kv_cache_tokens": 2048, "max_running": 8} | settings)
        self.gpu = gpu or contextlib.nullcontext()
        with self.gpu:
            speculator = drafter and drafter.speculator
            sizes = choose_sizes(model, 512, settings, speculator and speculator.model)
            self.core = EngineCore(model, sizes, settings, drafter, lambda _: None, images)

    def submit(self, prompt, **sampling):
        return self.submit_request(EngineRequest(prompt, SamplingParams(**sampling), stream=True))

    def submit_request(self, request):
        output_queue = OutputQueue(None, self.core.drop)
        self.core.enqueue(self.core.accept(request, output_queue))
        return output_queue

    def step(self, count=1):
        with self.gpu, torch.no_grad():
            for _ in range(count):
                self.core.step()
                self.core.wake_callers()

    def drain(self):
        while self.core.has_work:
            self.step()
        assert self.core.pool.used == 0
        assert not self.core.groups
        if isinstance(self.gpu, PretendGpu):
            self.gpu.memory.check()

    def run(self, requests):
        """The updates of each `(prompt, sampling)`, all submitted at once."""
        output_queues = [self.submit(prompt, **sampling) for prompt, sampling in requests]
        self.drain()
        return [output_queue.receive_blocking() for output_queue in output_queues]


def tokens_of(updates, sample=0):
    return [token for update in updates if update.sample == sample for token in update.token_ids]


def _nothing(*arguments):
    return None


def _batch_like(prompt_ids, schedule, *others):
    return (*[prompt_ids] * 3, *[schedule[0, 1:]] * 2)


def _pass_like(like, slots, *others):
    return (*[like] * 4, slots.new_zeros(len(slots) + 1), slots, slots)


# The reference operations that read the host, each with the shape of its result.
_KERNELS = {
    "attention": lambda queries, *_: queries,
    "prepare_inputs": _batch_like,
    "causal_conv": lambda x, *_: x,
    "delta_rule": lambda qkv, gates, heads, *_: qkv[:, : heads.value_heads * heads.value_dim],
    "count_drafts": lambda spans, batch: spans.new_zeros(len(batch.seq_lens), 2),
    "log_drafts": _nothing,
    "copy_entries": _nothing,
    "map_slots": lambda batch, offset: batch.positions,
    "prepare_context": lambda prompt_ids, *_: (prompt_ids,) * 3,
    "prepare_pass": _pass_like,
    "prepare_picks": lambda like, *_: (like.new_zeros(len(like), SAMPLE_ROW_WORDS), *[like] * 3),
    "edit_logits": lambda logits, *_: logits.float(),
    "sample": lambda logits, settings, *_: settings[:, 0].clone(),
    **dict.fromkeys(("scatter", "fill_rows", "logprobs", "verify", "append_drafts"), _nothing),
}


def put_on_gpu(model, patch, fused=True, draft_model=None, maps=True, early=False):
    """Give `model` overlapped steps, graphs, and a cache that grows, with NaN in unused pages.

    With `fused`, the reference operations that read the host count as kernels, which do not.
    Without `maps`, the driver cannot map memory and the cache moves. Without `early`, the common
    sizes are not recorded at load, which here takes long.
    """
    gpu = PretendGpu()
    patch.setattr(model_runner, "select_host_io", lambda device: AsyncHostIO(device, gpu))
    patch.setattr(kv_cache, "is_accelerator", lambda device: True)
    patch.setattr(kv_cache, "_FIRST_SIZE", {"page": 4, "slot": 1})
    patch.setattr(mapped_cache, "_STEP_BYTES", 0)
    if maps:
        patch.setattr(mapped_cache, "VirtualMemory", lambda device: gpu.memory)
    if not early:
        patch.setattr(Recordings, "record_common", lambda *arguments, **keywords: None)
    patch.setattr(torch.Tensor, "new_empty", _new_poisoned)
    for ops in {own.ops for own in (model, draft_model) if own is not None}:
        patch.setattr(ops, "new_replayer", lambda: GraphReplayer(gpu))
        for name, like in _KERNELS.items() if fused else ():
            patch.setattr(ops, name, gpu.kernel(getattr(ops, name), like))
    return gpu


def _new_poisoned(x, *shape, dtype=None, device=None):
    return poisoned(shape if isinstance(shape[0], int) else shape[0], dtype or x.dtype)
