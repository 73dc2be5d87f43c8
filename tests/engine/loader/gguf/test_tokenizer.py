"""The tokenizer of a GGUF file, against the one that it was converted from."""

import json
import random

import gguf
import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from inproc_llm import LLMError
from inproc_llm.engine.loader.tokenizer import given_tokenizer
from inproc_llm.settings import Settings
from tests.chat.real_assets import QWEN_LOGITS, qwen_tokenizer
from tests.engine.loader.gguf.test_refusals import NARROW
from tests.engine.loader.test_tokenizer import run_with_mistral_common
from tests.gguf_files import add_tokenizer, finish, tiny_gguf
from tests.tiny import CHATML, SMOL, byte_tokenizer

PIECES = [
    *("Hello", "world", "HTTPServer", "camelCase", "I'M", "it's", "'Tis", "we'LL", "Việt", "nhiều"),
    *(
        "1",
        "1234567",
        "3.14",
        "٣٤",
        "²",
        "½",
        "café",
        "cafe\u0301",
        "Ǆ",
        "天气很好",
        "привет",
        "नमस्ते",
    ),
    *("🦙", "👩‍👩‍👧", "...", "?!", "a/b", "//", "{", '":', "->", "_", "\x00", "\u00a0", "\u3000"),
    *(" ", " ", " ", "  ", " " * 9, " " * 33, "\t", "\n", "\n\n", "\r\n", " \n "),
]
_random = random.Random(0)
TEXTS = ["".join(_random.choices(PIECES, k=_random.randint(1, 12))) for _ in range(1000)]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": " 12 × 345?\n"}]

MISTRALS_OWN = """
import json, pathlib, sys
import mistral_common, sentencepiece
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

data, path = pathlib.Path(mistral_common.__file__).with_name("data"), pathlib.Path(sys.argv[1])
texts = json.loads(path.read_text())
tekken = Tekkenizer.from_file(data / "tekken_240911.json")
convert_tekken_tokenizer(str(data / "tekken_240911.json")).save_pretrained(path.parent)
v3 = sentencepiece.SentencePieceProcessor(str(data / "mistral_instruct_tokenizer_240323.model.v3"))
kinds = lambda n: 2 * v3.is_unknown(n) or 3 * v3.is_control(n) or 6 * v3.is_byte(n) or 1
path.write_text(json.dumps({
    "tekken": [tekken.encode(text, bos=True, eos=False) for text in texts],
    "v3": [v3.encode(text.lstrip(" "), add_bos=True) for text in texts],
    "pieces": [(v3.id_to_piece(n), v3.get_score(n), kinds(n)) for n in range(len(v3))],
}))
"""


def through_gguf(original, pre, path, size=None):
    writer = gguf.GGUFWriter(path, "llama")
    add_tokenizer(writer, original, size or len(original), pre)
    finish(writer)
    return given_tokenizer(Settings(tokenizer=path))


def assert_same(ours, original):
    assert len(ours) == len(original)
    assert ours.added_tokens_encoder == original.added_tokens_encoder
    flags = [
        {n: t.special for n, t in one.added_tokens_decoder.items()} for one in (ours, original)
    ]
    assert flags[0] == flags[1]
    texts = TEXTS + [f"a{token} b" for token in original.added_tokens_encoder]
    ids = ours(texts, add_special_tokens=False).input_ids
    assert ids == original(texts, add_special_tokens=False).input_ids
    assert ours.batch_decode(ids) == original.batch_decode(ids, clean_up_tokenization_spaces=False)


@pytest.mark.slow
def test_qwen(tmp_path):
    original = qwen_tokenizer()
    ours = through_gguf(original, "qwen2", tmp_path / "m.gguf", QWEN_LOGITS)
    assert_same(ours, original)
    assert ours.apply_chat_template(CHAT) == original.apply_chat_template(CHAT)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "pre"),
    [
        (SMOL, "smollm"),
        ("openai-community/gpt2", "gpt-2"),
        ("HuggingFaceTB/SmolLM3-3B", "llama-bpe"),
    ],
)
def test_tokenizers_of_the_hub(name, pre, tmp_path):
    original = PreTrainedTokenizerFast.from_pretrained(name)  # SmolLM3 has Llama 3's vocabulary.
    assert_same(through_gguf(original, pre, tmp_path / "m.gguf"), original)


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    path = tmp_path_factory.mktemp("mistral") / "ids.json"
    path.write_text(json.dumps(TEXTS))
    run_with_mistral_common(MISTRALS_OWN, path)
    return json.loads(path.read_text()) | {"folder": path.parent}


