"""Steering from class means: contrastive activation addition and Linear-AcT.

Both compare a concept's positives and negatives in the residual stream.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from selfcond.concepts import Concept
from selfcond.conditions.condition import Condition
from selfcond.errors import SelfcondError, check_number, check_whole
from selfcond.experts.finding import Corpus, make_tables, rank_units
from selfcond.experts.table import Experts
from selfcond.model.anatomy import Tokenizer
from selfcond.model.tokens import remember_tokenizer
from selfcond.responses.blocks import Responses, stream_blocks
from selfcond.responses.means import MeanRecorder
from selfcond.store.folder import StoreLike
from selfcond.store.source import ResponseSource

# The classes differ in size, so they are matched at these quantiles.
_QUANTILES = np.linspace(0, 1, 66)[1:-1]
# A sentence this many times further out than the median would dominate its class's mean.
_OUTLIER_FACTOR = 10


@dataclass(frozen=True, eq=False, repr=False)
class Contrast:
    """A concept's experts, and each sentence's mean activations over its tokens.

    Example:
        condition = selfcond.find_contrast(model, tokenizer, concept).shift(6, 2.0)
    """

    experts: Experts
    projections: tuple[str, ...]  # These name each block's last site that adds to the residual stream.
    # A shift at a projection changes its block's output this many times as much. The gain is None where a
    # norm lies between the two.
    gains: tuple[float | None, ...]
    labels: np.ndarray  # bool [sentences]
    stream: np.ndarray  # [sentences, blocks, width]: the blocks' outputs
    projected: np.ndarray  # [sentences, blocks, width]: the projections' outputs
    # Only a probe needs these two: the blocks' module paths, and each sentence's number of tokens.
    blocks: tuple[str, ...] = ()
    lengths: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    def __repr__(self) -> str:
        return f"Contrast({self.experts.concept!r}, {len(self.projections)} blocks)"

    def difference(self, block: int) -> np.ndarray:
        """Return a block's mean output on positives minus its mean output on negatives, [width]."""
        check_whole("block", block, 0, len(self.projections) - 1)
        outputs = self.stream[:, block]
        return outputs[self.labels].mean(0) - outputs[~self.labels].mean(0)

    def spread(self, block: int) -> float:
        """Return the median distance of the sentences from their median, at a block's output."""
        if block not in self._spreads:
            self._spreads[block] = float(np.median(_distances(self.stream[:, block])))
        return self._spreads[block]

    def shift(self, block: int, strength: float = 1.0) -> Condition:
        """Contrastive activation addition: add the difference of the class means to a block's output.

        Args:
            block: The block's index.
            strength: How many times the difference is added. Below 0, it steers away from the concept.

        Example:
            selfcond.generate(model, tokenizer, "Once upon a time", contrast.shift(6, 2.0))
        """
        check_number("strength", strength)
        difference = self.difference(block)
        if (gain := self.gains[block]) is None:
            raise SelfcondError(
                f"a norm lies between {self.projections[block]} and its block's output, so no shift can be "
                "added there; use transport, or the experts"
            )
        return self._condition_on([block], np.ones_like(difference), difference / gain).with_strength(
            strength
        )

    def transport(
        self, blocks: Iterable[int] | None = None, strength: float = 1.0, *, suppress: bool = False
    ) -> Condition:
        """Linear-AcT: map each projection's units from their distribution on negatives to that on positives.

        Args:
            blocks: The indices of the blocks. The default is all of them.
            strength: Interpolates between a unit's own output (0) and the mapped output (1).
            suppress: Map from positives to negatives instead.

        Example:
            selfcond.generate(model, tokenizer, "Once upon a time", contrast.transport(range(3, 9)))
        """
        blocks = list(range(len(self.projections)) if blocks is None else blocks)
        if not blocks:
            raise SelfcondError("transport needs at least one block; leave `blocks` out to take them all")
        for block in blocks:
            check_whole("block", block, 0, len(self.projections) - 1)
        scale, shift = np.stack([self._fit(block)[bool(suppress)] for block in blocks], 1)
        return replace(self._condition_on(blocks, scale, shift), is_additive=True).with_strength(strength)

    def _fit(self, block: int) -> dict[bool, np.ndarray]:
        """Return one block's transport maps, [(scale, shift), width], keyed by `suppress`."""
        if block not in self._fits:
            classes = [self.projected[self.labels == label, block] for label in (False, True)]
            means = [outputs.mean(0) for outputs in classes]
            quantiles = [_quantiles(outputs, _QUANTILES) for outputs in classes]
            centred = [own - own.mean(0) for own in quantiles]
            self._fits[block] = {}
            for source, target in (0, 1), (1, 0):
                # This is least squares between sorted samples. A constant unit is only shifted.
                spread, product = ((centred[source] * centred[i]).sum(0) for i in (source, target))
                scale = np.divide(product, spread, out=np.ones_like(spread), where=spread > 1e-12)
                self._fits[block][bool(source)] = np.stack([scale, means[target] - scale * means[source]])
        return self._fits[block]

    @cached_property
    def _fits(self) -> dict[int, dict[bool, np.ndarray]]:
        return {}

    @cached_property
    def _spreads(self) -> dict[int, float]:
        return {}

    def _condition_on(self, blocks: Sequence[int], scale: np.ndarray, shift: np.ndarray) -> Condition:
        site, unit = np.indices((len(blocks), self.stream.shape[2]), np.int32).reshape(2, -1)
        scale, shift = (values.astype(np.float32).ravel() for values in (scale, shift))
        facts = {"name": self.experts.concept, "identity": self.experts.identity}
        return Condition.from_numbered(
            [self.projections[i] for i in blocks], site, unit, scale, shift, **facts
        )


