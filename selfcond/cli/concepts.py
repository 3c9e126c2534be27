"""selfcond concepts"""

from __future__ import annotations

import os
import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from selfcond.cli import options
from selfcond.concepts import Concept, bundled_names, concept_sources
from selfcond.concepts.sources import SMALL_CLASS, read_concept
from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.io.printing import print_table, printable
from selfcond.io.reading import read_lines

if TYPE_CHECKING:
    from selfcond.concepts.building import Built, Plan

SHOWN = 20
Builder = Callable[[Namespace, "Plan", str], "Built"]


def add_parser(commands: options.Commands) -> None:
    about = "Build, list and check sets of concepts."
    parser = commands.add_parser("concepts", help=about, description=about, allow_abbrev=False)
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    tagged = "SemCor's tag files, or tables of text, lemma and sense; or a folder or tar archive of SemCor"
    for kind, about, defaults in [
        ("sense", "Build a word in one sense against sentences without it.", (50, 500, 50)),
        ("homograph", "Build a word in one sense against its other senses.", (500, 1000, 20)),
    ]:
        parser = _add_builder(actions, kind, about, partial(_senses, kind), tagged, *defaults)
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

    about = "Build each class of labelled sentences against the rest."
    parser = _add_builder(actions, "abstract", about, _classes, "labelled tables, or a text file per class")
    parser.add_argument("--only", action="append", default=[], help="a class; may be repeated")
    parser.add_argument("--prefix", default="", help="put before each class to name its concept")
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--names", type=_commas, default=[], metavar="A,B", help="the files' classes, in order"
    )
    which.add_argument("--class-columns", type=_commas, metavar="A,B", help="a column of text for each class")
    _add_columns(parser, "text", "label")

    parser = options.add_command(actions, "list", "List concepts; by default the bundled ones.", _list)
    parser.add_argument("concepts", nargs="*", metavar="CONCEPT", help="a file, a folder or a bundled name")
    about = "Report duplicates, overlap, imbalance, and length or case standing in for a concept."
    parser = options.add_command(actions, "check", about, _check)
    parser.add_argument("concepts", nargs="+", metavar="CONCEPT", help="a file, a folder or a bundled name")
    parser.add_argument("--strict", action="store_true", help="exit with 1 if there is any finding")


def _add_builder(
    actions: options.Commands,
    kind: str,
    about: str,
    builder: Builder,
    corpus: str,
    positives: int = 500,
    negatives: int = 1000,
    min_sentences: int = 1,
) -> ArgumentParser:
    parser = options.add_command(actions, kind, about, partial(_build, builder))
    parser.add_argument("corpus", nargs="+", type=Path, metavar="CORPUS", help=corpus)
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="a new or existing set")
    parser.add_argument("--replace", action="store_true", help="replace concepts of the same name")
    parser.add_argument("--verbatim", action="store_true", help="do not detokenise tables or plain text")
    group = parser.add_argument_group("sampling")
    for name, default, text in [
        ("--positives", positives, "at most this many"),
        ("--negatives", negatives, "at most this many"),
        ("--min-sentences", min_sentences, "leave out a concept with fewer to draw from in a class"),
        ("--max-chars", 1000, "leave out longer sentences"),
    ]:
        group.add_argument(
            name, type=options.whole(1), default=default, metavar="N", help=f"{text} (default: {default})"
        )
    group.add_argument(
        "--limit", type=options.whole(1), metavar="N", help="only the N most frequent concepts"
    )
    group.add_argument("--seed", type=options.whole(0), default=0, help="default: 0")
    group.add_argument(
        "--any-length", action="store_true", help="do not match negatives to positives in length"
    )
    return parser


def _add_columns(parser: ArgumentParser, *names: str) -> None:
    group = parser.add_argument_group("a table's columns")
    for name in names:
        group.add_argument(f"--{name}-column", default=name, metavar="NAME", help=f"default: {name}")


