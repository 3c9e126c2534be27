"""Finding the blocks of a model that can be lean, and putting them in the place of its own."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from selfcond.conditions.bank import Bank, Tables
from selfcond.engine.attention import IMPLEMENTATION, MODEL_ERRORS, UnsupportedModel, use_attention
from selfcond.engine.lean.block import LeanBlock, OutputHook
from selfcond.engine.lean.trace import TOKENS, Tracer, Unrecognised, find_angles
from selfcond.engine.lean.wiring import Sites, Wiring, find_wiring, require
from selfcond.engine.step import Step
from selfcond.engine.weights import Linears
from selfcond.model.anatomy import embedding_weight
from selfcond.model.findings import is_unpatched, trace_foreign
from selfcond.model.patching import inference, patch
from selfcond.model.private_api import supports_attention_backend
from selfcond.model.sites import Layout
from selfcond_kernels.dispatch import FLOATS
from selfcond_kernels.linear import HAS_KERNEL
from selfcond_kernels.overwrite import Forced, overwrite_merged_
from selfcond_kernels.threads import Tape


class LeanPlan(NamedTuple):
    wirings: dict[nn.Module, tuple[Wiring, int]]  # with the number of the cos and sin that the block is given
    is_whole: bool  # whether every block that runs is among them
    lasts: Collection[nn.Module] = ()  # those whose result goes to the model's own code


def plan_blocks(model: PreTrainedModel, layout: Layout) -> LeanPlan:
    """For a model in eval mode that nothing has patched yet."""
    like = embedding_weight(model)
    has_kernels = (like.is_cuda and like.dtype in FLOATS) or (
        like.is_cpu and like.dtype == torch.float32 and HAS_KERNEL
    )
    if not has_kernels or not supports_attention_backend(model):
        return LeanPlan({}, False)
    tracer, wirings = Tracer(list(layout.sites.values())), {}
    ran, angles, returned = list[nn.Module](), list[Any](), list[Tensor]()

    def examine(block: nn.Module, forward: Any, is_own: bool, *args: Any, **kwargs: Any) -> Any:
        ran.append(block)
        alike = all((p.dtype, p.device) == (like.dtype, like.device) for p in block.parameters())
        with suppress(Unrecognised, UnsupportedModel, *MODEL_ERRORS):
            require(is_own and alike and args[0].shape[:-1] == (1, TOKENS))
            with trace_foreign() as patches:  # they may act only on texts longer than the trace
                trace = tracer.trace(block, forward, args, kwargs)
            require(not patches)
            wiring = find_wiring(trace)
            angles.append(next(iter(find_angles([*args, *kwargs.values()])), None))
            wirings[block] = wiring, [id(cos) for cos in angles].index(id(angles[-1]))
            # Lean blocks share one buffer. NaN shows a model that comes back to an earlier block's result.
            returned.append(args[0].clone())
            for earlier in returned[-2:-1]:
                earlier.fill_(torch.nan)
            return _as_returned(returned[-1], wiring)
        return forward(*args, **kwargs | {"selfcond_step": _attend_to_nothing})

    with ExitStack() as stack, inference(model):
        use_attention(stack, model, IMPLEMENTATION)
        for blocks in (child for trunk in layout.trunks for child in trunk.children()):
            for block in blocks if isinstance(blocks, nn.ModuleList) else ():
                patch(stack, block, "forward", partial(examine, block, block.forward, is_unpatched(block)))
        ids = torch.arange(TOKENS, device=like.device)[None]
        try:  # positions far enough apart that the slowest rotation shows
            hidden = model.base_model(input_ids=ids, position_ids=ids * 7, use_cache=False)[0]
        except (UnsupportedModel, *MODEL_ERRORS):
            return LeanPlan({}, False)
    lasts = {block for block, after in pairwise([*ran, model]) if after not in wirings}
    return LeanPlan({}, False) if hidden.isnan().any() else LeanPlan(wirings, len(wirings) == len(ran), lasts)


def _attend_to_nothing(layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: object) -> Tensor:
    return v.new_zeros(*q.shape[:2], v.shape[2])


def _as_returned(hidden: Tensor, wiring: Wiring) -> Any:
    return (hidden, *[None] * (wiring.tuple_length - 1)) if wiring.tuple_length else hidden


class LeanBlocks:
    """While `running` a step, the planned blocks are lean; at other times they run their own code."""

    def __init__(self, stack: ExitStack, plan: LeanPlan, linears: Linears) -> None:
        self.blocks: list[LeanBlock] = []
        self._lasts: set[LeanBlock] = set()
        self._step: Step | None = None
        self._is_taped = False
        self._memory: dict[object, Tensor] = {}  # which the buffers of all steps share
        self._hidden: Tensor | None = None  # as the last lean block returned it
        self._angles: dict[object, tuple[Tensor, ...]] = {}  # that this pass has loaded
        with torch.no_grad():
            for module, (wiring, angles) in plan.wirings.items():
                self.blocks.append(block := LeanBlock(wiring, linears))
                if module in plan.lasts:
                    self._lasts.add(block)
                patch(stack, module, "forward", partial(self._forward, block, angles, module.forward))

    def tap(self, tap_for: Callable[[Sites], OutputHook | None]) -> None:
        """Show merged outputs to their taps from now on. On a tape, only a tap's kernels are run again."""
        for block in self.blocks:
            block.taps = tuple(map(tap_for, block.groups))

    @contextmanager
    def running(self, step: Step, is_taped: bool = False) -> Iterator[None]:
        """With `is_taped`, a CPU records each block's launches, to replay when the step comes again."""
        self._step, self._is_taped, self._hidden, self._angles = step, is_taped, None, {}
        try:
            yield
        finally:
            self._step = None

    def _forward(
        self, block: LeanBlock, number: int, own: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if (step := self._step) is None:
            return own(*args, **kwargs)
        hidden, angles = args[0], tuple[Tensor, ...]()
        if hidden is not self._hidden:
            self._hidden = (
                self._buffer(step, hidden, "hidden", hidden.shape[-1]).view_as(hidden).copy_(hidden)
            )
        if rotation := block.wiring.rotation:
            key = number, rotation.columns.stop, rotation.columns.step
            if key not in self._angles:
                given = [part[..., rotation.columns] for part in find_angles([*args, *kwargs.values()])]
                self._angles[key] = tuple(self._load(step, (key, i), given[i], hidden) for i in range(2))
            angles = self._angles[key]
        taps, tape = step.kept.get(block, (None, None))
        if taps == block.taps:
            tape.replay()
        else:
            with ExitStack() as stack:
                if self._is_taped:
                    stack.enter_context((tape := Tape()).recording())
                buffer = partial(self._buffer, step, hidden)
                block.run(buffer("hidden", hidden.shape[-1]), angles, step, buffer)
            if self._is_taped:
                step.kept[block] = block.taps, tape
        assert self._hidden is not None
        # A hook further on may keep what it is given, and the buffer is soon written again.
        return _as_returned(self._hidden.clone() if block in self._lasts else self._hidden, block.wiring)

    def _load(self, step: Step, name: object, values: Tensor, hidden: Tensor) -> Tensor:
        """fp32 [tokens, width] from values [rows or 1, length, width]."""
        target = self._buffer(step, values.new_empty(0, dtype=torch.float32), name, values.shape[-1])
        target.view(*hidden.shape[:-1], -1).copy_(values)
        return target

    def _buffer(self, step: Step, like: Tensor, name: object, width: int) -> Tensor:
        if (key := (name, width)) not in step.kept:
            if key not in self._memory or len(self._memory[key]) < step.shape.tokens:
                self._memory[key] = like.new_empty(1 << (step.shape.tokens - 1).bit_length(), width)
            step.kept[key] = self._memory[key][: step.shape.tokens]  # it keeps outgrown memory alive
        return step.kept[key]


class LeanForcing:
    """Unless `is_fused`, each merged output that is forced takes a launch of its own."""

    def __init__(self, bank: Bank, lean: LeanBlocks, is_fused: bool) -> None:
        self._bank, self._lean, self._is_fused = bank, lean, is_fused
        self._numbers = {site.name: number for number, site in enumerate(bank.sites)}
        self.sites = {self._numbers[s.name] for block in lean.blocks for sites in block.groups for s in sites}
        self._forced: set[int] = set()
        self._version = bank.version
        self._taps: dict[
            str, OutputHook
        ] = {}  # by their first site; a block that keeps its taps keeps its tape

    def refresh(self, forced: set[int]) -> None:
        """An output that holds none of the `forced` sites gets no tap."""
        if self._version != self._bank.version:
            self._version, self._taps = self._bank.version, {}
        elif forced == self._forced:
            return
        self._forced = set(forced)
        self._lean.tap(self._tap_for)

    def _tap_for(self, sites: Sites) -> OutputHook | None:
        if not any(self._numbers[site.name] in self._forced for site in sites):
            return None
        if (name := sites[0].name) not in self._taps:
            parts, column = [], 0
            for site in sites:
                parts.append((self._numbers[site.name], 0, site.width, column))
                column += site.width
            device = next(sites[0].module.parameters()).device
            placed = torch.tensor(parts, dtype=torch.int32).to(device, non_blocking=True)
            self._taps[name] = partial(self._force, self._bank.on(device), placed)
        return self._taps[name]

    def _force(self, tables: Tables, parts: Tensor, z: Tensor, step: Step) -> Forced | None:
        forced = Forced(z, step.slots, tables.spans, parts, tables.units, tables.scale, tables.shift)
        if self._is_fused:
            return forced
        overwrite_merged_(*forced)
        return None
