"""The options that several commands share."""

from __future__ import annotations

import json
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace, _ArgumentGroup, _SubParsersAction
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from selfcond.catalog.sources import Sources
from selfcond.concepts import Columns, ConceptSet
from selfcond.conditions.recipe import KINDS, POSITIONS, VALUES, Recipe
from selfcond.errors import SelfcondError
from selfcond.model.checkpoint import Checkpoint
from selfcond.sampling import Sampling
from selfcond.store.folder import Store

if TYPE_CHECKING:
    import torch

    from selfcond.model.anatomy import Tokenizer

Commands = _SubParsersAction


def add_command(commands: Commands, name: str, about: str, run: Callable[[Namespace], Any]) -> ArgumentParser:
    parser: ArgumentParser = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
    parser.set_defaults(run=run)
    return parser


def whole(least: int) -> Callable[[str], int]:
    """Return an argparse type for whole numbers of at least `least`."""

    def parse(text: str) -> int:
        if not (text.strip().isdecimal() and int(text) >= least):
            raise ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        return int(text)

    return parse


def add_k_list(parser: ArgumentParser, about: str) -> None:
    """-k 0 30, -k 0,30 and -k 0 -k 30 all give `k_list(args) == [0, 30]`."""
    parser.add_argument(
        "-k", type=lambda text: list(map(whole(0), text.split(","))), nargs="+", action="extend", help=about
    )


def k_list(args: Namespace) -> list[int]:
    return [k for part in args.k or [] for k in part]


def add_model_options(
    parser: ArgumentParser, dtype: str = "fp32 on a CPU, and the checkpoint's own on a GPU", default: str = ""
) -> None:
    """`dtype` and `default` describe the defaults of --dtype and --model. Without one, --model is needed."""
    group = parser.add_argument_group("model")
    about = "Load this model or adapter, from the Hugging Face hub or a folder"
    about += f" (default: {default})." if default else "."
    group.add_argument("--model", required=not default, default="", help=about)
    group.add_argument("--revision", metavar="REV", help="Use this branch, tag or commit (default: main).")
    about = "Run on this device, such as cpu or cuda:1 (default: cuda if available)."
    group.add_argument("--device", help=about)
    about = f"Load the weights in this precision (default: {dtype})."
    group.add_argument("--dtype", choices=["auto", "fp32", "fp16", "bf16"], help=about)
    about = "Spread a large model over devices, with a map such as auto or balanced."
    group.add_argument("--device-map", metavar="MAP", help=about)
    group.add_argument("--trust-remote-code", action="store_true", help="Run code that comes with the model.")
    parser.add_argument("-q", "--quiet", action="store_true", help="Hide the progress bars.")


def checkpoint(args: Namespace) -> Checkpoint:
    """Return the model that the options name. It will load without transformers' log messages."""
    bars = not args.quiet and sys.stderr.isatty()

    class Quiet(Checkpoint):
        def load(self) -> tuple[torch.nn.Module, Tokenizer]:
            from transformers.utils import logging

            logging.set_verbosity_error()
            if not bars:
                logging.disable_progress_bar()
            return super().load()

    return Quiet(args.model, args.device, args.dtype, args.device_map, args.trust_remote_code, args.revision)


def add_weights_option(parser: ArgumentParser | _ArgumentGroup) -> None:
    about = "With int8, a CPU generates faster from rounded weights (default: exact)."
    parser.add_argument("--weights", choices=["exact", "int8"], default="exact", help=about)


def add_template_option(parser: ArgumentParser) -> None:
    def parse(text: str) -> dict[str, Any]:
        with suppress(ValueError):
            if isinstance(variables := json.loads(text), dict):
                return variables
        raise ArgumentTypeError(f"{text!r} is not a JSON object, such as {example}")

    example = """'{"enable_thinking": false}'"""
    about = f"Pass these variables to the chat template, such as {example}."
    parser.add_argument("--chat-template-kwargs", type=parse, metavar="JSON", help=about)


def add_sampling_options(parser: ArgumentParser, new_tokens: int | str, about_seed: str) -> _ArgumentGroup:
    """`new_tokens` is the default length, or a description of it if the library chooses it."""
    group = parser.add_argument_group("sampling")
    default = new_tokens if isinstance(new_tokens, int) else None
    add = group.add_argument
    about = f"Generate at most T tokens for each text (default: {new_tokens})."
    add("--max-new-tokens", type=whole(1), default=default, metavar="T", help=about)
    about = "Sample at this temperature; 0 is greedy (default: 1)."
    add("--temperature", type=float, default=1.0, metavar="X", help=about)
    about = "Sample from the N likeliest tokens (default: off)."
    add("--top-k", type=whole(0), default=0, metavar="N", help=about)
    about = "Sample from the likeliest tokens whose probabilities sum to X (default: off)."
    add("--top-p", type=float, default=1.0, metavar="X", help=about)
    add("--seed", type=whole(0), default=0, help=f"{about_seed} (default: 0).")
    return group


def sampling(args: Namespace) -> Sampling:
    """Return the sampling options as one value. Fields with no option keep their defaults."""
    given = {field.name: getattr(args, field.name) for field in fields(Sampling) if field.name in args}
    if given.get("logit_bias"):
        given["logit_bias"] = dict(given["logit_bias"])
    return Sampling(**given)


