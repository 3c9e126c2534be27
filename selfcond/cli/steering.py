"""The options that say which conditions to force, shared by the commands that force them."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from selfcond.cli import options
from selfcond.cli.concept_set import add_column_options, columns
from selfcond.conditions.recipe import KINDS, POSITIONS, VALUES, Recipe
from selfcond.steering.sources import Sources


def add_steering_options(
    parser: ArgumentParser, about_positions: str = "default: reply with --chat, else all", saved: bool = True
) -> None:
    """`saved` offers --condition."""
    group = parser.add_argument_group("condition")
    source = group.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--concept", action="append", help="find this concept's experts first; may be repeated"
    )
    source.add_argument(
        "--experts", action="append", type=Path, metavar="FILE", help="a table; may be repeated"
    )
    if saved:
        source.add_argument(
            "--condition", action="append", type=Path, metavar="FILE", help="a saved one; may be repeated"
        )
    group.add_argument(
        "--kind",
        choices=KINDS,
        default="top",
        help="top (default) steers to the concept; bottom and random are controls; det0 and aura suppress",
    )
    group.add_argument("--value", choices=VALUES, help="what to force (default: on_mean)")
    group.add_argument(
        "--strength", type=float, default=1.0, help="0 is the plain model, 1 (default) all the way"
    )
    group.add_argument("--positions", choices=POSITIONS, help=about_positions)
    group.add_argument("--forced-tokens", type=int, metavar="N", help="force only the first N new tokens")
    group.add_argument("--skip-first", action="store_true", help="leave a text's first token alone")
    group.add_argument(
        "--any-model", action="store_true", help="accept a file made on a fine-tune's base model"
    )
    options.add_response_options(parser)
    add_column_options(parser)


def recipe(args: Namespace, k: int | None = None) -> Recipe:
    limits = args.forced_tokens, args.skip_first
    return Recipe("", args.kind, k, args.value, args.strength, args.positions, args.seed, *limits)


def sources(args: Namespace) -> Sources:
    finding = options.response_settings(args) if args.concept else {"sites": args.sites, "pool": args.pool}
    files = args.concept, args.experts, vars(args).get("condition")
    concepts, experts, conditions = (given or () for given in files)
    return Sources(concepts, experts, conditions, args.any_model, columns(args), finding)
