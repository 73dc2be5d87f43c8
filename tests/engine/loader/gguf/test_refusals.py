"""GGUF files that must not run."""

import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inproc_llm import LLM, LLMError, ModelLoadError, UnsupportedModelError
from inproc_llm.engine.loader.sources import open_source
from inproc_llm.settings import Settings
from tests.gguf_files import finish, tiny_gguf
from tests.tiny import byte_tokenizer

NARROW = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
ONES = np.ones(8, np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    tiny_gguf(path, config=NARROW)
    return path.read_bytes()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "gemma3"}, "architecture 'gemma3'.*Supported: llama"),
        ({"general.type": "adapter"}, "not a model, but a LoRA adapter"),
        ({"general.architecture": "clip"}, "part for images"),
        ({"llama.final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0.*would not apply"),
        ({"llama.rope.dimension_count": 8}, "rope.dimension_count=8"),
        ({"llama.attention.causal": False}, "causal=False"),
        ({"llama.rope.scaling.attn_factor": 1.2}, "attn_factor=1.2"),
        ({"llama.rope.scaling.type": "longrope"}, "'longrope' is not supported"),
        ({"llama.attention.head_count_kv": [2, 0]}, "head_count_kv must be of type int"),
        ({"llama.block_count": None}, "lacks the key llama.block_count"),
        ({"llama.attention.head_count": 0}, "head_count=0"),
        ({"llama.block_count": 2}, "lacks the tensor blk.1.attn_norm"),
        ({"llama.feed_forward_length": 64}, r"ffn_gate.weight has the shape \(32, 64\)"),
        ({"split.count": 2}, "in 2 parts"),
    ],
)
def test_metadata(keys, message, path):
    tiny_gguf(path, config=NARROW, keys=keys)
    with pytest.raises((ModelLoadError, UnsupportedModelError), match=message):
        LLM(path)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pre": "novel"}, "'novel', an unknown pre-tokenizer"),
        ({"pre": None}, "does not name its pre-tokenizer"),
        ({"model": "rwkv"}, "kind 'rwkv'"),
        ({"model": None}, "has no tokenizer"),
        ({"merges": ["a b"]}, "Cannot load the tokenizer"),
        ({"token_type": [1] * 275}, "no merges"),
        ({"tokens": ["a"] * 275}, "'a' twice"),
    ],
)
def test_a_tokenizer_that_is_refused_can_be_replaced(keys, message, path):
    tiny_gguf(path, config=NARROW, keys={f"tokenizer.ggml.{k}": v for k, v in keys.items()})
    with pytest.raises(LLMError, match=f"{message}.*`tokenizer=`"):
        LLM(path)
    with LLM(path, tokenizer=byte_tokenizer()) as llm:
        assert llm.sync.generate("Hi", max_tokens=1).prompt_token_ids == [72, 105]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"blk.0.attn_q_norm.weight": (ONES, "F32")}, "no place for, such as blk.0.attn_q_norm"),
        ({"blk.0.attn_v.bias": (ONES, "F32")}, "no place for, such as blk.0.attn_v.bias"),
        ({"rope_freqs.weight": (ONES.cumsum()[::-1].copy(), "F32")}, "otherwise than Llama 3"),
        ({"output.weight": (np.zeros((275, 36), np.uint8), "IQ4_NL")}, "type IQ4_NL.*Q4_K_M"),
        ({"output_norm.weight": (np.zeros(68, np.uint8), "Q8_0")}, "vector model.norm.* in Q8_0"),
    ],
)
def test_tensors(tensors, message, path):
    tiny_gguf(path, config=NARROW, edit=lambda own: own.update(tensors))
    with pytest.raises(UnsupportedModelError, match=message):
        LLM(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-40], r"truncated or damaged \(it has [\d,]+ bytes of"),
        (lambda data: data[:2000], "truncated or damaged"),
        (lambda data: b"", "does not start as a GGUF file"),
        (lambda data: b"<!DOCTYPE html>", "does not start as a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"GGUF" + struct.pack("<I", 1) + data[8:], "version 1"),
        (lambda data: b"GGUF" + struct.pack(">I", 3) + data[8:], "big-endian"),
        (lambda data: data[:24] + b"\xff" * 8 + data[32:], "more than the file holds"),
    ],
)
def test_a_damaged_file(damage, message, whole, path):
    path.write_bytes(damage(whole))
    with pytest.raises((ModelLoadError, UnsupportedModelError), match=message):
        LLM(path)


def test_a_file_with_only_a_vocabulary(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_embedding_length(64)
    writer.add_head_count(4)
    finish(writer)
    with pytest.raises(ModelLoadError, match="has no weights"):
        LLM(path)


@settings(max_examples=150)
@given(data=st.data())
def test_a_wrong_byte_in_the_header_gives_only_our_own_errors(whole, tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "flipped.gguf"
    tokens, after = whole.index(b"tokenizer.ggml.tokens") + 60, whole.index(b"tokenizer.ggml.eos")
    place = data.draw(st.integers(0, tokens) | st.integers(after, after + 900))
    changed = bytearray(whole)
    changed[place] ^= data.draw(st.integers(1, 255))
    path.write_bytes(changed)
    try:
        source = open_source(path, Settings())
        assert len(source.tokenizer()) > 256
        assert all(one.dequantize().shape == one.shape for one in source.matrices().values())
    except (ModelLoadError, UnsupportedModelError) as error:
        assert "flipped.gguf" in str(error) or "Rotary" in str(error)
