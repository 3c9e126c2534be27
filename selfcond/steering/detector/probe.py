"""Fitting a linear probe, and scoring texts with it.

A probe is a calibrated classifier on a sentence's mean activations in the residual stream.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from transformers import PreTrainedModel

from selfcond.concepts import Concept, load_concept
from selfcond.conditions.checker import ConditionChecker
from selfcond.conditions.condition import Condition
from selfcond.engine.runner import Runner
from selfcond.errors import SelfcondError
from selfcond.experts.contrast import Contrast, Means, read_means
from selfcond.experts.finding import Corpus
from selfcond.experts.ranking import average_precision
from selfcond.experts.table import Experts
from selfcond.io.reading import PathLike
from selfcond.model.anatomy import Tokenizer, longest_text
from selfcond.model.identity import Identity
from selfcond.model.private_api import uncompiled_name
from selfcond.model.sites import Site
from selfcond.responses.means import MeanRecorder
from selfcond.responses.sentences import Sentence
from selfcond.steering.detector.splitting import ReadAll, SplitText, TextScores
from selfcond.steering.options import subsampled
from selfcond.store.folder import StoreLike

# A probe reads the blocks at these depths. The first block tells words apart, and the middle ones meanings.
DEPTHS = (0, 1 / 3, 1 / 2, 2 / 3)
PENALTIES = (0.25, 1.0, 4.0)  # These are ridge penalties, for features whose variances add up to 1.
FOLDS = 10
MAX_SENTENCES = 2000  # This limits each class, because a fit's time grows with the cube of the sentences.
# In standard errors. It is well above 2, because the folds share sentences and so vary together.
MIN_SIGNIFICANCE = 3.5
# A probe skips attention sinks: tokens whose outputs are this many times as long as the median token's.
SINK_FACTOR = 10
# A text's first token is such a sink, and so are copies of it that follow at once. A passage with fewer
# different tokens than this would lose too much, so it is read after `OPENING`, which takes that role.
FEW_TOKENS = 4
OPENING = ".\n"


@dataclass(frozen=True, eq=False, repr=False)
class Probe:
    """A linear classifier for a concept, from `find_probe`. `score` gives its probability for a text.

    `held_out_ap` is its average precision on sentences that it was not fitted to, and `chance_ap` is that of
    a guess. `beats_chance` tells whether it ranks those sentences better than luck could.

    Example:
        probe = selfcond.find_probe(model, tokenizer, "football")
        print(probe.held_out_ap, selfcond.score(model, tokenizer, probe, ["He scored from a corner."]))
    """

    concept: str
    identity: Identity | None
    blocks: tuple[str, ...]  # These are the module paths of the blocks whose outputs it reads.
    weights: np.ndarray  # float32 [blocks, width]
    bias: float
    off_mean: float  # This is the mean logit of the held-out negatives.
    shortest: int  # Few of the concept's sentences have fewer tokens than this,
    longest: int  # and few have more tokens than this.
    held_out_ap: float
    chance_ap: float
    significance: float  # The held-out AUROC lies this many standard errors above 0.5.

    def __repr__(self) -> str:
        return f"Probe({self.concept!r}, held-out AP {self.held_out_ap:.3f}, by chance {self.chance_ap:.3f})"

    @property
    def beats_chance(self) -> bool:
        return self.significance > MIN_SIGNIFICANCE

    def any_model(self) -> "Probe":
        """Return the same probe for any model with the same layers, such as a fine-tune."""
        return replace(self, identity=self.identity and replace(self.identity, signs=""))

    def to_json(self) -> dict[str, Any]:
        """Return the value of "probe" in a condition's measures. The condition itself names the model."""
        own = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "identity"}
        return own | {"blocks": list(self.blocks), "weights": self.weights.tolist()}


Detector = Probe | Experts


def saved_detector(condition: Condition) -> Detector | None:
    """Return the probe that `steer` saved in a condition, or the experts that earlier versions saved."""
    if not condition.has_detector:
        return None
    measures = condition.measures or {}
    try:
        if saved := measures.get("probe"):
            blocks = tuple(saved["blocks"])
            weights = np.array(saved["weights"], np.float32).reshape(len(blocks), -1)
            return Probe(**saved | {"identity": condition.identity, "blocks": blocks, "weights": weights})
        table, pool = pa.table(measures["readers"]["table"]), measures["readers"]["pool"]
        return Experts(table, condition.name, identity=condition.identity, pool=pool)
    except (KeyError, TypeError, ValueError) as error:
        raise SelfcondError(
            f"the detector in the condition {condition.name} is damaged; run `selfcond steer` again"
        ) from error


