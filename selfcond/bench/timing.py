"""Times our decode loop, and as its baseline transformers' `generate` with forward hooks."""

import copy
import platform
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from selfcond.conditions.condition import Condition
from selfcond.engine.base import Engine
from selfcond.engine.forward import Graphs
from selfcond.engine.opening import open_engine
from selfcond.engine.request import Request
from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.io.printing import counted
from selfcond.sampling import Sampling

TOP_K = 10
STEPS_AHEAD = 8  # the steps in one turn of an engine that queues passes early; other engines take one

Hooks = dict[str, Callable[..., None]]


def wait_for_device() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def seconds(work: Callable[[], object]) -> float:
    """Return the wall time of one call, including its work on the device."""
    wait_for_device()
    start = time.perf_counter()
    work()
    wait_for_device()
    return time.perf_counter() - start


def machine(device: torch.device | str) -> str:
    if torch.device(device).type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return f"{cpu}, {counted(torch.get_num_threads(), 'thread')}, torch {torch.__version__}"


class Variant(NamedTuple):
    """One setup of the decode loop to time: a model, each row's condition and a backend."""

    model: torch.nn.Module
    rows: Sequence[Condition | None]
    backend: str | None = None


@dataclass
class Times:
    """The seconds of one run. `setup` covers opening and closing the engine and capturing CUDA graphs."""

    running: float = 0.0
    steps: list[float] = field(default_factory=list)  # the steps in which every row decodes
    setup: float = 0.0

    @property
    def total(self) -> float:
        return self.setup + self.running


def twin(model: torch.nn.Module) -> torch.nn.Module:
    """Copy a model's modules but share its weights, because each engine needs a model to itself."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())})


def run_loops(
    loops: Mapping[str, Variant], prompts: torch.Tensor, new: int, warm_up: bool = False
) -> dict[str, Times]:
    """Time each variant as `selfcond.generate` runs it, from opening its engine to closing it.

    No row stops early. The engines take turns, because a machine's speed drifts by more over a whole text
    than conditions cost. A run with `warm_up` also packs a CPU's weights, which would otherwise happen in
    whichever later run brought the number of steps high enough.
    """
    times = {name: Times() for name in loops}
    running: dict[str, tuple[Engine, list[Request]]] = {}

    def begin(name: str) -> None:
        running[name] = _begin(stacks[name], loops[name], prompts, new, warm_up)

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


def _begin(
    stack: ExitStack, loop: Variant, prompts: torch.Tensor, new: int, warm_up: bool
) -> tuple[Engine, list[Request]]:
    batch, length = prompts.shape
    given = [condition for condition in loop.rows if condition is not None]
    engine = stack.enter_context(
        open_engine(
            loop.model,
            max_rows=batch,
            longest=length + new,
            steps=0 if warm_up else new,
            conditions=given,
            backend=loop.backend,
        )
    )
    if _graphs(engine):  # A step of one token for each row captures the graph that decoding will replay.
        list(engine.run([Request([0], 1, condition) for condition in loop.rows]))
    rows = enumerate(zip(prompts.tolist(), loop.rows, strict=True))
    requests = [Request(prompt, new, own, Sampling(top_k=TOP_K), seed) for seed, (prompt, own) in rows]
    for request in requests:
        engine.submit(request)
    return engine, requests


def _check(engine: Engine, requests: Sequence[Request]) -> None:
    if any(request.finish != "length" for request in requests):  # A row that ends early would look fast.
        raise SelfcondError("the model's logits were not finite; try --dtype bf16 or fp32, or a smaller k")
    if (graphs := getattr(engine, "graphs", None)) and not graphs.usable:
        warnings.warn(
            "the model makes the CPU wait for the GPU in each step, so it ran without CUDA graphs",
            SelfcondWarning,
            1,
        )


def make_hooks(model: Any, rows: Sequence[Condition]) -> Hooks:
    """Return a hook for each site that does one indexed write. All rows must force the same positions."""
    entries = defaultdict(list)
    for row, condition in enumerate(rows):
        for layer, units, scale, shift in condition.by_site():
            entries[layer].append((np.full(len(units), row), units.astype(np.int64), scale, shift))
    first = -1 if rows[0].positions == "reply" else 0
    return {layer: _hook(model, layer, parts, len(rows), first) for layer, parts in entries.items()}


def _hook(model: Any, layer: str, parts: list[Any], batch: int, first: int) -> Callable[..., None]:
    device = next(model.get_submodule(layer).parameters()).device
    device = model.device if device.type == "meta" else device  # offloaded
    row, unit, scale, shift = (
        torch.from_numpy(np.concatenate(p)).to(device) for p in zip(*parts, strict=True)
    )
    scale, shift = (values.to(model.dtype)[:, None] for values in (scale, shift))
    blends = bool(scale.any())

    def write(module: Any, inputs: Any, output: Tensor) -> None:
        z = output.view(batch, -1, output.shape[-1])[:, first:]  # Some models flatten rows and tokens.
        z[row, :, unit] = z[row, :, unit] * scale + shift if blends else shift

    return write


@torch.inference_mode()
def run_transformers(model: Any, prompts: Tensor, new: int, hooks: Hooks, top_k: int = TOP_K) -> Tensor:
    """Sample exactly `new` tokens with transformers' own `generate`, under the forward hooks."""
    with ExitStack() as stack:
        for layer, hook in hooks.items():
            stack.enter_context(model.get_submodule(layer).register_forward_hook(hook))
        return model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=new,
            min_new_tokens=new,
            do_sample=True,
            num_beams=1,
            top_k=top_k,
            top_p=1.0,
            temperature=1.0,
            pad_token_id=0,
        )
