"""The tower's thread and the caches of images, with a tower that the test can hold."""

import dataclasses
import threading
from concurrent.futures import CancelledError

import pytest
import torch

from inproc_llm import EngineClosedError, InvalidRequestError, LLMError
from inproc_llm.engine.engine import Engine
from inproc_llm.engine.loader.load import load_model
from inproc_llm.engine.sizing import choose_sizes
from inproc_llm.engine.types import EngineRequest, ImageRules, PromptImage, RemotePrefill
from inproc_llm.options import SamplingParams
from inproc_llm.settings import Settings
from tests.conftest import assert_idle, wait_until
from tests.pretend_gpu import tokens_of
from tests.tiny import SMALL, random_prompt

PLACEHOLDER, HIDDEN = 256, SMALL["hidden_size"]


def vectors_of(seed, rows):
    return torch.randn(1, rows, HIDDEN, generator=torch.Generator().manual_seed(seed))


class HeldTower:
    """Its inputs are its vectors. It works only while `opened` is set."""

    def __init__(self, rules):
        self.rules, self.opened = rules, threading.Event()
        self.started = self.cancelled = self.unloaded = 0
        self.opened.set()

    def check_adapter(self, adapter):
        assert adapter is None

    def encode(self, inputs, is_cancelled):
        self.started += 1
        while not self.opened.wait(0.002):
            if is_cancelled():
                self.cancelled += 1
                raise CancelledError
        return inputs["vectors"]

    def unload(self):
        self.unloaded += 1

    def check_update(self, tensors):
        return {}

    def close(self):
        pass


@pytest.fixture
def start(tiny_folder):
    made = []

    def start(rules=None, **settings):
        settings = Settings(device="cpu", **settings)
        tower = HeldTower(rules or ImageRules(PLACEHOLDER))
        loaded = dataclasses.replace(load_model(tiny_folder, settings), vision=tower)
        made.append(Engine(loaded, choose_sizes(loaded.model, 512, settings, None), settings, None))
        return made[-1], tower

    yield start
    for engine in made:
        assert_idle(engine)
        engine.close()
    assert not any(thread.name.startswith("inproc-llm-vision") for thread in threading.enumerate())


def image(seed, start=5, rows=40, **changes):
    spans, inputs = (range(start, start + rows),), lambda: {"vectors": vectors_of(seed, rows)}
    return PromptImage(**{"digest": bytes([seed]), "spans": spans, "inputs": inputs} | changes)


def request(*images, tail=3, **sampling):
    end = images[-1].spans[-1].stop if images else 5
    prompt = random_prompt(end) + random_prompt(tail, seed=tail)
    for span in (span for one in images for span in one.spans):
        prompt[span.start : span.stop] = [PLACEHOLDER] * len(span)
    sampling = SamplingParams(**{"max_tokens": 6, "ignore_eos": True} | sampling)
    return EngineRequest(prompt, sampling, images=images)


def tokens(output_queue):
    return tokens_of(output_queue.receive_blocking())


@torch.no_grad()
def expected(oracle, request):
    embeds = oracle.model.embed_tokens(torch.tensor(request.prompt))
    for one in request.images:
        embeds[list(one.spans[0])] = vectors_of(one.digest[0], one.num_rows)[0]
    count = request.sampling.max_tokens
    options = {"max_new_tokens": count, "eos_token_id": None, "do_sample": False}
    return oracle.generate(inputs_embeds=embeds[None], **options)[0].tolist()


def test_text_goes_on_while_the_tower_works_and_questions_share_one_run(start, tiny_oracle):
    engine, tower = start()
    tower.opened.clear()
    questions = [request(image(1), tail=tail, n=2) for tail in range(1, 9)]
    waiting = [engine.submit(question) for question in questions]
    assert tokens(engine.submit(request())) == expected(tiny_oracle, request())
    wait_until(lambda: engine.busy_since is None)
    assert (engine.stats().waiting, engine.stats().kv_tokens_used) == (16, 0)
    tower.opened.set()
    assert list(map(tokens, waiting)) == [expected(tiny_oracle, one) for one in questions]
    assert tower.started == engine.stats().images_encoded == 1


def test_requests_that_wait_for_the_tower_keep_no_slot_and_price_no_draft(start, tiny_oracle):
    engine, tower = start(max_running=2)
    tower.opened.clear()
    questions = [request(image(seed), n=3) for seed in range(6)]
    waiting = [engine.submit(question) for question in questions]
    assert tokens(engine.submit(request(timeout=60))) == expected(tiny_oracle, request())
    assert engine._call(lambda core: core.scheduler.num_prompt_tokens()).result() == 0
    tower.opened.set()
    assert list(map(tokens, waiting)) == [expected(tiny_oracle, one) for one in questions]
    assert tower.started == 6


