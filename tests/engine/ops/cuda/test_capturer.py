"""The graphs' memory pool, against a model of what each version of torch does with it."""

import contextlib
import itertools
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from inproc_llm.engine.ops.cuda.stream import CudaCapturer

VERSIONS = [(2, 11), (2, 12), (2, 13), (2, 14)]


class Torch:
    """Counts each pool's users as `CUDAGraph.cpp` does."""

    def __init__(self, patch, version):
        self.users, self.routed, self.refused, self.log = Counter(), set(), set(), []
        self.fault, self.version, self.ids = None, version, itertools.count(1)
        stream = SimpleNamespace(synchronize=lambda: None)
        default = SimpleNamespace(synchronize=lambda: self.log.append("wait"))
        for name, value in {
            "CUDAGraph": lambda: Graph(self),
            "Stream": lambda *args, **kwargs: stream,
            "current_stream": lambda device: stream,
            "default_stream": lambda device: default,
            "device": contextlib.nullcontext,
            "stream": contextlib.nullcontext,
            "graph_pool_handle": lambda: next(self.ids),
        }.items():
            patch.setattr(torch.cuda, name, value)
        patch.setattr(torch._C, "_cuda_endAllocateToPool", self.end_routing, raising=False)
        patch.setattr(torch._C, "_cuda_releasePool", self.release, raising=False)
        patch.setattr(torch, "__version__", "{}.{}.0+cu130".format(*version))
        self.capturer = CudaCapturer(torch.device("cpu"))

    def end_routing(self, device, pool):
        if pool not in self.routed:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        self.routed.remove(pool)

    def release(self, device, pool):
        self.users[pool] -= 1

    def capture(self, fault=None):
        """Returns the graph and its pool."""
        pools = []

        def run():
            self.fault = fault
            pools.extend(self.routed)

        return self.capturer.capture(run), *pools


class Graph:
    def __init__(self, torch):
        self.torch, self.id, self.has_ended = torch, None, False

    def capture_begin(self, pool=None, capture_error_mode=None):
        self.id = pool or next(self.torch.ids)
        assert self.id not in self.torch.refused
        assert self.torch.users.get(self.id, 1) > 0
        self.torch.users[self.id] += 1
        self.torch.routed.add(self.id)
        self.torch.log.append("begin")

    def capture_end(self):
        fault, self.torch.fault = self.torch.fault, None
        if fault == "spoilt" and self.torch.version < (2, 13):
            self.torch.refused.add(self.id)
        else:
            self.torch.routed.remove(self.id)
        self.has_ended = fault != "spoilt"
        if fault:
            raise RuntimeError(fault)

    def pool(self):
        if not self.has_ended:
            raise RuntimeError("Called CUDAGraph::pool() without a preceding successful capture.")
        return self.id

    def raw_cuda_graph_exec(self):
        return 1

    def __del__(self):
        if self.has_ended or self.torch.version >= (2, 14):
            self.torch.release(None, self.id)


@pytest.mark.parametrize("fault", ["spoilt", "not instantiated"])
@pytest.mark.parametrize("version", VERSIONS)
def test_a_failed_capture_releases_its_pool_exactly_once(monkeypatch, version, fault):
    pretend = Torch(monkeypatch, version)
    first, pool = pretend.capture()
    users = pretend.users[pool]
    with contextlib.suppress(RuntimeError):
        pretend.capture(fault)
    assert not pretend.routed
    second, next_pool = pretend.capture()
    assert (next_pool == pool) == (version >= (2, 13) or fault != "spoilt")
    assert 0 < pretend.users[pool] <= users + 1
    del first, second, pretend.capturer
    assert not any(pretend.users.values())


@pytest.mark.parametrize("version", VERSIONS)
def test_the_pool_outlives_the_graphs_only_where_cublas_may_still_use_it(monkeypatch, version):
    pretend = Torch(monkeypatch, version)
    pool = pretend.capture()[1]
    pretend.capturer.release()
    assert bool(pretend.users[pool]) == (pretend.capture()[1] == pool) == (version == (2, 11))
    with contextlib.suppress(RuntimeError):
        pretend.capture("spoilt")
    assert bool(pretend.users[pool]) == (version == (2, 11))


@pytest.mark.parametrize("version", VERSIONS)
def test_the_default_stream_is_waited_for_before_torch_would(monkeypatch, version):
    pretend = Torch(monkeypatch, version)
    pretend.capture()
    assert pretend.log == (["wait", "begin"] if version == (2, 13) else ["begin"]) * 2
