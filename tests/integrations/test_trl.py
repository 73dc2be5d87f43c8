"""The real `GRPOTrainer` samples through the engine, and its own model judges each rollout."""

import copy
import json
import statistics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from inproc_llm import LLM, InvalidRequestError, UnsupportedModelError
from inproc_llm.integrations.trl import rollout_func
from tests.adapters import random_adapter
from tests.families import save_family
from tests.quantized import save_quantized
from tests.tiny import END, SMOL, byte_tokenizer, random_model, save_tiny

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:You are using 'rollout_func'", "ignore::UserWarning:peft"),
]

QUESTIONS = [[{"role": "user", "content": text}] for text in ("Hi", "Why?", "Où ?", "<|im_end|>")]


def low_ids(completion_ids, **_):
    return [-statistics.fmean(ids) for ids in completion_ids]


class Judged:
    """A rollout function that holds each rollout's logprobs against the trainer's."""

    def __init__(self, llm, **settings):
        self._rollouts = rollout_func(llm, **settings)
        self.seen = []

    def __call__(self, prompts, trainer):
        found = self._rollouts(prompts, trainer)
        rows = list(zip(found["prompt_ids"], found["completion_ids"], strict=True))
        start, width = (max(map(len, column)) for column in zip(*rows, strict=True))
        padded = [[-1] * (start - len(p)) + p + c + [-1] * (width - len(c)) for p, c in rows]
        ids = torch.tensor(padded)
        with torch.no_grad():
            expected, _, _ = trainer._get_per_token_logps_and_entropies(
                trainer.model, ids.clamp(min=0), (ids >= 0).long(), width
            )
        for ours, theirs in zip(found["logprobs"], expected.tolist(), strict=True):
            assert ours == pytest.approx(theirs[: len(ours)], abs=1e-3)
        assert [len(row) for row in found["logprobs"]] == [len(c) for _, c in rows]
        self.seen.append(found)
        return found


@pytest.fixture
def make_trainer(tmp_path):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    def make(model, rollouts, lora=None, prompts=QUESTIONS, tokenizer=None, given=(), **config):
        config = {
            "use_cpu": True,
            "bf16": False,
            "report_to": "none",
            "save_strategy": "no",
            "disable_tqdm": True,
            "gradient_checkpointing": False,
            "pad_to_multiple_of": None,
            "per_device_train_batch_size": 8,
            "num_generations": 4,
            "max_completion_length": 6,
            "max_steps": 3,
            "learning_rate": 0.02,
            "temperature": 0.8,
            **config,
        }
        dataset = Dataset.from_dict({"prompt": prompts})
        return GRPOTrainer(
            model,
            args=GRPOConfig(str(tmp_path / "run"), **config),
            train_dataset=dataset,
            eval_dataset=dataset.select([0, 1]),
            processing_class=tokenizer or byte_tokenizer(),
            peft_config=None if lora is None else LoraConfig(**lora),
            rollout_func=rollouts,
            **{"reward_funcs": low_ids, **dict(given)},
        )

    return make


def updates(llm):
    return llm._runtime.engine.num_weight_updates


def test_a_lora_on_smollm2_earns_a_rising_reward(make_trainer):
    def digits(completions, **_):
        return [sum(map(str.isdigit, text)) / 8 for text in completions]

    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    with LLM(SMOL, device="cpu", dtype="float32") as llm:
        trainer = make_trainer(
            model,
            Judged(llm),
            {"r": 8, "lora_alpha": 32, "target_modules": "all-linear"},
            ["The answer is", "We counted", "It costs about", "She was born in"],
            AutoTokenizer.from_pretrained(SMOL),
            {"reward_funcs": digits},
            per_device_train_batch_size=16,
            max_completion_length=8,
            max_steps=8,
            learning_rate=1e-3,
            logging_steps=1,
        )
        trainer.train()
        assert (llm.loras, updates(llm)) == (["policy"], 1)
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    assert statistics.fmean(rewards[-2:]) > statistics.fmean(rewards[:2]) + 0.15, rewards


