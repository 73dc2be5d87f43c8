"""Generate and Embed through the official stubs, against transformers and local calls."""

import json
import re

import pytest
import torch

from tests.rpc.client import completions, fails_with, held
from tests.tiny import END, VOCAB, oracle_logprobs, random_prompt, save_tiny

PROMPT = random_prompt(37)


def test_greedy_ids_and_logprobs_are_those_of_transformers(worker, tiny_oracle):
    done = worker.complete(PROMPT, return_logprob=True, top_logprobs_num=3)
    output, logprobs = list(done.output_ids), done.output_logprobs
    expected = oracle_logprobs(tiny_oracle, PROMPT + output)[len(PROMPT) - 1 : -1].topk(3)
    assert output == list(logprobs.token_ids) == expected.indices[:, 0].tolist()
    assert logprobs.token_logprobs == pytest.approx(expected.values[:, 0].tolist(), abs=1e-3)
    assert [top.token_ids for top in logprobs.top_logprobs] == expected.indices.tolist()
    assert (done.finish_reason, done.prompt_tokens, done.completion_tokens) == ("length", 37, 8)
    assert (done.cached_tokens, worker.complete(PROMPT).cached_tokens) == (0, 32)


def test_chunks_join_to_each_samples_completion(worker):
    responses = list(worker.start(PROMPT, n=3, temperature=1, stream=True, return_logprob=True))
    outputs = set()
    for index in range(3):
        own = [r for r in responses if getattr(r, r.WhichOneof("response")).index == index]
        chunks, done = [response.chunk for response in own[:-1]], own[-1].complete
        assert [token for chunk in chunks for token in chunk.token_ids] == done.output_ids
        joined = [value for chunk in chunks for value in chunk.output_logprobs.token_logprobs]
        assert joined == done.output_logprobs.token_logprobs
        assert chunks[-1].completion_tokens == len(joined) == 8
        outputs.add(tuple(done.output_ids))
    assert len(outputs) == 3


def test_unstreamed_samples_arrive_in_order_whichever_ends_first(worker):
    options = {"temperature": 1, "stop_token_ids": range(0, 256, 6), "max_new_tokens": 60}
    responses = list(worker.start(PROMPT, n=16, **options))
    assert [response.complete.index for response in responses] == list(range(16))
    lengths = [response.complete.completion_tokens for response in responses]
    assert lengths != sorted(lengths)


