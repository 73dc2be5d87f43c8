"""`InprocLM` against lm-eval's own `HFLM`, on tasks that need no download."""

import asyncio
import gc
import json
import os
import random
import subprocess
import sys
import weakref

import datasets
import lm_eval
import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from tokenizers import processors

from benchmarks import harness
from inproc_llm import LLM, ContextLengthError, InvalidRequestError
from inproc_llm.integrations.lm_eval import InprocLM
from tests.adapters import save_adapter
from tests.conftest import assert_idle
from tests.tiny import CHATML, END, SMOL, byte_tokenizer, random_model, save_tiny, scripted

CONTEXT = 128
WORDS = ["red", "sky", "é", "over", "1,000", "the", "hill\n"]
ASKED = {"doc_to_text": "Q: {{question}}\nA:", "fewshot_split": "train", "num_fewshot": 2}
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        **ASKED,
    },
    "cloze": {"output_type": "loglikelihood", "doc_to_target": "{{choices[0]}}", **ASKED},
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{question}} {{question}} {{question}}",
    },
    "generation": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["e", "\n\n", "<|im_start|>"], "max_gen_toks": 24},
        "metric_list": [{"metric": "exact_match"}],
        **ASKED,
    },
}


def documents(seed, lengths):
    rng = random.Random(seed)

    def words(count):
        return " ".join(rng.choices(WORDS, k=count))

    return [
        {"question": words(length), "choices": [words(n) for n in (1, 2, 4)], "label": length % 3}
        for length in lengths
    ]


def evaluate(model, **options):
    """The metrics, and each task's responses. The longer questions do not fit in `CONTEXT`."""
    splits = {"train": documents(0, [1, 2, 3]), "test": documents(1, [1, 3, 8, 20, 40])}
    data = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in splits.items()})
    shared = {"custom_dataset": lambda **_: data, "test_split": "test"}
    configs = [{"task": name, **shared, **task} for name, task in TASKS.items()]
    loaded = TaskManager(include_defaults=False).load(configs)
    for task in loaded["tasks"].values():
        task.set_fewshot_seed(0)
    found = lm_eval.evaluate(model, loaded, bootstrap_iters=0, **options)
    responses = {
        name: [response for sample in samples for [response] in sample["resps"]]
        for name, samples in found["samples"].items()
    }
    metrics = {
        (name, metric): value
        for name, results in found["results"].items()
        for metric, value in results.items()
        if isinstance(value, float)
    }
    return metrics, responses


def assert_same_results(ours, theirs, **options):
    metrics, responses = evaluate(ours, **options)
    expected_metrics, expected = evaluate(theirs, **options)
    for name in ("choice", "cloze"):
        assert responses[name] == [(pytest.approx(p, abs=2e-3), top) for p, top in expected[name]]
    assert responses["rolling"] == pytest.approx(expected["rolling"], rel=1e-5)
    assert responses["generation"] == expected["generation"]
    assert any(responses["generation"])
    assert metrics == pytest.approx(expected_metrics, rel=2e-3)
    assert {name for name, _ in metrics} == TASKS.keys()


def requests(*arguments):
    return [Instance("generate_until", {}, each, place) for place, each in enumerate(arguments)]


def saying(lm, text, **options):
    """What `lm` answers if the model writes `text`, and then its end token."""
    script = scripted([*lm.tokenizer.encode(text), END])
    return lm.generate_until(requests(("Q", {"logits_processors": [script], **options})))[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("short")
    save_tiny(folder, max_position_embeddings=CONTEXT)
    return str(folder)


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, device="cpu") as llm:
        yield llm
        assert_idle(llm)


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ({}, {}),
        ({"max_length": 50, "prefix_token_id": 7}, {}),
        (
            {},
            {
                "apply_chat_template": True,
                "fewshot_as_multiturn": True,
                "system_instruction": "Go.",
            },
        ),
    ],
)
def test_results_equal_hflms(llm, folder, arguments, options, caplog):
    ours, theirs = InprocLM(llm, **arguments), HFLM(folder, device="cpu", **arguments)
    assert_same_results(ours, theirs, **options)
    said = [record.getMessage() for record in caplog.records if "inproc" in record.name]
    assert sum("their start is cut" in message for message in said) == 2


