"""selfcond bench"""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from selfcond.bench import QUICK, BenchPlan, benchmark
from selfcond.bench.plan import ENGINES, VLLM, VLLM_QUICK
from selfcond.bench.results import table_rows, title
from selfcond.cli import options
from selfcond.errors import SelfcondError
from selfcond.io.printing import print_table

LISTS = {
    "--batch": "Measure these batch sizes",
    "--conditions": "Measure these numbers of distinct conditions in a batch",
}
COUNTS = {
    "--prompt-tokens": "Use prompts of N tokens",
    "--new-tokens": "Generate N tokens for each row",
    "--rounds": "Time each measurement N times",
}


def add_parser(commands: options.Commands) -> None:
    parser = options.add_command(commands, "bench", "Measure what conditions cost during generation.", run)
    about = "Write the results to this file, and a plot beside it."
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.json", help=about)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--experts", type=Path, metavar="FILE", help="Force this table's best units (default: random units).")
    add("--condition", type=Path, metavar="FILE", help="Force this saved condition.")
    about = (
        "Measure this engine (default: selfcond). With vllm, the plugin runs by default at batch 256 with "
        "1, 32 and 256 conditions."
    )
    parser.add_argument("--engine", choices=ENGINES, default=ENGINES[0], help=about)
    about = "Pass these arguments to vllm.LLM."
    parser.add_argument("--vllm-options", type=json.loads, metavar="JSON", help=about)
    add_plan_options(parser)
    options.add_model_options(parser)


def add_plan_options(parser: ArgumentParser) -> None:
    parser.add_argument("--quick", action="store_true", help="Measure fewer settings, tokens and rounds.")
    options.add_k_list(parser, f"Force these numbers of units in each row (default: {_default('k')}).")
    for flag, about in (LISTS | COUNTS).items():
        many = "+" if flag in LISTS else None
        about += f" (default: {_default(flag)})."
        parser.add_argument(flag, type=options.whole(1), nargs=many, metavar="N", help=about)


def plan(args: Namespace, full: BenchPlan | None = None, quick: BenchPlan = QUICK) -> BenchPlan:
    given = {_field(flag): getattr(args, _field(flag)) for flag in LISTS | COUNTS}
    given["k"] = options.k_list(args)
    base = (
        replace(quick, seconds=None if args.rounds else quick.seconds) if args.quick else full or BenchPlan()
    )
    return replace(base, **{name: value for name, value in given.items() if value})


def run(args: Namespace) -> None:
    if args.condition and args.k:
        raise SelfcondError("a saved condition's units are fixed; leave -k out, or give --experts")
    results = benchmark(
        options.checkpoint(args),
        args.out,
        experts=args.experts,
        condition=args.condition,
        plan=plan(args, VLLM, VLLM_QUICK) if args.engine == "vllm" else plan(args),
        engine=args.engine,
        vllm_options=args.vllm_options,
        progress=not args.quiet,
    )
    print_table(table_rows(results), title(results), digits=1)


def _field(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def _default(flag: str) -> str:
    value = getattr(BenchPlan, _field(flag))
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
