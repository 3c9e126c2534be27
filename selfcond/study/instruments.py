"""The study's measurements, in batches and through the journal."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from selfcond.errors import SelfcondError
from selfcond.generation.builder import RequestBuilder
from selfcond.generation.opening import default_rows
from selfcond.generation.request import Sampling
from selfcond.model.anatomy import Tokenizer
from selfcond.model.tokens import starts_with_bos
from selfcond.perplexity import perplexities
from selfcond.responses.recorder import Recorder
from selfcond.store.key import response_key
from selfcond.study.design import Design
from selfcond.study.journal import Journal
from selfcond.study.methods.base import Method, Strength
from selfcond.study.words import encode_words, word_probabilities

Loaded = tuple[torch.nn.Module, Tokenizer]


@dataclass(frozen=True)
class Text:
    prompt: int  # its index in the design
    seed: int
    text: str
    tokens: int  # sampled, a stop token included
    seconds: float  # its share of its batch's wall time
    perplexity: float


class Instruments:
    def __init__(
        self, subject: Loaded, judge: Loaded, design: Design, journal: Journal, max_rows: int | None = None
    ) -> None:
        (self.model, self.tokenizer), (self.judge, self.judge_tokenizer) = subject, judge
        self.design, self.journal = design, journal
        self.max_rows = max_rows or default_rows(self.model)
        self.words = encode_words(self.tokenizer, *(side.words for side in design.sides))
        self._builder, for_judge = RequestBuilder(*subject), RequestBuilder(*judge)
        added = max(design.max_new_tokens, *(len(word) for words in self.words for word in words))
        self.prompts = [self._builder.request(prompt.text, added).prompt for prompt in design.prompts]
        for prompt in design.prompts:
            try:
                for_judge.request(self._judged(prompt.text), design.max_new_tokens)
            except SelfcondError as error:
                raise SelfcondError(f"for the judge, {error}") from error
        self._model_key, self._judge_key = (response_key(Recorder(m)) for m in (self.model, self.judge))

    def probabilities(self, label: str, method: Method, rows: Sequence[tuple[int, Strength]]) -> np.ndarray:
        """[rows, 2]: the probability of each side's words, for rows of (prompt, strength)."""
        top_k = self.design.read_top_k

        def compute(batch: list[Any]) -> list[list[float]]:
            prompts, strengths = zip(*batch, strict=True)
            return word_probabilities(method, prompts, strengths, self.words, top_k).tolist()

        context = ["words", self._model_key, method.fingerprint, self.words, top_k]
        keyed = [(self.prompts[prompt], strength) for prompt, strength in rows]
        found = self.journal.fetch(f"{label}: Δp", context, keyed, compute, self.max_rows, _length)
        return np.array(found).reshape(-1, 2)

    def texts(self, label: str, method: Method, rows: Sequence[tuple[int, Strength, int]]) -> list[Text]:
        """A judged continuation for each row of (prompt, strength, seed)."""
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
        made = self.journal.fetch(f"{label}: texts", context, keyed, compute, self.max_rows, _length)
        wholes = [design.prompts[row[0]].text + text for row, (text, _, _) in zip(rows, made, strict=True)]
        judged = self.journal.fetch(
            f"{label}: perplexity",
            ["perplexity", self._judge_key],
            [self._judged(whole) for whole in wholes],
            lambda batch: perplexities(self.judge, batch).tolist(),
            4 * self.max_rows,
        )
        return [
            Text(prompt, seed, text, tokens, seconds, perplexity)
            for (prompt, _, seed), (text, tokens, seconds), perplexity in zip(rows, made, judged, strict=True)
        ]

    def _judged(self, text: str) -> list[int]:
        """With a token in front, so that the text's first is scored too."""
        ids = self.judge_tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        has_own = starts_with_bos(self.judge_tokenizer, text)
        return ids if has_own else [self.judge_tokenizer.bos_token_id or 0, *ids]


def _length(row: Any) -> int:
    return len(row[0])
