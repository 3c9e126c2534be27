"""Fitting shifts by gradient descent, with the weights frozen, so that given replies become likely."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Cache

from selfcond.conditions.condition import Condition
from selfcond.engine.attention import UnsupportedModel
from selfcond.engine.runner import Runner
from selfcond.errors import SelfcondError, check_choice, check_number, check_whole
from selfcond.io.printing import progress_bar
from selfcond.model.anatomy import check_vocabulary, has_dynamic_rope, rope_switch
from selfcond.model.identity import Identity
from selfcond.model.memory import enough_memory
from selfcond.model.patching import call_changed, patch, wrap_method
from selfcond.model.private_api import cpu_has_bf16
from selfcond.model.probing import token_sites
from selfcond.model.sites import Site
from selfcond.perplexity import ChunkedHead, check_token_ids
from selfcond.responses.means import StreamBlock, find_stream

PURPOSE = "fitting shifts"
DEPTHS = (0.2, 0.38, 0.55, 0.75)  # The default blocks lie at these shares of the model's depth.
MAX_TOKENS = 1024  # A pass keeps the activations of at most so many tokens, or of one longer example.
TARGETS = 16  # A teacher's distribution is cut to so many tokens.
AVOIDED_WEIGHT = 10.0  # The loss on tokens to avoid counts this many times as much as the cross-entropy.


class Targets(NamedTuple):
    """A distribution over the next token, at each position of a reply. Both are [reply tokens, TARGETS]."""

    ids: Tensor
    shares: Tensor


class Example(NamedTuple):
    """A prompt and the reply that should follow it, as token ids."""

    prompt: Sequence[int]
    reply: Sequence[int]  # It ends with a stop token if the model should learn to stop there.
    # Each token of the reply counts so many times in the loss. A list gives one weight for each token.
    weight: float | Sequence[float] = 1.0
    # What to predict at each token of the reply. By default it is the reply's own token.
    targets: Targets | None = None

    @property
    def token_weights(self) -> np.ndarray:
        return np.ones(len(self.reply)) * self.weight

    @property
    def weighted_targets(self) -> Targets:
        """The targets, with each token's weight spread over them."""
        own = Targets(torch.tensor(self.reply)[:, None].repeat(1, TARGETS), torch.ones(1, TARGETS) / TARGETS)
        ids, shares = self.targets or own
        return Targets(ids, shares * torch.from_numpy(self.token_weights).float()[:, None])


