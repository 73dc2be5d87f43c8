"""Each family's placeholders, vectors and language model, against transformers'."""

import pytest
import torch

from inproc_llm import LLM
from inproc_llm.engine.loader.load import load_model
from inproc_llm.settings import Settings
from tests.tiny import assert_greedy_matches, random_prompt
from tests.tiny_vision import FAMILIES, oracle_expansion, oracle_vectors, picture, save_tiny_vision


@pytest.fixture(scope="module", params=FAMILIES)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_tiny_vision(folder, request.param), load_model(folder, Settings()).vision


def test_vectors_are_transformers(saved):
    folder, model, vision = saved
    for image in (picture(0), picture(1, 50, 210)):
        marker, (text,), pixels = oracle_expansion(folder, [image])
        inputs = vision.process(image)
        layout = vision.check_inputs(inputs)
        found = vision.encode(inputs, lambda: False)
        assert (vision.marker, layout.text) == (marker, text)
        assert found.shape[:2] == (vision.rules.levels, layout.num_rows)
        torch.testing.assert_close(found, oracle_vectors(model, pixels), atol=1e-4, rtol=1e-4)


def test_text_runs_as_in_transformers(saved):
    folder, model, _ = saved
    with LLM(folder, speculate=None) as llm:
        reply = llm.sync.generate(random_prompt(20), max_tokens=4, temperature=0, logprobs=0)
    assert_greedy_matches(model, reply)
