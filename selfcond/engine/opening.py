"""`open_engine`: setting a model up for generation, and restoring it afterwards."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from selfcond.conditions.bank import Bank, Capacity
from selfcond.conditions.condition import Condition
from selfcond.engine.attention import UnsupportedModel, use_our_attention
from selfcond.engine.base import Engine
from selfcond.engine.forward import Forward, warn_of_no_graphs
from selfcond.engine.loop import DecodeLoop
from selfcond.engine.own_cache import OwnCacheEngine
from selfcond.engine.pages import Pages, tokens_that_fit
from selfcond.engine.runner import Runner
from selfcond.engine.support import examine, find_batching
from selfcond.engine.weights import PASSES_TO_REPAY
from selfcond.errors import SelfcondWarning, check_whole
from selfcond.model.anatomy import input_device, longest_text, unwrap
from selfcond_kernels.attention import PAGE

MAX_ROWS = {"cpu": 64, "cuda": 256}


def default_rows(model: torch.nn.Module) -> int:
    return MAX_ROWS.get(input_device(unwrap(model)).type, MAX_ROWS["cpu"])


@contextmanager
def open_engine(
    model: torch.nn.Module,
    *,
    max_rows: int | None = None,
    cache_tokens: int | None = None,
    longest: int | None = None,
    steps: int = 0,
    conditions: Iterable[Condition] = (),
    capacity: Capacity | None = None,
    backend: str | None = None,
    weights: str = "exact",
    cuda_graphs: bool = True,
) -> Iterator[Engine]:
    """An engine that has the model to itself until the block ends.

    Args:
        model: A causal language model. Leave it as it is while the engine is open.
        max_rows: The batch size; by default 64 on a CPU and 256 on CUDA.
        cache_tokens: The key/value budget of all rows together; it is lowered to what memory allows.
        longest: A promise that no row has more tokens.
        steps: How many are expected, or 0 for no end. Enough of them repay packing a CPU model's weights.
        conditions: Their sites are made ready now, so that CUDA graphs are not captured again for them.
        capacity: Likewise, for conditions that are not known yet.
        backend: How the overwrite runs: "auto" (the default), "sparse" or "fused"; see docs/conditions.md.
        weights: "int8" runs a CPU model on rounded copies of its weights.
        cuda_graphs: Whether to replay steps on a GPU.

    Example:
        with selfcond.open_engine(model, max_rows=32) as engine:
            for request in engine.run([selfcond.Request(tokenizer.encode("Once"), 20)]):
                print(tokenizer.decode(request.tokens))
    """
    inner = unwrap(model)
    max_rows = default_rows(inner) if max_rows is None else max_rows
    check_whole("max_rows", max_rows, 1)
    if cache_tokens is not None:
        check_whole("cache_tokens", cache_tokens, 1)
    if longest is not None:
        check_whole("longest", longest, 1)
    # Outside lean blocks, "fused" replaces a forced site's forward, which it must find as it was.
    fast_linears, on_cuda = backend != "fused", input_device(inner).type == "cuda"
    is_lean = backend in (None, "auto", "sparse") or (backend == "fused" and on_cuda)
    with Runner(inner, "generate", fast_linears=fast_linears, lean=is_lean, weights=weights) as runner:
        bank = Bank(inner, max_rows, capacity, runner.layout)
        bank.declare(conditions)
        runner.linears.expect(steps or PASSES_TO_REPAY)
        try:
            needs = examine(runner)
        except UnsupportedModel as reason:
            message = f"{type(inner).__name__} steps as the slower model.generate does, because {reason}"
            warnings.warn(message, SelfcondWarning, stacklevel=3)
            needs = None
        if needs is None:
            yield OwnCacheEngine(runner, bank, max_rows, find_batching(runner, max_rows, longest), backend)
            return
        runner.gate.owner = None  # our attention serves no plain call, in any thread
        use_our_attention(runner.stack, inner, runner.attending)
        longest = longest or longest_text(inner)
        tokens = cache_tokens or max_rows * (longest + PAGE)
        tokens = max(1, min(tokens, tokens_that_fit(needs.bytes_per_token) - 2 * PAGE, 2**30))
        pages = Pages(tokens, max_rows, longest, runner.device)
        cache = runner.new_cache((pages.count + 1) * PAGE)
        cache.pages = pages.table
        runner.stack.callback(cache.layers.clear)
        cuda_graphs &= runner.device.type == "cuda"
        if cuda_graphs and len({weight.device for weight in inner.parameters()}) > 1:
            warn_of_no_graphs("the model lies on several devices")
            cuda_graphs = False
        forward = Forward(inner, cache, runner.lean)
        yield DecodeLoop(runner, forward, bank, pages, max_rows, min(tokens, longest), backend, cuda_graphs)
