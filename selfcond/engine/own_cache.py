"""The engine for models that the decode loop cannot run, which use transformers' own cache."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from selfcond.conditions.bank import Bank, slots_of_row
from selfcond.conditions.condition import Stage
from selfcond.conditions.forcing import Forcing
from selfcond.engine.base import Engine
from selfcond.engine.request import Request
from selfcond.engine.runner import Runner
from selfcond.engine.sampler import score_prompt, unscored
from selfcond.engine.support import Batching, PaddedBatch, kept_in_layers
from selfcond.model.anatomy import longest_text
from selfcond.model.memory import enough_memory
from selfcond.model.patching import inference, patch

MOST_GROUPS = 3  # each costs a forward pass in every step
PREFILL_TOKENS = {"cpu": 8192, "cuda": 32768}  # in one group's prompts, padding included


@dataclass
class _Group:
    """Requests that started together. No row can join a model's own cache later."""

    requests: list[Request]  # one for each row of the batch
    batch: PaddedBatch


class OwnCacheEngine(Engine):
    def __init__(
        self, runner: Runner, bank: Bank, max_rows: int, able: Batching, backend: str | None
    ) -> None:
        super().__init__(runner, bank.fit, max_rows if able.has_rows else 1)
        self.bank, self.able = bank, able
        self.prefill_tokens = PREFILL_TOKENS.get(runner.device.type, PREFILL_TOKENS["cpu"])
        self._forcing = Forcing(runner.stack, bank, self._slots_for, backend)
        self._groups: list[_Group] = []
        self._slots: dict[Request, dict[Stage, int]] = {}  # of those that run
        self._token_slots: Callable[[int], Tensor] | None = None  # during a pass
        runner.stack.callback(self._groups.clear)

    @property
    def running(self) -> int:
        return len(self._slots)

    def cancel(self, request: Request) -> None:
        super().cancel(request)
        if request in self._slots:
            self._leave(request)

    @contextmanager
    def plain(self) -> Iterator[Runner]:
        with ExitStack() as stack:
            for module, name, state in kept_in_layers(self.model):
                stack.callback(setattr, module, name, state)
            yield self._runner

    def step(self) -> list[Request]:
        with inference(self.model), enough_memory("a step", "lower the batch size"):
            newcomers = self._admit()
            self._forcing.refresh(self.bank.live)
            for request in newcomers:
                self._echo(request)
            return [request for group in list(self._groups) for request in self._advance(group)]

    def _leave(self, request: Request) -> None:
        for stage in self._slots.pop(request):
            self.bank.release(stage.condition)
        self._groups[:] = [g for g in self._groups if not self._slots.keys().isdisjoint(g.requests)]

    def _admit(self) -> list[Request]:
        room = self.max_rows - self.running
        has_place = len(self._groups) < (MOST_GROUPS if self.able.lets_go else 1)
        # A long queue waits for more room, or it would run as many small groups.
        if not (self.waiting and room and has_place) or room < min(len(self.waiting), self.max_rows // 2):
            return []
        # Owners take turns, beginning with those that have the fewest rows.
        held, turns = Counter(request.owner for request in self._slots), {}
        for request in self.waiting:
            held[request.owner] += 1
            turns[request] = held[request.owner]
        queue = sorted(turns, key=turns.__getitem__)
        requests, longest = queue[:1], longest_text(self.model)
        width, new = len(requests[0].prompt), requests[0].max_new_tokens
        for request in queue[1:]:
            if len(requests) == room:
                break
            wider, more = max(width, len(request.prompt)), max(new, request.max_new_tokens)
            fits = wider + more <= longest and wider * (len(requests) + 1) <= self.prefill_tokens
            if fits and (self.able.pads or len(request.prompt) == width):
                requests.append(request)
                width, new = wider, more
        self._groups.append(
            _Group(requests, PaddedBatch(self.model, [request.prompt for request in requests]))
        )
        for request in requests:
            self.waiting.remove(request)
            stages = request.condition.stages(len(request.prompt), request.chat) if request.condition else []
            self._slots[request] = {stage: self.bank.acquire(stage.condition) for stage in stages}
        return requests

    def _echo(self, request: Request) -> None:
        if wanted := unscored(request, len(request.prompt)):
            with self._forced([request], np.array([len(request.prompt)])):
                logits = self._runner.logits(torch.tensor([list(request.prompt)]))
            score_prompt(request, logits[0, wanted.start : wanted.stop])

    def _advance(self, group: _Group) -> list[Request]:
        rows = [row for row, request in enumerate(group.requests) if request in self._slots]
        requests = [group.requests[row] for row in rows]
        if self.able.lets_go and len(rows) < len(group.requests):
            group.batch.keep(rows)
            group.requests = requests
        with self._forced(group.requests, group.batch.ids.shape[1] - group.batch.padding):
            logits = group.batch.logits()
        if len(requests) == len(logits):
            tokens = drawn = self.sampler.draw(logits, requests)
        else:  # the finished rows stay, and are fed any token
            drawn = self.sampler.draw(logits[rows], requests)
            tokens = drawn.new_zeros(len(logits))
            tokens[rows] = drawn
        group.batch.append(tokens.clamp(min=0))
        for request, token in zip(requests, drawn.tolist(), strict=True):
            request.accept(token)
            if request.finish:
                self._leave(request)
        return requests

    def _slots_for(self, z: Tensor) -> Tensor | None:
        return None if self._token_slots is None else self._token_slots(z.numel() // z.shape[-1])

    @contextmanager
    def _forced(self, requests: list[Request], lengths: np.ndarray) -> Iterator[None]:
        """For a pass over rows that have these lengths, without their padding."""

        @cache
        def token_slots(tokens: int) -> Tensor:
            """int32 [tokens], for a site that sees an equal number of each row's last tokens."""
            rows, width = [], tokens // len(requests)
            for request, length in zip(requests, lengths.tolist(), strict=True):
                stages = [(stage.span, slot) for stage, slot in self._slots.get(request, {}).items()]
                rows.append(slots_of_row(range(length - width, length), stages))
            return torch.from_numpy(np.concatenate(rows)).to(self._runner.device, non_blocking=True)

        with ExitStack() as stack:
            patch(stack, self, "_token_slots", token_slots)
            yield
