"""selfcond evaluate"""

from argparse import BooleanOptionalAction, Namespace
from pathlib import Path

from selfcond.cli import options, search_options
from selfcond.cli.options import add_column_options, columns
from selfcond.io.printing import print_table
from selfcond.store.folder import Store
from selfcond.tuning.commands import evaluate_checkpoint


def add_parser(commands: options.Commands) -> None:
    parser = options.add_command(commands, "evaluate", "Measure a condition's effect and its cost.", run)
    add = parser.add_argument
    add("--condition", type=Path, required=True, metavar="FILE", help="a saved one")
    add("--concept", help="its experts judge (default: those that `steer` saved with the condition)")
    add("--out", type=Path, metavar="FILE.json", help="write the measures and every text")
    add("--chat", action=BooleanOptionalAction, help="prompts are messages (default: as `steer` was run)")
    add("--suppress", action=BooleanOptionalAction, help="the concept is to go (default: likewise)")
    add("--texts", type=options.whole(1), metavar="N", help="how many to draw (default: 96)")
    add("--ask", metavar="TEXT", help="asks for the concept, around {prompt}; '' leaves that column out")
    add("--rater", metavar="MODEL", help="gives the texts' perplexity (default: the plain model)")
    add("--any-model", action="store_true", help="accept a file made on a fine-tune's base model")
    search_options.add_evaluation_options(parser)
    options.add_sampling_options(parser, search_options.FULL_LENGTH, "the first text's")
    add_column_options(parser)
    options.add_model_options(parser)


def run(args: Namespace) -> None:
    checkpoint = options.checkpoint(args)
    evaluation = evaluate_checkpoint(
        checkpoint,
        args.condition,
        args.concept,
        rater=args.rater and checkpoint.with_name(args.rater),
        columns=columns(args),
        store=Store.cache(),
        progress=not args.quiet,
        **{
            name: getattr(args, name)
            for name in ("out", "suppress", "texts", "ask", "any_model", "classifier")
        },
        **search_options.evaluation_settings(args),
    )
    settings = evaluation.settings
    origin = " from model-written prompts" * settings["bundled_prompts"]
    print_table(
        evaluation.rows, f"{evaluation.concept}: {settings['prompts']} texts{origin}, with 95% intervals"
    )
    search_options.print_settings(settings, evaluation.trials["steered"])
    print()
    search_options.print_samples(evaluation.trials["steered"], settings["chat"])
