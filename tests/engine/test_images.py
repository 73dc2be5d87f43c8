"""Each family that sees images against transformers, with every other feature of the engine."""

import contextlib

import pytest
import torch
from safetensors.torch import load_file

from inproc_llm import DraftModel, InvalidRequestError, UnsupportedModelError
from inproc_llm.engine.image_encoder import ImageEncoder
from inproc_llm.engine.loader.load import load_model
from inproc_llm.engine.models.transformers_backend.model import TransformersModel
from inproc_llm.settings import Settings
from tests import tiny_vision
from tests.adapters import random_adapter
from tests.engine.support import ALONE, Foresight, outcome, together
from tests.engine.vision.chats import GREEDY, SHORT, assert_is_transformers, chat
from tests.families import rewrite, save_family
from tests.pretend_gpu import Rig, put_on_gpu, tokens_of
from tests.spec.heads import add_mtp, save_dflash, save_eagle3
from tests.tiny_vision import (
    IMAGE_TOKEN,
    oracle_image_logprobs,
    oracle_inputs,
    save_tiny_vision,
)

CHATS = [
    chat((1, 160, 96), "What is it?"),
    chat("Compare ", (2, 64, 190), " with the one that follows: ", (1, 160, 96), "."),
    chat("No picture here, but enough text to fill a page or two."),
    chat((3, 160, 96), "What is it?"),
    chat((1, 160, 96), "What is it? And what is it not?"),
    chat((4, 100, 100), (4, 100, 100)),
]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    made = {}

    def checkpoint(family):
        if family not in made:
            folder = tmp_path_factory.mktemp(family)
            made[family] = folder, save_tiny_vision(folder, family)
        return made[family]

    return checkpoint


def crowded(family, replies):
    """The longest request just fits, and a step is smaller than any image that may be cut."""
    longest = max(len(reply.prompt_token_ids) + len(reply.token_ids) for reply in replies)
    step = {"gemma3": 23, "gemma4": 79}.get(family, 11)
    return {"max_batch_tokens": step, "kv_cache_tokens": longest + 32, "max_running": 4}


def run_all(llm, chats=CHATS, **options):
    return together(llm, [llm.chat(one, **GREEDY | options) for one in chats])


def foresight(replies):
    """Drafts that are right but for every seventh token."""
    texts = [reply.prompt_token_ids + reply.token_ids for reply in replies]
    proposer = Foresight(*texts)
    right = proposer._after
    proposer._after = lambda tokens: [
        0 if place % 7 == 0 else token for place, token in enumerate(right(tokens), len(tokens))
    ]
    return proposer


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("family", "backend"),
    [
        *((family, "auto") for family in ("idefics3", "qwen3_vl", "qwen3_5", "gemma3", "gemma4")),
        pytest.param("gemma4_causal", "auto", marks=pytest.mark.slow),
        pytest.param("qwen3_vl", "reference", marks=pytest.mark.slow),
        pytest.param("gemma3", "reference", marks=pytest.mark.slow),
    ],
)
def test_a_mixed_chunked_preempted_batch_with_drafts_is_transformers(
    family, backend, checkpoints, make_llm, exact_bits
):
    folder, oracle = checkpoints(family)
    plain = make_llm(folder, **ALONE)
    alone = [plain.sync.chat(one, **GREEDY) for one in CHATS]
    settings = crowded(family, alone)
    llm = make_llm(folder, backend=backend, speculate=foresight(alone), draft_tokens=3, **settings)
    replies = run_all(llm)
    for messages, reply in zip(CHATS, replies, strict=True):
        assert_is_transformers(folder, oracle, messages, reply)
    # Prompts that are admitted whole rarely run out of pages, so these replies are longer.
    longer = {"max_tokens": 32 + GREEDY["max_tokens"], "n": 3}
    (preempted,) = run_all(llm, CHATS[1:2], **longer)
    assert outcome(preempted)[1:] == outcome(preempted)[:-1]
    assert_is_transformers(folder, oracle, CHATS[1], preempted)
    _, again = (llm.sync.chat(CHATS[1], **SHORT) for _ in range(2))
    assert_is_transformers(folder, oracle, CHATS[1], again)
    stats = llm.stats()
    assert min(stats.preemptions, again.usage.cached_tokens, stats.accepted_tokens) > 0
    assert stats.accepted_tokens < stats.drafted_tokens
    assert stats.images_encoded == 4
    if exact_bits and backend == "auto" and not family.startswith("gemma"):
        assert [reply.choices for reply in replies] == [reply.choices for reply in alone]


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_a_prefix_hit_may_end_inside_a_two_way_image(family, checkpoints, make_llm):
    folder, oracle = checkpoints(family)
    llm, inside = make_llm(folder), 0
    for padding in range(0, 16, 4):
        for question in "AB":
            messages = chat("x" * padding, (1,), question)
            reply = llm.sync.chat(messages, **GREEDY | {"max_tokens": 2})
        assert_is_transformers(folder, oracle, messages, reply)
        hit = reply.usage.cached_tokens
        inside += reply.prompt_token_ids[hit - 1 : hit + 1] == [IMAGE_TOKEN] * 2
    assert inside


