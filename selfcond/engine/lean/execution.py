"""Runs lean blocks: `LeanBlock` launches one block's kernels, and `LeanBlocks` patches them into a model."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from selfcond.engine.lean.planning import LeanPlan, as_returned
from selfcond.engine.lean.trace import find_angles
from selfcond.engine.lean.wiring import NormLayer, Sites, Wiring
from selfcond.engine.step import Step
from selfcond.engine.weights import Linears, merged_weight
from selfcond.model.patching import patch
from selfcond.model.private_api import own_parameters
from selfcond_kernels.activation import activate
from selfcond_kernels.attention import rotate_append
from selfcond_kernels.linear import merged_linear
from selfcond_kernels.norm import add_norm
from selfcond_kernels.overwrite import Forced
from selfcond_kernels.threads import Tape

# A hook sees the output [tokens, units] of merged sites, and may return an overwrite for the next kernel.
OutputHook = Callable[[Tensor, Step], Forced | None]
NormArguments = tuple[Tensor | None, Tensor | None, float, bool]  # weight, bias, eps and centred
NO_NORM: NormArguments = (None, None, 0.0, False)
Buffers = Callable[[str, int], Tensor]  # (name, width) -> [tokens, width], the same for every block


class LeanBlock:
    """One block as 10 kernel launches on a GPU, whatever is forced. Each writes to a fixed buffer."""

    def __init__(self, wiring: Wiring, linears: Linears) -> None:
        self.wiring = w = wiring
        self.groups = w.qkv, w.projection, w.ups, w.down
        self.hooks: tuple[OutputHook | None, ...] = (None,) * len(self.groups)
        self._matmuls = [_matmul(sites, linears) for sites in self.groups]
        self._widths = [sum(site.width for site in sites) for sites in self.groups]
        self._first, self._second = _norm(w.first_norm), _norm(w.second_norm)
        self._after_attention, self._after_mlp = (
            _norm(n) if n else None for n in (w.attention_norm, w.mlp_norm)
        )
        q, k, _ = w.heads
        self._rotary: dict[str, Any] = {"interleaved": bool(w.rotation and w.rotation.interleaved)}
        if q.norm and k.norm:
            self._rotary |= {"q_norm": _weight(q.norm), "k_norm": _weight(k.norm), "eps": q.norm.norm.eps}

    def run(self, x: Tensor, angles: tuple[Tensor, ...], step: Step, buffer: Buffers) -> None:
        """Update the hidden states x [tokens, width] in place."""
        w = self.wiring

        def linear(number: int, rows: Tensor) -> tuple[Tensor, Forced | None]:
            z = buffer(f"linear {number}", self._widths[number])
            self._matmuls[number](rows, out=z)
            return z, hook(z, step) if (hook := self.hooks[number]) else None

        def add(
            delta: Tensor, forced: Forced | None, own: NormArguments | None, then: NormArguments | None = None
        ) -> None:
            """Add delta to x. `own` normalizes delta first, and `then` normalizes the sum into `normed`."""
            if own:
                add_norm(delta, None, *own, delta, forced=forced)
            norm, out = then or NO_NORM, normed if then else None
            add_norm(x, delta, *norm, out, w.multiplier, forced=None if own else forced)

        normed = buffer("normed", x.shape[1])
        add_norm(x, None, *self._first, normed)
        z, forced = linear(0, normed)
        q, k, v = (heads.of(z) for heads in w.heads)
        keys, values = step.cache.of(w.layer, k, v)
        rotate_append(
            q,
            k,
            v,
            keys,
            values,
            step.places,
            *angles,
            pages=step.cache.pages,
            forced=forced,
            **self._rotary,
        )
        mixed = buffer("attended", w.projection[0].inputs)
        step.attend(w.layer, q, keys, values, out=mixed.view(*q.shape[:2], -1), **w.scoring._asdict())
        attended = linear(1, mixed)
        if w.is_parallel:
            if w.second_norm is not w.first_norm:
                add_norm(x, None, *self._second, normed)
            add(*attended, self._after_attention)
        else:
            add(*attended, self._after_attention, self._second)
        (u, forced), product = linear(2, normed), buffer("activated", w.down[0].inputs)
        activate(u[:, w.gate], w.activation, product, None if w.up is None else u[:, w.up], forced=forced)
        add(*linear(3, product), self._after_mlp)


class LeanBlocks:
    """A model's lean blocks. They run inside `running`; at other times the blocks run their own code."""

    def __init__(self, stack: ExitStack, plan: LeanPlan, linears: Linears) -> None:
        self.blocks: list[LeanBlock] = []
        self._copies_output: set[LeanBlock] = set()
        self._step: Step | None = None
        self._is_taped = False
        self._memory: dict[object, Tensor] = {}  # shared by the buffers of all steps
        self._hidden: Tensor | None = None  # the output of the last lean block
        self._angles: dict[object, tuple[Tensor, ...]] = {}  # the cos and sin that this pass has loaded
        with torch.no_grad():
            for module, (wiring, angles) in plan.wirings.items():
                self.blocks.append(block := LeanBlock(wiring, linears))
                if module in plan.lasts:
                    self._copies_output.add(block)
                patch(stack, module, "forward", partial(self._forward, block, angles, module.forward))

    def set_hooks(self, hook_for: Callable[[Sites], OutputHook | None]) -> None:
        """Set the hook of each merged output. A tape replays only a hook's kernels, not its Python code."""
        for block in self.blocks:
            block.hooks = tuple(map(hook_for, block.groups))

    @contextmanager
    def running(self, step: Step, is_taped: bool = False) -> Iterator[None]:
        """Run lean blocks for `step`. With `is_taped`, a CPU records their launches for replay."""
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
        hooks, tape = step.kept.get(block, (None, None))
        if hooks == block.hooks:
            tape.replay()
        else:
            with ExitStack() as stack:
                if self._is_taped:
                    stack.enter_context((tape := Tape()).recording())
                buffer = partial(self._buffer, step, hidden)
                block.run(buffer("hidden", hidden.shape[-1]), angles, step, buffer)
            if self._is_taped:
                step.kept[block] = block.hooks, tape
        assert self._hidden is not None
        # A hook further on may keep what it is given, and the buffer is soon written again.
        return as_returned(
            self._hidden.clone() if block in self._copies_output else self._hidden, block.wiring
        )

    def _load(self, step: Step, name: object, values: Tensor, hidden: Tensor) -> Tensor:
        """Copy values [rows or 1, length, width] into an fp32 buffer [tokens, width], and return it."""
        target = self._buffer(step, values.new_empty(0, dtype=torch.float32), name, values.shape[-1])
        target.view(*hidden.shape[:-1], -1).copy_(values)
        return target

    def _buffer(self, step: Step, like: Tensor, name: object, width: int) -> Tensor:
        if (key := (name, width)) not in step.kept:
            if key not in self._memory or len(self._memory[key]) < step.shape.tokens:
                self._memory[key] = like.new_empty(1 << (step.shape.tokens - 1).bit_length(), width)
            step.kept[key] = self._memory[key][: step.shape.tokens]  # This view keeps replaced memory alive.
        return step.kept[key]