def test_images_of_one_size_share_only_the_pages_before_them(start, tiny_oracle):
    engine, _ = start()
    for seed, cached in ((1, 0), (2, 16), (1, 64)):
        asked = request(image(seed, start=20), tail=10)
        (output,) = engine.submit(asked).receive_blocking()
        assert output.token_ids == expected(tiny_oracle, asked)
        assert output.finish_info.cached_tokens == cached
    (typed,) = engine.submit(dataclasses.replace(asked, images=())).receive_blocking()
    assert typed.finish_info.cached_tokens == 16


def test_an_image_inside_a_prefix_hit_needs_neither_tower_nor_pixels(start, tiny_oracle):
    engine, tower = start()
    tokens(engine.submit(request(image(1), tail=20)))
    engine._call(lambda core: core.images.forget_idle()).result()
    for inside in (image(1), image(1, inputs=None)):
        asked = request(inside, tail=20)
        assert tokens(engine.submit(asked)) == expected(tiny_oracle, asked)
    assert tower.started == 1
    engine.reset_prefix_cache().result()
    with pytest.raises(LLMError, match="was not given its images"):
        tokens(engine.submit(asked))


@pytest.mark.parametrize(("prefix_cache", "runs"), [(True, 1), (False, 2)])
def test_a_hit_that_ends_inside_an_image_finds_its_vectors_kept(start, prefix_cache, runs):
    engine, tower = start(prefix_cache=prefix_cache)
    assert tokens(engine.submit(request(image(1)))) == tokens(engine.submit(request(image(1))))
    assert tower.started == runs


def test_few_images_are_queued_and_those_of_ended_requests_are_cancelled(start, tiny_oracle):
    engine, tower = start()
    tower.opened.clear()
    waiting = [engine.submit(request(image(seed))) for seed in range(12)]
    late = engine.submit(request(image(0), timeout=0.05))
    with pytest.raises(TimeoutError):
        tokens(late)
    assert engine._call(lambda core: len(core.images._jobs)).result() == 4
    for output_queue in reversed(waiting[:-1]):
        output_queue.abort()
    wait_until(lambda: tower.started == 2)
    tower.opened.set()
    assert tokens(waiting[-1]) == expected(tiny_oracle, request(image(11)))
    assert (tower.started, tower.cancelled) == (2, 1)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (lambda: 1 / 0, "The vision tower failed on an image: ZeroDivisionError"),
        (lambda: {"vectors": vectors_of(0, 7)}, "40 placeholders .* made 7 vectors"),
    ],
)
def test_an_image_that_fails_ends_only_its_requests(start, tiny_oracle, inputs, message):
    engine, tower = start()
    tower.opened.clear()
    bad = [engine.submit(request(image(1, inputs=inputs))) for _ in range(2)]
    good = engine.submit(request(image(2)))
    tower.opened.set()
    for output_queue in bad:
        with pytest.raises(LLMError, match=message):
            tokens(output_queue)
    assert tokens(good) == expected(tiny_oracle, request(image(2)))
    assert tokens(engine.submit(request(image(1)))) == expected(tiny_oracle, request(image(1)))


def test_no_vectors_outlive_a_weight_update_or_a_sleep(start, tiny_oracle):
    engine, tower = start()
    tokens(engine.submit(request(image(1))))
    tower.opened.clear()
    asked = request(image(1), image(2, start=50))
    waiting, alone = engine.submit(asked), engine.encode_image(image(2))
    wait_until(lambda: tower.started == 2)
    engine.update_weights(tiny_oracle.state_dict()).result()
    with pytest.raises(LLMError, match="weights were replaced"):
        alone.result()
    tower.opened.set()
    assert tokens(waiting) == expected(tiny_oracle, asked)
    assert (tower.started, tower.cancelled) == (4, 1)
    engine.sleep().result()
    assert tower.unloaded == 1
    with pytest.raises(LLMError, match="asleep"):
        engine.encode_image(image(1)).result()
    engine.wake().result()
    assert tokens(engine.submit(asked)) == expected(tiny_oracle, asked)
    assert tower.started == 6


