"""What runs through transformers' modelling code: its features, its traps and its refusals."""

import asyncio
import gc
import json
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.gpt2 import modeling_gpt2
from transformers.models.olmo import modeling_olmo

from inproc_llm import LLM, DraftModel, ModelLoadError, UnsupportedModelError
from inproc_llm.engine.loader import load
from inproc_llm.engine.loader.load import load_model
from inproc_llm.engine.models.hf_config import is_known
from inproc_llm.engine.models.transformers_backend import TransformersModel, model_types
from inproc_llm.settings import Settings
from tests.engine.models import test_decoder
from tests.engine.models.test_decoder import CROWDED, GREEDY, PROMPTS, generate_together
from tests.families import round_to_int8
from tests.tiny import (
    SMOL,
    assert_greedy_matches,
    byte_tokenizer,
    oracle_logprobs,
    random_prompt,
    save_tiny,
)
from tests.transformers_families import CHECKPOINTS, LONGROPE, WINDOW

GPT2 = "openai-community/gpt2"


def assert_serves(llm, oracle, tolerance=1e-3):
    for reply in generate_together(llm, PROMPTS[:3]):
        assert_greedy_matches(oracle, reply, tolerance)


def through_transformers(monkeypatch):
    monkeypatch.setattr(load, "why_not_native", lambda config: "A test asks for it.")


def test_the_real_gpt2_matches_token_for_token(make_llm, caplog):
    llm = make_llm(GPT2, max_batch_tokens=16)
    assert "unused" not in caplog.text
    oracle = AutoModelForCausalLM.from_pretrained(GPT2, attn_implementation="eager").eval()
    texts = ["The capital of France is", "def fibonacci(n):\n    if n < 2:", "It rained. " * 7]
    replies = generate_together(llm, texts)
    for text, reply in zip(texts, replies, strict=True):
        assert reply.prompt_token_ids == AutoTokenizer.from_pretrained(GPT2).encode(text)
        assert_greedy_matches(oracle, reply)


