"""When the tower is loaded, which weights it has, and when it is freed."""

import copy
import gc
import os
import signal
import threading
import weakref

import pytest
import torch
from safetensors.torch import load_file

from inproc_llm import LLM, InvalidRequestError, ModelLoadError
from inproc_llm.engine.loader.load import load_model
from inproc_llm.engine.loader.vision import StoredTower
from inproc_llm.engine.lora.tower import TOWER_NAME
from inproc_llm.engine.vision.qwen import Qwen
from inproc_llm.settings import Settings
from tests.adapters import random_adapter, save_adapter
from tests.conftest import wait_until
from tests.engine.vision.chats import SHORT, assert_is_transformers, chat
from tests.families import rewrite
from tests.quantized import SIZES, quantize_tensors
from tests.tiny_vision import IMAGE_TOKEN, picture, random_vision_model, save_tiny_vision

ASKED = chat((1,), "What is it?")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    return folder, save_tiny_vision(folder, "qwen3_vl")


def assert_sees_as(llm, folder, oracle, **options):
    assert_is_transformers(folder, oracle, ASKED, llm.sync.chat(ASKED, **SHORT, **options))


def test_text_reads_and_builds_nothing_of_the_tower(qwen, make_llm, monkeypatch):
    def has_thread():
        return any(one.name.startswith("inproc-llm-vision") for one in threading.enumerate())

    with monkeypatch.context() as patch:
        for owner, name in ((StoredTower, "read"), (Qwen, "build"), (Qwen, "new_processor")):
            patch.setattr(owner, name, None)
        llm = make_llm(qwen[0])
        llm.sync.chat("Hi", max_tokens=2)
        llm.sync.sleep()
        llm.sync.wake()
        llm.sync.chat("Hi", max_tokens=2)
    runner = llm._runtime.engine._core.runner
    assert not has_thread() and not runner._images.is_allocated
    assert_sees_as(llm, *qwen)
    assert has_thread() and runner._images.is_allocated


def test_an_image_inside_a_prefix_hit_is_not_encoded_again(qwen, make_llm):
    llm = make_llm(qwen[0])
    for question in ("first", "second"):
        messages = chat((1,), "A text that fills the image's last page. ", question)
        assert_is_transformers(*qwen, messages, llm.sync.chat(messages, **SHORT))
        llm._runtime.engine._call(lambda core: core.images.forget_idle()).result()
    assert llm.stats().images_encoded == 1


def test_it_sees_again_after_a_sleep(qwen, make_llm):
    llm = make_llm(qwen[0])
    for _ in range(2):
        assert_sees_as(llm, *qwen)
        llm.sync.sleep()
        llm.sync.wake()
    assert llm.stats().images_encoded == 2


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3", "gemma3"])
def test_new_weights_reach_the_tower(family, make_llm, tmp_path):
    save_tiny_vision(tmp_path, family)
    llm = make_llm(tmp_path)
    identities = {llm._runtime.vision.identity}
    for seed, is_asleep in ((1, False), (2, False), (3, True)):  # The first is before any image.
        trained = random_vision_model(family, seed)
        if is_asleep:
            llm.sync.sleep()
        llm.sync.update_weights(trained.state_dict())
        llm.sync.wake()
        assert_sees_as(llm, tmp_path, trained)
        identities.add(llm._runtime.vision.identity)
    llm.sync.update_weights(trained.state_dict())
    assert llm._runtime.vision.identity in identities and len(identities) == 4


def test_an_update_of_the_tower_alone_voids_prefixes_and_a_wrong_one_changes_nothing(
    qwen, make_llm
):
    folder, oracle = qwen
    llm, name = make_llm(folder), "model.visual.merger.linear_fc2.weight"
    trained = copy.deepcopy(oracle)
    weight = trained.state_dict()[name].neg_()
    for wrong, message in (
        ({name: weight, "model.visual.typo": weight}, "tower has no weight named .*typo"),
        ({name: weight[1:]}, "shape"),
        ({name: weight, "model.norm.typo": weight}, "typo"),
    ):
        with pytest.raises(InvalidRequestError, match=message):
            llm.sync.update_weights(wrong)
    assert_sees_as(llm, folder, oracle)
    llm.sync.update_weights({name: weight})
    assert_sees_as(llm, folder, trained)


def test_a_tower_that_changes_before_the_first_image_is_refused(qwen, make_llm, tmp_path):
    folder, oracle = qwen
    save_tiny_vision(tmp_path, "qwen3_vl")
    live = copy.deepcopy(oracle)
    live.name_or_path = str(folder)
    from_files = make_llm(tmp_path)
    from_memory = make_llm(live, tokenizer=from_files.tokenizer)
    live.model.visual.merger.linear_fc2.weight.data.neg_()
    rewrite(tmp_path, live.state_dict(), lambda config: config)
    for llm in (from_files, from_memory):
        with pytest.raises(ModelLoadError, match=r"has changed.* give its tower's tensors"):
            llm.sync.chat(ASKED, **SHORT)
        llm.sync.update_weights(live.state_dict())
        assert_sees_as(llm, folder, live)


def test_an_adapter_of_the_tower_serves_only_an_llm_that_is_made_from_it(qwen, make_llm, tmp_path):
    folder, oracle = qwen
    adapted = save_adapter(tmp_path, oracle, base=folder, target_modules=["qkv", "q_proj"])
    base, merged = make_llm(folder), make_llm(tmp_path)
    base.sync.load_lora("tuned", tmp_path)
    base.sync.chat("Text still works.", lora="tuned", max_tokens=1)
    with pytest.raises(InvalidRequestError, match="'tuned' changes the vision tower"):
        base.sync.chat(ASKED, lora="tuned")
    assert_sees_as(merged, folder, adapted)
    with pytest.raises(InvalidRequestError, match="only that adapter takes images"):
        merged.sync.chat(ASKED, lora=False)


