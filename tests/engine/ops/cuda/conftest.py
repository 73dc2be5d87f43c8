import functools
import os

import pytest
import torch


@pytest.fixture(autouse=True)
def patch_once_a_launch(monkeypatch):
    """The interpreter patches `triton.language` anew at each inner call, a quarter of its time."""
    if not os.environ.get("TRITON_INTERPRET"):
        return
    from triton.runtime import interpreter

    patch, launch = functools.cache(interpreter._patch_lang), interpreter.GridExecutor.__call__

    def launch_afresh(*arguments, **options):
        patch.cache_clear()  # The last launch has undone its patches.
        return launch(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


@pytest.fixture
def seeded_and_poisoned():
    """An output that a kernel does not write must not look right by chance."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)  # Which fills `empty` tensors with NaN.
