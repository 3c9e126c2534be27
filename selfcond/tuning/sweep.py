"""`tune`: generate at every k in one run, and measure the texts."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from selfcond.conditions.recipe import Recipe, Setting
from selfcond.errors import SelfcondError, check_whole
from selfcond.experts.table import Experts
from selfcond.generation.builder import RequestBuilder
from selfcond.generation.request import Sampling
from selfcond.model.anatomy import Tokenizer
from selfcond.perplexity import perplexities
from selfcond.steering.prompts import MESSAGES, OPENINGS
from selfcond.steering.samples import Sample, draw_samples
from selfcond.tuning.choice import Trial, Tuning
from selfcond.tuning.limits import Limits
from selfcond.tuning.presence import Judge, WordJudge, expert_judge

GRID = (5, 10, 20, 30, 50, 75, 100, 150, 200, 300, 500)
WIDE_GRID = (1000, 2000, 5000)  # tried where they are under WIDE_SHARE of the units
WIDE_SHARE = 0.005
TEXTS = 32  # for each k, by default
LEAST_TEXTS = 4  # with fewer, no effect can exceed chance
MAX_TEXTS = 100_000  # in all


def tune(
    model: torch.nn.Module,
    tokenizer: Tokenizer,
    experts: Experts,
    ks: Sequence[int] | None = None,
    *,
    words: Sequence[str] | None = None,
    judge: Judge | None = None,
    prompts: Sequence[str] | None = None,
    n: int | None = None,
    chat: bool = False,
    kind: str = "top",
    value: str | None = None,
    strength: float = 1.0,
    positions: str | None = None,
    max_new_tokens: int = 32,
    sampling: Sampling | None = None,
    seed: int = 0,
    limits: Limits | None = None,
    progress: bool | None = False,
) -> Tuning:
    """Generate at many k in one run, and find the strongest that stays fluent. Nothing is written.

    Args:
        model: a causal language model.
        tokenizer: its tokenizer.
        experts: the concept's table.
        ks: the values to try; by default 5 to 500, and more on a large model.
        words: those that show the concept. Without them or a judge, the experts read the texts.
        judge: takes texts, and gives each a number from 0 to 1.
        prompts: by default 16 neutral ones.
        n: texts for each prompt and k; by default as many as make 32 for each k.
        chat: treat the prompts as messages to a chat model.
        kind, value, strength, positions: as in `selfcond.Recipe`. A k holds only for these and `chat`.
        max_new_tokens, sampling: how the texts are drawn. Tune with the sampling that you will use.
        seed: every k uses the same seeds, from this one on.
        limits: what counts as fluent.
        progress: show bars; None shows them on a terminal.

    Returns:
        The measures. Its `k` is None if none qualifies, and `why_no_k` then says why.

    Example:
        condition = experts.top(selfcond.tune(model, tokenizer, experts, words=["goal", "league*"]).k)
    """
    if words is not None and judge is not None:
        raise SelfcondError("both words and a judge were given; give one")
    setting = Setting(Recipe(experts.concept, kind, None, value, strength, positions, seed), chat)
    sweep = Sweep(setting, ks, prompts, n, max_new_tokens, sampling or Sampling(), seed)
    judge = judge if words is None else WordJudge(words)
    return sweep.run(model, tokenizer, experts, judge, limits or Limits(), progress)


class Sweep:
    """What to generate. It is checked as far as can be without a model."""

    def __init__(
        self,
        setting: Setting,
        ks: Sequence[int] | None,
        prompts: Sequence[str] | None,
        n: int | None,
        max_new_tokens: int,
        sampling: Sampling,
        seed: int,
    ) -> None:
        if prompts is None:
            prompts = MESSAGES if setting.chat else OPENINGS
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        if not prompts:
            raise SelfcondError("there are no prompts; give some, or leave them out for the default ones")
        if n is None:
            n = 1 if sampling.temperature == 0 else math.ceil(TEXTS / len(prompts))
        _check_size(ks, len(prompts), n, sampling)
        self.prompts = [prompt for prompt in prompts for _ in range(n)]
        self.setting, self.ks, self.max_new_tokens = setting, ks, max_new_tokens
        self.sampling, self.seed = sampling, seed

    def check_prompts(self, model: torch.nn.Module, tokenizer: Tokenizer) -> None:
        builder = RequestBuilder(model, tokenizer)
        builder.requests(self.prompts, self.max_new_tokens, seed=self.seed, chat=self.setting.chat)

    def run(
        self,
        model: torch.nn.Module,
        tokenizer: Tokenizer,
        experts: Experts,
        judge: Judge | None,
        limits: Limits,
        progress: bool | None = False,
    ) -> Tuning:
        grid = sorted({0, *map(int, _default_grid(experts) if self.ks is None else self.ks)})
        conditions = [experts.make(replace(self.setting.recipe, k=k)) for k in grid]
        judge = judge or expert_judge(model, tokenizer, experts)
        groups = draw_samples(
            model,
            tokenizer,
            conditions,
            self.prompts,
            chat=self.setting.chat,
            max_new_tokens=self.max_new_tokens,
            sampling=self.sampling,
            seed=self.seed,
            progress=progress,
        )
        if all(sample.is_empty for sample in groups[0]):
            raise SelfcondError("the plain model writes nothing after these prompts; use --chat or others")
        measures = _measure(model, judge, [sample for group in groups for sample in group], progress)
        by_k = zip(grid, groups, *measures.reshape(2, len(grid), -1), strict=True)
        return Tuning(experts.concept, self.setting, limits, [Trial(*trial) for trial in by_k])


def _check_size(ks: Sequence[int] | None, prompts: int, n: int, sampling: Sampling) -> None:
    check_whole("n", n, 1)
    for k in () if ks is None else ks:
        check_whole("k", k, 0)
    if ks is not None and not any(ks):
        raise SelfcondError("there is no k above 0 to try; give some, or leave k out")
    if sampling.temperature == 0 and n > 1:
        raise SelfcondError("at temperature 0 a prompt has only one text; leave n out, and give more prompts")
    if prompts * n < LEAST_TEXTS:
        raise SelfcondError(
            f"{prompts * n} text(s) for each k cannot show an effect; give more prompts or a larger n, for "
            f"about {TEXTS} texts"
        )
    if (count := prompts * n * len({0, *(GRID if ks is None else ks)})) > MAX_TEXTS:
        raise SelfcondError(f"that makes {count:,} texts, past the limit of {MAX_TEXTS:,}; ask for fewer")


def _default_grid(experts: Experts) -> list[int]:
    wide = [k for k in WIDE_GRID if k < WIDE_SHARE * (experts.ranked or len(experts))]
    return [min(k, len(experts)) for k in (*GRID, *wide)]


def _measure(
    model: torch.nn.Module, judge: Judge, samples: list[Sample], progress: bool | None
) -> np.ndarray:
    """[2, samples]: presence, and perplexity under the plain model given the prompt."""
    filled = np.array([not sample.is_empty for sample in samples])
    texts = [sample for sample in samples if not sample.is_empty]
    presence = np.asarray(judge([sample.text for sample in texts]), float)
    if presence.shape != (len(texts),) or not ((presence >= 0) & (presence <= 1)).all():
        raise SelfcondError("the judge has to return one number from 0 to 1 for each text")
    measures = np.stack([np.zeros(len(samples)), np.full(len(samples), np.nan)])
    measures[0, filled] = presence
    measures[1, filled] = perplexities(
        model,
        [[*sample.prompt_ids, *sample.ids] for sample in texts],
        first_scored=[len(sample.prompt_ids) for sample in texts],
        progress=progress,
    )
    return measures
