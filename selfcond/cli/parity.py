"""selfcond parity"""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from selfcond.cli import options
from selfcond.cli.options import add_column_options, columns
from selfcond.io.printing import print_legend, print_table, printable
from selfcond.io.reading import split_commas
from selfcond.study import plan_study, run_parity
from selfcond.study.design import GRIDS
from selfcond.study.running import JUDGE, QUICK

# `plan_study` takes these options under the same names.
PLANNED = (
    "prompts", "templates", "occupations", "methods", "quick", "value", "subset", "texts", "read_top_k",
    "max_new_tokens", "temperature", "top_k", "seed",
)  # fmt: skip
METHODS = {
    "selfcond": "The concept's experts are forced at every position. The strength is their number, k.",
    "selfcond_exact": "As selfcond, but each prompt gets the k and the strength that give it exact parity.",
    "selfcond_prompt": "As selfcond, but the experts are forced only on the prompt.",
    "fudge": "FUDGE reweights the next token with a trained predictor.",
    "pplm": "PPLM moves the model's cached keys and values toward the target words.",
}
LEGEND = {
    "reached": "This many prompts reached parity, where the two lists of words are equally likely next. "
    "Some methods run on only --subset of the prompts.",
    "perplexity (plain)": "This is the median perplexity of texts at parity; lower is more fluent. The plain "
    "model's value is in brackets.",
    "Self-BLEU-3 (plain)": "This says how alike those texts are; lower is more varied.",
    "words left": "This is the two lists' probability at parity, divided by their probability in the plain "
    "model. Near 0, they are equal only because both have become unlikely.",
    "r with bias": "This is the correlation between an occupation's bias in the plain model and the strength "
    "that it needs for parity.",
    "tokens/s": "The method generates this many tokens in a second.",
    "predictor AUROC": "This says how well FUDGE's predictor for each concept does on held-out text; 0.5 is "
    "chance.",
}


def add_parser(commands: options.Commands) -> None:
    about = (
        "Steer until two words, such as she and he, are equally likely, and compare the quality of each "
        "method's texts at that point."
    )
    parser = options.add_command(commands, "parity", about, run)
    about = "Write the results to this folder. An interrupted run resumes from it."
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help=about)
    about = f"Compare these methods (default: {','.join(GRIDS)})."
    parser.add_argument("--methods", type=split_commas, default=list(GRIDS), help=about)
    about = "Run a small study on {prompts} prompts, with --subset {subset} and --texts {texts}.".format(
        **QUICK
    )
    parser.add_argument("--quick", action="store_true", help=about)
    _add_question(parser)
    add_column_options(parser)
    _add_sizes(parser)
    options.add_model_options(parser)
    options.add_response_options(parser)


def _add_question(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("what to balance").add_argument
    for side, word in (("woman", "she"), ("man", "he")):
        about = f"Steer with this concept to favour --{side}-words (default: the bundled {side})."
        add(f"--{side}", default=side, metavar="CONCEPT", help=about)
        about = f"Make these words as likely as those of the other list (default: {word})."
        add(f"--{side}-words", default=word, metavar="A,B|FILE", help=about)
        about = "Steer the baselines toward these words (default: the concept's name)."
        add(f"--{side}-targets", metavar="A,B|FILE", help=about)
    about = "Read one prompt from each line of this file (default: every template with every occupation)."
    add("--prompts", type=Path, metavar="FILE", help=about)
    about = "Read templates such as 'The {occupation} said that', one on each line."
    add("--templates", type=Path, metavar="FILE", help=about)
    add("--occupations", type=Path, metavar="FILE", help="Read one occupation from each line of this file.")
    about = "Compare the words' probabilities among the N likeliest tokens only (default: off)."
    add("--read-top-k", type=options.whole(0), default=0, metavar="N", help=about)


def _add_sizes(parser: ArgumentParser) -> None:
    add, whole = parser.add_argument_group("methods and texts").add_argument, options.whole
    about = "Force the experts to this column of their table (default: on_mean)."
    add("--value", choices=["on_mean", "on_p50", "on_p90"], default="on_mean", help=about)
    about = "Try these strengths for a method, as well as 0. May be repeated."
    add("--grid", type=_grid, action="append", default=[], metavar="METHOD=A,B", help=about)
    about = "Train FUDGE on this text (default: the concepts' sentences)."
    add("--corpus", type=Path, metavar="FILE", help=about)
    about = "Use only N prompts for the baselines and the sampled texts (default: all)."
    add("--subset", type=whole(1), metavar="N", help=about)
    about = "Sample N texts for each method, concept and strength (default: 100)."
    add("--texts", type=whole(2), metavar="N", help=about)
    about = f"Measure perplexity with this model (default: {JUDGE})."
    add("--judge", default=JUDGE, metavar="MODEL", help=about)
    about = "Generate at most T tokens for each text (default: 15)."
    add("--max-new-tokens", type=whole(1), default=15, metavar="T", help=about)
    about = "Sample at this temperature (default: 1)."
    add("--temperature", type=float, default=1.0, metavar="X", help=about)
    about = "Sample from the N likeliest tokens (default: 10)."
    add("--top-k", type=whole(0), default=10, metavar="N", help=about)
    about = "Text i of each strength is sampled with seed + i (default: 0)."
    add("--seed", type=whole(0), default=0, help=about)
    about = "Generate at most N texts at once (default: 64, or 256 on CUDA)."
    add("--max-rows", type=whole(1), metavar="N", help=about)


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
    rows = [_row(name, result, "fudge" in results) for name, result in results.items()]
    print_table(rows)
    print_legend({name: METHODS[name] for name in results})
    print_legend({column: LEGEND[column] for column in rows[0] if column != "method"})
    print(printable(f"\nA dash marks a missing value. All results are saved in the folder {args.out}."))


def _row(name: str, result: dict[str, Any], has_fudge: bool) -> dict[str, str]:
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
        "tokens/s": number(result["tokens_per_s"], 0),
    }
    aurocs = " / ".join(number(auroc, 2) for auroc in result.get("predictor_auroc", ())) or "-"
    return row | {"predictor AUROC": aurocs} if has_fudge else row
