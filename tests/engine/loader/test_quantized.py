"""Quantised checkpoints through the whole engine, against what their own tools read from them."""

import functools

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from inproc_llm import LLM, DraftModel, InvalidRequestError, ModelLoadError, UnsupportedModelError
from inproc_llm.engine.loader import load
from inproc_llm.engine.loader.heads import load_mtp
from inproc_llm.engine.loader.load import load_model
from inproc_llm.engine.models.decoder import Decoder
from inproc_llm.engine.models.transformers_backend import TransformersModel
from inproc_llm.engine.ops import rounding
from inproc_llm.settings import Settings
from tests.engine.models.test_decoder import CROWDED, GREEDY, PROMPTS, generate_together
from tests.families import random_family, rewrite, save_family
from tests.quantized import (
    FAMILY_SIZES,
    SCHEMES,
    SIZES,
    gptq,
    is_usual,
    quantize_tensors,
    read_bitsandbytes,
    save_quantized,
)
from tests.spec.heads import add_mtp
from tests.spec.test_head_logits import watch_drafts
from tests.tiny import assert_greedy_matches, byte_tokenizer, oracle_logprobs

# The C kernels round activations to 16 bits for some formats.
TOLERANCE = 2e-3


def assert_serves(llm, oracle, prompts=PROMPTS[:3]):
    replies = generate_together(llm, prompts)
    for reply in replies:
        assert_greedy_matches(oracle, reply, TOLERANCE)
    return replies


def assert_near(oracle, reply):
    """For a model that runs in 16 bits, and so may choose other tokens than the oracle."""
    rows = oracle_logprobs(oracle, reply.prompt_token_ids + reply.token_ids)
    rows = rows[len(reply.prompt_token_ids) - 1 :]
    expected = [row[token].item() for row, token in zip(rows, reply.token_ids, strict=False)]
    assert logprobs_of(reply) == pytest.approx(expected, abs=0.25)


def logprobs_of(reply):
    return [entry.logprob for entry in reply.logprobs]


def weights_id(llm):
    return llm._runtime.engine.weights_id


@pytest.fixture(scope="module")
def awq_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("awq")
    return folder, save_quantized(folder, "awq")


@pytest.mark.any_device
@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_gives_its_own_readers_logprobs(scheme, tmp_path, make_llm, exact_bits, caplog):
    oracle = save_quantized(tmp_path, scheme, "qwen2", num_hidden_layers=1)
    assert_serves(make_llm(tmp_path, backend="reference"), oracle, PROMPTS[:1])
    llm = make_llm(tmp_path, prefix_cache=False, **CROWDED)
    together = assert_serves(llm, oracle)
    assert "unused" not in caplog.text
    if exact_bits:
        assert llm.stats().backend == "cpu"
        alone = llm.sync.generate(PROMPTS[2], **GREEDY)
        assert logprobs_of(alone) == logprobs_of(together[2])
        # In 16 bits the kernels round activations, which must not depend on the other rows.
        llm = make_llm(tmp_path, dtype="bfloat16", prefix_cache=False, **CROWDED)
        together = generate_together(llm, PROMPTS[:3])
        assert logprobs_of(llm.sync.generate(PROMPTS[2], **GREEDY)) == logprobs_of(together[2])
        assert_near(oracle, together[2])


