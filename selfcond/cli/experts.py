"""selfcond experts"""

from argparse import Namespace
from pathlib import Path

from selfcond.cli import options
from selfcond.cli.options import add_concepts_argument, given_concepts
from selfcond.distributed import Cluster
from selfcond.errors import SelfcondError
from selfcond.experts.running import SavedTable, write_experts
from selfcond.io.printing import print_table, printable

_POOLED = {"max": "largest value on any token", "mean": "mean over the tokens", "last": "last token's value"}
_LEGEND = """
A unit is one output of a layer. Its response to a sentence is its {pooled}.
  ap, auroc       How well its responses rank the concept's sentences above the others; 1 is perfect.
  on_mean         Its mean response to the concept's sentences. Steering forces this value by default.
  on_p50, on_p90  The median and the 90th percentile of those responses.
  off_mean        Its mean response to the other sentences.
"""


def add_parser(commands: options.Commands) -> None:
    parser = options.add_command(
        commands, "experts", "Rank a model's units by how well they detect concepts.", run
    )
    add_concepts_argument(parser)
    about = (
        "Write the table to this .parquet or .csv file, such as experts/football.parquet. For several "
        "concepts, give a folder."
    )
    parser.add_argument("--out", type=Path, required=True, metavar="PATH", help=about)
    about = "Keep only the best N units (default: all)."
    parser.add_argument("--top", type=options.whole(1), metavar="N", help=about)
    options.add_model_options(parser)
    options.add_response_options(parser)
    group = parser.add_argument_group("on a Ray cluster")
    about = "Run on the cluster at HOST:PORT, or at auto. The store must be on a shared file system."
    group.add_argument("--ray", metavar="ADDRESS", help=about)
    about = "Start N workers (default: one for each GPU, or else for each node)."
    group.add_argument("--ray-workers", type=options.whole(1), metavar="N", help=about)
    about = "Spread each worker's model over N GPUs."
    group.add_argument("--ray-gpus", type=options.whole(1), metavar="N", help=about)


def run(args: Namespace) -> None:
    if not args.ray and (args.ray_workers or args.ray_gpus):
        raise SelfcondError("--ray-workers and --ray-gpus need a cluster; give its address with --ray")
    cluster = Cluster(args.ray, args.ray_workers, args.ray_gpus) if args.ray else None
    given, responses = given_concepts(args), options.response_settings(args)
    saved = write_experts(
        options.checkpoint(args), given, args.out, top=args.top, cluster=cluster, **responses
    )
    if saved:
        _report(saved, len(given.sources) == 1, args.pool)
    given.finish("the rest are saved")


def _report(saved: list[SavedTable], is_one: bool, pool: str) -> None:
    first = saved[0]
    if is_one:
        print(printable(f"These units detect {first.concept} best:\n"))
        print_table(first.best)
        where = f"The table is saved as {first.path}."
    else:
        print("These units detect each concept best:\n")
        print_table([{"concept": table.concept, **table.best[0]} for table in saved])
        where = f"Each concept's table is saved as {first.path.with_stem('CONCEPT')}."
    print(_LEGEND.format(pooled=_POOLED[pool]))
    print(printable(where))
    print("To steer with a table, pass it to `selfcond generate` as --experts, with a number of units as -k.")
