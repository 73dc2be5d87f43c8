"""Trained heads in the engine: in recordings, beside overlap, and across changes of its state."""

import dataclasses
import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from inproc_llm import DraftModel, InvalidRequestError, ModelLoadError, UnsupportedModelError
from inproc_llm.engine.loader.load import load_model
from inproc_llm.engine.ops.formats import INT8
from inproc_llm.settings import Settings
from inproc_llm.spec import make_drafter
from inproc_llm.spec.cost import StepCost
from inproc_llm.spec.ngram import NgramProposer
from tests.families import rewrite, save_family
from tests.pretend_gpu import Rig, put_on_gpu, tokens_of
from tests.spec.heads import add_mtp, save_dflash, save_eagle3
from tests.tiny import random_model, random_prompt, save_tiny

SAVERS = {
    "eagle3": save_eagle3,
    "dflash": save_dflash,
    "dspark": partial(save_dflash, markov_rank=8),
}
# At this temperature the shared noise often decides, so even a random head is often right.
HOT = {"temperature": 4.0, "seed": 1, "max_tokens": 40, "ignore_eos": True}


@pytest.fixture(params=SAVERS)
def head(request, tmp_path, tiny_folder, monkeypatch):
    """It drafts alone: lookup remembers earlier replies, and would take over."""
    monkeypatch.setattr(NgramProposer, "propose", lambda self, seqs, budget: [None] * len(seqs))
    return DraftModel(SAVERS[request.param](tmp_path / request.param, tiny_folder))


def watch_drafts(drafter):
    """A dict that gets each draft, with the head's logprobs, under the tokens before it."""
    drafts, receive = {}, drafter.receive

    def watched(made):
        drafts.update({tuple(seq.tokens): draft for seq, draft in made.items()})
        receive(made)

    drafter.receive = watched
    return drafts


def outcome(llm, prompt):
    """The drafts' logprobs show whether the head's cache held what it should."""
    drafts = watch_drafts(llm._runtime.engine._core.drafter)
    reply = llm.sync.generate(prompt, **HOT)
    assert 3 < reply.usage.accepted_tokens < reply.usage.drafted_tokens
    return reply.token_ids, drafts.copy()


def speculator_of(llm):
    return llm._runtime.engine._call(lambda core: core.drafter.speculator).result()


def test_recordings_chunks_prefix_hits_and_sleep_change_no_draft(make_llm, head):
    prompt, settings = random_prompt(49), {"speculate": head, "draft_tokens": 3}
    expected = outcome(make_llm(graphs=None, **settings), prompt)
    llm = make_llm(max_batch_tokens=7, graphs="load", **settings)
    llm.sync.generate([*prompt[:32], prompt[32] ^ 1], max_tokens=1)  # It parts right after a page.
    assert outcome(llm, prompt) == expected
    cached = llm.stats().cached_tokens
    assert outcome(llm, prompt) == expected
    assert llm.stats().cached_tokens == cached + 48
    llm.sync.sleep()
    llm.sync.wake()
    assert outcome(llm, prompt) == expected


def test_a_head_follows_a_weight_update(make_llm, head, tmp_path):
    prompt, settings = random_prompt(40), {"speculate": head, "draft_tokens": 3}
    save_tiny(tmp_path / "newer", seed=3)
    llm = make_llm(**settings)
    before = outcome(llm, prompt)
    llm.sync.update_weights(random_model(seed=3).state_dict())
    assert (
        before != outcome(llm, prompt) == outcome(make_llm(tmp_path / "newer", **settings), prompt)
    )


@pytest.mark.any_device
def test_a_quantised_head_drafts_for_a_quantised_model(make_llm, head):
    settings = {"quantize": "int8", "dtype": "float32"}
    expected = make_llm(speculate=None, **settings).sync.generate([1, 2, 3], **HOT).token_ids
    llm = make_llm(speculate=dataclasses.replace(head, quantize="int8"), draft_tokens=3, **settings)
    assert outcome(llm, [1, 2, 3])[0] == expected
    assert speculator_of(llm).model.layers[0].attention.qkv.matrix.format == INT8


def rig_with(head, folder, patch, on_gpu, **drafting):
    settings = Settings(device="cpu", backend="reference", speculate=head, **drafting)
    loaded = load_model(folder, settings)
    drafter = make_drafter(loaded, settings)
    # Real heads are small beside their targets, which these are not.
    drafter._cost, observe = StepCost(0.05), drafter.observe
    drafter.observe = lambda step, seconds: observe(step, 1 + 0.02 * step.num_passes)
    return Rig(loaded.model, put_on_gpu(loaded.model, patch) if on_gpu else None, drafter)


