"""Each kind of adapter against unmerged PEFT, beside other adapters and the base."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file

from inproc_llm import DraftModel
from tests.adapters import KINDS, random_adapter, save_adapter, train
from tests.engine.models.test_placement import two_cpus  # noqa: F401
from tests.engine.support import ALONE, BACKENDS, Foresight, together
from tests.families import save_family, save_multimodal
from tests.gguf_files import tiny_gguf
from tests.quantized import save_quantized
from tests.spec.heads import add_mtp, save_dflash, save_eagle3
from tests.tiny import assert_greedy_matches, oracle_logprobs, random_prompt
from tests.transformers_families import CHECKPOINTS

GREEDY = {"max_tokens": 20, "temperature": 0, "logprobs": 0, "ignore_eos": True}
CROWDED = {"kv_cache_tokens": 160, "max_batch_tokens": 19, "max_running": 5, "max_loras": 3}
# The first comes twice, so a prefix that crossed from one adapter to another would show.
PROMPTS = [random_prompt(45), random_prompt(2, seed=1), random_prompt(30, seed=2)]
TWO = {"a": {"r": 3}, "b": {"use_dora": True}}


def load_all(llm, oracles):
    for name, adapted in oracles.items():
        if name:
            llm.sync.load_lora(name, adapted)


def run_mixed(llm, oracles, prompts=PROMPTS, **options):
    """Each adapter's name, or False, with its reply to each prompt."""
    calls = [(name, prompt) for prompt in prompts for name in oracles]
    replies = together(llm, [llm.generate(p, lora=name, **GREEDY | options) for name, p in calls])
    return [(name, reply) for (name, _), reply in zip(calls, replies, strict=True)]


def check_mixed(llm, model, kinds=TWO, **options):
    oracles = {False: model} | {
        name: random_adapter(model, seed, **kind) for seed, (name, kind) in enumerate(kinds.items())
    }
    load_all(llm, oracles)
    replies = run_mixed(llm, oracles, **options)
    for name, reply in replies:
        assert_greedy_matches(oracles[name], reply)
        if "prompt_logprobs" in options:
            expected = prompt_logprobs(oracles[name], reply.prompt_token_ids)
            found = torch.tensor([entry.logprob for entry in reply.prompt_logprobs[1:]])
            torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    base, *adapted = (prompt_logprobs(oracle, PROMPTS[0]) for oracle in oracles.values())
    assert all((own - base).abs().max() > 0.05 for own in adapted)
    return replies


def prompt_logprobs(oracle, prompt):
    return oracle_logprobs(oracle, prompt)[range(len(prompt) - 1), prompt[1:]]


def bits(reply):
    return reply.token_ids, [entry.logprob for entry in reply.logprobs]


@pytest.fixture(scope="module")
def kinds(tiny_oracle):
    made = {name: random_adapter(tiny_oracle, n, **KINDS[name]) for n, name in enumerate(KINDS)}
    return {False: tiny_oracle} | made


@pytest.mark.any_device
@pytest.mark.parametrize("backend", BACKENDS)
def test_each_kind_matches_peft_in_a_mixed_chunked_preempted_batch(make_llm, kinds, backend):
    llm = make_llm(backend=backend, **CROWDED)
    load_all(llm, kinds)
    for name, reply in run_mixed(llm, kinds):
        assert_greedy_matches(kinds[name], reply)
    assert llm.stats().preemptions


@pytest.mark.parametrize("settings", [{}, {"dtype": "bfloat16"}, {"quantize": "int8"}], ids=str)
def test_each_kind_is_bit_identical_to_its_solo_run(make_llm, kinds, settings):
    crowded, alone = make_llm(**CROWDED, **settings), make_llm(**ALONE, **settings)
    load_all(crowded, kinds)
    for name, reply in run_mixed(crowded, kinds, temperature=1.0, seed=1):
        load_all(alone, {name: kinds[name]})
        options = GREEDY | {"temperature": 1.0, "seed": 1, "lora": name}
        assert bits(alone.sync.generate(reply.prompt_token_ids, **options)) == bits(reply)
        if name:
            alone.sync.unload_lora(name)