class Fitter:
    """Fits one shift for each of a few blocks. Each call of `fit` goes on from where the last one ended.

    The model is in use only during a call, so it can generate under `condition()` between two calls.

    Args:
        model: A causal language model, which is left as it was.
        blocks: The indices of the blocks to shift. By default they are those at `DEPTHS`.
        positions: "reply" shifts the last prompt token and all later ones, and "all" shifts every token.
        seed: It sets the order of the examples.
    """

    def __init__(
        self, model: nn.Module, blocks: Sequence[int] | None = None, positions: str = "reply", seed: int = 0
    ) -> None:
        check_choice("positions", positions, ("reply", "all"))
        self._model, self._positions, self._random = model, positions, np.random.default_rng(seed)
        with Runner(model, PURPOSE, fast_linears=False) as runner, torch.inference_mode(False):
            running = token_sites(runner.model, runner.layout)
            stream = find_stream(runner, [s for name, s in runner.layout.sites.items() if name in running])
            self._blocks = _choose_blocks(stream, blocks)
            self._sites = [block.projection for block in self._blocks]
            self._identity = Identity.of(runner.model, runner.layout)
            shape = len(self._blocks), self._blocks[0].projection.width
            # The shifts are `_relative` times `_sizes`, so one learning rate suits all blocks and models.
            self._relative = torch.zeros(shape, device=runner.device, requires_grad=True)
            self._sizes = torch.zeros(len(self._blocks), 1, device=runner.device)
        self._optimizer = torch.optim.Adam([self._relative], betas=(0.8, 0.95))
        self._numbers = [stream.index(block) for block in self._blocks]
        # One token shows whether the model gives gradients, before the caller spends time on examples.
        with Runner(model, PURPOSE, fast_linears=False) as runner, _with_gradients(runner):
            trial = [Example([1], [1])]
            _Loss(runner, self._sites, "all", trial, ()).with_gradient(trial, self._shifts())

    def fit(
        self,
        examples: Sequence[Example],
        steps: int = 10,
        *,
        learning_rate: float = 0.03,
        batch_size: int = 8,
        avoided: Sequence[int] = (),
        progress: bool | None = False,
    ) -> list[float]:
        """Take Adam steps, and return each step's mean loss per reply token from before its update.

        Args:
            examples: They are shuffled, and repeated as often as the steps need.
            steps: The number of updates.
            learning_rate: How far the first step moves each unit, as a share of a typical activation. It
                falls linearly to zero over the steps.
            batch_size: The number of examples in each step. It does not affect the peak memory.
            avoided: Token ids to make unlikely at every position of the replies (unlikelihood training).
            progress: Whether to draw a bar; None draws it on a terminal.
        """
        check_whole("steps", steps, 1)
        check_whole("batch_size", batch_size, 1)
        check_number("learning_rate", learning_rate, 0)
        losses = []
        with Runner(self._model, PURPOSE) as runner, _with_gradients(runner):
            examples = _usable(runner, examples)
            if not self._sizes.any():
                self._sizes = self._measure_sizes(runner, next(self._batches(examples, batch_size)))
            check_vocabulary(runner.model, max(avoided, default=0))
            loss = _Loss(runner, self._sites, self._positions, examples, avoided)
            with progress_bar("fitting", steps, "step", progress) as bar:
                for step, batch in zip(range(steps), self._batches(examples, batch_size), strict=False):
                    value, gradient = loss.with_gradient(batch, self._shifts())
                    self._relative.grad = gradient * self._sizes
                    self._optimizer.param_groups[0]["lr"] = learning_rate * (1 - step / steps)
                    self._optimizer.step()
                    losses.append(value)
                    bar.set_postfix(loss=f"{value:.2f}", refresh=False)
                    bar.update()
        return losses

    def condition(self, name: str = "") -> Condition:
        """Return the shifts as they are now. Later calls of `fit` do not change the result."""
        shifts = self._shifts().cpu().numpy()
        site, units = np.indices(shifts.shape, np.int32).reshape(2, -1)
        names, scale = [site.name for site in self._sites], np.ones(shifts.size, np.float32)
        facts = {"name": name, "identity": self._identity, "positions": self._positions}
        return Condition.from_numbered(names, site, units, scale, shifts.ravel(), **facts)

    def label(self, strength: float) -> str:
        """Describe the shifts at a strength, for the output of a search."""
        return f"fit (fitted vectors are added at {describe_blocks(self._numbers)}, at strength {strength:g})"

    def _shifts(self) -> Tensor:
        return self._relative.detach() * self._sizes

    def _batches(self, examples: Sequence[Example], size: int) -> Iterator[list[Example]]:
        """Yield batches without end. No example comes again before all the others have come."""
        order: list[int] = []
        while True:
            if len(order) < size:
                order += self._random.permutation(len(examples)).tolist()
            batch, order = order[:size], order[size:]
            yield [examples[i] for i in batch]

    def _measure_sizes(self, runner: Runner, examples: Sequence[Example]) -> Tensor:
        """Return [blocks, 1]: the typical size of the activations that each shift is added to."""
        # Where a norm follows the site, the shift competes with the site's output and not with the stream.
        gains = {block.output if block.gain else block.projection: block.gain or 1 for block in self._blocks}
        seen: dict[Site, list[Tensor]] = {site: [] for site in gains}

        def keep(site: Site, output: Tensor) -> None:
            seen[site].append(output.float().square().mean(-1).sqrt().flatten().cpu())

        for _, ids in runner.batches([[*example.prompt, *example.reply] for example in examples]):
            runner.watch(ids, gains, keep)
        # The median ignores a text's first token, whose activations can be a hundred times the others'.
        sizes = [[float(torch.cat(seen[site]).median()) / abs(gain)] for site, gain in gains.items()]
        return torch.tensor(sizes, device=runner.device)


