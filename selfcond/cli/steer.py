"""selfcond steer"""

from argparse import Namespace
from pathlib import Path

from selfcond.cli import options, search_options
from selfcond.cli.options import add_column_options, columns
from selfcond.io.printing import print_table, printable
from selfcond.steering.options import METHODS, SUPPRESSING_METHODS
from selfcond.tuning.commands import steer_checkpoint


def add_parser(commands: options.Commands) -> None:
    about = "Search for the best condition that steers a model to a concept, confirm it and save it."
    parser = options.add_command(commands, "steer", about, run)
    source = parser.add_mutually_exclusive_group(required=True)
    about = "Steer to this concept, which is a file of sentences or a bundled name such as football."
    source.add_argument("concept", nargs="?", metavar="CONCEPT", help=about)
    about = "Have a chat model write the concept's sentences about this subject, saved as NAME.json."
    source.add_argument("--about", metavar="TEXT", help=about)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="NAME.parquet", help="Save the condition in this file.")
    add("--chat", action="store_true", help="Steer a chat model's replies.")
    add("--suppress", action="store_true", help="Remove the concept from texts instead of adding it.")
    about = (
        f"Try only these methods, out of {', '.join(METHODS)}; "
        f"with --suppress, out of {', '.join(SUPPRESSING_METHODS)} (default: all)."
    )
    methods = list(dict.fromkeys(METHODS + SUPPRESSING_METHODS))
    add("--ways", nargs="+", choices=methods, metavar="METHOD", help=about)
    add(
        "--foldable", action="store_true", help="Try only conditions that `export` can fold into the weights."
    )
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
    checkpoint = options.checkpoint(args)
    steering = steer_checkpoint(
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
        **search_options.evaluation_settings(args),
        **options.response_settings(args),
    )
    evaluation, tried = steering.evaluation, len(steering.search.trials)
    print(printable(f"{evaluation.concept}: {evaluation.settings['way']}, the best of {tried} candidates"))
    print_table(evaluation.rows, f"On {evaluation.settings['prompts']} fresh texts, with 95% intervals:")
    search_options.print_settings(evaluation.settings, evaluation.trials["steered"])
    print()
    search_options.print_samples(evaluation.trials["steered"], args.chat)
    if args.about:
        print(f"\nthe model-written sentences are in {args.out.with_suffix('.json')}", end="")
    generate = "generate --chat" if args.chat else "generate"
    print(f"\nsaved {args.out}; give it to {generate} or evaluate as --condition, or serve its folder")
