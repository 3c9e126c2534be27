"""Measures word probabilities, texts and perplexities in batches, and records them in the journal."""

import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfcond.engine.opening import batch_size
from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.generation.requests import RequestBuilder
from selfcond.model.anatomy import Tokenizer
from selfcond.model.tokens import starts_with_bos
from selfcond.perplexity import perplexities
from selfcond.responses.recorder import Recorder
from selfcond.sampling import Sampling
from selfcond.store.key import response_key
from selfcond.study.design import Design
from selfcond.study.journal import Journal
from selfcond.study.methods.base import Method, Strength, Tokens, not_finite, word_tokens

Word = tuple[int, ...]

Loaded = tuple[torch.nn.Module, Tokenizer]


def encode_words(tokenizer: Tokenizer, first: Sequence[str], second: Sequence[str]) -> list[list[Word]]:
    """Tokenise both lists. A word is dropped if another in its list is a prefix of it, and so counts it."""
    lists = [{word_tokens(tokenizer, word): word for word in words} for words in (first, second)]
    for one, word in lists[0].items():
        for other, rival in lists[1].items():
            if one == other:
                raise SelfcondError(
                    f"{word!r} and {rival!r} are one word to this model; keep that word in one list"
                )
            if _begins(one, other) or _begins(other, one):
                message = (
                    f"{word!r} and {rival!r} begin with the same tokens, so the shorter word's probability "
                    "includes the longer word's"
                )
                warnings.warn(message, SelfcondWarning, stacklevel=2)
    return [sorted(w for w in words if not any(_begins(other, w) for other in words)) for words in lists]


def word_probabilities(
    method: Method,
    prompts: Sequence[Tokens],
    strengths: Sequence[Strength],
    lists: Sequence[Sequence[Word]],
    top_k: int = 0,
) -> Tensor:
    """Return float64 [rows, lists]: the total probability that each prompt continues with a list's words.

    A word's probability is the product of the conditional probabilities of its tokens.
    """
    total = torch.zeros(len(prompts), len(lists), dtype=torch.float64)
    pending = [(column, word) for column, words in enumerate(lists) for word in words]
    while pending:  # One forward pass serves all words whose earlier tokens are a prefix of `tail`.
        tail = max((word[:-1] for _, word in pending), key=len)
        log_p = _log_probabilities(method.logits(prompts, strengths, tail), top_k)
        for column, word in pending:
            if word[:-1] == tail[: len(word) - 1]:
                total[:, column] += log_p[:, list(range(len(word))), list(word)].cpu().double().sum(1).exp()
        pending = [(column, word) for column, word in pending if word[:-1] != tail[: len(word) - 1]]
    if not total.isfinite().all():
        raise not_finite()
    return total


def _log_probabilities(logits: Tensor, top_k: int) -> Tensor:
    if 0 < top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[..., -1:], -torch.inf)
    return logits.log_softmax(-1)


def _begins(short: Word, long: Word) -> bool:
    return len(short) < len(long) and long[: len(short)] == short


@dataclass(frozen=True)
class Text:
    """A generated continuation, with its perplexity under the judge."""

    prompt: int  # The prompt's index in the design.
    seed: int
    text: str
    tokens: int  # The number of sampled tokens, a stop token included.
    seconds: float  # The text's share of its batch's wall time.
    perplexity: float