def describe_blocks(blocks: Sequence[int]) -> str:
    return f"block{'s' * (len(blocks) > 1)} {', '.join(map(str, blocks))}"


def _choose_blocks(stream: Sequence[StreamBlock], blocks: Sequence[int] | None) -> list[StreamBlock]:
    if not stream:
        raise SelfcondError("no site of this model writes into its blocks' outputs; steer it with experts")
    if blocks is None:
        # Block 0 is left out where there is another, because a control vector cannot shift it.
        blocks = [min(max(1, int(depth * len(stream))), len(stream) - 1) for depth in DEPTHS]
    if not len(blocks):
        raise SelfcondError("there is no block to shift; give at least one")
    for block in blocks:
        check_whole("a block's index", block, 0, len(stream) - 1)
    return [stream[block] for block in sorted(set(blocks))]


def _usable(runner: Runner, examples: Sequence[Example]) -> list[Example]:
    """Check the examples, and return those that count in the loss."""
    for example in examples:
        for weight in np.ravel(example.weight).tolist():
            check_number("an example's weight", weight, 0)
        if not len(example.prompt):
            raise SelfcondError("an example has an empty prompt; give it at least one token")
    usable = [example for example in examples if example.token_weights.any()]
    if not usable:
        raise SelfcondError("there is nothing to fit; give an example with a reply and a weight above 0")
    check_token_ids(runner.model, [[*example.prompt, *example.reply] for example in usable])
    return usable


def _reply_masks(examples: Sequence[Example], ids: Tensor, start: int = 0) -> tuple[Tensor, Tensor]:
    """Return two masks like `ids`: the positions that predict a reply, and all from the first of those on."""
    first = torch.tensor([len(example.prompt) - 1 - start for example in examples])[:, None]
    after = torch.arange(ids.shape[1]) - first
    return (after >= 0) & (after < torch.tensor([len(e.reply) for e in examples])[:, None]), after >= 0


def teacher_targets(
    model: nn.Module, examples: Sequence[Example], avoided: Sequence[int] = ()
) -> list[Targets]:
    """Return what the plain model would write at each token of each reply, leaving out avoided tokens."""
    found: dict[int, Targets] = {}
    with Runner(model, PURPOSE) as runner:
        head = ChunkedHead(runner.model)
        for rows, ids in runner.batches([[*example.prompt, *example.reply] for example in examples]):
            chosen = [examples[i] for i in rows]
            run_all, run_one = partial(runner.logits, ids), partial(runner.logits, ids[:1, :1])
            tops = []
            for logits in head.logits(_reply_masks(chosen, ids)[0], run_all, run_one):
                banned = torch.tensor(avoided, dtype=torch.long, device=logits.device)
                tops.append(logits.float().index_fill(1, banned, -torch.inf).topk(TARGETS))
            lengths = [len(example.reply) for example in chosen]
            values, indices = (torch.cat(parts).cpu().split(lengths) for parts in zip(*tops, strict=True))
            found |= {i: Targets(t, v.softmax(1)) for i, t, v in zip(rows, indices, values, strict=True)}
    return [found[i] for i in range(len(examples))]


def _no_gradients(cause: str) -> SelfcondError:
    return SelfcondError(
        f"shifts cannot be fitted, because the model gives no gradients ({cause}); load it unquantised and "
        "outside torch.inference_mode, or steer it with experts"
    )