@pytest.mark.parametrize("add_bos_token", [None, True, False])
def test_start_tokens_are_hflms(tmp_path, make_llm, add_bos_token):
    tokenizer = byte_tokenizer()
    tokenizer.bos_token = "<|endoftext|>"
    if not add_bos_token:
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 256)]
        )
    save_tiny(tmp_path, tokenizer=tokenizer)
    ours = InprocLM(make_llm(tmp_path), add_bos_token=add_bos_token)
    theirs = HFLM(str(tmp_path), device="cpu", add_bos_token=add_bos_token)
    assert ours.tok_encode("a") == ([97] if add_bos_token is False else [256, 97])
    asked = requests(("a", " b"), ("<|endoftext|>a ", "b"), ("", "ab"), ("", "<|endoftext|>ab"))
    expected = [(pytest.approx(p, abs=1e-3), top) for p, top in theirs.loglikelihood(asked)]
    assert ours.loglikelihood(asked) == expected


def test_an_adapters_results_equal_hflms(folder, tmp_path):
    adapted = save_adapter(tmp_path, random_model(max_position_embeddings=CONTEXT))
    ours = InprocLM(folder, peft=str(tmp_path), device="cpu")
    # HFLM's own `peft=` would cut the model's logits down to the tokenizer's tokens.
    assert_same_results(ours, HFLM(adapted, tokenizer=folder))
    asked, [name] = requests(("a", " b")), ours.llm.loras
    named, base = (InprocLM(ours.llm, lora=lora).loglikelihood(asked) for lora in (name, False))
    assert ours.loglikelihood(asked) == named != base
    with pytest.raises(InvalidRequestError, match="'absent'"):
        InprocLM(ours.llm, lora="absent").loglikelihood(asked)


@pytest.mark.slow
def test_a_real_models_results_equal_hflms(smol_llm):
    theirs = HFLM(SMOL, device="cpu", dtype="float32", max_length=64)
    assert_same_results(InprocLM(smol_llm, max_length=64), theirs, apply_chat_template=True)


def test_the_greedy_continuation_is_called_greedy(llm):
    lm = InprocLM(llm)
    greedy = llm.sync.generate([5, 6], max_tokens=3).token_ids
    other = [*greedy[:2], greedy[2] ^ 1]
    scores = lm._loglikelihood_tokens([(("", ""), [5, 6], ids) for ids in (greedy, other)])
    assert [top for _, top in scores] == [True, False]


def test_inputs_with_no_tokens_start_from_the_prefix_token(llm):
    lm = InprocLM(llm)
    blank, empty = lm.loglikelihood(requests(("\n", "a"), ("", "\na")))
    assert blank == empty
    assert lm.loglikelihood_rolling(requests(("",), ("\na",))) == [0, pytest.approx(empty[0])]
    options = {"max_gen_toks": 5}
    nothing, end = lm.generate_until(requests(("", options), ("<|im_end|>", options)))
    assert nothing == end
    assert lm.generate_until([]) == lm.loglikelihood([]) == []


def test_stops_end_the_text_and_the_work(llm):
    lm, before = InprocLM(llm, max_gen_toks=40), llm.stats().generated_tokens
    assert saying(lm, "one\n\ntwo", until="\n\n") == "one"
    assert saying(lm, "one<|im_start|>two", until=["", "<|im_start|>"]) == "one"
    assert llm.stats().generated_tokens - before == 5 + 4
    assert saying(lm, "one<|im_start|>two") == "onetwo"
    assert saying(lm, "one<|im_start|>two", skip_special_tokens=False) == "one<|im_start|>two"
    assert saying(lm, "one two", max_new_tokens=5, num_beams=1, top_p=None) == "one t"


