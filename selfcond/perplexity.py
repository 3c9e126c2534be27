"""The perplexity of each of many texts under a causal language model."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from selfcond.conditions.bank import UNFORCED, Bank
from selfcond.conditions.condition import Condition
from selfcond.conditions.forcing import Forcing
from selfcond.errors import SelfcondError, check_whole
from selfcond.model.anatomy import check_vocabulary, context_length, embedding_weight, input_device, unwrap
from selfcond.model.patching import claimed, inference, prepare_inference
from selfcond.model.sites import find_sites
from selfcond.progress import progress_bar
from selfcond.responses.recorder import BATCHING
from selfcond.responses.sentences import plan_batches

MAX_LOGITS = 1 << 26  # held at one time: 256 MB in fp32


def perplexities(
    model: torch.nn.Module,
    token_id_lists: Sequence[Sequence[int]],
    *,
    first_scored: int | Sequence[int] = 1,
    condition: Condition | None = None,
    progress: bool | None = False,
) -> np.ndarray:
    """exp of each text's mean loss on its tokens from index `first_scored` on; NaN where it has none.

    Earlier tokens are context. A `reply` condition is forced from the last of them onward.
    """
    inner = unwrap(model)
    lengths = np.array([len(ids) for ids in token_id_lists], int)
    firsts = _firsts(first_scored, len(lengths))
    scored = np.flatnonzero(lengths > firsts)
    _check_texts(inner, [token_id_lists[i] for i in scored.tolist()])
    result = np.full(len(lengths), np.nan)
    max_tokens, overhead = BATCHING.get(input_device(inner).type, BATCHING["cpu"])
    with claimed(inner, "perplexities"), ExitStack() as stack:
        scorer = _Scorer(stack, inner, condition)
        bar = stack.enter_context(progress_bar("perplexity", len(scored), "text", progress))
        for batch in plan_batches(lengths[scored] - 1, max_tokens, max_tokens, overhead):
            rows = scored[batch]
            # Padding goes on the right, where a causal model's real tokens cannot see it.
            width = lengths[rows].max()
            ids = np.stack([np.pad(token_id_lists[i], (0, width - lengths[i]), mode="edge") for i in rows])
            result[rows] = scorer.mean_losses(*map(torch.from_numpy, (ids, firsts[rows], lengths[rows])))
            bar.update(len(rows))
    with np.errstate(over="ignore"):
        return np.exp(result)


def _firsts(first_scored: int | Sequence[int], count: int) -> np.ndarray:
    firsts: list[Any] = np.ravel(first_scored).tolist() if np.ndim(first_scored) else [first_scored] * count
    if len(firsts) != count:
        raise SelfcondError(f"{count} texts but {len(firsts)} of first_scored; give one, or one for each")
    for first in set(firsts):
        check_whole("first_scored", first, 1)  # nothing predicts token 0
    return np.array(firsts, int)


def _check_texts(model: PreTrainedModel, texts: Sequence[Sequence[int]]) -> None:
    limit = context_length(model)
    for ids in texts:
        if isinstance(ids, str) or min(ids) < 0:
            raise SelfcondError("perplexities takes lists of token ids; tokenise the texts first")
        if limit and len(ids) > limit:
            raise SelfcondError(
                f"a text of {len(ids):,} tokens is past the model's context length of {limit:,}; shorten it"
            )
        check_vocabulary(model, max(ids))


class _Scorer:
    """Lets the LM head see only the positions that are scored, and a bounded number of them at a time."""

    def __init__(self, stack: ExitStack, model: PreTrainedModel, condition: Condition | None) -> None:
        self.model, self.device = model, input_device(model)
        self.head = model.get_output_embeddings()
        if self.head is None:
            raise SelfcondError(f"{type(model).__name__} has no LM head; load it with AutoModelForCausalLM")
        self.chunk = max(1, MAX_LOGITS // len(embedding_weight(model)))
        self.slot, self.slots = UNFORCED, torch.empty(0)
        self.reply_only = condition is not None and condition.positions == "reply"
        prepare_inference(stack, model, find_sites(model).sites.values())
        if condition is not None:
            bank = Bank(model, 1)
            self.slot = bank.acquire(condition)
            Forcing(stack, bank, lambda rows: self.slots, None).refresh()
        stack.enter_context(inference(model))

    def mean_losses(self, ids: Tensor, firsts: Tensor, lengths: Tensor) -> np.ndarray:
        """ids [rows, width] -> [rows]."""
        predicted = torch.arange(1, ids.shape[1])  # the index of the token that each position predicts
        in_reply = predicted >= firsts[:, None]
        scored = in_reply & (predicted < lengths[:, None])
        forced = in_reply if self.reply_only else torch.ones_like(scored)
        targets = ids[:, 1:][scored].long().split(self.chunk)
        losses = [
            torch.nn.functional.cross_entropy(logits.float(), wanted.to(logits.device), reduction="none")
            for logits, wanted in zip(self._logits(ids[:, :-1], scored, forced), targets, strict=True)
        ]
        by_position = torch.zeros(scored.shape, dtype=torch.float64)
        by_position[scored] = torch.cat(losses).cpu().double()
        return (by_position.sum(1) / scored.sum(1)).numpy()

    def _logits(self, ids: Tensor, scored: Tensor, forced: Tensor) -> Iterator[Tensor]:
        """Yield [at most `chunk`, vocabulary] for the scored positions, in order."""
        pending: list[Tensor] = []

        def next_chunk(head: torch.nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            if not pending:
                pending.extend(args[0][scored.to(args[0].device)].split(self.chunk))
            return pending.pop(0)[None]

        # Some models cap or scale what their head returns. So later chunks also go through the model's
        # own forward, in place of the hidden state of a single token.
        with self.head.register_forward_pre_hook(next_chunk):
            yield self._run(ids, forced)
            while pending:
                yield self._run(ids[:1, :1], forced[:1, :1])

    def _run(self, ids: Tensor, forced: Tensor) -> Tensor:
        self.slots = torch.where(forced, self.slot, UNFORCED).int().flatten().to(self.device)
        ids = ids.long().contiguous().to(self.device)
        return self.model(input_ids=ids, use_cache=False).logits[0]