def require_detector(condition: Condition) -> Detector:
    """Like `saved_detector`, but refuse a condition that has none."""
    if (detector := saved_detector(condition)) is None:
        raise SelfcondError(
            f"the condition {condition.name!r} carries no detector, since only an unchanged Parquet file "
            "from `selfcond steer` with a concept, or with examples and no judge, does; score with a concept "
            "or its table of experts"
        )
    return detector


def find_probe(
    model: torch.nn.Module,
    tokenizer: Tokenizer,
    concept: Concept | PathLike,
    *,
    store: StoreLike = None,
    truncate: bool = False,
    progress: bool | None = False,
) -> Probe:
    """Fit a linear probe to a concept's sentences, so that many calls of `score` can share it.

    Args:
        model: A causal language model.
        tokenizer: The model's tokenizer.
        concept: A Concept, or anything that `load_concept` takes. Each class is cut to 2,000 sentences.
        store, truncate, progress: As for `find_experts`.

    Example:
        selfcond.find_probe(model, tokenizer, "football").held_out_ap
    """
    concept = subsampled(concept if isinstance(concept, Concept) else load_concept(concept), MAX_SENTENCES)
    recorder = MeanRecorder(model)
    corpus = Corpus.of(recorder.model, tokenizer, [concept], truncate)
    with recorder:
        means = read_means(recorder, corpus, store, progress)
    return _fit(concept.name, Identity.of(recorder.model, recorder.layout), means, None, DEPTHS)


def fit_probe(contrast: Contrast, rows: np.ndarray | None = None, depths: Sequence[float] = DEPTHS) -> Probe:
    """Fit a probe to the means that a contrast already has. This does not run the model.

    Args:
        contrast: The concept's means.
        rows: The sentences to fit to, as indices or a mask into `contrast.labels`. The default is all.
        depths: The blocks to read, as fractions of the number of blocks.
    """
    return _fit(contrast.experts.concept, contrast.experts.identity, contrast, rows, depths)


def _fit(
    name: str,
    identity: Identity | None,
    means: Means | Contrast,
    rows: np.ndarray | None,
    depths: Sequence[float],
) -> Probe:
    count = len(means.blocks)
    blocks = sorted({min(round(depth * count), count - 1) for depth in depths})
    rows = np.arange(len(means.labels))[slice(None) if rows is None else rows]
    # A repeated sentence is kept once. Otherwise it would be held out while its copy is fitted.
    rows = np.array(list({(means.labels[i], means.stream[i, -1].tobytes()): i for i in rows}.values()), int)
    labels, features = means.labels[rows], means.stream[rows[:, None], blocks].astype(np.float64)
    positives, negatives = int(labels.sum()), int((~labels).sum())
    if min(positives, negatives) < 2:
        raise SelfcondError(
            f"a probe for {name} needs two or more different sentences of each class; give more sentences"
        )
    centre, spread = features.mean(0), features.std(0)
    scale = np.divide(1, spread * np.sqrt(spread.size), out=np.zeros_like(spread), where=spread > 1e-8)
    weights, intercept, held_out = _ridge(((features - centre) * scale).reshape(len(rows), -1), labels)
    slope, offset = _calibrate(held_out, labels)
    weights, logits = slope * weights.reshape(scale.shape) * scale, slope * held_out + offset
    auroc = np.sign(held_out[labels, None] - held_out[~labels]).mean() / 2 + 0.5
    shortest, longest = np.quantile(means.lengths[rows], [0.1, 0.95], method="higher").tolist()
    return Probe(
        name,
        identity,
        tuple(means.blocks[i] for i in blocks),
        weights.astype(np.float32),
        bias=float(slope * intercept + offset - (weights * centre).sum()),
        off_mean=float(logits[~labels].mean()),
        shortest=shortest,
        longest=longest,
        held_out_ap=float(average_precision(torch.tensor(held_out[:, None]).float(), torch.tensor(labels))),
        chance_ap=positives / len(rows),
        # This is the Mann-Whitney test.
        significance=float((auroc - 0.5) * np.sqrt(12 * positives * negatives / (len(rows) + 1))),
    )