def test_a_folder_and_its_live_model_are_one_version(tiny_llm, tiny_oracle, tmp_path):
    loras, digests = tiny_llm._runtime.engine.loras, set()
    for name, kind in [*KINDS.items(), ("another alpha", {"lora_alpha": 9})]:
        adapted = save_adapter(tmp_path / name, tiny_oracle, **kind)
        loras.load("saved", tmp_path / name)
        loras.load("live", adapted)
        assert loras.resolve("saved").digest == loras.resolve("live").digest
        digests.add(loras.resolve("live").digest)
    assert len(digests) == len(KINDS) + 1


def test_a_live_model_gives_its_active_adapter_at_its_scale(tiny_llm, tiny_oracle):
    adapted = random_adapter(tiny_oracle)
    adapted.add_adapter("other", copy.deepcopy(adapted.peft_config["default"]))
    adapted.set_adapter("other")
    train(adapted, seed=5).eval()
    adapted.base_model.model.model.layers[0].mlp.up_proj.set_scale("other", 3)
    wrapped = torch.nn.DataParallel(adapted)
    tiny_llm.sync.load_lora("a", wrapped)
    assert_greedy_matches(adapted, tiny_llm.sync.generate(PROMPTS[0], lora="a", **GREEDY))


def test_a_transformers_model_that_has_added_an_adapter(make_llm, tiny_llm, tiny_oracle):
    model = copy.deepcopy(tiny_oracle)
    model.add_adapter(random_adapter(tiny_oracle).peft_config["default"])
    train(model).eval()
    tiny_llm.sync.load_lora("a", model)
    assert_greedy_matches(model, tiny_llm.sync.generate(PROMPTS[0], lora="a", **GREEDY))
    own = make_llm(model, tokenizer=tiny_llm.tokenizer)
    assert_greedy_matches(model, own.sync.generate(PROMPTS[0], **GREEDY))


@pytest.mark.any_device
@pytest.mark.parametrize("model_type", ["qwen2", "qwen3_5_text", "gpt_oss"])
def test_biases_recurrent_state_and_windows(make_llm, tmp_path, model_type):
    model = save_family(tmp_path, model_type)
    targets = {"target_modules": r".*\.(\w+_proj|in_proj_\w+)"}
    kinds = {name: kind | targets for name, kind in TWO.items()}
    llm = make_llm(tmp_path, **CROWDED | {"kv_cache_tokens": 512, "max_loras": 1})
    prompt = random_prompt(90)
    replies = check_mixed(llm, model, kinds, prompts=[prompt, PROMPTS[1], prompt])
    assert [bool(reply.usage.cached_tokens) for _, reply in replies] == [False] * 6 + [True] * 3


