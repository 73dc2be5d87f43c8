"""Which GGUF file is loaded: from a path, from a folder, and from the hub."""

import shutil

import pytest
from huggingface_hub import constants, hf_hub_download

from inproc_llm import LLM, InvalidRequestError, ModelLoadError, UnsupportedModelError
from inproc_llm.cli import _parser, _settings
from inproc_llm.engine.loader.files import ModelFiles, weights_at_hand
from inproc_llm.engine.loader.gguf_choice import choose
from tests.engine.loader.gguf.test_models import LLAMA3
from tests.engine.loader.gguf.test_refusals import NARROW
from tests.engine.loader.test_hub import NAME, hub  # noqa: F401
from tests.engine.loader.test_load import assert_serves
from tests.gguf_files import tiny_gguf
from tests.tiny import byte_tokenizer

PARTS = [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
NAMES = ["m-Q4_K.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "m.f16.GGUF", "m-BF16.gguf", *PARTS]
NAMES += ["m-Q5_0-imatrix.gguf", "mmproj-F16.gguf", "m-imatrix.gguf", "._m-Q4_K.gguf", "README.md"]


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ("Q4_K", ["m-Q4_K.gguf"]),
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("F16", ["m.f16.GGUF"]),
        ("Q5_0", ["m-Q5_0-imatrix.gguf"]),
        ("m-BF16.gguf", ["m-BF16.gguf"]),
        ("Q8_0", PARTS),
        (PARTS[1], PARTS),
    ],
)
def test_a_type_or_a_name_finds_its_file(wanted, expected):
    assert choose(NAMES, wanted, "a/b") == expected


def test_a_model_that_is_there_both_whole_and_in_parts():
    names = [*PARTS, "Q8_0/m-Q8_0.gguf"]
    assert choose(names, "Q8_0", "a/b") == choose(names, None, "a/b") == names[2:]
    assert choose(names, PARTS[0], "a/b") == PARTS


@pytest.mark.parametrize("wanted", [None, "Q2_K", "other.gguf"])
def test_the_models_are_listed_if_none_is_chosen(wanted):
    with pytest.raises(ModelLoadError, match="gguf_file=") as caught:
        choose(NAMES, wanted, "a/b")
    assert sorted(str(caught.value).split("\n  ")[1:]) == sorted({*NAMES[:8]} - {PARTS[1]})


def test_the_ways_to_name_a_local_file(tmp_path, tiny_folder, tiny_oracle, make_llm, monkeypatch):
    path = tmp_path / "m-Q8_0.gguf"
    oracle = tiny_gguf(path, config=NARROW)
    (tmp_path / "mmproj-F16.gguf").write_text("not a candidate")
    shutil.copy(tiny_folder / "config.json", tmp_path)
    blob = shutil.copy(path, tmp_path / "sha256:1f")
    monkeypatch.chdir(tmp_path)
    for source in (path, path.name, tmp_path, f"{tmp_path}:q8_0", blob):
        assert_serves(make_llm(source, dtype="float32"), oracle)
        assert [one.read_bytes() for one in weights_at_hand(source, None)] == [path.read_bytes()]
    shutil.copytree(tiny_folder, tmp_path, dirs_exist_ok=True)
    assert_serves(make_llm(tmp_path), tiny_oracle)
    assert_serves(make_llm(tmp_path, gguf_file=path.name, dtype="float32"), oracle)


def test_what_has_no_meaning_is_refused(tmp_path, tiny_folder, tiny_oracle):
    (path := tmp_path / "m-Q8_0.gguf").touch()
    for source in (path, f"{tmp_path}:Q8_0", tiny_oracle):
        with pytest.raises(InvalidRequestError, match="gguf_file is for"):
            LLM(source, gguf_file=path.name, tokenizer=byte_tokenizer())
    with pytest.raises(InvalidRequestError, match="gguf_file must be"):
        LLM(tmp_path, gguf_file=True)
    with pytest.raises(ModelLoadError, match="has no GGUF file"):
        LLM(tiny_folder, gguf_file=path.name)
    with pytest.raises(ModelLoadError, match="is for hub ids"):
        LLM(path, revision="main")
    for source in ("other.gguf", tmp_path / "other.gguf", "owner/repo/other.gguf"):
        with pytest.raises(ModelLoadError, match=r"file \S*other.gguf does not exist"):
            LLM(source)


def test_a_split_file(tmp_path, make_llm):
    oracle = tiny_gguf(tmp_path / "m.gguf", config=NARROW, split=5)
    first, second, third = sorted(tmp_path.iterdir())
    for source in (tmp_path, first, third):
        assert_serves(make_llm(source, dtype="float32"), oracle)
    with pytest.raises(ModelLoadError, match="in 3 parts"):
        LLM(shutil.copy(second, tmp_path / "renamed.gguf"))
    shutil.copy(third, second)
    with pytest.raises(ModelLoadError, match="do not belong together"):
        LLM(first)
    second.unlink()
    with pytest.raises(ModelLoadError, match=f"{second.name}, a part of .* is missing"):
        LLM(first)


