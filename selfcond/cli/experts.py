"""selfcond experts"""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from selfcond.cli import options
from selfcond.cli.concept_set import add_concepts_argument, given_concepts
from selfcond.concepts import Concept
from selfcond.concepts.sources import PAIR_HINT
from selfcond.errors import SelfcondError
from selfcond.io.files import check_writable
from selfcond.io.printing import print_table

if TYPE_CHECKING:
    from selfcond.experts.corpus import OnError
    from selfcond.experts.table import Experts

SHOWN = 10
TABLE_SUFFIXES = (".parquet", ".csv")


def add_parser(commands: options.Commands) -> None:
    parser = options.add_command(
        commands, "experts", "Rank a model's units by how well they detect concepts.", run
    )
    add_concepts_argument(parser)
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


def run(args: Namespace) -> None:
    given = given_concepts(args)
    to_file = _is_one_file(args.out, len(given.sources))

    def target(name: str) -> Path:
        return args.out if to_file else args.out / f"{name}.parquet"

    if args.out.resolve() in {Path(folder).resolve() for folder in args.concepts if Path(folder).is_dir()}:
        raise SelfcondError(f"tables in {args.out} would be taken for its concepts; choose another --out")
    inputs = {Path(source).resolve() for source in given.sources}

    def check(concept: Concept, source: str) -> None:
        path = target(concept.name)
        options.check_output(path, [path if path.resolve() in inputs else source])

    found = _find(args, given.load(check), to_file, given.skip)

    from selfcond.experts.updating import update_experts

    best = []
    for experts in found:
        update_experts(experts, target(experts.concept))
        if len(given.sources) == 1:
            best = experts.table.slice(0, SHOWN).to_pylist()
        else:
            best.append({"concept": experts.concept, **experts.table.slice(0, 1).to_pylist()[0]})
    if best:
        print_table(best)
    given.finish("the rest are saved")


def _find(args: Namespace, concepts: list[Concept], to_file: bool, on_error: OnError) -> Iterator[Experts]:
    settings: dict[str, Any] = options.response_settings(args) | {"top": args.top, "on_error": on_error}
    if args.ray:
        from selfcond.distributed.finding import find_experts_on_ray

        workers = {"workers": args.ray_workers, "gpus_per_worker": args.ray_gpus}
        return find_experts_on_ray(
            args.ray, args.model, concepts, **workers, **settings, **options.model_settings(args)
        )
    if args.ray_workers or args.ray_gpus:
        raise SelfcondError("--ray-workers and --ray-gpus need a cluster; give its address with --ray")
    model, tokenizer = options.open_model(args)

    from selfcond.experts.finding import count_units, find_all_experts
    from selfcond.experts.writing import table_bytes

    rows = min(count_units(model, args.sites), args.top or sys.maxsize) * len(concepts)
    check_writable(args.out, table_bytes(rows, args.out), folder=not to_file)
    return find_all_experts(model, tokenizer, concepts, **settings)


def _is_one_file(out: Path, count: int) -> bool:
    is_table = out.suffix.lower() in TABLE_SUFFIXES and not out.is_dir()
    if is_table and count > 1:
        pair = f" ({PAIR_HINT})" if count == 2 else ""
        raise SelfcondError(f"{count} concepts do not go in the one file {out}; give a folder as --out{pair}")
    if count == 1 and out.suffix and not is_table and not out.is_dir():
        raise SelfcondError(f"cannot write a table as {out.suffix}; end --out in .parquet or .csv")
    check_writable(out, folder=not is_table)
    return is_table
