"""Tiny models end to end on the interpreted kernels. `test_interpreted.py` runs this file."""

import asyncio

import pytest
import torch

from inproc_llm import LLM, DraftModel
from inproc_llm.engine.loader import load
from inproc_llm.engine.models.weights import Weights
from inproc_llm.engine.ops.cuda import checked, kernels, lora_trials, packed_trials, self_test
from inproc_llm.engine.ops.cuda.kernels import paged_attention, quant_matmul
from inproc_llm.engine.ops.cuda.ops import CudaOps
from inproc_llm.engine.ops.host_io import AsyncHostIO
from inproc_llm.engine.runner import model_runner
from inproc_llm.settings import Settings
from tests.adapters import save_adapter
from tests.engine.loader.test_quantized_readers import read_layer
from tests.families import round_to_int8, save_family, save_mxfp4
from tests.gguf_files import tiny_gguf
from tests.pretend_gpu import PretendGpu, Rig, put_on_gpu, tokens_of
from tests.quantized import SCHEMES, save_quantized
from tests.spec.heads import add_mtp, save_dflash
from tests.tiny import assert_greedy_matches, oracle_logprobs, random_prompt
from tests.transformers_families import CHECKPOINTS

NARROW = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
# A step has a program for each sample that could run, and the default 256 would take seconds.
EAGER = {"graphs": None, "max_running": 4}


class PromptGpu(PretendGpu):
    """Does its work at once, so the engine's own thread can drive it."""

    def give(self, work):
        work()


@pytest.fixture(autouse=True)
def on_kernels(monkeypatch):
    def select_ops(device, dtype, backend):
        return CudaOps(device, dtype) if backend == "auto" else real(device, dtype, backend)

    def select_host_io(device):
        return AsyncHostIO(device, PromptGpu())

    real = load.select_ops
    monkeypatch.setattr(load, "select_ops", select_ops)
    monkeypatch.setattr(model_runner, "select_host_io", select_host_io)
    # The interpreter takes milliseconds for each program, so a step gets few.
    monkeypatch.setattr(paged_attention, "_PROGRAMS_WANTED", 4)
    monkeypatch.setattr(self_test, "MOST_DECODE_ROWS", 47)
    monkeypatch.setattr(packed_trials, "MOST_FLAT_ROWS", 2)
    monkeypatch.setattr(lora_trials, "MOST_SPLIT_ROWS", 2)


def test_the_public_calls_match_transformers_and_the_reference(tmp_path, caplog):
    oracle = save_family(tmp_path, "qwen3", head_dim=16, **NARROW)
    options = {"max_tokens": 3, "temperature": 0.9, "top_p": 0.9, "seed": 1, "presence_penalty": 1}
    with LLM(tmp_path, backend="reference") as llm:
        expected = llm.sync.generate([1, 2], **options).token_ids
    with LLM(tmp_path, **EAGER) as llm:
        assert llm.stats().backend == "cuda"
        assert_greedy_matches(oracle, llm.sync.generate("x" * 18, max_tokens=3, logprobs=0))
        assert llm.sync.generate([1, 2], **options).token_ids == expected
    assert not caplog.messages


def test_a_wrong_kernel_costs_one_warning_and_no_token(tmp_path, monkeypatch, caplog):
    oracle = save_family(tmp_path, "llama", **NARROW)
    monkeypatch.setattr(kernels, "attention", lambda queries, *_: queries)
    with LLM(tmp_path, **EAGER) as llm:
        [warning] = caplog.messages
        assert "kernel for attention failed its check" in warning
        assert llm.stats().backend == "reference"
        assert_greedy_matches(oracle, llm.sync.generate([1, 2], max_tokens=2, logprobs=0))
    assert caplog.messages == [warning]


def record_kernels(ops, gpu, monkeypatch):
    """Like Triton's, a launch can be captured only at shapes that have run before."""
    run, seen = ops._run, {}

    def key(name, arguments):
        return name, *(x.shape for x in arguments if isinstance(x, torch.Tensor))

    def remember(name, *arguments):
        seen[key(name, arguments)] = results = run(name, *arguments)
        return results

    def like(name, *arguments):
        if name == "linear":
            return (arguments[0].new_zeros(len(arguments[0]), arguments[1].out_features),)
        return seen[key(name, arguments)]

    monkeypatch.setattr(ops, "_run", gpu.kernel(remember, like))