def test_the_command_takes_a_file_and_a_tokenizer():
    flags = "serve a/b --gguf-file m.gguf --tokenizer c/d"
    arguments = _parser().parse_args(flags.split())
    assert _settings(arguments).items() >= {"gguf_file": "m.gguf", "tokenizer": "c/d"}.items()


@pytest.fixture
def repository(hub):  # noqa: F811
    """A repository of GGUF files, with a config.json as some have."""
    (hub.folder / "model.safetensors").unlink()
    (hub.folder / "Q8_0").mkdir()
    config = NARROW | {"rope_parameters": dict(LLAMA3), "max_position_embeddings": 16384}
    hub.q4 = tiny_gguf(hub.folder / "m-Q4_0.gguf", "llama", "Q4_0", config=config)
    hub.q8 = tiny_gguf(hub.folder / "Q8_0" / "m-Q8_0.gguf", config=NARROW, split=6)
    return hub


def test_only_the_chosen_file_is_fetched(repository, make_llm, monkeypatch, capfd):
    with pytest.raises(ModelLoadError, match=r"(?s)several GGUF files.*Q8_0/m-Q8_0.*m-Q4_0.gguf"):
        LLM(NAME)
    assert_serves(make_llm(f"{NAME}:Q4_0", dtype="float32"), repository.q4)
    assert repository.downloads == ["m-Q4_0.gguf"]
    assert_serves(make_llm(NAME, gguf_file=PARTS[0], dtype="float32"), repository.q8)
    assert sorted(repository.downloads[1:]) == PARTS
    repository.requests.clear()
    capfd.readouterr()
    make_llm(f"{NAME}:Q8_0")
    assert (len(repository.requests), capfd.readouterr()) == (1, ("", ""))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_serves(make_llm(f"{NAME}:Q4_0", dtype="float32"), repository.q4)
    with pytest.raises(ModelLoadError, match=r"no GGUF file for 'Q6_K'. Only the local cache"):
        LLM(f"{NAME}:Q6_K")


def test_a_new_commit_replaces_a_file_that_another_program_fetched(repository, make_llm):
    shutil.rmtree(repository.folder / "Q8_0")
    hf_hub_download(NAME, "m-Q4_0.gguf")
    assert_serves(make_llm(NAME, dtype="float32"), repository.q4)
    assert repository.downloads == ["m-Q4_0.gguf"]
    newer = tiny_gguf(repository.folder / "m-Q4_0.gguf", config=NARROW, seed=1)
    for repository.is_down in (False, True):
        assert_serves(make_llm(NAME, dtype="float32"), newer)


def test_a_refused_file_is_never_fetched(repository):
    tiny_gguf(repository.folder / "m-F16.gguf", config=NARROW, keys={"tokenizer.ggml.pre": "novel"})
    with pytest.raises(UnsupportedModelError, match="pre-tokenizer"):
        LLM(f"{NAME}:F16")
    with pytest.raises(InvalidRequestError, match="max_context"):
        LLM(f"{NAME}:Q4_0", max_context=20_000)
    repository.is_gated = True
    with pytest.raises(ModelLoadError, match="needs `token=`"):
        LLM(f"{NAME}:Q4_0")
    assert not repository.downloads


def test_a_tokenizer_by_its_name(hub, tmp_path, tiny_folder, make_llm):  # noqa: F811
    marked = byte_tokenizer()
    marked.add_tokens(["<mark>"])
    for folder in (hub.folder, tmp_path / "no config"):
        marked.save_pretrained(folder)
    tiny_gguf(path := tmp_path / "m.gguf", config=NARROW, tokenizer=marked)
    tiny_gguf(tmp_path / "no config" / "with another.gguf", config=NARROW)
    for name in (NAME, tmp_path / "no config", path):
        llm = make_llm(tiny_folder, tokenizer=name)
        assert llm.sync.generate("a<mark>", max_tokens=1).prompt_token_ids == [97, 259]
    assert "model.safetensors" not in hub.downloads
    with pytest.raises(ModelLoadError, match="tokenizer='tests/other'"):
        LLM(tiny_folder, tokenizer="tests/other")


def test_a_cached_adapter_is_found_offline(hub):  # noqa: F811
    (hub.folder / "config.json").rename(hub.folder / "adapter_config.json")
    (hub.folder / "model.safetensors").rename(hub.folder / "adapter_model.safetensors")
    for hub.is_down in (False, True):
        files = ModelFiles(NAME, None, None)
        assert files.holds_only_adapter and "model.norm.weight" in files.adapter_tensors()
