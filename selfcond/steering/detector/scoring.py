"""How much of a concept each of many texts holds."""

import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from itertools import count, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from selfcond.conditions.fit import Fit
from selfcond.errors import SelfcondError, check_whole
from selfcond.experts.table import Experts
from selfcond.generation.engine import Engine
from selfcond.io.lists import as_list
from selfcond.io.progress import progress_bar
from selfcond.io.reading import excerpt
from selfcond.model.anatomy import Tokenizer, input_device, longest_text, unwrap
from selfcond.model.runner import Runner
from selfcond.responses.sentences import Sentence, tokenise
from selfcond.responses.tokens import spell_tokens
from selfcond.steering.detector import READERS
from selfcond.steering.detector.passages import sentence_spans, text_score
from selfcond.steering.detector.readers import Readers, SentenceScores
from selfcond.steering.detector.scores import Reading, Scores

_SURROGATE = re.compile("[\ud800-\udfff]")


class _Part(NamedTuple):
    """One sentence of a text."""

    gap: str  # the white space between the sentence before and this one
    text: str
    sentence: Sentence


def score(
    model: torch.nn.Module | Engine,
    tokenizer: Tokenizer,
    experts: Experts | Iterable[Experts],
    texts: str | Iterable[str],
    *,
    k: int = READERS,
    by_token: bool = True,
    truncate: bool = False,
    progress: bool | None = False,
) -> Scores:
    """A number for each text: about 0 on the concept's negatives and 1 on its positives, with no bounds.

    The plain model reads each sentence alone, once for all concepts, and only as far as the deepest expert.
    A text gets the mean score of its sentences, or up to that of the best one if that stands out by more
    than chance. So the score does not grow with length, and one sentence among many is still found.

    Args:
        model: A causal language model, or an open engine, between its steps and on its thread.
        tokenizer: The model's.
        experts: A table, for a result [texts]; or several, for [texts, concepts].
        texts: One string, or a list of them. A set, a dict or a whole table is refused.
        k: How many of each table's best experts read.
        by_token: Whether to keep each token's score, in the result's `readings`.
        truncate: Whether to cut a text that is past the context length, which is otherwise refused.
        progress: Whether to draw a bar; None draws it on a terminal.

    Example:
        selfcond.score(model, tokenizer, experts, ["He scored from a corner.", "It rained."])
    """
    check_whole("k", k, 1)
    tables = as_list(experts, "tables")
    texts = as_list(texts, "texts")
    _check_kind(tables, Experts, "tables from find_experts or load_experts")
    _check_kind(texts, str, "strings as texts")
    if broken := next(filter(_SURROGATE.search, texts), None):
        raise SelfcondError(f"{excerpt(broken)} holds bytes that are not text; give it as valid Unicode")
    if not tables:
        raise SelfcondError("there is no table of experts to score with; give one or more")
    inner = model.model if isinstance(model, Engine) else unwrap(model)
    device = input_device(inner)
    readers = Readers(model.fit if isinstance(model, Engine) else Fit(inner), tables, k, device)
    split = _split(inner, tokenizer, texts, truncate)
    sentences = [part.sentence for parts in split for part in parts]
    running: AbstractContextManager[Runner] = (
        model.plain() if isinstance(model, Engine) else Runner(inner, "score", lean=device.type == "cpu")
    )
    read: dict[int, SentenceScores] = {}
    with running as runner, progress_bar("score", len(sentences), "sentence", progress) as bar:
        for rows, ids in runner.batches([sentence.ids for sentence in sentences]):
            batch = readers.read(runner, [sentences[row] for row in rows], ids, by_token)
            read.update(zip(rows.tolist(), batch, strict=True))
            bar.update(len(rows))
    shown = 0 if isinstance(experts, Experts) else slice(None)
    totals, readings, numbers = np.empty((len(texts), len(tables))), [], count()
    for total, parts in zip(totals, split, strict=True):
        passages, errors, tokens = zip(*(read.pop(next(numbers)) for _ in parts), strict=True)
        total[:] = text_score(np.concatenate(passages), np.concatenate(errors))
        if by_token:
            pieces, values = _spell(tokenizer, parts, tokens)
            readings.append(Reading(total[shown].copy(), pieces, values[:, shown]))
    return Scores.of(totals[:, shown], texts, [table.concept for table in tables], readings)


def _check_kind(items: list[Any], kind: type, wanted: str) -> None:
    for item in items:
        if not isinstance(item, kind):
            raise SelfcondError(f"score takes {wanted}, and was given {excerpt(item)}")


def _split(
    model: PreTrainedModel, tokenizer: Tokenizer, texts: list[str], truncate: bool
) -> list[list[_Part]]:
    """Each text's sentences. Each is tokenised alone, so that it scores as it would by itself."""
    split, limit = [], longest_text(model)
    for text, whole in zip(texts, tokenise(model, tokenizer, texts, truncate), strict=True):
        if truncate and len(whole.ids) == limit:
            text = "".join(spell_tokens(tokenizer, text, whole, whole.ids[whole.start :])[0])
        spans = sentence_spans(text)
        own = [text[start:end] for start, end in spans]
        gaps = ["", *(text[end:start] for (_, end), (start, _) in pairwise(spans))]
        sentences = tokenise(model, tokenizer, own, truncate) if len(own) > 1 else [whole]
        split.append(list(map(_Part, gaps, own, sentences)))
    return split


def _spell(
    tokenizer: Tokenizer, parts: list[_Part], tokens: Iterable[np.ndarray]
) -> tuple[list[str], np.ndarray]:
    """The pieces of a whole text and their values. The space before a sentence joins its first piece."""
    pieces, values = [], []
    for (gap, text, sentence), own in zip(parts, tokens, strict=True):
        (first, *rest), peaks = spell_tokens(tokenizer, text, sentence, own)
        pieces += [gap + first, *rest]
        values.append(peaks)
    return pieces, np.concatenate(values)