def quick_or_slow(names, quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("family", quick_or_slow(CHECKPOINTS, {"gpt2", "gemma3-published"}))
def test_families_that_run_through_transformers(make_llm, tmp_path, family):
    model = CHECKPOINTS[family](tmp_path)
    decoder = model.get_decoder().modules()
    layers = {one for one in decoder if type(one).__name__ in ("Linear", "Conv1D")}
    paths = [path for path, one in model.named_modules() if one in layers]
    paths = [path for path in paths if not path.endswith(("router.proj", ".gate"))]
    if family == "qwen2_moe":  # PEFT takes an MLP's names there for those of the experts.
        paths = [path for path in paths if "mlp" not in path]
    kinds = {"a": {"target_modules": "|".join(paths), "use_dora": True}}
    llm = make_llm(tmp_path, **CROWDED)
    check_mixed(llm, model, kinds, prompts=PROMPTS[:2], max_tokens=4, prompt_logprobs=0)


def test_a_vision_tower_is_reported_and_left_out(make_llm, tmp_path, caplog):
    model = CHECKPOINTS["gemma3-published"](tmp_path)
    check_mixed(
        make_llm(tmp_path), model, {"a": {"target_modules": ["q_proj"]}}, prompts=PROMPTS[:1]
    )
    assert "vision_tower" in caplog.text


def test_qwens_language_model_inside_one_that_sees_images(make_llm, tmp_path):
    model = save_multimodal(tmp_path / "base", "qwen3_5")
    adapted = save_adapter(tmp_path / "a", model)
    path = tmp_path / "a" / "adapter_model.safetensors"
    tensors = load_file(path).items()
    save_file({key.replace(".layers.", ".language_model.layers."): x for key, x in tensors}, path)
    llm = make_llm(tmp_path / "base")
    llm.sync.load_lora("a", tmp_path / "a")
    assert_greedy_matches(adapted, llm.sync.generate(PROMPTS[0], lora="a", **GREEDY))


@pytest.mark.parametrize("scheme", ["nf4", "gptq-act-order", "gguf"])
def test_quantised_bases(make_llm, tmp_path, scheme):
    if scheme == "gguf":  # Its q, k and v differ in format, and its rows of q and k in order.
        source = tmp_path / "model.gguf"
        model = tiny_gguf(source, "llama", "Q4_K_M")
    else:
        source, model = tmp_path, save_quantized(tmp_path, scheme)
    # The reference multiplies the stored weights exactly. The C kernels round activations too.
    exact = make_llm(source, backend="reference", dtype="float32")
    replies = check_mixed(exact, model, prompts=PROMPTS[:1], max_tokens=4, prompt_logprobs=0)
    llm = make_llm(source, dtype="float32")
    load_all(llm, {name: random_adapter(model, n, **TWO[name]) for n, name in enumerate(TWO)})
    rounded = run_mixed(llm, [False, *TWO], PROMPTS[:1], max_tokens=1, prompt_logprobs=0)
    found, expected = (
        torch.tensor([[entry.logprob for entry in one.prompt_logprobs[1:]] for _, one in own])
        for own in (rounded, replies)
    )
    effect = (expected[1:] - expected[0]).abs().mean()
    assert (found - expected).abs().mean(1).max() < effect / 10


def test_a_model_spread_over_devices(make_llm, tmp_path, two_cpus):  # noqa: F811
    model = save_family(tmp_path, "qwen3", tie_word_embeddings=True)
    llm = make_llm(tmp_path, device_map=two_cpus, **CROWDED)
    check_mixed(llm, model, prompts=PROMPTS[:2])
    assert len(llm._runtime.engine.loras.resolve("a").packed) == 2


@pytest.mark.parametrize("drafter", ["proposer", "model", "eagle3", "dflash", "mtp"])
def test_drafts_change_no_bit(make_llm, tiny_folder, tiny_oracle, tmp_path, drafter):
    folder, model = tiny_folder, tiny_oracle
    if drafter == "mtp":
        folder, model = tmp_path, save_family(tmp_path, "qwen3_5_text")
        add_mtp(folder)
    plain = check_mixed(make_llm(folder, **ALONE), model)
    speculate = {
        "proposer": lambda: Foresight(*(r.prompt_token_ids + r.token_ids for _, r in plain)),
        "model": lambda: DraftModel(folder),
        "eagle3": lambda: DraftModel(save_eagle3(tmp_path / "head", folder)),
        "dflash": lambda: DraftModel(save_dflash(tmp_path / "head", folder)),
        "mtp": lambda: "auto",
    }[drafter]()
    llm = make_llm(folder, speculate=speculate, draft_tokens=3, max_loras=2)
    drafted = check_mixed(llm, model)
    assert [bits(reply) for _, reply in drafted] == [bits(reply) for _, reply in plain]
    assert llm.stats().drafted_tokens


@pytest.mark.any_device
def test_prompt_logprobs_and_hidden_states(make_llm, kinds):
    llm, oracles = make_llm(**CROWDED), {name: kinds[name] for name in (False, "plain", "dora")}
    load_all(llm, oracles)
    prompt = PROMPTS[0]
    for name, reply in run_mixed(llm, oracles, [prompt], prompt_logprobs=0, hidden_states=[1]):
        expected = prompt_logprobs(oracles[name], prompt)
        found = torch.tensor([entry.logprob for entry in reply.prompt_logprobs if entry])
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
        with torch.no_grad():
            states = oracles[name](torch.tensor([prompt]), output_hidden_states=True).hidden_states
        found = reply.hidden_states[1][: len(prompt)]
        torch.testing.assert_close(found, states[1][0], atol=1e-3, rtol=0)