@pytest.mark.parametrize(
    ("marker", "written"),
    [("</think>", "</think>"), ("<|endoftext|>", "<|endoftext|>"), (35, "#"), ("35", "#")],
)
def test_reasoning_is_left_out_and_meets_no_stop(llm, marker, written):
    lm = InprocLM(llm, enable_thinking=True, think_end_token=marker, max_gen_toks=60)
    text = f"Well.\n\nSo.{written}\n\nBlue\n\nQ:"
    assert saying(lm, text, until=["\n\n"]) == "Blue"
    with pytest.raises(InvalidRequestError, match="enable_thinking=True is for tasks that gen"):
        lm.loglikelihood(requests(("a", "b")))


def test_samples_differ_between_repeats_and_follow_lm_evals_seed(llm):
    def sample(torch_seed, **options):
        with torch.random.fork_rng():
            torch.manual_seed(torch_seed)
            asked = requests(*[("Q", {"max_gen_toks": 12, **options})] * 3)
            return InprocLM(llm).generate_until(asked)

    first = sample(1, temperature=1.0)
    assert len(set(first)) == 3
    assert first == sample(1, do_sample=True) != sample(2, do_sample=True)
    assert sample(1, temperature=1.0, seed=5) == sample(2, temperature=1.0, seed=5)
    greedy = sample(1)
    assert len(set(greedy)) == 1
    assert (
        sample(1, do_sample=False, temperature=1.0) == sample(1, temperature=9, top_k=1) == greedy
    )


def test_the_template_is_the_llms_and_gets_its_variables(make_llm, caplog):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}"
    llm = make_llm(chat_template=refusal + "{{ enable_thinking }} {{ tone }}" + CHATML)
    lm = InprocLM(llm, enable_thinking=False, chat_template_args={"tone": "dry"})
    chat = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant")]
    text = "False dry<|im_start|>user\nu<|im_end|>\n<|im_start|>assistant\n"
    assert lm.apply_chat_template(chat[:2]) == text
    assert "the system message is left out: No system" in caplog.text
    assert lm.apply_chat_template(chat[1:], add_generation_prompt=False) == text + "a"
    assert lm.tokenizer_name != InprocLM(llm).tokenizer_name


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"dtype": "float16"}, "'dtype'.* loaded already"),
        ({"max_length": CONTEXT + 1}, "max_length"),
        ({"enable_thinking": True}, "needs think_end_token"),
        ({"add_bos_token": True}, "no start token"),
        ({"prefix_token_id": "<s>"}, "prefix_token_id"),
        ({"peft": "adapter"}, "call its load_lora"),
    ],
)
def test_an_argument_that_cannot_hold_is_refused(llm, arguments, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        InprocLM(llm, **arguments)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_beams": 4}, "num_beams=4"),
        ({"n": 2}, "n=2"),
        ({"typical_p": 0.5}, "typical_p"),
        ({"stop": "a"}, "stop cannot be"),
        ({"top_p": 7}, "top_p"),
        ({"max_gen_toks": CONTEXT}, "no room for a prompt"),
    ],
)
def test_an_option_that_cannot_hold_is_refused_before_any_request_runs(llm, options, cause):
    before, limit = llm.stats().prompt_tokens, {"max_gen_toks": 4}
    with pytest.raises(InvalidRequestError, match=cause):
        InprocLM(llm).generate_until(requests(("a", limit), ("b", limit | options)))
    assert llm.stats().prompt_tokens == before


def test_a_batch_size_is_said_to_have_no_effect_unless_it_asks_for_nothing(llm, caplog):
    for size in (None, 1, "1", "auto", "auto:4"):
        InprocLM(llm, batch_size=size)
    assert not caplog.messages
    InprocLM(llm, batch_size="8")
    assert caplog.messages == ["batch_size has no effect. The setting max_running limits a batch."]


def test_what_cannot_be_scored_or_loaded_is_refused(llm, folder):
    with pytest.raises(ContextLengthError, match="9 tokens, and max_length is 8"):
        InprocLM(llm, max_length=8).loglikelihood(requests(("a", "b" * 9)))
    with pytest.raises(InvalidRequestError, match="nothing to score"):
        InprocLM(llm).loglikelihood(requests(("a", "")))
    with pytest.raises(InvalidRequestError, match="'tool_use' by its name"):
        InprocLM(llm).chat_template("tool_use")
    with pytest.raises(InvalidRequestError, match="'parallelize'"):
        InprocLM(folder, parallelize=True)


