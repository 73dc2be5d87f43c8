"""The public names are a contract: add to these lists, and take nothing away."""

import dataclasses
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import inproc_llm
from inproc_llm import LLM
from inproc_llm.llm import Sync

SETTINGS = """device device_map dtype quantize backend max_context kv_cache_tokens max_running
    max_waiting max_batch_tokens prefix_cache graphs speculate draft_tokens chat_template
    chat_format tokenizer revision token trust_remote_code seed gguf_file max_loras fetch_images
    mm_processor_kwargs"""
OPTIONS = """max_tokens max_completion_tokens min_tokens temperature top_p top_k min_p seed n
    presence_penalty frequency_penalty repetition_penalty logit_bias stop stop_token_ids ignore_eos
    skip_special_tokens include_stop timeout logprobs top_logprobs prompt_logprobs hidden_states
    logits_processors response_format regex grammar one_of allowed_token_ids bad_words
    logprobs_mode add_special_tokens lora truncate_prompt_tokens"""
CHAT = f"""{OPTIONS} tools tool_choice parallel_tool_calls thinking reasoning_effort
    max_thinking_tokens documents chat_template chat_template_kwargs continue_final_message"""
READING = "lora truncate_prompt_tokens"
BATCH = "progress return_exceptions checkpoint"
# Each call's positional parameters, and its keywords.
CALLS = {
    "__init__": ("model", SETTINGS),
    "chat": ("messages", CHAT),
    "generate": ("prompt", OPTIONS),
    "chat_stream": ("messages", CHAT),
    "generate_stream": ("prompt", OPTIONS),
    "chat_batch": ("inputs", f"{BATCH} {CHAT}"),
    "generate_batch": ("inputs", f"{BATCH} {OPTIONS}"),
    "run_tools": ("messages tools max_rounds=8 calls_per_second=None", CHAT.replace("tools ", "")),
    "score": ("prompt continuations", READING),
    "score_batch": ("pairs", f"progress return_exceptions {READING}"),
    "embed": ("texts pooling='last' normalize=True", READING),
    "tokenize_chat": ("messages", CHAT),
    "update_weights": ("state_dict", ""),
    "classify": ("inputs", READING),
    "load_lora": ("name source", ""),
    "unload_lora": ("name", ""),
    "sleep": ("", ""),
    "wake": ("", ""),
    "openai_client": ("", ""),
    "stats": ("", ""),
    "serve_grpc": (
        """port host='127.0.0.1' protocol='sglang' role=None served_name=None
        requests_per_second=None credentials=None prefill_hosts=None reasoning_parser=None
        lora=None lora_folders=None encode_hosts=None""",
        "",
    ),
    "close": ("", ""),
}
CHOICE = """text reasoning tool_calls parsed message token_ids logprobs hidden_states finish_reason
    matched_stop"""
MEMBERS = {
    "Reply": f"""{CHOICE} choices usage prompt_token_ids prompt_logprobs timing model messages
        to_openai""",
    "Choice": CHOICE,
    "Logprob": "token_id token logprob top bytes",
    "ToolCall": "id name arguments",
    "ToolCallFragment": "index name arguments",
    "Timing": "first_token total",
    "Usage": """prompt_tokens completion_tokens cached_tokens reasoning_tokens drafted_tokens
        accepted_tokens""",
    "Delta": "index text reasoning tool_calls tool_call_fragments token_ids logprobs finish_reason",
    "Score": "logprob token_logprobs is_greedy token_ids",
    "Stats": """running waiting kv_tokens_used kv_tokens_capacity backend steps prompt_tokens
        cached_tokens generated_tokens drafted_tokens accepted_tokens preemptions
        transferred_tokens transfer_fallbacks images_encoded""",
    "Stream": "reply display close aclose",
    "SyncStream": "reply display close",
    "GrpcServer": "wait stop running",
    "DraftModel": "model revision quantize",
    "DraftRequest": "id tokens limit",
    "Proposer": "propose",
}
ERRORS = {
    "LLMError": "Exception",
    "InvalidRequestError": "LLMError ValueError",
    "ContextLengthError": "InvalidRequestError",
    "QueueFullError": "LLMError",
    "ModelLoadError": "LLMError",
    "UnsupportedModelError": "ModelLoadError",
    "EngineClosedError": "LLMError",
    "EngineAsleepError": "LLMError",
    "ToolLoopError": "LLMError",
}


def public(cls):
    fields = (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    return {name for name in [*dir(cls), *fields] if not name.startswith("_")}


def shape(function):
    parameters = list(inspect.signature(function).parameters.values())[1:]
    positional = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
    return (
        [str(p.replace(annotation=p.empty)) for p in positional],
        {p.name for p in parameters if p.kind is p.KEYWORD_ONLY},
    )


def test_names_and_signatures():
    assert set(inproc_llm.__all__) == {"LLM", "Request", "to_records", *MEMBERS, *ERRORS}
    assert public(LLM) == CALLS.keys() - {"__init__"} | {"sync", "tokenizer", "loras"}
    for name, (positional, keywords) in CALLS.items():
        assert shape(getattr(LLM, name)) == (positional.split(), set(keywords.split())), name
    assert shape(inproc_llm.Request.__init__) == (["input"], set(CHAT.split()))
    assert shape(inproc_llm.DraftModel.__init__)[0] == ["model", "revision=None", "quantize=None"]
    assert shape(inproc_llm.GrpcServer.stop)[0] == ["grace=5"]
    assert shape(inproc_llm.GrpcServer.wait)[0] == ["timeout=None"]
    assert shape(inproc_llm.Proposer.propose)[0] == ["requests"]
    for name, members in MEMBERS.items():
        assert public(getattr(inproc_llm, name)) == set(members.split()), name
    for name, bases in ERRORS.items():
        assert [base.__name__ for base in getattr(inproc_llm, name).__bases__] == bases.split()


def test_the_defaults_of_the_settings():
    parameters = inspect.signature(LLM).parameters.values()
    assert {p.name: p.default for p in parameters if p.default not in (None, p.empty)} == {
        **dict.fromkeys(["device", "dtype", "backend", "speculate", "chat_format"], "auto"),
        "max_running": 256,
        "max_loras": 8,
        "fetch_images": False,
        "max_waiting": 10_000,
        "prefix_cache": True,
        "graphs": "lazy",
        "trust_remote_code": False,
    }


def test_every_awaitable_and_stream_has_a_blocking_twin():
    awaitables = {name for name in public(LLM) if inspect.iscoroutinefunction(getattr(LLM, name))}
    assert public(Sync) == awaitables | {"chat_stream", "generate_stream", "openai_client"}
    for name in public(Sync):
        assert shape(getattr(Sync, name)) == shape(getattr(LLM, name))
        assert not inspect.iscoroutinefunction(getattr(Sync, name))


@pytest.mark.parametrize("name", ["__init__", "chat", "generate_stream", "chat_batch"])
def test_help_explains_every_keyword(name):
    function = getattr(LLM, name)
    assert [word for word in shape(function)[1] if f"\n{word}: " not in function.__doc__] == []


def test_the_reference_mentions_every_name():
    reference = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
    listed = " ".join([SETTINGS, CHAT, BATCH, *MEMBERS.values(), *inproc_llm.__all__, *public(LLM)])
    starts = ("`", ".")
    assert [n for n in listed.split() if not any(s + n in reference for s in starts)] == []


def test_importing_the_package_imports_nothing_heavy():
    script = "import sys; old = set(sys.modules); import inproc_llm; print(*set(sys.modules) - old)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {name.partition(".")[0] for name in modules} - sys.stdlib_module_names == {"inproc_llm"}