@pytest.mark.parametrize(
    ("model_type", "scheme", "path"),
    [
        ("qwen3_moe", "gptq", Decoder),
        ("qwen3_moe", "nvfp4", Decoder),
        ("qwen3_moe", "gptq-act-order", TransformersModel),
        ("qwen3_5_text", "gptq-act-order", Decoder),
        ("qwen3_5_moe_text", "awq", Decoder),
        ("gpt_oss", "nf4", Decoder),
        ("phi3", "awq", TransformersModel),
        ("gpt2", "gptq-act-order", TransformersModel),
        ("gpt2", "nf4", TransformersModel),
        ("mixtral", "gptq-act-order", TransformersModel),
        ("mixtral", "fp8-blocks", TransformersModel),
    ],
)
def test_other_families(model_type, scheme, path, tmp_path, make_llm):
    oracle = save_quantized(tmp_path, scheme, model_type)
    assert isinstance(load_model(tmp_path, Settings()).model, path)
    assert_serves(make_llm(tmp_path, **CROWDED), oracle)


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("scheme", ["fp8-blocks", "ct-fp8-dynamic"])
def test_experts_that_are_stored_in_one_tensor(scheme, native, tmp_path, make_llm, monkeypatch):
    oracle = save_family(tmp_path, "qwen3_moe", **SIZES, **FAMILY_SIZES["qwen3_moe"])
    tensors = {name: value.clone() for name, value in oracle.state_dict().items()}
    for name, stack in oracle.named_parameters():
        if stack.ndim == 3:
            parts, read, config = zip(*map(SCHEMES[scheme], stack.data), strict=True)
            for part in parts[0]:
                tensors[name + part.removeprefix("weight")] = torch.stack([x[part] for x in parts])
            stack.data = torch.stack(read)
    rewrite(tmp_path, tensors, lambda old: old | {"quantization_config": config[0]})
    if not native:
        monkeypatch.setattr(load, "why_not_native", lambda config: "A test asks for it.")
    llm = make_llm(tmp_path)
    assert llm._runtime.info.quantization.endswith("(fp8)")
    assert_serves(llm, oracle)


def test_layers_may_differ_in_every_way(tmp_path, make_llm):
    """GPTQ's `dynamic`, with a quantised router and a head that the config says is tied."""
    makers = {
        "0.self_attn.k_proj": functools.partial(gptq, bits=8, group=-1),
        "0.self_attn.v_proj": None,
        "1.mlp.up_proj": functools.partial(gptq, group=64, symmetric=False),
        "2.mlp.gate": "gptq",
        "lm_head": "gptq-act-order",
    }

    def choose(module):
        return makers.get(
            module.removeprefix("model.layers."), "gptq" if is_usual(module) else None
        )

    oracle = save_quantized(
        tmp_path,
        choose,
        "qwen3_moe",
        vocab_size=288,
        num_experts=32,
        moe_intermediate_size=32,
        mlp_only_layers=[0, 1],
    )
    stated = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    stated["dynamic"] = {"+:.*k_proj": {"bits": 8, "group_size": -1}, "-:.*v_proj": {}}
    stated["dynamic"]["+:.*up_proj"] = {"group_size": 64}
    tensors = load_file(tmp_path / "model.safetensors")
    rewrite(
        tmp_path,
        tensors,
        lambda old: old | {"quantization_config": stated, "tie_word_embeddings": True},
    )
    llm = make_llm(tmp_path, **CROWDED)
    assert llm._runtime.info.quantization == "GPTQ (int4, int8)"
    assert_serves(llm, oracle)


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_a_folder_as_autogptq_saves_it(model_type, tmp_path, make_llm):
    """It is in float16, has a bias of zeros on every layer, and names its file otherwise."""
    oracle = save_quantized(tmp_path, "gptq-act-order", model_type, num_hidden_layers=1)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith(".scales")]:
        tensors[name.replace(".scales", ".bias")] = torch.zeros(tensors[name].shape[1])
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
    halves = {name: x.half() if x.is_floating_point() else x for name, x in tensors.items()}
    rewrite(tmp_path, halves, lambda old: old | {"dtype": "float16"})
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    llm = make_llm(tmp_path)
    assert llm._runtime.dtype == torch.float16
    assert_near(oracle, llm.sync.generate(PROMPTS[2], **GREEDY))


def test_the_config_of_an_early_llm_compressor(tmp_path, make_llm):
    oracle = save_quantized(tmp_path, "w8a8", num_hidden_layers=1)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("quantization_config", "compression_config"))
    assert_serves(make_llm(tmp_path), oracle)


def test_experts_that_differ_run_through_transformers(tmp_path, make_llm):
    def choose(module):
        return (
            "nf4" if is_usual(module) and not module.endswith("0.mlp.experts.1.up_proj") else None
        )

    oracle = save_quantized(tmp_path, choose, "qwen3_moe")
    assert_serves(make_llm(tmp_path), oracle)
    save_quantized(tmp_path, choose, "qwen3_5_moe_text")
    with pytest.raises(UnsupportedModelError, match=r"experts\.1\.up_proj.* in different formats"):
        LLM(tmp_path)