@contextmanager
def _with_gradients(runner: Runner) -> Iterator[None]:
    """Let gradients pass through the model but not into its weights, whatever mode the caller has set."""

    def check(name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        # The residual stream would carry a gradient past such a layer, and that gradient would be wrong.
        if args and args[0].requires_grad and isinstance(output, Tensor) and not output.requires_grad:
            raise _no_gradients(f"{name} passes none back")

    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(runner.device.type, enabled=False))
        for weight in runner.model.parameters():
            if weight.is_inference():
                raise _no_gradients("its weights were made in inference mode")
            if weight.requires_grad:
                stack.callback(weight.requires_grad_(False).requires_grad_, True)
        for module, linear in runner.linears.of.items():
            rounded = cache(partial(linear.weight.to, _backward_dtype()))
            backward = partial(_rounded_product, rounded)
            patch(stack, module, "forward", partial(FrozenLinear.apply, linear, backward))
        for name, site in runner.layout.sites.items():
            if site.kind == "linear":
                stack.enter_context(site.module.register_forward_hook(partial(check, name)))
        yield


def _backward_dtype() -> torch.dtype:
    """A CPU with bf16 instructions multiplies several times faster in bf16, and any other is slower in it."""
    return torch.bfloat16 if cpu_has_bf16() else torch.float32


def _rounded_product(weight: Callable[[], Tensor], gradient: Tensor) -> Tensor:
    return (gradient.to(weight().dtype) @ weight()).to(gradient.dtype)


class FrozenLinear(torch.autograd.Function):
    """A linear layer whose weights take no gradient. Each direction is a function, such as a fast kernel."""

    @staticmethod
    def forward(
        ctx: Any, forward: Callable[..., Tensor], backward: Callable[..., Tensor], x: Tensor
    ) -> Tensor:
        ctx.transposed = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:  # type: ignore[override]
        return None, None, ctx.transposed(gradient)


