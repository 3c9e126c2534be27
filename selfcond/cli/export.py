"""selfcond export"""

from argparse import Namespace
from pathlib import Path

from selfcond.cli import options
from selfcond.export.running import export_checkpoint
from selfcond.io.files import format_size
from selfcond.io.printing import counted, printable


def add_parser(commands: options.Commands) -> None:
    about = "Save a model with a condition built into its weights, or save a control vector for llama.cpp."
    parser = options.add_command(commands, "export", about, run)
    about = "Force this many units of each concept (default: the k that `selfcond tune` recorded)."
    parser.add_argument("-k", type=options.whole(0), help=about)
    about = "Write the model to this new or empty folder, or a control vector to this .gguf file."
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER|FILE.gguf", help=about)
    about = "Export a chat model for plain prompts only, even if the condition breaks its chat replies."
    parser.add_argument("--plain-completion", action="store_true", help=about)
    about = "Seed the choice of units for --kind random (default: 0)."
    parser.add_argument("--seed", type=options.whole(0), default=0, help=about)
    options.add_steering_options(
        parser,
        "An export acts at every position, so only the value all is accepted. Give it to export a condition "
        "that was saved to act only on the reply.",
    )
    options.add_model_options(
        parser, dtype="the checkpoint's own, on a CPU too", default="the one that --condition was made on"
    )


def run(args: Namespace) -> None:
    condition = export_checkpoint(
        options.checkpoint(args),
        options.sources(args),
        args.out,
        options.recipe(args, args.k),
        plain_completion=args.plain_completion,
    )
    out, layers = printable(str(args.out)), len(condition.layers)
    if args.out.expanduser().is_file():
        print(f"The control vector is saved as {out}. It shifts {layers} of the model's blocks.")
        print("Pass it to llama.cpp as --control-vector, or to selfcond as --condition.")
        return
    size = format_size(sum(file.stat().st_size for file in args.out.expanduser().rglob("*")))
    print(f"The steered model is saved in the folder {out} ({size}).")
    print(
        f"The condition changes {counted(len(condition), 'unit')} in {counted(layers, 'layer')}. It is now "
        "part of the weights, so the model runs without selfcond."
    )
