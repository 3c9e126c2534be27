"""The perplexity of each of many texts under a causal language model."""

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from selfcond.conditions.bank import UNFORCED, Bank, slots_of_row
from selfcond.conditions.condition import Condition
from selfcond.conditions.forcing import Forcing
from selfcond.engine.runner import Runner
from selfcond.errors import SelfcondError, check_whole
from selfcond.io.printing import progress_bar
from selfcond.io.reading import as_list
from selfcond.model.anatomy import (
    check_vocabulary,
    describe_limit,
    embedding_weight,
    has_dynamic_rope,
    longest_text,
)

MAX_LOGITS = 1 << 26  # the logits that are held at one time: 256 MB in fp32


def perplexities(
    model: torch.nn.Module,
    token_id_lists: Sequence[Sequence[int]],
    *,
    first_scored: int | Sequence[int] | None = None,
    condition: Condition | None = None,
    progress: bool | None = False,
) -> np.ndarray:
    """Return each text's perplexity on its tokens from index `first_scored` on, or NaN if it has none.

    Earlier tokens are context, and count as the prompt for a condition's positions.

    Args:
        model: A causal language model.
        token_id_lists: The token ids of each text.
        first_scored: The index of the first token that counts; one for all texts, or one for each.
            By default it is 1. A condition that forces only the prompt needs it to be given.
        condition: What to force while the texts are scored.
        progress: Whether to show a progress bar; None shows it on a terminal.

    Example:
        perplexities(model, [tokenizer.encode("The match ended in a draw.")], condition=experts.top(30))
    """
    token_id_lists = as_list(token_id_lists, "lists of token ids")
    if first_scored is None:
        first_scored, parts = 1, () if condition is None else condition.parts or [condition]
        if any(len(part) and part.forced(1).stop == 1 for part in parts):
            raise SelfcondError(
                "this condition forces only the prompt, and nothing says where the prompt ends; give its "
                "length as first_scored"
            )
    with Runner(model, "perplexities") as runner:
        return read_perplexities(runner, token_id_lists, first_scored, condition, progress)


def read_perplexities(
    runner: Runner,
    token_id_lists: Sequence[Sequence[int]],
    first_scored: int | Sequence[int],
    condition: Condition | None,
    progress: bool | None = False,
) -> np.ndarray:
    """Compute `perplexities` on a runner that is already open, such as an engine's."""
    lengths = np.array([len(ids) for ids in token_id_lists], int)
    firsts = _firsts(first_scored, len(lengths))
    scored = np.flatnonzero(lengths > firsts)
    check_token_ids(runner.model, [token_id_lists[i] for i in scored.tolist()])
    result = np.full(len(lengths), np.nan)
    with ExitStack() as stack, progress_bar("perplexity", len(scored), "text", progress) as bar:
        scorer = _Scorer(stack, runner, condition)
        for batch, ids in runner.batches([token_id_lists[i] for i in scored.tolist()]):
            rows = scored[batch]
            result[rows] = scorer.mean_losses(ids, *map(torch.from_numpy, (firsts[rows], lengths[rows])))
            bar.update(len(rows))
    with np.errstate(over="ignore"):
        return np.exp(result)


def _firsts(first_scored: int | Sequence[int], count: int) -> np.ndarray:
    firsts: list[Any] = np.ravel(first_scored).tolist() if np.ndim(first_scored) else [first_scored] * count
    if len(firsts) != count:
        raise SelfcondError(
            f"there are {count} texts but {len(firsts)} of first_scored; give one index for all texts, or "
            "one for each"
        )
    for first in set(firsts):
        check_whole("first_scored", first, 1)  # Nothing predicts token 0.
    return np.array(firsts, int)


