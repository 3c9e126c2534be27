"""The options and the output that `evaluate`, `steer` and `tune` share."""

from __future__ import annotations

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from selfcond.cli import options
from selfcond.io.printing import print_legend, print_table, printable
from selfcond.io.reading import read_list, word_list
from selfcond.steering.options import (
    FULL_TOKENS,
    LIMIT_OPTIONS,
    SEARCH_TOKENS,
    UNVERIFIED,
    Limits,
)

if TYPE_CHECKING:
    from selfcond.steering.evaluate import Evaluation
    from selfcond.steering.measures import Trial

EXAMPLES = 3
EXAMPLE_LENGTH = 300  # characters
FULL_LENGTH = f"{FULL_TOKENS[False]}, or {FULL_TOKENS[True]} with --chat"
SEARCH_LENGTH = f"{SEARCH_TOKENS} while searching; when confirming, {FULL_LENGTH}"
LEGEND = {  # It explains the columns and rows of an evaluation.
    "plain": "The model ran with no condition.",
    "steered": "The model ran with the condition.",
    "prompted": "The model ran with no condition, and was asked in the prompt instead.",
    "presence": "This share of the texts has what you asked for, according to the judge named below.",
    "perplexity": "This is the plain model's surprise at the texts. Fluent or repetitive text scores low.",
    "perplexity ratio": "This is that perplexity, divided by the plain column's.",
    "repetition": "This is the share of a text's token pairs that repeat an earlier pair.",
    "empty": "This is the share of texts that are blank.",
    "answers": "This is the share of factual questions that were answered correctly.",
    "answers ratio": "This is that share, divided by the plain column's.",
    "ordinary ratio": "This is the model's perplexity on ordinary text, divided by the plain column's.",
}
LIMITS = {  # A field of `Limits` -> its help text.
    "perplexity": "The texts' perplexity may be up to X times the plain model's",
    "repetition": "The fraction of repeated token pairs may rise by up to X",
    "empty": "The fraction of blank texts may rise by up to X",
    "fluent_below": "A perplexity below X always passes, whatever the plain model's is",
    "answers": "The number of correct answers must be at least X times the plain model's",
    "ordinary": "When suppressing, the perplexity of ordinary text may be up to X times the plain model's",
}


def add_evaluation_options(parser: ArgumentParser, all_judges: bool = True) -> None:
    group = parser.add_argument_group("prompts and questions")
    prompts = group.add_mutually_exclusive_group()
    about = "Generate from this prompt. It may be repeated (default: bundled, model-written prompts)."
    prompts.add_argument("--prompt", action="append", help=about)
    prompts.add_argument(
        "--prompts", type=Path, metavar="FILE", help="Read the prompts from this file, one on each line."
    )
    about = (
        "Read questions that test whether the model still answers correctly, one on each line, such as "
        "`Where is Rome? | Italy, Europe` (default: bundled, model-written questions with --chat, else none)."
    )
    group.add_argument("--questions", type=Path, metavar="FILE", help=about)

    about = (
        "A judge decides whether a text has what you asked for. By default it is the concept's own detector, "
        "as in `selfcond score`."
    )
    judges = parser.add_argument_group("judge", about).add_mutually_exclusive_group()
    about = "A text contains the concept if it has any of these words, such as goal,league,kick*."
    judges.add_argument("--words", nargs="+", action="extend", metavar="WORD", help=about)
    judges.add_argument(
        "--words-file", type=Path, metavar="FILE", help="Read such words from this file, one on each line."
    )
    if all_judges:
        about = "A text counts if this Python regular expression is found in it, such as '(?m)^- '."
        judges.add_argument("--pattern", metavar="REGEX", help=about)
        about = "A text counts if it has at most N words, and was not cut off."
        judges.add_argument("--max-words", type=options.whole(1), metavar="N", help=about)
        about = "A text contains the concept if this sequence classifier gives it this label."
        judges.add_argument("--classifier", nargs=2, metavar=("MODEL", "LABEL"), help=about)