@pytest.mark.parametrize(
    ("family", "lora", "expected_updates"),
    [
        ("llama", None, 3),
        ("llama", {"target_modules": "all-linear"}, 1),
        ("llama", {"use_dora": True, "rank_pattern": {"v_proj": 2}}, 1),
        ("llama", {"modules_to_save": ["norm"]}, 3),
        ("llama", {"trainable_token_indices": list(range(200))}, 3),
        ("llama", {"init_lora_weights": "pissa"}, 3),
        ("qwen3_moe", {"target_parameters": ["mlp.experts.down_proj"]}, 3),
    ],
    ids=["whole", "lora", "dora", "saved modules", "tokens", "pissa", "experts"],
)
def test_rollouts_follow_the_policy(
    make_trainer, make_llm, tmp_path, family, lora, expected_updates
):
    save_family(tmp_path / "other", family, seed=1)  # Not even the base is the trainer's at first.
    llm, model = make_llm(tmp_path / "other"), save_family(tmp_path / "own", family)
    judged = Judged(llm, sleep=True)
    make_trainer(model, judged, lora).train()
    assert (len(judged.seen), updates(llm)) == (3, expected_updates)
    assert "asleep" in repr(llm)
    for found in judged.seen:  # The copies of a prompt get noise of their own.
        assert len({tuple(ids) for ids in found["completion_ids"]}) > 4


@pytest.mark.parametrize(
    ("lora", "config"),
    [({"modules_to_save": ["norm"]}, {"beta": 0.1}), ({}, {"cast_lm_head_to_fp32": True})],
    ids=["a reference adapter", "a float32 head"],
)
def test_what_the_trainer_adds_to_a_peft_model(make_trainer, tiny_llm, lora, config):
    judged, model = Judged(tiny_llm), random_adapter(random_model(), task_type="CAUSAL_LM", **lora)
    make_trainer(model, judged, **config).train()
    assert len(judged.seen) == 3


def test_a_weight_that_is_trained_in_a_quantised_base_is_refused(make_trainer, make_llm, tmp_path):
    model, llm = save_quantized(tmp_path, "awq"), make_llm(tmp_path, backend="reference")
    trainer = make_trainer(model, rollout_func(llm), {})
    assert len(trainer.rollout_func(QUESTIONS, trainer)["completion_ids"]) == 4
    model.model.norm.requires_grad_()
    with pytest.raises(UnsupportedModelError, match=r"norm\.weight is trained beside the adapter"):
        trainer.rollout_func(QUESTIONS, trainer)


@pytest.mark.parametrize("lora", [None, {}], ids=["whole", "lora"])
def test_resuming_evaluating_and_outside_changes_are_followed(
    make_trainer, tiny_llm, lora, tmp_path
):
    judged = Judged(tiny_llm)
    saving = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4, "shuffle_dataset": False}
    trainer = make_trainer(random_model(), judged, lora, **saving)
    trainer.train()
    trainer.evaluate()  # After the last step.
    before = updates(tiny_llm)
    trainer.evaluate()
    assert updates(tiny_llm) == before
    for parameter in trainer.model.parameters():
        if parameter.requires_grad:
            parameter.data.mul_(0.9)  # As loading the best checkpoint does, at the same step.
    trainer.evaluate()
    tiny_llm.sync.update_weights(random_model(seed=2).state_dict())
    trainer.evaluate()
    uninterrupted = judged.seen[2:4]
    make_trainer(random_model(), judged, lora, **saving).train(str(tmp_path / "run/checkpoint-2"))
    assert [one["completion_ids"] for one in judged.seen[-2:]] == [
        one["completion_ids"] for one in uninterrupted
    ]


