"""Qwen3 without the imports that are slow in transformers 5.17, which these tests pretend to be."""

import json
import subprocess
import sys

import pytest
import transformers

from inproc_llm import LLM, ModelLoadError
from inproc_llm.engine.loader.identity import config_facts
from inproc_llm.engine.models import hf_config
from inproc_llm.engine.models.qwen3_config import Qwen3Config
from tests.tiny import save_tiny

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def read(folder, monkeypatch, quick, **fields):
    raw = {"model_type": "qwen3", **fields}
    (folder / "config.json").write_text(json.dumps(raw))
    monkeypatch.setattr(hf_config, "_IMPORTS_ARE_SLOW", quick)
    return hf_config.read_config(folder, raw, "name", False)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"torch_dtype": "bfloat16", "rope_theta": 1000000, "rope_scaling": None, "extra": 1},
        {"rope_scaling": YARN, "num_key_value_heads": None, "sliding_window": None},
        {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 3},
        {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
    ],
)
def test_our_config_reads_what_transformers_reads(fields, tmp_path, monkeypatch):
    ours, theirs = (read(tmp_path, monkeypatch, quick, **fields) for quick in (True, False))
    assert (type(ours), type(theirs)) == (Qwen3Config, transformers.Qwen3Config)
    assert ours.to_dict() == theirs.to_dict()
    assert config_facts(ours) == config_facts(theirs)
    converted = hf_config.text_config_of(ours)
    assert (type(converted), converted.to_dict()) == (type(theirs), theirs.to_dict())


@pytest.mark.parametrize(
    "fields", [{"hidden_size": "64"}, {"layer_types": ["full_attention"]}, {"head_dim": None}]
)
def test_a_faulty_config_gets_the_same_error(fields, tmp_path, monkeypatch):
    messages = set()
    for quick in (True, False):
        with pytest.raises(ModelLoadError) as caught:
            read(tmp_path, monkeypatch, quick, **fields)
        messages.add(str(caught.value))
    assert len(messages) == 1


def test_the_tokenizer_and_the_answer_are_the_same(tmp_path, monkeypatch):
    save_tiny(tmp_path, "qwen3")
    path = tmp_path / "tokenizer_config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "Qwen2Tokenizer"})
    )
    script = """
import sys
from inproc_llm import LLM
from inproc_llm.engine.models import hf_config
hf_config._IMPORTS_ARE_SLOW = True
llm = LLM(sys.argv[1], device="cpu")
print(llm.sync.chat("hi", max_tokens=4, temperature=0).token_ids)
slow = "accelerate triton sympy torch._dynamo transformers.models.auto.tokenization_auto".split()
assert not sys.modules.keys() & slow
from transformers import AutoTokenizer
ours, theirs = llm.tokenizer, AutoTokenizer.from_pretrained(sys.argv[1])
assert type(ours) is type(theirs) and repr(ours) == repr(theirs)
assert ours.backend_tokenizer.to_str() == theirs.backend_tokenizer.to_str()
assert ours.chat_template == theirs.chat_template
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    monkeypatch.setattr(hf_config, "_IMPORTS_ARE_SLOW", False)
    with LLM(tmp_path, device="cpu") as llm:
        assert done.stdout == f"{llm.sync.chat('hi', max_tokens=4, temperature=0).token_ids}\n"
