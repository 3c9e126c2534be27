"""`conditioned`: conditions on stock `model(...)` and `model.generate` calls."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from selfcond.conditions.bank import UNFORCED, Bank, Capacity
from selfcond.conditions.condition import Condition, Conditions, per_row
from selfcond.conditions.forcing import Forcing
from selfcond.errors import SelfcondError
from selfcond.model.anatomy import input_device, unwrap
from selfcond.model.patching import claimed, wrap_method


@contextmanager
def conditioned(
    model: torch.nn.Module,
    conditions: Conditions,
    *,
    backend: str | None = None,
    capacity: Capacity | None = None,
) -> Iterator["Conditioning"]:
    """Force one condition on every batch row, or a list with one (or None) for each row.

    The model is exactly as before once the block ends. `update` on the yielded object changes conditions.
    """
    inner = unwrap(model)
    with claimed(inner, "conditioned"), ExitStack() as stack:
        yield Conditioning(stack, inner, conditions, backend, capacity)


class Conditioning:
    """Works out, for each forward pass, which condition each token gets."""

    def __init__(
        self,
        stack: ExitStack,
        model: PreTrainedModel,
        conditions: Conditions,
        backend: str | None,
        capacity: Capacity | None,
    ) -> None:
        rows = per_row(conditions)
        if rows == []:
            raise SelfcondError("the list of conditions is empty; give one, or None, for each batch row")
        self._count = None if rows is None else len(rows)
        self._bank = Bank(model, self._count or 1, capacity)
        self._forcing = Forcing(stack, self._bank, self._slots_for, backend)
        self._held: list[Condition | None] = []
        with torch.inference_mode(False), torch.device(input_device(model)):
            self._row_slots = torch.full((self._count or 1,), UNFORCED, dtype=torch.int32)
            self._row_replies = torch.zeros(self._count or 1, dtype=torch.bool)
            self._prompt_length = torch.zeros((), dtype=torch.int64)  # of the running `generate`, else 0
        # With a capacity, one compiled graph has to serve `all` and `reply` alike.
        self._by_position = capacity is not None
        self._generating = self._ended = False
        # In older transformers a recurrent cache does not know its length.
        self._recurrent = getattr(model, "_is_stateful", False)
        self._slots: Tensor | None = None  # int32 [rows * length], during a forward pass
        self.update(conditions)
        for trunk in self._bank.fit.layout.trunks:
            names = tuple(inspect.signature(type(trunk).forward).parameters)[1:]
            wrap_method(stack, trunk, "forward", partial(self._forward, names), keep_signature=True)
        if hasattr(model, "generate"):
            wrap_method(stack, model, "generate", self._generate, keep_signature=True)
        stack.callback(setattr, self, "_ended", True)

    def update(self, conditions: Conditions) -> None:
        """Change the conditions. A list keeps its length; a single condition then goes to every row."""
        if self._ended:
            raise SelfcondError("this `conditioned` block has ended; start another")
        rows: Any = per_row(conditions)
        if rows is not None and len(rows) != self._count:
            raise SelfcondError(f"{len(rows)} conditions cannot replace {self._count or 'a single one'}")
        rows = rows or [conditions] * (self._count or 1)
        given = [condition for condition in rows if condition is not None]
        for condition in dict.fromkeys(given):  # a bad one leaves the old ones in force
            self._bank.fit.check(condition)
        for condition in self._held:
            self._bank.release(condition)
        self._bank.reserve(given)
        self._held = rows
        self._row_slots.copy_(torch.tensor([self._bank.acquire(condition) for condition in rows]))
        replies = [condition is not None and condition.positions == "reply" for condition in rows]
        self._row_replies.copy_(torch.tensor(replies))
        self._by_position |= any(replies)
        self._forcing.refresh()

    def _generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Learn the prompts' number and length, before beams and samples multiply the rows."""
        given = (*args[:1], *(kwargs.get(name) for name in ("inputs_embeds", "inputs", "input_ids")))
        prompts = next((tensor for tensor in given if isinstance(tensor, Tensor)), None)
        rows, length = (1, 1) if prompts is None else prompts.shape[:2]
        self._check_rows(rows)
        mask = kwargs.get("attention_mask")  # it also covers a prefix that comes in a cache
        self._prompt_length.fill_(max(length, mask.shape[-1]) if isinstance(mask, Tensor) else length)
        self._generating = True
        try:
            return generate(*args, **kwargs)
        finally:
            self._generating = False
            self._prompt_length.zero_()

    def _forward(self, names: tuple[str, ...], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        tokens = given.get("input_ids")
        tokens = given.get("inputs_embeds") if tokens is None else tokens
        if tokens is not None and (self._count is not None or self._by_position):
            self._slots = self._token_slots(tokens.shape[0], tokens.shape[1], given)
        try:
            return forward(*args, **kwargs)
        finally:
            self._slots = None

    def _token_slots(self, rows: int, length: int, given: dict[str, Any]) -> Tensor:
        count = self._count or 1
        if not self._generating or rows % count:
            self._check_rows(rows)
        # `generate` puts a prompt's beams and samples next to each other.
        slots = self._row_slots.repeat_interleave(rows // count)[:, None].expand(rows, length)
        if self._by_position:
            in_prompt = torch.arange(length, device=slots.device) < self._reply_start(length, given)
            replies = self._row_replies.repeat_interleave(rows // count)[:, None]
            slots = torch.where(replies & in_prompt, UNFORCED, slots)
        return slots.contiguous().view(-1)

    def _reply_start(self, length: int, given: dict[str, Any]) -> Tensor:
        """The column of the last prompt token in this call, [rows or 1, 1]; below 0 if it is cached."""
        device = self._row_slots.device
        last = torch.full((1, 1), length - 1, device=device)
        caches = [] if self._recurrent else [value for value in given.values() if isinstance(value, Cache)]
        cache = caches[0] if caches else None
        past = torch.zeros_like(last) + (0 if cache is None else cache.get_seq_length())
        if self._generating:
            start = self._prompt_length - 1 - past
            return start if cache is not None else start.minimum(last)
        mask = given.get("attention_mask")
        if isinstance(mask, Tensor) and mask.ndim == 2:  # padding may follow the last token
            real = mask[:, -length:].to(device) != 0
            last = (real * torch.arange(length, device=device)).amax(1, keepdim=True)
        return torch.where(past > 0, 0, last)  # a call that continues a cache is all reply

    def _check_rows(self, rows: int) -> None:
        if self._count not in (None, rows):
            raise SelfcondError(
                f"the batch has {rows} rows and the list has {self._count} conditions; give one, or None, "
                "for each row"
            )

    def _slots_for(self, rows: Tensor) -> Tensor:
        if self._count is None and not self._by_position:
            return self._row_slots.expand(rows.numel() // rows.shape[-1]).contiguous()
        if self._slots is None:
            raise SelfcondError(
                "a site ran outside a call of the model, as under gradient checkpointing, so its rows are "
                "unknown; use one condition for all rows and positions"
            )
        return self._slots