class _Loss:
    """The weighted mean cross-entropy of the replies under shifts, computed in passes of a bounded size."""

    def __init__(
        self,
        runner: Runner,
        sites: Sequence[Site],
        positions: str,
        examples: Sequence[Example],
        avoided: Sequence[int],
    ) -> None:
        self.runner, self.model, self.sites, self.positions = runner, runner.model, sites, positions
        self.head, self.avoided = ChunkedHead(self.model), torch.tensor(list(avoided), dtype=torch.long)
        # Chat prompts begin alike. No shift touches that prefix, so its keys and values are computed once.
        columns = zip(*(example.prompt[:-1] for example in examples), strict=False)
        prefix = [int(column[0]) for column in takewhile(lambda column: len(set(column)) == 1, columns)]
        self.start = 0
        self.cache: Cache | None = None
        if prefix and positions == "reply" and self._can_cache():
            output = self.model(input_ids=torch.tensor([prefix], device=runner.device), use_cache=True)
            self.cache = next((value for value in output.values() if isinstance(value, Cache)), None)
            self.start = 0 if self.cache is None else len(prefix)

    def _can_cache(self) -> bool:
        """Whether a cache holds only keys and values, which do not depend on the length of the text."""
        try:
            return bool(self.runner.attention_layout) and not rope_switch(self.model)
        except UnsupportedModel:
            return False

    def with_gradient(self, examples: Sequence[Example], shifts: Tensor) -> tuple[float, Tensor]:
        """Return the loss, and its gradient with respect to the shifts [sites, width]."""
        texts = [[*example.prompt, *example.reply][self.start :] for example in examples]
        total = sum(example.token_weights.sum() for example in examples)
        shifts, loss = shifts.clone().requires_grad_(), 0.0
        for rows, ids in self.runner.batches(texts, max(1, MAX_TOKENS // max(map(len, texts)))):
            chosen = [examples[i] for i in rows]
            scored, shifted = _reply_masks(chosen, ids, self.start)
            wanted, weights = map(torch.cat, zip(*(e.weighted_targets for e in chosen), strict=True))
            shifted |= self.positions == "all"
            loss += self._backpropagate(ids, scored, shifted, Targets(wanted, weights / total), shifts)
        assert shifts.grad is not None
        if not (np.isfinite(loss) and shifts.grad.isfinite().all()):
            raise SelfcondError("the loss or its gradient is not finite; load the model in bf16 or fp32")
        return loss, shifts.grad

    def _backpropagate(
        self, ids: Tensor, scored: Tensor, shifted: Tensor, all_targets: Targets, shifts: Tensor
    ) -> float:
        """Add one pass to `shifts.grad`, and return its loss. The first three are [rows, length]."""
        targets = zip(*(part.split(self.head.size) for part in all_targets), strict=True)
        if not has_dynamic_rope(
            self.model
        ):  # There the last token counts in the length that sets the angles.
            ids, scored, shifted = ids[:, :-1], scored[:, :-1], shifted[:, :-1]
        ids = ids.to(self.runner.device)
        hidden: list[Tensor] = []  # It gets the head's input with its graph, and then a detached copy.

        def detach(states: Tensor) -> Tensor:
            hidden.extend([states, states.detach().requires_grad_()])
            return hidden[1]

        run_all = partial(self._shifted_logits, ids, shifted, shifts)
        total = 0.0
        with closing(
            self.head.logits(
                scored, run_all, lambda: self.model(input_ids=ids[:1, :1], use_cache=False).logits, detach
            )
        ) as chunks:
            for logits, (wanted, weight) in zip(chunks, targets, strict=True):
                loss = self._summed_loss(logits.float(), wanted.to(logits.device), weight.to(logits.device))
                _backward(loss, None, hidden[1])
                total += loss.item()
        _backward(hidden[0], hidden[1].grad, shifts)
        return total

    def _summed_loss(self, logits: Tensor, wanted: Tensor, weights: Tensor) -> Tensor:
        logprobs = logits.log_softmax(1)
        losses = -logprobs.gather(1, wanted)  # [tokens, TARGETS]
        if len(self.avoided):
            allowed = logprobs.index_fill(1, self.avoided.to(logits.device), -torch.inf)
            losses = losses - AVOIDED_WEIGHT * allowed.logsumexp(1, keepdim=True)
        return (losses * weights).sum()

    def _shifted_logits(self, ids: Tensor, shifted: Tensor, shifts: Tensor) -> Tensor:
        def add(shift: Tensor, z: Tensor) -> Tensor:
            where = shifted.to(z.device).reshape(*z.shape[:-1], 1)  # Some models flatten rows and positions.
            return (z + where * shift.to(z.device)).to(z.dtype)

        arguments: dict[str, Any] = {"use_cache": self.cache is not None}
        if self.cache is not None:
            is_renamed = "cache" in inspect.signature(self.model.forward).parameters  # in newer transformers
            arguments["cache" if is_renamed else "past_key_values"] = own = copy.deepcopy(self.cache)
            own.batch_repeat_interleave(len(ids))
        with ExitStack() as stack:
            for site, shift in zip(self.sites, shifts, strict=True):
                wrap_method(stack, site.module, "forward", partial(call_changed, site, partial(add, shift)))
            return self.model(input_ids=ids, **arguments).logits


def _backward(output: Tensor, gradient: Tensor | None, leaf: Tensor) -> None:
    """Add to `leaf.grad` alone."""
    try:
        with enough_memory(PURPOSE, "free some memory, or use shorter examples"):
            output.backward(gradient, inputs=[leaf])
    except RuntimeError as error:  # This is how torch reports an operation that has no derivative.
        raise _no_gradients(str(error).partition("\n")[0]) from error
    if leaf.grad is None:
        raise _no_gradients("the loss does not depend on the shifts")
