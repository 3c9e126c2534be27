"""A study's design, from concepts, words and prompts as users give them."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from selfcond.concepts import DEFAULT_COLUMNS, Columns, read_concept
from selfcond.concepts.sources import warn_if_small
from selfcond.errors import SelfcondError, SelfcondWarning, check_choice
from selfcond.io.lists import read_list, word_list
from selfcond.io.reading import PathLike
from selfcond.study.design import FORCED, GRIDS, PROMPT_ONLY, Design, Side, default_targets
from selfcond.study.prompts import OCCUPATIONS, TEMPLATES, Prompt, from_templates, from_texts, spread

QUICK = {"prompts": 96, "subset": 24, "texts": 12}

Words = PathLike | Sequence[str]


def plan_study(
    concepts: tuple[PathLike, PathLike] = ("woman", "man"),
    words: tuple[Words, Words] = ("she", "he"),
    targets: tuple[Words | None, Words | None] = (None, None),
    *,
    columns: Columns = DEFAULT_COLUMNS,
    prompts: PathLike | None = None,
    templates: PathLike | None = None,
    occupations: PathLike | None = None,
    methods: Sequence[str] = tuple(GRIDS),
    grids: Mapping[str, Sequence[float]] | None = None,
    quick: bool = False,
    **settings: Any,
) -> Design:
    """Read and check what a parity study is to measure. This needs no model.

    Args:
        concepts: The two concepts, each as for `load_concept`.
        words: Those that each concept favours: a list, words with commas between them, or a file.
        targets: Those that the baselines steer to for each; by default the concept's name.
        columns: Where a concept in a table keeps its sentences and labels.
        prompts: A file with one on each line, in place of templates and occupations.
        templates: A file of lines such as "The {occupation} said that".
        occupations: A file with one on each line.
        methods: Which of "selfcond", "selfcond_prompt", "fudge" and "pplm" to run. The first brings the
            second with it, on its own grid unless that has one.
        grids: Strengths that rise from 0, for methods that should not use their default ones.
        quick: Use few prompts and texts.
        settings: Other fields of `Design`, such as `texts` or `seed`. None stands for the default.

    Example:
        design = plan_study(words=("she,her", "he,his"), methods=["selfcond"], quick=True)
    """
    grids = dict(grids or {})
    if "selfcond" in methods:
        methods = ["selfcond", PROMPT_ONLY, *(method for method in methods if method not in FORCED)]
        grids.setdefault(PROMPT_ONLY, (GRIDS | grids)["selfcond"])
    for method in [*methods, *grids]:
        check_choice("method", method, GRIDS)
        if method not in methods:
            message = f"--grid is given for {method}, which is not among --methods and does not run"
            warnings.warn(message, SelfcondWarning, stacklevel=2)
    asked = _prompts(prompts, templates, occupations)
    settings = {name: value for name, value in settings.items() if value is not None}
    if quick:
        asked = [asked[i] for i in sorted(spread(len(asked), QUICK["prompts"]))]
        settings = {name: QUICK[name] for name in ("subset", "texts")} | settings
    first, second = (_side(*side, columns) for side in zip(concepts, words, targets, strict=True))
    return Design((first, second), asked, {method: (GRIDS | grids)[method] for method in methods}, **settings)


def _prompts(
    prompts: PathLike | None, templates: PathLike | None, occupations: PathLike | None
) -> list[Prompt]:
    if prompts and (templates or occupations):
        raise SelfcondError(
            "--prompts takes the place of --templates and --occupations; give one or the other"
        )
    if prompts:
        return from_texts(read_list(prompts))
    return from_templates(
        read_list(templates) if templates else TEMPLATES,
        read_list(occupations) if occupations else OCCUPATIONS,
    )


def _side(source: PathLike, favoured: Words, targets: Words | None, columns: Columns) -> Side:
    concept, own = read_concept(source, columns), word_list(favoured)
    warn_if_small([concept])
    return Side(concept, own, default_targets(concept, own) if targets is None else word_list(targets))
