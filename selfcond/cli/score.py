"""selfcond score"""

from __future__ import annotations

import json
import math
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from selfcond.catalog.sources import Sources
from selfcond.cli import options
from selfcond.concepts import Columns
from selfcond.io.printing import print_legend, print_table
from selfcond.steering.detector import DEFAULT_K
from selfcond.steering.detector.running import score_texts

if TYPE_CHECKING:
    from selfcond.steering.detector.scores import Scores

PROBE_SCORE = "This is the probability that the text shows the concept, according to a linear probe."
EXPERTS_SCORE = (
    "This is the response of the concept's best units. It is about 0 for a text like the concept's negative "
    "sentences and about 1 for one like its positives, and it can lie outside that range."
)
PROBE_LEGEND = {
    "held-out AP": "This is the probe's average precision on sentences that are new to it; 1 is perfect.",
    "AP by chance": "A random guess gets this average precision.",
}


def add_parser(commands: options.Commands) -> None:
    about = (
        "Score texts for a concept: about 0 for a text like its negatives, and 1 for one like its positives."
    )
    parser = options.add_command(commands, "score", about, run)
    add = parser.add_argument
    source = partial(
        parser.add_mutually_exclusive_group(required=True).add_argument, nargs="+", action="extend"
    )
    about = "Score with a linear probe that is fitted to each of these concepts. Give files or bundled names."
    source("--concept", default=[], help=about)
    about = "Score with the probes that `selfcond steer` saved in these conditions."
    source("--condition", default=[], type=Path, metavar="FILE", help=about)
    about = "Score with these tables from `selfcond experts`. Each gives a column of scores."
    source("--experts", default=[], type=Path, metavar="FILE", help=about)
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("--text", action="append", help="Score this text. May be repeated.")
    about = "Score each line of this file, or each row if it is a table."
    given.add_argument("--texts", type=Path, metavar="FILE", help=about)
    add("--text-column", metavar="NAME", help="Read the texts from this column of --texts (default: text).")
    about = f"Use the best K experts of each table (default: {DEFAULT_K})."
    add("-k", type=options.whole(1), default=DEFAULT_K, help=about)
    add("--tokens", action="store_true", help="Also score each token.")
    add("--json", action="store_true", help="Print a JSON object for each text.")
    add(
        "--truncate",
        action="store_true",
        help="Cut texts and sentences that are longer than the model's context length.",
    )
    about = "Accept a file made on another model with the same layers, such as a fine-tune's base model."
    add("--any-model", action="store_true", help=about)
    group = parser.add_argument_group("with --concept")
    about = f"Read a concept's sentences from this column of its table (default: {Columns.text})."
    group.add_argument("--concept-column", default=Columns.text, metavar="NAME", help=about)
    options.add_label_options(group)
    options.add_store_options(group)
    options.add_model_options(parser)


def run(args: Namespace) -> None:
    settings = {name: getattr(args, name) for name in ("text_column", "k", "truncate")}
    texts, bar = args.text or args.texts, False if args.quiet else None
    columns = Columns(args.concept_column, args.label_column, args.positive_label)
    finding = {"store": options.store(args)} if args.concept else {}
    sources = Sources(args.concept, args.experts, args.condition, args.any_model, columns, finding)
    scores = score_texts(
        options.checkpoint(args), sources, texts, by_token=args.tokens, progress=bar, **settings
    )
    (_print_json if args.json else _print_tables)(scores, _distinct(scores.concepts))


def _print_tables(scores: Scores, names: list[str]) -> None:
    def row(values: Any, column: str, text: str) -> dict[str, object]:
        return dict(zip(names, values.tolist(), strict=True)) | {column: text}

    lines = [text.replace("\n", "\\n").replace("\t", "\\t") for text in scores.texts]
    print_table([row(totals, "text", line) for totals, line in zip(scores, lines, strict=True)], digits=3)
    for line, (_, pieces, values) in zip(lines, scores.readings, strict=False):
        title = f"These are the scores of the tokens in: {line}"
        print_table([row(own, "token", repr(p)) for p, own in zip(pieces, values, strict=True)], title, 2)
    probes = [
        {"probe": name, "held-out AP": probe.held_out_ap, "AP by chance": probe.chance_ap}
        for name, probe in zip(names, scores.probes, strict=True)
        if probe
    ]
    if probes:
        print()
        print_table(probes, digits=3)
    legend = {
        n: PROBE_SCORE if probe else EXPERTS_SCORE for n, probe in zip(names, scores.probes, strict=True)
    }
    # The legend goes to stderr, so that a pipe such as `sort` gets only the tables.
    print_legend(legend | (PROBE_LEGEND if probes else {}), sys.stderr)


def _print_json(scores: Scores, names: list[str]) -> None:
    def finite(value: float) -> float | None:
        return round(float(value), 6) if math.isfinite(value) else None

    held_out = {n: finite(probe.held_out_ap) for n, probe in zip(names, scores.probes, strict=True) if probe}
    for i, text in enumerate(scores.texts):
        row: dict[str, Any] = {"text": text, "scores": dict(zip(names, map(finite, scores[i]), strict=True))}
        if held_out:
            row["held_out_ap"] = held_out
        if scores.readings:
            _, row["tokens"], values = scores.readings[i]
            row["token_scores"] = {n: list(map(finite, own)) for n, own in zip(names, values.T, strict=True)}
        print(json.dumps(row))


def _distinct(concepts: Any) -> list[str]:
    """Return distinct column names. Two files may be of one concept, or a concept may be named "text"."""
    names = ["text", "token"]
    for name in concepts:
        while name in names:
            name += "'"
        names.append(name)
    return names[2:]
