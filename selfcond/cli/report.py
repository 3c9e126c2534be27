"""selfcond report"""

from argparse import Namespace
from pathlib import Path

from selfcond.cli import options
from selfcond.cli.options import add_concepts_argument, given_concepts
from selfcond.io.files import format_size
from selfcond.io.printing import counted, printable
from selfcond.report import Detail, write_report


def add_parser(commands: options.Commands) -> None:
    parser = options.add_command(
        commands, "report", "Write a web page that shows and compares concepts' experts.", run
    )
    add_concepts_argument(parser)
    about = "Write the page to this file."
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.html", help=about)
    group = parser.add_argument_group("for each concept")
    for name, kind, metavar, about in [
        ("units", options.whole(1), "N", "Show the best N units in detail"),
        (
            "sentences",
            options.whole(0),
            "N",
            "Show N sentences for each of those units; 0 keeps your sentences off the page",
        ),
        ("top", options.whole(1), "N", "Count the best N units as experts when concepts are compared"),
        (
            "held-out",
            float,
            "SHARE",
            "Set this share of the sentences aside, to test whether the best units detect new sentences too",
        ),
        ("seed", options.whole(0), "S", "Seed the choice of held-out sentences"),
    ]:
        default = getattr(Detail, name.replace("-", "_"))
        group.add_argument(
            f"--{name}", type=kind, default=default, metavar=metavar, help=f"{about} (default: {default})."
        )
    options.add_model_options(parser)
    options.add_response_options(parser)


def run(args: Namespace) -> None:
    detail = Detail(args.units, args.sentences, args.top, args.held_out, args.seed)
    given = given_concepts(args)
    atlas = write_report(options.checkpoint(args), given, args.out, detail, **options.response_settings(args))
    concepts = counted(len(atlas["concepts"]), "concept")
    size = format_size(args.out.expanduser().stat().st_size)
    print(printable(f"The page is saved as {args.out} ({size}), and shows {concepts}. Open it in a browser."))
    given.finish("the page shows the others")
