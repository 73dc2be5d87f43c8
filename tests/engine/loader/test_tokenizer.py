"""Mistral's tokenizers: the pattern that it published by mistake, and tekken.json."""

import base64
import contextlib
import json
import os
import subprocess
import sys
import tempfile

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, MistralConfig, PreTrainedTokenizerFast

from inproc_llm.engine.loader.sources import open_source
from inproc_llm.settings import Settings
from tests.chat.real_assets import CACHE
from tests.engine.loader.test_load import edit
from tests.tiny import byte_tokenizer, save_tiny

PUBLISHED_PATTERN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+| ?[^\s\p{L}\p{N}]+|\s+"
ORACLE = ["mistral-common==1.13.1", "tiktoken==0.14.0", "pydantic-extra-types==2.11.1"]
ORACLE += ["pycountry==26.2.16", "sentencepiece==0.2.3"]


@pytest.mark.parametrize(
    ("added", "pieces"), [("[INST]", ["'", "The", "'"]), ("<|eot_id|>", ["'", "T", "he", "'"])]
)
def test_the_pattern_is_fixed_for_mistrals_own_vocabulary_only(tmp_path, capfd, added, pieces):
    # transformers fixes only vocabularies of more than 100,000 tokens.
    words = [*pre_tokenizers.ByteLevel.alphabet(), "he", "The", *map("w{}".format, range(100_000))]
    merges = [("h", "e"), ("T", "he")]
    backend = Tokenizer(models.BPE({word: id_ for id_, word in enumerate(words)}, merges))
    split = pre_tokenizers.Split(Regex(PUBLISHED_PATTERN), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    backend.add_special_tokens([added])
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    MistralConfig().save_pretrained(tmp_path)
    edit(tmp_path / "config.json", transformers_version="4.50.0")
    capfd.readouterr()
    tokenizer = open_source(tmp_path, Settings()).tokenizer()
    assert tokenizer.tokenize("'The'") == pieces
    assert capfd.readouterr() == ("", "")
    theirs = AutoTokenizer.from_pretrained(tmp_path, fix_mistral_regex=added == "[INST]")
    assert theirs.tokenize("'The'") == pieces


def test_a_folder_with_only_tekken_json_starts_a_text_with_its_start_token(tmp_path, make_llm):
    save_tiny(tmp_path, "mistral")
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    names = ["<unk>", "<s>", "</s>", "<pad>"]
    tekken = {
        "config": {"pattern": r"\S+|\s+", "default_num_special_tokens": 4},
        "vocab": [{"token_bytes": base64.b64encode(bytes([n])).decode()} for n in range(256)],
        "special_tokens": [{"rank": n, "token_str": name} for n, name in enumerate(names)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    llm = make_llm(tmp_path)
    assert llm.sync.generate("Hi", max_tokens=1).prompt_token_ids == [1, 4 + 72, 4 + 105]
    assert llm.tokenizer.chat_template == byte_tokenizer().chat_template


WITH_MISTRAL_COMMON = """
import pathlib, shutil, sys
import mistral_common, pytest
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from transformers import AutoTokenizer
from inproc_llm import LLM, InvalidRequestError

folder, text = pathlib.Path(sys.argv[1]), "'The' café 123"
shutil.copy(pathlib.Path(mistral_common.__file__).with_name("data") / "tekken_240911.json",
            folder / "tekken.json")
expected = Tekkenizer.from_file(folder / "tekken.json").encode(text, bos=True, eos=False)
with pytest.raises(InvalidRequestError, match="fix_mistral_regex=True"):
    LLM(folder, tokenizer=AutoTokenizer.from_pretrained(folder))
for _ in ("with tekken.json alone", "and with tokenizer.json beside it"):
    with LLM(folder) as llm:
        assert llm.sync.generate(text, max_tokens=1).prompt_token_ids == expected
        assert llm.tokenizer.decode(llm.tokenize_chat("Hi")) == "<s>[INST]Hi[/INST]"
        llm.tokenizer.save_pretrained(folder)
"""


def run_with_mistral_common(script, *arguments):
    # Installed apart, since it changes how transformers loads every Mistral tokenizer.
    if not (site := CACHE.with_name("mistral-oracles")).exists():
        site.parent.mkdir(exist_ok=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
        with tempfile.TemporaryDirectory(dir=site.parent) as scratch:
            subprocess.run([*pip, f"{scratch}/site", *ORACLE], check=True)
            with contextlib.suppress(OSError):  # Another test may have been quicker.
                os.rename(f"{scratch}/site", site)
    paths = os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, "-c", script, *arguments]
    subprocess.run(command, check=True, env={**os.environ, "PYTHONPATH": paths})


@pytest.mark.slow
def test_tekken_json_loads_where_mistral_common_is_installed(tmp_path):
    save_tiny(tmp_path, "mistral", vocab_size=131_072)
    for path in (*tmp_path.glob("tokenizer*"), tmp_path / "chat_template.jinja"):
        path.unlink()
    run_with_mistral_common(WITH_MISTRAL_COMMON, tmp_path)
