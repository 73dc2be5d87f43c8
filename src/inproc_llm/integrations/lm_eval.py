"""`InprocLM`, a model for lm-eval, which gives the results of its `HFLM`.

lm-eval finds only the models that have been imported. So this module is also its command:
`python -m inproc_llm.integrations.lm_eval --model inproc --model_args pretrained=...`.
"""

from __future__ import annotations

import hashlib
import itertools
import logging
import math
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from tqdm.auto import tqdm

try:
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError as error:
    error.add_note("In a clone of inproc-llm, install the extra with: pip install '.[lm-eval]'")
    raise

from ..batch.pacing import Work, run_paced
from ..errors import ContextLengthError, InvalidRequestError
from ..frontend.blocking import run_blocking
from ..llm import LLM
from ..results import Score
from ..utils import checks
from .lm_eval_generation import Generation, end_of_thinking
from .lm_eval_prompts import encode, render_chat

logger = logging.getLogger(__name__)
T = TypeVar("T")

_PAIRS_IN_A_CALL = 32
# lm-eval's command gives this device when the user names none, even with no GPU.
_UNSET_DEVICE = "cuda:0"


class _Pair(NamedTuple):
    texts: tuple[str, str]
    """The key in lm-eval's cache."""
    context: list[int]
    continuation: list[int]


