"""selfcond generate"""

import sys
from argparse import ArgumentTypeError, Namespace
from functools import partial
from pathlib import Path
from typing import Any

from selfcond.cli import options
from selfcond.errors import SelfcondError
from selfcond.io.printing import print_columns, printable
from selfcond.io.reading import read_list
from selfcond.steering.texts import Texts, generate_texts
from selfcond.study.design import BASELINES, STRENGTH_NAMES


def add_parser(commands: options.Commands) -> None:
    parser = options.add_command(
        commands, "generate", "Generate text, steered by a saved condition or by a concept's experts.", run
    )
    options.add_k_list(
        parser,
        "Force this many units; 0 is the plain model. Several values run in one batch (default: the k that "
        "`selfcond tune` recorded).",
    )
    prompts = parser.add_mutually_exclusive_group(required=True)
    prompts.add_argument("--prompt", action="append", help="Continue this prompt. May be repeated.")
    about = "Read one prompt from each line of this file."
    prompts.add_argument("--prompts", type=Path, metavar="FILE", help=about)
    about = "Generate N texts for each prompt and k (default: 1)."
    parser.add_argument("-n", type=options.whole(1), default=1, help=about)
    parser.add_argument("--chat", action="store_true", help="Send the prompts as messages to a chat model.")
    about = "Send this system message before each prompt. This implies --chat, and needs no condition."
    parser.add_argument("--system", metavar="TEXT", help=about)
    options.add_template_option(parser)
    about = "Set a chat model's thinking to none, low, medium or high."
    parser.add_argument("--reasoning-effort", metavar="LEVEL", help=about)
    about = "Force the concepts together instead of one at a time."
    parser.add_argument("--combine", action="store_true", help=about)
    about = "Also write the texts to this JSON Lines file."
    parser.add_argument("--out", type=Path, metavar="FILE.jsonl", help=about)
    parser.add_argument("--side-by-side", action="store_true", help="Print a column for each condition.")
    group = options.add_sampling_options(parser, 20, "Text i is sampled with seed + i")
    about = "Generate at most N texts at once (default: 64, or 256 on CUDA)."
    group.add_argument("--max-rows", type=options.whole(1), metavar="N", help=about)
    _add_token_options(group)
    options.add_weights_option(group)
    about = (
        "Choose how units are overwritten: sparse uses a separate kernel, and fused does it inside "
        "another "
        "kernel on CUDA (default: auto)."
    )
    group.add_argument("--backend", choices=["auto", "sparse", "fused"], help=about)
    options.add_steering_options(parser, required=False)
    group = parser.add_argument_group("baselines")
    about = (
        "Steer with this method (default: selfcond). The baselines take no -k. For fudge, --strength "
        "is λ (default: {fudge:g}), and for pplm it is the step size "
        "(default: {pplm:g}).".format(**BASELINES)
    )
    group.add_argument("--method", choices=["selfcond", *BASELINES], default="selfcond", help=about)
    about = "Steer a baseline toward these words (default: the concept's name)."
    group.add_argument("--targets", metavar="A,B", help=about)
    about = "Train FUDGE on this text (default: the concept's sentences)."
    group.add_argument("--corpus", type=Path, metavar="FILE", help=about)
    parser.set_defaults(strength=None)  # The default depends on the method.
    options.add_model_options(parser)