def test_on_a_gpu_it_drafts_in_graphs_with_one_read_a_step(head, tiny_folder, monkeypatch):
    requests = [(random_prompt(9 + seed, seed), HOT) for seed in range(3)]
    eager = rig_with(head, tiny_folder, monkeypatch, False, draft_tokens=3)
    wanted = watch_drafts(eager.core.drafter)
    expected = list(map(tokens_of, eager.run(requests)))
    rig = rig_with(head, tiny_folder, monkeypatch, True, draft_tokens=3)
    found = watch_drafts(rig.core.drafter)
    assert list(map(tokens_of, rig.run(requests))) == expected
    both = wanted.keys() & found.keys()
    assert len(both) > 30
    for tokens in both:
        assert found[tokens].token_ids == wanted[tokens].token_ids
        assert found[tokens].logprobs == pytest.approx(wanted[tokens].logprobs, abs=1e-4)
    output_queue = rig.submit(requests[0][0], **HOT)
    rig.step(8)
    rig.gpu.log.clear()
    rig.gpu.eager_calls = 0
    rig.step(2)
    launches = {"eagle3": 1 + 3, "dflash": 3, "dspark": 3 + 3}[head.model.name]
    assert rig.gpu.log == ["copy", *["launch"] * (2 + launches), "copy", "wait"] * 2
    assert rig.gpu.eager_calls == 0
    rig.drain()
    assert tokens_of(output_queue.receive_blocking()) == expected[0]


@pytest.mark.parametrize("draft_tokens", [None, 3])
def test_steps_with_a_heads_drafts_overlap(head, tiny_folder, monkeypatch, draft_tokens):
    options = [{}, {"logprobs": 1, "presence_penalty": 0.5}, {"allowed_token_ids": (*range(200),)}]
    requests = [
        (random_prompt(20, n), HOT | {"temperature": 9.0} | o) for n, o in enumerate(options)
    ]
    plain = Rig(load_model(tiny_folder, Settings(device="cpu", backend="reference")).model)
    expected = list(map(tokens_of, plain.run(requests)))
    rig, overlapped = rig_with(head, tiny_folder, monkeypatch, True, draft_tokens=draft_tokens), []
    launch = rig.core.runner.launch_forward
    rig.core.runner.launch_forward = lambda *arguments: (
        overlapped.append(rig.core._in_flight is not None) or launch(*arguments)
    )
    assert list(map(tokens_of, rig.run(requests))) == expected
    assert rig.core.totals["accepted_tokens"] > 40
    assert sum(overlapped) >= 0.9 * len(overlapped[1:])


def test_beside_overlap_lookup_finds_its_place_again_after_an_edit(
    tiny_folder, tmp_path, monkeypatch
):
    head, prompt = DraftModel(save_eagle3(tmp_path, tiny_folder)), random_prompt(40)
    requests = [(prompt, HOT | {"temperature": 1.0, "max_tokens": 120})]
    text = prompt + tokens_of(rig_with("auto", tiny_folder, monkeypatch, False).run(requests)[0])
    text[62] ^= 1
    rig = rig_with(head, tiny_folder, monkeypatch, True, draft_tokens=3)
    rig.core.drafter._sources[1]._recent.add(text)
    rig.run(requests)
    assert rig.core.totals["accepted_tokens"] > 75


def test_a_head_that_is_never_right_is_rested(head, tiny_folder, monkeypatch):
    rig, passes = rig_with(head, tiny_folder, monkeypatch, False), []
    observe = type(rig.core.drafter).observe

    def timed(step, seconds):
        passes.append(step.num_passes)
        observe(rig.core.drafter, step, 1 + 0.1 * step.num_tokens + 0.2 * bool(step.num_passes))

    rig.core.drafter.observe = timed
    # The bias decides the token, and no head knows of it.
    bias = {3: 100.0, 8: 100.0, 13: 100.0}
    rig.run([([1, 2], {"max_tokens": 300, "temperature": 1.0, "seed": 0, "logit_bias": bias})])
    assert sum(map(bool, passes[-200:])) < 60


def test_copies_of_the_targets_matrices_are_not_held_twice(make_llm, tiny_folder, tmp_path):
    folder, theirs = (
        save_dflash(tmp_path, tiny_folder),
        load_file(tiny_folder / "model.safetensors"),
    )
    bare = speculator_of(make_llm(speculate=DraftModel(folder))).model.weights.nbytes
    copies = {"embed_tokens.weight": theirs["model.embed_tokens.weight"]}
    copies["lm_head.weight"] = theirs["lm_head.weight"]
    rewrite(folder, load_file(folder / "model.safetensors") | copies, dict)
    assert speculator_of(make_llm(speculate=DraftModel(folder))).model.weights.nbytes == bare