def test_stream_interval_holds_tokens_back(sglang):
    *chunks, done = sglang.start(PROMPT, stream=True, stream_interval=5, max_new_tokens=12)
    assert all(len(response.chunk.token_ids) >= 5 for response in chunks[:-1])
    assert [t for response in chunks for t in response.chunk.token_ids] == done.complete.output_ids


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 3},
        {"top_p": 0.25},
        {"min_p": 0.5},
        {"temperature": 0.25},
        {"frequency_penalty": -2.0},
        {"presence_penalty": -2.0},
        {"repetition_penalty": 4.0},
        {"logit_bias": {"7": 5.0}},
        {"n": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_each_sampling_field_means_what_it_does_locally(connect, tiny_llm, options):
    def local(**options):
        reply = tiny_llm.sync.generate(
            PROMPT, seed=2**63, max_tokens=24, ignore_eos=True, **options
        )
        return [choice.token_ids for choice in reply.choices]

    options = {"temperature": 1.0, **options}
    worker = connect(tiny_llm, "tokenspeed")
    done = completions(worker.start(PROMPT, sampling_seed=2**63, max_new_tokens=24, **options))
    assert [sample.output_ids for sample in done] == local(**options) != local(temperature=1.0)


def test_unset_fields_take_the_models_defaults_and_zero_temperature_is_greedy(
    connect, make_llm, tmp_path
):
    save_tiny(tmp_path)
    defaults = {"temperature": 5.0, "top_k": 50}
    (tmp_path / "generation_config.json").write_text(json.dumps({"do_sample": True, **defaults}))
    llm = make_llm(tmp_path)
    options = {"max_tokens": 8, "ignore_eos": True}
    greedy = llm.sync.generate(PROMPT, temperature=0, **options).token_ids
    sampled = llm.sync.generate(PROMPT, seed=0, **options).token_ids
    tokenspeed, sglang = connect(llm, "tokenspeed"), connect(llm)
    assert tokenspeed.complete(PROMPT, sampling_seed=0).output_ids == sampled != greedy
    zeros = {"temperature": 0, "top_p": 0, "top_k": 0, "n": 0, "repetition_penalty": 0}
    for worker in (tokenspeed, sglang):
        assert worker.complete(PROMPT, **zeros).output_ids == greedy
        assert json.loads(worker.ask("GetModelInfo").default_sampling_params_json) == defaults


def test_limits_of_length(worker):
    nothing = worker.complete(PROMPT, max_new_tokens=0, stream=True)
    assert (nothing.output_ids, nothing.finish_reason) == ([], "length")
    assert worker.complete(random_prompt(500), max_new_tokens=None).completion_tokens == 12


@pytest.mark.parametrize("no_stop_trim", [False, True])
def test_stops_keep_their_token_and_say_what_matched(worker, no_stop_trim):
    ends = {"logit_bias": {str(END): 100}, "ignore_eos": False, "no_stop_trim": no_stop_trim}
    done = worker.complete(PROMPT, **ends)
    assert (done.output_ids, done.finish_reason, done.matched_token_id) == ([END], "stop", END)
    assert worker.complete(PROMPT, min_new_tokens=3, **ends).completion_tokens == 4
    letters = {"logit_bias": {str(ord("a")): 100}, "no_stop_trim": no_stop_trim}
    assert worker.complete(PROMPT, stop_token_ids=[97], **letters).matched_token_id == 97
    done = worker.complete(PROMPT, stop=["aaa"], **letters)
    assert (done.output_ids, done.matched_stop_str) == ([97] * 3, "aaa")


def test_draft_counts_are_reported(connect, make_llm, protocol):
    class Repeats:
        def propose(self, requests):
            return [[97] * request.limit for request in requests]

    worker = connect(make_llm(speculate=Repeats(), draft_tokens=3), protocol)
    done = worker.complete(PROMPT, logit_bias={"97": 100}, max_new_tokens=9)
    assert (done.spec_draft_tokens, done.spec_accepted_tokens) == (6, 6)


@pytest.mark.parametrize("start", [0, 20, 36])
@pytest.mark.parametrize("hidden", [False, True])
def test_prompt_logprobs_from_a_position(sglang, tiny_oracle, start, hidden):
    sglang.complete(PROMPT)
    options = {"return_logprob": True, "top_logprobs_num": 2, "return_hidden_states": hidden}
    for done in completions(sglang.start(PROMPT, logprob_start_len=start, n=2, **options)):
        found = done.input_logprobs
        expected = oracle_logprobs(tiny_oracle, PROMPT)[start:-1]
        assert found.token_ids == PROMPT[start:]
        assert not found.token_logprobs[0].HasField("value")
        wanted = [
            row[token].item() for row, token in zip(expected, PROMPT[start + 1 :], strict=True)
        ]
        assert [entry.value for entry in found.token_logprobs[1:]] == pytest.approx(
            wanted, abs=1e-3
        )
        assert [top.token_ids for top in found.top_logprobs[1:]] == expected.topk(2)[1].tolist()


def test_hidden_states_and_embeddings_are_those_of_transformers(sglang, tiny_oracle):
    done = sglang.complete(PROMPT, return_hidden_states=True, max_new_tokens=3)
    with torch.no_grad():
        ids = torch.tensor([[*PROMPT, *done.output_ids[:-1]]])
        expected = tiny_oracle(ids, output_hidden_states=True).hidden_states[-1][0]
    states = done.all_hidden_states
    assert [(state.layer, state.position) for state in states] == [(2, n) for n in range(39)]
    found = torch.tensor([list(state.values) for state in states])
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    embedded = sglang.ask("Embed", tokenized={"input_ids": PROMPT})
    assert (embedded.embedding_dim, embedded.prompt_tokens) == (72, 37)
    unit = expected[36] / expected[36].norm()
    assert embedded.embedding == pytest.approx(unit.tolist(), abs=1e-4)


def _tag(begin, content, end):
    return {"begin": begin, "content": content, "end": end}


FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
FLAG["additionalProperties"] = False
FLAG_PATTERN = r'\{\s*"on"\s*:\s*(true|false)\s*\}'
CALL = _tag('{"name": "dim", "arguments": ', {"type": "json_schema", "json_schema": FLAG}, "}")
CALLS = {"type": "tags_with_separator", "tags": [CALL], "separator": ", ", "at_least_one": True}
MISTRAL = {"type": "triggered_tags", "triggers": ["[TOOL_CALLS]"], "at_least_one": True}
MISTRAL["tags"] = [_tag("[TOOL_CALLS] [", CALLS, "]")]


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": "[0-9]{3}x"}, "[0-9]{3}x"),
        ({"ebnf_grammar": 'root ::= "yes" | "no"'}, "yes|no"),
        ({"json_schema": json.dumps(FLAG)}, FLAG_PATTERN),
        (
            {"structural_tag": json.dumps({"format": MISTRAL})},
            rf'\[TOOL_CALLS\] \[\{{"name": "dim", "arguments": {FLAG_PATTERN}\}}\]',
        ),
    ],
    ids=["regex", "ebnf", "json_schema", "structural_tag"],
)
def test_constraints_bind_the_output(worker, constraint, pattern):
    hurry = {str(END): 90, str(ord("]")): 50}
    options = {"max_new_tokens": 200, "ignore_eos": False, "logit_bias": hurry}
    done = worker.complete(PROMPT, **options, **constraint)
    assert done.output_ids[-1] == END
    assert re.fullmatch(pattern, bytes(done.output_ids[:-1]).decode())


