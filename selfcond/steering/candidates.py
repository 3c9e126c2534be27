"""The conditions that `steer` tries: a sweep over strengths for each method and depth."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import cast

import numpy as np

from selfcond.concepts import Concept
from selfcond.concepts.words import words
from selfcond.conditions.condition import Condition
from selfcond.experts.contrast import Contrast
from selfcond.generation.samples import Sample
from selfcond.sampling import Sampling
from selfcond.steering.evaluation_set import EvaluationSet, ordinary_sentences
from selfcond.steering.fitting import Example, Fitter, describe_blocks
from selfcond.steering.judges import DetectorJudge, WordJudge
from selfcond.steering.measures import Evaluator, Reword, Trial
from selfcond.steering.options import NothingWorks
from selfcond.steering.rejection_sampling import ReplyFitter
from selfcond.steering.search import Sweep

# A plan is (method, depths as fractions of the blocks, strengths).
# A shift's strength is its length, as a multiple of the spread of the sentences at that block, so that one
# sweep suits both weak and strong concepts. Several depths share that length. An overwrite's strength is k.
Plan = tuple[str, tuple[float, ...], Sequence[float]]
# Small shifts at several depths cost less than one large shift. A shift at the last block acts only on the
# logits, so it brings in the concept's words and changes nothing that later tokens attend to.
DEEP = (0.42, 0.67, 1)
COMPLETION: Sequence[Plan] = (
    ("shift", DEEP, (0.7, 0.95, 1.25, 1.65)),
    ("shift", (0.5,), (0.5, 0.75, 1.1)),
    ("overwrite", (), (15, 50)),
    ("sum", (0.5,), (0.45, 0.7, 1.0)),
    ("transport", (), (2, 4)),
)
# In the first half of a chat model, a shift changes how the model understands the question.
LATE = (0.8, 1)
CHAT: Sequence[Plan] = (
    ("shift", LATE, (0.55, 0.7, 0.85, 1.0, 1.2)),
    ("overwrite", (), (10, 30)),
    ("sum", LATE, (0.5, 0.75)),
    ("transport", (), (1, 2)),
)
STRENGTH_FACTORS = 2 ** (np.arange(15) / 3)  # They run from 1 to 25. Bisecting these 15 takes four steps.
SUPPRESSION: Sequence[Plan] = (
    *(("shift", (depth,), (-0.1 * STRENGTH_FACTORS).tolist()) for depth in (0.25, 0.5, 0.75, 0.92)),
    ("transport", (), (0.2 * STRENGTH_FACTORS).tolist()),
    ("aura", (), (STRENGTH_FACTORS / STRENGTH_FACTORS[-1]).tolist()),
    ("det0", (), (5 * STRENGTH_FACTORS**2).tolist()),
)
SUMMED_K, SUMMED_STRENGTH = 50, 0.5  # These define the overwrite in the method "sum".

# The method "fit" learns from texts that are written under a weak and a strong shift. The key is `chat`.
TEACHERS: dict[bool, Plan] = {False: ("shift", DEEP, (1.0, 1.4)), True: ("shift", LATE, (0.6, 1.0))}
OVERWRITING_TEACHER: Plan = ("overwrite", (), (15, 50))  # for a model that can take no such shift
TEACHER_TEXTS = 32  # for each strength
TEACHER_TOP_K = 100  # Rare tokens would teach the shifts little but noise.
EXAMPLES, MIN_EXAMPLES = 32, 4
FIT_STEPS = 12
# A keyword is in so many positives at least, and is so many times as common there as in other sentences.
MIN_KEYWORD_COUNT, KEYWORD_ODDS = 5, 25
# This share of the positives must have a keyword, and each keyword needs this share of the commonest's count.
KEYWORD_SHARE = 0.3
# A stronger fitted shift crowds a text with the concept's words, which its perplexity does not show.
FITTED_STRENGTHS = (0.6, 0.8, 1.0, 1.2)


def steering_sweeps(contrast: Contrast, methods: Collection[str], chat: bool, foldable: bool) -> list[Sweep]:
    """Return the candidates that add the concept, as a sweep for each plan."""
    plans, positions = CHAT if chat else COMPLETION, _positions(chat, foldable)
    return [
        list(map(make, strengths)) for make, strengths in _makers(contrast, plans, methods, positions, False)
    ]


def fitted_sweep(
    concept: Concept,
    contrast: Contrast,
    evaluator: Evaluator,
    eval_set: EvaluationSet,
    foldable: bool,
    reword: Reword | None,
    max_repetition: float,
    longest: int,
) -> Sweep:
    """Fit shifts to the model's own best texts about the concept, and return them at several strengths.

    A difference of class means also carries the style of the concept's sentences. Texts that the model wrote
    under it, and that stayed fluent, carry much less of that style. The sweep is empty if too few are good.
    `longest` is as for `ReplyFitter`.
    """
    positions = _positions(evaluator.chat, foldable)
    plans = [TEACHERS[evaluator.chat], OVERWRITING_TEACHER]
    make, strengths = next(_makers(contrast, plans, ("shift", "overwrite"), positions, False))
    teachers = list(map(make, strengths))
    if evaluator.chat:
        # Words show the fit where in a reply the concept lies, which a probe does not.
        if isinstance(evaluator.judge, DetectorJudge) and (keywords := find_keywords(concept)):
            evaluator = replace(evaluator, judge=WordJudge(keywords))
        weak, strong = (cast(Condition, teacher.condition) for teacher in teachers)
        replies = ReplyFitter(evaluator, eval_set, longest, positions or "all")
        try:
            return replies.fit_concept(concept.name, weak, strong, reword)
        except NothingWorks:
            return []
    fitter = Fitter(evaluator.model, _blocks_at(DEEP, len(contrast.gains)), "all")
    samples = _good_texts(teachers, evaluator, eval_set, max_repetition)
    if len(samples) < MIN_EXAMPLES:
        return []
    fitter.fit([Example(s.prompt_ids, s.ids) for s in samples], FIT_STEPS, progress=evaluator.progress)
    fitted = fitter.condition(concept.name).with_positions(positions)
    return [Trial(fitter.label(s), fitted.with_strength(s)) for s in FITTED_STRENGTHS]


def find_keywords(concept: Concept) -> list[str]:
    """Return the words that mark the concept's positives, or none if few positives have such a word."""
    others = [*concept.negatives, *ordinary_sentences()]  # A few negatives may lack even a common word.
    on, off = (
        Counter(word for text in texts for word in dict.fromkeys(words(text)))
        for texts in (concept.positives, others)
    )
    marked = [
        word
        for word, count in on.most_common()
        if count >= MIN_KEYWORD_COUNT
        and count / len(concept.positives) >= KEYWORD_ODDS * (off[word] + 0.5) / len(others)
    ]
    keywords = [word for word in marked if on[word] >= KEYWORD_SHARE * on[marked[0]]]
    is_marked = keywords and WordJudge(keywords)(list(concept.positives)).mean() >= KEYWORD_SHARE
    return keywords if is_marked else []