@pytest.mark.parametrize(
    ("settings", "layers"),
    [
        ({"eagle_config": {}}, (2, 3, 3)),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 5]}}, (1, 3, 6)),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 4, 6]}}, (2, 4, 6)),
        ({"eagle_config": {}, "eagle_aux_hidden_state_layer_ids": [0, 2, 5]}, (0, 2, 5)),
        ({"eagle_aux_hidden_state_layer_ids": [0, 2, 5]}, (0, 2, 5)),
        ({"eagle_config": {}, "target_layer_ids": [0, 2, 4]}, (1, 3, 5)),
        ({"architectures": ["LlamaForCausalLM"]}, (0, 1, 6)),
    ],
)
def test_each_layout_numbers_the_layers_in_its_own_way(make_llm, tmp_path, settings, layers):
    save_family(tmp_path / "target", "gpt_oss", num_hidden_layers=6)
    head = DraftModel(save_eagle3(tmp_path / "head", tmp_path / "target", **settings))
    assert speculator_of(make_llm(tmp_path / "target", speculate=head)).aux_layers == layers


@pytest.mark.parametrize(
    ("kind", "settings", "error", "words"),
    [
        ("eagle3", {"target_hidden_size": 64}, InvalidRequestError, "hidden size of 64, not 72"),
        ("eagle3", {"vocab_size": 32000}, InvalidRequestError, "another model.*32,000, not 275"),
        ("eagle3", {"eagle_config": {}}, InvalidRequestError, r"hidden states \[2, 1, -1\]"),
        ("dflash", {"num_target_layers": 36}, InvalidRequestError, "layer count of 36, not 2"),
        ("dflash", {"architectures": ["DFlash2DraftModel"]}, UnsupportedModelError, "DFlash2"),
        ("eagle3", {"speculators_model_type": "peagle"}, UnsupportedModelError, "'peagle'"),
        ("eagle3", {"num_hidden_layers": 2}, UnsupportedModelError, "2 layers of EAGLE-3"),
        ("dspark", {"markov_head_type": "rnn"}, UnsupportedModelError, "markov_head_type='rnn'"),
        ("dspark", {"markov_rank": 0}, UnsupportedModelError, "tensor markov_head.markov_w1"),
        ("dflash", {"output_multiplier": 0.2}, UnsupportedModelError, "output_multiplier=0.2"),
        ("dflash", {"block_size": 128}, UnsupportedModelError, "block_size=128"),
        ("dflash", {"hidden_act": "gelu"}, UnsupportedModelError, "gelu"),
        ("dflash", {"layer_types": ["linear_attention"] * 2}, UnsupportedModelError, "linear_att"),
        ("eagle3", {"quantization_config": {"quant_method": "fp8"}}, UnsupportedModelError, "FP8"),
        ("dflash", {"block_size": "16"}, ModelLoadError, "block_size is '16'"),
        ("dspark", {"mask_token_id": None}, ModelLoadError, "mask_token_id is None"),
        ("dspark", {"mask_token_id": 275}, ModelLoadError, "mask_token_id is 275"),
        ("dflash", {"dflash_config": [1]}, ModelLoadError, r"dflash_config is \[1\]"),
        ("dflash", {"use_swa": True}, UnsupportedModelError, "use_swa=True"),
        ("eagle3", {"is_neox_style": False}, UnsupportedModelError, "is_neox_style=False"),
        ("eagle3", {"rope_parameters": {"full_attention": {}}}, UnsupportedModelError, "each type"),
        ("dspark", {"rope_scaling": {"partial_rotary_factor": 0.5}}, UnsupportedModelError, "to 1"),
        ("eagle3", {"rms_norm_eps": "1e-5"}, ModelLoadError, "rms_norm_eps is '1e-5'"),
        ("eagle3", {"intermediate_size": 40.0}, ModelLoadError, "intermediate_size is 40.0"),
        ("eagle3", {"draft_vocab_size": 0}, ModelLoadError, "draft_vocab_size is 0"),
        ("eagle3", {"fc_norm": True}, ModelLoadError, "missing, such as fc_norm.0.weight"),
        ("eagle3", {"intermediate_size": 48}, ModelLoadError, "do not fit its config"),
        ("eagle3", {"draft_vocab_size": 99}, ModelLoadError, "no tensor d2t"),
    ],
)
def test_a_head_that_cannot_be_used_is_a_clear_error(
    make_llm, tiny_folder, tmp_path, kind, settings, error, words
):
    folder = SAVERS[kind](tmp_path, tiny_folder)
    config = json.loads((folder / "config.json").read_text()) | settings
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(error, match=words):
        make_llm(speculate=DraftModel(folder))


