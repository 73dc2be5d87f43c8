"""Whole GGUF models, against transformers on the weights that the `gguf` package reads."""

import json
import logging
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from inproc_llm import LLM, DraftModel, InvalidRequestError, ModelLoadError
from inproc_llm.engine.loader import load
from tests.adapters import random_adapter
from tests.engine.loader.test_load import assert_serves
from tests.engine.lora.test_lora_kinds import check_mixed, load_all, run_mixed
from tests.gguf_files import FAMILIES, TYPES, tiny_gguf
from tests.tiny import END, oracle_logprobs, random_prompt

LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0}
LLAMA3 |= {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
GREEDY = {"max_tokens": 6, "logprobs": 0, "temperature": 0, "ignore_eos": True}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my modèle-Q4_K_M.gguf"


def assert_batch_invariant(llm):
    prompts = [random_prompt(length, seed=length) for length in (3, 40, 17)]
    together = llm.sync.generate_batch(prompts, **GREEDY)
    for prompt, reply in zip(prompts, together, strict=True):
        alone = llm.sync.generate(prompt, **GREEDY)
        assert [one.logprob for one in alone.logprobs] == [one.logprob for one in reply.logprobs]


@pytest.mark.any_device
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family, path, make_llm, exact_bits):
    oracle = tiny_gguf(path, family, "Q4_K_M")
    assert_serves(make_llm(path, dtype="float32", backend="reference"), oracle)
    llm = make_llm(path, dtype="float32", prefix_cache=False)
    assert_serves(llm, oracle)
    if exact_bits and family not in ("mixtral", "qwen2_moe"):  # Those run torch's kernels too.
        assert_batch_invariant(llm)
    if exact_bits and family == "qwen3_moe":
        assert_batch_invariant(make_llm(path, dtype="bfloat16", prefix_cache=False))


@pytest.mark.slow
@pytest.mark.parametrize("family", sorted({*FAMILIES} - {"mixtral"}))
def test_transformers_reads_the_same_model(family, path, make_llm):
    tiny_gguf(path, family, "Q4_K_M")
    # transformers does not take the experts' widths from the file.
    widths = FAMILIES[family] if family.endswith("moe") else {}
    theirs = AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32, **widths
    )
    assert_serves(make_llm(path, dtype="float32"), theirs.eval())


@pytest.mark.any_device
def test_every_type_in_one_file(path, make_llm, exact_bits):
    kinds = iter(TYPES * 2)
    oracle = tiny_gguf(path, "llama", lambda name: next(kinds), config={"attention_bias": True})
    assert_serves(make_llm(path, dtype="float32"), oracle)
    if exact_bits:  # In 16 bits the kernels round activations.
        assert_batch_invariant(make_llm(path, dtype="bfloat16", prefix_cache=False))


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("F32", "float32"), ("F16", "float16"), ("BF16", "bfloat16"), ("Q4_K_M", "bfloat16")],
)
def test_the_dtype_follows_the_file(kind, dtype, path, make_llm):
    oracle = tiny_gguf(path, "llama", kind)
    llm, prompt = make_llm(path, prefix_cache=False), random_prompt(30)
    assert llm._runtime.dtype == getattr(torch, dtype)
    reply = llm.sync.generate(prompt, **GREEDY)
    expected = oracle_logprobs(oracle, prompt + reply.token_ids)[len(prompt) - 1 :]
    for row, token, found in zip(expected, reply.token_ids, reply.logprobs, strict=False):
        assert found.logprob == pytest.approx(row[token].item(), abs=0.25)
    assert_batch_invariant(llm)


@pytest.mark.parametrize(
    "rope",
    [
        LLAMA3,
        LLAMA3 | {"factor": 8.0, "original_max_position_embeddings": 32, "high_freq_factor": 3.0},
        {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0},
        {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    ],
)
def test_rotary_scaling(rope, path, make_llm):
    context = 16384 if rope["rope_type"] == "llama3" else 512
    config = {"rope_parameters": dict(rope), "max_position_embeddings": context}
    oracle = tiny_gguf(path, config=config)
    llm = make_llm(path, dtype="float32")
    assert_serves(llm, oracle, random_prompt(200))
    if rope is LLAMA3:
        assert llm._runtime.info.config.rope_parameters == LLAMA3


def test_a_sliding_window(path, make_llm):
    keys = {"llama.attention.sliding_window": 8}
    oracle = tiny_gguf(path, "mistral", config={"sliding_window": 8}, keys=keys)
    assert_serves(make_llm(path, dtype="float32"), oracle)


def test_keys_that_change_nothing(path, make_llm):
    # Qwen3-Coder's files give a width for the shared expert that it lacks.
    neutral = {"expert_shared_feed_forward_length": 0, "expert_gating_func": 1, "pooling_type": 3}
    keys = {f"qwen3moe.{key}": value for key, value in neutral.items()}
    oracle = tiny_gguf(path, "qwen3_moe", keys=keys | {"quantize.imatrix.file": "imatrix.dat"})
    assert_serves(make_llm(path, dtype="float32"), oracle)


def test_older_files_of_mixtures(path, make_llm):
    def unstack(tensors):
        for name in [name for name in tensors if "_exps" in name]:
            data, kind = tensors.pop(name)
            tensors |= {name.replace("_exps", f".{n}"): (one, kind) for n, one in enumerate(data)}

    oracle = tiny_gguf(path, "mixtral", edit=unstack, keys={"general.type": None})
    assert_serves(make_llm(path, dtype="float32"), oracle)
    keys = {f"qwen2moe.expert_{kind}feed_forward_length": None for kind in ("", "shared_")}
    oracle = tiny_gguf(path, "qwen2_moe", keys=keys)
    assert_serves(make_llm(path, dtype="float32"), oracle)


def test_sampling_defaults_and_end_tokens(path, make_llm, caplog):
    tiny_gguf(path)
    assert make_llm(path)._runtime.info.sampling_defaults == {}
    sampling = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "penalty_repeat": 1.05, "mirostat": 2}
    keys = {f"general.sampling.{name}": value for name, value in sampling.items()}
    tiny_gguf(
        path, keys=keys | {"tokenizer.ggml.eot_token_id": 7, "tokenizer.ggml.eom_token_id": 9}
    )
    with caplog.at_level(logging.WARNING):
        info = make_llm(path)._runtime.info
    assert "mirostat" in caplog.text
    expected = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05}
    assert info.sampling_defaults == expected
    assert info.end_token_ids == {7, 9, 256, END}


