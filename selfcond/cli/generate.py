"""selfcond generate"""

import sys
from argparse import ArgumentTypeError, Namespace
from functools import partial
from pathlib import Path
from typing import Any

from selfcond.cli import options
from selfcond.cli.options import columns
from selfcond.errors import SelfcondError
from selfcond.io.printing import print_columns, printable
from selfcond.io.reading import read_list
from selfcond.steering.texts import Texts, generate_texts
from selfcond.study.design import BASELINES, STRENGTH_NAMES


def add_parser(commands: options.Commands) -> None:
    parser = options.add_command(commands, "generate", "Generate text with a concept's experts forced.", run)
    options.add_k_list(
        parser, "units to force, 0 for the plain model; several make one batch (default: tuned)"
    )
    prompts = parser.add_mutually_exclusive_group(required=True)
    prompts.add_argument("--prompt", action="append", help="may be repeated")
    prompts.add_argument("--prompts", type=Path, metavar="FILE", help="a prompt on each line")
    parser.add_argument(
        "-n", type=options.whole(1), default=1, help="texts for each prompt and k (default: 1)"
    )
    parser.add_argument("--chat", action="store_true", help="treat prompts as messages to a chat model")
    options.add_template_option(parser)
    parser.add_argument("--reasoning-effort", metavar="LEVEL", help="none, low, medium or high, in a chat")
    parser.add_argument("--combine", action="store_true", help="force the concepts together, not in turn")
    parser.add_argument("--out", type=Path, metavar="FILE.jsonl", help="also write the texts as JSON Lines")
    parser.add_argument("--side-by-side", action="store_true", help="print a column for each condition")
    group = options.add_sampling_options(parser, 20, "row i uses seed + i")
    group.add_argument(
        "--max-rows", type=options.whole(1), metavar="N", help="batch size (default: 64, or 256 on CUDA)"
    )
    _add_token_options(group)
    options.add_weights_option(group)
    group.add_argument(
        "--backend",
        choices=["auto", "sparse", "fused"],
        help="how the overwrite runs: sparse gives it a launch of its own, and fused puts it in another "
        "kernel on CUDA (default: auto, which chooses for the model)",
    )
    options.add_steering_options(parser)
    group = parser.add_argument_group("baselines")
    group.add_argument(
        "--method",
        choices=["selfcond", *BASELINES],
        default="selfcond",
        help="fudge and pplm take no -k; their --strength is λ (default: {fudge:g}) and the step size "
        "(default: {pplm:g})".format(**BASELINES),
    )
    group.add_argument("--targets", metavar="A,B", help="words to steer to (default: the concept's name)")
    group.add_argument(
        "--corpus", type=Path, metavar="FILE", help="text to train FUDGE on (default: the concept)"
    )
    parser.set_defaults(strength=None)  # it depends on the method
    options.add_model_options(parser)


def _add_token_options(group: Any) -> None:
    add = partial(group.add_argument, type=float, default=0.0, metavar="X")
    add("--min-p", help="least share of the best token's probability (default: off)")
    add("--repetition-penalty", default=None, help="1 is off (default: the checkpoint's)")
    add("--presence-penalty", help="taken from the logit of each token generated before")
    add("--frequency-penalty", help="likewise, for each time")
    add("--logit-bias", type=_bias, default=None, action="append", metavar="ID=X", help="may be repeated")
    group.add_argument("--logprobs", action="store_true", help="write each token's to --out")
    add("--top-logprobs", type=options.whole(0), default=0, metavar="N", help="with the N likeliest tokens'")


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a token id and a number, such as 198=-100") from None


def run(args: Namespace) -> None:
    args.strength = BASELINES.get(args.method, 1.0) if args.strength is None else args.strength
    _check_method(args)
    if (args.logprobs or args.top_logprobs) and not args.out:
        raise SelfcondError("log-probabilities are written to a file; give --out")
    shared = (
        "n",
        "chat",
        "max_new_tokens",
        "seed",
        "max_rows",
        "out",
        "chat_template_kwargs",
        "reasoning_effort",
    )
    prompts = args.prompt or read_list(args.prompts)
    texts = Texts(prompts, sampling=options.sampling(args), **{name: getattr(args, name) for name in shared})
    progress = False if args.quiet else None
    if args.method in BASELINES:
        from selfcond.study.texts import baseline_texts

        rows = baseline_texts(
            options.checkpoint(args),
            args.method,
            args.concept,
            texts,
            strength=args.strength,
            targets=args.targets,
            corpus=args.corpus,
            columns=columns(args),
            keep_predictors=not args.no_store,
            progress=progress,
            on_note=None if args.quiet else lambda note: print(printable(note), file=sys.stderr),
        )
    else:
        rows = generate_texts(
            options.checkpoint(args),
            options.sources(args),
            texts,
            options.recipe(args),
            options.k_list(args),
            combine=args.combine,
            backend=args.backend,
            weights=args.weights,
            progress=progress,
        )
    _report(args, rows, len(texts))


def _check_method(args: Namespace) -> None:
    """Refuse options that the method would ignore."""
    foreign = {"--corpus": args.corpus and args.method != "fudge"}
    if args.method in BASELINES:
        names = ("experts", "condition", "value", "positions", "combine", "backend", "sites")
        foreign |= {f"--{name}": getattr(args, name) for name in names}
        foreign |= {"-k": args.k, "--kind": args.kind != "top", "--weights": args.weights != "exact"}
    else:
        foreign["--targets"] = args.targets is not None
    for option in (option for option, given in foreign.items() if given):
        is_source = option in ("--experts", "--condition")
        fix = "give --concept" if is_source else "leave it out, or choose another --method"
        raise SelfcondError(f"the method {args.method} does not take {option}; {fix}")


def _report(args: Namespace, results: list[dict[str, Any]], per_condition: int) -> None:
    def title(row: dict[str, Any]) -> str:
        if args.method in BASELINES:
            return f"{row['concept']}, {args.method}, {STRENGTH_NAMES[args.method]} = {args.strength:g}"
        return f"{row['concept']}, k = {row['k']}" if row["k"] else "plain, k = 0"

    def text(row: dict[str, Any]) -> str:
        thought = f"\n(thinking) {row['reasoning']}" if "reasoning" in row else ""
        return row["prompt"] + thought + ("\n> " if args.chat else "") + row["text"]

    if args.side_by_side:
        groups = [results[first : first + per_condition] for first in range(0, len(results), per_condition)]
        print_columns([(title(group[0]), [text(row) for row in group]) for group in groups])
    else:
        for row in results:
            print(printable(f"[{title(row)}, seed {row['seed']}] {text(row)}"))
