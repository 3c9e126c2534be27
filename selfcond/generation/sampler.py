"""From logits to each request's next token."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from selfcond.generation.presets import rare_rules
from selfcond.generation.request import Request
from selfcond.model.anatomy import embedding_weight
from selfcond_kernels.sampling import sample


class Sampler:
    """Applies the rules in a checkpoint's generation config, then each request's own settings."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._config = getattr(model, "generation_config", None) or GenerationConfig()
        self._penalty = self._config.repetition_penalty or 1.0
        known = range(len(embedding_weight(model)))
        self._suppressed = torch.tensor([t for t in self._config.suppress_tokens or () if t in known]).long()
        self._has_rare_rules = bool(rare_rules(self._config, Request([0], 1, stop_tokens=[0]), "cpu"))
        self._rare_rules: WeakKeyDictionary[Request, LogitsProcessorList] = WeakKeyDictionary()
        self._in_prompt: WeakKeyDictionary[Request, np.ndarray] = WeakKeyDictionary()

    def draw(self, logits: Tensor, requests: Sequence[Request]) -> Tensor:
        """int64 [rows] from logits [rows, vocabulary], which it may change; -1 where they are not finite."""
        logits = (logits.float() if logits.dtype == torch.float64 else logits).contiguous()
        if self._has_rare_rules:
            logits = self._apply_rare_rules(logits.float(), requests)
        logits = self._penalise(logits, requests)
        if len(self._suppressed):
            self._suppressed = self._suppressed.to(logits.device, non_blocking=True)
            logits.index_fill_(1, self._suppressed, -torch.inf)
        # One block of 4-byte words, so that it reaches the device in one copy. A seed takes two.
        words = np.empty((6, len(requests)), np.int32)
        words[:2].reshape(-1).view(np.int64)[:] = [request.seed for request in requests]
        words[2:4].T[:] = [(r.sampling.top_k, len(r.tokens)) for r in requests]
        words[4:].view(np.float32).T[:] = [(r.sampling.temperature, r.sampling.top_p) for r in requests]
        settings = torch.from_numpy(words).to(logits.device, non_blocking=True)
        seeds, (top_k, steps) = settings[:2].view(-1).view(torch.int64), settings[2:4]
        temperature, top_p = settings[4:].view(torch.float32)
        return sample(logits, temperature, top_k, top_p, seeds, steps)

    def _penalise(self, logits: Tensor, requests: Sequence[Request]) -> Tensor:
        """Touches only the logits of tokens that have come before, and only in rows that have a penalty."""
        places, penalties = [], []
        for row, request in enumerate(requests):
            if (penalty := request.sampling.repetition_penalty or self._penalty) != 1:
                if request not in self._in_prompt:
                    self._in_prompt[request] = np.unique(request.prompt)
                seen = np.append(self._in_prompt[request], np.array(request.tokens, np.int64))
                places.append(row * logits.shape[1] + seen)
                penalties.append(np.full(len(seen), penalty, np.float32))
        if places:
            where, by = (
                torch.from_numpy(np.concatenate(parts)).to(logits.device, non_blocking=True)
                for parts in (places, penalties)
            )
            logits = logits.float()
            old = logits.view(-1)[where]
            logits.view(-1)[where] = torch.where(old < 0, old * by, old / by)
        return logits

    def _apply_rare_rules(self, logits: Tensor, requests: Sequence[Request]) -> Tensor:
        rows = []
        for request, row in zip(requests, logits.split(1), strict=True):
            if request not in self._rare_rules:
                self._rare_rules[request] = rare_rules(self._config, request, logits.device)
            ids = torch.tensor([[*request.prompt, *request.tokens]], device=logits.device)
            rows.append(self._rare_rules[request](ids, row))  # type: ignore[arg-type]
        return torch.cat(rows)
