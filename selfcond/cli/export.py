"""selfcond export"""

from argparse import Namespace
from pathlib import Path

from selfcond.cli import options
from selfcond.export.running import export_checkpoint
from selfcond.io.files import format_size


def add_parser(commands: options.Commands) -> None:
    parser = options.add_command(
        commands, "export", "Fold a condition into the weights, and write an ordinary model folder.", run
    )
    about = "Force this many units of each concept (default: the k that `selfcond tune` recorded)."
    parser.add_argument("-k", type=options.whole(0), help=about)
    about = "Write the model to this new or empty folder."
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help=about)
    about = "Export a chat model even if the condition breaks its replies."
    parser.add_argument("--plain-completion", action="store_true", help=about)
    about = "Seed the choice of units for --kind random (default: 0)."
    parser.add_argument("--seed", type=options.whole(0), default=0, help=about)
    options.add_steering_options(
        parser,
        "Weights act at every position, so only all is accepted. Give it to export a condition that was "
        "saved for the reply.",
    )
    options.add_model_options(parser, dtype="the checkpoint's own, on a CPU too")


def run(args: Namespace) -> None:
    condition = export_checkpoint(
        options.checkpoint(args),
        options.sources(args),
        args.out,
        options.recipe(args, args.k),
        plain_completion=args.plain_completion,
    )
    size = format_size(sum(file.stat().st_size for file in args.out.expanduser().rglob("*")))
    print(f"wrote {args.out} ({size}): {len(condition):,} units folded into {len(condition.layers)} sites")
