import pytest
import torch


@pytest.fixture
def seeded_and_poisoned():
    """An output that a kernel does not write must not look right by chance."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)  # Which fills `empty` tensors with NaN.