def _add_token_options(group: Any) -> None:
    add = partial(group.add_argument, type=float, default=0.0, metavar="X")
    add("--min-p", help="Drop tokens that are less than X times as likely as the best one (default: off).")
    about = "Penalise repeated tokens as transformers does; 1 is off (default: the checkpoint's setting)."
    add("--repetition-penalty", default=None, help=about)
    about = "Subtract X from the logit of each token that was already generated (default: 0)."
    add("--presence-penalty", help=about)
    about = "Subtract X from a token's logit for each time that it was generated (default: 0)."
    add("--frequency-penalty", help=about)
    about = "Add X to the logit of token ID. May be repeated."
    add("--logit-bias", type=_bias, default=None, action="append", metavar="ID=X", help=about)
    group.add_argument("--logprobs", action="store_true", help="Write each token's log-probability to --out.")
    about = "Also write the log-probabilities of the N likeliest tokens at each step."
    add("--top-logprobs", type=options.whole(0), default=0, metavar="N", help=about)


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
        "system",
        "max_new_tokens",
        "seed",
        "max_rows",
        "out",
        "chat_template_kwargs",
        "reasoning_effort",
    )
    prompts = args.prompt or read_list(args.prompts)
    texts = Texts(prompts, sampling=options.sampling(args), **{name: getattr(args, name) for name in shared})
    args.chat = texts.chat
    progress = False if args.quiet else None
    if args.method in BASELINES:
        from selfcond.study.running import baseline_texts

        rows = baseline_texts(
            options.checkpoint(args),
            args.method,
            args.concept,
            texts,
            strength=args.strength,
            targets=args.targets,
            corpus=args.corpus,
            columns=options.columns(args),
            keep_predictors=not args.no_store,
            progress=progress,
            on_note=None if args.quiet else lambda note: print(printable(note), file=sys.stderr),
        )
    else:
        rows = generate_texts(
            options.checkpoint(args),
            options.sources(args) if args.concept or args.experts or args.condition else None,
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
    ignored = {"--corpus": args.corpus and args.method != "fudge"}
    if args.method in BASELINES:
        names = ("experts", "condition", "value", "positions", "combine", "backend", "sites")
        ignored |= {f"--{name}": getattr(args, name) for name in names}
        ignored |= {"-k": args.k, "--kind": args.kind != "top", "--weights": args.weights != "exact"}
    else:
        ignored["--targets"] = args.targets is not None
    for option in (option for option, given in ignored.items() if given):
        is_source = option in ("--experts", "--condition")
        fix = "give --concept" if is_source else "leave it out, or choose another --method"
        raise SelfcondError(f"the method {args.method} does not take {option}; {fix}")
    if args.method in BASELINES and not args.concept:
        raise SelfcondError(f"the method {args.method} needs a concept; give --concept")


def _report(args: Namespace, rows: list[dict[str, Any]], per_condition: int) -> None:
    groups = [rows[first : first + per_condition] for first in range(0, len(rows), per_condition)]
    columns = [(_title(args, group[0]), [_labelled(row, args.chat) for row in group]) for group in groups]
    if args.side_by_side:
        print_columns(columns)
    else:
        print(printable("\n\n".join(f"== {title} ==\n" + "\n\n".join(texts) for title, texts in columns)))


def _title(args: Namespace, row: dict[str, Any]) -> str:
    """Say what steered a row. A k is shown only where the condition has one."""
    name, k = row["concept"], row["k"]
    if args.method in BASELINES:
        return f"{name}, {args.method}, {STRENGTH_NAMES[args.method]} = {args.strength:g}"
    if not k or not args.strength:
        return "plain model"
    if args.condition:
        parts = [name, "from a saved condition"]
    elif args.kind == "aura" or (args.combine and not args.k):  # The row's k is then a total.
        parts = [name, f"{k:,} units forced"]
    else:
        parts = [name, f"k = {k} units {'of each concept ' * args.combine}forced"]
    if args.kind != "top":
        parts.append(f"kind {args.kind}")
    if args.strength != 1:
        parts.append(f"strength {args.strength:g}")
    return ", ".join(parts)


def _labelled(row: dict[str, Any], chat: bool) -> str:
    """Label the prompt and the model's text, so that they can be told apart in a pipe or a file too."""
    lines = [f"Prompt: {row['prompt']}"]
    if "reasoning" in row:
        lines.append(f"Reasoning: {row['reasoning']}")
    text = row["text"] if row["text"].strip() else "(The model wrote no text.)"
    return "\n".join([*lines, f"{'Reply' if chat else 'Continuation'} (seed {row['seed']}): {text}"])
