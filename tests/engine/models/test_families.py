"""Every family in docs/models.md against transformers, through the whole engine."""

import re
from functools import partial
from pathlib import Path

import pytest

from inproc_llm.engine.models.config import MODEL_TYPES
from inproc_llm.engine.models.transformers_backend.model_types import TESTED
from tests import transformers_families
from tests.engine.models import test_decoder
from tests.engine.models.test_decoder import CROWDED, PROMPTS, HalfRightDrafts, generate_together
from tests.tiny import assert_greedy_matches, save_tiny
from tests.tiny_vision import save_tiny_vision

CHECKPOINTS = {
    "llama": save_tiny,
    "mistral": partial(save_tiny, model_type="mistral", sliding_window=9),
    "qwen2": partial(save_tiny, model_type="qwen2"),
    "qwen3": partial(save_tiny, model_type="qwen3", head_dim=16),
    **{
        family: partial(save_tiny_vision, family=family)
        for family in ("idefics3", "smolvlm", "qwen3_vl", "qwen3_vl_moe")
    },
    **test_decoder.CHECKPOINTS,
    **transformers_families.CHECKPOINTS,
}


@pytest.mark.any_device
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_mixed_chunked_preempted_batch_matches_transformers(name, tmp_path, make_llm, caplog):
    oracle = CHECKPOINTS[name](tmp_path)
    prompts = PROMPTS[:5]
    plain = generate_together(make_llm(tmp_path, speculate=None), prompts)
    llm = make_llm(tmp_path, **CROWDED, speculate=HalfRightDrafts(plain), draft_tokens=4)
    assert "unused" not in caplog.text
    for reply in generate_together(llm, prompts):
        assert_greedy_matches(oracle, reply)
    stats = llm.stats()
    assert stats.preemptions > 0
    assert 0 < stats.accepted_tokens < stats.drafted_tokens


def test_the_documented_families_are_the_tested_ones():
    page = (Path(__file__).parents[3] / "docs" / "models.md").read_text()
    rows = re.findall(r"^\|[^|]+\|([^|]+)\| (decoder|transformers) \|", page, re.MULTILINE)
    paths = {kind: path for kinds, path in rows for kind in re.findall(r"`(\w+)`", kinds)}
    assert {kind for kind in paths if paths[kind] == "decoder"} == set(MODEL_TYPES)
    assert paths.keys() >= TESTED
    # The Qwen3.5 checkpoints that are not "-published" have the text types.
    tested = {name.partition("-")[0] for name in CHECKPOINTS} | {"qwen3_5_text", "qwen3_5_moe_text"}
    assert paths.keys() == tested