def test_a_draft_model_and_a_head_change_no_token(checkpoints, make_llm, tmp_path):
    folder, _ = checkpoints("qwen3_5")
    expected = [reply.choices for reply in run_all(make_llm(folder, **ALONE))]
    save_family(tmp_path / "text", "qwen3_5_text")
    head = {f"mtp.{name}": tensor for name, tensor in add_mtp(tmp_path / "text").items()}
    save_tiny_vision(tmp_path, "qwen3_5")
    rewrite(tmp_path, load_file(tmp_path / "model.safetensors") | head, lambda config: config)
    drafter = DraftModel(checkpoints("qwen3_vl")[0])
    for llm in (
        make_llm(tmp_path, draft_tokens=3, max_batch_tokens=24),
        make_llm(folder, speculate=drafter, draft_tokens=3, max_batch_tokens=24),
    ):
        for _ in range(2):
            assert [reply.choices for reply in run_all(llm)] == expected
        assert llm.stats().drafted_tokens > 100 < llm.stats().cached_tokens


@pytest.mark.parametrize("save_head", [save_eagle3, save_dflash])
def test_a_trained_head_changes_no_token(save_head, checkpoints, make_llm, tmp_path):
    folder, oracle = checkpoints("qwen3_vl")
    head = DraftModel(save_head(tmp_path / "head", folder))
    llm = make_llm(folder, speculate=head, draft_tokens=3, max_batch_tokens=24)
    for messages, reply in zip(CHATS[:2], run_all(llm, CHATS[:2]), strict=True):
        assert_is_transformers(folder, oracle, messages, reply)
    assert llm.stats().drafted_tokens > 40


def test_a_variant_that_the_decoder_lacks_sees_through_transformers_or_is_refused(
    make_llm, tmp_path
):
    oracle = save_tiny_vision(tmp_path, "idefics3", hidden_act="gelu")
    llm = make_llm(tmp_path, max_batch_tokens=11)
    assert isinstance(llm._runtime.engine._core.model, TransformersModel)
    assert_is_transformers(tmp_path, oracle, CHATS[1], llm.sync.chat(CHATS[1], **SHORT))
    save_tiny_vision(tmp_path, "qwen3_vl", hidden_act="gelu")
    with pytest.raises(UnsupportedModelError, match=r"only in this engine's own decoder.*gelu"):
        make_llm(tmp_path)


def test_adapters_and_the_base_share_steps_with_images(checkpoints, make_llm):
    folder, oracle = checkpoints("qwen3_vl")
    adapted = random_adapter(oracle, target_modules=["q_proj", "down_proj"])
    llm = make_llm(folder, max_batch_tokens=24)
    run_all(llm, CHATS[:1])
    llm.sync.load_lora("tuned", adapted)
    both = together(llm, [llm.chat(CHATS[1], lora=lora, **GREEDY) for lora in ("tuned", False)])
    for model, reply in zip((adapted, oracle), both, strict=True):
        assert_is_transformers(folder, model, CHATS[1], reply)