@pytest.mark.slow
def test_tekken(mistral, tmp_path):
    original = PreTrainedTokenizerFast.from_pretrained(mistral["folder"], fix_mistral_regex=False)
    assert (
        through_gguf(original, "tekken", tmp_path / "m.gguf")(TEXTS).input_ids == mistral["tekken"]
    )


@pytest.mark.slow
def test_sentencepiece(mistral, tmp_path, make_llm):
    tokens, scores, types = map(list, zip(*mistral["pieces"], strict=True))
    keys = {"model": "llama", "pre": "default", "tokens": tokens, "scores": scores}
    keys |= {"token_type": types, "eos_token_id": None}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    keys["tokenizer.chat_template"] = "{{ bos_token }}[INST] {{ messages[0].content }}[/INST]"
    tiny_gguf(tmp_path / "m.gguf", config=NARROW | {"vocab_size": len(tokens)}, keys=keys)
    llm, texts = make_llm(tmp_path), [text.lstrip(" ") for text in TEXTS]
    # Like transformers, and unlike sentencepiece, we put no space before a text that has one.
    assert llm.tokenizer(texts).input_ids == mistral["v3"]
    assert llm.tokenizer.batch_decode(mistral["v3"], skip_special_tokens=True) == texts
    assert llm.tokenize_chat("Hi") == [1, 3, tokens.index("▁Hi"), 4]
    assert llm._runtime.info.end_token_ids == {2}
    reply = llm.sync.chat("Well?", response_format={"type": "string", "enum": ["天气 🦙", "a  b"]})
    assert json.loads(reply.text) in ("天气 🦙", "a  b")
    # This is what the converter writes for a model that has only a tokenizer.json.
    keys["tokenizer.ggml.scores"] = [-1000.0] * len(tokens)
    tiny_gguf(tmp_path / "m.gguf", config=NARROW | {"vocab_size": len(tokens)}, keys=keys)
    assert (
        given_tokenizer(Settings(tokenizer=tmp_path / "m.gguf"))(texts).input_ids == mistral["v3"]
    )


def test_added_tokens_templates_and_the_start_token(tmp_path, make_llm):
    original = byte_tokenizer()
    original.add_tokens(["<think>", "two words"])
    original.bos_token = "<|endoftext|>"
    original.chat_template = [
        {"name": "default", "template": CHATML},
        {"name": "tool_use", "template": f"Tools. {CHATML}"},
    ]
    keys = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.padding_token_id": -1}
    tiny_gguf(tmp_path / "m.gguf", config=NARROW, tokenizer=original, keys=keys)
    llm = make_llm(tmp_path)
    assert_same(llm.tokenizer, original)
    assert llm.sync.generate("a<think>", max_tokens=1).prompt_token_ids == [256, 97, 259]
    assert llm.tokenizer.chat_template == {"default": CHATML, "tool_use": f"Tools. {CHATML}"}
    assert llm.tokenize_chat("<|im_end|>").count(258) == 1
    llm.tokenizer.save_pretrained(tmp_path / "saved")
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert_same(saved, original)
    assert (saved.encode("a"), saved.eos_token_id, saved.pad_token) == ([256, 97], 258, None)


def test_a_named_token_that_is_ordinary_text_stays_text(tmp_path):
    original = byte_tokenizer()
    keys = {f"tokenizer.ggml.{name}_token_id": ord("!") for name in ("padding", "unknown", "bos")}
    tiny_gguf(tmp_path / "m.gguf", config=NARROW, keys=keys)
    ours = given_tokenizer(Settings(tokenizer=tmp_path / "m.gguf"))
    assert ours.decode(ours.encode("Hi!"), skip_special_tokens=True) == "Hi!"
    assert_same(ours, original)


def test_the_name_of_a_template_is_not_taken_for_one(tmp_path, make_llm, caplog):
    tiny_gguf(tmp_path / "m.gguf", config=NARROW, keys={"tokenizer.chat_template": "mistral-v7"})
    llm = make_llm(tmp_path)
    assert "only names its chat template, 'mistral-v7'" in caplog.text
    with pytest.raises(LLMError, match="chat_template"):
        llm.tokenize_chat("Hi")