@pytest.mark.parametrize("name", ["gemma2", "gemma4_text", "gpt2", "granite"])
def test_hidden_states_and_prompt_logprobs_are_the_models_own(name, tmp_path, make_llm):
    oracle = CHECKPOINTS[name](tmp_path)
    prompt = random_prompt(30)
    layers = list(range(oracle.config.num_hidden_layers + 1))
    reply = make_llm(tmp_path, **CROWDED).sync.generate(
        prompt, max_tokens=1, hidden_states=layers, prompt_logprobs=0
    )
    with torch.no_grad():
        states = oracle(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    for layer in layers:
        found = reply.hidden_states[layer]
        torch.testing.assert_close(found, states[layer][0], atol=2e-3, rtol=1e-3)
    expected = oracle_logprobs(oracle, prompt)[range(29), prompt[1:]].tolist()
    found = [entry.logprob for entry in reply.prompt_logprobs[1:]]
    assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", ["gpt2", "mixtral", "gemma3-published"])
def test_weights_are_updated_from_a_state_dict(name, tmp_path, make_llm):
    oracle = CHECKPOINTS[name](tmp_path)
    llm = make_llm(tmp_path)
    assert_serves(llm, oracle)
    for parameter in oracle.parameters():
        parameter.data.copy_(parameter.data.flip(0))
    llm.sync.update_weights(oracle.state_dict())
    assert_serves(llm, oracle)


def test_a_transformers_model_can_be_the_draft_model(tmp_path, make_llm):
    oracle = CHECKPOINTS["gemma2"](tmp_path)
    llm = make_llm(tmp_path, speculate=DraftModel(tmp_path), draft_tokens=3)
    assert_serves(llm, oracle)
    assert llm.stats().accepted_tokens == llm.stats().drafted_tokens > 0


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("name", ["gemma2", "mixtral"])
def test_int8_matches_transformers_on_rounded_weights(name, backend, tmp_path, make_llm):
    oracle = CHECKPOINTS[name](tmp_path)
    round_to_int8(oracle)
    assert_serves(make_llm(tmp_path, quantize="int8", backend=backend), oracle, tolerance=2e-3)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("name", ["gemma3_text", "gpt2"])
def test_bfloat16_is_as_close_to_float32_as_in_transformers(name, backend, tmp_path, make_llm):
    oracle = CHECKPOINTS[name](tmp_path)
    rounded = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    llm = make_llm(tmp_path, dtype="bfloat16", backend=backend)
    our_error = their_error = 0
    for prompt in (random_prompt(200, seed) for seed in range(4)):
        chosen = range(199), prompt[1:]
        exact, theirs = (oracle_logprobs(model, prompt)[chosen] for model in (oracle, rounded))
        entries = llm.sync.generate(prompt, max_tokens=1, prompt_logprobs=0).prompt_logprobs[1:]
        our_error += (torch.tensor([entry.logprob for entry in entries]) - exact).abs().mean()
        their_error += (theirs - exact).abs().mean()
    assert 0 < our_error < 1.3 * their_error


@pytest.mark.parametrize("max_context", [32, None])
def test_longrope_has_one_set_of_frequencies_whatever_the_batch(max_context, tmp_path, make_llm):
    settings = {"original_max_position_embeddings": 32}
    save_tiny(tmp_path, "phi3", rope_parameters=dict(LONGROPE), **settings)
    factors = LONGROPE["short_factor" if max_context else "long_factor"]
    fixed = {**LONGROPE, "short_factor": factors, "long_factor": factors}
    oracle = save_tiny(tmp_path / "fixed", "phi3", rope_parameters=fixed, **settings)
    llm = make_llm(tmp_path, max_context=max_context)
    neighbour = random_prompt(17 if max_context else 60)
    short, _ = generate_together(llm, [random_prompt(5), neighbour])
    assert_greedy_matches(oracle, short)
    assert_greedy_matches(oracle, llm.sync.generate(neighbour, **GREEDY))


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_moe-windowed"])
def test_the_back_end_also_runs_the_decoders_mixtures(name, tmp_path, make_llm, monkeypatch):
    through_transformers(monkeypatch)
    oracle = test_decoder.CHECKPOINTS[name](tmp_path)
    assert_serves(make_llm(tmp_path, **CROWDED), oracle)


def test_asking_for_recordings_that_cannot_be_made_is_not_ignored(tmp_path, make_llm, caplog):
    CHECKPOINTS["mixtral"](tmp_path)
    make_llm(tmp_path, graphs="load")
    assert "graphs='load' has no effect" in caplog.text


def test_layers_that_share_keys_share_their_pages(tmp_path):
    CHECKPOINTS["gemma4_text"](tmp_path)
    model = load_model(tmp_path, Settings(backend="reference")).model
    assert [part.shape[-1] for part in model.cache_specs] == [8, 16]


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("phimoe", {"sliding_window": WINDOW, "num_local_experts": 4}),  # It passes no window.
        ("stablelm", {"partial_rotary_factor": 0.5}),  # It forwards no keywords.
        (
            "deepseek_v3",  # Its values are narrower than its keys.
            {
                "num_key_value_heads": 6,
                "kv_lora_rank": 16,
                "q_lora_rank": 16,
                "qk_rope_head_dim": 8,
                "qk_nope_head_dim": 8,
                "v_head_dim": 12,
            },
        ),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_unlisted_type_that_agrees_with_itself_runs(
    model_type, config, dtype, tmp_path, make_llm
):
    assert model_type not in model_types.TESTED
    oracle = save_tiny(tmp_path, model_type, **config)
    llm = make_llm(tmp_path, dtype=dtype, **CROWDED)
    if dtype == "float32":
        assert_serves(llm, oracle)
    else:
        assert len(llm.sync.generate(PROMPTS[0], **GREEDY).token_ids) == GREEDY["max_tokens"]


@pytest.mark.skipif(not is_known("sarvam_moe"), reason="this transformers lacks the type")
def test_a_fused_tensor_is_split_by_the_shapes_of_its_parts(tmp_path, make_llm):
    sizes = {"head_dim": 12, "moe_intermediate_size": 20, "n_group": 1, "topk_group": 1}
    oracle = save_tiny(tmp_path, "sarvam_moe", num_experts=4, num_experts_per_tok=2, **sizes)
    assert any("query_key_value" in name for name in load_file(tmp_path / "model.safetensors"))
    assert_serves(make_llm(tmp_path), oracle)


def mix_neighbouring_rows(monkeypatch):
    plain = modeling_olmo.OlmoMLP.forward

    def convolved(self, x):
        return plain(self, x + torch.nn.functional.pad(x, (0, 0, 1, -1)))

    monkeypatch.setattr(modeling_olmo.OlmoMLP, "forward", convolved)


def rotate_by_largest_position(monkeypatch):
    plain = modeling_olmo.OlmoRotaryEmbedding.forward

    def stretched(self, x, position_ids):
        return plain(self, x, position_ids / (4 if position_ids.max() > 400 else 1))

    monkeypatch.setattr(modeling_olmo.OlmoRotaryEmbedding, "forward", stretched)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", [mix_neighbouring_rows, rotate_by_largest_position])
def test_an_unlisted_type_that_differs_is_refused(fault, dtype, tmp_path, monkeypatch):
    save_tiny(tmp_path, "olmo")
    LLM(tmp_path, dtype=dtype).close()
    fault(monkeypatch)
    with pytest.raises(UnsupportedModelError, match=r"'olmo'.*differ from its own forward pass"):
        LLM(tmp_path, dtype=dtype)


def test_an_unknown_attention_keyword_is_refused(tmp_path, monkeypatch):
    CHECKPOINTS["gpt2"](tmp_path)
    plain = modeling_gpt2.GPT2Attention.forward

    def with_bias(self, *args, **keywords):
        return plain(self, *args, **keywords, position_bias=torch.ones(1))

    monkeypatch.setattr(modeling_gpt2.GPT2Attention, "forward", with_bias)
    with pytest.raises(UnsupportedModelError, match="its attention takes position_bias"):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "config", "reason"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of type conv"),
        ("llama4_text", {}, "chunked_attention"),
        ("llama4_text", {"layer_types": ["full_attention"] * 2}, "place in the batch"),
        ("t5", {}, "has an encoder"),
        ("vit", {}, "cannot be built as a language model"),
        ("bloom", {"max_position_embeddings": None}, "no context length"),
        ("qwen2_vl", {}, "text-only checkpoint"),
    ],
)
def test_what_the_config_rules_out_needs_no_weights(model_type, config, reason, tmp_path):
    small = {"model_type": model_type, "num_hidden_layers": 2, **config}
    (tmp_path / "config.json").write_text(json.dumps(small))
    with pytest.raises(UnsupportedModelError, match=reason):
        LLM(tmp_path, tokenizer=byte_tokenizer())


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [("bloom", "mask|interface"), ("bert", "neither causal nor a sliding window")],
)
def test_attention_that_is_not_ours_to_replace_is_refused(
    model_type, reason, tmp_path, monkeypatch
):
    # BERT stands for an encoder that the loader does not know by its config.
    monkeypatch.setattr("inproc_llm.engine.loader.kinds._is_encoder", lambda config: False)
    save_tiny(tmp_path, model_type)
    with pytest.raises(UnsupportedModelError, match=reason):
        LLM(tmp_path)