def _good_texts(
    teachers: Sequence[Trial], evaluator: Evaluator, eval_set: EvaluationSet, max_repetition: float
) -> list[Sample]:
    """Generate under a weak and a strong condition. Return the fluent texts with most of the concept."""
    evaluator = replace(evaluator, sampling=Sampling(top_k=TEACHER_TOP_K))
    prompts = eval_set.of_size(2 * TEACHER_TEXTS, False).prompts
    good: list[tuple[float, float, Sample]] = []
    for i, teacher in enumerate(teachers):
        own = EvaluationSet(
            prompts[i * TEACHER_TEXTS :][:TEACHER_TEXTS], seed=eval_set.seed - (i + 1) * TEACHER_TEXTS
        )
        evaluator.measure([teacher], own)
        rated = zip(teacher.samples, teacher.presences, teacher.perplexities, strict=True)
        good += [
            (perplexity, presence, sample)
            for sample, presence, perplexity in rated
            if presence > 0.5 and sample.repetition <= max_repetition
        ]
    # Only the least fluent are dropped. A fit to the most fluent texts alone would make the model bland.
    fluent = sorted(good, key=lambda text: text[0])[: len(good) - len(good) // 4]
    return [sample for _, _, sample in sorted(fluent, key=lambda text: -text[1])[:EXAMPLES]]


def suppression_sweeps(
    contrast: Contrast,
    methods: Collection[str],
    chat: bool,
    foldable: bool,
    is_too_costly: Callable[[Condition], bool],
) -> list[Sweep]:
    """Return the candidates that remove the concept, each method at its highest affordable strength.

    Finding that strength needs no generated text. The effect often levels off earlier, so the next lower
    strength is included too.
    """

    def strongest(make: Callable[[float], Trial], strengths: Sequence[float]) -> Sweep:
        affordable = bisect_left(
            strengths, True, key=lambda strength: is_too_costly(cast(Condition, make(strength).condition))
        )
        return [make(strength) for strength in strengths[max(0, affordable - 2) : affordable]]

    makers = _makers(contrast, SUPPRESSION, methods, _positions(chat, foldable), True)
    return [sweep for maker in makers if (sweep := strongest(*maker))]


def _positions(chat: bool, foldable: bool) -> str | None:
    """A condition for chat states its positions, so that it runs as measured wherever it is used."""
    return "all" if foldable else "reply" if chat else None


def _blocks_at(depths: Sequence[float], count: int) -> tuple[int, ...]:
    return tuple(sorted({min(round(depth * count), count - 1) for depth in depths}))


def _makers(
    contrast: Contrast, plans: Sequence[Plan], methods: Collection[str], positions: str | None, suppress: bool
) -> Iterator[tuple[Callable[[float], Trial], Sequence[float]]]:
    """Yield, for each plan, a function from a strength to a trial, and the strengths to try.

    On a model with few blocks, two plans may land on the same blocks. They then make one sweep.
    """
    count = len(contrast.gains)
    placed: dict[tuple[str, tuple[int, ...]], list[float]] = {}
    usable = {i for i in range(count) if contrast.gains[i] is not None and contrast.difference(i).any()}
    for method, depths, strengths in plans:
        blocks = tuple(block for block in _blocks_at(depths, count) if block in usable)
        if method in methods and (blocks or not depths):
            placed[method, blocks] = sorted({*placed.get((method, blocks), ()), *strengths}, key=abs)
    for place, strengths in placed.items():
        yield partial(_trial, contrast, *place, positions, suppress), strengths


def _trial(
    contrast: Contrast,
    method: str,
    blocks: tuple[int, ...],
    positions: str | None,
    suppress: bool,
    strength: float,
) -> Trial:
    experts = contrast.experts
    if method in ("overwrite", "det0"):
        k = min(round(strength), len(experts))
        condition = experts.det0(k) if suppress else experts.top(k)
        about = f"the concept's {k:,} best units are set to {'zero' if suppress else 'fixed values'}"
    elif method == "aura":
        condition = experts.aura().with_strength(strength)
        about = f"every unit that detects the concept is scaled down, at strength {strength:.2f}"
    elif method == "transport":
        condition = contrast.transport(None, strength, suppress=suppress)
        about = f"units are moved from one class's values to the other's, at strength {strength:.2g}"
    else:
        about, condition = _shifts(contrast, blocks, strength)
        if method == "sum":
            k = min(SUMMED_K, len(experts))
            about += f", and its {k} best units are overwritten at strength {SUMMED_STRENGTH}"
            condition = experts.top(k, strength=SUMMED_STRENGTH) + condition
    is_single = method != "sum" and len(blocks) <= 1
    condition = condition.with_positions(positions)
    return Trial(f"{method} ({about})", condition, single_method=method if is_single else None)


def _shifts(contrast: Contrast, blocks: tuple[int, ...], length: float) -> tuple[str, Condition]:
    """Return a description and the summed shifts. It gives the exact strengths, so a user can repeat it."""
    each = length / len(blocks)
    strengths = [f"{each * contrast.spread(i) / np.linalg.norm(contrast.difference(i)):.3g}" for i in blocks]
    shifts = map(contrast.shift, blocks, map(float, strengths))
    at = f"at {describe_blocks(blocks)}, at strength{'s' * (len(blocks) > 1)} {', '.join(strengths)}"
    return f"the concept's mean difference is added {at}", reduce(add, shifts)
