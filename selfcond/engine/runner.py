"""`Runner` is how all of selfcond runs a model: it claims it, prepares it for inference and feeds it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import accumulate
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from selfcond.engine.attention import (
    IMPLEMENTATION,
    AttentionLayout,
    UnsupportedModel,
    find_attention_layout,
    use_attention,
)
from selfcond.engine.lean.execution import LeanBlocks
from selfcond.engine.lean.planning import LeanPlan, plan_blocks
from selfcond.engine.lean.wiring import Sites
from selfcond.engine.step import Chunk, KVCache, Shape, Step
from selfcond.engine.weights import Linears
from selfcond.model.anatomy import (
    check_adapters,
    embedding_weight,
    has_dynamic_rope,
    input_device,
    rope_switch,
    text_config,
    unwrap,
)
from selfcond.model.findings import Findings, findings, hold_findings
from selfcond.model.memory import enough_memory
from selfcond.model.patching import (
    Gate,
    claim_of,
    claimed,
    inference,
    prepare_inference,
    use_fast_ops,
    watch_site,
)
from selfcond.model.private_api import attention_implementation
from selfcond.model.sites import Site, find_sites
from selfcond_kernels.attention import PAGE, tile_tokens

# device type -> (tokens in a batch, the cost of starting one in tokens)
BATCHING = {"cpu": (1024, 24), "cuda": (8192, 256)}

LEAN_TOKENS = {"cpu": 2_000, "cuda": 50_000}  # Planning lean blocks pays off from this many tokens.
TOKENS_PER_PASS = 64  # Packed weights save as much on this many tokens of a long pass as on one short pass.
TRIAL_LENGTH = 5
SWAP_TOLERANCE = 0.05  # the `logit_distance` that is allowed between two rows that should be equal

T = TypeVar("T")
TokenIds = Sequence[int] | np.ndarray
Rows = Tensor | Sequence[np.ndarray]  # ids [rows, length]; lean blocks also take rows of different lengths


class _Enough(Exception):
    """Ends a forward pass after the last site that matters."""


class Runner:
    """Has a model to itself inside a `with` block, and restores it afterwards.

    Calls from other threads are refused, with an error that names the work by `purpose`. With `inside`, the
    runner may also start within this thread's claim of that name. Without `fast_linears`, the layers keep
    their own matmuls. With `lean`, `make_lean` is called at the start. `weights` is "exact" or "int8".

    A model that runs foreign code, such as a user's hook, gets no lean blocks, no padding and not our
    attention.
    """

    def __init__(
        self,
        model: nn.Module,
        purpose: str,
        *,
        inside: str | None = None,
        fast_linears: bool = True,
        lean: bool = False,
        weights: str = "exact",
    ) -> None:
        self.model = unwrap(model)
        self.layout = find_sites(self.model)
        self.device = input_device(self.model)
        self.own_attention = attention_implementation(text_config(self.model))
        self.stack = ExitStack()  # Callers add their own patches for the block here.
        self.is_inside = False
        self._purpose, self._inside, self._weights = purpose, inside, weights
        self._fast_linears, self._is_lean = fast_linears, lean

    def __enter__(self) -> Self:
        model = self.model
        with ExitStack() as stack:
            stack.enter_context(enough_memory(self._purpose))
            self.is_inside = self._inside is not None and claim_of(model) == self._inside
            if not self.is_inside:
                stack.enter_context(claimed(model, self._purpose))
            found = findings(model) if self.is_inside else hold_findings(stack, model)
            self.foreign_code = found.foreign_code
            # Inside another claim the model is patched, so what a trial shows now does not hold later.
            self._findings = Findings() if self.is_inside else found
            check_adapters(model)
            self.gate = Gate(stack, model, self.layout.trunks, self._purpose)
            prepare_inference(stack, model)
            self.linears = Linears(
                model, self.layout.sites.values() if self._fast_linears else (), self._weights
            )
            self._fast_ops = stack.enter_context(ExitStack())
            if self._is_lean:
                self.make_lean()
            else:
                self._use_fast_ops(LeanPlan({}, False))
            self.stack = stack.pop_all()
        return self

    def make_lean(self) -> None:
        """Prepare the blocks that can be lean. Call this before anything else patches a `forward`."""
        self._fast_ops.close()  # Planning has to see the model's own code.
        find = partial(plan_blocks, self.model, self.layout)
        self._use_fast_ops(LeanPlan({}, False) if self.foreign_code else self.remember("plan", find))

    def _use_fast_ops(self, plan: LeanPlan) -> None:
        use_fast_ops(self._fast_ops, self.model, self.linears.of)
        self._plan, self.lean = plan, LeanBlocks(self._fast_ops, plan, self.linears)

    def remember(self, name: object, find: Callable[[], T]) -> T:
        """Return what `find` gives. Later runners reuse it, unless the model changes or runs foreign code."""
        return self._findings.remember(name, find)

    @property
    def attention_layout(self) -> AttentionLayout:
        """How the layers attend. It raises `UnsupportedModel` if our attention cannot replace theirs."""
        if self.foreign_code:  # Such code may, for example, assume that a pass holds a single text.
            raise UnsupportedModel(f"it runs a hook, a patch or other code of your own ({self.foreign_code})")
        return self.remember("attention_layout", lambda: find_attention_layout(self.model))

    @property
    def is_all_lean(self) -> bool:
        """Whether a pass can run on lean blocks alone."""
        try:
            return self._plan.is_whole and bool(self.attention_layout)
        except UnsupportedModel:
            return False

    def new_cache(self, size: int, is_shared: bool = False) -> KVCache:
        """Return a key/value cache for `size` tokens, or raise `UnsupportedModel`."""
        windows, group, borrowed, _ = self.attention_layout
        cache = KVCache(size, windows, min(PAGE, tile_tokens(group, 1, self.device)), is_shared)
        cache.borrowed = borrowed
        return cache

    def __exit__(self, *error: Any) -> None:
        self.stack.__exit__(*error)

    def batches(
        self, texts: Sequence[TokenIds], max_rows: int | None = None
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yield (indices into `texts`, their ids [rows, length] on the host), longest first.

        Padding goes on the right, where a causal model's real tokens cannot see it: no mask is needed.
        """
        for rows in self._split(texts, max_rows, is_padded=True):
            width = max(len(texts[row]) for row in rows)
            ids = np.stack([np.pad(texts[row], (0, width - len(texts[row])), mode="edge") for row in rows])
            yield rows, torch.from_numpy(ids).long()

    def unpadded(self, texts: Sequence[np.ndarray], max_rows: int) -> Iterator[tuple[np.ndarray, Rows]]:
        """Like `batches`, but without padding. Only lean blocks can run these, by concatenating the rows."""
        for rows in self._split(texts, max_rows, is_padded=False):
            yield rows, [texts[row] for row in rows]

    def _split(
        self, texts: Sequence[TokenIds], max_rows: int | None, is_padded: bool
    ) -> Iterator[np.ndarray]:
        max_tokens, overhead = BATCHING.get(self.device.type, BATCHING["cpu"])
        lengths = np.array([len(ids) for ids in texts], int)
        self.linears.expect(int(lengths.sum()) // TOKENS_PER_PASS)
        max_rows = max_tokens if max_rows is None else max_rows
        # Padding must not take a text past the length at which RoPE changes, with or without its last token.
        switch = rope_switch(self.model)
        sides = np.zeros_like(lengths)
        if switch:  # Past that length, dynamic RoPE has other angles for every length.
            sides = lengths.clip(switch, None if has_dynamic_rope(self.model) else switch + 2)
        if self.foreign_code:  # It may act on a row's last position, which must not be padding.
            sides = lengths
        plan = partial(plan_batches, overhead=overhead) if is_padded else fill_batches
        for part in (np.flatnonzero(sides == side) for side in np.unique(sides)[::-1]):
            yield from (part[own] for own in plan(lengths[part], max_tokens, max_rows))

    def logits(self, ids: Tensor, **arguments: Any) -> Tensor:
        """Return logits [rows, length, vocabulary] for ids [rows, length], with no cache."""
        with inference(self.model):
            return self.model(input_ids=self._on_device(ids), use_cache=False, **arguments).logits

    def watch(
        self,
        ids: Rows,
        sites: Iterable[Site],
        on_output: Callable[[Site, Any], bool | None],
        lean: bool = False,
    ) -> None:
        """Run `ids` and call `on_output` with the output of each of `sites`, until it returns True.

        With `lean`, lean blocks may run. An output is then valid only during the call, and may have any row
        stride.
        """
        # An offloaded block has to window its end to give its weights back.
        may_stop, sites = not hasattr(self.model, "hf_device_map"), set(sites)

        def show(site: Site, output: Any) -> None:
            if on_output(site, output) and may_stop:
                raise _Enough

        def hook(merged: Sites, z: Tensor, step: Step) -> None:
            for site, output in zip(merged, z.split([site.width for site in merged], 1), strict=True):
                if site in sites:
                    show(site, output)

        with ExitStack() as stack, inference(self.model), suppress(_Enough):
            if step := self._whole_step(ids) if lean and self.is_all_lean else None:
                self.lean.set_hooks(lambda merged: partial(hook, merged))
                stack.enter_context(self.lean.running(step))
                use_attention(stack, self.model, IMPLEMENTATION)  # The model then builds no mask.
            if isinstance(ids, Tensor):
                inputs = {"input_ids": self._on_device(ids)}
            else:
                assert step is not None
                inputs = {"input_ids": step.ids[None].long(), "position_ids": step.positions[None].long()}
            for site in sites:
                if not step or site.kind == "block":
                    watch_site(stack, site, partial(show, site))
            self.model.base_model(**inputs, use_cache=False)  # The base model has no LM head.

    def _whole_step(self, ids: Rows) -> Step:
        *bases, tokens = accumulate(map(len, ids), initial=0)
        cache = self.new_cache(tokens, is_shared=True)
        chunks = [Chunk(row.tolist(), 0, base) for row, base in zip(ids, bases, strict=True)]
        return Step(cache, Shape.of(chunks, cache.tile), self.device).fill(chunks)

    def _on_device(self, ids: Tensor) -> Tensor:
        return ids.long().contiguous().to(self.device, non_blocking=True)


def repays_lean(texts: Sequence[TokenIds], device: torch.device) -> bool:
    """Whether one pass over these texts saves more time on lean blocks than planning them takes.

    A plan from an earlier call does not count, so that a call's rounding does not depend on what ran before
    it.
    """
    return sum(map(len, texts)) >= LEAN_TOKENS.get(device.type, LEAN_TOKENS["cpu"])


def fill_batches(lengths: np.ndarray, max_tokens: int, max_rows: int) -> Iterator[np.ndarray]:
    """Split sentences into unpadded batches. They stay in order, so that responses come at an even rate."""
    first, before = 0, np.cumsum([0, *lengths])
    while first < len(lengths):
        fitting = int(before.searchsorted(before[first] + max_tokens, "right")) - 1 - first
        yield np.arange(first, first := first + max(1, min(fitting, max_rows)))


def plan_batches(lengths: np.ndarray, max_tokens: int, max_rows: int, overhead: int) -> list[np.ndarray]:
    """Split sentences into right-padded batches, longest first, and return each batch's indices.

    It minimizes the tokens computed, padding included, where starting a batch costs `overhead` tokens.
    """
    order = np.argsort(-lengths, kind="stable")
    count = len(order)
    cost = np.zeros(count + 1)  # of the best plan for order[i:]
    size = np.zeros(count, int)  # of that plan's first batch
    for i in reversed(range(count)):
        longest = int(lengths[order[i]])
        most = max(1, min(max_tokens // longest, max_rows, count - i))
        options = cost[i + 1 : i + most + 1] + longest * np.arange(1, most + 1)
        size[i] = most - options[::-1].argmin()
        cost[i] = options[size[i] - 1] + overhead
    batches, i = [], 0
    while i < count:
        batches.append(order[i : i + size[i]])
        i += size[i]
    return batches


def trial_tokens(model: PreTrainedModel) -> Tensor:
    """Return ids [2, TRIAL_LENGTH] on which to compare two ways of running the model."""
    # The special tokens at a vocabulary's ends are avoided, because their huge activations round badly.
    return (len(embedding_weight(model)) // 32 * (torch.arange(2 * TRIAL_LENGTH) + 1)).view(2, TRIAL_LENGTH)


def logit_distance(first: Tensor, second: Tensor) -> float:
    """Return 0 for equal logits, and about 1 for the logits of unrelated texts."""
    first, second = (logits.float().log_softmax(-1).clamp(min=-1e4) for logits in (first, second))
    return float((first - second).norm() / (second - second.mean(-1, keepdim=True)).norm())
