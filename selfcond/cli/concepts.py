"""selfcond concepts"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace, _ArgumentGroup
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from selfcond.cli import options
from selfcond.cli.options import add_column_options, add_concepts_argument, columns, print_skipped
from selfcond.concepts import Concept, list_concepts
from selfcond.concepts.building.sampling import PLANS, Plan
from selfcond.errors import SelfcondError
from selfcond.io.printing import print_table, printable
from selfcond.io.reading import split_commas

if TYPE_CHECKING:
    from selfcond.concepts.building import Built

SHOWN, QUOTED = 20, 3  # concepts in a table, and sentences of each class that a model wrote
Builder = Callable[..., "Built"]  # takes the arguments, and the keywords that every kind shares


def add_parser(commands: options.Commands) -> None:
    about = "Build, list and check sets of concepts."
    parser = commands.add_parser("concepts", help=about, description=about, allow_abbrev=False)
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    tagged = "SemCor's tag files, or tables of text, lemma and sense; or a folder or tar archive of SemCor"
    for kind, about in [
        ("sense", "Build a word in one sense against sentences without it."),
        ("homograph", "Build a word in one sense against its other senses."),
    ]:
        parser = _add_builder(actions, kind, about, partial(_senses, kind), tagged)
        parser.add_argument("--only", action="append", default=[], help="a lemma or key; may be repeated")
        _add_columns(parser, "text", "lemma", "sense")

    about = "Build a word against sentences without it."
    parser = _add_builder(actions, "keyword", about, _keywords, "plain text files, or folders of them")
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument(
        "--keyword", action="append", help="a word, or forms as in woman,women; may be repeated"
    )
    which.add_argument("--keywords", type=Path, metavar="FILE", help="a keyword on each line")
    parser.add_argument("--wrapped", action="store_true", help="sentences run on over line breaks")
    _add_columns(parser, "text")

    about = "Build each class of labelled sentences against the rest."
    parser = _add_builder(actions, "abstract", about, _classes, "labelled tables, or a text file per class")
    parser.add_argument(
        "--only", "--positive-label", action="append", default=[], help="a class; may be repeated"
    )
    parser.add_argument("--prefix", default="", help="put before each class to name its concept")
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--names", type=split_commas, default=[], metavar="A,B", help="the files' classes, in order"
    )
    which.add_argument(
        "--class-columns",
        type=split_commas,
        default=[],
        metavar="A,B",
        help="a column of text for each class",
    )
    _add_columns(parser, "text", "label")

    about = "Draw a part of existing concepts, with negatives that match the positives in length."
    parser = options.add_command(actions, "sample", about, _sample)
    add_concepts_argument(parser)
    _add_plan(parser, PLANS["sample"])

    parser = options.add_command(actions, "about", "Have a chat model write a concept from a phrase.", _about)
    parser.add_argument("phrases", nargs="+", metavar="PHRASE", help="a subject; quote one of several words")
    _add_plan(parser, PLANS["about"])
    options.add_model_options(parser)

    parser = options.add_command(actions, "list", "List concepts; by default the bundled ones.", _list)
    parser.add_argument("concepts", nargs="*", metavar="CONCEPT", help="a file, a folder or a bundled name")
    add_column_options(parser)
    about = "Report duplicates, overlap, imbalance, and length or case standing in for a concept."
    parser = options.add_command(actions, "check", about, _check)
    add_concepts_argument(parser)
    parser.add_argument("--strict", action="store_true", help="exit with 1 if there is any finding")


def _add_builder(
    actions: options.Commands, kind: str, about: str, builder: Builder, corpus: str
) -> ArgumentParser:
    parser = options.add_command(actions, kind, about, partial(_build, builder))
    parser.add_argument("corpus", nargs="+", type=Path, metavar="CORPUS", help=corpus)
    parser.add_argument("--verbatim", action="store_true", help="do not detokenise tables or plain text")
    group = _add_plan(parser, PLANS[kind])
    group.add_argument(
        "--limit", type=options.whole(1), metavar="N", help="only the N most frequent concepts"
    )
    return parser


def _add_plan(parser: ArgumentParser, plan: Plan) -> _ArgumentGroup:
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="a new or existing set")
    parser.add_argument("--replace", action="store_true", help="replace concepts of the same name")
    group = parser.add_argument_group("sampling")
    for name, default, text in [
        ("--positives", plan.positives, "at most this many"),
        ("--negatives", plan.negatives, "at most this many"),
        ("--min-sentences", plan.min_sentences, "leave out a concept with fewer to draw from in a class"),
        ("--max-chars", plan.max_chars, "leave out longer sentences"),
    ]:
        group.add_argument(
            name, type=options.whole(1), default=default, metavar="N", help=f"{text} (default: {default})"
        )
    group.add_argument("--seed", type=options.whole(0), default=0, help="default: 0")
    group.add_argument(
        "--any-length", action="store_true", help="do not match negatives to positives in length"
    )
    return group


def _add_columns(parser: ArgumentParser, *names: str) -> None:
    group = parser.add_argument_group("a table's columns")
    for name in names:
        group.add_argument(f"--{name}-column", default=name, metavar="NAME", help=f"default: {name}")


def _given(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names}


def _senses(kind: str, args: Namespace, **shared: Any) -> Built:
    from selfcond.concepts.building import build_senses

    own = _given(args, "only", "lemma_column", "sense_column")
    return build_senses(homographs=kind == "homograph", **own, **shared)


def _keywords(args: Namespace, **shared: Any) -> Built:
    from selfcond.concepts.building import build_keywords

    return build_keywords(keywords=args.keyword or args.keywords, wrapped=args.wrapped, **shared)


def _classes(args: Namespace, **shared: Any) -> Built:
    from selfcond.concepts.building import build_classes

    return build_classes(**_given(args, "only", "prefix", "names", "class_columns", "label_column"), **shared)


def _plan(args: Namespace) -> Plan:
    sizes = _given(args, "positives", "negatives", "min_sentences", "seed", "max_chars")
    return Plan(**sizes, limit=vars(args).get("limit"), match_length=not args.any_length)


def _build(builder: Builder, args: Namespace) -> None:
    shared = _given(args, "corpus", "out", "text_column", "verbatim", "replace")
    _print_built(builder(args, plan=_plan(args), **shared), args)


def _sample(args: Namespace) -> None:
    from selfcond.concepts.building import build_samples

    shared = _given(args, "concepts", "out", "replace")
    _print_built(build_samples(columns=columns(args), plan=_plan(args), **shared), args)


def _about(args: Namespace) -> None:
    from selfcond.concept_writer import build_about

    shared = _given(args, "phrases", "out", "replace")
    built = build_about(options.checkpoint(args), plan=_plan(args), progress=not args.quiet, **shared)
    for concept in built.concepts:
        print(*(f"+ {printable(text)}" for text in concept.positives[:QUOTED]), sep="\n")
        print(*(f"- {printable(text)}" for text in concept.negatives[:QUOTED]), "", sep="\n")
    _print_concepts(built.concepts, SHOWN)
    print(printable(f"written to {args.out}; the sentences are model-written, so read them"))


def _print_built(built: Built, args: Namespace) -> None:
    _print_concepts(built.concepts, SHOWN)
    print(
        f"sentences dropped: {built.in_both:,} in both classes, {built.repeated:,} repeated, "
        f"{built.too_long:,} over {args.max_chars:,} characters"
    )
    others = f", beside {built.already_there:,} already there" if built.already_there else ""
    print(printable(f"written to {args.out}{others}"))


def _list(args: Namespace) -> int:
    failed: list[str] = []
    if concepts := list_concepts(args.concepts, columns(args), partial(_skip, failed)):
        _print_concepts(concepts, len(concepts))
    return int(bool(failed))


def _check(args: Namespace) -> int:
    from selfcond.concepts.checking import check_concepts

    failed: list[str] = []
    checked = check_concepts(args.concepts, columns(args), partial(_skip, failed))
    findings = [f"{concept.name}: {finding}" for concept, check in checked for finding in check.findings()]
    if checked:
        shown = ("positives", "negatives", "duplicates", "overlap", "length_auroc")
        print_table(
            [{"concept": c.name} | {name: getattr(check, name) for name in shown} for c, check in checked]
        )
        print("", *(findings or ["no findings"]), sep="\n")
    return int(bool(failed or (args.strict and findings)))


def _skip(failed: list[str], source: str, error: SelfcondError) -> None:
    failed.append(source)
    print_skipped(source, error)


def _print_concepts(concepts: Sequence[Concept], shown: int) -> None:
    print_table(
        [
            {
                "concept": c.name,
                "group": c.group,
                "positives": len(c.positives),
                "negatives": len(c.negatives),
            }
            for c in concepts[:shown]
        ]
    )
    if len(concepts) > shown:
        print(f"and {len(concepts) - shown:,} more")
    distinct = len({text for concept in concepts for text in concept.sentences})
    print(f"{len(concepts):,} concept{'s' * (len(concepts) > 1)} over {distinct:,} distinct sentences")
