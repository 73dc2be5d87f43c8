"""Each head's logits are its authors', since a mistake there costs acceptance and nothing else."""

import asyncio
from functools import partial

import pytest
import torch
from transformers import Qwen3Config

from inproc_llm import DraftModel
from inproc_llm.engine.ops import request_table as rt
from inproc_llm.spec import heads
from tests.families import save_family
from tests.spec import oracles
from tests.tiny import random_prompt
from tests.turnstile import gather_in_one_step

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

_WINDOW = {"use_sliding_window": True, "sliding_window": 7}
_MIXED = {**_WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}
_QWEN3 = partial(oracles.speculators_eagle3, kind=Qwen3Config)
HEADS = {
    "EAGLE-3 of SpecForge": ("qwen3", oracles.specforge_eagle3),
    "EAGLE-3 with a norm for each layer": (
        "qwen3_moe",
        partial(oracles.specforge_eagle3, fc_norm=True),
    ),
    "EAGLE-3 of speculators": ("llama", oracles.speculators_eagle3),
    "EAGLE-3 for gpt-oss": (
        "gpt_oss",
        partial(
            oracles.speculators_eagle3,
            norm_before_fc=True,
            norm_before_residual=True,
            eagle_aux_hidden_state_layer_ids=[1, 4],
            layer_settings={"attention_bias": True, "rope_parameters": _YARN},
        ),
    ),
    "EAGLE-3.1 with Qwen3's layer": ("qwen3", partial(_QWEN3, fc_norm=True, norm_output=True)),
    "EAGLE-3 through transformers": ("gemma2", oracles.speculators_eagle3),
    "DFlash": ("qwen3", oracles.dflash),
    "DFlash of 16, with no layers stated": (
        "qwen3_moe",
        partial(oracles.dflash, block_size=16, layer_ids=()),
    ),
    "DFlash with a causal window": (
        "gpt_oss",
        partial(oracles.dflash, attention_bias=True, **_MIXED),
    ),
    "DFlash with a window both ways": ("llama", partial(oracles.dflash, is_causal=False, **_MIXED)),
    "DFlash through transformers": ("gemma2", oracles.dflash),
    "DFlash of speculators": ("qwen3", partial(oracles.speculators_block, algorithm="dflash")),
    "DSpark of SpecForge": ("qwen3", oracles.specforge_dspark),
    "DSpark of speculators": (
        "gpt_oss",
        partial(oracles.speculators_block, algorithm="dspark", markov_rank=12),
    ),
    "DSpark after its anchor": (
        "qwen3",
        partial(oracles.speculators_block, algorithm="dspark", sample_from_anchor=False),
    ),
}


def watch_drafts(patch):
    """A list that gets for each draft token: `top_k`, the length, the draft so far, the logits."""
    seen, draft_from = [], heads.draft_from

    def watched(ops, logits, settings, context, *scratch):
        draft_from(ops, logits, settings, context, *scratch)
        for row, words in enumerate(settings.tolist()):
            if not words[rt.SLOT]:
                continue
            place = words[rt.DRAFT_INDEX]
            draft = context.inputs.table[words[rt.SLOT], rt.DRAFT :][:place].tolist()
            seen.append((words[rt.TOP_K], words[rt.POSITION] - place, draft, logits[row].clone()))

    patch.setattr(heads, "draft_from", watched)
    return seen


def check_against(oracle, llm, seen, shared=32):
    """Through chunks, shared and cached prefixes, and preemption, in one batch."""
    start, tail = random_prompt(shared), random_prompt(8, 2)
    # These part right after a page, whose last row EAGLE pairs with the token there.
    parting = [[*start, *own, *tail] for own in ([5, 6], [7], [7, 8])]
    prompts = [random_prompt(1), random_prompt(21, 1), *parting]

    async def run():
        # At this temperature the shared noise often decides, so even a random head is often right.
        options = {"temperature": 4.0, "max_tokens": 34, "ignore_eos": True, "seed": 1}
        # `top_k` keeps nearly every token, and is there to tell the requests apart.
        calls = (llm.generate(p, top_k=270 + n, **options) for n, p in enumerate(prompts))
        return await gather_in_one_step(llm, calls)

    replies, stats = asyncio.run(run()), llm.stats()
    assert 10 < stats.accepted_tokens < stats.drafted_tokens - 10
    assert stats.preemptions
    assert replies[-1].usage.cached_tokens == shared
    assert {len(draft) for _, _, draft, _ in seen} == {0, 1, 2}
    texts = [reply.prompt_token_ids + reply.token_ids for reply in replies]
    with torch.no_grad():
        for top_k, length, draft, logits in seen:
            if length <= len(text := texts[top_k - 270]):
                torch.testing.assert_close(logits, oracle(text[:length], draft), atol=5e-4, rtol=0)


SETTINGS = {"graphs": None, "draft_tokens": 3, "max_batch_tokens": 20, "kv_cache_tokens": 160}


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, "auto") for name in HEADS]
    + [(name, "reference") for name in HEADS if name.endswith(("SpecForge", "ways"))],
)
def test_logits_are_the_authors(name, backend, tmp_path, make_llm, monkeypatch):
    family, make_head = HEADS[name]
    settings = {"head_dim": 12, "sliding_window": 9} if family == "gemma2" else {}
    target = save_family(tmp_path / "target", family, num_hidden_layers=4, **settings)
    with torch.compiler.set_stance("force_eager"):
        oracle, seen = make_head(tmp_path / "head", target), watch_drafts(monkeypatch)
        head = DraftModel(tmp_path / "head")
        llm = make_llm(tmp_path / "target", speculate=head, backend=backend, **SETTINGS)
        check_against(oracle, llm, seen)


@pytest.mark.parametrize(
    ("family", "backend"), [("qwen3_5_text", "reference"), ("qwen3_5_moe_text", "auto")]
)
def test_logits_of_qwen3_5s_own_head(family, backend, tmp_path, make_llm, monkeypatch):
    target = save_family(tmp_path, family)
    oracle, seen = oracles.mtp(tmp_path, target), watch_drafts(monkeypatch)
    llm = make_llm(tmp_path, backend=backend, **SETTINGS | {"kv_cache_tokens": 256})
    check_against(oracle, llm, seen, shared=64)
