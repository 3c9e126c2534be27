"""The options that say which conditions to force, shared by the commands that force them."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from selfcond.cli import options
from selfcond.concepts import Concept, load_concept
from selfcond.errors import SelfcondError, check_number
from selfcond.tuning.setting import Setting

if TYPE_CHECKING:
    import torch

    from selfcond.conditions.condition import Condition
    from selfcond.experts.table import Experts
    from selfcond.model.anatomy import Tokenizer
    from selfcond.tuning.record import CachedK


def add_steering_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("condition")
    source = group.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--concept", action="append", help="find this concept's experts first; may be repeated"
    )
    source.add_argument(
        "--experts", action="append", type=Path, metavar="FILE", help="a table; may be repeated"
    )
    group.add_argument(
        "--kind",
        choices=["top", "bottom", "random", "det0", "aura"],
        default="top",
        help="top (default) steers to the concept; bottom and random are controls; det0 and aura suppress",
    )
    group.add_argument(
        "--value",
        choices=["on_mean", "on_p50", "on_p90", "off_mean"],
        help="what to force (default: on_mean)",
    )
    group.add_argument(
        "--strength", type=float, default=1.0, help="0 is the plain model, 1 (default) all the way"
    )
    group.add_argument(
        "--any-model", action="store_true", help="accept a table made on a fine-tune's base model"
    )
    options.add_response_options(parser)


def read_sources(args: Namespace) -> list[Concept | Experts]:
    """Read the concepts or tables, which needs no model."""
    check_number("--strength", args.strength)
    if args.value and args.kind in ("det0", "aura"):
        raise SelfcondError(f"{args.kind} suppresses units and forces no value; leave --value out")
    if args.concept:
        return [load_concept(source) for source in args.concept]
    if args.sites:
        raise SelfcondError(
            "--sites applies when experts are found; give --concept, or pass it to `selfcond experts`"
        )
    from selfcond.experts.files import load_experts

    tables = [load_experts(path) for path in args.experts]
    if args.pool != "max" and any(table.pool != args.pool for table in tables):
        raise SelfcondError(
            f"the table was not made with --pool {args.pool}; give --concept, or leave it out"
        )
    return [table.any_model() if args.any_model else table for table in tables]


def find_tables(
    args: Namespace,
    sources: Sequence[Concept | Experts],
    model: torch.nn.Module,
    tokenizer: Tokenizer,
    largest_k: int,
    needs_tuned: bool = False,
) -> list[Experts]:
    """A table for each source, running the model on those that are concepts.

    With `needs_tuned`, each table's `tuned_k` is the k that was tuned for these very options.
    """
    from selfcond.experts.finding import count_units, find_all_experts

    ks = [_tuned_k(args, model, source) for source in sources] if needs_tuned else []
    tables = [source for source in sources if not isinstance(source, Concept)]
    if concepts := [source for source in sources if isinstance(source, Concept)]:
        if largest_k > (units := count_units(model, args.sites)):
            raise SelfcondError(f"k is {largest_k:,}, but the model has {units:,} units; give a smaller k")
        tables = list(find_all_experts(model, tokenizer, concepts, **options.response_settings(args)))
    if not needs_tuned:
        return tables
    return [replace(table, tuned={setting(args).mode: k}) for table, k in zip(tables, ks, strict=True)]


def make_condition(args: Namespace, experts: Experts, k: int | None, seed: int = 0) -> Condition:
    return experts.condition(args.kind, k, args.value, strength=args.strength, seed=seed)


def setting(args: Namespace) -> Setting:
    """For a command that also has --chat and --positions."""
    return Setting(args.chat, args.kind, args.value, args.strength, args.positions)


def cached_k(args: Namespace, model: torch.nn.Module, source: Concept | Experts) -> CachedK:
    from selfcond.tuning.record import CachedK

    return CachedK.of(model, source, setting(args), args.sites, args.pool)


def _tuned_k(args: Namespace, model: torch.nn.Module, source: Concept | Experts) -> int:
    wanted = setting(args)
    if wanted.is_control:
        raise SelfcondError(f"--kind {args.kind} is a control and has no tuned k; give -k")
    name, in_table = (source.name, {}) if isinstance(source, Concept) else (source.concept, source.tuned)
    # The cache comes first: recording a k in a table removes the cached one.
    if k := cached_k(args, model, source).read() or in_table.get(wanted.key):
        return k
    raise SelfcondError(
        f"{name} has no tuned k for {wanted.key}; give -k, or first run `{wanted.command}` with the same "
        f"model and {'concept' if isinstance(source, Concept) else 'table'}"
    )