def test_prompt_logprobs_and_hidden_states_see_the_images(checkpoints, make_llm):
    folder, oracle = checkpoints("qwen3_vl")
    llm = make_llm(folder, max_batch_tokens=24)
    reply = llm.sync.chat(CHATS[1], max_tokens=0, prompt_logprobs=0, hidden_states=[0, 1, -1])
    inputs = oracle_inputs(folder, CHATS[1])
    expected = oracle_image_logprobs(oracle, inputs)[:-1].gather(1, inputs["input_ids"].T[1:])
    found = torch.tensor([[entry.logprob] for entry in reply.prompt_logprobs[1:]])
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    # transformers' own list leaves out the DeepStack vectors that are added between layers.
    states = []
    with torch.no_grad(), contextlib.ExitStack() as hooks:
        for layer in oracle.model.language_model.layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, x: states.append(x[0])))
        states.append(oracle.model(**inputs).last_hidden_state)
    for layer, found in reply.hidden_states.items():
        torch.testing.assert_close(found, states[layer][0], atol=1e-3, rtol=0)


def test_lookup_never_drafts_a_placeholder(checkpoints, make_llm):
    llm = make_llm(checkpoints("qwen3_vl")[0], draft_tokens=4)
    opening = IMAGE_TOKEN + 1
    llm.sync.chat(CHATS[5], max_tokens=2, allowed_token_ids=[opening])
    assert llm.stats().drafted_tokens == 0


@pytest.mark.parametrize("graphs", ["lazy", "load"])
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_overlapped_steps_and_graphs_give_the_same_tokens(
    family, graphs, checkpoints, make_llm, monkeypatch
):
    folder, _ = checkpoints(family)
    llm, requests = make_llm(folder, **ALONE), []
    submit = llm._runtime.engine.submit
    llm._runtime.engine.submit = lambda one, **rest: requests.append(one) or submit(one, **rest)
    expected = [llm.sync.chat(one, **GREEDY).token_ids for one in CHATS[:3]]
    del llm._runtime.engine.submit

    loaded = load_model(folder, Settings(device="cpu", backend="reference"))
    loaded.model.recordable = True
    images = ImageEncoder(loaded.vision, loaded.model.hidden_size, True, lambda: None)
    settings = {"max_batch_tokens": 20, "max_running": 3, "graphs": graphs}
    rig = Rig(loaded.model, put_on_gpu(loaded.model, monkeypatch), images=images, **settings)
    captures = rig.gpu.log.count("capture")
    output_queues = [rig.submit_request(one) for one in requests]
    while rig.core.has_work:
        rig.core.collect_images()
        rig.step()
    assert [tokens_of(one.receive_blocking()) for one in output_queues] == expected
    assert (rig.gpu.log.count("capture") > captures) == (graphs == "lazy")
    images.close(RuntimeError())


def test_a_placeholder_may_lie_outside_the_vocabulary(make_llm, tmp_path, monkeypatch):
    """As in a Gemma 3 whose embedding is not padded."""
    spec, last = tiny_vision.FAMILIES["gemma3"], IMAGE_TOKEN + 2
    swapped = {"image_token_index": last, "eoi_token_index": IMAGE_TOKEN}
    monkeypatch.setattr(spec, "tokens", spec.tokens[::-1])
    monkeypatch.setattr(spec, "outer", spec.outer | swapped)
    monkeypatch.setattr(tiny_vision, "IMAGE_TOKEN", last)
    oracle = save_tiny_vision(tmp_path, "gemma3", vocab_size=last)
    llm = make_llm(tmp_path)
    reply = llm.sync.chat(CHATS[0], **SHORT)
    assert_is_transformers(tmp_path, oracle, CHATS[0], reply)
    assert len(llm.sync.chat(CHATS[0], **SHORT, repetition_penalty=1.2).token_ids) == 3
    with pytest.raises(InvalidRequestError, match="lies outside its vocabulary"):
        llm.sync.chat(CHATS[0], prompt_logprobs=0)
