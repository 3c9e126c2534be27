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
from selfcond.io.printing import counted, print_legend, print_table, printable
from selfcond.io.reading import split_commas

if TYPE_CHECKING:
    from selfcond.concepts.building import Built

SHOWN = 20  # This many of the built concepts are listed.
QUOTED = 3  # This many model-written sentences of each class are printed.
CHECK_LEGEND = {
    "positives": "This many sentences show the concept.",
    "negatives": "This many sentences do not show it.",
    "duplicates": "This many sentences repeat another sentence of their class.",
    "overlap": "This many sentences are both positive and negative.",
    "length_auroc": "This says how well length alone tells the classes apart. At 0.5 it does not, which is "
    "best. At 1 the positives are always longer, and at 0 they are always shorter.",
}
Builder = Callable[..., "Built"]  # It takes the parsed arguments and the keywords that all builders share.


def add_parser(commands: options.Commands) -> None:
    about = "Build, list and check concepts. A concept is a set of positive and negative sentences."
    parser = commands.add_parser("concepts", help=about, description=about, allow_abbrev=False)
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    tagged = (
        "Give SemCor's tag files, a folder or tar archive of SemCor, or tables with a text, a lemma and a "
        "sense in each row."
    )
    for kind, about in [
        (
            "sense",
            "Build concepts whose positives use a word in one sense, and whose negatives lack the word.",
        ),
        (
            "homograph",
            "Build concepts whose positives use a word in one sense, and whose negatives use it in another.",
        ),
    ]:
        parser = _add_builder(actions, kind, about, partial(_senses, kind), tagged)
        about = "Build only the concepts of this lemma, or of this WordNet sense key. May be repeated."
        parser.add_argument("--only", action="append", default=[], help=about)
        _add_columns(parser, "text", "lemma", "sense")

    about = "Build concepts whose positives contain a word, and whose negatives lack it."
    parser = _add_builder(actions, "keyword", about, _keywords, "Give plain text files, or folders of them.")
    which = parser.add_mutually_exclusive_group(required=True)
    about = "Build a concept for this word, or for its forms, as in woman,women. May be repeated."
    which.add_argument("--keyword", action="append", help=about)
    about = "Read one keyword from each line of this file."
    which.add_argument("--keywords", type=Path, metavar="FILE", help=about)
    parser.add_argument("--wrapped", action="store_true", help="Let sentences continue over line breaks.")
    _add_columns(parser, "text")

    about = "Build a concept for each class of labelled sentences, with the other classes as its negatives."
    parser = _add_builder(
        actions, "abstract", about, _classes, "Give labelled tables, or one text file for each class."
    )
    about = "Build only this class. May be repeated."
    parser.add_argument("--only", "--positive-label", action="append", default=[], help=about)
    about = "Put this text before each class's name to name its concept."
    parser.add_argument("--prefix", default="", help=about)
    which = parser.add_mutually_exclusive_group()
    about = "Name the classes of the text files, in order."
    which.add_argument("--names", type=split_commas, default=[], metavar="A,B", help=about)
    about = "Read each class's sentences from one of these columns."
    which.add_argument("--class-columns", type=split_commas, default=[], metavar="A,B", help=about)
    _add_columns(parser, "text", "label")

    about = "Sample smaller concepts from existing ones, with negatives that match the positives in length."
    parser = options.add_command(actions, "sample", about, _sample)
    add_concepts_argument(parser)
    _add_plan(parser, PLANS["sample"])

    parser = options.add_command(actions, "about", "Have a chat model write a concept from a phrase.", _about)
    about = "Give the concept's subject. Put a phrase of several words in quotes."
    parser.add_argument("phrases", nargs="+", metavar="PHRASE", help=about)
    _add_plan(parser, PLANS["about"])
    options.add_model_options(parser)

    parser = options.add_command(actions, "list", "List the given concepts, or else the bundled ones.", _list)
    about = "Give a concept's file, a folder of them, or a bundled name."
    parser.add_argument("concepts", nargs="*", metavar="CONCEPT", help=about)
    add_column_options(parser)
    about = (
        "Check concepts for duplicates, overlap and imbalance, and for classes that differ in length or "
        "letter case."
    )
    parser = options.add_command(actions, "check", about, _check)
    add_concepts_argument(parser)
    about = "Exit with status 1 if the check finds anything."
    parser.add_argument("--strict", action="store_true", help=about)


