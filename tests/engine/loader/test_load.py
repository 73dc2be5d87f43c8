"""Loading: folders as users have them, errors that name their cause, and no side effects."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from inproc_llm import (
    LLM,
    ContextLengthError,
    DraftModel,
    InvalidRequestError,
    ModelLoadError,
    UnsupportedModelError,
)
from inproc_llm.engine import sizing
from inproc_llm.engine.loader import load
from inproc_llm.engine.loader.load import load_model
from inproc_llm.engine.models import hf_config
from inproc_llm.settings import Settings
from tests.engine.models import test_families
from tests.families import save_family
from tests.tiny import (
    END,
    SMALL,
    VOCAB,
    assert_greedy_matches,
    byte_tokenizer,
    random_prompt,
    save_tiny,
)
from tests.transformers_families import CHECKPOINTS

GREEDY = {"max_tokens": 6, "ignore_eos": True, "logprobs": 0}


@pytest.fixture
def folder(tiny_folder, tmp_path):
    """A copy of the tiny model that a test may change."""
    return shutil.copytree(tiny_folder, tmp_path / "my modèle (v2) [final]")


def edit(path, drop=(), **changes):
    content = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in drop}))


def edit_tensors(folder, change):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors")


def assert_serves(llm, oracle, prompt=None):
    assert_greedy_matches(oracle, llm.sync.generate(prompt or random_prompt(40), **GREEDY))


# Folders that load


@pytest.mark.parametrize("with_index", [True, False])
def test_shards(with_index, tmp_path, make_llm):
    oracle = save_tiny(tmp_path, shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    if not with_index:
        (tmp_path / "model.safetensors.index.json").unlink()
    assert_serves(make_llm(tmp_path), oracle)


def test_a_path_with_a_tilde_and_odd_characters(folder, tiny_oracle, make_llm, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    assert_serves(make_llm(f"~/{folder.name}/"), tiny_oracle)


def test_a_fine_tune_with_added_tokens(tmp_path, make_llm):
    oracle, tokenizer = save_tiny(tmp_path), byte_tokenizer()
    tokenizer.add_tokens([f"<extra{number}>" for number in range(30)])
    oracle.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    oracle.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    reply = make_llm(tmp_path).sync.generate("a<extra29>", **GREEDY)
    assert reply.prompt_token_ids == [97, 288]
    assert_greedy_matches(oracle, reply)


def test_a_template_in_its_own_file_or_in_the_tokenizers_config(folder, make_llm):
    template = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    assert bytes(make_llm(folder).tokenize_chat("hi")) == b"[hi]"
    (folder / "chat_template.jinja").unlink()
    edit(folder / "tokenizer_config.json", chat_template=template.replace("[", "("))
    assert bytes(make_llm(folder).tokenize_chat("hi")) == b"(hi]"
    edit(folder / "tokenizer_config.json", drop=["chat_template"])
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert bytes(make_llm(folder).tokenize_chat("hi")) == b"[hi]"


def test_without_a_generation_config_the_config_gives_the_defaults(folder):
    (folder / "generation_config.json").unlink()
    info = load_model(folder, Settings()).info
    assert (info.end_token_ids, info.sampling_defaults) == ({END}, {})
    edit(folder / "config.json", do_sample=True, temperature=0.6, eos_token_id=[3, 4])
    info = load_model(folder, Settings()).info
    assert (info.end_token_ids, info.sampling_defaults) == ({3, 4, END}, {"temperature": 0.6})


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "granite"])
def test_older_config_spellings(model_type, tmp_path, make_llm):
    rotary = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    oracle = save_tiny(tmp_path, model_type, rope_parameters=rotary)
    old = {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2.0}}
    newer = ("rope_parameters", "dtype", "head_dim", "layer_types", "mlp_bias")
    edit(tmp_path / "config.json", drop=newer, torch_dtype="float32", **old)
    assert_serves(make_llm(tmp_path), oracle)
    edit(tmp_path / "config.json", torch_dtype="bfloat16")
    assert load_model(tmp_path, Settings()).model.ops.dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", ["gpt_oss-mxfp4", "gpt2"])
def test_a_config_with_no_dtype_takes_that_of_the_weights(name, dtype, tmp_path):
    """The published gpt-oss has none, and would not fit a 16 GB card in float32."""
    test_families.CHECKPOINTS[name](tmp_path)
    edit(tmp_path / "config.json", drop=["dtype"])

    def narrow(tensor):
        return tensor.to(dtype) if tensor.is_floating_point() and tensor.ndim > 1 else tensor

    edit_tensors(tmp_path, lambda old: {key: narrow(tensor) for key, tensor in old.items()})
    assert load_model(tmp_path, Settings()).model.ops.dtype == dtype


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_by_windows_editors(encoding, tmp_path, make_llm):
    oracle = save_tiny(tmp_path, "qwen3", shard_size="100KB")
    expected = make_llm(tmp_path).tokenize_chat("hi")
    for path in (*tmp_path.glob("*.json"), *tmp_path.glob("*.jinja")):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    llm = make_llm(tmp_path)
    assert llm.tokenize_chat("hi") == expected
    assert_serves(llm, oracle)


def test_a_known_type_never_runs_the_code_that_it_ships_with(folder, tiny_oracle, make_llm):
    (folder / "old.py").write_text("raise SystemExit('this code was run')")
    auto_map = {"AutoConfig": "old.Config", "AutoModelForCausalLM": "old.Model"}
    edit(folder / "config.json", auto_map=auto_map)
    assert_serves(make_llm(folder, trust_remote_code=True), tiny_oracle)


OWN_CODE = """
from transformers import Qwen2Config, Qwen2ForCausalLM