@register_model("inproc")
class InprocLM(TemplateLM):  # type: ignore[misc]
    """For `lm_eval.simple_evaluate(model=InprocLM(llm), ...)`, also inside an event loop."""

    def __init__(
        self,
        pretrained: Any,
        *,
        lora: str | Literal[False] | None = None,
        peft: str | None = None,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        batch_size: int | str | None = None,
        **settings: Any,
    ) -> None:
        """Evaluate an `LLM`, or load `pretrained` with the `settings` of `LLM`.

        lora: The name of a loaded adapter, or False for the base model.
        peft: An adapter's folder or hub id, to load beside `pretrained` and evaluate.
        max_length: Longer inputs lose their start. Default: the model's context.
        max_gen_toks: For a task that sets no limit of its own.
        add_bos_token: Begin each text with the start token. Default: as the tokenizer does.
        prefix_token_id: Stands before a text with no context. Default: the start or end token.
        enable_thinking, chat_template_args: Variables of the chat template.
        think_end_token: Text or an id. The answer and its stops begin after it.
        batch_size: Has no effect, as the engine makes its own batches. lm-eval always gives one.
        """
        super().__init__()
        self._template_args = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._template_args["enable_thinking"] = checks.flag("enable_thinking", enable_thinking)
        if self._template_args.get("enable_thinking") and think_end_token is None:
            raise InvalidRequestError(
                "enable_thinking=True needs think_end_token, such as '</think>', or else the "
                "reasoning would be marked as the answer."
            )
        if str(batch_size).partition(":")[0] not in ("None", "1", "auto"):
            logger.warning("batch_size has no effect. The setting max_running limits a batch.")
        self.max_gen_toks = checks.integer("max_gen_toks", max_gen_toks, 1)
        if peft is not None and (lora is not None or isinstance(pretrained, LLM)):
            raise InvalidRequestError(
                "peft goes with a model that is still to be loaded, and without lora. For an LLM, "
                "call its load_lora, and give the adapter's name as lora."
            )
        self.llm = _llm(pretrained, settings)
        if peft is not None:
            lora = str(peft)
            self.llm.sync.load_lora(lora, peft)
        self._lora = lora
        self.tokenizer = self.llm.tokenizer
        self._think_end = end_of_thinking(self.tokenizer, think_end_token)
        context = self.llm._runtime.engine.sizes.max_context
        self.max_length = checks.integer(
            "max_length", context if max_length is None else max_length, 1, context
        )
        if prefix_token_id is not None:
            last = self.llm._runtime.engine.vocab_size - 1
            prefix_token_id = checks.integer("prefix_token_id", prefix_token_id, 0, last)
        self._prefix = prefix_token_id
        if add_bos_token is not None:
            add_bos_token = checks.flag("add_bos_token", add_bos_token)
        if add_bos_token and self.tokenizer.bos_token_id is None:
            raise InvalidRequestError("add_bos_token=True, but the tokenizer has no start token.")
        start = self.tokenizer.decode(self.prefix_token_id)
        # lm-eval encodes a question's context again for each of its choices.
        self._encode = lru_cache(maxsize=4)(partial(encode, self.tokenizer, start, add_bos_token))

    @property
    def eot_token_id(self) -> int:
        end = self.tokenizer.eos_token_id
        return min(self.llm._runtime.info.end_token_ids, default=0) if end is None else int(end)

    @property
    def prefix_token_id(self) -> int:
        choices = (self._prefix, self.tokenizer.bos_token_id, self.eot_token_id)
        return next(token for token in choices if token is not None)

    @property
    def tokenizer_name(self) -> str:
        """Names lm-eval's cache of rendered prompts, and so covers the template too."""
        rendering = repr((self.chat_template(True), self._template_args)).encode()
        name = self.llm._runtime.info.name.replace("/", "__")
        return f"{name}-{hashlib.sha256(rendering).hexdigest()[:8]}"

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        return list(self._encode(string, add_special_tokens))

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str) and chat_template != "default":
            raise InvalidRequestError(
                f"apply_chat_template cannot choose the template {chat_template!r} by its name. "
                "Give its text or its file as the setting chat_template."
            )
        return self.llm._runtime.chat_processor.chat_template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        template, variables = self.chat_template(True), self._template_args
        return render_chat(self.tokenizer, template, variables, chat_history, add_generation_prompt)

    def get_model_info(self) -> dict[str, Any]:
        """What lm-eval saves beside the results."""
        facts = self.llm._runtime.describe()
        name = self.llm._runtime.info.name
        return {"model_name": name, "model_dtype": facts["dtype"], "lora": self._lora}

    def _loglikelihood_tokens(
        self, requests: list[Any], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        if self._template_args.get("enable_thinking"):
            raise InvalidRequestError(
                "enable_thinking=True is for tasks that generate: a loglikelihood task would "
                "score its choices as the start of the reasoning."
            )
        pairs = [_Pair(*request) for request in requests]
        if cut := sum(len(p.context) + len(p.continuation) > self.max_length + 1 for p in pairs):
            logger.warning("%d inputs are over %d tokens: their start is cut", cut, self.max_length)

        async def score(group: Sequence[_Pair]) -> list[tuple[float, bool]]:
            scores = await self._score([(pair.context, pair.continuation) for pair in group])
            results = [(score.logprob, score.is_greedy) for score in scores]
            for pair, result in zip(group, results, strict=True):
                self.cache_hook.add_partial("loglikelihood", pair.texts, result)
            return results

        # Every pair is checked before the first runs, so that a long run cannot end in a refusal.
        fitted = [self._fitted(pair) for pair in pairs]
        return self._run("loglikelihood", score, list(_by_context(fitted)), disable_tqdm)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        async def score(group: Sequence[Any]) -> list[float]:
            [(text,)] = group
            windows = get_rolling_token_windows(
                self.tok_encode(text), self.prefix_token_id, self.max_length, context_len=1
            )
            scores = await self._score(list(map(make_disjoint_window, windows)))
            total = math.fsum(score.logprob for score in scores)
            self.cache_hook.add_partial("loglikelihood_rolling", (text,), total)
            return [total]

        groups = [[request.args] for request in requests]
        return self._run("loglikelihood_rolling", score, groups, disable_tqdm)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        runtime = self.llm._runtime
        if (seed := runtime.settings.seed) is None:
            seed = int(torch.randint(2**62, (), device="cpu"))  # lm-eval's `--seed` seeds torch.
        read = partial(Generation, runtime, self.max_length, self.max_gen_toks, self._think_end)
        jobs = [
            (self.tok_encode(context) or [self.prefix_token_id], read(given, seed, place), context)
            for place, (context, given) in enumerate(request.args for request in requests)
        ]
        if cut := sum(len(ids) > generation.prompt_tokens for ids, generation, _ in jobs):
            logger.warning("%d prompts leave no room for the reply: their start is cut", cut)

        async def generate(group: Sequence[tuple[list[int], Generation, str]]) -> list[str]:
            [(ids, generation, context)] = group
            # A batch waits for room in the engine's queue, where `generate` could be refused.
            [reply] = await self.llm.generate_batch(
                [ids], progress=False, lora=self._lora, **generation.options
            )
            text = generation.answer(reply.token_ids)
            self.cache_hook.add_partial("generate_until", (context, generation.given), text)
            return [text]

        return self._run("generate_until", generate, [[job] for job in jobs], disable_tqdm)

    def _fitted(self, pair: _Pair) -> _Pair:
        """The last token is only scored, so a pair may have one more than `max_length`."""
        if not pair.continuation:
            raise InvalidRequestError(
                f"The continuation {pair.texts[1]!r} adds no token to a context that ends in "
                f"{pair.texts[0][-40:]!r}, so there is nothing to score."
            )
        if (room := self.max_length + 1 - len(pair.continuation)) < 1:
            raise ContextLengthError(
                f"A continuation has {len(pair.continuation):,} tokens, and max_length is "
                f"{self.max_length:,}."
            )
        return pair._replace(context=pair.context[-room:] or [self.prefix_token_id])

    async def _score(self, pairs: list[tuple[list[int], list[int]]]) -> list[Score]:
        return await self.llm.score_batch(pairs, progress=False, lora=self._lora)

    def _run(
        self,
        kind: str,
        answer: Callable[[Sequence[Any]], Coroutine[Any, Any, list[T]]],
        groups: Sequence[Sequence[Any]],
        quiet: bool,
    ) -> list[T]:
        """Every group's results, in order. Many groups run at once, and keep the engine full.

        A call for each group lets lm-eval's cache have its results as soon as they are ready.
        """
        results: dict[int, list[T]] = {}

        async def run(place: int) -> None:
            results[place] = await answer(groups[place])
            bar.update(len(groups[place]))

        works = (Work(partial(run, place), len(group)) for place, group in enumerate(groups))
        total = sum(map(len, groups))
        with tqdm(total=total, desc=f"Running {kind} requests", disable=quiet) as bar:
            run_blocking(run_paced(works, self.llm._runtime.pace))
        return [result for place in range(len(groups)) for result in results[place]]


def _llm(pretrained: Any, settings: dict[str, Any]) -> LLM:
    if settings.get("device") == _UNSET_DEVICE:
        del settings["device"]
    if not isinstance(pretrained, LLM):
        return LLM(pretrained, **settings)
    if settings:
        raise InvalidRequestError(
            f"InprocLM has no argument {next(iter(settings))!r}, and an LLM that is loaded "
            "already takes no settings."
        )
    return pretrained


def _by_context(pairs: Sequence[_Pair]) -> Iterator[list[_Pair]]:
    """A question's choices go in one call, which shares their context even with no prefix cache."""
    for _, same in itertools.groupby(pairs, lambda pair: pair.texts[0]):
        while group := list(itertools.islice(same, _PAIRS_IN_A_CALL)):
            yield group


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
