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
from selfcond.io.printing import print_legend, print_table, printable

LISTS = {
    "--batch": "Measure these batch sizes",
    "--conditions": "Measure these numbers of distinct conditions in a batch",
}
COUNTS = {
    "--prompt-tokens": "Use prompts of N tokens",
    "--new-tokens": "Generate N new tokens for each text",
    "--rounds": "Time each measurement N times",
}
LEGEND = {
    "batch": "This many texts were generated at once.",
    "k": "Each condition forces this many units.",
    "conditions": "The batch holds this many distinct conditions.",
    "tokens/s": "The whole batch gets this many new tokens in a second, over a whole call.",
    "set-up ms": "Opening and closing the engine takes this long. It is part of the whole call.",
    "overhead %": "The call takes this much longer than one with no condition, not counting the set-up. The "
    "brackets hold a 95% interval, or the whole range if there were few rounds.",
    "decode tokens/s": "This is the speed of the steps that follow the prompt.",
    "step ms": "One such step takes this long.",
    "step overhead %": "A step takes this much longer than one with no condition.",
    "vs hooks": "The call is this many times as fast as model.generate + hooks.",
    "% over no plugin": "The call takes this much longer than in vLLM without the plugin.",
    "% over idle": "The call takes this much longer than with the idle plugin. The brackets hold a 95% "
    "interval, or the whole range if there were few rounds.",
}
METHODS = {
    "none": "This is selfcond's engine with no condition.",
    "sparse": "This is selfcond's engine, with a separate kernel that overwrites the units.",
    "fused": "This is selfcond's engine, with the overwrite inside another kernel.",
    "model.generate": "This is transformers' own generation with no condition.",
    "model.generate + hooks": "This is transformers' own generation, with PyTorch hooks that overwrite the "
    "units.",
    "no plugin": "This is vLLM without selfcond's plugin.",
    "idle": "The plugin is loaded, but no request has a condition.",
    "forcing": "The plugin is loaded, and every request has a condition.",
}


def add_parser(commands: options.Commands) -> None:
    parser = options.add_command(commands, "bench", "Measure how much conditions slow down generation.", run)
    about = "Write the results to this file, and a plot beside it."
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.json", help=about)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--experts", type=Path, metavar="FILE", help="Force this table's best units (default: random units).")
    add("--condition", type=Path, metavar="FILE", help="Force this saved condition.")
    about = (
        "Measure this engine (default: selfcond). With vllm, the default is a batch of 256 texts with "
        "1, 32 and 256 conditions."
    )
    parser.add_argument("--engine", choices=ENGINES, default=ENGINES[0], help=about)
    about = "Pass the arguments in this JSON object to vllm.LLM."
    parser.add_argument("--vllm-options", type=json.loads, metavar="JSON", help=about)
    add_plan_options(parser)
    options.add_model_options(parser)


def add_plan_options(parser: ArgumentParser) -> None:
    parser.add_argument("--quick", action="store_true", help="Measure fewer settings, tokens and rounds.")
    options.add_k_list(parser, f"Force these numbers of units in each condition (default: {_default('k')}).")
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
    rows = table_rows(results)
    print_table(rows, title(results), digits=1)
    print_legend({row["method"]: METHODS[row["method"]] for row in rows})
    print_legend({column: LEGEND[column] for column in rows[0] if column != "method"})
    print(printable(f"\nThe results are saved as {args.out}."))


def _field(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def _default(flag: str) -> str:
    value = getattr(BenchPlan, _field(flag))
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