def add_response_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("responses (the units' outputs on a concept's sentences)")
    about = (
        "Rank only the units of layers that match, such as '*.mlp.*'. Separate several patterns with commas."
    )
    group.add_argument("--sites", metavar="GLOB", help=about)
    about = "Pool each unit's outputs over a sentence's tokens like this (default: max)."
    group.add_argument("--pool", choices=["max", "mean", "last"], default="max", help=about)
    about = "Cut sentences that exceed the model's context length."
    group.add_argument("--truncate", action="store_true", help=about)
    add_store_options(group)


def add_store_options(group: _ArgumentGroup) -> None:
    where = group.add_mutually_exclusive_group()
    about = "Store the responses in this folder for later runs (default: your cache)."
    where.add_argument("--store", type=Path, metavar="DIR", help=about)
    where.add_argument("--no-store", action="store_true", help="Keep the responses in memory only.")


def store(args: Namespace) -> Store | None:
    return None if args.no_store else Store(args.store) if args.store else Store.cache()


def response_settings(args: Namespace) -> dict[str, Any]:
    """Return the keyword arguments for `find_experts`."""
    settings = {"sites": args.sites, "pool": args.pool, "truncate": args.truncate}
    return settings | {"store": store(args), "progress": not args.quiet}


def add_concepts_argument(parser: ArgumentParser) -> None:
    """Add the CONCEPT arguments and the options that name a table's columns."""
    about = "Give a concept's file, a folder of them, or a bundled name such as football."
    parser.add_argument("concepts", nargs="+", metavar="CONCEPT", help=about)
    add_column_options(parser)


def add_column_options(parser: ArgumentParser) -> None:
    if parser.get_default("text_column"):  # Two groups of a command's options may both add them.
        return
    group = parser.add_argument_group("reading a concept from a table")
    about = f"Read the sentences from this column (default: {Columns.text})."
    group.add_argument("--text-column", default=Columns.text, metavar="NAME", help=about)
    add_label_options(group)


def add_label_options(group: _ArgumentGroup) -> None:
    add = group.add_argument
    about = f"Read the labels from this column (default: {Columns.label})."
    add("--label-column", default=Columns.label, metavar="NAME", help=about)
    about = "Treat this label as positive and all others as negative (default: 1, true, yes and the like)."
    add("--positive-label", metavar="LABEL", help=about)


def columns(args: Namespace) -> Columns:
    return Columns(args.text_column, args.label_column, args.positive_label)


def given_concepts(args: Namespace) -> ConceptSet:
    return ConceptSet(args.concepts, columns(args), print_skipped)


def print_skipped(what: str, error: SelfcondError) -> None:
    print(f"selfcond: error: skipping {what}: {error}", file=sys.stderr)


def add_steering_options(
    parser: ArgumentParser,
    about_positions: str = "Force these token positions (default: reply with --chat, otherwise all).",
    saved: bool = True,
    required: bool = True,
) -> None:
    """Add the options that `sources` and `recipe` read. With `saved`, they include --condition."""
    group = parser.add_argument_group("condition")
    source = group.add_mutually_exclusive_group(required=required)
    about = "Find the experts of this concept. Give its file or a bundled name. May be repeated."
    source.add_argument("--concept", action="append", help=about)
    about = "Use this table from `selfcond experts`, such as experts/football.parquet. May be repeated."
    source.add_argument("--experts", action="append", type=Path, metavar="FILE", help=about)
    if saved:
        about = (
            "Use this saved condition, such as conditions/football.parquet, or this .gguf control vector. "
            "May be repeated."
        )
        source.add_argument("--condition", action="append", type=Path, metavar="FILE", help=about)
    about = (
        "Choose the units: top steers toward the concept, det0 and aura suppress it, and bottom and "
        "random are controls (default: top)."
    )
    group.add_argument("--kind", choices=KINDS, default="top", help=about)
    about = (
        "Force each unit to this column of the table (default: on_mean, its mean on the positive sentences)."
    )
    group.add_argument("--value", choices=VALUES, help=about)
    about = "Scale the condition: 0 is the plain model, and 1 applies it fully (default: 1)."
    group.add_argument("--strength", type=float, default=1.0, help=about)
    group.add_argument("--positions", choices=POSITIONS, help=about_positions)
    group.add_argument("--forced-tokens", type=int, metavar="N", help="Force only the first N new tokens.")
    group.add_argument("--skip-first", action="store_true", help="Do not force a text's first token.")
    about = "Accept a file made on another model with the same layers, such as a fine-tune's base model."
    group.add_argument("--any-model", action="store_true", help=about)
    add_response_options(parser)
    add_column_options(parser)


def recipe(args: Namespace, k: int | None = None) -> Recipe:
    limits = args.forced_tokens, args.skip_first
    return Recipe("", args.kind, k, args.value, args.strength, args.positions, args.seed, *limits)


def sources(args: Namespace) -> Sources:
    finding = response_settings(args) if args.concept else {"sites": args.sites, "pool": args.pool}
    files = args.concept, args.experts, vars(args).get("condition")
    concepts, experts, conditions = (given or () for given in files)
    return Sources(concepts, experts, conditions, args.any_model, columns(args), finding)
