"""The condition of each row in a `model(...)` call, and from it the slot of each token.

Nothing here reads a tensor's values on the host, so it all compiles and can be captured in a CUDA graph.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers import Cache, PreTrainedModel

from selfcond.conditions.bank import UNFORCED, Bank, Capacity, slot_at
from selfcond.conditions.condition import ENDLESS, Condition, Conditions, per_row
from selfcond.conditions.threads import ThreadState
from selfcond.errors import SelfcondError, check_whole
from selfcond.model.anatomy import input_device
from selfcond.model.private_api import is_stateful

IGNORED_LABEL = -100
MASKED = -1e3  # An additive mask is below this value where a token is hidden.
ReplyStart = int | Sequence[int] | Tensor | str | None
SAMPLE_LENGTH = 3  # In a prompt of this length, the last token is not one of the first two.


def _real_tokens(mask: Any, length: int, cache: Any, past: Tensor) -> Tensor | None:
    """Return bool [rows or 1, length], which is false at padding, or None if the mask shows no padding."""
    if isinstance(mask, Mapping):  # There is a mask for each kind of layer.
        masks = [value for value in mask.values() if isinstance(value, Tensor)]
        flat = [value for value in masks if value.ndim == 2]
        mask = next(iter(flat or masks), None)
    if not isinstance(mask, Tensor) or mask.shape[-1] < length:
        return None
    mask = mask.to(past.device)
    if mask.ndim == 2:
        if mask.shape[1] > length and getattr(cache, "is_compileable", False) and past.ndim:
            # The mask of a static cache may be longer than the text so far.
            first = past.view(1).clamp(max=mask.shape[1] - length)
            return mask.index_select(1, first + torch.arange(length, device=mask.device)) != 0
        return mask[:, -length:] != 0
    if mask.ndim != 4 or mask.shape[2] != length:
        return None
    seen = mask[:, 0] > MASKED if mask.is_floating_point() else mask[:, 0] != 0  # [rows, queries, keys]
    if cache is None:  # A padding token does not attend to itself.
        return seen.diagonal(mask.shape[-1] - length, 1, 2)
    return seen.any(-1)  # Padding on the left attends to nothing.


def _last_true(flags: Tensor) -> Tensor:
    """Return [rows, 1] with the last true column in each row of `flags`, or -1."""
    columns = torch.arange(flags.shape[1], device=flags.device)
    return torch.where(flags, columns, -1).amax(1, keepdim=True)


def _before_labels(labels: Tensor) -> Tensor:
    """Return [rows, 1] with the column that predicts each row's first scored token."""
    return ((labels != IGNORED_LABEL).cumsum(1) == 0).sum(1, keepdim=True) - 1


def _end_of_opening(ids: Tensor, openings: Sequence[Tensor]) -> Tensor:
    """Return [rows, 1] with the last column at which a chat template opens a reply, or -1 if none does."""
    end = torch.full((ids.shape[0], 1), -1, device=openings[0].device)
    for opening in openings:
        if ids.shape[1] >= len(opening):
            found = _last_true((ids.to(end.device).unfold(1, len(opening), 1) == opening).all(-1))
            end = torch.where(found >= 0, end.maximum(found + len(opening) - 1), end)
    return end


class _Bounds(NamedTuple):
    """`Condition.forced`, in a form that holds for a prompt of any length."""

    # It is 0 for "all" positions, 2 for "reply", and 1 if that depends on whether the row is a chat. So
    # forcing starts at the last prompt token if code + is_chat >= 2.
    code: int = 0
    new_tokens: int = ENDLESS - SAMPLE_LENGTH  # The number of new tokens that are forced.
    skip_first: int = 0

    @classmethod
    def of(cls, condition: Condition | None) -> "_Bounds":
        if condition is None or not len(condition):
            return cls()
        code = sum(condition.forced(SAMPLE_LENGTH, chat).start == SAMPLE_LENGTH - 1 for chat in (False, True))
        return cls(code, condition.forced(SAMPLE_LENGTH).stop - SAMPLE_LENGTH, condition.forced(1).start)

    @property
    def ends(self) -> bool:
        return self.new_tokens != _Bounds().new_tokens