def evaluation_settings(args: Namespace) -> dict[str, Any]:
    """Return the keyword arguments that the three commands' library calls share."""
    words = args.words or args.words_file
    return {
        "prompts": read_list(args.prompts) if args.prompts else args.prompt,
        "questions": args.questions and read_list(args.questions),
        "words": words and word_list(words),
        "chat": args.chat,
        "max_new_tokens": args.max_new_tokens,
        "sampling": options.sampling(args),
        "seed": args.seed,
    }


def add_limit_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group(
        "limits",
        "A condition is rejected if it costs more than this, compared with the plain (unsteered) model.",
    )
    for name, about in LIMITS.items():
        default = getattr(Limits, name)
        about = f"{about} (default: {default or 'off'})."
        group.add_argument(LIMIT_OPTIONS[name], dest=name, type=float, metavar="X", help=about)


def limits(args: Namespace) -> Limits:
    given = {name: getattr(args, name) for name in LIMITS}
    return Limits(**{name: value for name, value in given.items() if value is not None})


def print_evaluation(evaluation: Evaluation, title: str) -> None:
    """Print the measures, how they were taken, and how the condition compares with the prompt."""
    settings, trials = evaluation.settings, evaluation.trials
    print_table(evaluation.rows, title)
    shown = {*trials, *(row["measure"] for row in evaluation.rows)}
    print_legend({term: about for term, about in LEGEND.items() if term in shown})
    print()
    print_settings(settings, trials["steered"])
    if "prompted" in trials and settings.get("examples") and not settings.get("ask"):
        print("In the prompted column, the plain model got the first few examples as earlier turns.")
    elif "prompted" in trials:
        asked = settings.get("ask") or settings.get("instruction")
        kind = "prompt" if settings.get("ask") else "system prompt"
        print(printable(f"In the prompted column, the plain model got the {kind} {asked!r}."))
    if evaluation.prompt_is_better:
        prompted, steered = (f"{trials[name].presence:.2f}" for name in ("prompted", "steered"))
        print(
            f"The prompt did better than the condition, with a presence of {prompted} against {steered}. "
            "Compare their costs above; you may not need a condition."
        )


def print_settings(settings: Mapping[str, Any], trial: Trial) -> None:
    """Say at what length and with what sampling the trial's texts were written, and what judged them."""
    temperature, top_k, top_p = (settings["sampling"][name] for name in ("temperature", "top_k", "top_p"))
    cuts = [f"top-k {top_k}" if top_k else "no top-k", f"top-p {top_p:g}" if top_p < 1 else "no top-p"]
    sampling = f"at temperature {temperature:g} with {' and '.join(cuts)}" if temperature else "greedily"
    cut = sum(sample.is_cut for sample in trial.samples)
    print(
        f"Measured on texts of up to {settings['max_new_tokens']} new tokens, sampled {sampling}. "
        f"{cut} of the {len(trial.samples)} steered texts were cut at that length."
    )
    if settings.get("thinking_off"):
        print("The model was asked not to think. Use the condition with --reasoning-effort none.")
    if judge := settings["judge"]:
        role = ""
        if settings.get("judge_searched"):
            role = " This judge also guided the search, so read the texts as well."
        elif "search_judge" in settings:
            role = f" This judge took no part in the search, which used {settings['search_judge']}."
        print(printable(f"The texts were judged by {judge}.{role}"))
    if settings.get("judged_by_likelihood"):
        print(UNVERIFIED)


def print_samples(trial: Trial, chat: bool) -> None:
    """Print a few of the trial's texts. They are evenly spaced, and not picked for quality."""
    for sample in trial.samples[:: math.ceil(len(trial.samples) / EXAMPLES)] + trial.replies[:1]:
        print()
        for label, text in ("Prompt", sample.prompt), ("Reply" if chat else "Continuation", sample.text):
            shown = text.strip()[:EXAMPLE_LENGTH] + "..." * (len(text.strip()) > EXAMPLE_LENGTH)
            print(printable(f"  {label}: " + "\n    ".join(filter(str.strip, shown.split("\n")))))