def _add_builder(
    actions: options.Commands, kind: str, about: str, builder: Builder, corpus: str
) -> ArgumentParser:
    parser = options.add_command(actions, kind, about, partial(_build, builder))
    parser.add_argument("corpus", nargs="+", type=Path, metavar="CORPUS", help=corpus)
    about = "Keep the text as it is. By default, spaces that a tokenizer left around punctuation are removed."
    parser.add_argument("--verbatim", action="store_true", help=about)
    group = _add_plan(parser, PLANS[kind])
    about = "Build only the N most frequent concepts."
    group.add_argument("--limit", type=options.whole(1), metavar="N", help=about)
    return parser


def _add_plan(parser: ArgumentParser, plan: Plan) -> _ArgumentGroup:
    about = "Write the concepts to this new or existing folder."
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help=about)
    parser.add_argument("--replace", action="store_true", help="Replace concepts that have the same name.")
    group = parser.add_argument_group("sampling")
    for name, default, text in [
        ("--positives", plan.positives, "Keep at most N positive sentences"),
        ("--negatives", plan.negatives, "Keep at most N negative sentences"),
        (
            "--min-sentences",
            plan.min_sentences,
            "Skip a concept that has fewer than N positives or negatives",
        ),
        ("--max-chars", plan.max_chars, "Skip sentences of more than N characters"),
    ]:
        about = f"{text} (default: {default})."
        group.add_argument(name, type=options.whole(1), default=default, metavar="N", help=about)
    about = "Seed the choice of sentences (default: 0)."
    group.add_argument("--seed", type=options.whole(0), default=0, help=about)
    about = "Do not match the negatives to the positives in length."
    group.add_argument("--any-length", action="store_true", help=about)
    return group


def _add_columns(parser: ArgumentParser, *names: str) -> None:
    group = parser.add_argument_group("a table's columns")
    for name in names:
        about = f"Read each row's {name} from this column (default: {name})."
        group.add_argument(f"--{name}-column", default=name, metavar="NAME", help=about)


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
        print(printable(f"These are the first sentences that the model wrote for {concept.name}:"))
        for label, texts in (("Positive", concept.positives), ("Negative", concept.negatives)):
            print(*(f"  {label}: {printable(text)}" for text in texts[:QUOTED]), sep="\n")
        print()
    _print_concepts(built.concepts, SHOWN)
    _print_saved(built, args.out)
    print("The sentences are model-written and model-labelled, so read them before you rely on them.")


def _print_built(built: Built, args: Namespace) -> None:
    _print_concepts(built.concepts, SHOWN)
    for count, why in [
        (built.in_both, "appeared in both classes"),
        (built.repeated, "repeated another sentence"),
        (built.too_long, f"had more than {args.max_chars:,} characters"),
    ]:
        if count:
            print(f"The build left out {counted(count, 'sentence')} that {why}.")
    _print_saved(built, args.out)


def _print_saved(built: Built, out: Path) -> None:
    others = f", which also holds {counted(built.already_there, 'other concept')}" * bool(built.already_there)
    subject = "concept is" if len(built.concepts) == 1 else "concepts are"
    print(printable(f"The {subject} saved in the folder {out}{others}."))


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
        print_legend(CHECK_LEGEND)
        print("", *map(printable, findings or ["The check passed with no findings."]), sep="\n")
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
        print(f"The table shows the first {shown} concepts.")
    distinct = len({text for concept in concepts for text in concept.sentences})
    print(f"\nThat makes {counted(len(concepts), 'concept')}, with {distinct:,} distinct sentences in all.")
