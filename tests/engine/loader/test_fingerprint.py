"""A weight's digest does not depend on the machine that takes it."""

import pytest
import torch

from inproc_llm.engine.loader.fingerprint import tensor_digest


@pytest.mark.parametrize("size", [0, 7, 4084, 64 * 4084, 1_000_003])
def test_few_threads_and_many_give_the_same_digest(size, monkeypatch):
    tensor = torch.randn(size, generator=torch.Generator().manual_seed(0)).bfloat16()
    digests = set()
    for threads in (1, 64):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        digests.add(tensor_digest(tensor))
    assert len(digests) == 1