def test_the_cache_is_given_each_result_as_it_comes(make_llm, tmp_path):
    llm = make_llm(max_running=1, max_waiting=0)
    lm = InprocLM(llm, max_gen_toks=4)
    cached = CachingLM(lm, str(tmp_path / "cache.db"))
    asked = {
        "loglikelihood": requests(*[(text, " b") for text in "abcdef"]),
        "loglikelihood_rolling": requests(*[(text,) for text in "abcdef"]),
        "generate_until": requests(*[(text, {"until": "\n"}) for text in "abcdef"]),
    }
    # These go past the wrapper, which stores only once a whole call has returned.
    expected = {kind: getattr(lm, kind)(each) for kind, each in asked.items()}
    before = llm.stats().prompt_tokens
    assert {kind: getattr(cached, kind)(each) for kind, each in asked.items()} == expected
    assert llm.stats().prompt_tokens == before
    cached.dbdict.close()


def test_a_questions_choices_share_it_even_with_no_prefix_cache(make_llm):
    llm = make_llm(prefix_cache=False)
    InprocLM(llm).loglikelihood(requests(*[("q" * 65, f" {choice}") for choice in "abcd"]))
    assert llm.stats().cached_tokens == 3 * 64


def test_it_runs_inside_an_event_loop_and_shows_progress(llm, capsys):
    async def cell():
        return InprocLM(llm).loglikelihood(requests(("a", " b"), ("a", " c")))

    expected = [score.logprob for score in llm.sync.score("a", [" b", " c"])]
    assert [logprob for logprob, _ in asyncio.run(cell())] == expected
    assert "Running loglikelihood requests: 100%" in capsys.readouterr().err


def test_lm_eval_loads_it_by_name_and_dropping_it_frees_the_llm(folder):
    defaults = {"batch_size": 1, "max_batch_size": None, "device": "cuda:0"}
    arguments = f"pretrained={folder},dtype=bfloat16,max_length=64,max_running=3"
    lm = get_model("inproc").create_from_arg_string(arguments, defaults)
    assert (lm.get_model_info()["model_dtype"], lm.max_length) == ("bfloat16", 64)
    gc.disable()
    try:
        lm.loglikelihood(requests(("a", " b")))
        lm.generate_until(requests(("a", {"max_gen_toks": 2})))
        held = weakref.ref(lm.llm)
        del lm
        assert held() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_the_command_runs_a_task_file(llm, folder, tmp_path):
    rows = documents(1, [1, 3, 8])
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    task = {"task": "mine", **TASKS["cloze"], "num_fewshot": 0, "test_split": "train"}
    task |= {"dataset_path": "json", "dataset_kwargs": {"data_files": "rows.json"}}
    (tmp_path / "mine.yaml").write_text(json.dumps(task))
    command = [sys.executable, "-m", "inproc_llm.integrations.lm_eval", "--model", "inproc"]
    command += ["--model_args", f"pretrained={folder}", "--tasks", "mine.yaml", "-o", "out"]
    offline = {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | offline, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "perplexity" in done.stdout
    [saved] = (tmp_path / "out").rglob("results*.json")
    pairs = [(f"Q: {row['question']}\nA:", row["choices"][0]) for row in rows]
    mean = sum(score.logprob for score in llm.sync.score_batch(pairs)) / len(rows)
    found = json.loads(saved.read_text())["results"]["mine"]["perplexity,none"]
    assert found == pytest.approx(torch.tensor(-mean, dtype=torch.float64).exp().item())


@pytest.mark.slow
def test_a_quick_run_of_the_benchmark_prints_its_table(folder, capsys, caplog):
    caplog.set_level("WARNING", "lm_eval")  # The benchmark sets this level, and caplog restores it.
    assert harness.main(["--model", folder, "--quick"]) == 0
    printed = capsys.readouterr().out
    assert all(f"| {kind} (questions/s) |" in printed for kind in harness.TASKS)