class Instruments:
    """Takes measurements on the steered model (`subject`) and on the model that judges its texts."""

    def __init__(
        self, subject: Loaded, judge: Loaded, design: Design, journal: Journal, max_rows: int | None = None
    ) -> None:
        (self.model, self.tokenizer), (self.judge, self.judge_tokenizer) = subject, judge
        self.design = design
        self.max_rows = batch_size(self.model, max_rows)
        self.words = encode_words(self.tokenizer, *(side.words for side in design.sides))
        self._builder, for_judge = RequestBuilder(*subject), RequestBuilder(*judge)
        added = max(design.max_new_tokens, *(len(word) for words in self.words for word in words))
        self.prompts = [self._builder.request(prompt.text, added).prompt for prompt in design.prompts]
        for prompt in design.prompts:
            try:
                for_judge.request(self._judge_ids(prompt.text), design.max_new_tokens)
            except SelfcondError as error:
                raise SelfcondError(f"for the judge, {error}") from error
        self._model_key, self._judge_key = (response_key(Recorder(m)) for m in (self.model, self.judge))
        self._model_journal = _journal_for(self.model, "model", journal)
        self._judge_journal = _journal_for(self.judge, "judge", journal)

    def probabilities(self, label: str, method: Method, rows: Sequence[tuple[int, Strength]]) -> np.ndarray:
        """Return [rows, 2]: the probability of each side's words, for rows of (prompt, strength)."""
        top_k = self.design.read_top_k

        def compute(batch: list[Any]) -> list[list[float]]:
            prompts, strengths = zip(*batch, strict=True)
            return word_probabilities(method, prompts, strengths, self.words, top_k).tolist()

        context = ["words", self._model_key, method.fingerprint, self.words, top_k]
        keyed = [(self.prompts[prompt], strength) for prompt, strength in rows]
        found = self._model_journal.fetch(f"{label}: Δp", context, keyed, compute, self.max_rows, _length)
        return np.array(found).reshape(-1, 2)

    def texts(self, label: str, method: Method, rows: Sequence[tuple[int, Strength, int]]) -> list[Text]:
        """Return a continuation and its perplexity for each row of (prompt, strength, seed)."""
        design, builder = self.design, self._builder
        sampling = Sampling(design.temperature, design.top_k)

        def compute(batch: list[Any]) -> list[tuple[str, int, float]]:
            requests = [builder.request(ids, design.max_new_tokens, None, sampling, s) for ids, _, s in batch]
            start = time.perf_counter()
            method.complete(requests, [strength for _, strength, _ in batch])
            seconds = (time.perf_counter() - start) / len(batch)
            return [
                (builder.completion(r).text, len(r.tokens) + (r.finish == "stop"), seconds) for r in requests
            ]

        decoding = [design.max_new_tokens, design.temperature, design.top_k, sorted(builder.stop_tokens)]
        context = ["texts", self._model_key, method.fingerprint, decoding]
        keyed = [(self.prompts[prompt], strength, seed) for prompt, strength, seed in rows]
        made = self._model_journal.fetch(f"{label}: texts", context, keyed, compute, self.max_rows, _length)
        wholes = [design.prompts[row[0]].text + text for row, (text, _, _) in zip(rows, made, strict=True)]
        judged = self._judge_journal.fetch(
            f"{label}: perplexity",
            ["perplexity", self._judge_key],
            [self._judge_ids(whole) for whole in wholes],
            lambda batch: perplexities(self.judge, batch).tolist(),
            4 * self.max_rows,
        )
        return [
            Text(prompt, seed, text, tokens, seconds, perplexity)
            for (prompt, _, seed), (text, tokens, seconds), perplexity in zip(rows, made, judged, strict=True)
        ]

    def _judge_ids(self, text: str) -> list[int]:
        """Tokenise a text for the judge, with a token in front so that the first token is scored too."""
        ids = self.judge_tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        has_own = starts_with_bos(self.judge_tokenizer, text)
        return ids if has_own else [self.judge_tokenizer.bos_token_id or 0, *ids]


def _journal_for(model: torch.nn.Module, role: str, journal: Journal) -> Journal:
    """No key can describe a user's hook or patch, so such a model's results last for this run only."""
    with Recorder(model) as recorder:  # Its trial pass also finds a patch deep inside a library.
        foreign_code = recorder.runner.foreign_code
    if not foreign_code:
        return journal
    warnings.warn(
        f"the {role}'s results are not saved or resumed: it runs a hook, a patch or other code of your own "
        f"({foreign_code})",
        SelfcondWarning,
        stacklevel=3,
    )
    return journal.temporary()


def _length(row: Any) -> int:
    return len(row[0])
