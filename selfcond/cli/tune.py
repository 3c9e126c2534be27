"""selfcond tune"""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from selfcond.cli import options, search_options
from selfcond.errors import SelfcondError
from selfcond.io.printing import print_table, printable
from selfcond.tuning.running import tune_checkpoint

if TYPE_CHECKING:
    from selfcond.tuning.sweep import Tuning


def add_parser(commands: options.Commands) -> None:
    about = "Find and record the number of experts to force, k, that has the best effect for its cost."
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
            f"recorded in your cache, {recorded.parent}; generate and export use it where no k is given. A "
            "server reads only a table's own k, so send it the k, or tune a table from `selfcond experts`"
        )
    elif recorded:
        print(f"recorded in {recorded}; generate, serve and export use it where no k is given")
    if plot:
        print(f"plot: {plot}")
    if not tuning.k:
        if not (args.no_record or recipe.is_control):
            raise SelfcondError(f"nothing was recorded, as {tuning.why_no_k}")
        print(printable(tuning.why_no_k))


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
    print_table(rows)
    if not (best := tuning.best):
        return
    print(f"\nk = {best.k} scored best on {len(best.samples)} texts for each k, and held up on fresh ones:")
    search_options.print_samples(best, tuning.setting.chat)
    search_options.print_settings(tuning.confirmation, tuning.search.attempts[-1].trial)
    if best is tuning.trials[-1]:
        print("it is the largest k that was tried; a larger one may be stronger")
