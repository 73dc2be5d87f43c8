"""Adapters come and go at random under overlapped steps, beside a head's drafts."""

import random

import pytest
import torch

from inproc_llm import DraftModel
from inproc_llm.engine.loader.adapters import read_adapter
from inproc_llm.engine.loader.load import load_model
from inproc_llm.engine.lora.layout import LoraLayout
from inproc_llm.settings import Settings
from inproc_llm.spec import make_drafter
from tests.adapters import random_adapter
from tests.engine.lora.test_lora_versions import submit
from tests.engine.runner.test_overlap import assert_greedy
from tests.families import save_family
from tests.pretend_gpu import Rig, put_on_gpu, tokens_of
from tests.spec.heads import add_mtp, save_eagle3
from tests.tiny import random_prompt

KINDS = [{}, {"use_dora": True}, {"r": 9}, {"r": 13}]
# Each ends just short of a page, so that a reply soon needs another.
PROMPTS = [random_prompt(length, length) for length in (15, 30, 31)]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_every_reply_is_its_own_versions_and_nothing_is_left(tmp_path, monkeypatch, family):
    base, speculate = save_family(tmp_path, family), "auto"
    if family == "qwen3":
        speculate = DraftModel(save_eagle3(tmp_path / "head", tmp_path))
    else:
        add_mtp(tmp_path)
    settings = Settings(device="cpu", backend="reference", speculate=speculate, draft_tokens=2)
    loaded = load_model(tmp_path, settings)
    model, drafter = loaded.model, make_drafter(loaded, settings)
    oracles, layout = {None: base}, LoraLayout(model.weights)
    for seed, kind in enumerate(KINDS):
        adapted = random_adapter(base, seed, **kind)
        oracles[layout.pack("a", read_adapter(adapted, None))] = adapted
    gpu = put_on_gpu(model, monkeypatch)
    monkeypatch.setattr(model.ops, "lora_add", gpu.kernel(model.ops.lora_add))
    rig = Rig(model, gpu, drafter, max_loras=2, kv_cache_tokens=80, max_batch_tokens=32)
    core, rng, versions, requests = rig.core, random.Random(1), list(oracles), []

    for turn in range(16):
        # Larger adapters come later, so that the slots grow under running steps.
        adapter, prompt = rng.choice(versions[: 2 + turn // 3]), rng.choice(PROMPTS)
        requests.append((submit(rig, adapter, 6, prompt), prompt, oracles[adapter]))
        with gpu, torch.no_grad():
            if turn % 5 == 4:
                core.drop(requests.pop(rng.randrange(-3, 0))[0])
            core.loras.set_loaded(rng.sample(versions[1:], rng.randrange(2)))
        for _ in range(rng.choice([0, 1, 1, 2, 6])):
            rig.step()
            with gpu:
                core.loras.sweep()
    rig.drain()

    for queue, prompt, oracle in requests:
        assert_greedy(oracle, prompt, tokens_of(queue.receive_blocking()), 6)
    assert core.scheduler.preemptions and core.totals["drafted_tokens"]
    with gpu:
        core.loras.set_loaded([])
        core.loras.sweep()
    assert core.runner.loras.num_slots == 0
    assert all(root.lora_name is None for *_, root in core.pool._directory.entries.values())