FAMILIES = {
    "qwen3": (lambda folder: save_family(folder, "qwen3", head_dim=16, **NARROW), None),
    "int8 qwen3_moe": (
        lambda folder: save_family(folder, "qwen3_moe", num_hidden_layers=2, **NARROW),
        "int8",
    ),
    "mxfp4 gpt_oss": (lambda folder: save_mxfp4(folder, **NARROW), None),
    "qwen3_5": (lambda folder: save_family(folder, "qwen3_5_text", **NARROW), None),
    "gemma2": (lambda folder: CHECKPOINTS["gemma2"](folder, **NARROW), None),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_padded_replayed_overlapped_steps_match_transformers(tmp_path, monkeypatch, caplog, family):
    save, quantize = FAMILIES[family]
    oracle = save(tmp_path)
    if quantize:
        round_to_int8(oracle)
    model = load.load_model(tmp_path, Settings(quantize=quantize)).model
    model.recordable = True  # As it is on a GPU.
    gpu = put_on_gpu(model, monkeypatch, fused=False)
    record_kernels(model.ops, gpu, monkeypatch)
    prompts = [random_prompt(length, length) for length in (2, 1, 15)]
    rig = Rig(model, gpu, max_batch_tokens=12)
    results = rig.run([(prompt, {"max_tokens": 4}) for prompt in prompts])
    for prompt, output in zip(prompts, map(tokens_of, results), strict=True):
        expected = oracle_logprobs(oracle, prompt + output)[len(prompt) - 1 : -1].argmax(-1)
        assert len(output) == 4
        assert output == expected.tolist()
    assert "launch" in gpu.log
    assert model.ops.name == "cuda"
    assert not [record for record in caplog.records if record.name.startswith("inproc_llm")]


@pytest.mark.parametrize("head", ["MTP", "DFlash"])
def test_a_hybrid_with_a_head_accepts_and_rejects_drafts(tmp_path, caplog, head):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_value_head_dim": 16}
    oracle = save_family(tmp_path, "qwen3_5_text", **NARROW, **layers, **heads)
    add_mtp(tmp_path)
    speculate = "auto" if head == "MTP" else DraftModel(save_dflash(tmp_path / "head", tmp_path))
    with LLM(tmp_path, graphs=None, speculate=speculate, draft_tokens=3, max_running=2) as llm:
        # The grammar's drafts are accepted, and the random head's are not.
        reply = llm.sync.generate([1, 2], regex="[a-z]{3}12345[a-z]{3}", logprobs=0)
        assert llm.stats().backend == "cuda"
    assert 0 < reply.usage.accepted_tokens < reply.usage.drafted_tokens
    expected = oracle_logprobs(oracle, [1, 2, *reply.token_ids])[1:-1]
    chosen = expected[range(len(expected)), reply.token_ids].tolist()
    assert [entry.logprob for entry in reply.logprobs] == pytest.approx(chosen, abs=1e-3)
    assert not [record for record in caplog.records if record.name.startswith("inproc_llm")]


@pytest.fixture
def weight_kernels(monkeypatch):
    """Interprets only the kernels that see a format, and collects their names.

    The others have their tests above. Here they, the trials, the warm-up and float32's small tiles
    would take several times as long as the products.
    """

    def is_interpreted(ops, name, *_):
        if name in ("linear", "gated_linear", "read_rows", "gather_columns"):
            ran.add(name)
        return name in ran

    ran = set()
    monkeypatch.setattr(checked.CheckedOps, "_try", is_interpreted)
    monkeypatch.setattr(model_runner.ModelRunner, "_warm_up", lambda runner: None)
    wide = quant_matmul.Tiling("decoded", 16, 512, 256, 1, 1)
    monkeypatch.setattr(quant_matmul, "choose_tiling", lambda *_: wide)
    return ran


ONE_LAYER = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
SHORT = {"max_tokens": 2, "logprobs": 0, "temperature": 0}


@pytest.mark.parametrize(
    "scheme", ["awq", "gptq-act-order", "fp8-blocks", "nf4", "w8a8", "nvfp4", "Q4_K_M", "Q5_1"]
)
def test_quantised_checkpoints_match_their_own_readers(tmp_path, scheme, weight_kernels):
    if scheme.startswith("Q"):
        path = tmp_path / "model.gguf"
        oracle = tiny_gguf(path, types=scheme, config={"num_hidden_layers": 1})
    else:
        path, oracle = tmp_path, save_quantized(tmp_path, scheme, **ONE_LAYER)
    with LLM(path, dtype="float32", speculate=None, **EAGER) as llm:
        assert_greedy_matches(oracle, llm.sync.generate([1, 2, 3], **SHORT))
        assert llm.stats().backend == "cuda"
    assert "linear" in weight_kernels
    assert ("read_rows" in weight_kernels) == scheme.startswith("Q")
    assert ("gather_columns" in weight_kernels) == scheme.endswith("act-order")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_layer_of_each_scheme_matches_its_own_reader(scheme, monkeypatch):
    """In 16 bits, and so in the tiling that a card would use."""
    monkeypatch.setattr(checked, "trials", lambda name, arguments: ())
    generator = torch.Generator().manual_seed(0)
    weight, x = (torch.randn(rows, 256, generator=generator) / 4 for rows in (32, 2))
    tensors, expected, config = SCHEMES[scheme](weight)
    weights = Weights(None, {"layer.weight": read_layer(tensors, config)})
    layer = weights.linear(CudaOps(torch.device("cpu"), torch.float16), {"layer": 32}, 256)
    weights.fill({}, "tiny")
    torch.testing.assert_close(layer(x.half()).float(), x @ expected.T, atol=5e-3, rtol=0)


def test_a_batch_of_adapters_and_their_quantised_base_matches_peft(tmp_path, caplog):
    base = save_quantized(tmp_path, "awq", **{**ONE_LAYER, **NARROW})
    kinds = {"plain": {"r": 17}, "dora": {"use_dora": True, "target_modules": ["v_proj"]}}
    oracles = {name: save_adapter(tmp_path / name, base, **kinds[name]) for name in kinds}
    oracles[None] = base

    async def run(llm):
        for name in kinds:
            await llm.load_lora(name, tmp_path / name)
        return await asyncio.gather(*(llm.generate([1, 2], lora=x, **SHORT) for x in oracles))

    with LLM(tmp_path, speculate=None, **EAGER) as llm:
        for oracle, reply in zip(oracles.values(), asyncio.run(run(llm)), strict=True):
            assert_greedy_matches(oracle, reply)
        assert llm.stats().backend == "cuda"
    assert not [record for record in caplog.records if record.name.startswith("inproc_llm")]
