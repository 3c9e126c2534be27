"""Training FUDGE's predictor, and keeping it in a cache."""

import json
import math
import re
import warnings
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.utils.rnn import pad_sequence

from selfcond.concepts import Concept
from selfcond.concepts.words import WordMatcher
from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.io.files import atomic_write
from selfcond.io.printing import progress_bar
from selfcond.model.anatomy import Tokenizer, check_vocabulary, embedding_weight, unwrap
from selfcond.model.findings import findings
from selfcond.study.design import target_matcher
from selfcond.study.methods.fudge import Predictor
from selfcond_kernels.scoring import COLUMNS, score_units

PIECE = 64  # A longer text is cut into pieces of this many tokens.
# A tokenizer needs a hundred times a text's size in memory, so a long text is split before a space.
_PART = re.compile(r".{1,4000}(?= |\Z)|.{1,4000}", re.DOTALL)

VERSION = 2
PADDING = -1.0  # This label marks padding.


class LabelledText(NamedTuple):
    ids: list[int]
    labels: list[bool]  # Each label belongs to the prefix that ends at that token.


def examples_for(
    tokenizer: Tokenizer, concept: Concept, targets: Sequence[str], corpus: Sequence[str] | None = None
) -> list[LabelledText]:
    """Return the predictor's training examples, from `corpus` or else from the concept's sentences."""
    matcher = target_matcher(targets)
    if corpus is not None:
        return _by_word(tokenizer, corpus, matcher)
    if has_keyword(concept, targets):
        return _by_word(tokenizer, concept.sentences, matcher)
    # No word marks a concept such as sentiment, so every prefix has its sentence's label.
    return [
        LabelledText(ids[first : first + PIECE], [label] * len(ids[first : first + PIECE]))
        for sentence, label in zip(concept.sentences, concept.labels, strict=True)
        for ids in (_encode(tokenizer, part) for part in _PART.findall(sentence))
        for first in range(0, len(ids), PIECE)
    ]


def has_keyword(concept: Concept, targets: Sequence[str]) -> bool:
    """Whether the targets mark the concept: they are in most positives and few negatives."""
    holds = target_matcher(targets).holds
    positives, negatives = (
        sum(map(holds, texts)) / len(texts) for texts in (concept.positives, concept.negatives)
    )
    return positives > 0.5 > negatives


def _by_word(tokenizer: Tokenizer, texts: Sequence[str], matcher: WordMatcher) -> list[LabelledText]:
    """A prefix is positive if a target is in its piece of the text, from the prefix's last token on."""
    examples = []
    for text in (part for whole in texts for part in _PART.findall(whole)):
        ids = _encode(tokenizer, text)
        # These are the token offsets just past each target.
        ends = [len(_encode(tokenizer, text[:end])) for end in matcher.ends(text)]
        for first in range(0, len(ids), PIECE):
            piece = ids[first : first + PIECE]
            end = max((end for end in ends if end <= first + PIECE), default=0)
            examples.append(LabelledText(piece, [first + i < end for i in range(len(piece))]))
    return examples


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


@dataclass(frozen=True)
class Training:
    width: int = 128
    dropout: float = 0.5
    learning_rate: float = 5e-4
    weight_decay: float = 0.1
    batch: int = 32
    least_steps: int = 60  # An epoch has at least this many steps, so small data is repeated.
    epochs: int = 3  # The epoch with the lowest validation loss is kept.
    held_out: float = 0.1  # This share of the sentences is for validation, and as many are for the AUROC.


def get_predictor(
    model: torch.nn.Module,
    examples: Sequence[LabelledText],
    cache: Path | None = None,
    training: Training = Training(),
    progress: bool | None = False,
) -> Predictor:
    """Load the predictor for these examples and this model's embeddings from `cache`, or train it."""
    check_vocabulary(unwrap(model), max(max(example.ids) for example in examples))
    embeddings = embedding_weight(unwrap(model)).detach()
    if embeddings.is_meta:
        raise SelfcondError("FUDGE reads the model's embeddings, which are offloaded; use a smaller model")
    # No key can describe a user's hook or patch, and a global one changes the training too.
    if cache and (foreign_code := findings(unwrap(model)).foreign_code):
        warnings.warn(
            "FUDGE's predictor is not cached: the model runs a hook, a patch or other code of your own "
            f"({foreign_code})",
            SelfcondWarning,
            stacklevel=2,
        )
        cache = None
    key = xxhash.xxh3_128(json.dumps([VERSION, asdict(training), examples]).encode())
    key.update(embeddings.cpu().contiguous().view(torch.uint8).numpy().data)
    path = cache and cache / f"{key.hexdigest()}.safetensors"
    with (
        torch.random.fork_rng([embeddings.device] if embeddings.is_cuda else []),
        torch.inference_mode(False),
    ):
        torch.manual_seed(0)
        predictor = Predictor(embeddings, training.width, training.dropout)
        if path and _load(predictor, path):
            return predictor.eval()
        _train(predictor, examples, training, progress)
    if path:
        with atomic_write(path) as partial:
            facts = {"version": str(VERSION), "auroc": json.dumps(predictor.auroc)}
            save_file({name: t.cpu().clone() for name, t in predictor.state_dict().items()}, partial, facts)
    return predictor


