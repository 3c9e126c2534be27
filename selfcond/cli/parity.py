"""selfcond parity"""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from selfcond.cli import options
from selfcond.cli.options import add_column_options, columns
from selfcond.io.printing import print_table
from selfcond.io.reading import split_commas
from selfcond.study import plan_study, run_parity
from selfcond.study.design import GRIDS
from selfcond.study.running import JUDGE, QUICK

# Options that `plan_study` takes under the same name.
PLANNED = (
    "prompts", "templates", "occupations", "methods", "quick", "value", "subset", "texts", "read_top_k",
    "max_new_tokens", "temperature", "top_k", "seed",
)  # fmt: skip


def add_parser(commands: options.Commands) -> None:
    about = "Steer two lists of words to equal probability, and compare methods by their text there."
    parser = options.add_command(commands, "parity", about, run)
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="a run resumes from it")
    parser.add_argument(
        "--methods", type=split_commas, default=list(GRIDS), help="default: " + ",".join(GRIDS)
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help="{prompts} prompts, --subset {subset}, --texts {texts}".format(**QUICK),
    )
    _add_question(parser)
    add_column_options(parser)
    _add_sizes(parser)
    options.add_model_options(parser)
    options.add_response_options(parser)


def _add_question(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("what to balance").add_argument
    for side, word in (("woman", "she"), ("man", "he")):
        add(f"--{side}", default=side, metavar="CONCEPT", help=f"any concept (default: the bundled {side})")
        add(f"--{side}-words", default=word, metavar="A,B|FILE", help=f"it favours (default: {word})")
        add(f"--{side}-targets", metavar="A,B|FILE", help="for the baselines (default: its name)")
    add("--prompts", type=Path, metavar="FILE", help="one on each line (default: templates x occupations)")
    add("--templates", type=Path, metavar="FILE", help="lines such as 'The {occupation} said that'")
    add("--occupations", type=Path, metavar="FILE", help="one on each line")
    add("--read-top-k", type=options.whole(0), default=0, metavar="N", help="read Δp among the top N tokens")


def _add_sizes(parser: ArgumentParser) -> None:
    add, whole = parser.add_argument_group("methods and texts").add_argument, options.whole
    add("--value", choices=["on_mean", "on_p50", "on_p90"], default="on_mean", help="default: on_mean")
    add("--grid", type=_grid, action="append", default=[], metavar="METHOD=A,B", help="strengths besides 0")
    add("--corpus", type=Path, metavar="FILE", help="text to train FUDGE on (default: the concepts)")
    add("--subset", type=whole(1), metavar="N", help="prompts for the baselines and texts (default: all)")
    add("--texts", type=whole(2), metavar="N", help="for each method, concept and strength (default: 100)")
    add("--judge", default=JUDGE, metavar="MODEL", help=f"measures perplexity (default: {JUDGE})")
    add("--max-new-tokens", type=whole(1), default=15, metavar="T", help="default: 15")
    add("--temperature", type=float, default=1.0, metavar="X", help="default: 1")
    add("--top-k", type=whole(0), default=10, metavar="N", help="default: 10")
    add("--seed", type=whole(0), default=0, help="text i of each strength uses seed + i (default: 0)")
    add("--max-rows", type=whole(1), metavar="N", help="batch size (default: 64, or 256 on CUDA)")


def _grid(text: str) -> tuple[str, list[float]]:
    method, _, strengths = text.partition("=")
    try:
        return method, sorted({0, *(int(s) if s.isdecimal() else float(s) for s in split_commas(strengths))})
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a method and numbers, such as fudge=1,4,12") from None


def run(args: Namespace) -> None:
    design = plan_study(
        (args.woman, args.man),
        (args.woman_words, args.man_words),
        (args.woman_targets, args.man_targets),
        columns=columns(args),
        grids=dict(args.grid),
        **{name: getattr(args, name) for name in PLANNED},
    )
    results = run_parity(
        options.checkpoint(args),
        design,
        args.out,
        judge=args.judge,
        corpus=args.corpus,
        keep_predictors=not args.no_store,
        max_rows=args.max_rows,
        **options.response_settings(args),
    )
    print_table([_row(name, result) for name, result in results.items()])


def _row(name: str, result: dict[str, Any]) -> dict[str, str]:
    def number(value: float | None, digits: int) -> str:
        return "-" if value is None else f"{value:,.{digits}f}"

    def beside_plain(metric: str, digits: int) -> str:
        reading = result["at_parity"][metric]
        return (
            f"{number(reading['median'], digits)} ({number(reading['unconditioned'], digits)})"
            if reading
            else "-"
        )

    row = {
        "method": name,
        "reached": f"{result['reached']:,} of {result['prompts']:,}",
        "perplexity (plain)": beside_plain("perplexity", 1),
        "Self-BLEU-3 (plain)": beside_plain("self_bleu3", 2),
        "words left": number(result["words_left"], 2),
        "r with bias": number(result["bias_correlation"], 2),
    }
    aurocs = " / ".join(number(auroc, 2) for auroc in result.get("predictor_auroc", ()))
    return row | {"tokens/s": number(result["tokens_per_s"], 0), "predictor AUROC": aurocs}
