"""Our decoder's harder families against transformers, through the whole engine."""

import asyncio
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from inproc_llm.engine.loader.sources import open_source
from inproc_llm.engine.models.decoder import build_decoder, why_not_native
from inproc_llm.engine.ops import Ops
from inproc_llm.settings import Settings
from tests.chat import real_assets
from tests.families import (
    CONFIGS,
    random_family,
    round_to_int8,
    save_family,
    save_multimodal,
    save_mxfp4,
)
from tests.tiny import (
    SMALL,
    assert_greedy_matches,
    byte_tokenizer,
    oracle_logprobs,
    random_prompt,
    scripted,
)

REAL_CONFIGS = Path(__file__).parents[4] / "shared" / "data" / "configs"
CHECKPOINTS = {
    "qwen3_moe": partial(save_family, model_type="qwen3_moe"),
    "qwen3_moe-windowed": partial(
        save_family,
        model_type="qwen3_moe",
        norm_topk_prob=True,
        use_sliding_window=True,
        sliding_window=11,
        mlp_only_layers=[],
        decoder_sparse_step=2,
    ),
    "gpt_oss": partial(save_family, model_type="gpt_oss"),
    "gpt_oss-mxfp4": save_mxfp4,
    "qwen3_5": partial(save_family, model_type="qwen3_5_text"),
    "qwen3_5-published": partial(save_multimodal, model_type="qwen3_5", tie_word_embeddings=True),
    "qwen3_5_moe": partial(save_family, model_type="qwen3_5_moe_text"),
    "qwen3_5_moe-published": partial(save_multimodal, model_type="qwen3_5_moe"),
}
GREEDY = {"max_tokens": 14, "ignore_eos": True, "logprobs": 0}
CROWDED = {"kv_cache_tokens": 96, "max_batch_tokens": 19, "max_running": 3}
PROMPTS = [random_prompt(length, seed=length) for length in (45, 1, 30, 2, 29, 46, 17)]


def generate_together(llm, prompts):
    async def together():
        return await asyncio.gather(*(llm.generate(prompt, **GREEDY) for prompt in prompts))

    return asyncio.run(together())


class HalfRightDrafts:
    def __init__(self, replies):
        self.texts = [reply.prompt_token_ids + reply.token_ids for reply in replies]

    def propose(self, requests):
        return [[*self.next_two(list(request.tokens)), 7, 7] for request in requests]

    def next_two(self, tokens):
        return next(text[len(tokens) :][:2] for text in self.texts if text[: len(tokens)] == tokens)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_crowded_batch_on_the_reference_ops(name, tmp_path, make_llm, caplog):
    """test_families.py has the same checkpoints on the default back end, with drafts."""
    oracle = CHECKPOINTS[name](tmp_path)
    llm = make_llm(tmp_path, backend="reference", **CROWDED)
    assert "unused" not in caplog.text
    # More requests than places, and then all again, so slots are reused and prefixes repeat.
    replies = generate_together(llm, PROMPTS * 2)
    assert llm.stats().preemptions > 0
    for first, again in zip(replies, replies[len(PROMPTS) :], strict=False):
        assert_greedy_matches(oracle, first)
        assert again.token_ids == first.token_ids


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("name", ["gpt_oss-mxfp4", "qwen3_5_moe"])
def test_the_c_kernels_give_the_same_bits_alone_and_crowded(name, quantize, tmp_path, make_llm):
    CHECKPOINTS[name](tmp_path)
    settings = {"dtype": "bfloat16", "quantize": quantize, "speculate": None}
    roomy = make_llm(tmp_path, device="cpu", **settings)
    assert roomy.stats().backend == "cpu"
    crowded = generate_together(make_llm(tmp_path, device="cpu", **settings, **CROWDED), PROMPTS)
    for prompt, reply in zip(PROMPTS, crowded, strict=True):
        assert reply.logprobs == roomy.sync.generate(prompt, **GREEDY).logprobs


@pytest.mark.any_device
@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("model_type", ["qwen2", "qwen3_moe", "gpt_oss", "qwen3_5_moe_text"])
def test_int8_matches_transformers_on_rounded_weights(model_type, backend, tmp_path, make_llm):
    tied = model_type == "qwen2"
    oracle = save_family(tmp_path, model_type, hidden_size=168, tie_word_embeddings=tied)
    round_to_int8(oracle)
    llm = make_llm(tmp_path, quantize="int8", backend=backend, **CROWDED)
    # The C kernels round activations to int16. Doing only that on the reference ops moves the
    # hybrid's logprobs by 3e-3, where rounding them to bf16 moves them by 0.17.
    tolerance = 5e-3 if (model_type, backend) == ("qwen3_5_moe_text", "auto") else 1e-3
    for reply in generate_together(llm, PROMPTS[:3]):
        assert_greedy_matches(oracle, reply, tolerance)


@pytest.mark.any_device
def test_qwen3_5_as_transformers_saves_it_with_its_vision_tower(tmp_path, make_llm):
    text = random_family("qwen3_5_moe_text")
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = AutoConfig.for_model(
        "qwen3_5_moe", text_config=text.config.to_dict(), vision_config=vision
    )
    whole = AutoModelForImageTextToText.from_config(config).eval()
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(tmp_path)
    llm = make_llm(tmp_path, tokenizer=byte_tokenizer())
    assert_greedy_matches(whole, llm.sync.generate(PROMPTS[0], **GREEDY))


