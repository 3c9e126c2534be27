"""`conditioned`, which applies conditions to transformers' own `model(...)` and `model.generate` calls."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers import Cache, PreTrainedModel

from selfcond.conditions.bank import Capacity
from selfcond.conditions.condition import Conditions
from selfcond.conditions.forcing import Forcing
from selfcond.conditions.rows import CallRows, ReplyStart
from selfcond.conditions.threads import Threads, is_second_run, on_backward, will_run_again
from selfcond.errors import SelfcondError
from selfcond.model.anatomy import Tokenizer, unwrap
from selfcond.model.patching import claimed, wrap_method
from selfcond.model.private_api import CHECKPOINT_ATTRIBUTE, uncompiled
from selfcond.model.tokens import reply_openings, tokenizer_of


@contextmanager
def conditioned(
    model: torch.nn.Module,
    conditions: Conditions,
    *,
    reply_start: ReplyStart = None,
    tokenizer: Tokenizer | None = None,
    backend: str | None = None,
    capacity: Capacity | None = None,
) -> Iterator["Conditioning"]:
    """Force conditions on this thread's `model(...)` and `model.generate` calls until the block ends.

    The model is then exactly as before. The yielded object has `update`, `start_reply` and `bind`.

    Beams and repeated samples get their prompt's condition, and masked padding is not forced. Your own hooks
    see the forced values. A cache that you pass in keeps the condition that it was computed under. Call
    `backward` before you change the condition.

    A row is a chat if it has the tokens with which the chat template opens a reply. In a `model(...)` call,
    the first of these rules that applies says where the reply starts. Any other call is refused if its
    positions depend on that.

    1. The reply starts at `reply_start`, which counts padding and cached tokens.
    2. It starts at the first label that is not -100, or after the template in a chat that is labelled whole.
    3. A call that continues a cache belongs wholly to the reply.
    4. With `use_cache=True`, an empty cache or `logits_to_keep=1`, the reply starts after the last token.
    5. In a chat, it starts after the template's last opening of a reply.

    Args:
        model: A causal language model, which may be compiled or have an adapter.
        conditions: One for every batch row, or a list with one (or None) for each row.
        reply_start: For `model(...)` calls, where positions depend on it: the index of the first token after
            the prompt, for all rows or for each, or "end" if the calls are all prompt.
        tokenizer: Its chat template tells which token ids are a chat. By default, the model's own.
        backend: How the overwrite runs. The default, "auto", is here the same as "sparse", a write after the
            site's matmul. "fused" is a Triton matmul that does both, and is often slower.
        capacity: Room to reserve, so that `update` needs no recompile.

    Example:
        with selfcond.conditioned(model, experts.top(50)):
            ids = model.generate(**tokenizer("Once upon a time", return_tensors="pt"))
    """
    inner = unwrap(model)
    with claimed(inner, "conditioned"), ExitStack() as stack:
        openings = reply_openings(tokenizer_of(inner) if tokenizer is None else tokenizer)
        live = Conditioning(stack, inner, conditions, backend, capacity, openings)
        live.start_reply(reply_start)
        for owner in dict.fromkeys([inner, uncompiled(model)]):  # PEFT's wrapper has a `generate` of its own.
            if hasattr(type(owner), "generate"):
                live.threads.follow_generate(stack, owner)
        yield live


class Conditioning:
    """Follows the calls of a model, and tells its sites which condition each token gets."""

    def __init__(
        self,
        stack: ExitStack,
        model: PreTrainedModel,
        conditions: Conditions,
        backend: str | None,
        capacity: Capacity | None,
        openings: Sequence[Sequence[int]] = (),
    ) -> None:
        self._model, self._backend = model, backend
        self._rows = CallRows(model, conditions, capacity, openings)
        self.threads = Threads()
        self._call = self.threads.call
        self._has_checkpoint = False  # Whether a checkpoint that the caller made has run with conditions.
        # The sites get their own stack, so that those which `update` patches later also stay patched while
        # `Threads.end` waits for running calls.
        self._forcing = Forcing(stack.enter_context(ExitStack()), self._rows.bank, self._slots_for, backend)
        self.update(conditions)
        checker = self._rows.bank.checker
        forcible = {checker.layout.sites[name].module for name in checker.forcible}
        for trunk in checker.layout.trunks:
            # A vision tower is skipped, since its batch holds images and not rows.
            if not forcible.isdisjoint(trunk.modules()):
                wrap_method(
                    stack, trunk, "forward", partial(self._blocks, _names(trunk)), keep_signature=True
                )
        wrap_method(stack, model, "forward", partial(self._forward, _names(model)), keep_signature=True)
        if hasattr(model, "generate"):
            wrap_method(stack, model, "generate", self._generate, keep_signature=True)
        stack.callback(self.threads.end)

    def update(self, conditions: Conditions) -> None:
        """Change the conditions. A list keeps its length; a single condition then goes to every row."""
        if self.threads.ended:
            raise SelfcondError("this `conditioned` block has ended; start another block")
        self._rows.update(conditions)
        self._forcing.refresh()

    def start_reply(self, reply_start: ReplyStart) -> None:
        """Change `reply_start`, as for the next batch."""
        self._rows.start_reply(reply_start)

    def bind(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `function` so that its calls of the model are steered in whichever thread it runs."""
        return self.threads.bind(function)

    def _generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Learn the prompts' number and length, before beams and samples multiply the rows."""
        call = self._call
        if not call.steered:
            self.threads.check_plain(kwargs)
            return generate(*args, **kwargs)
        given = (*args[:1], *(kwargs.get(name) for name in ("inputs_embeds", "inputs", "input_ids")))
        prompts = [tensor for tensor in given if isinstance(tensor, Tensor)]
        rows, length = prompts[0].shape[:2] if prompts else (1, 1)
        self._rows.check(rows)
        if isinstance(mask := kwargs.get("attention_mask"), Tensor):  # The mask also covers a cached prefix.
            length = max(length, mask.shape[-1])
        chat_ends = self._rows.chat_ends(prompts[-1] if prompts else None)
        before, call.prompt = call.prompt, (torch.tensor(length, device=self._rows.device), chat_ends)
        try:
            return generate(*args, **kwargs)
        finally:
            call.prompt, call.fed = before, None

    def _forward(self, names: tuple[str, ...], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Note what only the whole model is told: the labels, and which logits are wanted."""
        given = dict(zip(names, args, strict=False)) | kwargs
        kept = given.get("logits_to_keep")
        decodes = given.get("use_cache") or any(isinstance(value, Cache) for value in given.values())
        may_score = not (decodes or (isinstance(kept, int) and kept == 1))
        self._call.outer = given.get("input_ids"), given.get("labels"), may_score
        try:
            output = forward(*args, **kwargs)
        finally:
            self._call.outer = None
        if self._call.steered and not is_compiling() and will_run_again():
            self._guard_backward(output)
        return output

    def _blocks(self, names: tuple[str, ...], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given, call = dict(zip(names, args, strict=False)) | kwargs, self._call
        tokens = given.get("input_ids")
        tokens = given.get("inputs_embeds") if tokens is None else tokens
        if tokens is None or not call.steered or self._repeats_plain_call():
            return forward(*args, **kwargs)
        before, call.slots = call.slots, self._rows.token_slots(tokens.shape[0], tokens.shape[1], given, call)
        try:
            if is_compiling() or not (torch.is_grad_enabled() or will_run_again()):
                return forward(*args, **kwargs)
            # The patch is for this call only, since checkpointing may be turned on at any time.
            with ExitStack() as stack:
                for module in self._model.modules():
                    if CHECKPOINT_ATTRIBUTE in vars(module):
                        wrap_method(stack, module, CHECKPOINT_ATTRIBUTE, self._checkpoint)
                call.unrecorded = False
                output = forward(*args, **kwargs)
            if will_run_again() or (
                call.unrecorded and not any(map(_is_checkpointed, self._model.modules()))
            ):
                self._guard_backward(output)
            return output
        finally:
            call.slots = before

    def _repeats_plain_call(self) -> bool:
        """Whether this is the backward pass of a caller's checkpoint from before the block."""
        return not (is_compiling() or self._has_checkpoint) and is_second_run()

    def _guard_backward(self, output: Any) -> None:
        """Refuse a backward pass in which the caller's own checkpoint would run again unconditioned."""
        held, self._has_checkpoint = self._rows.held, True

        def check(gradient: object) -> None:
            # A GPU's backward pass has a thread of its own, which is not steered.
            if self.threads.ended or self._rows.held is not held or not self._call.steered:
                raise SelfcondError(
                    "checkpointed blocks would run again without their condition; use transformers' own "
                    "checkpointing, or on a CPU call backward inside the `conditioned` block, before `update`"
                )

        on_backward(output, check)

    def _checkpoint(self, checkpoint: Callable[..., Any], block: Any, *args: Any, **kwargs: Any) -> Any:
        """Keep the slots for `block`, which the backward pass runs again, perhaps in another thread."""
        slots, held, call = self._call.slots, self._rows.held, self._call

        def replay(*args: Any, **kwargs: Any) -> Any:
            if self._rows.held is not held:
                raise SelfcondError(
                    "the conditions changed between a forward pass and its backward pass, which gradient "
                    "checkpointing cannot follow; call backward before `update`"
                )
            with ExitStack() as stack:
                if self.threads.ended and call.slots is None:
                    stack.enter_context(claimed(self._model, "the backward pass of an earlier block"))
                    Forcing(stack, self._rows.bank, self._slots_for, self._backend).refresh()
                stack.callback(setattr, call, "slots", call.slots)
                call.slots = slots
                return block(*args, **kwargs)

        return checkpoint(block if slots is None else replay, *args, **kwargs)

    def _slots_for(self, z: Tensor) -> Tensor | None:
        slots, tokens = self._call.slots, z.numel() // z.shape[-1]
        if slots is None:
            return self._slots_outside(tokens)
        if not is_compiling() and (not torch.is_grad_enabled() or will_run_again()):
            self._call.unrecorded = True
        if tokens == slots.numel():
            return slots.view(-1)
        kept, rest = divmod(tokens, len(slots))
        if not rest and 0 < kept < slots.shape[1] and (z.ndim == 2 or z.shape[0] == len(slots)):
            # Layers that write no keys and values may run only on the last tokens, whose logits are wanted.
            return slots[:, -kept:].contiguous().view(-1)
        raise SelfcondError(
            f"a forced site gave {tokens:,} outputs for {slots.numel():,} tokens; leave that site out"
        )

    def _slots_outside(self, tokens: int) -> Tensor | None:
        """Return the slots for a site that runs outside a steered call of the model."""
        # Under transformers' checkpointing, this is the backward pass of a call that was not steered.
        if not self._call.steered or any(map(_is_checkpointed, self._model.modules())):
            return None
        if self._repeats_plain_call():
            return None
        if not is_compiling() and will_run_again():
            self._has_checkpoint = True
        if self._rows.count is None and not self._rows.by_position:
            return self._rows.slots.expand(tokens).contiguous()
        raise SelfcondError(
            "a site ran outside a call of the model, so its rows are unknown; call the model, or use one "
            'condition with positions="all"'
        )


def _is_checkpointed(module: torch.nn.Module) -> bool:
    return module.training and getattr(module, "gradient_checkpointing", False)


def _names(module: torch.nn.Module) -> tuple[str, ...]:
    return tuple(inspect.signature(type(module).forward).parameters)[1:]
