"""selfcond export"""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from selfcond.cli import options, steering
from selfcond.errors import SelfcondError
from selfcond.export.folder import check_folder
from selfcond.io.files import format_size

if TYPE_CHECKING:
    import torch


def add_parser(commands: options.Commands) -> None:
    parser = options.add_command(
        commands, "export", "Fold a condition into the weights, and write an ordinary model folder.", run
    )
    parser.add_argument("-k", type=options.whole(0), help="units to force, of each concept")
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="a new or empty folder")
    parser.add_argument(
        "--plain-completion", action="store_true", help="export a chat model even if its replies break"
    )
    parser.add_argument("--seed", type=options.whole(0), default=0, help="for --kind random (default: 0)")
    steering.add_steering_options(parser)
    options.add_model_options(parser, dtype="the checkpoint's, on a CPU too")


def run(args: Namespace) -> None:
    if args.k is None and args.kind != "aura":
        raise SelfcondError("give -k, the number of units to force; `selfcond tune` finds a good one")
    if args.k is not None and args.kind == "aura":
        raise SelfcondError("aura takes no k, since it damps every unit above chance; leave -k out")
    check_folder(args.out)
    sources = steering.read_sources(args)

    from selfcond.conditions.condition import combine
    from selfcond.export.writing import export

    # Experts are found as every other command finds them, in fp32 on a CPU, whatever dtype is written.
    as_written = Namespace(**vars(args) | {"dtype": args.dtype or "auto"})
    model, tokenizer = options.open_model(as_written)
    _check_model(args, model)
    if reopen := bool(args.concept) and not args.dtype and _is_narrow_on_cpu(model):
        del model
        model, tokenizer = options.open_model(args)
    tables = steering.find_tables(args, sources, model, tokenizer, args.k or 0)
    condition = combine(*(steering.make_condition(args, table, args.k, args.seed) for table in tables))
    if reopen:
        del model
        model, tokenizer = options.open_model(as_written)
    export(model, tokenizer, condition, args.out, plain_completion=args.plain_completion)
    size = format_size(sum(file.stat().st_size for file in args.out.rglob("*")))
    print(f"wrote {args.out} ({size}): {len(condition):,} units folded into {len(condition.layers)} sites")


def _check_model(args: Namespace, model: torch.nn.Module) -> None:
    """Refuse what can be known before any experts are found."""
    from selfcond.export.biases import check_some_bias
    from selfcond.export.folding import check_foldable
    from selfcond.model.anatomy import unwrap
    from selfcond.model.sites import find_sites, select_sites

    layout = find_sites(inner := unwrap(model))
    check_foldable(inner, layout)
    if args.concept and args.k and args.strength and args.kind != "det0":
        sites = select_sites(list(layout.sites.values()), args.sites)
        check_some_bias(inner, layout, [site.name for site in sites])
    check_folder(args.out, sum(weight.nbytes for weight in model.parameters()))


def _is_narrow_on_cpu(model: torch.nn.Module) -> bool:
    weight = next(model.parameters())
    return weight.is_cpu and weight.element_size() < 4