def test_an_adapter_works_through_the_transformers_back_end(make_llm, tmp_path):
    oracle = save_tiny_vision(tmp_path, "gemma3")
    adapted = random_adapter(oracle, target_modules=["q_proj", "down_proj"])
    for name, parameter in adapted.named_parameters():  # As training on text leaves them.
        if "vision_tower" in name and "lora_B" in name:
            parameter.data.zero_()
    llm = make_llm(tmp_path)
    llm.sync.load_lora("tuned", adapted)
    assert_sees_as(llm, tmp_path, adapted, lora="tuned")


def save_wide(folder, family):
    tower = {"hidden_size": 32, "intermediate_size": 64}
    return save_tiny_vision(folder, family, tower=tower, **SIZES)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_quantize_leaves_the_tower_whole(family, make_llm, tmp_path):
    """An image's embeddings are its vectors, and the next layer's states are near the base's."""
    save_wide(tmp_path, family)
    plain, quantized = (
        make_llm(tmp_path, quantize=quantize).sync.chat(ASKED, max_tokens=0, hidden_states=[0, 1])
        for quantize in (None, "int8")
    )
    rows = torch.tensor(plain.prompt_token_ids) == IMAGE_TOKEN
    assert rows.any() and torch.equal(
        plain.hidden_states[0][rows], quantized.hidden_states[0][rows]
    )
    error = (plain.hidden_states[1] - quantized.hidden_states[1]).norm()
    assert 0 < error / plain.hidden_states[1].norm() < 0.05


@pytest.mark.parametrize(
    ("family", "scheme", "with_tower"),
    [
        ("qwen3_vl", "fp8-blocks", False),
        ("qwen3_vl", "nf4", True),
        ("idefics3", "w4a16", True),
        ("gemma3", "gptq", True),
    ],
)
def test_a_quantised_checkpoint_sees(family, scheme, with_tower, make_llm, tmp_path):
    model = save_wide(tmp_path, family)

    def choose(module):
        if TOWER_NAME.search(module):
            return scheme if with_tower and "fc" in module else None
        return scheme if module.endswith("_proj") else None

    stored, read, stated = quantize_tensors(load_file(tmp_path / "model.safetensors"), choose)
    oracle = type(model).from_pretrained(
        None, config=copy.deepcopy(model.config), state_dict=read, attn_implementation="eager"
    )
    rewrite(tmp_path, stored, lambda config: config | {"quantization_config": stated})
    assert_sees_as(make_llm(tmp_path, dtype="float32"), tmp_path, oracle.eval())


@pytest.mark.parametrize(
    ("lost", "reason"),
    [("tower", "its weights include no vision tower"), ("processor", "processor was not found")],
)
def test_a_checkpoint_without_a_part_takes_text_and_says_why_it_is_blind(
    lost, reason, make_llm, tmp_path
):
    tensors = save_tiny_vision(tmp_path, "qwen3_vl").state_dict()
    if lost == "tower":
        text = {name: one for name, one in tensors.items() if ".visual." not in name}
        rewrite(tmp_path, text, lambda config: config)
    else:
        (tmp_path / "preprocessor_config.json").unlink()
    llm = make_llm(tmp_path)
    assert llm.sync.chat("Hi", max_tokens=1, ignore_eos=True).token_ids
    with pytest.raises(InvalidRequestError, match=reason):
        llm.sync.chat(ASKED)


def test_dropping_the_llm_frees_the_tower_without_the_collector(qwen):
    with LLM(qwen[0], device="cpu") as llm:  # Some imports leave their callers' frames in a cycle.
        llm.sync.chat(ASKED, max_tokens=1)
    gc.disable()
    try:
        llm = LLM(qwen[0], device="cpu")
        reply = llm.sync.chat(ASKED, max_tokens=1)
        held = list(map(weakref.ref, llm._runtime.vision._weights._modules.parameters()))
        jobs = llm._runtime.engine._core.images._jobs
        held += [weakref.ref(job.vectors) for job in jobs.values()]
        del llm, jobs
        wait_until(lambda: not any(one() is not None for one in held), 10)
        assert held and reply.token_ids
    finally:
        gc.enable()


@pytest.fixture
def loading(qwen, monkeypatch):
    """A `Vision` whose tower another thread is building, until the event is set."""
    vision = load_model(qwen[0], Settings(device="cpu")).vision
    began, may_end, build = threading.Event(), threading.Event(), Qwen.build

    def held_build(family, config):
        began.set()
        may_end.wait()
        return build(family, config)

    monkeypatch.setattr(Qwen, "build", held_build)
    arguments = vision.process(picture(0)), lambda: False
    thread = threading.Thread(target=vision.encode, args=arguments, daemon=True)
    thread.start()
    began.wait()
    yield vision, may_end
    may_end.set()
    wait_until(lambda: not thread.is_alive(), 20)


def test_an_update_may_come_while_the_tower_is_built(qwen, loading):
    (vision, may_end), checked = loading, []
    thread = threading.Thread(
        target=lambda: checked.append(vision.check_update(qwen[1].state_dict())), daemon=True
    )
    thread.start()
    thread.join(0.1)
    may_end.set()
    wait_until(lambda: checked, 20)
    assert "model.visual.pos_embed.weight" in checked[0]


def test_a_child_that_is_forked_while_the_tower_is_built_can_close_it(loading):
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(10)
        loading[0].close()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
