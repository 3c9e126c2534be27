"""FUDGE (Yang and Klein, NAACL 2021): the likeliest tokens, weighted by a predictor of the target."""

from collections.abc import Iterator

import torch
import xxhash
from torch import Tensor, nn
from transformers import DynamicCache

from selfcond.study.methods.base import GrowingTexts, Stepwise
from selfcond_kernels.linear import linear

CANDIDATES = 200


class Predictor(nn.Module):
    """Gives, after each token, the logit that a target word appears from that token on."""

    def __init__(self, embeddings: Tensor, width: int, dropout: float) -> None:
        super().__init__()
        self.embeddings = embeddings.detach()  # These belong to the model, so the state_dict leaves them out.
        self.centre = self.embeddings.mean(0, dtype=torch.float32)
        self.project = nn.Linear(embeddings.shape[1], width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.out = nn.Linear(width, 1)
        self.drop = nn.Dropout(dropout)
        self.auroc: float | None = None  # It is measured on the prefixes of held-out sentences.
        self.to(embeddings.device)

    def forward(self, ids: Tensor) -> Tensor:
        """ids [rows, length] -> logits [rows, length]."""
        return self.out(self.drop(self.gru(self._embed(ids))[0]))[..., 0]

    def start(self, rows: int) -> Tensor:
        return self.centre.new_zeros(rows, self.gru.hidden_size)

    def advance(self, state: Tensor, candidates: Tensor) -> Tensor:
        """Return the state [rows, candidates, width] after each candidate [rows, candidates].

        This is nn.GRU's step, with one matmul for each row and for each distinct token.
        """
        input_weight, state_weight, input_bias, state_bias = self.gru.parameters()
        distinct, index = candidates.unique(return_inverse=True)
        x_reset, x_keep, x_new = linear(self._embed(distinct), input_weight, input_bias)[index].chunk(3, -1)
        h_reset, h_keep, h_new = linear(state, state_weight, state_bias)[:, None].chunk(3, -1)
        new = torch.tanh(x_new + torch.sigmoid(x_reset + h_reset) * h_new)
        return torch.lerp(new, state[:, None], torch.sigmoid(x_keep + h_keep))

    def log_probability(self, states: Tensor) -> Tensor:
        return nn.functional.logsigmoid(self.out(states)[..., 0])

    def digest(self) -> str:
        weights = nn.utils.parameters_to_vector(self.parameters())
        return xxhash.xxh3_128_hexdigest(weights.detach().cpu().numpy().tobytes())

    def _embed(self, ids: Tensor) -> Tensor:
        vectors = self.embeddings[ids].float() - self.centre
        # Embeddings differ in scale between models.
        vectors = nn.functional.rms_norm(vectors, vectors.shape[-1:], eps=1e-12)
        return linear(self.drop(vectors), self.project.weight, self.project.bias)


class Fudge(Stepwise):
    """The strength is λ. At 0 no token is left out, so that it is the plain model.

    Each of the model's 200 likeliest tokens is scored as log p(token) + λ * log P, where P is the predictor's
    probability. A predictor with a higher AUROC does not always steer better.
    """

    def __init__(self, model: nn.Module, predictor: Predictor) -> None:
        super().__init__(model)
        self.predictor = predictor
        if predictor.auroc is not None:
            self.report = f"FUDGE's predictor has a held-out AUROC of {predictor.auroc:.2f}"

    @property
    def fingerprint(self) -> object:
        return ["fudge", CANDIDATES, self.predictor.digest()]

    def steps(self, batch: GrowingTexts, strengths: Tensor) -> Iterator[Tensor]:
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