def _ridge(features: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float, np.ndarray]:
    """Return the weights and intercept of a ridge regression, and its cross-validated predictions.

    The penalty is the one whose cross-validated predictions have the lowest squared error.
    """
    # Sentences are dealt out in turn, so that every fold has the same share of positives.
    order = np.random.default_rng(0).permutation(len(labels))
    order, count = order[np.argsort(labels[order], kind="stable")], min(FOLDS, labels.sum(), (~labels).sum())
    folds = [order[first::count] for first in range(count)]
    constant = 1e4  # A large constant feature gives an intercept that has almost no penalty.
    gram, fits = features @ features.T + constant, []
    for penalty in PENALTIES:
        inverse = np.linalg.inv(gram + penalty * np.eye(len(gram)))
        dual, errors = inverse @ labels, np.empty(len(labels))
        for fold in folds:  # These are exactly the errors of a regression that is fitted without the fold.
            errors[fold] = np.linalg.solve(inverse[np.ix_(fold, fold)], dual[fold])
        fits.append((dual, errors))
    dual, errors = min(fits, key=lambda fit: fit[1] @ fit[1])
    return dual @ features, constant * dual.sum(), labels - errors


def _calibrate(predictions: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Platt scaling: return the slope and offset that turn predictions into logits, for equal class sizes."""
    sizes = np.where(labels, labels.sum(), (~labels).sum())
    # Platt's targets stop short of 0 and 1, which keeps the slope finite when the classes do not overlap.
    targets = np.where(labels, sizes + 1, 1) / (sizes + 2)
    inputs, fitted = np.stack([predictions, np.ones_like(predictions)]), np.zeros(2)
    for _ in range(25):  # These are steps of Newton's method.
        chances = (1 + np.tanh(fitted @ inputs / 2)) / 2
        curvature = (inputs * chances * (1 - chances) / sizes) @ inputs.T + 1e-9 * np.eye(2)
        fitted += np.linalg.solve(curvature, inputs @ ((targets - chances) / sizes))
    # Predictions that point the wrong way have no meaning, so every text then gets a probability near 0.5.
    return (fitted[0], fitted[1]) if fitted[0] > 0 else (1e-3, 0.0)


class ProbeScorer:
    """Scores with probes. A probe is linear, so a passage's logit is the mean of its tokens' logits."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: Tokenizer,
        checker: ConditionChecker,
        probes: Sequence[Probe],
        device: torch.device,
    ) -> None:
        self._opening = np.array(tokenizer.encode(OPENING, add_special_tokens=False), np.int32)
        self._room = longest_text(model) - len(self._opening)
        modules = {uncompiled_name(name): module for name, module in model.named_modules()}
        self._probes, self._weights = probes, dict[Site, Tensor]()  # Each block has weights [width, probes].
        sites: dict[str, Site] = {}
        for column, probe in enumerate(probes):
            if probe.identity:
                probe.identity.check(checker.identity, f"the probe for {probe.concept}")
            for name, weights in zip(probe.blocks, probe.weights, strict=True):
                if name not in modules:
                    raise SelfcondError(
                        f"the probe for {probe.concept} reads the block {name}, which "
                        f"{checker.identity.name} lacks; score with the concept itself"
                    )
                if name not in sites:
                    sites[name] = Site(name, modules[name], len(weights), len(weights), "block")
                    self._weights[sites[name]] = torch.zeros(len(weights), len(probes), device=device)
                self._weights[sites[name]][:, column] = torch.from_numpy(weights).to(device)

    def score(self, texts: Sequence[SplitText], read_all: ReadAll, by_token: bool) -> list[TextScores]:
        plans = [[_probe_passages(text, probe.longest) for probe in self._probes] for text in texts]
        sentences = [passage for plan in plans for passages in plan for passage in passages]
        sentences += [part.sentence for text in texts for part in text.parts if by_token]
        distinct = {sentence.digest: sentence for sentence in sentences}
        read = read_all(list(map(self._with_opening, distinct.values())), self._read)
        logits = dict(zip(distinct, read, strict=True))
        scored = []
        for text, plan in zip(texts, plans, strict=True):
            totals = [
                _text_logit(probe, [logits[passage.digest][:, i].compressed() for passage in plan[i]])
                for i, probe in enumerate(self._probes)
            ]
            shades = [self._shades(logits[part.sentence.digest]) for part in text.parts if by_token]
            scored.append(TextScores(_sigmoid(np.array(totals)), shades))
        return scored

    def _with_opening(self, passage: Sentence) -> Sentence:
        if passage.start or len(np.unique(passage.ids)) >= FEW_TOKENS or len(passage.ids) > self._room:
            return passage
        return Sentence(np.concatenate([self._opening, passage.ids]), len(self._opening))

    def _read(self, runner: Runner, sentences: Sequence[Sentence], ids: Tensor) -> list[np.ma.MaskedArray]:
        """Return each sentence's logits, [its own tokens, probes]. Those of attention sinks are masked."""
        products, norms = [], []

        def project(site: Site, output: Tensor) -> bool:
            z = output.reshape(*ids.shape, -1).to(runner.device).float()
            products.append(z @ self._weights[site])
            norms.append(z.norm(dim=-1))
            return len(norms) == len(self._weights)

        runner.watch(ids, self._weights, project, lean=runner.device.type == "cpu")
        logits = torch.stack(products).sum(0).cpu().numpy() + [probe.bias for probe in self._probes]
        found = []
        for sentence, own, sizes in zip(sentences, logits, torch.stack(norms, 1).cpu().numpy(), strict=True):
            end = len(sentence.ids)
            typical = np.quantile(
                sizes[:, max(sentence.start, 1) : end], 0.5, 1, method="lower", keepdims=True
            )
            is_sink = (sizes > SINK_FACTOR * typical).any(0) | (np.arange(len(own)) == 0)
            mask = np.broadcast_to(is_sink[:, None], own.shape)
            found.append(np.ma.MaskedArray(own, mask)[sentence.start : end])
        return found

    def _shades(self, logits: np.ma.MaskedArray) -> np.ndarray:
        """A token's logit is much noisier than a sentence's, so it is drawn toward that of the negatives."""
        off, length = np.array([(probe.off_mean, probe.shortest) for probe in self._probes]).T
        return _sigmoid(off + (logits - off).filled(0) / np.sqrt(length))