def test_what_transformers_saves_and_holds_with_bitsandbytes(tmp_path, make_llm):
    """As Unsloth does, it leaves one block in floats."""
    oracle = save_family(tmp_path / "plain", "llama", **SIZES)
    skipped = ["lm_head", "model.layers.0.mlp"]
    stated = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        llm_int8_skip_modules=skipped,
    )
    live = AutoModelForCausalLM.from_pretrained(
        tmp_path / "plain", device_map="cpu", quantization_config=stated
    )
    for name, parameter in live.named_parameters():
        if hasattr(parameter, "quant_state"):
            read = read_bitsandbytes(parameter.data, parameter.quant_state)
            oracle.get_parameter(name).data = read
    live.save_pretrained(tmp_path)
    saved = make_llm(tmp_path, tokenizer=byte_tokenizer())
    assert_serves(saved, oracle)
    copied = make_llm(live, tokenizer=byte_tokenizer())
    # On some CPUs, running the model repacks its weights in place.
    live(torch.tensor([PROMPTS[2]]))
    assert_serves(make_llm(live, tokenizer=byte_tokenizer()), oracle)
    assert copied._runtime.info.quantization == "bitsandbytes (table4)"
    assert weights_id(copied) == weights_id(saved)


def test_a_whole_model_that_compressed_tensors_saves_in_two_formats(tmp_path, make_llm):
    from compressed_tensors import ModelCompressor, quantization

    model = random_family("llama", **SIZES | {"intermediate_size": 256})
    groups = {
        "attention": quantization.preset_name_to_scheme("FP8", ["re:.*self_attn.*_proj"]),
        "mlp": quantization.preset_name_to_scheme("W4A16_ASYM", ["re:.*mlp.*_proj"]),
    }
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(config_groups=groups)
    )
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            parameter.data.uniform_(0.02, 0.06, generator=generator)
        elif name.endswith("weight_zero_point") and ".mlp." in name:
            parameter.data.random_(-2, 3, generator=generator)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    oracle = random_family("llama", **SIZES | {"intermediate_size": 256})
    assert not oracle.load_state_dict(model.state_dict(), strict=False).missing_keys
    llm = make_llm(tmp_path, tokenizer=byte_tokenizer())
    assert llm._runtime.info.quantization == "compressed-tensors (int4, fp8)"
    assert_serves(llm, oracle)


def test_a_quantised_mtp_head_drafts_as_its_expansion_does(tmp_path, make_llm, monkeypatch):
    save_family(tmp_path, "qwen3_5_text", **SIZES, **FAMILY_SIZES["qwen3_5_text"])
    add_mtp(tmp_path)
    stored, read, stated = quantize_tensors(load_file(tmp_path / "model.safetensors"), "fp8-blocks")
    assert "mtp.fc.weight_scale_inv" in stored
    seen = watch_drafts(monkeypatch)
    for tensors in (read, stored):
        rewrite(tmp_path, tensors, lambda old: old | {"quantization_config": stated})
        make_llm(tmp_path, backend="reference", draft_tokens=2).sync.generate(PROMPTS[2], **GREEDY)
    plain, packed = torch.stack([logits for *_, logits in seen]).chunk(2)
    torch.testing.assert_close(packed, plain, atol=TOLERANCE, rtol=0)
    head = load_mtp(load_model(tmp_path, Settings()), None).head
    assert all(linear.matrix.format.kind == "e4m3" for linear in head.weights.linears)


def test_a_quantised_draft_model(awq_model, make_llm):
    folder, oracle = awq_model
    llm = make_llm(oracle, tokenizer=byte_tokenizer(), speculate=DraftModel(folder), draft_tokens=3)
    assert_serves(llm, oracle)
    stats = llm.stats()
    assert stats.accepted_tokens > 0.8 * stats.drafted_tokens > 0


def test_quantize_takes_what_the_checkpoint_left_in_floats(awq_model, tmp_path, caplog):
    folder, _ = awq_model
    assert load_model(folder, Settings()).info.quantization == "AWQ (int4)"
    assert load_model(folder, Settings(quantize="int8")).info.quantization == "AWQ (int4, int8)"
    assert "no effect" not in caplog.text
    save_quantized(tmp_path, lambda module: "fp8-channels")
    assert load_model(tmp_path, Settings(quantize="int4")).info.quantization == "FP8 (fp8)"
    assert "quantize='int4' has no effect" in caplog.text
    save_quantized(tmp_path, "fp8-channels")
    assert load_model(tmp_path, Settings(quantize="int4")).info.quantization == "FP8 (fp8, int8)"
    assert "in their 8 bits or more" in caplog.text