def _load(predictor: Predictor, path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            predictor.auroc = json.loads(file.metadata()["auroc"])
            predictor.load_state_dict({name: file.get_tensor(name) for name in predictor.state_dict()})
    except (OSError, SafetensorError):  # The file is absent or damaged, so the predictor is trained again.
        return False
    return True


def _train(
    predictor: Predictor, examples: Sequence[LabelledText], training: Training, show: bool | None
) -> None:
    random = np.random.default_rng(0)
    train, validation, test = (
        _batches(part, training.batch) for part in _split(examples, training.held_out, random)
    )
    optimiser = torch.optim.AdamW(
        predictor.parameters(), training.learning_rate, weight_decay=training.weight_decay
    )
    # At a constant rate, how well it steers swings from one epoch to the next.
    steps = max(len(train), training.least_steps)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, training.epochs * steps)
    least, best = math.inf, predictor.state_dict()
    with progress_bar("training FUDGE's predictor", training.epochs, "epoch", show) as bar:
        for _ in range(training.epochs):
            predictor.train()
            with torch.enable_grad():
                for number in random.permutation(steps) % len(train):
                    optimiser.zero_grad()
                    binary_cross_entropy_with_logits(*_predict(predictor, [train[number]])).backward()
                    optimiser.step()
                    schedule.step()
            predictor.eval()
            with torch.no_grad():
                loss = binary_cross_entropy_with_logits(*_predict(predictor, validation or train)).item()
            if loss < least:
                least, best = loss, deepcopy(predictor.state_dict())
            bar.update()
    predictor.load_state_dict(best)
    if test:
        with torch.no_grad():
            logits, labels = (tensor.cpu() for tensor in _predict(predictor, test))
        if 0 < labels.sum() < len(labels):
            predictor.auroc = score_units(logits[:, None], labels.bool())[COLUMNS.index("auroc")].item()


def _split(
    examples: Sequence[LabelledText], share: float, random: np.random.Generator
) -> list[list[LabelledText]]:
    """Split into training, validation and test sets, stratified by class. A repeated text counts once."""
    distinct = list({tuple(example.ids): example for example in examples}.values())
    parts: list[list[LabelledText]] = [[], [], []]
    for label in (True, False):
        members = [example for example in distinct if example.labels[0] == label]
        members = [members[i] for i in random.permutation(len(members))]
        count = int(share * len(members))
        parts[0] += members[2 * count :]
        parts[1] += members[:count]
        parts[2] += members[count : 2 * count]
    return parts


def _batches(examples: Sequence[LabelledText], size: int) -> list[tuple[Tensor, Tensor]]:
    """Return batches of (ids, labels), both [rows, length]. A batch mixes classes and has similar lengths."""
    mixed = [examples[i] for i in np.random.default_rng(0).permutation(len(examples))]
    ordered = sorted(mixed, key=lambda example: len(example.ids))
    return [
        (
            pad_sequence([torch.tensor(example.ids) for example in part], True),
            pad_sequence([torch.tensor(example.labels).float() for example in part], True, PADDING),
        )
        for part in (ordered[first : first + size] for first in range(0, len(ordered), size))
    ]


def _predict(predictor: Predictor, batches: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Return the logits and labels of all the prefixes in the batches."""
    device = predictor.centre.device
    logits = torch.cat([predictor(ids.to(device)).flatten() for ids, _ in batches])
    labels = torch.cat([labels.flatten() for _, labels in batches]).to(device)
    return logits[labels != PADDING], labels[labels != PADDING]