def _commas(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def _senses(kind: str, args: Namespace, plan: Plan, source: str) -> Built:
    from selfcond.concepts.building import homograph_concepts, read_tagged, sense_concepts

    tagged = read_tagged(args.corpus, [args.text_column, args.lemma_column, args.sense_column], args.verbatim)
    return (sense_concepts if kind == "sense" else homograph_concepts)(tagged, plan, args.only, source)


def _keywords(args: Namespace, plan: Plan, source: str) -> Built:
    from selfcond.concepts.building import keyword_concepts, read_sentences

    keywords = args.keyword or read_lines(args.keywords)
    return keyword_concepts(read_sentences(args.corpus, args.wrapped, args.verbatim), keywords, plan, source)


def _classes(args: Namespace, plan: Plan, source: str) -> Built:
    from selfcond.concepts.building import (
        abstract_concepts,
        read_class_columns,
        read_class_files,
        read_labels,
    )
    from selfcond.concepts.building.classes import is_table
    from selfcond.concepts.building.inputs import files_in

    files = [path for path, _ in files_in(args.corpus)]
    columns_named = (args.text_column, args.label_column) != ("text", "label")
    if args.class_columns:
        rows = read_class_columns(args.corpus, args.class_columns)
    elif args.names or not (len(files) == 1 or columns_named or all(map(is_table, files))):
        rows = read_class_files(args.corpus, args.names)
    else:
        rows = read_labels(
            args.corpus if columns_named and len(files) > 1 else files, args.text_column, args.label_column
        )
    return abstract_concepts(rows, plan, args.only, source, args.prefix, args.verbatim)


def _build(builder: Builder, args: Namespace) -> None:
    from selfcond.concepts.building import Plan, write_concepts
    from selfcond.concepts.building.folder import check_folder
    from selfcond.concepts.checking import check_concept

    plan = Plan(
        args.positives, args.negatives, args.min_sentences, args.limit, args.seed, not args.any_length,
        args.max_chars,
    )  # fmt: skip
    check_folder(args.out, args.corpus)
    names = [os.fsencode(path.resolve().name).decode(errors="replace") for path in args.corpus]
    built = builder(args, plan, f"{_some(names)}, seed {plan.seed}")
    write_concepts(built.concepts, args.out, args.replace)

    _print_concepts(built.concepts, SHOWN)
    print(
        f"sentences dropped: {built.in_both:,} in both classes, {built.repeated:,} repeated, "
        f"{built.too_long:,} over {plan.max_chars:,} characters"
    )
    others = len(concept_sources(args.out.resolve())) - len(built.concepts)
    print(printable(f"written to {args.out}") + (f", beside {others:,} already there" if others else ""))
    checks = {concept.name: check_concept(concept) for concept in built.concepts}
    for which, fault in [
        (built.too_small, f"left out, since a class has too few sentences (under {plan.min_sentences:,})"),
        (
            [n for n, c in checks.items() if min(c.positives, c.negatives) < SMALL_CLASS],
            f"small, with under {SMALL_CLASS} sentences in a class",
        ),
        ([n for n, c in checks.items() if c.length_stands_in], "length predicts the label"),
        ([n for n, c in checks.items() if c.case_stands_in], "capitals predict the label"),
    ]:
        if which:
            warnings.warn(printable(f"{fault}: {_some(which)}"), SelfcondWarning, stacklevel=1)


def _list(args: Namespace) -> int:
    concepts = list(_load(args.concepts or bundled_names()))
    if readable := [concept for concept in concepts if concept]:
        _print_concepts(readable, len(readable))
    return int(not all(concepts))


def _check(args: Namespace) -> int:
    from selfcond.concepts.checking import check_concept

    rows, findings, unreadable = [], [], False
    for concept in _load(args.concepts):
        if concept is None:
            unreadable = True
            continue
        check = check_concept(concept)
        shown = ("positives", "negatives", "duplicates", "overlap", "length_auroc")
        rows.append({"concept": concept.name} | {name: getattr(check, name) for name in shown})
        findings += [f"{concept.name}: {finding}" for finding in check.findings()]
    if rows:
        print_table(rows)
        print("", *(findings or ["no findings"]), sep="\n")
    return int(unreadable or (args.strict and bool(findings)))


def _load(given: Sequence[str]) -> Iterator[Concept | None]:
    """None stands for a concept that cannot be read, which is reported."""
    for source in dict.fromkeys(source for text in given for source in concept_sources(text)):
        try:
            concept = read_concept(source)  # sizes are shown anyway
        except SelfcondError as error:
            print(f"selfcond: error: {error}", file=sys.stderr)
            concept = None
        yield concept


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


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4:,} more" if len(names) > 4 else "")