@pytest.mark.any_device
def test_samples_of_one_prompt_keep_their_own_recurrent_state(tmp_path, make_llm):
    oracle = save_family(tmp_path, "qwen3_5_text")
    prompt = random_prompt(40)
    reply = make_llm(tmp_path).sync.generate(prompt, n=3, temperature=1.0, seed=1, **GREEDY)
    assert len({tuple(choice.token_ids) for choice in reply.choices}) == 3
    for choice in reply.choices:
        expected = oracle_logprobs(oracle, prompt + choice.token_ids)[len(prompt) - 1 : -1]
        found = [entry.logprob for entry in choice.logprobs]
        assert found == pytest.approx(expected[range(14), choice.token_ids].tolist(), abs=1e-3)


@pytest.mark.any_device
def test_a_hybrids_hidden_states_are_numbered_as_in_transformers(tmp_path, make_llm):
    oracle = save_family(tmp_path, "qwen3_5_moe_text")
    prompt, layers = random_prompt(25), [0, 1, 2, 3]
    reply = make_llm(tmp_path, **CROWDED).sync.generate(prompt, max_tokens=1, hidden_states=layers)
    with torch.no_grad():
        expected = oracle(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    for layer in layers:
        found = reply.hidden_states[layer]
        torch.testing.assert_close(found, expected[layer][0], atol=2e-3, rtol=1e-3)


def test_an_mxfp4_gpt_oss_calls_a_tool_in_harmony(tmp_path, make_llm):
    tokenizer = real_assets.harmony_tokenizer()
    sizes = {"vocab_size": real_assets.HARMONY_LOGITS, "hidden_size": 32, "eos_token_id": 200_002}
    oracle = save_mxfp4(tmp_path, **sizes)
    llm = make_llm(tmp_path, tokenizer=tokenizer)

    def dim(level: int) -> str:
        """Dim the lights."""

    # Random weights do not know the format, so the tokens are dictated. Their logprobs are not.
    script = tokenizer.encode(
        "<|channel|>analysis<|message|>Too bright.<|end|><|start|>assistant<|channel|>commentary"
        ' to=functions.dim <|constrain|>json<|message|>{"level": 3}<|call|>'
    )
    reply = llm.sync.chat("Dim it.", tools=[dim], logits_processors=[scripted(script)], logprobs=0)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Too bright.", "", "tool_calls")
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("dim", {"level": 3})]
    prompt = reply.prompt_token_ids
    assert "namespace functions" in tokenizer.decode(prompt)
    expected = oracle_logprobs(oracle, prompt + script)[len(prompt) - 1 : -1]
    found = [entry.logprob for entry in reply.logprobs]
    assert found == pytest.approx(expected[range(len(script)), script].tolist(), abs=1e-3)

    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "done"}
    answer = scripted(tokenizer.encode("<|channel|>final<|message|>It is dim.<|return|>"))
    reply = llm.sync.chat([*reply.messages, result], tools=[dim], logits_processors=[answer])
    assert (reply.text, reply.finish_reason) == ("It is dim.", "stop")


def real_config(name):
    if not (REAL_CONFIGS / name).is_dir():
        pytest.skip("the published configs are not beside the repository")
    return open_source(REAL_CONFIGS / name, Settings()).config


def meta_weights(config, quantize=None):
    return build_decoder(config, Ops(torch.device("meta"), torch.bfloat16), quantize).weights


@pytest.mark.parametrize(
    "name",
    [
        *("Llama-3.2-1B-Instruct", "Qwen3-0.6B", "Qwen3-4B"),
        *("Qwen3-30B-A3B", "Qwen3.5-9B", "gpt-oss-20b"),
    ],
)
def test_a_published_config_has_the_tensors_that_transformers_expects(name):
    weights = meta_weights(real_config(name))
    config = AutoConfig.from_pretrained(REAL_CONFIGS / name)
    with torch.device("meta"):
        expected = AutoModelForCausalLM.from_config(config.get_text_config()).state_dict()
    shapes = {name: parameter.shape for name, parameter in weights.parameters.items()}
    shapes |= {alias: shapes[name] for alias, name in weights.aliases.items()}
    assert shapes == {name: tuple(tensor.shape) for name, tensor in expected.items()}


def test_gpt_oss_20b_stays_packed_and_fits_a_16_gb_card():
    weights = meta_weights(real_config("gpt-oss-20b"))
    name = "model.layers.23.mlp.experts.gate_up_proj"
    assert {key: piece.shape for key, piece in weights.pieces[name].items()} == {
        f"{name}_blocks": (32, 5760, 90, 16),
        f"{name}_scales": (32, 5760, 90),
    }
    assert 13e9 < weights.nbytes < 14e9


def test_int8_takes_little_over_half_the_memory():
    config = real_config("Qwen3-30B-A3B")
    assert 0.5 < meta_weights(config, "int8").nbytes / meta_weights(config).nbytes < 0.52


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("gemma2", {}, "'gemma2'"),
        ("llama", {"hidden_act": "gelu"}, "'gelu'"),
        ("qwen3_moe", {"num_experts_per_tok": 6}, "6 of 5 experts"),
        ("gpt_oss", {"quantization_config": {"quant_method": "mxfp4"}}, "72 and 100"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "'linear_attention'"),
    ],
)
def test_what_the_decoder_cannot_run_is_named(model_type, changes, reason):
    settings = {**SMALL, **CONFIGS.get(model_type, {}), **changes}
    assert reason in why_not_native(AutoConfig.for_model(model_type, **settings))
