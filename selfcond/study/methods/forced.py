"""The plain model and self-conditioning, as methods."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import groupby

import torch
import xxhash
from torch import Tensor

from selfcond.conditions.condition import Condition
from selfcond.conditions.conditioned import Conditioning
from selfcond.experts.table import Experts
from selfcond.generation.generate import complete
from selfcond.generation.request import Request
from selfcond.model.patching import inference
from selfcond.model.runner import Runner
from selfcond.study.methods.base import Method, Strength, Tokens, last_logits


class Plain(Method):
    @property
    def fingerprint(self) -> object:
        return "plain"

    def condition(self, strength: Strength) -> Condition | None:
        return None

    def logits(self, prompts: Sequence[Tokens], strengths: Sequence[Strength], tail: Tokens = ()) -> Tensor:
        conditions, parts = self._conditions(strengths), []
        with Runner(self.model, "parity") as runner:
            # Neighbours of one length share a pass, so no model meets padding.
            for _, group in groupby(range(len(prompts)), lambda row: len(prompts[row])):
                rows = list(group)
                ids = torch.tensor([[*prompts[row], *tail] for row in rows], device=runner.device)
                with ExitStack() as stack, inference(self.model):
                    live = Conditioning(stack, self.model, [conditions[row] for row in rows], None, None)
                    live.start_reply(len(prompts[rows[0]]))
                    parts.append(last_logits(self.model, 1 + len(tail), input_ids=ids, use_cache=False))
        return torch.cat(parts)

    def complete(self, requests: Sequence[Request], strengths: Sequence[Strength]) -> None:
        for request, condition in zip(requests, self._conditions(strengths), strict=True):
            request.condition = condition
        complete(self.model, requests, max_rows=len(requests))

    def _conditions(self, strengths: Sequence[Strength]) -> list[Condition | None]:
        distinct = {strength: self.condition(strength) for strength in set(strengths)}
        return [distinct[strength] for strength in strengths]


class SelfConditioning(Plain):
    """do(c, k), for k up to `largest_k`, at `positions`."""

    def __init__(
        self, model: torch.nn.Module, experts: Experts, value: str, largest_k: int, positions: str = "all"
    ) -> None:
        super().__init__(model)
        self.experts, self.value, self.largest_k, self.positions = experts, value, largest_k, positions

    @cached_property
    def fingerprint(self) -> object:
        rows = self.experts.table.select(["layer", "unit", self.value]).slice(0, self.largest_k)
        name = "selfcond" if self.positions == "all" else f"selfcond, {self.positions}"
        return [name, xxhash.xxh3_128_hexdigest(repr(rows.to_pydict()).encode())]

    def condition(self, strength: Strength) -> Condition:
        k, share = strength if isinstance(strength, tuple) else (int(strength), 1.0)
        return self.experts.top(k, self.value, strength=share, positions=self.positions)