@pytest.mark.parametrize("model_type", ["falcon", "gptj"])
def test_a_type_whose_code_changed_between_versions_is_right_or_refused(
    model_type, tmp_path, make_llm
):
    oracle = save_tiny(tmp_path, model_type, rotary_dim=4)
    try:
        llm = make_llm(tmp_path, **CROWDED)
    except UnsupportedModelError as error:
        assert "mask" in str(error) or "interface" in str(error)
    else:
        assert_serves(llm, oracle)


def test_a_head_that_was_trained_apart_is_not_tied(tmp_path, make_llm):
    oracle = CHECKPOINTS["gemma2"](tmp_path, tie_word_embeddings=False)
    config = tmp_path / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "tie_word_embeddings": True}))
    assert_serves(make_llm(tmp_path), oracle)


@pytest.mark.parametrize("lost", ["experts.3.w1", "experts.3.w2", "self_attn.q_proj"])
def test_a_lost_tensor_is_an_error(lost, tmp_path):
    CHECKPOINTS["mixtral"](tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    kept = {name: tensor.clone() for name, tensor in tensors.items() if lost not in name}
    assert len(kept) < len(tensors)
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(ModelLoadError, match=r"model\.layers\.0\."):
        LLM(tmp_path)


def test_two_models_run_at_once_and_leave_transformers_as_it_was(tmp_path, make_llm):
    oracles = [CHECKPOINTS[name](tmp_path / name) for name in ("gemma2", "gpt_neox")]
    llms = [make_llm(tmp_path / name) for name in ("gemma2", "gpt_neox")]

    async def both():
        return await asyncio.gather(*(llm.generate(PROMPTS[0], **GREEDY) for llm in llms))

    for oracle, reply in zip(oracles, asyncio.run(both()), strict=True):
        assert_greedy_matches(oracle, reply)


def test_dropping_the_model_frees_its_weights_without_the_collector(tmp_path):
    CHECKPOINTS["mixtral"](tmp_path)
    gc.disable()
    try:
        model = load_model(tmp_path, Settings()).model
        assert isinstance(model, TransformersModel)
        tensors = [weakref.ref(tensor) for tensor in model.weights.tensors]
        del model
        assert not any(tensor() is not None for tensor in tensors)
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_the_comparison_at_load_passes_real_bfloat16_weights(backend, make_llm, monkeypatch):
    native = make_llm(SMOL).sync.chat("What is the capital of France?", max_tokens=7)
    through_transformers(monkeypatch)
    monkeypatch.setattr("inproc_llm.engine.models.transformers_backend.model.TESTED", frozenset())
    reply = make_llm(SMOL, backend=backend).sync.chat(native.messages[:-1], max_tokens=7)
    assert reply.text == native.text
