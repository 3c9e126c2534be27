"""selfcond experts"""

from argparse import Namespace
from pathlib import Path

from selfcond.cli import options
from selfcond.cli.options import add_concepts_argument, given_concepts
from selfcond.distributed import Cluster
from selfcond.errors import SelfcondError
from selfcond.experts.running import write_experts
from selfcond.io.printing import print_table


def add_parser(commands: options.Commands) -> None:
    parser = options.add_command(
        commands, "experts", "Rank a model's units by how well they detect concepts.", run
    )
    add_concepts_argument(parser)
    about = "Write the table to this .parquet or .csv file. For several concepts, give a folder."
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
    if len(given.sources) == 1:
        print_table(saved[0].best)
    elif saved:
        print_table([{"concept": table.concept, **table.best[0]} for table in saved])
    given.finish("the rest are saved")
