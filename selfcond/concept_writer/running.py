"""From a phrase to a concept. Bad input is refused before torch is imported."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from selfcond.concept_writer.prompts import briefs, other_subjects
from selfcond.concepts.building.folder import check_names, check_new, write_concept_file, write_concepts
from selfcond.concepts.building.sampling import PLANS, Built, Plan, sample_concept
from selfcond.concepts.concept import Concept, safe_name
from selfcond.concepts.sources import warn_if_small
from selfcond.concepts.words import WordMatcher, inflections, words
from selfcond.errors import SelfcondError, check_whole
from selfcond.io.reading import PathLike, as_list, excerpt, plain_spelling
from selfcond.model.checkpoint import Checkpoint

if TYPE_CHECKING:
    import torch

    from selfcond.model.anatomy import Tokenizer

STEM = 5  # letters that stand for a word
RARE = 0.02  # added to the share of a class that holds a word, so that a word seen once counts for little
MARGIN = math.log(3)  # a positive's words must be thrice as likely among positives

Draft = tuple[str, str]  # subject, sentence


def sift(about: str, drafts: Iterable[Draft]) -> tuple[list[str], list[str]]:
    """(positives, negatives), each sentence once. Drafts whose subject is `about` are meant as positives.

    Naive Bayes weighs a positive without itself, and a negative without any of its subject, whose sentences
    would vouch for each other. A subject goes whole if half of it passes for positive.
    """
    by_subject: dict[str, list[str]] = defaultdict(list)
    distinct = {tuple(words(text)): (subject, text) for subject, text in drafts if text}
    for subject, text in distinct.values():
        by_subject[subject].append(text)
    meant = by_subject.pop(about, [])
    others = [text for texts in by_subject.values() for text in texts]
    on, off = _counts(meant), _counts(others)

    def odds(text: str, on: Counter[str], off: Counter[str]) -> float:
        return sum(
            math.log((on[stem] / len(meant) + RARE) / (off[stem] / len(others) + RARE))
            for stem in sorted(_stems(text))
        )

    if not (meant and others):
        return [], []
    names_it = WordMatcher(inflections(" ".join(words(about)))).holds
    negatives = []
    for texts in by_subject.values():
        rest = off - _counts(texts)
        kept = [text for text in texts if odds(text, on, rest) < MARGIN and not names_it(text)]
        negatives += kept if len(kept) > len(texts) / 2 else []
    return [text for text in meant if odds(text, on - _counts([text]), off) > MARGIN], negatives


def _stems(text: str) -> set[str]:
    return {word[:STEM] for word in words(text)}


def _counts(texts: Sequence[str]) -> Counter[str]:
    return Counter(stem for text in texts for stem in _stems(text))


WRITTEN = "model-written"  # the group of such a concept
SPARE = 1.6  # drafts for each sentence wanted
LEAST_DRAFTS = 64  # of a class; sifting compares them with each other
MAX_PHRASE, MAX_SENTENCES = 200, 10_000


def write_concept(
    model: torch.nn.Module,
    tokenizer: Tokenizer,
    about: str,
    out: PathLike | None = None,
    *,
    plan: Plan = PLANS["about"],
    replace: bool = False,
    progress: bool | None = False,
) -> Concept:
    """Have a chat model write sentences about a subject, and like ones about many other subjects.

    Args:
        model: A chat model, and
        tokenizer: its tokenizer.
        about: The subject, in words that can follow "a sentence about". It names the concept.
        out: A .json file to save the concept in. Its group is "model-written".
        plan: The most sentences to keep of each class, and the seed.
        replace: Whether `out` may be a concept already.
        progress: Whether to draw a bar; None draws it on a terminal.

    Example:
        experts = selfcond.find_experts(model, tokenizer, selfcond.write_concept(model, tokenizer, "cooking"))
    """
    about = check_phrase(about, plan)
    path = None if out is None else check_new(Path(out), replace)

    from selfcond.concept_writer.drafts import draft

    asked = [
        brief
        for subjects, count in [([about], plan.positives), (other_subjects(about), plan.negatives)]
        for brief in briefs(subjects, max(LEAST_DRAFTS, math.ceil(SPARE * count)), plan.seed)
    ]
    drafts = draft(model, tokenizer, asked, plan.seed, progress)
    positives, negatives = sift(about, zip((brief.subject for brief in asked), drafts, strict=True))
    writer = Path(str(tokenizer.name_or_path)).name or type(model).__name__
    if min(len(positives), len(negatives)) < plan.min_sentences:
        raise SelfcondError(
            f"{writer} wrote only {len(positives)} usable sentences about {excerpt(about)}, and "
            f"{len(negatives)} about other subjects; reword the phrase, or name a larger model as the writer"
        )
    source = f"model-written and model-labelled: {writer} on {about!r}, seed {plan.seed}"
    drafted = Concept(safe_name(about), tuple(positives), tuple(negatives), WRITTEN, source)
    [concept] = sample_concept(drafted, plan).concepts
    warn_if_small([concept])
    if path is not None:
        write_concept_file(concept, path)
    return concept


def build_about(
    checkpoint: Checkpoint,
    phrases: str | Sequence[str],
    out: PathLike,
    *,
    plan: Plan = PLANS["about"],
    replace: bool = False,
    progress: bool | None = None,
) -> Built:
    """Write a concept for each phrase into the folder `out`, as `selfcond concepts about` does.

    Args:
        checkpoint: The chat model that writes.
        phrases, plan, replace, progress: As for `write_concept`.
        out: The folder that gets NAME.json for each concept. It may hold concepts already.

    Example:
        build_about(Checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct"), ["cooking"], "set")
    """
    checked = [check_phrase(about, plan) for about in as_list(phrases, "phrases", ordered=False)]
    check_names(folder := Path(out).expanduser(), list(map(safe_name, checked)), replace)
    model, tokenizer = checkpoint.load()
    built = Built()
    for about in checked:  # each is saved at once: it took a while, and the next may fail
        built.concepts.append(write_concept(model, tokenizer, about, plan=plan, progress=progress))
        write_concepts(built.concepts[-1:], folder, replace)
    return built


def check_phrase(about: str, plan: Plan = PLANS["about"]) -> str:
    """The phrase on one line. This needs no model."""
    for name in ("positives", "negatives"):
        check_whole(name, getattr(plan, name), 1, MAX_SENTENCES)
    phrase = " ".join(plain_spelling(about).split()) if isinstance(about, str) else ""
    if len(phrase) > MAX_PHRASE or not words(phrase) or any("\ud800" <= c <= "\udfff" for c in phrase):
        raise SelfcondError(
            f"{excerpt(about)} is no subject to write about; give a phrase of up to {MAX_PHRASE} characters"
        )
    return phrase
