"""examples/train_drafter.py saves a head that SpecForge reads, and that the engine gains from."""

import importlib.util
import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig

from inproc_llm import DraftModel
from tests.tiny import VOCAB, random_prompt, save_tiny

_PATH = Path(__file__).parents[2] / "examples" / "train_drafter.py"
_SPEC = importlib.util.spec_from_file_location("train_drafter", _PATH)
script = importlib.util.module_from_spec(_SPEC)
_SPEC.loader.exec_module(script)


def words(count, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices("abcdefgh", k=rng.randint(3, 8))) for _ in range(count)]


def train(model, folder, prompts, options):
    path = folder / "prompts.jsonl"
    path.write_text("".join(json.dumps({"text": prompt}) + "\n" for prompt in prompts))
    arguments = [model, path, folder / "head", "--field=text", "--device=cpu", *options.split()]
    return script.main([str(argument) for argument in arguments])


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Random layers at full strength are too chaotic to learn from a few replies."""
    folder = tmp_path_factory.mktemp("target")
    model = save_tiny(folder, num_hidden_layers=6)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data *= 0.02
        layer.mlp.down_proj.weight.data *= 0.02
    model.save_pretrained(folder)
    return folder, model


@pytest.fixture(scope="module")
def trained(target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    options = "--max-tokens=12 --replies=2 --epochs=2 --vocab-size=100 --rate=0.03"
    return folder / "head", train(target[0], folder, words(6), options)


def test_the_folder_has_the_published_layout(trained):
    folder, head = trained
    assert {p.name for p in folder.iterdir()} == {
        "config.json",
        "model.safetensors",
        "replies.jsonl",
    }
    config = json.loads((folder / "config.json").read_text())
    assert config["architectures"] == ["LlamaForCausalLMEagle3"]
    assert config["eagle_config"] == {"eagle_aux_hidden_state_layer_ids": [0, 3, 4]}
    assert (config["vocab_size"], config["draft_vocab_size"]) == (VOCAB, 100)
    tensors = load_file(folder / "model.safetensors")
    ids = (torch.arange(100) + tensors["d2t"]).tolist()
    assert ids == tensors["t2d"].nonzero()[:, 0].tolist() == head.vocabulary.tolist()
    assert tensors["d2t"].any()


@torch.no_grad()
def test_it_trains_on_the_layers_that_the_config_names(target, trained, tmp_path):
    model, tokens = target[1], random_prompt(9)
    reply = SimpleNamespace(prompt_token_ids=tokens[:4], token_ids=tokens[4:])
    text = load_file(script.record(model, trained[1], reply, tmp_path / "states"))
    whole = model(torch.tensor([tokens]), output_hidden_states=True)
    taps = torch.cat([whole.hidden_states[i][0] for i in (1, 4, 5)], -1)
    assert torch.equal(text["taps"], taps.bfloat16())
    logits = model.lm_head(text["final"].float())
    torch.testing.assert_close(logits, whole.logits[0], atol=0.05, rtol=0)


@torch.no_grad()
def test_specforge_gives_the_same_logits_at_each_drafted_token(target, trained, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    eagle = pytest.importorskip("specforge.modeling.draft.llama3_eagle")
    (folder, head), model = trained, target[1]
    oracle = eagle.LlamaForCausalLMEagle3(LlamaConfig.from_pretrained(folder)).float().eval()
    keys = oracle.load_state_dict(load_file(folder / "model.safetensors"), strict=False)
    assert (keys.missing_keys, keys.unexpected_keys) == (["embed_tokens.weight"], [])

    tokens = torch.tensor(random_prompt(20))
    states = model(tokens[None], output_hidden_states=True).hidden_states
    taps, embedded = torch.cat([states[i][0] for i in (1, 4, 5)], -1), states[0][0]
    length, first, cache = 16, 5, []
    rows = torch.arange(length)
    hidden, theirs = head.project(taps[rows]), oracle.project_hidden_states(taps[None, rows])
    their_cache, causal = [[], []], torch.full((length, length), -torch.inf).triu(1)[None, None]
    for step in range(script.STEPS):
        inputs = embedded[None, step + 1 : step + 1 + length]
        theirs = oracle.backbone(inputs, theirs, their_cache, causal, torch.arange(length)[None])
        hidden = head(hidden, tokens[rows + step + 1], rows, cache, first)
        rows, first = rows[first:], 0
        logits, expected = head.lm_head(head.norm(hidden)), oracle.compute_logits(theirs)[0, rows]
        # The file holds bfloat16 weights, and training's are float32.
        torch.testing.assert_close(logits, expected, atol=0.05, rtol=0)
        hidden, rows = hidden[::2], rows[::2]  # As when the other drafts have gone wrong.


@pytest.mark.parametrize(
    ("name", "content", "field", "expected"),
    [
        ("a.txt", '\ufeffHi\r\n\r\n{"a": 1}\r\n', None, ["Hi", '{"a": 1}']),
        ("a.jsonl", '"Hi"\n[{"role": "user"}]\n', None, ["Hi", [{"role": "user"}]]),
        ("a.jsonl", '{"q": "One"}\n{"q": "Two"}', "q", ["One", "Two"]),
    ],
)
def test_prompts_are_text_or_json(tmp_path, name, content, field, expected):
    (tmp_path / name).write_bytes(content.encode())
    assert script.read_prompts(tmp_path / name, field) == expected


@pytest.mark.parametrize(
    ("content", "field", "message"),
    [
        ('"One"\n{"q": "Two"}', None, r"a\.jsonl:2 has no prompt.*--field"),
        ('{"q": "One"}', "question", r"a\.jsonl:1 has no prompt"),
        ('"One"\n\n"Tw', None, r"a\.jsonl:3 has no prompt"),
        ('"One"\n', None, "at least two prompts"),
    ],
)
def test_a_bad_file_of_prompts_is_refused(tmp_path, content, field, message):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(SystemExit, match=message):
        script.read_prompts(tmp_path / "a.jsonl", field)


def test_a_model_with_too_few_layers_is_refused(tiny_folder, tmp_path):
    with pytest.raises(SystemExit, match="at least four"):
        train(tiny_folder, tmp_path, words(2), "--max-tokens=4")


def test_a_model_with_no_chat_template_continues_the_prompts(target, tmp_path):
    base = shutil.copytree(target[0], tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    train(base, tmp_path, words(3), "--max-tokens=6 --epochs=1")
    assert (tmp_path / "head" / "model.safetensors").exists()


def test_a_full_disk_is_noticed_before_the_long_wait(target, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(SystemExit, match="has no room"):
        train(target[0], tmp_path, words(3), "--max-tokens=6")


def test_the_model_is_never_overwritten(target, tmp_path, capsys):
    (tmp_path / "prompts.txt").write_text("One\nTwo\n")
    with pytest.raises(SystemExit):
        script.main([str(target[0]), str(tmp_path / "prompts.txt"), str(target[0])])
    assert "would overwrite" in capsys.readouterr().err


@pytest.mark.slow
def test_training_raises_the_acceptance_and_changes_no_token(target, tmp_path, make_llm):
    known = words(100)
    unseen = [word for word in words(16, seed=1) if word not in known]
    options = {"max_tokens": 16, "temperature": 0}
    plain = make_llm(target[0], speculate=None).sync.chat_batch(unseen, **options)
    accepted = []
    for training in ("--epochs=1 --rate=1e-9", "--epochs=6 --rate=0.01"):
        train(target[0], tmp_path, known, f"--max-tokens=16 --vocab-size=200 {training}")
        llm = make_llm(target[0], speculate=DraftModel(tmp_path / "head"), draft_tokens=3)
        replies = llm.sync.chat_batch(unseen, **options)
        assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in plain]
        accepted.append(sum(reply.usage.accepted_tokens for reply in replies))
    # Lookup drafts in both runs, so the untrained head's count is not zero.
    assert accepted[1] > 3 * accepted[0] + 20
