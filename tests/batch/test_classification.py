import copy

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from inproc_llm import DraftModel, InvalidRequestError
from inproc_llm.batch import classification
from tests.adapters import random_adapter
from tests.tiny import random_prompt

CHAT = [{"role": "user", "content": "Two and two?"}, {"role": "assistant", "content": "Four."}]


@pytest.fixture(scope="module")
def tokenizer(tiny_folder):
    return AutoTokenizer.from_pretrained(tiny_folder)


@pytest.fixture(scope="module")
def oracle(tiny_folder):
    torch.manual_seed(0)
    load = AutoModelForSequenceClassification.from_pretrained
    return load(tiny_folder, num_labels=3, pad_token_id=9).eval()


@pytest.fixture
def judge(make_llm, oracle, tokenizer):
    return make_llm(oracle, tokenizer=tokenizer, max_batch_tokens=24)


@torch.no_grad()
def logits_of(model, rows):
    return torch.cat([model(torch.tensor([ids])).logits for ids in rows])


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.any_device
def test_text_ids_and_messages_match_transformers(judge, oracle, tokenizer):
    rendered = tokenizer.apply_chat_template(CHAT, return_dict=False)
    padded = [[5, 9, 6, 9, 9], [9, 9], random_prompt(70)]
    expected = logits_of(oracle, [tokenizer("Good.").input_ids, rendered, *padded])
    assert_close(judge.sync.classify(iter(["Good.", CHAT, *padded])), expected)
    assert_close(judge.sync.classify("Good."), expected[:1])
    assert_close(judge.sync.classify(CHAT), expected[1:2])
    cut = judge.sync.classify([CHAT], truncate_prompt_tokens=7)
    assert_close(cut, logits_of(oracle, [rendered[-7:]]))
    assert judge.sync.classify([]).shape == (0, 3)


def test_an_update_and_an_adapter_change_the_logits(judge, oracle):
    rows = [random_prompt(20)]
    adapted = random_adapter(oracle, target_modules=["q_proj", "down_proj"])
    judge.sync.load_lora("strict", adapted)
    assert_close(judge.sync.classify(rows, lora="strict"), logits_of(adapted, rows))
    changed = copy.deepcopy(oracle)
    changed.score.weight.data *= -2
    judge.sync.update_weights(changed.state_dict())
    assert_close(judge.sync.classify(rows), logits_of(changed, rows))


def test_an_update_that_is_under_way_lends_no_head_to_the_old_decoder(judge, oracle, monkeypatch):
    rows, embed_ids = [random_prompt(20)], classification.embed_ids

    async def then_an_update_begins(*arguments, **options):
        state = await embed_ids(*arguments, **options)
        judge._runtime.info.score_head.weight.neg_()
        return state

    monkeypatch.setattr(classification, "embed_ids", then_an_update_begins)
    assert_close(judge.sync.classify(rows), logits_of(oracle, rows))


def test_a_classifier_takes_no_drafts(make_llm, oracle, tokenizer, tiny_folder):
    for settings in ({"speculate": DraftModel(tiny_folder)}, {"draft_tokens": 2}):
        with pytest.raises(InvalidRequestError, match="no language-model head, so it takes no"):
            make_llm(oracle, tokenizer=tokenizer, **settings)


def test_each_kind_of_model_refuses_the_others_calls(judge, tiny_llm):
    for call in (
        lambda: judge.sync.chat("Hi"),
        lambda: judge.sync.generate_batch(["Hi"], return_exceptions=True),
        lambda: list(judge.sync.generate_stream("Hi")),
        lambda: judge.sync.score("Hi", ["!"]),
        lambda: judge.sync.score_batch([("Hi", "!")]),
    ):
        with pytest.raises(InvalidRequestError, match=r"no language-model head.*`classify`"):
            call()
    with pytest.raises(InvalidRequestError, match="no score head"):
        tiny_llm.sync.classify("Hi")
    with pytest.raises(InvalidRequestError, match=r"inputs\[1\].*query and its document"):
        judge.sync.classify(["Hi", ("A query", "A document")])
