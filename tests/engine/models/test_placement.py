"""`device_map`, and what a GPU needs of the transformers back end.

The meta device stands in for a GPU: mixing it with the CPU raises, and so does reading it.
"""

from functools import partial
from unittest import mock

import pytest
import torch
from transformers import AutoConfig

from inproc_llm import LLM, InvalidRequestError, ModelLoadError, UnsupportedModelError
from inproc_llm.engine.loader import load
from inproc_llm.engine.loader.load import load_model
from inproc_llm.engine.models.decoder import Decoder
from inproc_llm.engine.models.placement import Placement
from inproc_llm.engine.models.transformers_backend import (
    MetaModel,
    TransformersModel,
    device_map,
    model_types,
)
from inproc_llm.engine.models.transformers_backend.device_map import infer_device_map, place
from inproc_llm.engine.ops import Ops
from inproc_llm.engine.ops.types import ForwardBatch
from inproc_llm.settings import Settings
from tests.engine.models.test_decoder import CROWDED, PROMPTS, generate_together
from tests.families import save_family, save_mxfp4
from tests.quantized import save_quantized
from tests.tiny import SMALL, VOCAB, assert_greedy_matches
from tests.transformers_families import CONFIGS, LONGROPE

CPU, META = torch.device("cpu"), torch.device("meta")
SPLIT = {
    **dict.fromkeys(("model.embed_tokens", "model.layers.0"), "cpu"),
    **dict.fromkeys(("model.layers.1", "model.norm", "lm_head"), "meta"),
}


class MetaOps(Ops):
    def __init__(self):
        super().__init__(META, torch.float32)

    def attention(self, queries, heads, cache, batch):
        assert all(x.is_meta for x in (queries, cache, *vars(batch).values()) if x is not None)
        return queries


def skeleton_of(model_type="llama", **changes):
    config = {**SMALL, **CONFIGS.get(model_type, {}), **changes}
    return MetaModel(AutoConfig.for_model(model_type, **config), max_context=None)


def run_step(model, device):
    """The logits of a three-token prompt, whose batch lies on `device`."""
    values = ([5, 6, 7], [0, 1, 2], [16, 17, 18], [0, 3], [3], [0], [0], [1])
    batch = ForwardBatch(*(torch.tensor(each, dtype=torch.int32, device=device) for each in values))
    cache = [torch.zeros(2, *part.shape, device=part.device) for part in model.cache_specs]
    return model.logits(model.forward(batch, cache))


def prepare(model):
    """Making a mask reads the positions. That happens at load only: a step makes no mask."""
    with mock.patch("transformers.masking_utils.find_packed_sequence_indices", return_value=None):
        model.prepare(context=512)


def on_meta(model_type, **changes):
    model = TransformersModel(
        skeleton_of(model_type, **changes), Placement({"": META}), {META: MetaOps()}, None
    )
    prepare(model)
    return model


@pytest.mark.parametrize("model_type", sorted(model_types.RECORDABLE))
def test_a_recordable_type_reads_no_tensor_on_the_host(model_type):
    model = on_meta(model_type)
    assert model.recordable
    assert run_step(model, META).shape == (3, VOCAB)


def test_longrope_reads_no_tensor_on_the_host():
    model = on_meta("phi3", rope_parameters=dict(LONGROPE), original_max_position_embeddings=32)
    assert run_step(model, META).shape == (3, VOCAB)


def test_experts_do_read_one_and_are_never_recorded():
    model = TransformersModel(
        skeleton_of("mixtral"), Placement({"": META}), {META: MetaOps()}, None
    )
    assert not model.recordable
    with pytest.raises(UnsupportedModelError, match=r"nonzero|meta"):
        prepare(model)


@pytest.fixture
def meta_is_a_device(monkeypatch):
    def resolve(name, setting):
        return torch.device("cuda", name) if isinstance(name, int) else torch.device(name)

    monkeypatch.setattr(device_map, "resolve_device", resolve)


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_each_layer_runs_and_caches_on_its_own_device(model_type, meta_is_a_device, monkeypatch):
    meta_model = skeleton_of(model_type, tie_word_embeddings=False)
    ops = {CPU: Ops(CPU, torch.float32), META: MetaOps()}
    model = TransformersModel(meta_model, place(meta_model, SPLIT), ops, None)
    assert model.ops is ops[META]
    # Nothing can be copied back from the meta device, so the inputs start on the CPU.
    run_decoder = model._run_decoder
    zero = torch.zeros(1, dtype=torch.int32)
    with monkeypatch.context() as patch:
        patch.setattr(model, "_run_decoder", lambda *args: run_decoder(zero, zero, False))
        model.prepare(context=512)
    assert [part.device for part in model.cache_specs] == [CPU, META]
    assert not model.recordable
    assert run_step(model, CPU).is_meta