def find_contrast(
    model: torch.nn.Module,
    tokenizer: Tokenizer,
    concept: Concept,
    *,
    sites: str | Sequence[str] | None = None,
    pool: str = "max",
    store: StoreLike = None,
    truncate: bool = False,
    progress: bool | None = None,
) -> Contrast:
    """Run `find_experts`, and record in the same pass the means that shifts and transport need.

    Shifts and transport act on each block's last layer that writes to the residual stream. The means leave
    out each text's first token and any extreme sentence, because their huge activations would dominate.

    Args:
        model, tokenizer, concept, sites, pool, truncate, progress: As in `find_experts`.
        store: As in `find_experts`. The means are stored too, in an entry of their own.

    Example:
        contrast = find_contrast(model, tokenizer, load_concept("football"))
        condition = contrast.experts.top(50, strength=0.5) + contrast.shift(6)
    """
    recorder = MeanRecorder(model, sites, pool)
    remember_tokenizer(recorder.model, tokenizer)
    corpus = Corpus.of(recorder.model, tokenizer, [concept], truncate)
    with recorder:
        ranker = rank_units(recorder, corpus, None, store, progress)
        means = read_means(recorder, corpus, store, progress)
    (experts,) = make_tables(recorder.response_layout(), corpus, ranker, None)
    projections = tuple(block.projection.name for block in recorder.blocks)
    return Contrast(experts, projections, tuple(block.gain for block in recorder.blocks), *means)


class Means(NamedTuple):
    """The mean activations of a concept's sentences. The fields are those of a `Contrast`."""

    labels: np.ndarray
    stream: np.ndarray
    projected: np.ndarray
    blocks: tuple[str, ...]
    lengths: np.ndarray


def read_means(recorder: MeanRecorder, corpus: Corpus, store: StoreLike, progress: bool | None) -> Means:
    """Get the means of the corpus's one concept from the store or the open recorder, without outliers."""
    means = ResponseSource(recorder.means, store, progress).use(corpus.sentences, _read_all)
    indices, labels = corpus.labelled[0].sentences, corpus.labelled[0].labels
    # The means leave out the first token, so a sentence of one token has none.
    usable = (
        np.array([len(corpus.sentences[i].ids) > 1 for i in indices]) & np.isfinite(means).all(1)[indices]
    )
    blocks = recorder.blocks
    stream, projected = means.reshape(len(means), 2, len(blocks), -1).swapaxes(0, 1)
    if usable.any():  # A later token sometimes has outputs as large as a first token's.
        distances = np.stack([_distances(stream[indices[usable], i]) for i in range(len(blocks))], 1)
        usable[usable] = (distances <= _OUTLIER_FACTOR * np.median(distances, 0)).all(1)
    if len(set(labels[usable])) < 2:
        raise SelfcondError(
            f"a class of {corpus.concepts[0].name} has no sentence of two or more tokens with finite "
            "outputs; give longer sentences, and if the model runs in fp16, try bf16 or fp32"
        )
    kept = indices[usable]
    names = tuple(block.output.name for block in blocks)
    return Means(labels[usable], stream[kept], projected[kept], names, corpus.lengths()[kept])


def _distances(outputs: np.ndarray) -> np.ndarray:
    """Return each sentence's distance from the median of outputs [sentences, width]."""
    apart = outputs - _quantiles(outputs, np.array([0.5])).astype(outputs.dtype)
    return np.sqrt(np.einsum("ij,ij->i", apart, apart))


def _quantiles(outputs: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Compute `np.quantile` along the first axis with one vectorised sort, which is many times faster."""
    ordered = outputs.T.copy()
    ordered.sort()
    places = shares * (len(outputs) - 1)
    low, high = (ordered.take(rounded(places).astype(int), 1) for rounded in (np.floor, np.ceil))
    return (low + (high - low) * (places % 1)).T


def _read_all(responses: Responses) -> np.ndarray:
    """Return all the responses as fp32 [sentences, units]."""
    blocks = stream_blocks(responses, torch.device("cpu"))
    return np.hstack([block.float().numpy()[responses.rows] for _, block in blocks])