class CallRows:
    def __init__(
        self,
        model: PreTrainedModel,
        conditions: Conditions,
        capacity: Capacity | None,
        openings: Sequence[Sequence[int]],
    ) -> None:
        rows = per_row(conditions)
        if rows == []:
            raise SelfcondError(
                "the list of conditions is empty; give a condition or None for each row of the batch"
            )
        self.count = None if rows is None else len(rows)
        self.bank, self.device = Bank(model, self.count or 1, capacity), input_device(model)
        self.held: list[Condition | None] = []
        with torch.inference_mode(False), torch.device(self.device):
            self.slots = torch.full((self.count or 1,), UNFORCED, dtype=torch.int32)
            self._bounds = torch.zeros(self.count or 1, len(_Bounds._fields), dtype=torch.int64)
            self._openings = [torch.tensor(ids) for ids in openings]
        # With a capacity, one compiled graph has to serve all positions alike.
        self.by_position = self._is_limited = capacity is not None
        self._needs_prompt = self._counts = self._any_limit = False
        self._acquired: list[Condition] = []
        # This is set only if a condition has parts. It is int64 [rows, (plain, chat), stages, (start, slot)],
        # and a stage's start counts from the last prompt token.
        self._stages: Tensor | None = None
        self._start: Tensor | str | None = None
        # In older transformers a recurrent cache does not know its length.
        self._recurrent = is_stateful(model)

    def update(self, conditions: Conditions) -> None:
        rows: Any = per_row(conditions)
        if rows is not None and len(rows) != self.count:
            raise SelfcondError(f"{len(rows)} conditions cannot replace {self.count or 'a single one'}")
        rows = rows or [conditions] * (self.count or 1)
        given = [condition for condition in rows if condition is not None]
        for condition in dict.fromkeys(given):  # If one is refused, the old conditions stay in force.
            self.bank.checker.check(condition)
        for condition in self._acquired:
            self.bank.release(condition)
        self.held = rows
        self._acquire(rows)
        self._bounds.copy_(torch.tensor(list(map(_Bounds.of, rows))))
        bounds = [_Bounds.of(part) for row in rows for part in (row and row.parts) or [row]]
        self._needs_prompt = any(row.code == 2 or row.ends for row in bounds)
        self._counts = any(row.ends and row.new_tokens for row in bounds)
        self._any_limit = any(row.ends or row.skip_first for row in bounds)
        self._is_limited |= self._any_limit
        self.by_position |= self._is_limited or any(row.code + bool(self._openings) >= 2 for row in bounds)
        self.by_position |= self._stages is not None

    def _acquire(self, rows: Sequence[Condition | None]) -> None:
        """Give a slot to each row's condition, or to each stage of one that has parts."""
        if not any(row and row.parts for row in rows):
            self._acquired, self._stages = [row for row in rows if row], None
            self.bank.reserve(self._acquired)
            self.slots.copy_(torch.tensor([self.bank.acquire(row) for row in rows]))
            return
        staged = [row.stages(SAMPLE_LENGTH, chat) if row else [] for row in rows for chat in (False, True)]
        self._acquired = [stage.condition for stages in staged for stage in stages]
        self.bank.reserve(self._acquired)
        table = np.full((len(staged), max(map(len, staged)), 2), ENDLESS)
        table[:, 0] = -ENDLESS, UNFORCED
        for own, stages in zip(table, staged, strict=True):
            for number, (span, condition) in enumerate(stages):
                own[number] = (
                    span.start - (SAMPLE_LENGTH - 1) if number else -ENDLESS,
                    self.bank.acquire(condition),
                )
        with torch.inference_mode(False):
            self._stages = torch.tensor(table, device=self.device).unflatten(0, (len(rows), 2))
        self.slots.zero_()  # `token_slots` replaces this with a stage's slot wherever a token is forced.

    def start_reply(self, start: ReplyStart) -> None:
        if start is None or (isinstance(start, str) and start == "end"):
            self._start = start
            return
        indices = np.ravel(start.cpu() if isinstance(start, Tensor) else start).tolist()
        for index in indices or [start]:
            check_whole('reply_start, unless it is "end",', index, 0, 2**31)
        with torch.inference_mode(False):
            column = torch.tensor(indices, device=self.device)[:, None]
        if isinstance(self._start, Tensor) and self._start.shape == column.shape:
            self._start.copy_(column)  # A CUDA graph may read this tensor.
        else:
            self._start = column

    def check(self, rows: int) -> None:
        if self.count not in (None, rows):
            raise SelfcondError(
                f"the batch has {rows} rows and the list has {self.count} conditions; give a condition or "
                "None for each row"
            )

    def chat_ends(self, ids: Any) -> Tensor | None:
        """Return `_end_of_opening` for these ids, or None if chats cannot be recognised."""
        known = self._openings and isinstance(ids, Tensor) and ids.ndim == 2
        return _end_of_opening(ids, self._openings) if known else None

    def token_slots(self, rows: int, length: int, given: dict[str, Any], call: ThreadState) -> Tensor:
        """Return the int32 slots [rows, length] for the arguments `given` to the model's blocks."""
        if call.prompt is None or rows % len(self.slots):
            self.check(rows)
        slots = _spread(self.slots[:, None], rows).expand(rows, length)
        caches = [value for value in given.values() if isinstance(value, Cache)]
        cache = caches[0] if caches else None
        # It becomes [1, 1] if a cache gives the length.
        past = torch.zeros((), dtype=torch.int64, device=self.device)
        if cache is not None and not self._recurrent:
            past = past.view(1, 1) + cache.get_seq_length()
        real = _real_tokens(given.get("attention_mask"), length, cache, past)
        if real is not None:
            slots = torch.where(real, slots, UNFORCED)
        if self._recurrent and self._any_limit:
            past = _recurrent_past(length, cache, call, past)
        if self.by_position:
            last = torch.full((1, 1), length - 1, device=self.device)
            if call.prompt is not None:
                start, ends = call.prompt[0] - 1 - past, call.prompt[1]
                start = start if past.ndim else start.minimum(last)
            else:
                ids, labels, may_score = call.outer or (given.get("input_ids"), None, False)
                ends = self.chat_ends(ids)
                last = last if real is None else _last_true(real)
                start = self._reply_column(rows, last, past, ends, labels, may_score and length > 1)
            codes, new_tokens, skips = _spread(self._bounds, rows).split(1, dim=1)
            codes = codes if ends is None else codes + _spread(ends >= 0, rows)
            columns = torch.arange(length, device=self.device)
            stop: Tensor | int = ENDLESS
            if self._is_limited:
                is_first = (columns == 0 if real is None else real.cumsum(1) == 1) & (past == 0)
                slots, stop = torch.where(is_first & (skips > 0), UNFORCED, slots), start + new_tokens + 1
            if self._stages is not None:
                slots = torch.where(slots == UNFORCED, slots, self._stage_slots(rows, columns - start, ends))
            slots = slot_at(columns, slots, torch.where(codes >= 2, start, 0), stop)
        # A later `update` must not change the result.
        return slots.clone(memory_format=torch.contiguous_format)

    def _stage_slots(self, rows: int, offsets: Tensor, ends: Tensor | None) -> Tensor:
        """Return the int32 slots of tokens at `offsets` [rows or 1, length] from the last prompt token."""
        assert self._stages is not None
        plain, chat = _spread(self._stages, rows).unbind(1)
        own = plain if ends is None else torch.where(_spread(ends >= 0, rows)[..., None], chat, plain)
        slots: Any = UNFORCED
        for stage in own.unbind(1):  # Each stage lasts until a later one starts.
            slots = slot_at(offsets, stage[:, 1:], stage[:, :1], ENDLESS, slots)
        return slots.int()

    def _reply_column(
        self, rows: int, last: Tensor, past: Tensor, ends: Tensor | None, labels: Any, may_score: bool
    ) -> Tensor:
        """Return [rows or 1, 1] with the last prompt token's column, which is negative if it is cached."""
        if isinstance(self._start, Tensor):
            if len(self._start) not in (1, rows):
                raise SelfcondError(
                    f"reply_start has {len(self._start)} indices for {rows} rows; give one index, or one "
                    "for each row"
                )
            return self._start - 1 - past
        if self._start is None and isinstance(labels, Tensor):
            start = _before_labels(labels.to(self.device))
            # Labels on a whole chat do not make its template a reply.
            return start if ends is None else torch.where(start <= 0, start.maximum(ends), start)
        if self._start is None and may_score:
            if self._needs_prompt and (ends is None or is_compiling() or self._lacks_opening(ends)):
                raise SelfcondError(
                    "a `reply`, `prompt` or limited condition cannot tell where this call's reply starts, so "
                    "scores of its tokens would be wrong; give conditioned a reply_start (an index, or "
                    '"end" if the call is all prompt), pass labels with -100 on the prompt, or use '
                    'positions="all"'
                )
            return last if ends is None else ends
        if past.ndim and self._counts and (is_compiling() or bool(past > 0)):
            raise SelfcondError(
                "forced_tokens cannot be counted in a call that continues a cache; give conditioned the "
                "index of the first new token as reply_start"
            )
        return torch.where(past > 0, -1, last)  # A call that continues a cache is all reply.

    def _lacks_opening(self, ends: Tensor) -> bool:
        codes, new_tokens, _ = self._bounds.T
        needs_prompt = (codes == 2) | (new_tokens != _Bounds().new_tokens)
        if self._stages is not None:
            needs_prompt = needs_prompt | ((self._stages[:, 0, 1:, 0] != ENDLESS).any(-1))
        return bool(((ends[:, 0] < 0) & needs_prompt).any())


def _recurrent_past(length: int, cache: Cache | None, call: ThreadState, none: Tensor) -> Tensor:
    """Return the number of tokens before this call's. `generate` feeds the prompt, then one at a time."""
    if call.prompt is not None:
        call.fed = (call.prompt[0] if call.fed is None else call.fed + 1).clamp(min=length)
        return (call.fed - length).view(1, 1)
    if cache is not None:
        raise SelfcondError(
            "a recurrent model's cache does not tell which tokens these are, so `prompt`, forced_tokens and "
            "skip_first cannot be followed; use model.generate, or call the model with no cache"
        )
    return none


def _spread(column: Tensor, rows: int) -> Tensor:
    """Repeat each prompt's value for its beams and samples, which `generate` puts next to each other."""
    return column if len(column) in (1, rows) else column.repeat_interleave(rows // len(column), 0)
