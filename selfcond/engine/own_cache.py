"""The engine for models that the decode loop cannot run. It uses transformers' own cache.

Prompts run as a padded batch, and a later request starts another batch. A short trial finds out which kinds
of batching leave the model's results unchanged, and only those are used.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, PreTrainedModel

from selfcond.conditions.bank import Bank, slots_of_row
from selfcond.conditions.condition import Stage
from selfcond.conditions.forcing import Forcing
from selfcond.engine.attention import MODEL_ERRORS
from selfcond.engine.base import Engine
from selfcond.engine.request import Request
from selfcond.engine.runner import SWAP_TOLERANCE, Runner, logit_distance, trial_tokens
from selfcond.engine.sampler import score_prompt, unscored
from selfcond.model.anatomy import embedding_weight, input_device, longest_text, rope_switch
from selfcond.model.memory import enough_memory
from selfcond.model.patching import inference, patch
from selfcond.model.private_api import next_generation_arguments

MAX_GROUPS = 3  # Each group costs a forward pass in every step.
PREFILL_TOKENS = {"cpu": 8192, "cuda": 32768}  # in one group's prompts, padding included
EXACT_TOLERANCE = {"cpu": 3e-4, "cuda": 3e-3}  # Recurrent layers' GPU kernels multiply in TF32.


class Batching(NamedTuple):
    """Which kinds of batching leave a model's results unchanged on its own cache."""

    can_batch: bool = False  # The rows of a batch are independent, which RWKV's are not.
    can_pad: bool = False  # Left padding changes no result.
    can_drop_rows: bool = False  # A row can leave a batch, and two batches can take turns.


class PaddedBatch:
    """A batch on the model's own cache, for use in inference mode. `fillers` pad each row on the left."""

    def __init__(
        self, model: PreTrainedModel, prompts: Sequence[Sequence[int]], fillers: Sequence[int] | None = None
    ) -> None:
        self._model: Any = model
        width, device = max(map(len, prompts)), input_device(model)
        self.padding = width - np.array([len(prompt) for prompt in prompts])
        fillers = fillers or [prompt[0] for prompt in prompts]
        rows = [[filler] * (width - len(p)) + list(p) for p, filler in zip(prompts, fillers, strict=True)]
        self.ids = torch.tensor(rows, device=device)
        mask = torch.from_numpy(np.arange(width) >= self.padding[:, None]).long().to(device)
        self._is_first = True
        with ExitStack() as stack:
            patch(stack, model, "generation_config", GenerationConfig())  # Our sampler applies the real one.
            # `generate` makes the cache and positions that this model needs, and `_prepared` returns them.
            self._arguments: dict[str, Any] = cast(Any, model).generate(
                input_ids=self.ids, attention_mask=mask, max_new_tokens=1, custom_generate=_prepared
            )

    def logits(self) -> Tensor:
        """Return the logits [rows, vocabulary] after the prompts, or after the tokens last appended."""
        is_cached = not self._is_first and self._arguments.get("use_cache", True)
        inputs = self._model.prepare_inputs_for_generation(
            self.ids,
            next_sequence_length=1 if is_cached else None,
            is_first_iteration=self._is_first,
            **self._arguments,
        )
        output = self._model(**inputs, return_dict=True)
        self._arguments = next_generation_arguments(self._model, output, self._arguments)
        self._is_first = False
        return output.logits[:, -1]

    def append(self, tokens: Tensor) -> None:
        self.ids = torch.cat([self.ids, tokens.to(self.ids.device)[:, None]], 1)

    def keep(self, rows: list[int]) -> None:
        """Keep these rows, and drop the others with their part of the cache."""
        kept = torch.tensor(rows, device=self.ids.device)
        for name, value in self._arguments.items():
            if isinstance(value, Cache):
                value.reorder_cache(cast(torch.LongTensor, kept))
            elif isinstance(value, Tensor) and value.ndim > 1 and value.shape[-2] == len(self.ids):
                self._arguments[name] = value.index_select(-2, kept)  # [..., rows, tokens]
        self.ids, self.padding = self.ids[kept], self.padding[rows]


@dataclass
class _Group:
    """Requests that started together. No row can join a model's own cache later."""

    requests: list[Request]  # one for each row of the batch
    batch: PaddedBatch


