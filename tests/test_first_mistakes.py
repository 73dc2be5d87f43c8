"""A newcomer is told the truth, briefly, at the first mistake."""

import asyncio
import re
import shutil

import numpy as np
import pytest

from inproc_llm import LLM, InvalidRequestError, Request, hints
from inproc_llm.options import ChatOptions
from inproc_llm.settings import LLMSettings
from tests.chat import real_assets
from tests.engine.loader.test_load import edit
from tests.tiny import END, byte_tokenizer, scripted


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("best_of", "There is no equivalent"),
        ("max_new_tokens", "Use max_tokens"),
        ("min_new_tokens", "Use min_tokens"),
        ("num_beams", "There is no beam search"),
        ("length_penalty", "There is no beam search"),
        ("typical_p", "There is no equivalent"),
        ("pad_token_id", "It is not needed"),
        ("guided_choice", "Use one_of"),
        ("enable_thinking", "Use thinking"),
        ("include_stop_str_in_output", "Use include_stop"),
        ("spaces_between_special_tokens", "There is no equivalent"),
        ("dtype", "It is a setting"),
        ("bad_words_ids", "Use bad_words"),
        ("prefix_allowed_tokens_fn", "Use allowed_token_ids"),
        ("output_scores", "Use logprobs=k with logprobs_mode='processed'"),
        ("max_model_len", "Use the setting max_context"),
        ("top_n_tokens", "help(LLM.chat) lists"),
        ("stop_tokens_ids", "Did you mean 'stop_token_ids'"),
        ("topk", "Did you mean 'top_k'"),
    ],
)
def test_another_librarys_option_gets_its_true_equivalent(tiny_llm, name, hint):
    with pytest.raises(InvalidRequestError, match=re.escape(f"Unknown option {name!r}. {hint}")):
        tiny_llm.sync.chat("Hi", **{name: 1})


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("max_model_len", "Use max_context"),
        ("gpu_memory_utilization", "No memory is set aside"),
        ("max_num_seqs", "Use max_running"),
        ("tensor_parallel_size", "There is no tensor"),
        ("kv_cache_dtype", "There is no equivalent"),
        ("torch_dtype", "Use dtype"),
        ("random_seed", "Use seed"),
        ("max_new_tokens", "Give max_tokens to each call"),
        ("max_tokens", "It is an option of each call"),
        ("max_contxt", "Did you mean 'max_context'"),
        ("max_input_tokens", "help(LLM) lists"),
    ],
)
def test_another_librarys_setting_gets_its_true_equivalent(name, hint):
    with pytest.raises(InvalidRequestError, match=re.escape(f"Unknown setting {name!r}. {hint}")):
        LLM("./nothing is loaded", **{name: 1})


@pytest.mark.parametrize(
    ("table", "ours"), [(hints._OPTIONS, ChatOptions), (hints._SETTINGS, LLMSettings)]
)
def test_hints_are_for_names_that_we_lack_and_point_to_names_that_we_have(table, ours):
    names = " ".join(table).split()
    assert len(set(names)) == len(names) and ours.__optional_keys__.isdisjoint(names)
    advised = {name for hint in table.values() for name in re.findall(r"[Uu]se (\w+)", hint)}
    assert advised - ours.__optional_keys__ <= {"the", "progress", "prompt_logprobs", "served_name"}


def test_every_setting_that_is_given_to_a_call_is_sent_to_the_constructor():
    for name in LLMSettings.__optional_keys__ - ChatOptions.__optional_keys__:
        with pytest.raises(InvalidRequestError, match="It is a setting"):
            Request("Hi", **{name: 1})


@pytest.mark.parametrize(
    ("call", "content", "hint"),
    [
        ("generate", ["a", "b"], "call `generate_batch`"),
        ("generate", np.ones((2, 3), int), "call `generate_batch`"),
        ("generate", [{"role": "user", "content": "Hi"}], "call `chat`"),
        ("generate", {"prompt_token_ids": [1]}, "give its 'prompt_token_ids' alone"),
        ("chat", ["a", "b"], "call `chat_batch`"),
        ("chat", [[{"role": "user", "content": "Hi"}]], "call `chat_batch`"),
    ],
)
def test_another_calls_input_names_that_call(tiny_llm, call, content, hint):
    with pytest.raises(InvalidRequestError, match=hint):
        getattr(tiny_llm.sync, call)(content)


def test_a_call_in_another_librarys_shape_is_told_ours(tiny_llm):
    with pytest.raises(TypeError, match="Give `prompt` first, and each option as a keyword"):
        tiny_llm.sync.generate("Hi", {"temperature": 0.7})
    with pytest.raises(TypeError, match="Give `prompt` first"):
        tiny_llm.generate(input_ids=[[1]], attention_mask=[[1]])


def test_ipython_is_given_the_users_frames_and_the_message(tiny_llm):
    with pytest.raises(InvalidRequestError) as failure:
        tiny_llm.sync.chat("Hi", temperature=-1)
    frame, message = failure.value._render_traceback_()
    assert frame.splitlines()[1].strip() == 'tiny_llm.sync.chat("Hi", temperature=-1)'
    assert message == f"InvalidRequestError: {failure.value}"


THINK, DONE = 259, 260


@pytest.fixture
def thinker(tiny_folder, tmp_path):
    """The tiny model with Qwen3's template and markers, and no generation_config.json."""
    folder = shutil.copytree(tiny_folder, tmp_path / "thinker")
    (folder / "generation_config.json").unlink()
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = real_assets.template("qwen3")
    tokenizer.save_pretrained(folder)
    return folder


THINKS = {"logits_processors": [scripted([THINK, *b"Hmm", DONE, *b"Yes", END])]}
CALLS = {
    "chat": lambda llm, **options: llm.sync.chat("Hi", **options),
    "batch": lambda llm, **options: llm.sync.chat_batch(["Hi", "Ho"], **options),
    "stream": lambda llm, **options: list(llm.sync.chat_stream("Hi", **options)),
    "async": lambda llm, **options: asyncio.run(llm.chat_stream("Hi", **options).display()),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_reply_cut_off_inside_its_reasoning_warns_once(make_llm, thinker, caplog, call):
    llm = make_llm(thinker)
    for enough in (20, 6):  # The second is cut off too, but in its answer.
        call(llm, max_tokens=enough, **THINKS)
    assert not caplog.records
    for _ in range(2):
        call(llm, max_tokens=3, **THINKS)
    [warning] = caplog.messages
    assert "thinking=False" in warning and "max_thinking_tokens" in warning


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_greedy_reasoning_without_a_limit_warns_once(make_llm, thinker, caplog, call):
    llm = make_llm(thinker)
    chosen = [{"temperature": 0}, {"top_k": 5}, {"max_tokens": 20}, {"max_thinking_tokens": 9}]
    for options in chosen:
        call(llm, **options, **THINKS)
    call(llm, thinking=False, one_of=["Yes"])
    llm.sync.generate("Hi", **THINKS)
    llm.tokenize_chat("Hi")
    assert not caplog.records
    for _ in range(2):
        call(llm, **THINKS)
    [warning] = caplog.messages
    assert re.search(r"generation_config\.json.*512 tokens.*temperature.*max_tokens", warning)


def test_a_model_that_samples_or_does_not_think_gets_no_warning(make_llm, thinker, caplog):
    edit(thinker / "config.json", do_sample=True)
    for llm in (make_llm(thinker), make_llm()):
        llm.sync.chat("Hi", **THINKS)
    assert not caplog.records
