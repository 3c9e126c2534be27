"""selfcond steer"""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from selfcond.cli import options, search_options
from selfcond.cli.options import add_column_options, columns
from selfcond.io.printing import printable
from selfcond.steering.options import (
    LIMIT_OPTIONS,
    METHODS,
    SUPPRESSING_METHODS,
    NothingWorks,
)
from selfcond.tuning.commands import steer_checkpoint

if TYPE_CHECKING:
    from selfcond.steering.evaluate import Evaluation
    from selfcond.steering.search import Search
    from selfcond.steering.steer import SteerResult

SHOWN_CANDIDATES = 3  # after a search that failed
ABOUT_NOTE = (
    "--about makes a topic: the model will write about this subject, and will not follow it as an order. "
    "For a behaviour, such as a length or a style, use --instruction."
)


def add_parser(commands: options.Commands) -> None:
    about = "Search for the best condition that steers a model to a concept or an instruction, and save it."
    parser = options.add_command(commands, "steer", about, run)
    source = parser.add_mutually_exclusive_group(required=True)
    about = "Steer to this concept, which is a file of sentences or a bundled name such as football."
    source.add_argument("concept", nargs="?", metavar="CONCEPT", help=about)
    about = (
        "Steer to this topic. A chat model writes sentences about it, which are saved as NAME.json. For a "
        "behaviour, such as a length or a style, use --instruction."
    )
    source.add_argument("--about", metavar="TEXT", help=about)
    about = (
        "Make a chat model reply as this system prompt asks, with no such prompt. Give a judge if one fits. "
        "For words to avoid, add --suppress and --words."
    )
    source.add_argument("--instruction", metavar="TEXT", help=about)
    about = (
        "Make a chat model reply like these examples. Give a table with `prompt` and `reply`, or "
        "JSON Lines with `messages`."
    )
    source.add_argument("--examples", type=Path, metavar="FILE", help=about)
    add = parser.add_argument
    add(
        "--out",
        type=Path,
        required=True,
        metavar="FILE",
        help="Save the condition here, such as conditions/NAME.parquet.",
    )
    add("--chat", action="store_true", help="Steer a chat model's replies.")
    add("--suppress", action="store_true", help="Remove the concept from texts instead of adding it.")
    about = (
        f"Try only these methods, out of {', '.join(METHODS)}; "
        f"with --suppress, out of {', '.join(SUPPRESSING_METHODS)} "
        "(default: all, but transport and sum add a concept only if no shifts can be fitted)."
    )
    methods = list(dict.fromkeys(METHODS + SUPPRESSING_METHODS))
    add("--ways", nargs="+", choices=methods, metavar="METHOD", help=about)
    add(
        "--foldable", action="store_true", help="Try only conditions that `export` can fold into the weights."
    )
    about = (
        "Compare the winner with this prompt, such as '{prompt} Be cheerful.' (default: ask for the concept "
        "by name)."
    )
    add("--ask", metavar="TEXT", help=about)
    add = parser.add_argument_group("with --about").add_argument
    add("--writer", metavar="MODEL", help="Write the sentences with this chat model (default: --model).")
    about = "Keep at most N positives and N negatives (default: 110 and 200)."
    add("--sentences", type=int, metavar="N", help=about)
    add("--replace", action="store_true", help="Overwrite NAME.json if it exists.")
    search_options.add_evaluation_options(parser)
    options.add_sampling_options(
        parser, search_options.SEARCH_LENGTH, "Sample the texts with seeds derived from this one"
    )
    search_options.add_limit_options(parser)
    options.add_response_options(parser)
    add_column_options(parser)
    options.add_model_options(parser)


def run(args: Namespace) -> None:
    try:
        steering = _steer(args)
    except NothingWorks as error:
        if error.search and error.evaluation:
            _print_failure(error.search, error.evaluation)
        if error.prompted:
            print("No shifts were fitted. With the instruction in its prompt, the model replies like this:")
            search_options.print_samples(error.prompted, chat=True)
        if args.about:
            print(f"\n{ABOUT_NOTE}")
        raise
    evaluation, tried = steering.evaluation, len(steering.search.trials)
    settings = evaluation.settings
    print(
        printable(
            f"For {evaluation.concept}, the best of {tried} candidates uses the method {settings['way']}."
        )
    )
    if "strength" in settings["way"]:
        print("The condition has that strength built in, so you need not give --strength.")
    title = f"It was tested on {settings['prompts']} texts from new prompts. The brackets hold 95% intervals."
    search_options.print_evaluation(evaluation, title)
    print(f"Compared with the plain model, the condition stays within these limits: {_limits(evaluation)}.\n")
    print("These are some of the steered texts:")
    search_options.print_samples(evaluation.trials["steered"], settings["chat"])
    if args.about:
        print(f"\n{ABOUT_NOTE}\nThe model-written sentences are in {args.out.with_suffix('.json')}.")
    generate = "generate --chat" if settings["chat"] else "generate"
    print(printable(f"\nThe condition is saved as {args.out}."))
    print(f"Pass it to `selfcond {generate}` or `selfcond evaluate` as --condition, or serve its folder.")


def _steer(args: Namespace) -> SteerResult:
    checkpoint = options.checkpoint(args)
    return steer_checkpoint(
        checkpoint,
        args.out,
        args.concept,
        writer=args.writer and checkpoint.with_name(args.writer),
        columns=columns(args),
        limits=search_options.limits(args),
        **{
            name: getattr(args, name)
            for name in ("about", "sentences", "replace", "suppress", "ways", "foldable", "classifier")
        },
        **{name: getattr(args, name) for name in ("instruction", "examples", "pattern", "max_words", "ask")},
        **search_options.evaluation_settings(args),
        **options.response_settings(args),
    )


def _limits(evaluation: Evaluation) -> str:
    return ", ".join(
        f"{LIMIT_OPTIONS[name]} {value:g}" for name, value in evaluation.settings["limits"].items()
    )


def _print_failure(search: Search, evaluation: Evaluation) -> None:
    print(f"None of the {len(search.trials)} candidates was confirmed. These came closest:")
    for trial, rule, is_fresh in search.closest[:SHOWN_CANDIDATES]:
        texts = f"{len(trial.samples)} {'new texts' if is_fresh else 'texts of the search'}"
        print(printable(f"\nThe method {trial.label} reached a presence of {trial.presence:.2f} on {texts}."))
        for fault in rule.faults(trial):
            print(f"  It failed because {fault}.")
        search_options.print_samples(trial, evaluation.settings["chat"])
    title = "These are the measures of the first of them. The brackets hold 95% intervals."
    search_options.print_evaluation(evaluation, title)
    print(f"The limits in force were {_limits(evaluation)}.")
