"""Several engines at once, which take turns step by step."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch

from selfcond.bench.timing import seconds
from selfcond.conditions.condition import Condition
from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.generation.engine import Engine
from selfcond.generation.opening import open_engine
from selfcond.generation.request import Request, Sampling

TOP_K = 10


class Loop(NamedTuple):
    """A way to run the decode loop."""

    model: torch.nn.Module
    rows: Sequence[Condition | None]
    backend: str | None = None


@dataclass
class Times:
    total: float = 0.0
    steps: list[float] = field(default_factory=list)  # those in which every row decodes


def twin(model: torch.nn.Module) -> torch.nn.Module:
    """Modules of its own over the same weights, since an engine has its model to itself."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())})


def run_loops(loops: Mapping[str, Loop], prompts: torch.Tensor, new: int) -> dict[str, Times]:
    """Each as `selfcond.generate` does it, from opening the engine to closing it, with no stop token.

    They take turns step by step: a machine's speed drifts by more over a whole text than conditions cost.
    """
    times = {name: Times() for name in loops}
    running: dict[str, tuple[Engine, list[Request]]] = {}

    def begin(name: str) -> None:
        running[name] = _begin(stacks[name], loops[name], prompts, new)

    with ExitStack() as everything:
        stacks = {name: everything.enter_context(ExitStack()) for name in loops}
        for name in loops:
            times[name].total += seconds(partial(begin, name))
        order = list(loops)
        while order := [name for name in order[::-1] if not running[name][0].idle]:
            for name in order:
                engine, requests = running[name]
                decoding = all(request.tokens and not request.finish for request in requests)
                times[name].total += (step := seconds(engine.step))
                times[name].steps += [step] * decoding
        for name in reversed(list(loops)):
            _check(*running[name])
            times[name].total += seconds(stacks[name].close)
    return times


def _begin(stack: ExitStack, loop: Loop, prompts: torch.Tensor, new: int) -> tuple[Engine, list[Request]]:
    batch, length = prompts.shape
    given = [condition for condition in loop.rows if condition is not None]
    engine = stack.enter_context(
        open_engine(
            loop.model,
            max_rows=batch,
            longest=length + new,
            steps=new,
            conditions=given,
            backend=loop.backend,
        )
    )
    rows = enumerate(zip(prompts.tolist(), loop.rows, strict=True))
    requests = [Request(prompt, new, own, Sampling(top_k=TOP_K), seed) for seed, (prompt, own) in rows]
    for request in requests:
        engine.submit(request)
    return engine, requests


def _check(engine: Engine, requests: Sequence[Request]) -> None:
    if any(request.finish != "length" for request in requests):  # a row that ends early looks fast
        raise SelfcondError("the model's logits were not finite; try --dtype bf16 or fp32, or a smaller k")
    if (graphs := getattr(engine, "graphs", None)) and not graphs.usable:
        warnings.warn("the model waits for the host, so it ran without CUDA graphs", SelfcondWarning, 1)