def test_vectors_made_by_one_engine_serve_another(start, tiny_oracle):
    (first, held), (second, unused) = start(), start()
    given = request(image(1, inputs=None, vectors=first.encode_image(image(1)).result()))
    assert tokens(second.submit(given)) == expected(tiny_oracle, given)
    assert unused.started == 0
    held.opened.clear()
    cancelled, cut_off = first.encode_image(image(2)), first.encode_image(image(3))
    wait_until(lambda: held.started == 2)
    cancelled.cancel()
    wait_until(lambda: held.started == 3)
    first.close()
    with pytest.raises(EngineClosedError):
        cut_off.result()
    assert held.cancelled == 2


def test_a_request_that_could_not_start_again_is_preempted_last(start, tiny_oracle):
    engine, _ = start(kv_cache_tokens=256)
    tokens(engine.submit(request(image(1), tail=20)))
    engine._call(lambda core: core.images.forget_idle()).result()
    asked = [request(max_tokens=150), request(image(1, inputs=None), tail=20, max_tokens=150)]
    outputs = list(map(tokens, [engine.submit(one) for one in asked]))
    assert outputs == [expected(tiny_oracle, one) for one in asked]
    assert engine.stats().preemptions > 0


@pytest.mark.parametrize(
    ("rules", "changes", "message"),
    [
        ({}, {"spans": ()}, "has no placeholders"),
        ({}, {"spans": (range(5, 20), range(19, 45))}, "overlap"),
        ({}, {"spans": (range(40, 49),)}, "outside the 48 tokens"),
        ({}, {"spans": (range(4, 45),)}, "should all be placeholders"),
        ({}, {"grid": (5, 8)}, "do not fit its grid"),
        ({"has_grid": True}, {}, "do not fit its grid"),
        ({"has_grid": True}, {"grid": (5, 9)}, "do not fit its grid"),
        ({"has_grid": True}, {"grid": (-5, -8)}, "do not fit its grid"),
        ({}, {"vectors": torch.zeros(1, 40, 3)}, r"shape \(1, 40, 3\)"),
        ({"two_way": "all"}, {}, "Raise max_batch_tokens from 32 to 40"),
    ],
)
def test_images_that_do_not_agree_with_the_prompt_are_refused(start, rules, changes, message):
    engine, _ = start(ImageRules(PLACEHOLDER, **rules), max_batch_tokens=32)
    asked = dataclasses.replace(request(image(1)), images=(image(1, **changes),))
    with pytest.raises(InvalidRequestError, match=message):
        engine.submit(asked)


def test_only_an_image_with_pixels_can_be_encoded(start):
    engine, _ = start()
    with pytest.raises(InvalidRequestError, match="has no pixels"):
        engine.encode_image(image(1, inputs=None))
    torch.testing.assert_close(engine.encode_image(image(1)).result(), vectors_of(1, 40))


def limit_steps(engine, most):
    """Steps of more than `most[0]` rows run out of memory. Returns the sizes that did."""
    runner, refused = engine._core.runner, []
    launch = runner.launch_forward

    def limited(scheduled, inspections):
        if scheduled.num_tokens > most[0]:
            refused.append(scheduled.num_tokens)
            raise MemoryError
        return launch(scheduled, inspections)

    runner.launch_forward = limited
    return refused


def test_short_of_memory_a_two_way_image_gets_a_step_of_its_own(start):
    engine, _ = start(ImageRules(PLACEHOLDER, two_way="all"), prefix_cache=False)
    asked, most = request(image(1)), [40]
    wanted = tokens(engine.submit(asked))
    refused = limit_steps(engine, most)
    assert tokens(engine.submit(asked)) == wanted
    assert refused == [48]
    most[0] = 39
    too_large, smaller = engine.submit(asked), engine.submit(request(image(2, rows=39)))
    with pytest.raises(LLMError, match="Out of memory, even for one image of 40 tokens"):
        tokens(too_large)
    assert len(tokens(smaller)) == 6


def test_a_transfer_that_cannot_be_used_falls_back_only_with_pixels(start, tiny_oracle):
    engine, _ = start(prefix_cache=False)

    def submit_stale(asked):
        hit = engine.find_local_prefix(asked.prompt, None, asked.images).result()
        stale = RemotePrefill(hit, [], [(0, None)], lambda: False, lambda: None)
        return engine.submit(dataclasses.replace(asked, remote_prefill=stale))

    with pytest.raises(LLMError, match=r"not given the prompt's images.* weights were replaced"):
        tokens(submit_stale(request(image(1, inputs=None))))
    assert engine.stats().transfer_fallbacks == 0
    assert tokens(submit_stale(request(image(1)))) == expected(tiny_oracle, request(image(1)))
    assert engine.stats().transfer_fallbacks == 1
