"""selfcond tune"""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from selfcond.cli import options, search_options
from selfcond.errors import SelfcondError
from selfcond.io.printing import print_legend, print_table, printable
from selfcond.tuning.running import tune_checkpoint

if TYPE_CHECKING:
    from selfcond.tuning.sweep import Tuning

LEGEND = {
    "k": "This many experts were forced. With 0, the model is plain.",
    "presence": "This says how much the texts show the concept, from 0 to 1, with its standard error.",
    "perplexity": "This says how much the texts surprise the plain model; lower is more fluent.",
    "repetition": "This is the share of a text's token pairs that repeat an earlier pair.",
    "empty": "This is the share of texts that are blank.",
    "answers": "This is the share of factual questions that were answered correctly.",
    "ordinary": "This is the steered model's perplexity on ordinary text.",
    "within limits": "A k is rejected if it exceeds the limits. Options such as --max-perplexity set them.",
}


def add_parser(commands: options.Commands) -> None:
    about = "Find and record k, the number of experts to force that steers best while the text stays fluent."
    parser = options.add_command(commands, "tune", about, run)
    options.add_k_list(parser, "Try these values of k (default: 5 to 500, and more on a large model).")
    about = "Generate N texts for each prompt and k (default: enough to make 32 for each k)."
    parser.add_argument("-n", type=options.whole(1), help=about)
    parser.add_argument("--chat", action="store_true", help="Treat prompts as messages to a chat model.")
    search_options.add_evaluation_options(parser, all_judges=False)
    search_options.add_limit_options(parser)
    group = parser.add_argument_group("output")
    plot = group.add_mutually_exclusive_group()
    about = "Save the plot of the sweep in this file (default: NAME-tune.png, beside the table)."
    plot.add_argument("--plot", type=Path, metavar="FILE", help=about)
    plot.add_argument("--no-plot", action="store_true", help="Do not save a plot.")
    group.add_argument("--out", type=Path, metavar="FILE.jsonl", help="Save each text with its measures.")
    about = "Only print the best k; do not record it for generate, serve and export."
    group.add_argument("--no-record", action="store_true", help=about)
    options.add_sampling_options(
        parser, search_options.SEARCH_LENGTH, "Every k uses the same seeds, starting from this one"
    )
    options.add_steering_options(parser, saved=False)
    options.add_model_options(parser)


def run(args: Namespace) -> None:
    recipe = options.recipe(args)
    tuning, recorded, plot = tune_checkpoint(
        options.checkpoint(args),
        options.sources(args),
        recipe,
        options.k_list(args) or None,
        limits=search_options.limits(args),
        record=not args.no_record,
        plot=args.plot or not args.no_plot,
        progress=not args.quiet,
        on_measured=_report,
        n=args.n,
        out=args.out,
        **search_options.evaluation_settings(args),
    )
    if recorded and recorded.suffix == ".json":
        print(
            f"This k is recorded in your cache, {recorded.parent}. The commands generate and export use it "
            "when you give no k.\nA server does not read your cache. Send it the k, or tune "
            "a table from `selfcond experts`."
        )
    elif recorded:
        print(
            f"This k is recorded in {recorded}. The commands generate, serve and export use it when you "
            "give no k."
        )
    if plot:
        print(f"The plot of the sweep is saved as {plot}.")
    if not tuning.k:
        if not (args.no_record or recipe.is_control):
            raise SelfcondError(f"nothing was recorded, because {tuning.why_no_k}")
        print(printable(f"\nNo k was chosen, because {tuning.why_no_k}."))


def _report(tuning: Tuning) -> None:
    rows: list[dict[str, object]] = []
    for trial in tuning.trials:
        exceeded = tuning.exceeded_limits(trial)
        rows.append(
            {
                "k": trial.k,
                "presence": f"{trial.presence:.2f} ± {trial.presence_error:.2f}",
                "perplexity": f"{trial.perplexity:10.1f}",
                "repetition": f"{trial.repetition:10.2f}",
                "empty": f"{trial.empty:5.2f}",
                **{n: f"{getattr(trial, n):7.2f}" for n in ("answers", "ordinary") if n in tuning.bounds},
                "within limits": f"no: {', '.join(exceeded)}" if exceeded else "yes",
            }
        )
    print(printable(f"Each row describes the texts that were generated for {tuning.concept} with one k:\n"))
    print_table(rows)
    print_legend({column: LEGEND[column] for column in rows[0]})
    if not (best := tuning.best):
        return
    print(
        f"\nk = {best.k} scored best, with {len(best.samples)} texts for each k. It passed a second test "
        "on new texts.\nThese are some of its texts:\n"
    )
    search_options.print_samples(best, tuning.setting.chat)
    print()
    search_options.print_settings(tuning.confirmation, tuning.search.attempts[-1].trial)
    if best is tuning.trials[-1]:
        print("This is the largest k that was tried, so a larger one may be stronger.")