class Config(Qwen2Config):
    model_type = "halved"

class Model(Qwen2ForCausalLM):
    config_class = Config

    def forward(self, *args, **keywords):
        output = super().forward(*args, **keywords)
        output.logits = output.logits / 2
        return output
"""


def test_an_unknown_type_runs_its_own_code_if_that_is_trusted(tmp_path, make_llm, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    oracle = save_tiny(tmp_path, "qwen2")
    oracle.lm_head.weight.data /= 2
    (tmp_path / "halved.py").write_text(OWN_CODE)
    auto_map = {"AutoConfig": "halved.Config", "AutoModelForCausalLM": "halved.Model"}
    edit(tmp_path / "config.json", model_type="halved", auto_map=auto_map)
    for _ in range(2):  # The first load makes transformers register the classes.
        assert_serves(make_llm(tmp_path, trust_remote_code=True), oracle)


@pytest.mark.parametrize(
    "raw",
    [
        {},
        {**SMALL, "torch_dtype": "bfloat16", "rope_scaling": None, "rope_theta": 100000},
        {"head_dim": 20, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
        {
            "rope_theta": 500000.0,
            "max_position_embeddings": 131072,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 32.0,
                "original_max_position_embeddings": 8192,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
            },
        },
        {"rope_scaling": {"type": "yarn", "factor": 4.0}},
    ],
)
def test_our_llama_config_reads_what_transformers_reads(raw):
    ours, theirs = (
        kind.from_dict(json.loads(json.dumps(raw)))
        for kind in (hf_config.LlamaConfig, transformers.LlamaConfig)
    )
    for field in (*hf_config.LlamaConfig.__annotations__, "dtype"):
        assert getattr(ours, field) == getattr(theirs, field), field


# Folders that do not


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        (["config.json"], "has no config.json"),
        (["model.safetensors"], "weights of .* are missing: model.safetensors"),
        (["tokenizer.json", "tokenizer_config.json"], "tokenizer.*pass `tokenizer=`"),
        (["tokenizer.json"], "tokenizer.*pass `tokenizer=`"),
    ],
)
def test_a_missing_file_is_named(lost, message, folder):
    for name in lost:
        (folder / name).unlink()
    with pytest.raises(ModelLoadError, match=f"(?s){message}"):
        LLM(folder)


@pytest.mark.parametrize("with_index", [True, False])
def test_a_missing_shard_is_an_error(with_index, tmp_path):
    save_tiny(tmp_path, shard_size="100KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    if not with_index:
        (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(ModelLoadError, match=shard.name if with_index else "missing, such as"):
        LLM(tmp_path)


@pytest.mark.parametrize("kept", [0, 5, 200, 100_000, -1])
def test_truncated_weights(kept, folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ModelLoadError, match=r"model\.safetensors is truncated or damaged"):
        LLM(folder)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("config.json", '{"model_type": "llama",}', r"Cannot read .*config\.json.*line 1"),
        ("config.json", "[]", "does not hold a JSON object"),
        ("tokenizer_config.json", "{", r"Cannot read .*tokenizer_config\.json"),
        ("tokenizer.json", "{", "Cannot load the tokenizer"),
        ("generation_config.json", '{"eos_token_id": "</s>"}', "'</s>', which is not a token id"),
        ("generation_config.json", '{"do_sample": "false"}', "do_sample is 'false'"),
        ("generation_config.json", '{"do_sample": true, "top_p": 7}', "generation_config.*top_p"),
    ],
)
def test_a_damaged_file_is_named(name, content, message, folder):
    (folder / name).write_text(content)
    with pytest.raises(ModelLoadError, match=message):
        LLM(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": VOCAB + 1}, r"embed_tokens.weight has the shape \(275, 72\)"),
        ({"num_hidden_layers": 3}, "missing, such as model.layers.2"),
        ({"hidden_size": "72"}, "hidden_size"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"intermediate_size": 0}, "intermediate_size=0"),
        ({"num_key_value_heads": 4}, "6 attention heads.*4"),
        ({"model_type": "lama"}, "does not know the model type 'lama'"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "a.B"}}, "trust_remote_code=True"),
    ],
)
def test_a_config_that_does_not_describe_the_weights(changes, message, folder):
    edit(folder / "config.json", **changes)
    with pytest.raises(ModelLoadError, match=f"(?s){message}"):
        LLM(folder)


def test_tensors_that_the_config_leaves_out_are_reported(folder, make_llm, caplog):
    edit(folder / "config.json", num_hidden_layers=1)
    make_llm(folder)
    assert "9 unused tensors, such as model.layers.1." in caplog.text


def test_a_lost_tensor_is_named(folder):
    edit_tensors(folder, lambda old: {k: v for k, v in old.items() if k != "model.norm.weight"})
    with pytest.raises(ModelLoadError, match=r"missing, such as model\.norm\.weight"):
        LLM(folder)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "MXFP4"),
        ({"quantization": {"group_size": 64, "bits": 4}}, "MLX"),
        ({"text_config": {"quantization_config": {"quant_method": "quanto"}}}, "quanto"),
    ],
)
def test_other_quantisations_are_refused_by_name(changes, name, folder):
    edit(folder / "config.json", **changes)
    with pytest.raises(UnsupportedModelError, match=f"quantised with {name},.*quantize='int8'"):
        LLM(folder)


def test_fp8_tensors_that_the_config_does_not_mention_are_refused(folder):
    edit_tensors(folder, lambda old: {k: v.to(torch.float8_e4m3fn) for k, v in old.items()})
    with pytest.raises(ModelLoadError, match="float8_e4m3fn"):
        LLM(folder)


@pytest.mark.parametrize("with_config", [False, True])
def test_an_adapter_that_is_no_lora_says_how_to_merge_it(with_config, folder):
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"peft_type": "IA3"}')
    if not with_config:
        (folder / "config.json").unlink()
    with pytest.raises(ModelLoadError, match=r"adapter of the type IA3.*merge_and_unload"):
        LLM(folder)


def test_a_wrong_path_gets_a_hint(folder):
    with pytest.raises(ModelLoadError, match=r"Did you mean .*my modèle"):
        LLM(folder.parent)
    with pytest.raises(ModelLoadError, match=r"is a file\. Give the folder"):
        LLM(folder / "model.safetensors")
    for missing in (folder / "nope", "./nope", "runs/a/checkpoint-5"):
        with pytest.raises(ModelLoadError, match="does not exist"):
            LLM(missing)
    with pytest.raises(ModelLoadError, match="name is empty"):
        LLM("")
    with pytest.raises(ModelLoadError, match="revision='main' is for hub ids"):
        LLM(folder, revision="main")
    with pytest.raises(InvalidRequestError, match="a hub id, a folder or a transformers model"):
        LLM(None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "gpu"}, "device='gpu' cannot be used"),
        ({"device": "cuda:99"}, "device='cuda:99' cannot be used"),
        ({"device": None}, "device=None cannot be used"),
        ({"device": "meta"}, "holds no data"),
        ({"device": "cpu", "device_map": "auto"}, "not both"),
        ({"device_map": "automatic"}, "device_map='automatic' cannot be used"),
        ({"device_map": {}}, "a dict of module names to devices"),
        ({"device_map": {"model": "cpu", "lm_head": "disk"}}, "'disk', which is not supported"),
        ({"dtype": "bflaot16"}, "Did you mean 'bfloat16'"),
        ({"dtype": torch.int8}, "quantize='int8'"),
        ({"dtype": torch.float64}, "Unknown dtype 'float64'"),
        ({"quantize": "int3"}, "quantize"),
        ({"max_context": 513}, "513 is beyond the model's context of 512"),
        ({"max_running": 0}, "max_running"),
        ({"kv_cache_tokens": float("nan")}, "kv_cache_tokens"),
        ({"max_model_len": 100}, "Unknown setting 'max_model_len'"),
        ({"tokenizer": 2}, "a transformers tokenizer"),
    ],
)
def test_a_bad_setting_is_refused_before_the_weights_are_read(settings, message, folder):
    (folder / "model.safetensors").unlink()
    with pytest.raises(InvalidRequestError, match=message):
        LLM(folder, **settings)


# Memory


@pytest.mark.parametrize("model_type", ["llama", "granite"])
def test_a_model_too_big_for_memory_is_refused_before_its_weights_are_read(model_type, folder):
    huge = {"model_type": model_type, "intermediate_size": 2**36}
    edit(folder / "config.json", **huge)
    (folder / "model.safetensors").unlink()
    with pytest.raises(ModelLoadError, match=r"need 118747\.\d GB, but .* has .*quantize='int8'"):
        LLM(folder)


def test_running_out_of_memory_while_loading_is_a_load_error(tiny_folder, monkeypatch):
    def full(*args):
        raise torch.OutOfMemoryError("tried to allocate 2 GB")

    monkeypatch.setattr(load, "select_ops", full)
    with pytest.raises(ModelLoadError, match="does not fit in memory: tried to allocate 2 GB"):
        LLM(tiny_folder)


def test_a_256k_context_with_little_memory_serves_what_fits(
    folder, tiny_oracle, make_llm, monkeypatch
):
    edit(folder / "config.json", max_position_embeddings=262_144)
    monkeypatch.setattr(sizing, "available_bytes", lambda device: 300_000)
    llm = make_llm(folder)
    capacity = llm.stats().kv_tokens_capacity
    assert 100 < capacity < 1000
    assert_serves(llm, tiny_oracle, random_prompt(capacity - 10))
    with pytest.raises(ContextLengthError, match=f"KV cache holds {capacity} tokens"):
        llm.sync.generate(random_prompt(capacity))
    with pytest.raises(ModelLoadError, match="no room for a KV cache of 4,096 tokens"):
        LLM(folder, kv_cache_tokens=4096)


def test_recurrent_state_limits_how_many_requests_run(tmp_path, monkeypatch):
    save_family(tmp_path, "qwen3_5_text")
    model = load_model(tmp_path, Settings()).model
    monkeypatch.setattr(sizing, "available_bytes", lambda device: 400_000)
    sizes = sizing.choose_sizes(model, 512, Settings())
    counts = {"slot": sizes.step.max_num_seqs + 1, "page": sizes.max_pages + 1}
    assert 1 < sizes.step.max_num_seqs < 20
    assert sum(part.entry_bytes * counts[part.per] for part in model.cache_specs) < 400_000


# Side effects


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "mixtral", "olmo"])
def test_loading_prints_nothing_and_leaves_torch_alone(name, tmp_path, capfd, monkeypatch):
    CHECKPOINTS[name](tmp_path) if name in CHECKPOINTS else save_tiny(tmp_path, name)
    # Even for a moment: another thread may be making tensors.
    monkeypatch.delattr(torch, "set_default_dtype")
    before = torch.get_rng_state(), torch.get_num_threads(), torch.is_grad_enabled()
    capfd.readouterr()
    LLM(tmp_path, dtype="bfloat16").close()
    assert capfd.readouterr() == ("", "")
    assert torch.get_rng_state().equal(before[0])
    assert (torch.get_num_threads(), torch.is_grad_enabled()) == before[1:]


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("model_type", ["llama", "olmo"])
def test_the_callers_modes_do_no_harm(model_type, backend, tmp_path, make_llm):
    oracle = save_tiny(tmp_path, model_type)
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        llm = make_llm(tmp_path, backend=backend, speculate=DraftModel(tmp_path), draft_tokens=2)
    llm.sync.update_weights(oracle.state_dict())
    assert_serves(llm, oracle)
    assert llm.stats().accepted_tokens > 0


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5_moe", "gemma3_text"])
def test_a_default_dtype_does_no_harm(name, backend, tmp_path, make_llm):
    oracle = test_families.CHECKPOINTS[name](tmp_path)
    torch.set_default_dtype(torch.bfloat16)
    try:
        reply = make_llm(tmp_path, backend=backend).sync.generate(random_prompt(40), **GREEDY)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_greedy_matches(oracle, reply)


def test_our_decoder_starts_without_the_slow_imports(tiny_folder, tmp_path):
    save_tiny(tmp_path, "qwen3")
    script = """
import sys
from transformers import AutoTokenizer  # In transformers 5.17, this imports most of them itself.
unavoidable = set(sys.modules)
from inproc_llm import LLM
for folder in sys.argv[1:]:
    LLM(folder, device="cpu").sync.chat("hi", max_tokens=2)
slow = "accelerate triton sympy torch._dynamo transformers.modeling_utils".split()
print([name for name in slow if name in sys.modules and name not in unavoidable])
"""
    command = [sys.executable, "-c", script, tiny_folder, tmp_path]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[]\n"
