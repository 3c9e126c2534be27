"""selfcond experts"""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from selfcond.cli import options
from selfcond.cli.printing import print_table
from selfcond.concepts import Concept, concept_sources, load_concept
from selfcond.errors import SelfcondError
from selfcond.files import check_writable

if TYPE_CHECKING:
    from selfcond.experts.corpus import OnError
    from selfcond.experts.table import Experts

SHOWN = 10
TABLE_SUFFIXES = (".parquet", ".csv")


def add_parser(commands: options.Commands) -> None:
    parser = options.add_command(
        commands, "experts", "Rank a model's units by how well they detect concepts.", run
    )
    parser.add_argument(
        "concepts", nargs="+", metavar="CONCEPT", help="a file, a folder of them or a bundled name"
    )
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="PATH",
        help="a .parquet or .csv file, or a folder for several",
    )
    parser.add_argument("--top", type=options.whole(1), metavar="N", help="keep only the best N units")
    options.add_model_options(parser)
    options.add_response_options(parser)
    group = parser.add_argument_group("on a Ray cluster")
    group.add_argument(
        "--ray", metavar="ADDRESS", help="HOST:PORT or auto; the store must be on a shared file system"
    )
    group.add_argument(
        "--ray-workers", type=options.whole(1), metavar="N", help="default: one per GPU, or per node"
    )
    group.add_argument(
        "--ray-gpus", type=options.whole(1), metavar="N", help="GPUs that each worker spreads the model over"
    )


def run(args: Namespace) -> int:
    sources = list(dict.fromkeys(source for given in args.concepts for source in concept_sources(given)))
    to_file = _is_one_file(args.out, len(sources))
    failures = 0

    def fail(what: str, error: SelfcondError) -> None:
        nonlocal failures
        if len(sources) == 1:
            raise error
        failures += 1
        print(f"selfcond: error: skipping {what}: {error}", file=sys.stderr)

    def target(concept: Concept) -> Path:
        return args.out if to_file else args.out / f"{concept.name}.parquet"

    concepts: dict[str, Concept] = {}  # by name, in one case: some file systems see no other difference
    for source in sources:
        try:
            concept = load_concept(source)
            if concept.name.casefold() in concepts:
                raise SelfcondError(f"another concept is also named {concept.name}; rename one")
            options.check_output(target(concept), [source])
            concepts[concept.name.casefold()] = concept
        except SelfcondError as error:
            fail(source, error)
    if not concepts:
        raise SelfcondError("none of the concepts could be read; mend the faults above")
    found = _find(args, list(concepts.values()), to_file, lambda concept, error: fail(concept.name, error))
    best = []
    for experts in found:
        experts.save(target(concepts[experts.concept.casefold()]))
        shown = experts.table.slice(0, SHOWN if len(sources) == 1 else 1).to_pylist()
        best += shown if len(sources) == 1 else [{"concept": experts.concept, **shown[0]}]
    if best:
        print_table(best)
    if failures:
        raise SelfcondError(
            f"{failures} of {len(sources)} concepts failed, as said above; the rest are saved"
        )
    return 0


def _find(args: Namespace, concepts: list[Concept], to_file: bool, on_error: OnError) -> Iterator[Experts]:
    settings = options.response_settings(args) | {"top": args.top, "on_error": on_error}
    if args.ray:
        from selfcond.distributed.finding import find_experts_on_ray

        workers = {"workers": args.ray_workers, "gpus_per_worker": args.ray_gpus}
        return find_experts_on_ray(
            args.ray, args.model, concepts, **workers, **settings, **options.model_settings(args)
        )
    if args.ray_workers or args.ray_gpus:
        raise SelfcondError("--ray-workers and --ray-gpus need a cluster; give its address with --ray")
    model, tokenizer = options.open_model(args)

    from selfcond.experts.files import table_bytes
    from selfcond.experts.finding import count_units, find_all_experts

    rows = min(count_units(model, args.sites), args.top or sys.maxsize) * len(concepts)
    check_writable(args.out, table_bytes(rows, args.out), folder=not to_file)
    return find_all_experts(model, tokenizer, concepts, **settings)


def _is_one_file(out: Path, count: int) -> bool:
    is_table = out.suffix.lower() in TABLE_SUFFIXES and not out.is_dir()
    if is_table and count > 1:
        raise SelfcondError(f"{count} concepts do not go in the one file {out}; give a folder as --out")
    if count == 1 and out.suffix and not is_table and not out.is_dir():
        raise SelfcondError(f"cannot write a table as {out.suffix}; end --out in .parquet or .csv")
    check_writable(out, folder=not is_table)
    return is_table
