"""How much of a concept each of many texts holds."""

import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from selfcond.conditions.fit import Fit
from selfcond.errors import SelfcondError, check_whole
from selfcond.experts.table import Experts
from selfcond.generation.engine import Engine
from selfcond.io.progress import progress_bar
from selfcond.io.reading import excerpt
from selfcond.model.anatomy import Tokenizer, input_device, unwrap
from selfcond.model.runner import Runner
from selfcond.responses.sentences import tokenise
from selfcond.responses.tokens import spell_tokens
from selfcond.steering.detector import READERS
from selfcond.steering.detector.readers import Readers
from selfcond.steering.detector.scores import Reading, Scores

_SURROGATE = re.compile("[\ud800-\udfff]")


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

    The plain model reads each text once for all concepts, and only as far as the deepest expert.

    Args:
        model: A causal language model, or an open engine, between its steps and on its thread.
        tokenizer: The model's.
        experts: A table, for a result [texts]; or several, for [texts, concepts].
        texts: They are tokenised verbatim, as a concept's sentences are.
        k: How many of each table's best experts read.
        by_token: Whether to keep each token's score, in the result's `readings`.
        truncate: Whether to cut a text that is past the context length, which is otherwise refused.
        progress: Whether to draw a bar; None draws it on a terminal.

    Example:
        selfcond.score(model, tokenizer, experts, ["He scored from a corner.", "It rained."])
    """
    check_whole("k", k, 1)
    tables = _listed(experts, Experts, "tables from find_experts or load_experts")
    texts = _listed(texts, str, "strings as texts")
    if broken := next(filter(_SURROGATE.search, texts), None):
        raise SelfcondError(f"{excerpt(broken)} holds bytes that are not text; give it as valid Unicode")
    if not tables:
        raise SelfcondError("there is no table of experts to score with; give one or more")
    inner = model.model if isinstance(model, Engine) else unwrap(model)
    device = input_device(inner)
    readers = Readers(model.fit if isinstance(model, Engine) else Fit(inner), tables, k, device)
    sentences = tokenise(inner, tokenizer, texts, truncate)
    running: AbstractContextManager[Runner] = (
        model.plain() if isinstance(model, Engine) else Runner(inner, "score", lean=device.type == "cpu")
    )
    shown = 0 if isinstance(experts, Experts) else slice(None)
    totals, readings = np.empty((len(texts), len(tables))), {}
    with running as runner, progress_bar("score", len(texts), "text", progress) as bar:
        for rows, ids in runner.batches([sentence.ids for sentence in sentences]):
            totals[rows], values = readers.read(runner, [sentences[row] for row in rows], ids, by_token)
            for row, own in zip(rows.tolist(), values, strict=True) if values is not None else ():
                sentence = sentences[row]
                own = own[sentence.start : len(sentence.ids), shown]
                spelt = spell_tokens(tokenizer, texts[row], sentence, own)
                readings[row] = Reading(totals[row, shown].copy(), *spelt)
            bar.update(len(rows))
    names = [table.concept for table in tables]
    return Scores.of(totals[:, shown], texts, names, [readings[row] for row in sorted(readings)])


def _listed(given: Any, kind: type, wanted: str) -> list[Any]:
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    for item in items:
        if not isinstance(item, kind):
            raise SelfcondError(f"score takes {wanted}, and was given {excerpt(item)}")
    return items