@pytest.mark.parametrize(
    ("kind", "settings", "from_anchor", "causal"),
    [
        ("dspark", {}, True, False),
        ("dspark", {"dspark_bonus_anchor": True}, False, False),
        ("dspark", {"speculators_model_type": "dspark"}, False, False),
        ("dspark", {"num_target_layers": 5, "target_num_hidden_layers": 2}, True, False),
        ("dflash", {"architectures": ["Qwen3ForCausalLM"], "causal": True}, False, True),
    ],
)
def test_what_a_block_drafts_and_sees_follows_the_layout(
    make_llm, tiny_folder, tmp_path, kind, settings, from_anchor, causal
):
    head = DraftModel(SAVERS[kind](tmp_path, tiny_folder, **settings))
    config = speculator_of(make_llm(speculate=head)).model.config
    assert (config.sample_from_anchor, config.causal) == (from_anchor, (causal, causal))


def test_a_head_that_does_not_fit_in_memory_is_a_clear_error(make_llm, head, monkeypatch):
    monkeypatch.setattr("inproc_llm.engine.loader.heads.available_bytes", lambda device: 1000)
    with pytest.raises(ModelLoadError, match="no room in memory for the head"):
        make_llm(speculate=head)


def test_a_head_used_wrongly_is_a_clear_error(make_llm, tiny_folder, tmp_path):
    folder = save_dflash(tmp_path, tiny_folder)
    with pytest.raises(UnsupportedModelError, match=r"cannot run alone.*speculate=DraftModel"):
        make_llm(folder)
    with pytest.raises(InvalidRequestError, match="draft_tokens=6 is more than the 5"):
        make_llm(speculate=DraftModel(folder), draft_tokens=6)


class _Marker:
    """Unpickling it would make a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_pickled_weights_are_read_as_tensors_and_nothing_else(make_llm, tiny_folder, tmp_path):
    folder = save_eagle3(tmp_path / "head", tiny_folder)
    settings, path = (
        {"speculate": DraftModel(folder), "draft_tokens": 3},
        folder / "pytorch_model.bin",
    )
    expected, tensors = (
        outcome(make_llm(**settings), [1, 2]),
        load_file(folder / "model.safetensors"),
    )
    torch.save(tensors, path)
    (folder / "model.safetensors").unlink()
    assert outcome(make_llm(**settings), [1, 2]) == expected
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ModelLoadError, match="truncated or damaged"):
        make_llm(**settings)
    torch.save({"state": tensors}, path)
    with pytest.raises(ModelLoadError, match="does not hold a state dict"):
        make_llm(**settings)
    torch.save(tensors | {"extra": _Marker(tmp_path / "ran")}, path)
    with pytest.raises(ModelLoadError, match="more than tensors"):
        make_llm(**settings)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_qwen3_5_drafts_with_its_own_head_and_no_token_changes(make_llm, tmp_path, family):
    save_family(tmp_path, family)
    add_mtp(tmp_path)
    prompts, options = [random_prompt(n, n) for n in (1, 30, 150)], HOT | {"logprobs": 1, "n": 2}
    plain = make_llm(tmp_path, speculate=None, prefix_cache=False)
    expected = [reply.choices for reply in plain.sync.generate_batch(prompts, **options)]
    llm = make_llm(tmp_path, draft_tokens=4, max_batch_tokens=24, kv_cache_tokens=320)
    assert [reply.choices for reply in llm.sync.generate_batch(prompts, **options)] == expected
    assert llm.stats().accepted_tokens > 40
    assert speculator_of(make_llm(tmp_path)).aux_layers == (3,)


def test_an_update_says_once_that_it_leaves_the_mtp_head(make_llm, tmp_path, caplog):
    save_family(tmp_path, "qwen3_5_text")
    add_mtp(tmp_path)
    llm = make_llm(tmp_path)
    for _ in range(2):
        llm.sync.update_weights(load_file(tmp_path / "model.safetensors"))
    assert caplog.text.count("`mtp.*` tensors are left out") == 1


def test_a_broken_mtp_head_costs_only_its_drafts(make_llm, tmp_path, caplog):
    save_family(tmp_path, "qwen3_5_text")
    add_mtp(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["mtp.fc.weight"]
    rewrite(tmp_path, tensors, dict)
    assert speculator_of(make_llm(tmp_path)) is None
    assert "lookup alone" in caplog.text and "fc.weight" in caplog.text
