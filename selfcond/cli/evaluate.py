"""selfcond evaluate"""

from argparse import BooleanOptionalAction, Namespace
from pathlib import Path

from selfcond.cli import options, search_options
from selfcond.cli.options import add_column_options, columns
from selfcond.store.folder import Store
from selfcond.tuning.commands import evaluate_checkpoint


def add_parser(commands: options.Commands) -> None:
    about = "Measure a saved condition's effect and cost, beside the plain model and beside prompting."
    parser = options.add_command(commands, "evaluate", about, run)
    add = parser.add_argument
    add("--condition", type=Path, required=True, metavar="FILE", help="Measure this saved condition.")
    about = "Judge the texts with this concept's probe (default: the judge that `steer` saved)."
    add("--concept", help=about)
    add("--out", type=Path, metavar="FILE.json", help="Save the measures and every text in this file.")
    about = "Treat the prompts as chat messages (default: as when the condition was made)."
    add("--chat", action=BooleanOptionalAction, help=about)
    about = "Measure how well the condition removes the concept (default: as when `steer` made it)."
    add("--suppress", action=BooleanOptionalAction, help=about)
    add("--texts", type=options.whole(1), metavar="N", help="Generate N texts (default: 96).")
    about = (
        "Compare the condition with this prompt, such as '{prompt} Be cheerful.'; '' leaves that "
        "comparison out (default: ask for the concept by name)."
    )
    add("--ask", metavar="TEXT", help=about)
    add("--rater", metavar="MODEL", help="Measure the texts' perplexity with this model (default: --model).")
    about = "Accept a condition made on another model with the same layers, such as a fine-tune's base model."
    add("--any-model", action="store_true", help=about)
    search_options.add_evaluation_options(parser)
    options.add_sampling_options(parser, search_options.FULL_LENGTH, "Text i is sampled with seed + i")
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
            for name in ("out", "suppress", "texts", "ask", "any_model", "classifier", "pattern", "max_words")
        },
        **search_options.evaluation_settings(args),
    )
    settings = evaluation.settings
    origin = " from model-written prompts" * settings["bundled_prompts"]
    tested = f"The condition {evaluation.concept} was tested on {settings['prompts']} texts{origin}."
    title = f"{tested} The brackets hold 95% intervals."
    search_options.print_evaluation(evaluation, title)
    print("\nThese are some of the steered texts:")
    search_options.print_samples(evaluation.trials["steered"], settings["chat"])