def _probe_passages(text: SplitText, longest: int) -> list[Sentence]:
    """Return what the model reads for a probe whose concept has sentences of up to `longest` tokens.

    A text of that length is read whole, as they were. Of a longer one, each sentence is read alone, and a
    sentence that is still too long is read in equal parts.
    """
    if _length(text.whole) <= longest:
        return [text.whole]
    return [
        Sentence(np.concatenate([own.ids[: own.start], ids]), own.start)
        for own in (part.sentence for part in text.parts)
        for ids in np.array_split(own.ids[own.start :], math.ceil(_length(own) / longest))
    ]


def _text_logit(probe: Probe, passages: Sequence[np.ndarray]) -> float:
    """Return a text's logit, given those of each passage's tokens."""
    tokens, logits, fewest = np.concatenate(passages), [], probe.shortest // 2
    for start, end in pairwise(np.unique(np.cumsum([0, *map(len, passages)]))):
        # The mean of a very short passage is mostly noise, so it takes in the tokens around it.
        size = min(max(end - start, fewest), len(tokens))
        start = np.clip((start + end - size) // 2, 0, len(tokens) - size)
        logits.append(tokens[start : start + size].mean())
    if not logits:
        return probe.off_mean
    # If one of n passages has the concept, each is that one with a chance of 1 / n, which divides its odds.
    logit = float(np.maximum(tokens.mean(), np.max(logits) - math.log(len(logits))))
    if len(tokens) < fewest:  # The whole text is that short, so its noise is scaled down instead.
        return probe.off_mean + (logit - probe.off_mean) * math.sqrt(len(tokens) / fewest)
    return logit


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return torch.from_numpy(logits).sigmoid().numpy()


def _length(sentence: Sentence) -> int:
    return len(sentence.ids) - sentence.start
