"""Llama, Mistral, Qwen2 and Qwen3 against transformers, alone and in a mixed batch."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.engine.support import ALONE, BACKENDS, ENDLESS, together
from tests.tiny import (
    SMOL,
    assert_greedy_matches,
    oracle_logprobs,
    random_prompt,
    save_tiny,
    smol_oracle,
)

_STRETCHED = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_STRETCHED}
_YARN = {"rope_type": "yarn", **_STRETCHED}
_LATER_LAYERS_WINDOWED = {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1}
MODELS = {
    "llama-biases-shards": {"attention_bias": True, "mlp_bias": True, "shard_size": "60KB"},
    "llama-llama3-tied": {"rope_parameters": _LLAMA3, "tie_word_embeddings": True},
    "llama-ungrouped": {"num_key_value_heads": 6, "rms_norm_eps": 0.1},
    "mistral-window-one-kv": {"sliding_window": 7, "num_key_value_heads": 1},
    "mistral-wide-heads": {"sliding_window": None, "head_dim": 40},
    "qwen2-window-tied": {"tie_word_embeddings": True, **_LATER_LAYERS_WINDOWED},
    "qwen2-yarn": {"rope_parameters": _YARN},
    "qwen3-yarn-biases": {"head_dim": 32, "rope_parameters": _YARN, "attention_bias": True},
    "qwen3-window": {"head_dim": 18, **_LATER_LAYERS_WINDOWED},
}
PROMPTS = [random_prompt(length, seed=length) for length in (1, 90, 16, 33, 2, 47)]
GREEDY = {"max_tokens": 10, "logprobs": 0, **ENDLESS}
CHUNKED = {"max_batch_tokens": 23}
HALVES = [torch.bfloat16, torch.float16]
QUESTIONS = ["Name three rivers.", "What is 12 times 12? Explain each step.", "Écris un poème 🌧"]


@pytest.fixture(scope="module", params=MODELS)
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model_type, config = request.param.partition("-")[0], MODELS[request.param]
    return folder, save_tiny(folder, model_type, **copy.deepcopy(config))


def prompt_logprobs(llm, token_ids):
    reply = llm.sync.generate(token_ids, max_tokens=0, prompt_logprobs=0)
    return torch.tensor([entry.logprob for entry in reply.prompt_logprobs[1:]])


def error_ratio(llm, exact, rounded, token_ids):
    """Our mean distance from the `exact` model's logprobs, over the `rounded` model's."""
    following = torch.tensor(token_ids[1:])[:, None]
    truth, theirs = (
        oracle_logprobs(model, token_ids)[:-1].gather(1, following)[:, 0]
        for model in (exact, rounded)
    )
    return (prompt_logprobs(llm, token_ids) - truth).abs().mean() / (theirs - truth).abs().mean()


@pytest.mark.any_device
@pytest.mark.parametrize("backend", BACKENDS)
def test_fp32_is_transformers_alone_and_in_a_mixed_batch(checkpoint, backend, make_llm, device):
    folder, oracle = checkpoint
    llm = make_llm(folder, backend=backend, **ALONE, **CHUNKED)
    assert llm.stats().backend == {"auto": torch.device(device).type}.get(backend, backend)
    alone = [llm.sync.generate(prompt, **GREEDY) for prompt in PROMPTS[:2]]
    for reply in alone + together(llm, [llm.generate(prompt, **GREEDY) for prompt in PROMPTS]):
        assert len(reply.token_ids) == GREEDY["max_tokens"]
        assert_greedy_matches(oracle, reply)


@pytest.mark.any_device
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_precision_is_as_close_to_fp32_as_transformers(checkpoint, dtype, make_llm):
    folder, oracle = checkpoint
    rounded = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    for backend in BACKENDS:
        llm = make_llm(folder, backend=backend, dtype=dtype, **CHUNKED)
        # Both are rounding noise, whose mean over one prompt varies by about a tenth.
        ratios = [error_ratio(llm, oracle, rounded, random_prompt(400, seed)) for seed in range(4)]
        assert sum(ratios) / len(ratios) < 1.2, backend


@pytest.mark.any_device
@pytest.mark.parametrize("count", [1, 24])
def test_decoding_in_bf16_at_widths_whose_inputs_a_gpu_splits(tmp_path, make_llm, count):
    wide = {"hidden_size": 640, "intermediate_size": 1100, "num_attention_heads": 4}
    oracle = save_tiny(tmp_path, "qwen3", head_dim=128, **wide)
    rounded = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    llm = make_llm(tmp_path, dtype="bfloat16", **ALONE)
    options = {**GREEDY, "max_tokens": 240 // count, "temperature": 1, "seed": 0}
    ours = theirs = 0
    for reply in llm.sync.generate_batch([PROMPTS[4]] * count, **options):
        text, output = reply.prompt_token_ids + reply.token_ids, torch.tensor(reply.token_ids)
        truth, other = (
            oracle_logprobs(model, text)[-len(output) - 1 : -1].gather(1, output[:, None])[:, 0]
            for model in (oracle, rounded)
        )
        ours += (torch.tensor([entry.logprob for entry in reply.logprobs]) - truth).abs().sum()
        theirs += (other - truth).abs().sum()
    assert ours < 1.5 * theirs


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_the_cpu_ops_give_the_same_bits_alone_and_in_any_batch(checkpoint, dtype, make_llm):
    folder, _ = checkpoint
    options = {**GREEDY, "logprobs": 5}
    alone = make_llm(folder, dtype=dtype, graphs=None, **ALONE)
    expected = [alone.sync.generate(prompt, **options).logprobs for prompt in PROMPTS]
    for settings in ({}, {"max_batch_tokens": 7, "kv_cache_tokens": 112, "graphs": "load"}):
        llm = make_llm(folder, dtype=dtype, **settings)
        replies = together(llm, [llm.generate(prompt, **options) for prompt in PROMPTS * 2])
        assert [reply.logprobs for reply in replies] == expected * 2
        assert llm.stats().cached_tokens or llm.stats().preemptions


@pytest.mark.any_device
@pytest.mark.parametrize("stored", HALVES, ids=str)
def test_a_half_precision_checkpoint_keeps_its_type_unless_told(stored, tmp_path, make_llm):
    save_tiny(tmp_path, "qwen3", head_dim=16).to(stored).save_pretrained(tmp_path)
    widened = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    by_default, as_stored, in_fp32 = (
        make_llm(tmp_path, **settings).sync.generate(PROMPTS[1], **GREEDY)
        for settings in ({}, {"dtype": stored}, {"dtype": "float32"})
    )
    assert_greedy_matches(widened, in_fp32)
    assert by_default.logprobs == as_stored.logprobs != in_fp32.logprobs


@pytest.mark.any_device
@pytest.mark.parametrize("backend", BACKENDS)
def test_real_smollm2_in_fp32_is_transformers(backend, smol_llm, make_llm):
    llm = smol_llm if backend == "auto" else make_llm(SMOL, dtype="float32", backend=backend)
    options = {"max_tokens": 12, "logprobs": 0}
    alone = llm.sync.chat(QUESTIONS[0], **options)
    mixed = together(llm, [llm.chat(question, **options) for question in QUESTIONS])
    for question, reply in zip([QUESTIONS[0], *QUESTIONS], [alone, *mixed], strict=True):
        assert reply.prompt_token_ids == llm.tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_dict=False
        )
        assert_greedy_matches(smol_oracle(), reply)
        assert reply.text == llm.tokenizer.decode(reply.token_ids, skip_special_tokens=True)


def test_real_smollm2_in_bf16_is_close_to_fp32_and_the_same_in_a_batch(make_llm):
    llm = make_llm(SMOL, **ALONE)
    options = {"max_tokens": 12, "logprobs": 3}
    alone = [llm.sync.chat(question, **options) for question in QUESTIONS]
    mixed = together(llm, [llm.chat(question, **options) for question in QUESTIONS])
    assert [reply.logprobs for reply in mixed] == [reply.logprobs for reply in alone]
    text = [token for reply in alone for token in reply.prompt_token_ids + reply.token_ids]
    rounded = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16)
    assert error_ratio(llm, smol_oracle(), rounded, text) <= 1
