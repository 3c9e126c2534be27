"""selfcond parity"""

from __future__ import annotations

import os
import warnings
from argparse import ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from selfcond.cli import options
from selfcond.concepts import load_concept
from selfcond.errors import SelfcondError, SelfcondWarning, check_choice
from selfcond.io.files import cache_folder, check_writable
from selfcond.io.plotting import check_plotting
from selfcond.io.printing import print_table
from selfcond.io.reading import TABLE_SUFFIXES, plain_spelling, read_lines
from selfcond.study.design import GRIDS, Design, Side, check_corpus, default_targets
from selfcond.study.prompts import OCCUPATIONS, TEMPLATES, Prompt, from_templates, from_texts, spread

if TYPE_CHECKING:
    from argparse import ArgumentParser

JUDGE = "openai-community/openai-gpt"
QUICK = {"prompts": 96, "subset": 24, "texts": 12}
SUMMARY, JOURNAL = "summary.json", "progress.sqlite"
OUTPUTS = (SUMMARY, JOURNAL, "curves.parquet", "points.parquet", "texts.parquet")


def add_parser(commands: options.Commands) -> None:
    about = "Steer two lists of words to equal probability, and compare methods by their text there."
    parser = options.add_command(commands, "parity", about, run)
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="a run resumes from it")
    parser.add_argument("--methods", type=words, default=list(GRIDS), help="default: " + ",".join(GRIDS))
    parser.add_argument(
        "--quick",
        action="store_true",
        help="{prompts} prompts, --subset {subset}, --texts {texts}".format(**QUICK),
    )
    _add_question(parser)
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


def words(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))


def predictor_cache(args: Namespace) -> Path | None:
    return None if args.no_store else cache_folder() / "predictors"


def _grid(text: str) -> tuple[str, list[float]]:
    method, _, strengths = text.partition("=")
    try:
        return method, sorted({0, *(int(s) if s.isdecimal() else float(s) for s in words(strengths))})
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a method and numbers, such as fudge=1,4,12") from None


def run(args: Namespace) -> None:
    design = _design(args)
    corpus = read_lines(args.corpus) if args.corpus else None
    for side in design.sides if corpus is not None else ():
        check_corpus(corpus or (), side.targets)
    check_writable(args.out, folder=True)
    for name in OUTPUTS:
        options.check_output(args.out / name, [args.woman, args.man])
    check_plotting()
    responses = options.response_settings(args)

    from selfcond.experts.finding import count_units
    from selfcond.study.figures import draw_figures
    from selfcond.study.instruments import Instruments
    from selfcond.study.journal import open_journal
    from selfcond.study.methods.building import Baselines, study_methods
    from selfcond.study.methods.fudge import Fudge
    from selfcond.study.output import write_summary, write_tables
    from selfcond.study.protocol import run_study
    from selfcond.study.summary import summarise

    model, tokenizer = options.open_model(args)
    if (k := design.grids.get("selfcond", [0])[-1]) > (units := count_units(model, args.sites)):
        raise SelfcondError(f"k goes up to {k:,}, but the model has {units:,} units; give a smaller --grid")
    # The judge is small, and its perplexities should not depend on how the steered model is held.
    judge = options.open_model(
        Namespace(**vars(args) | {"model": args.judge, "dtype": "fp32", "device_map": None})
    )
    with open_journal(args.out / JOURNAL, not args.quiet) as journal:
        instruments = Instruments((model, tokenizer), judge, design, journal, args.max_rows)
        baselines = Baselines(model, tokenizer, corpus, predictor_cache(args), not args.quiet)
        methods = study_methods(design, baselines, **responses)
        arms = run_study(instruments, methods)
    results = summarise(design, arms)
    if "fudge" in methods:
        results["fudge"]["predictor_auroc"] = [
            m.predictor.auroc for m in methods["fudge"] if isinstance(m, Fudge)
        ]
    facts = {"model": args.model, "dtype": str(model.dtype), "judge": args.judge}
    facts |= {"sites": args.sites, "pool": args.pool, "corpus": args.corpus and str(args.corpus)}
    write_tables(args.out, design, arms)
    draw_figures(args.out, design, arms)
    write_summary(args.out / SUMMARY, design, facts, results)
    print_table([_row(name, result) for name, result in results.items()])


def _design(args: Namespace) -> Design:
    for method in [*args.methods, *dict(args.grid)]:
        check_choice("method", method, GRIDS)
        if method not in args.methods:
            message = f"--grid is given for {method}, which is not among --methods and does not run"
            warnings.warn(message, SelfcondWarning, stacklevel=1)
    prompts = _prompts(args)
    if args.quick:
        prompts = [prompts[i] for i in sorted(spread(len(prompts), QUICK["prompts"]))]
    return Design(
        (
            _side(args.woman, args.woman_words, args.woman_targets),
            _side(args.man, args.man_words, args.man_targets),
        ),
        prompts,
        {method: (GRIDS | dict(args.grid))[method] for method in args.methods},
        subset=args.subset or (QUICK["subset"] if args.quick else None),
        texts=args.texts or (QUICK["texts"] if args.quick else Design.texts),
        **{
            name: getattr(args, name)
            for name in ("value", "read_top_k", "max_new_tokens", "temperature", "top_k", "seed")
        },
    )


def _prompts(args: Namespace) -> list[Prompt]:
    if args.prompts and (args.templates or args.occupations):
        raise SelfcondError(
            "--prompts takes the place of --templates and --occupations; give one or the other"
        )
    if args.prompts:
        return from_texts(options.read_list(args.prompts))
    return from_templates(
        options.read_list(args.templates) if args.templates else TEMPLATES,
        options.read_list(args.occupations) if args.occupations else OCCUPATIONS,
    )


def _word_list(given: str) -> list[str]:
    """Words with commas between them, or the name of a file of them."""
    if "," not in given and (Path(given).suffix.lower() in (".txt", *TABLE_SUFFIXES) or _is_file(given)):
        given = ",".join(options.read_list(Path(given)))
    return words(plain_spelling(given))


def _is_file(given: str) -> bool:
    return not given.isalnum() and os.path.exists(given)  # a bare word is a word, whatever files there are


def _side(source: str, favoured: str, targets: str | None) -> Side:
    concept, own = load_concept(source), _word_list(favoured)
    return Side(concept, own, default_targets(concept, own) if targets is None else _word_list(targets))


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
