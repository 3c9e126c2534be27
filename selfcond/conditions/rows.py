"""The condition of each batch row, and from that the slot of each token in a stock call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers import Cache, PreTrainedModel

from selfcond.conditions.bank import UNFORCED, Bank, Capacity
from selfcond.conditions.condition import Condition, Conditions, per_row
from selfcond.conditions.positions import before_labels, end_of_opening, last_true, real_tokens
from selfcond.conditions.threads import Call
from selfcond.errors import SelfcondError, check_whole
from selfcond.model.anatomy import input_device

ReplyStart = int | Sequence[int] | Tensor | str | None
POSITION_CODES = {"all": 0, None: 1, "reply": 2}  # a row forces only its reply if code + is_chat >= 2


class Rows:
    def __init__(
        self,
        model: PreTrainedModel,
        conditions: Conditions,
        capacity: Capacity | None,
        openings: Sequence[Sequence[int]],
    ) -> None:
        rows = per_row(conditions)
        if rows == []:
            raise SelfcondError("the list of conditions is empty; give one, or None, for each batch row")
        self.count = None if rows is None else len(rows)
        self.bank, self.device = Bank(model, self.count or 1, capacity), input_device(model)
        self.held: list[Condition | None] = []
        with torch.inference_mode(False), torch.device(self.device):
            self.slots = torch.full((self.count or 1,), UNFORCED, dtype=torch.int32)
            self._codes = torch.zeros(self.count or 1, dtype=torch.int32)
            self._openings = [torch.tensor(ids) for ids in openings]
        # With a capacity, one compiled graph has to serve `all` and `reply` alike.
        self.by_position = capacity is not None
        self._any_reply = False
        self._start: Tensor | str | None = None
        # In older transformers a recurrent cache does not know its length.
        self._recurrent = getattr(model, "_is_stateful", False)

    def update(self, conditions: Conditions) -> None:
        rows: Any = per_row(conditions)
        if rows is not None and len(rows) != self.count:
            raise SelfcondError(f"{len(rows)} conditions cannot replace {self.count or 'a single one'}")
        rows = rows or [conditions] * (self.count or 1)
        given = [condition for condition in rows if condition is not None]
        for condition in dict.fromkeys(given):  # a bad one leaves the old ones in force
            self.bank.fit.check(condition)
        for condition in self.held:
            self.bank.release(condition)
        self.bank.reserve(given)
        self.held = rows
        self.slots.copy_(torch.tensor([self.bank.acquire(condition) for condition in rows]))
        positions = [condition.positions if condition and len(condition) else "all" for condition in rows]
        self._codes.copy_(torch.tensor([POSITION_CODES[name] for name in positions]))
        self._any_reply = "reply" in positions
        self.by_position |= self._any_reply or (None in positions and bool(self._openings))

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
            self._start.copy_(column)  # a CUDA graph reads this tensor
        else:
            self._start = column

    def check(self, rows: int) -> None:
        if self.count not in (None, rows):
            raise SelfcondError(
                f"the batch has {rows} rows and the list has {self.count} conditions; give one, or None, "
                "for each row"
            )

    def chat_ends(self, ids: Any) -> Tensor | None:
        """[rows, 1]: where each row's template opens its last reply, or -1. None if chats cannot be told."""
        known = self._openings and isinstance(ids, Tensor) and ids.ndim == 2
        return end_of_opening(ids, self._openings) if known else None

    def token_slots(self, rows: int, length: int, given: dict[str, Any], call: Call) -> Tensor:
        """int32 [rows, length], for the arguments `given` to the model's blocks."""
        if call.prompt is None or rows % len(self.slots):
            self.check(rows)
        slots = _spread(self.slots[:, None], rows).expand(rows, length)
        caches = [value for value in given.values() if isinstance(value, Cache)]
        cache = caches[0] if caches else None
        past = torch.zeros((), dtype=torch.int64, device=self.device)  # [1, 1] where a cache tells it
        if cache is not None and not self._recurrent:
            past = past.view(1, 1) + cache.get_seq_length()
        real = real_tokens(given.get("attention_mask"), length, cache, past)
        if real is not None:
            slots = torch.where(real, slots, UNFORCED)
        if self.by_position:
            last = torch.full((1, 1), length - 1, device=self.device)
            if call.prompt is not None:
                start, ends = call.prompt[0] - 1 - past, call.prompt[1]
                start = start if past.ndim else start.minimum(last)
            else:
                ids, labels, may_score = call.outer or (given.get("input_ids"), None, False)
                ends = self.chat_ends(ids)
                last = last if real is None else last_true(real)
                start = self._reply_column(rows, last, past, ends, labels, may_score and length > 1)
            codes = _spread(self._codes[:, None], rows)
            codes = codes if ends is None else codes + _spread(ends >= 0, rows)
            in_prompt = torch.arange(length, device=self.device) < start
            slots = torch.where((codes >= 2) & in_prompt, UNFORCED, slots)
        return slots.clone(memory_format=torch.contiguous_format)  # `update` must not reach it

    def _reply_column(
        self, rows: int, last: Tensor, past: Tensor, ends: Tensor | None, labels: Any, may_score: bool
    ) -> Tensor:
        """[rows or 1, 1]: the column of the last prompt token in a plain call; below 0 if it is cached."""
        if isinstance(self._start, Tensor):
            if len(self._start) not in (1, rows):
                raise SelfcondError(
                    f"reply_start has {len(self._start)} indices for {rows} rows; give one, or one for each"
                )
            return self._start - 1 - past
        if self._start is None and isinstance(labels, Tensor):
            start = before_labels(labels.to(self.device))
            # Labels on a whole chat do not make its template a reply.
            return start if ends is None else torch.where(start <= 0, start.maximum(ends), start)
        if self._start is None and may_score:
            if self._any_reply and (ends is None or is_compiling() or self._lacks_opening(ends)):
                raise SelfcondError(
                    "a `reply` condition cannot tell where this call's reply starts, so scores of its tokens "
                    'would be unsteered; give conditioned a reply_start (an index, or "end" if the call is '
                    'all prompt), pass labels with -100 on the prompt, or use positions="all"'
                )
            return last if ends is None else ends
        return torch.where(past > 0, 0, last)  # a call that continues a cache is all reply

    def _lacks_opening(self, ends: Tensor) -> bool:
        return bool(((ends[:, 0] < 0) & (self._codes == POSITION_CODES["reply"])).any())


def _spread(column: Tensor, rows: int) -> Tensor:
    """`generate` puts a prompt's beams and samples next to each other."""
    return column if len(column) in (1, rows) else column.repeat_interleave(rows // len(column), 0)
