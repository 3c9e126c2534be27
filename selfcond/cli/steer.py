"""selfcond steer"""

from argparse import Namespace
from pathlib import Path

from selfcond.cli import options, search_options
from selfcond.cli.options import add_column_options, columns
from selfcond.io.printing import print_table, printable
from selfcond.steering.options import METHODS, SUPPRESSING_METHODS
from selfcond.tuning.commands import steer_checkpoint


def add_parser(commands: options.Commands) -> None:
    parser = options.add_command(commands, "steer", "Find, confirm and save the best condition.", run)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("concept", nargs="?", metavar="CONCEPT", help="a file or a bundled name")
    source.add_argument("--about", metavar="TEXT", help="a subject; a chat model writes NAME.json about it")
    add = parser.add_argument
    add("--writer", metavar="MODEL", help="that chat model (default: --model)")
    add("--sentences", type=int, metavar="N", help="keep at most so many written sentences of each class")
    add("--replace", action="store_true", help="write NAME.json even if it exists")
    add("--out", type=Path, required=True, metavar="NAME.parquet", help="the condition's file")
    add("--chat", action="store_true", help="steer a chat model's replies")
    add("--suppress", action="store_true", help="remove the concept")
    ways = list(dict.fromkeys(METHODS + SUPPRESSING_METHODS))
    add("--ways", nargs="+", choices=ways, metavar="WAY", help=f"try only some of {', '.join(ways)}")
    add("--foldable", action="store_true", help="try only conditions that `export` can take")
    search_options.add_evaluation_options(parser)
    options.add_sampling_options(parser, search_options.SEARCH_LENGTH, "the first text's")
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
    print(printable(f"{evaluation.concept}: {evaluation.settings['way']}, the best of {tried}"))
    print_table(evaluation.rows, f"On {evaluation.settings['prompts']} fresh texts, with 95% intervals:")
    search_options.print_settings(evaluation.settings, evaluation.trials["steered"])
    print()
    search_options.print_samples(evaluation.trials["steered"], args.chat)
    if args.about:
        print(f"\nthe model-written sentences are in {args.out.with_suffix('.json')}", end="")
    generate = "generate --chat" if args.chat else "generate"
    print(f"\nsaved {args.out}; give it to {generate} or evaluate as --condition, or serve its folder")
