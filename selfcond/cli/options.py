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
from selfcond.cli import options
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


def add_model_options(parser: ArgumentParser, dtype: str = "fp32 on a CPU, else the checkpoint's") -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "--model", required=True, help="a Hugging Face name or a folder, of a model or an adapter"
    )
    group.add_argument("--revision", metavar="REV", help="a branch, tag or commit on the hub (default: main)")
    group.add_argument("--device", help="cpu, cuda, cuda:1, ... (default: cuda if there is one)")
    group.add_argument("--dtype", choices=["auto", "fp32", "fp16", "bf16"], help=f"default: {dtype}")
    group.add_argument(
        "--device-map", metavar="MAP", help="spread a large model over devices: auto, balanced, ..."
    )
    group.add_argument("--trust-remote-code", action="store_true", help="run code that comes with the model")
    parser.add_argument("-q", "--quiet", action="store_true", help="no progress bars")


def checkpoint(args: Namespace) -> Checkpoint:
    """The model that the options name. It will load without transformers' remarks to programmers."""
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
    about = "int8 generates faster on a CPU, from rounded weights (default: exact)"
    parser.add_argument("--weights", choices=["exact", "int8"], default="exact", help=about)


def add_template_option(parser: ArgumentParser) -> None:
    def parse(text: str) -> dict[str, Any]:
        with suppress(ValueError):
            if isinstance(variables := json.loads(text), dict):
                return variables
        raise ArgumentTypeError(f"{text!r} is not a JSON object, such as {example}")

    example = """'{"enable_thinking": false}'"""
    about = f"variables for the chat template, such as {example}"
    parser.add_argument("--chat-template-kwargs", type=parse, metavar="JSON", help=about)


def add_sampling_options(parser: ArgumentParser, new_tokens: int | str, about_seed: str) -> _ArgumentGroup:
    """`new_tokens` is the default length, or a text that describes it where the library chooses it."""
    group = parser.add_argument_group("sampling")
    default = new_tokens if isinstance(new_tokens, int) else None
    add = group.add_argument
    add("--max-new-tokens", type=whole(1), default=default, metavar="T", help=f"default: {new_tokens}")
    add("--temperature", type=float, default=1.0, metavar="X", help="0 is greedy (default: 1)")
    add("--top-k", type=whole(0), default=0, metavar="N", help="default: off")
    add("--top-p", type=float, default=1.0, metavar="X", help="default: off")
    add("--seed", type=whole(0), default=0, help=f"{about_seed} (default: 0)")
    return group


def sampling(args: Namespace) -> Sampling:
    """Return the sampling options as one value. Fields with no option keep their defaults."""
    given = {field.name: getattr(args, field.name) for field in fields(Sampling) if field.name in args}
    if given.get("logit_bias"):
        given["logit_bias"] = dict(given["logit_bias"])
    return Sampling(**given)


def add_response_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("responses")
    group.add_argument(
        "--sites", metavar="GLOB", help="only these sites, such as '*.mlp.*'; commas join several"
    )
    group.add_argument(
        "--pool", choices=["max", "mean", "last"], default="max", help="over tokens (default: max)"
    )
    group.add_argument(
        "--truncate", action="store_true", help="cut sentences past the model's context length"
    )
    where = group.add_mutually_exclusive_group()
    where.add_argument("--store", type=Path, metavar="DIR", help="keep responses here (default: your cache)")
    where.add_argument("--no-store", action="store_true", help="keep responses in memory only")


def response_settings(args: Namespace) -> dict[str, Any]:
    """Keyword arguments for `find_experts`."""
    store = None if args.no_store else Store(args.store) if args.store else Store.cache()
    settings = {"sites": args.sites, "pool": args.pool, "truncate": args.truncate}
    return settings | {"store": store, "progress": not args.quiet}


def add_concepts_argument(parser: ArgumentParser) -> None:
    """CONCEPT..., with the column options."""
    parser.add_argument(
        "concepts", nargs="+", metavar="CONCEPT", help="a file, a folder of them or a bundled name"
    )
    add_column_options(parser)


def add_column_options(parser: ArgumentParser) -> None:
    if parser.get_default("text_column"):  # two groups of a command's options may both ask for them
        return
    add = parser.add_argument_group("a concept in a table").add_argument
    add("--text-column", default=Columns.text, metavar="NAME", help=f"default: {Columns.text}")
    add("--label-column", default=Columns.label, metavar="NAME", help=f"default: {Columns.label}")
    add("--positive-label", metavar="LABEL", help="other labels are negative (default: 1, true, yes, ...)")


def columns(args: Namespace) -> Columns:
    return Columns(args.text_column, args.label_column, args.positive_label)


def given_concepts(args: Namespace) -> ConceptSet:
    return ConceptSet(args.concepts, columns(args), print_skipped)


def print_skipped(what: str, error: SelfcondError) -> None:
    print(f"selfcond: error: skipping {what}: {error}", file=sys.stderr)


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
