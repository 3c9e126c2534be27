"""Writing a concept from a phrase. Bad input is refused before torch is imported."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from selfcond.concept_writer.prompts import make_prompts, other_subjects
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

WRITTEN = "model-written"  # The group of a concept that a model wrote.
SPARE = 1.6  # This many sentences are drafted for each one that is wanted.
LEAST_DRAFTS = 64  # The filter compares drafts with each other, so it needs this many of each class.
MAX_PHRASE, MAX_SENTENCES = 200, 10_000
PREFIX = 5  # The filter compares words by this many first letters.
RARE = 0.02  # This smooths each word's frequency, so that a word seen once counts for little.
MARGIN = math.log(3)  # A positive's words must be three times as likely among positives as among negatives.

Draft = tuple[str, str]  # subject, sentence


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
    """Have a chat model write sentences about a subject, and similar ones about many other subjects.

    Args:
        model: A chat model.
        tokenizer: The model's tokenizer.
        about: The subject, in words that can follow "a sentence about". It names the concept.
        out: A .json file to save the concept in. Its group is "model-written".
        plan: The most sentences to keep of each class, and the seed.
        replace: Whether to overwrite a concept that is already at `out`.
        progress: Whether to show a progress bar; None shows it on a terminal.

    Example:
        experts = selfcond.find_experts(model, tokenizer, selfcond.write_concept(model, tokenizer, "cooking"))
    """
    about = check_phrase(about, plan)
    path = None if out is None else check_new(Path(out), replace)

    from selfcond.concept_writer.drafts import draft

    asked = [
        prompt
        for subjects, count in [([about], plan.positives), (other_subjects(about), plan.negatives)]
        for prompt in make_prompts(subjects, max(LEAST_DRAFTS, math.ceil(SPARE * count)), plan.seed)
    ]
    drafts = draft(model, tokenizer, asked, plan.seed, progress)
    positives, negatives = filter_drafts(
        about, zip((prompt.subject for prompt in asked), drafts, strict=True)
    )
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
    for about in checked:  # Each concept is saved at once, since it took a while and the next may fail.
        built.concepts.append(write_concept(model, tokenizer, about, plan=plan, progress=progress))
        write_concepts(built.concepts[-1:], folder, replace)
    return built


def check_phrase(about: str, plan: Plan = PLANS["about"]) -> str:
    """Check the phrase and the plan, and return the phrase on one line. This needs no model."""
    for name in ("positives", "negatives"):
        check_whole(name, getattr(plan, name), 1, MAX_SENTENCES)
    phrase = " ".join(plain_spelling(about).split()) if isinstance(about, str) else ""
    if len(phrase) > MAX_PHRASE or not words(phrase) or any("\ud800" <= c <= "\udfff" for c in phrase):
        raise SelfcondError(
            f"{excerpt(about)} cannot be the subject of a concept; give a phrase of up to {MAX_PHRASE} "
            "characters"
        )
    return phrase


def filter_drafts(about: str, drafts: Iterable[Draft]) -> tuple[list[str], list[str]]:
    """Return the (positives, negatives) that fit their class, without duplicates.

    Drafts whose subject is `about` are meant as positives. A naive Bayes classifier checks each draft. It
    leaves a positive out of its own counts, and for a negative it leaves out the whole subject, whose
    sentences would support each other. A subject is dropped if half of its drafts look like positives.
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
            math.log((on[prefix] / len(meant) + RARE) / (off[prefix] / len(others) + RARE))
            for prefix in sorted(_prefixes(text))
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


def _prefixes(text: str) -> set[str]:
    return {word[:PREFIX] for word in words(text)}


def _counts(texts: Sequence[str]) -> Counter[str]:
    return Counter(prefix for text in texts for prefix in _prefixes(text))
