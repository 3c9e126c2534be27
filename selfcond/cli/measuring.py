"""The options and output that `evaluate`, `steer` and `tune` share."""

from __future__ import annotations

import math
from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from selfcond.cli import options
from selfcond.io.lists import read_list, word_list
from selfcond.io.printing import printable
from selfcond.tuning.commands import Drawing
from selfcond.tuning.limits import Limits
from selfcond.tuning.options import NEW_TOKENS, TOP_K

if TYPE_CHECKING:
    from selfcond.steering.measures.trial import Trial

EXAMPLES = 3
LIMITS = {
    "perplexity": ("--max-perplexity", "times its"),
    "repetition": ("--max-repetition", "above its"),
    "empty": ("--max-empty", "above its share"),
    "fluent_below": ("--fluent-below", "a perplexity that always passes"),
    "answers": ("--min-answers", "the share of its right answers to keep"),
    "ordinary": ("--max-ordinary", "times its perplexity on ordinary text, when suppressing"),
}


def add_exam_options(parser: ArgumentParser, classifier: bool = True) -> None:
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
        options.add_sampling_options(parser, NEW_TOKENS, "the first text's", TOP_K)


def exam(args: Namespace) -> dict[str, Any]:
    words = args.words or args.words_file
    return {
        "prompts": read_list(args.prompts) if args.prompts else args.prompt,
        "questions": args.questions and read_list(args.questions),
        "words": words and word_list(words),
        "chat": args.chat,
        "max_new_tokens": args.max_new_tokens,
        "seed": args.seed,
    }


def drawing(args: Namespace) -> Drawing:
    return Drawing(args.temperature, args.top_k, args.top_p)


def add_limit_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("the most that a condition may cost, against the plain model")
    for name, (flag, about) in LIMITS.items():
        default = getattr(Limits, name)
        about = f"{about} (default: {default or 'none'})"
        group.add_argument(flag, dest=name, type=float, default=default, metavar="X", help=about)


def limits(args: Namespace) -> Limits:
    return Limits(*(getattr(args, field.name) for field in fields(Limits)))


def print_samples(trial: Trial, chat: bool) -> None:
    """Evenly spaced, not the best."""
    for sample in trial.samples[:: math.ceil(len(trial.samples) / EXAMPLES)] + trial.replies[:1]:
        print("  " + printable(" ".join((sample.prompt + " > " * chat + sample.text).split())))