class OwnCacheEngine(Engine):
    """Runs a few padded batches side by side, each of them as `model.generate` would."""

    def __init__(
        self, runner: Runner, bank: Bank, max_rows: int, batching: Batching, backend: str | None
    ) -> None:
        super().__init__(runner, bank.checker, max_rows if batching.can_batch else 1)
        self.bank, self.batching = bank, batching
        self.prefill_tokens = PREFILL_TOKENS.get(runner.device.type, PREFILL_TOKENS["cpu"])
        self._forcing = Forcing(runner.stack, bank, self._slots_for, backend)
        self._groups: list[_Group] = []
        self._slots: dict[Request, dict[Stage, int]] = {}  # for the running requests
        self._token_slots: Callable[[int], Tensor] | None = None  # set during a pass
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
            for module, name, state in _layer_states(self.model):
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
        """Start a new group from the waiting requests if there is room, and return its requests."""
        room = self.max_rows - self.running
        has_place = len(self._groups) < (MAX_GROUPS if self.batching.can_drop_rows else 1)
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
            if fits and (self.batching.can_pad or len(request.prompt) == width):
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
        if self.batching.can_drop_rows and len(rows) < len(group.requests):
            group.batch.keep(rows)
            group.requests = requests
        with self._forced(group.requests, group.batch.ids.shape[1] - group.batch.padding):
            logits = group.batch.logits()
        if len(requests) == len(logits):
            tokens = sampled = self.sampler.sample(logits, requests)
        else:  # The finished rows stay in the batch, and get a dummy token.
            sampled = self.sampler.sample(logits[rows], requests)
            tokens = sampled.new_zeros(len(logits))
            tokens[rows] = sampled
        group.batch.append(tokens.clamp(min=0))
        for request, token in zip(requests, sampled.tolist(), strict=True):
            request.accept(token)
            if request.finish:
                self._leave(request)
        return requests

    def _slots_for(self, z: Tensor) -> Tensor | None:
        return None if self._token_slots is None else self._token_slots(z.numel() // z.shape[-1])

    @contextmanager
    def _forced(self, requests: list[Request], lengths: np.ndarray) -> Iterator[None]:
        """Force the requests' conditions during a pass. `lengths` are those of the rows without padding."""

        @cache
        def token_slots(tokens: int) -> Tensor:
            """Return int32 slots [tokens] for a site that sees equally many of each row's last tokens."""
            rows, width = [], tokens // len(requests)
            for request, length in zip(requests, lengths.tolist(), strict=True):
                stages = [(stage.span, slot) for stage, slot in self._slots.get(request, {}).items()]
                rows.append(slots_of_row(range(length - width, length), stages))
            return torch.from_numpy(np.concatenate(rows)).to(self._runner.device, non_blocking=True)

        with ExitStack() as stack:
            patch(stack, self, "_token_slots", token_slots)
            yield


def find_batching(runner: Runner, max_rows: int, longest: int | None) -> Batching:
    """Find by trial how the model can be batched on its own cache, for rows of up to `longest` tokens."""
    switch = rope_switch(runner.model)
    if max_rows == 1 or (switch and (longest is None or longest > switch)):
        return Batching()
    # Foreign code may count positions in the batch, and it need not act during a trial.
    paddings = (False,) if runner.foreign_code else (True, False)
    candidates = (
        Batching(True, can_pad, can_drop_rows) for can_pad in paddings for can_drop_rows in (True, False)
    )
    return runner.remember(
        "batching", lambda: next(filter(partial(_try_batch, runner), candidates), Batching())
    )


def _try_batch(runner: Runner, batching: Batching) -> bool:
    """Whether a prompt gives the same logits for two steps alone as in two rows of a larger batch."""
    model, tokens = runner.model, trial_tokens(runner.model).flatten().tolist()
    prompt, other = tokens[:2], tokens[2:] if batching.can_pad else tokens[2:4]

    def second(batch: PaddedBatch, new: list[int]) -> Tensor:
        batch.append(torch.tensor(new))
        return batch.logits()

    with inference(model):
        try:
            single = PaddedBatch(model, [prompt])
            expected = [single.logits()]
            if not batching.can_drop_rows:
                expected.append(second(single, tokens[:1]))
            batch = PaddedBatch(model, [other, prompt, other[::-1], prompt], tokens[-4:])
            found = [batch.logits()[1::2]]
            new = [tokens[4], tokens[0], tokens[5], tokens[0]]
            if batching.can_drop_rows:
                if any(v.ndim > 1 and len(v) == len(new) for _, _, v in _layer_states(model)):
                    return False
                expected.append(second(single, tokens[:1]))
                batch.keep([1, 2, 3])
                found.append(second(batch, new[1:])[::2])
            else:
                found.append(second(batch, new)[1::2])
        except MODEL_ERRORS:
            return False
    alone, (one, two) = torch.cat(expected), torch.stack(found, 1)
    exact = embedding_weight(model).element_size() > 2
    # A bias makes masked padding non-zero again. Without one, only rounding can be under the loose bound.
    may_leak = batching.can_pad and any(site.bias is not None for site in runner.layout.sites.values())
    twins = EXACT_TOLERANCE.get(runner.device.type, EXACT_TOLERANCE["cuda"]) if exact else SWAP_TOLERANCE
    return logit_distance(one, two) <= twins and logit_distance(one, alone) <= (
        twins if exact or may_leak else 0.3
    )


def _layer_states(model: PreTrainedModel) -> list[tuple[torch.nn.Module, str, Tensor]]:
    """Return (layer, name, value) for each tensor that is not a weight, where a few models keep state."""
    found = ((module, *named) for module in model.modules() for named in vars(module).items())
    return [entry for entry in found if isinstance(entry[2], Tensor) and entry[2].is_floating_point()]


def _prepared(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **rest: Any,
) -> dict[str, Any]:
    return rest