BAD = [
    ({"ids": []}, "empty"),
    ({"ids": [VOCAB]}, "out of range"),
    ({"ids": [1] * 512}, "512 tokens"),
    ({"temperature": -1}, "temperature"),
    ({"temperature": float("nan")}, "temperature"),
    ({"top_p": 2}, "top_p"),
    ({"n": 10**6}, "n must be"),
    ({"min_new_tokens": 9}, "min_tokens"),
    ({"stop_token_ids": [10**6]}, "stop_token_ids"),
    ({"logit_bias": {"cat": 1}}, "logit_bias"),
    ({"top_logprobs_num": 2}, "return_logprob"),
    ({"return_logprob": True, "top_logprobs_num": -1}, "logprobs"),
    ({"return_logprob": True, "logprob_start_len": 38}, "logprob_start_len"),
    ({"json_schema": "{"}, "json_schema"),
    ({"json_schema": "[" * 100_000}, "json_schema"),
    ({"regex": "("}, "regex"),
    ({"structural_tag": '{"format": {"type": "qwen_xml_parameter"}}'}, "structural_tag"),
    ({"structural_tag": ""}, "structural_tag"),
    ({"custom_params": {"a": 1}}, "custom_params"),
    ({"token_ids_logprob": [1]}, "token_ids_logprob"),
    ({"data_parallel_rank": 1}, "data_parallel_rank"),
]
BAD_ON = {
    "sglang": [
        ({"mm_inputs": {"image_data": [b"png"]}}, "mm_inputs"),
        ({"input_embeds": [0.5]}, "input_embeds"),
        ({"lora_id": "mine"}, "no adapter named"),
        ({"custom_logit_processor": "code"}, "custom_logit_processor"),
    ],
    "tokenspeed": [
        ({"mm_inputs": {"items": [{}]}}, "mm_inputs"),
        ({"encode_bootstrap_info": {"items": [{}]}}, "encode_bootstrap_info"),
        ({"return_logprob": True, "logprob_start_len": 0}, "protocol='sglang'"),
    ],
}


def test_bad_requests_are_refused_by_name_without_the_engine(worker):
    with held(worker.llm):
        for fields, text in BAD + BAD_ON[worker.protocol]:
            with fails_with("INVALID_ARGUMENT", text):
                list(worker.start(**{"ids": PROMPT, "stream": True, **fields}))
    assert worker.complete(PROMPT, data_parallel_rank=0, mm_inputs={}).completion_tokens == 8


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "empty"),
        ({"tokenized": {"input_ids": [VOCAB]}}, "out of range"),
        ({"tokenized": {"input_ids": [1] * 513}}, "513"),
        ({"is_cross_encoder": True}, "is_cross_encoder"),
        ({"token_type_ids": [0]}, "token_type_ids"),
    ],
)
def test_bad_embeddings_are_refused(sglang, fields, text):
    with fails_with("INVALID_ARGUMENT", text):
        sglang.ask("Embed", **fields)


def test_a_failure_in_the_engine_is_a_status_and_never_a_stop(worker):
    with fails_with("INTERNAL", "No token can be sampled"):
        list(worker.start(PROMPT, regex="a", logit_bias={"97": float("-inf")}))
