"""selfcond report"""

import sys
from argparse import Namespace
from pathlib import Path

from selfcond.cli import options
from selfcond.cli.printing import printable
from selfcond.concepts import Concept, concept_sources, load_concept
from selfcond.errors import SelfcondError
from selfcond.files import format_size
from selfcond.report.detail import Detail


def add_parser(commands: options.Commands) -> None:
    parser = options.add_command(commands, "report", "Write an atlas of concepts' experts as one page.", run)
    parser.add_argument(
        "concepts", nargs="+", metavar="CONCEPT", help="a file, a folder of them or a bundled name"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.html", help="the page")
    group = parser.add_argument_group("for each concept")
    for name, kind, metavar, about in [
        ("units", options.whole(1), "N", "units shown in full"),
        (
            "sentences",
            options.whole(0),
            "N",
            "sentences shown for each unit; 0 keeps them private",
        ),
        ("top", options.whole(1), "N", "units that count as experts when concepts are compared"),
        ("held-out", float, "SHARE", "of each class, left out of a second ranking to test it"),
        ("seed", options.whole(0), "S", "chooses the held-out sentences"),
    ]:
        default = getattr(Detail, name.replace("-", "_"))
        group.add_argument(
            f"--{name}", type=kind, default=default, metavar=metavar, help=f"{about} (default: {default})"
        )
    options.add_model_options(parser)
    options.add_response_options(parser)


def run(args: Namespace) -> None:
    detail = Detail(args.units, args.sentences, args.top, args.held_out, args.seed)
    if args.out.suffix.lower() not in (".html", ".htm"):
        raise SelfcondError(f"the report is one web page, not {args.out}; end --out in .html")
    options.check_output(args.out, args.concepts)
    sources = list(dict.fromkeys(source for given in args.concepts for source in concept_sources(given)))

    def fail(what: str, error: SelfcondError) -> None:
        if len(sources) == 1:
            raise error
        print(f"selfcond: error: skipping {what}: {error}", file=sys.stderr)

    concepts: dict[str, Concept] = {}
    for source in sources:
        try:
            concept = load_concept(source)
            if concepts.setdefault(concept.name, concept) is not concept:
                raise SelfcondError(f"another concept is also named {concept.name}; rename one")
        except SelfcondError as error:
            fail(source, error)
    if not concepts:
        raise SelfcondError("none of the concepts could be read; mend the faults above")
    settings = options.response_settings(args)
    model, tokenizer = options.open_model(args)

    from selfcond.report.atlas import build_atlas
    from selfcond.report.page import write_page

    atlas = build_atlas(
        model, tokenizer, list(concepts.values()), detail, on_error=lambda c, e: fail(c.name, e), **settings
    )
    write_page(atlas, args.out)
    count = len(atlas["concepts"])
    size = format_size(args.out.stat().st_size)
    print(printable(f"{args.out}: {count:,} concept{'s' * (count > 1)}, {size}"))
    if count < len(sources):
        raise SelfcondError(
            f"{len(sources) - count} of {len(sources)} concepts failed, as said above; the page has the rest"
        )