def _matmul(sites: Sites, linears: Linears) -> Callable[..., object]:
    if sites[0].module in linears.of:
        layers = [linears.of[site.module] for site in sites]
        for layer in layers:  # A tape holds their addresses, and a parameter's `data` can be replaced.
            layer.weight, layer.bias = layer.weight.detach(), _floats(layer.bias)
        return partial(merged_linear, layers=layers)
    weight = merged_weight(sites).t()
    biases: list[Any] = [site.module.bias for site in sites]
    if all(bias is None for bias in biases):
        return partial(torch.mm, mat2=weight)
    filled = [weight.new_zeros(s.width) if b is None else b for s, b in zip(sites, biases, strict=True)]
    return partial(torch.addmm, torch.cat(filled), mat2=weight)


def _weight(layer: NormLayer) -> Tensor | None:
    weight = _floats(own_parameters(layer.module).get("weight"))
    return weight + layer.norm.offset if weight is not None and layer.norm.offset else weight


def _floats(values: Tensor | None) -> Tensor | None:
    return None if values is None else values.detach().float().contiguous()


def _norm(layer: NormLayer) -> NormArguments:
    return (
        _weight(layer),
        _floats(own_parameters(layer.module).get("bias")),
        layer.norm.eps,
        layer.norm.centred,
    )
