"""`tune`: sweep k for one kind of condition, with the search of `steer`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from selfcond.conditions.recipe import Recipe, Setting
from selfcond.errors import SelfcondError, check_whole
from selfcond.experts.table import Experts
from selfcond.model.anatomy import Tokenizer
from selfcond.sampling import Sampling
from selfcond.steering.evaluate import settings_of
from selfcond.steering.evaluation_set import MAX_TEXTS, EvaluationSet, check_count, make_evaluation_set
from selfcond.steering.judges import DetectorJudge, Judge, given_judge
from selfcond.steering.measures import Evaluator, Trial
from selfcond.steering.options import FULL_TOKENS, SEARCH_TOKENS, Limits
from selfcond.steering.search import Search, search

GRID = (5, 10, 20, 30, 50, 75, 100, 150, 200, 300, 500)
WIDE_GRID = (1000, 2000, 5000)  # Each is tried only if it is below WIDE_SHARE of the model's units.
WIDE_SHARE = 0.005
TEXTS = 32  # for each k, by default
LEAST_TEXTS = 4  # With fewer texts, no effect can exceed chance.
DEFAULT_PROMPTS, FRESH_TEXTS = 16, 48


@dataclass(frozen=True)
class Tuning:
    """The result of `tune`: the best `k`, and the measures of every k in `rows`."""

    concept: str
    setting: Setting
    search: Search
    confirmation: Mapping[str, Any]  # The length and sampling of the fresh texts, as in an `Evaluation`.

    @property
    def plain(self) -> Trial:
        return self.search.rule.plain

    @property
    def limits(self) -> Limits:
        return self.search.rule.limits

    @property
    def trials(self) -> Sequence[Trial]:
        """The trials in order of rising k. The first is the plain model."""
        return [self.plain, *self.search.trials]

    @property
    def bounds(self) -> dict[str, float]:
        return self.search.rule.bounds(self.plain)

    def exceeded_limits(self, trial: Trial) -> list[str]:
        return self.search.rule.exceeded_limits(trial)

    @property
    def best(self) -> Trial | None:
        return self.search.best

    @property
    def k(self) -> int | None:
        return self.best.k if self.best else None

    @property
    def why_no_k(self) -> str:
        moves = f"{'lowers' if self.setting.recipe.suppresses else 'raises'} the presence of {self.concept}"
        if all(self.exceeded_limits(trial) for trial in self.trials[1:]):
            return (
                "no k keeps the text fluent within the limits; try a smaller k, a lower strength or a "
                "lower temperature"
            )
        trial, rule, is_fresh = self.search.closest[0]
        if is_fresh and rule.exceeded_limits(trial):
            failed = sorted(attempt.trial.k for attempt in self.search.attempts if attempt.is_fresh)
            return (
                f"k = {', '.join(map(str, failed))} failed a second test, on new texts of up to "
                f"{self.confirmation['max_new_tokens']} tokens. With k = {trial.k}, "
                f"{' and '.join(rule.faults(trial))}; change that limit, try a k below {failed[0]}, or "
                "lower --max-new-tokens if you need only shorter texts"
            )
        if costly := [
            t.k for t in self.trials if self.search.rule.is_effective(t) and self.exceeded_limits(t)
        ]:
            return (
                f"no k within the limits {moves}; try more values below {costly[0]}, more texts, wider "
                "limits, or `selfcond steer`"
            )
        return (
            f"no k {moves} by more than chance; try other values of k, more texts, or other prompts or words"
        )

    @property
    def rows(self) -> list[dict[str, float]]:
        names = ["k", "presence", "presence_error", "perplexity", "repetition", "empty"]
        names += [name for name in ("answers", "ordinary") if name in self.bounds]
        return [{name: getattr(trial, name) for name in names} for trial in self.trials]

    @property
    def texts(self) -> list[dict[str, object]]:
        """Every text, with its measures."""
        return [
            {"prompt": sample.prompt, "text": sample.text, "concept": self.concept, "k": trial.k}
            | {"presence": presence, "repetition": sample.repetition}
            | {"perplexity": perplexity if math.isfinite(perplexity) else None}
            for trial in self.trials
            for sample, presence, perplexity in zip(
                trial.samples, trial.presences, trial.perplexities, strict=True
            )
        ]


def tune(
    model: torch.nn.Module,
    tokenizer: Tokenizer,
    experts: Experts,
    ks: Sequence[int] | None = None,
    *,
    words: Sequence[str] | None = None,
    judge: Judge | None = None,
    prompts: Sequence[str] | None = None,
    questions: Sequence[str] | None = None,
    n: int | None = None,
    chat: bool = False,
    kind: str = "top",
    value: str | None = None,
    strength: float = 1.0,
    positions: str | None = None,
    max_new_tokens: int | None = None,
    sampling: Sampling | None = None,
    seed: int = 0,
    limits: Limits | None = None,
    progress: bool | None = False,
) -> Tuning:
    """Generate at many k in one run, and find the k with the best effect for its cost. Nothing is saved.

    Args:
        model: A causal language model.
        tokenizer: The model's tokenizer.
        experts: The concept's table of experts.
        ks: The values of k to try; by default 5 to 500, and more on a large model.
        words: Words that show the concept. Without them or a judge, the experts judge the texts.
        judge: A function that gives each of a list of texts a number from 0 to 1.
        prompts: The prompts; by default 16 neutral ones.
        questions: As for `selfcond.evaluate`.
        n: The number of texts for each prompt and k; by default enough to make 32 for each k.
        chat: Whether the prompts are messages to a chat model.
        kind, value, strength, positions: As in `selfcond.Recipe`. A tuned k holds only for these and `chat`.
        max_new_tokens: The length of every text. By default the sweep has 32 tokens, and the best k is
            confirmed on as many as `selfcond.evaluate` has.
        sampling: By default that of `generate`. Tune with the sampling that you will use.
        seed: The first seed. Every k uses the same seeds.
        limits: The most that a k may cost.
        progress: Whether to show progress bars; None shows them on a terminal.

    Returns:
        A `Tuning`. Its `k` is None if none qualifies, and `why_no_k` then says why.

    Example:
        condition = experts.top(selfcond.tune(model, tokenizer, experts, words=["goal", "league*"]).k)
    """
    judge = given_judge(words, judge)
    setting = Setting(Recipe(experts.concept, kind, None, value, strength, positions, seed), chat)
    tuner = Tuner(setting, ks, prompts, questions, n, max_new_tokens, sampling or Sampling(), seed)
    return tuner.run(model, tokenizer, experts, judge, limits or Limits(), progress)


class Tuner:
    """A sweep that is ready to run. Creating it checks all that can be checked without a model."""

    def __init__(
        self,
        setting: Setting,
        ks: Sequence[int] | None,
        prompts: Sequence[str] | None,
        questions: Sequence[str] | None,
        n: int | None,
        max_new_tokens: int | None,
        sampling: Sampling,
        seed: int,
    ) -> None:
        whole = make_evaluation_set(prompts, questions, setting.chat, seed, setting.recipe.suppresses)
        own = whole.prompts[:DEFAULT_PROMPTS] if prompts is None else whole.prompts
        if n is None:
            n = 1 if sampling.temperature == 0 else math.ceil(TEXTS / len(own))
        _check_size(ks, len(own), n, sampling)
        first, fresh = whole.halves()
        first = replace(first, prompts=[p for p in own for _ in range(n)], ordinary=first.ordinary[:TEXTS])
        # The caller's prompts all take part in the sweep, so for them only the seeds are fresh.
        fresh = replace(fresh, prompts=whole.prompts[len(own) :] or own, ordinary=fresh.ordinary[:TEXTS])
        self.eval_sets = first, fresh.of_size(max(len(first.prompts), FRESH_TEXTS), sampling.temperature == 0)
        self.setting, self.ks, self.max_new_tokens = setting, ks, max_new_tokens
        tokens = SEARCH_TOKENS if max_new_tokens is None else max_new_tokens
        self.evaluator = partial(Evaluator, chat=setting.chat, max_new_tokens=tokens, sampling=sampling)

    def evaluation_sets(
        self, model: torch.nn.Module, tokenizer: Tokenizer
    ) -> tuple[EvaluationSet, EvaluationSet]:
        """Return the sets to sweep and to confirm on. Prompts that the model cannot take are refused."""
        evaluator, (first, fresh) = self.evaluator(model, tokenizer), self.eval_sets
        if self.max_new_tokens is None:
            fresh = evaluator.lengthened(fresh, FULL_TOKENS[self.setting.chat])
        evaluator.check(first)
        evaluator.check(fresh)
        return first, fresh

    def run(
        self,
        model: torch.nn.Module,
        tokenizer: Tokenizer,
        experts: Experts,
        judge: Judge | None,
        limits: Limits,
        progress: bool | None = False,
    ) -> Tuning:
        recipe, eval_sets = self.setting.recipe, self.evaluation_sets(model, tokenizer)
        if self.setting.chat and recipe.positions is None:
            recipe = replace(recipe, positions="reply")  # A trial's condition can then be saved as it ran.
        grid = sorted({*map(int, _default_grid(experts) if self.ks is None else self.ks)} - {0})
        sweep = [Trial(f"k = {k}", experts.make(replace(recipe, k=k)), k) for k in grid]
        judge = judge or DetectorJudge(model, tokenizer, experts)
        evaluator = self.evaluator(model, tokenizer, judge=judge, progress=progress)
        rounds = [(len(sweep), MAX_TEXTS)]  # No k is dropped early, since the whole curve is shown.
        with evaluator.opened(sweep, eval_sets) as opened:
            found = search(opened, [sweep], eval_sets, rounds, limits, recipe.suppresses)
        return Tuning(
            experts.concept, self.setting, found, settings_of(evaluator, eval_sets[1], recipe.suppresses)
        )


def _check_size(ks: Sequence[int] | None, prompts: int, n: int, sampling: Sampling) -> None:
    check_whole("n", n, 1)
    for k in () if ks is None else ks:
        check_whole("k", k, 0)
    if ks is not None and not any(ks):
        raise SelfcondError("there is no k above 0 to try; give at least one, or leave k out")
    if sampling.temperature == 0 and n > 1:
        raise SelfcondError("at temperature 0 a prompt has only one text; leave n out, and give more prompts")
    if prompts * n < LEAST_TEXTS:
        raise SelfcondError(
            f"too few texts ({prompts * n} for each k) are generated to show an effect; give more prompts "
            f"or a larger n, for about {TEXTS} texts"
        )
    check_count(prompts * n * len({0, *(GRID if ks is None else ks)}))


def _default_grid(experts: Experts) -> list[int]:
    wide = [k for k in WIDE_GRID if k < WIDE_SHARE * (experts.ranked or len(experts))]
    return [min(k, len(experts)) for k in (*GRID, *wide)]
