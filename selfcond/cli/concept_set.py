"""The options of every command that reads concepts."""

import sys
from argparse import ArgumentParser, Namespace

from selfcond.concepts import Columns, ConceptSet
from selfcond.errors import SelfcondError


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
