"""FUDGE (Yang and Klein, NAACL 2021): the likeliest tokens, weighted by a predictor of the target."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from selfcond.study.methods.predictor import Predictor
from selfcond.study.methods.stepwise import Batch, Stepwise

CANDIDATES = 200


class Fudge(Stepwise):
    """The strength is λ. At 0 no token is left out, so that it is the plain model."""

    def __init__(self, model: nn.Module, predictor: Predictor) -> None:
        super().__init__(model)
        self.predictor = predictor
        if predictor.auroc is not None:
            self.report = f"FUDGE's predictor has a held-out AUROC of {predictor.auroc:.2f}"

    @property
    def fingerprint(self) -> object:
        return ["fudge", CANDIDATES, self.predictor.digest()]

    def steps(self, batch: Batch, strengths: Tensor) -> Iterator[Tensor]:
        cache = DynamicCache()
        state = self.predictor.start(len(batch.ids))
        for tokens, real in zip(batch.ids.T, batch.mask.T.bool(), strict=True):
            state = torch.where(real[:, None], self.predictor.advance(state, tokens[:, None])[:, 0], state)
        weights = strengths[:, None]
        while True:
            logits = batch.logits(cache).to(weights.device)
            best, candidates = logits.topk(min(CANDIDATES, logits.shape[1]))
            ahead = self.predictor.log_probability(self.predictor.advance(state, candidates))
            scores = torch.full_like(logits, -torch.inf).scatter_(1, candidates, best + weights * ahead)
            yield torch.where(weights == 0, logits, scores)
            state = self.predictor.advance(state, batch.ids[:, -1:])[:, 0]
