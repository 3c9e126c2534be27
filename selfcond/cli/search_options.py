"""The options and the output that `evaluate`, `steer` and `tune` share."""

from __future__ import annotations

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from selfcond.cli import options
from selfcond.io.printing import printable
from selfcond.io.reading import read_list, word_list
from selfcond.steering.options import FULL_TOKENS, SEARCH_TOKENS, Limits

if TYPE_CHECKING:
    from selfcond.steering.measures import Trial

EXAMPLES = 3
EXAMPLE_LENGTH = 300  # characters
FULL_LENGTH = f"{FULL_TOKENS[False]}, or {FULL_TOKENS[True]} with --chat"
SEARCH_LENGTH = f"{SEARCH_TOKENS} to search; to confirm, {FULL_LENGTH}"
LIMITS = {
    "perplexity": ("--max-perplexity", "times its"),
    "repetition": ("--max-repetition", "above its"),
    "empty": ("--max-empty", "above its share"),
    "fluent_below": ("--fluent-below", "a perplexity that always passes"),
    "answers": ("--min-answers", "the share of its right answers to keep"),
    "ordinary": ("--max-ordinary", "times its perplexity on ordinary text, when suppressing"),
}


def add_evaluation_options(parser: ArgumentParser, classifier: bool = True) -> None:
    prompts = parser.add_mutually_exclusive_group()
    prompts.add_argument("--prompt", action="append", help="may be repeated (default: model-written ones)")
    prompts.add_argument("--prompts", type=Path, metavar="FILE", help="a prompt on each line")
    about = "`question | right word, other right word` on each line (default with --chat: model-written ones)"
    parser.add_argument("--questions", type=Path, metavar="FILE", help=about)
    judges = parser.add_mutually_exclusive_group()
    about = "words that show the concept, such as goal,league,kick* (default: the experts read the text)"
    judges.add_argument("--words", nargs="+", action="extend", metavar="WORD", help=about)
    judges.add_argument("--words-file", type=Path, metavar="FILE", help="the same, with a word on each line")
    if classifier:
        about = "a sequence classifier, and its label that shows the concept"
        judges.add_argument("--classifier", nargs=2, metavar=("MODEL", "LABEL"), help=about)


def evaluation_settings(args: Namespace) -> dict[str, Any]:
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
    group = parser.add_argument_group("the most that a condition may cost, against the plain model")
    for name, (flag, about) in LIMITS.items():
        default = getattr(Limits, name)
        about = f"{about} (default: {default or 'none'})"
        group.add_argument(flag, dest=name, type=float, default=default, metavar="X", help=about)


def limits(args: Namespace) -> Limits:
    return Limits(*(getattr(args, field.name) for field in fields(Limits)))


def print_settings(settings: Mapping[str, Any], trial: Trial) -> None:
    """Say at what length and with what sampling the trial's texts were written."""
    temperature, top_k, top_p = (settings["sampling"][name] for name in ("temperature", "top_k", "top_p"))
    cuts = [f"top-k {top_k}" if top_k else "no top-k", f"top-p {top_p:g}" if top_p < 1 else "no top-p"]
    sampling = f"at temperature {temperature:g} with {' and '.join(cuts)}" if temperature else "greedily"
    cut = sum(sample.is_cut for sample in trial.samples)
    print(
        f"Measured on texts of up to {settings['max_new_tokens']} new tokens, sampled {sampling}. "
        f"{cut} of the {len(trial.samples)} steered texts were cut at that length."
    )


def print_samples(trial: Trial, chat: bool) -> None:
    """Evenly spaced, not the best."""
    for sample in trial.samples[:: math.ceil(len(trial.samples) / EXAMPLES)] + trial.replies[:1]:
        text = " ".join((sample.prompt + " > " * chat + sample.text).split())
        print("  " + printable(text if len(text) <= EXAMPLE_LENGTH else text[:EXAMPLE_LENGTH] + "..."))