def test_a_grammar_and_a_draft_model(path, tiny_folder, tiny_oracle, make_llm):
    oracle = tiny_gguf(path, "llama", "Q4_K_M")
    llm = make_llm(path, dtype="float32", speculate=DraftModel(path), draft_tokens=3)
    assert_serves(llm, oracle)
    assert llm.stats().accepted_tokens > 0
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    reply = llm.sync.chat("Well?", response_format=schema | {"additionalProperties": False})
    assert json.loads(reply.text) in ({"ok": True}, {"ok": False})
    drafted = make_llm(tiny_folder, speculate=DraftModel(f"{path.parent}:Q4_K_M"), draft_tokens=2)
    assert_serves(drafted, tiny_oracle)


def test_an_update_takes_the_floats_under_transformers_names(path, make_llm):
    oracle = tiny_gguf(path, "llama", lambda name: "F16" if "attn_q" in name else "Q4_K")
    llm, state = make_llm(path, dtype="float32"), oracle.state_dict()
    with pytest.raises(InvalidRequestError, match=r"cannot be updated.* in int4"):
        llm.sync.update_weights(state)
    # The file has the rows of q in another order, which an update must not be given.
    names = ("model.layers.1.self_attn.q_proj.weight", "model.norm.weight")
    llm.sync.update_weights({name: state[name].mul_(1.5) for name in names})
    assert_serves(llm, oracle)


def test_adapters_of_q_and_k_take_transformers_order_and_ignore_other_rows(path, make_llm):
    oracle = tiny_gguf(path, "llama", "Q4_K_M")
    targets = {"target_modules": ["q_proj", "k_proj"]}
    kinds = {"plain": targets, "dora": targets | {"use_dora": True}}
    check_mixed(make_llm(path, dtype="float32"), oracle, kinds, prompts=[random_prompt(30)])
    # In 16 bits the kernels round activations.
    llm = make_llm(path, dtype="bfloat16", prefix_cache=False)
    load_all(llm, {name: random_adapter(oracle, **kind) for name, kind in kinds.items()})
    for name, reply in run_mixed(llm, [False, *kinds], **GREEDY):
        alone = llm.sync.generate(reply.prompt_token_ids, lora=name, **GREEDY)
        assert [one.logprob for one in alone.logprobs] == [one.logprob for one in reply.logprobs]


def test_quantize_takes_only_floats(path, make_llm, caplog):
    tiny_gguf(path, "llama", "BF16")
    llm = make_llm(path, quantize="int4", prefix_cache=False)
    assert llm._runtime.info.quantization == "int4, int8"
    assert_batch_invariant(llm)
    assert not caplog.records
    tiny_gguf(path, "llama", "Q8_0")
    assert make_llm(path, quantize="int4")._runtime.info.quantization == "GGUF (int8)"
    assert "quantize='int4' has no effect" in caplog.text


@pytest.mark.parametrize(("kind", "advice"), [("F16", "quantize='int8'"), ("Q8_0", "a device_map")])
def test_room_is_judged_before_the_weights_are_fetched(kind, advice, path, monkeypatch):
    tiny_gguf(path, "llama", kind)
    monkeypatch.setattr(load, "available_bytes", lambda device: path.stat().st_size * 3 // 4)
    monkeypatch.delattr("inproc_llm.engine.loader.files.ModelFiles.fetch")
    with pytest.raises(ModelLoadError, match=f"memory free.* use {advice}"):
        LLM(path)


def test_the_file_is_not_kept(path, make_llm):
    oracle = tiny_gguf(path, "llama", "Q4_K_M")
    llm = make_llm(path, dtype="float32")
    assert ".gguf" not in Path("/proc/self/maps").read_text()
    path.write_bytes(b"")
    assert_serves(llm, oracle)