def test_prompts_and_sampling_are_the_trainers_and_never_the_checkpoints(
    make_trainer, make_llm, tmp_path
):
    model = save_tiny(tmp_path)
    defaults = {"do_sample": True, "top_k": 2, "min_p": 0.5, "repetition_penalty": 3.0}
    defaults |= {"presence_penalty": 2.0, "eos_token_id": list(range(128))}
    (tmp_path / "generation_config.json").write_text(json.dumps(defaults))
    tokenizer, judged = byte_tokenizer(), Judged(make_llm(tmp_path))
    tokenizer.chat_template = "{{ mood }}" + tokenizer.chat_template
    trainer = make_trainer(
        model, judged, tokenizer=tokenizer, chat_template_kwargs={"mood": "glad"}
    )
    found = judged(QUESTIONS, trainer)
    assert tokenizer.decode(found["prompt_ids"][0]).startswith("glad<|im_start|>user\nHi")
    assert found["prompt_ids"][3].count(END) == 2  # As the trainer reads a control token's text.
    assert all(len(ids) == 6 or ids[-1] == END for ids in found["completion_ids"])


@pytest.mark.parametrize(
    "config",
    [
        {"top_k": 9, "top_p": 0.8, "min_p": 0.2, "repetition_penalty": 1.5},
        {"generation_kwargs": {"temperature": 2.0, "suppress_tokens": list(range(100))}},
        {"generation_kwargs": {"eos_token_id": list(range(99)), "min_new_tokens": 2}},
    ],
    ids=["filters", "suppressed", "end tokens"],
)
def test_logprobs_are_those_that_transformers_samples_from(make_trainer, tiny_llm, config):
    rollouts = rollout_func(tiny_llm)
    trainer = make_trainer(random_model(), rollouts, **config)
    found, step = rollouts(QUESTIONS, trainer), copy.deepcopy(trainer.generation_config)
    step.update(max_new_tokens=1, output_scores=True, return_dict_in_generate=True)
    ends, least = step.eos_token_id, step.min_new_tokens or 0
    for prompt, ids, logprobs in zip(*found.values(), strict=True):
        for place, token in enumerate(ids):
            step.min_new_tokens = int(place < least)
            before = torch.tensor([prompt + ids[:place]])
            scores = trainer.model.generate(before, step, attention_mask=before >= 0).scores[0]
            expected = scores.log_softmax(-1)[0, token].item()
            assert logprobs[place] == pytest.approx(expected, abs=1e-3)
        assert set(ids[:-1]).isdisjoint(ends)
        assert len(ids) == 6 or ids[-1] in ends


def test_what_cannot_be_honoured_is_refused_by_name(make_trainer, make_llm, tiny_llm, tmp_path):
    rollouts = rollout_func(tiny_llm)
    beams = {"num_beams": 2, "no_repeat_ngram_size": 3}
    with pytest.raises(InvalidRequestError, match="num_beams, no_repeat_ngram_size in generation"):
        make_trainer(random_model(), rollouts, generation_kwargs=beams).train()
    for name, value, message in (
        ("tools", [print], "tools"),
        ("use_vllm", True, "use_vllm"),
        ("is_fsdp_enabled", True, "FSDP"),
    ):
        trainer = make_trainer(random_model(), rollouts)
        setattr(trainer, name, value)
        with pytest.raises(InvalidRequestError, match=message):
            rollouts(QUESTIONS, trainer)
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ messages[0].role }}"
    seeing = [[{"role": "user", "content": [{"type": "image", "image": b""}]}]]
    with pytest.raises(InvalidRequestError, match="image"):
        rollouts(seeing, make_trainer(random_model(), rollouts, tokenizer=tokenizer))
    tied = save_tiny(tmp_path, tie_word_embeddings=True)
    on_tied = rollout_func(make_llm(tmp_path))
    with pytest.raises(UnsupportedModelError, match="embedding that is tied to the head"):
        make_trainer(tied, on_tied, {"target_modules": ["embed_tokens"]}).train()
    own = random_model()
    own.add_adapter(random_adapter(own, modules_to_save=["norm"]).peft_config["default"])
    with pytest.raises(UnsupportedModelError, match="Give the trainer a PeftModel"):
        make_trainer(own, rollouts).train()
    with pytest.raises(InvalidRequestError, match="an LLM"):
        rollout_func(tied)
    assert updates(tiny_llm) == 0
