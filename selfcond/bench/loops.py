"""Several engines at once, which take turns."""

import copy
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch

from selfcond.bench.timing import seconds, wait_for_device
from selfcond.conditions.condition import Condition
from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.generation.engine import Engine
from selfcond.generation.graphs import Graphs
from selfcond.generation.opening import open_engine
from selfcond.generation.request import Request, Sampling

TOP_K = 10
STEPS_AHEAD = 8  # in one turn of an engine that queues its passes early; any other takes one


class Loop(NamedTuple):
    """A way to run the decode loop."""

    model: torch.nn.Module
    rows: Sequence[Condition | None]
    backend: str | None = None


@dataclass
class Times:
    """Seconds of one run. `setup` is for opening and closing the engine and for capturing CUDA graphs."""

    running: float = 0.0
    steps: list[float] = field(default_factory=list)  # those in which every row decodes
    setup: float = 0.0

    @property
    def total(self) -> float:
        return self.setup + self.running


def twin(model: torch.nn.Module) -> torch.nn.Module:
    """Modules of its own over the same weights, since an engine has its model to itself."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())})


def run_loops(loops: Mapping[str, Loop], prompts: torch.Tensor, new: int) -> dict[str, Times]:
    """Run each as `selfcond.generate` does, from opening the engine to closing it, with no stop token.

    The engines take turns, because a machine's speed drifts by more over a whole text than conditions cost.
    """
    times = {name: Times() for name in loops}
    running: dict[str, tuple[Engine, list[Request]]] = {}

    def begin(name: str) -> None:
        running[name] = _begin(stacks[name], loops[name], prompts, new)

    with ExitStack() as everything:
        stacks = {name: everything.enter_context(ExitStack()) for name in loops}
        for name in loops:
            times[name].setup += seconds(partial(begin, name))
        order = list(loops)
        while order := [name for name in order[::-1] if not running[name][0].idle]:
            for name in order:
                _take_turn(*running[name], times[name])
        for name in reversed(list(loops)):
            _check(*running[name])
            times[name].setup += seconds(stacks[name].close)
    return times


def _take_turn(engine: Engine, requests: Sequence[Request], times: Times) -> None:
    """Step an engine as a caller would, and wait for the device only when its turn is over.

    An engine with CUDA graphs queues each pass a step early. The first step of a turn finds its pass done, so
    it does not count as a decode step, and the wait at the end pays for that pass.
    """
    graphs = _graphs(engine)
    for number in range(STEPS_AHEAD if graphs else 1):
        if engine.idle:
            break
        is_decoding = all(request.tokens and not request.finish for request in requests)
        captures, start = graphs and graphs.captures, time.perf_counter()
        engine.step()
        taken = time.perf_counter() - start
        if graphs and graphs.captures != captures:
            times.setup += taken
            break
        times.running += taken
        if is_decoding and (number or not graphs):
            times.steps.append(taken)
    start = time.perf_counter()
    wait_for_device()
    times.running += time.perf_counter() - start


def _graphs(engine: Engine) -> Graphs | None:
    graphs = getattr(engine, "graphs", None)
    return graphs if graphs and graphs.usable else None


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
    if _graphs(engine):  # a step of one token for each row captures the graph that decoding will replay
        list(engine.run([Request([0], 1, condition) for condition in loop.rows]))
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