@pytest.fixture
def two_cpus(monkeypatch):
    """torch gives CPU tensors no index, but "cpu:1" differs enough to count as a second device."""
    for module in ("placement", "transformers_backend.device_map"):
        resolve = f"inproc_llm.engine.models.{module}.resolve_device"
        monkeypatch.setattr(resolve, lambda name, setting: torch.device(name))
    return {name: "cpu" if device == "meta" else "cpu:1" for name, device in SPLIT.items()}


@pytest.mark.parametrize("save", [save_family, partial(save_quantized, scheme="awq")])
def test_a_spread_model_matches_transformers(save, two_cpus, tmp_path, make_llm):
    oracle = save(tmp_path, model_type="qwen3", tie_word_embeddings=True)
    assert isinstance(load_model(tmp_path, Settings(device_map=two_cpus)).model, TransformersModel)
    for reply in generate_together(make_llm(tmp_path, device_map=two_cpus, **CROWDED), PROMPTS[:3]):
        assert_greedy_matches(oracle, reply)


def test_what_only_the_decoder_runs_cannot_be_spread(two_cpus, tmp_path):
    save_mxfp4(tmp_path / "packed")
    with pytest.raises(UnsupportedModelError, match="one device"):
        LLM(tmp_path / "packed", device_map=two_cpus)
    save_family(tmp_path / "hybrid", "qwen3_5_text")
    with pytest.raises(UnsupportedModelError, match="one device"):
        LLM(tmp_path / "hybrid", device_map=two_cpus)


@pytest.mark.parametrize("given", ["auto", "cpu", {"": "cpu"}, dict.fromkeys(SPLIT, "cpu")])
def test_a_map_of_one_device_keeps_our_decoder(given, tiny_folder):
    assert isinstance(load_model(tiny_folder, Settings(device_map=given)).model, Decoder)


def test_a_strategy_is_worked_out_by_accelerate(tiny_folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(load, "room_for_weights", lambda: {0: 1000, "cpu": 10**9})
    model = load_model(tiny_folder, Settings(device_map="auto")).model
    assert (type(model), model.ops.device) == (Decoder, CPU)


@pytest.mark.parametrize("strategy", ["auto", "balanced", "sequential"])
def test_layers_are_spread_whole_and_within_each_devices_room(strategy, meta_is_a_device):
    meta_model = skeleton_of(num_hidden_layers=8)
    room = {0: 700_000, 1: 700_000, "cpu": 10**9}
    needs = meta_model.weight_bytes(torch.float32)
    sizes = place(meta_model, infer_device_map(meta_model, strategy, room, needs)).totals(needs)
    assert sum(sizes.values()) == 4 * meta_model.module.num_parameters()
    assert all(0 < sizes[torch.device("cuda", gpu)] <= room[gpu] for gpu in (0, 1))


def test_a_model_that_fits_nowhere_is_not_sent_to_disk():
    meta_model, room = skeleton_of(), {0: 100_000, "cpu": 100_000}
    with pytest.raises(ModelLoadError, match=r"need 0\.4 MB, and do not fit in the 0\.2 MB"):
        infer_device_map(meta_model, "auto", room, meta_model.weight_bytes(torch.float32))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({**SPLIT, "model.layer.1": "cpu"}, "names 'model.layer.1'"),
        ({**SPLIT, "model.layers.1.mlp": "cpu"}, "whole layers"),
        ({"model.layers.0": "cpu", "lm_head": "meta"}, "no device for 'model.embed_tokens'"),
    ],
)
def test_a_wrong_map_is_explained(given, message, meta_is_a_device):
    with pytest.raises(InvalidRequestError, match=message):
        place(skeleton_of(), given)


def test_a_map_may_name_the_parts_of_a_model_that_also_sees_images(meta_is_a_device):
    config = AutoConfig.for_model("gemma3", text_config={**SMALL, **CONFIGS["gemma3_text"]})
    given = {
        "model.vision_tower": "cuda:3",
        "model.language_model": "cpu",
        "model.language_model.layers.1": "meta",
        "lm_head": "cpu",
    }
    placement = place(MetaModel(config, max_context=None), given)
    assert placement.devices == {"model": CPU, "model.layers.1": META, "lm_head": CPU}
