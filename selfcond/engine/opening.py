"""`open_engine` checks which engine can run a model, sets the model up for it, and restores it afterwards."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from selfcond.conditions.bank import Bank, Capacity
from selfcond.conditions.condition import Condition
from selfcond.engine.attention import MODEL_ERRORS, UnsupportedModel, use_our_attention
from selfcond.engine.base import Engine
from selfcond.engine.forward import Forward, warn_of_no_graphs
from selfcond.engine.loop import DecodeLoop
from selfcond.engine.own_cache import OwnCacheEngine, find_batching
from selfcond.engine.pages import Pages, tokens_that_fit
from selfcond.engine.runner import SWAP_TOLERANCE, TRIAL_LENGTH, Runner, logit_distance, trial_tokens
from selfcond.engine.step import Chunk
from selfcond.engine.weights import PASSES_BEFORE_PACKING
from selfcond.errors import SelfcondWarning, check_whole
from selfcond.model.anatomy import embedding_weight, input_device, longest_text, unwrap
from selfcond.model.patching import inference
from selfcond_kernels.attention import PAGE

MAX_ROWS = {"cpu": 64, "cuda": 256}
UNPACKABLE = "its logits change when several texts are packed into one pass"


def batch_size(model: torch.nn.Module, max_rows: int | None) -> int:
    """Check and return `max_rows`. If it is None, return the default for the model's device."""
    if max_rows is None:
        return MAX_ROWS.get(input_device(unwrap(model)).type, MAX_ROWS["cpu"])
    check_whole("max_rows", max_rows, 1)
    return max_rows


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
    """Open an engine that has the model to itself until the `with` block ends.

    Args:
        model: A causal language model. Leave it as it is while the engine is open.
        max_rows: The batch size; by default 64 on a CPU and 256 on CUDA.
        cache_tokens: How many tokens the key/value cache holds in all; it is lowered to what memory allows.
        longest: The most tokens that any row will have.
        steps: How many steps are expected, or 0 for no limit. A CPU packs the weights if there are enough.
        conditions: Their sites are prepared now, so that CUDA graphs are not captured again for them.
        capacity: Room to prepare for conditions that are not known yet.
        backend: How the overwrite runs: "auto" (the default), "sparse" or "fused"; see docs/generation.md.
        weights: "int8" runs a CPU model on quantized copies of its weights.
        cuda_graphs: Whether to replay steps from CUDA graphs on a GPU.

    Example:
        with selfcond.open_engine(model, max_rows=32) as engine:
            for request in engine.run([selfcond.Request(tokenizer.encode("Once"), 20)]):
                print(tokenizer.decode(request.tokens))
    """
    inner = unwrap(model)
    max_rows = batch_size(inner, max_rows)
    if cache_tokens is not None:
        check_whole("cache_tokens", cache_tokens, 1)
    if longest is not None:
        check_whole("longest", longest, 1)
    # Outside lean blocks, "fused" replaces a forced site's forward, so that forward must still be unpatched.
    fast_linears, on_cuda = backend != "fused", input_device(inner).type == "cuda"
    is_lean = backend in (None, "auto", "sparse") or (backend == "fused" and on_cuda)
    with Runner(inner, "generate", fast_linears=fast_linears, lean=is_lean, weights=weights) as runner:
        bank = Bank(inner, max_rows, capacity, runner.layout)
        bank.declare(conditions)
        runner.linears.expect(steps or PASSES_BEFORE_PACKING)
        try:
            token_bytes = check_decode_loop(runner)
        except UnsupportedModel as reason:
            message = (
                f"{type(inner).__name__} cannot use selfcond's decode loop and runs as the slower "
                f"model.generate does, because {reason}"
            )
            warnings.warn(message, SelfcondWarning, stacklevel=3)
            token_bytes = None
        if token_bytes is None:
            yield OwnCacheEngine(runner, bank, max_rows, find_batching(runner, max_rows, longest), backend)
            return
        runner.gate.owner = None  # Our attention cannot serve a direct call of the model, in any thread.
        use_our_attention(runner.stack, inner, runner.attention_layout)
        longest = longest or longest_text(inner)
        tokens = cache_tokens or max_rows * (longest + PAGE)
        tokens = max(1, min(tokens, tokens_that_fit(token_bytes) - 2 * PAGE, 2**30))
        pages = Pages(tokens, max_rows, longest, runner.device)
        cache = runner.new_cache((pages.count + 1) * PAGE)
        cache.pages = pages.table
        runner.stack.callback(cache.layers.clear)
        cuda_graphs &= runner.device.type == "cuda"
        if cuda_graphs and len({weight.device for weight in inner.parameters()}) > 1:
            warn_of_no_graphs("the model is spread over several devices")
            cuda_graphs = False
        forward = Forward(inner, cache, runner.lean)
        yield DecodeLoop(runner, forward, bank, pages, max_rows, min(tokens, longest), backend, cuda_graphs)


def check_decode_loop(runner: Runner) -> dict[torch.device, int]:
    """Return the bytes of cache that a token needs on each device, or raise `UnsupportedModel`."""
    return runner.remember(("decode loop", bool(runner.lean.blocks)), lambda: _try_loop(runner))


def _try_loop(runner: Runner) -> dict[torch.device, int]:
    """Prefill two rows and decode a step. The logits must match transformers' own, in either row order."""
    model, trial = runner.model, trial_tokens(runner.model)
    forward = Forward(model, runner.new_cache(trial.numel()), runner.lean)

    def packed(rows: list[list[int]]) -> Tensor:
        bases = 0, TRIAL_LENGTH
        forward.logits([Chunk(row[:-1], 0, base) for row, base in zip(rows, bases, strict=True)])
        last = [Chunk(row[-1:], TRIAL_LENGTH - 1, base) for row, base in zip(rows, bases, strict=True)]
        return forward.logits(last)

    expected = runner.logits(trial)[:, -1]
    with ExitStack() as stack, inference(model):
        use_our_attention(stack, model, runner.attention_layout)
        try:
            found, swapped = packed(trial.tolist()), packed(trial.flip(0).tolist()).flip(0)
        except MODEL_ERRORS as error:
            raise UnsupportedModel(UNPACKABLE) from error
    cache = forward.cache
    if cache.layers.keys() != cache.windows.keys() - cache.borrowed.keys() or found.shape != expected.shape:
        raise UnsupportedModel(UNPACKABLE)
    # Two correct computations in bf16 can lie 0.2 apart, so there transformers' logits prove little. Swapping
    # the rows changes no shape, and so no rounding, but it shows ignored positions and leaks between rows.
    loose = embedding_weight(model).dtype != torch.float32
    if (
        logit_distance(found, expected) > (0.5 if loose else 0.01)
        or logit_distance(found, swapped) > SWAP_TOLERANCE
    ):
        raise UnsupportedModel(UNPACKABLE)
    return cache.bytes_per_token()