def check_token_ids(model: PreTrainedModel, texts: Sequence[Sequence[int]]) -> None:
    """Refuse a text that is too long for the model, or that has a token outside its vocabulary."""
    limit = longest_text(model)
    for ids in texts:
        if isinstance(ids, str) or min(ids) < 0:
            raise SelfcondError("perplexities takes lists of token ids; tokenise the texts first")
        if len(ids) > limit:
            raise SelfcondError(f"a text of {len(ids):,} tokens exceeds {describe_limit(model)}; shorten it")
        check_vocabulary(model, max(ids))


class ChunkedHead:
    """Lets the LM head see only the positions that are scored, and at most `size` of them at a time."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.head = model.get_output_embeddings()
        if self.head is None:
            raise SelfcondError(f"{type(model).__name__} has no LM head; load it with AutoModelForCausalLM")
        self.size = max(1, MAX_LOGITS // len(embedding_weight(model)))

    def logits(
        self,
        scored: Tensor,
        run_all: Callable[[], Tensor],
        run_one: Callable[[], Tensor],
        change: Callable[[Tensor], Tensor] = lambda hidden: hidden,
    ) -> Generator[Tensor, None, None]:
        """Yield the logits [at most `size`, vocabulary] at the scored positions, in order.

        Args:
            scored: A mask [rows, length] of the positions.
            run_all: It runs the model on the whole batch, and returns its logits.
            run_one: It does the same on any single token.
            change: It may replace the head's input at the scored positions.
        """
        pending: list[Tensor] = []

        def next_chunk(head: torch.nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            if not pending:
                pending.extend(change(args[0][scored.to(args[0].device)]).split(self.size))
            return pending.pop(0)[None]

        # Some models cap or scale what their head returns. So later chunks also go through the model's
        # own forward, in place of the hidden state of a single token.
        with self.head.register_forward_pre_hook(next_chunk):
            yield run_all()[0]
            while pending:
                yield run_one()[0]


class _Scorer:
    """Computes the losses of batches of texts, under a condition if there is one."""

    def __init__(self, stack: ExitStack, runner: Runner, condition: Condition | None) -> None:
        self.runner, model = runner, runner.model
        self.head = ChunkedHead(model)
        self.condition, self.slots = condition, torch.empty(0)
        if condition is not None:
            self.bank = Bank(model, 1)
            self.forcing = Forcing(stack, self.bank, lambda rows: self.slots, None)
            self.bank.declare([condition])

    def mean_losses(self, ids: Tensor, firsts: Tensor, lengths: Tensor) -> np.ndarray:
        """Return the mean loss [rows] on the scored tokens of ids [rows, width]."""
        predicted = torch.arange(1, ids.shape[1])  # the index of the token that each position predicts
        scored = (predicted >= firsts[:, None]) & (predicted < lengths[:, None])
        targets, inputs = ids[:, 1:][scored].long().split(self.head.size), ids[:, :-1]
        if has_dynamic_rope(self.runner.model):  # The last token counts in the length that sets the angles.
            inputs, scored = ids, torch.nn.functional.pad(scored, (0, 1))
        slots = torch.full(scored.shape, UNFORCED, dtype=torch.int32)
        if self.condition is not None:
            for row, first in enumerate(firsts.tolist()):
                stages = [(span, self.bank.acquire(own)) for span, own in self.condition.stages(first)]
                slots[row] = torch.from_numpy(slots_of_row(range(slots.shape[1]), stages))
            self.forcing.refresh()
        chunks = self.head.logits(
            scored, lambda: self._run(inputs, slots), lambda: self._run(inputs[:1, :1], slots[:1, :1])
        )
        losses = [
            torch.nn.functional.cross_entropy(logits.float(), wanted.to(logits.device), reduction="none")
            for logits, wanted in zip(chunks, targets, strict=True)
        ]
        by_position = torch.zeros(scored.shape, dtype=torch.float64)
        by_position[scored] = torch.cat(losses).cpu().double()
        return (by_position.sum(1) / scored.sum(1)).numpy()

    def _run(self, ids: Tensor, slots: Tensor) -> Tensor:
        self.slots = slots.flatten().to(self.runner.device)
        return self.runner.logits(ids)
