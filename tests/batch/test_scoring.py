import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from inproc_llm import ContextLengthError, InvalidRequestError
from tests.tiny import oracle_logprobs, random_prompt, smol_oracle


def assert_scores_match(oracle, prompt, continuations, scores):
    for ids, score in zip(continuations, scores, strict=True):
        rows = oracle_logprobs(oracle, prompt + ids)[len(prompt) - 1 : -1]
        expected = rows[range(len(ids)), ids].tolist()
        assert score.token_ids == ids
        assert score.token_logprobs == pytest.approx(expected, abs=1e-3)
        assert score.logprob == pytest.approx(sum(score.token_logprobs))
        assert score.is_greedy == (rows.argmax(-1).tolist() == ids)


@pytest.mark.any_device
@pytest.mark.parametrize("length", [1, 15, 16, 17, 33])
def test_scores_equal_a_forward_pass_cold_and_cached(make_llm, tiny_oracle, length):
    llm, prompt = make_llm(max_batch_tokens=24), random_prompt(length)
    for _ in range(2):
        continuations = [random_prompt(size, size) for size in (1, 2, 16, 40, 40)]
        assert_scores_match(
            tiny_oracle, prompt, continuations, llm.sync.score(prompt, continuations)
        )
    greedy = llm.sync.generate(prompt, max_tokens=20, ignore_eos=True).token_ids
    wrong = [*greedy[:-1], (greedy[-1] + 1) % 256]
    assert [score.is_greedy for score in llm.sync.score(prompt, [greedy, wrong])] == [True, False]


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_the_prompt_is_computed_once(make_llm, prefix_cache):
    llm = make_llm(prefix_cache=prefix_cache, max_running=2, max_waiting=0)
    llm.sync.score(random_prompt(161), [[token] for token in range(10)])
    stats = llm.stats()
    assert stats.prompt_tokens - stats.cached_tokens == 160 + 10 * 2


def test_a_full_context_is_scored_without_all_its_logits(tiny_llm, tiny_oracle):
    projected = []

    def watch(loop):
        logits = loop.model.logits
        loop.model.logits = lambda hidden: projected.append(len(hidden)) or logits(hidden)

    tiny_llm._runtime.engine._call(watch).result()
    text = random_prompt(511)
    assert_scores_match(tiny_oracle, [7], [text], tiny_llm.sync.score([7], [text]))
    assert sum(projected) == 511 and max(projected) <= 128


@pytest.mark.parametrize("context", [48, 50])
def test_a_context_of_tokens_and_one_target_is_scored(make_llm, tiny_oracle, context):
    """That is what lm-eval sends: the last token is predicted, and never run."""
    llm, prompt = make_llm(max_context=context, kv_cache_tokens=context), random_prompt(context)
    for _ in range(2):  # The second time, from the prefix cache.
        assert_scores_match(tiny_oracle, prompt, [[9], [8]], llm.sync.score(prompt, [[9], [8]]))
    text = [*prompt[1:], 9]
    assert_scores_match(tiny_oracle, prompt[:1], [text], llm.sync.score(prompt[:1], [text]))


def test_a_continuation_gains_no_start_token_and_no_space(make_llm):
    vocab = {piece: id_ for id_, piece in enumerate(["<s>", "▁", "a", "b", "▁a", "▁b", "\n"])}
    backend = Tokenizer(models.BPE(vocab, [("▁", "a"), ("▁", "b")]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    llm = make_llm(tokenizer=PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>"))
    scores = llm.sync.score("a", ["b", " b", "\nb"])
    assert [score.token_ids for score in scores] == [[3], [5], [6, 3]]
    assert scores == llm.sync.score([0, 4], [[3], [5], [6, 3]])


@pytest.mark.parametrize(
    ("prompt", "continuations", "error", "message"),
    [
        ("", ["a"], InvalidRequestError, "prompt is empty"),
        ("a", "text", InvalidRequestError, "continuations must be a list"),
        ("a", [1, 2], InvalidRequestError, r"continuations\[0\]: .*list of token ids"),
        ("a", ["b", ""], InvalidRequestError, r"continuations\[1\]: .*empty"),
        ("a", ["\ud800"], InvalidRequestError, r"continuations\[0\]"),
        ("a", [[999]], InvalidRequestError, "out of range"),
        ("a", ["b", "c" * 513], ContextLengthError, r"continuations\[1\]: .*514 tokens"),
    ],
)
def test_bad_input_is_refused_before_any_work(tiny_llm, prompt, continuations, error, message):
    with pytest.raises(error, match=message):
        tiny_llm.sync.score(prompt, continuations)
    assert tiny_llm.stats().steps == 0


@torch.no_grad()
def oracle_states(model, ids):
    return [
        layer[0] for layer in model(torch.tensor([ids]), output_hidden_states=True).hidden_states
    ]


@pytest.mark.any_device
@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_embeddings_match_transformers_cold_and_cached(make_llm, tiny_oracle, pooling):
    llm, texts = make_llm(max_batch_tokens=24), ["a", "b" * 16, "b" * 50, "some text"]
    final = [oracle_states(tiny_oracle, list(text.encode()))[-1] for text in texts]
    expected = torch.stack([rows[-1] if pooling == "last" else rows.mean(0) for rows in final])
    raw = llm.sync.embed(texts, pooling, normalize=False)
    torch.testing.assert_close(raw, expected, atol=1e-4, rtol=0)
    unit = llm.sync.embed((list(text.encode()) for text in texts), pooling)
    torch.testing.assert_close(unit, torch.nn.functional.normalize(expected), atol=1e-5, rtol=0)


def test_embeddings_are_float32_rows_whatever_the_input(make_llm):
    llm = make_llm(dtype="bfloat16")
    for texts, rows in (([], 0), ("one text", 1), (["a", "b"], 2)):
        found = llm.sync.embed(texts)
        assert (found.shape, found.dtype) == ((rows, 72), torch.float32)
    with pytest.raises(InvalidRequestError, match="pooling must be 'last' or 'mean'"):
        llm.sync.embed(["a"], pooling="cls")
    with pytest.raises(InvalidRequestError, match=r"texts\[1\]: .*empty"):
        llm.sync.embed(["a", ""])


@pytest.mark.any_device
def test_hidden_states_match_transformers(tiny_llm, tiny_oracle):
    for _ in range(2):
        reply = tiny_llm.sync.generate(random_prompt(40), max_tokens=5, hidden_states=[0, 1, -1])
        expected = oracle_states(tiny_oracle, reply.prompt_token_ids + reply.token_ids[:-1])
        for layer in (0, 1, -1):
            found = reply.hidden_states[layer]
            torch.testing.assert_close(found, expected[layer], atol=1e-4, rtol=0)


@pytest.mark.any_device
@pytest.mark.slow
def test_a_real_model_scores_and_embeds_as_transformers(smol_llm):
    prompt, answers = "The capital of France is", [" Paris.", " a large banana"]
    encode = smol_llm.tokenizer.encode
    scores = smol_llm.sync.score(prompt, answers)
    assert_scores_match(smol_oracle(), encode(prompt), list(map(encode, answers)), scores)
    expected = oracle_states(smol_oracle(), encode(prompt))[-1][-1:]
    found = smol_llm.sync.embed([prompt], normalize=False)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
