"""From a phrase to a concept. Bad input is refused before torch is imported."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from selfcond.concepts.building.folder import check_names, check_new, write_concept_file, write_concepts
from selfcond.concepts.building.sampling import Built, sample_concept
from selfcond.concepts.concept import Concept, safe_name
from selfcond.concepts.plan import PLANS, Plan
from selfcond.concepts.sources import warn_if_small
from selfcond.concepts.words import words
from selfcond.errors import SelfcondError, check_whole
from selfcond.io.lists import as_list
from selfcond.io.reading import PathLike, excerpt, plain_spelling
from selfcond.model.checkpoint import Checkpoint
from selfcond.steering.writer.briefs import briefs, other_subjects
from selfcond.steering.writer.sifting import sift

if TYPE_CHECKING:
    import torch

    from selfcond.model.anatomy import Tokenizer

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

    from selfcond.steering.writer.drafting import draft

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