@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral"])
def test_an_update_takes_only_what_is_not_quantised(model_type, tmp_path, make_llm):
    oracle = save_quantized(tmp_path, "gptq", model_type)
    llm, state = make_llm(tmp_path), oracle.state_dict()
    for name in ("model.layers.0.self_attn.q_proj.weight", "model.layers.0.mlp.experts.down_proj"):
        with pytest.raises(InvalidRequestError, match=f"{name} cannot be updated.* in int4"):
            llm.sync.update_weights({name: state[name]})
    before, plain = weights_id(llm), ("lm_head.weight", "model.norm.weight")
    llm.sync.update_weights({name: state[name].mul_(1.3) for name in plain})
    assert weights_id(llm) != before
    assert_serves(llm, oracle)


def test_the_weights_id_sees_every_part_of_a_matrix(tmp_path, make_llm):
    save_quantized(tmp_path, "gptq-act-order", num_hidden_layers=1)
    tensors, ids = load_file(tmp_path / "model.safetensors"), []
    for part in (None, None, "qweight", "qzeros", "scales", "g_idx"):
        name = f"model.layers.0.mlp.down_proj.{part}"
        changed = {name: tensors[name].roll(1, 0)} if part else {}
        rewrite(tmp_path, tensors | changed, lambda old: old)
        ids.append(weights_id(make_llm(tmp_path)))
    assert ids[0] == ids[1]
    assert len(set(ids)) == 5


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("scheme", ["awq", "gptq-act-order", "nf4", "w4a16-asymmetric", "nvfp4"])
def test_four_bits_take_little_more_than_the_file(scheme, backend, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    save_quantized(tmp_path, scheme, **sizes)
    stored = load_file(tmp_path / "model.safetensors")
    in_file = sum(tensor.nbytes for name, tensor in stored.items() if "_proj." in name)
    linears = load_model(tmp_path, Settings(backend=backend)).model.weights.linears
    matrices = [product.matrix for linear in linears for product in linear.products]
    assert sum(tensor.nbytes for one in matrices for tensor in one.tensors) < 1.2 * in_file


@pytest.mark.parametrize("model_type", ["llama", "phi3"])
def test_room_is_judged_by_the_packed_size(model_type, tmp_path, monkeypatch):
    save_quantized(tmp_path, "gptq", model_type)
    size = load_model(tmp_path, Settings(backend="reference")).model.weights.nbytes
    monkeypatch.setattr(load, "available_bytes", lambda device: size)
    load_model(tmp_path, Settings())
    monkeypatch.setattr(load, "available_bytes", lambda device: size - 1)
    with pytest.raises(ModelLoadError, match="use a device_map or a smaller model"):
        load_model(tmp_path, Settings())


@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "gpt_oss", "gpt2", "mixtral"])
def test_int4_at_load_on_widths_that_no_group_divides(model_type, tmp_path, make_llm):
    """The rounding has its own tests. Here each matrix must get it, and along its inputs."""
    oracle = save_family(
        tmp_path, model_type, **{"mixtral": {"num_local_experts": 3}}.get(model_type, {})
    )
    llm = make_llm(tmp_path, quantize="int4")
    assert set(llm._runtime.info.quantization.split(", ")) == {"int4", "int8"}
    for name, parameter in oracle.named_parameters():
        module = name.removesuffix(".weight")
        is_vocabulary = module.endswith(("lm_head", "embed_tokens", "wte"))
        if (
            parameter.ndim == 1
            or module.endswith(("conv1d", "_bias", "router"))
            or not (is_vocabulary or is_usual(module))
        ):
            continue
        is_transposed = ".c_" in name or (model_type == "gpt_oss" and parameter.ndim == 3)
        values = parameter.data.mT if is_transposed else parameter.data
        rows = rounding.quantize(
            values.flatten(0, -2), rounding.format_at_load("int4", is_vocabulary)
        )
        values.copy_(rows.dequantize().view(values.shape))
    assert_serves(llm, oracle)
