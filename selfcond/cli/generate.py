"""selfcond generate"""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from selfcond.cli import options, steering
from selfcond.cli.parity import predictor_cache, words
from selfcond.concepts import load_concept
from selfcond.errors import SelfcondError, check_number
from selfcond.io.files import atomic_write
from selfcond.io.printing import print_columns, printable
from selfcond.io.reading import excerpt, read_lines
from selfcond.study.design import BASELINES, STRENGTH_NAMES, check_corpus, is_named_for_a_word, keyword

if TYPE_CHECKING:
    import torch

    from selfcond.conditions.condition import Condition
    from selfcond.experts.table import Experts
    from selfcond.model.anatomy import Tokenizer

MAX_TEXTS = 1_000_000


def add_parser(commands: options.Commands) -> None:
    parser = options.add_command(commands, "generate", "Generate text with a concept's experts forced.", run)
    options.add_k_list(
        parser, "units to force, 0 for the plain model; several make one batch (default: tuned)"
    )
    prompts = parser.add_mutually_exclusive_group(required=True)
    prompts.add_argument("--prompt", action="append", help="may be repeated")
    prompts.add_argument("--prompts", type=Path, metavar="FILE", help="a prompt on each line")
    parser.add_argument(
        "-n", type=options.whole(1), default=1, help="texts for each prompt and k (default: 1)"
    )
    parser.add_argument("--chat", action="store_true", help="treat prompts as messages to a chat model")
    parser.add_argument("--positions", choices=["all", "reply"], help="default: reply with --chat, else all")
    parser.add_argument("--combine", action="store_true", help="force the concepts together, not in turn")
    parser.add_argument("--out", type=Path, metavar="FILE.jsonl", help="also write the texts as JSON Lines")
    parser.add_argument("--side-by-side", action="store_true", help="print a column for each condition")
    group = options.add_sampling_options(parser, 20, "row i uses seed + i")
    group.add_argument(
        "--max-rows", type=options.whole(1), metavar="N", help="batch size (default: 64, or 256 on CUDA)"
    )
    group.add_argument("--backend", choices=["sparse", "fused"], help="how to force units (default: sparse)")
    steering.add_steering_options(parser)
    group = parser.add_argument_group("baselines")
    group.add_argument(
        "--method",
        choices=["selfcond", *BASELINES],
        default="selfcond",
        help="fudge and pplm take no -k; their --strength is λ (default: {fudge:g}) and the step size "
        "(default: {pplm:g})".format(**BASELINES),
    )
    group.add_argument(
        "--targets", type=words, metavar="A,B", help="words to steer to (default: the concept's name)"
    )
    group.add_argument(
        "--corpus", type=Path, metavar="FILE", help="text to train FUDGE on (default: the concept)"
    )
    parser.set_defaults(strength=None)  # it depends on the method
    options.add_model_options(parser)


def run(args: Namespace) -> None:
    prompts = args.prompt or options.read_prompts(args.prompts)
    args.strength = BASELINES.get(args.method, 1.0) if args.strength is None else args.strength
    options.check_texts_file(args.out)
    _check_method(args)
    if args.method in BASELINES:
        return _run_baseline(args, prompts)
    sources = steering.read_sources(args)
    ks = options.k_list(args)
    if ks and args.kind == "aura":
        raise SelfcondError("aura takes no k, since it damps every unit above chance; leave -k out")
    model, tokenizer = _open(args, prompts, len(sources) * max(1, len(ks)))

    from selfcond.generation.generate import generate

    needs_tuned = not ks and args.kind != "aura"
    tables = steering.find_tables(args, sources, model, tokenizer, max(ks, default=0), needs_tuned)
    rows = [
        (prompt, *setting)
        for setting in _settings(args, tables, ks)
        for prompt in prompts
        for _ in range(args.n)
    ]
    texts = generate(
        model,
        tokenizer,
        [prompt for prompt, _, _ in rows],
        [condition for _, condition, _ in rows],
        args.max_new_tokens,
        args.temperature,
        args.top_k,
        args.top_p,
        args.seed,
        chat=args.chat,
        max_rows=args.max_rows,
        backend=args.backend,
        progress=False if args.quiet else True if len(rows) > 64 else None,
    )
    results = [
        {"prompt": prompt, "text": text, "concept": condition.name, "k": k, "seed": args.seed + i}
        for i, ((prompt, condition, k), text) in enumerate(zip(rows, texts, strict=True))
    ]
    _report(args, results, len(prompts) * args.n)


def _open(args: Namespace, prompts: list[str], settings: int) -> tuple[torch.nn.Module, Tokenizer]:
    """The model, once all is checked that can be before slow work."""
    if (count := len(prompts) * settings * args.n) > MAX_TEXTS:
        raise SelfcondError(f"that makes {count:,} texts, past the limit of {MAX_TEXTS:,}; split the run")
    if args.out:
        options.check_output(args.out, [args.prompts, args.corpus, *(args.concept or args.experts)])

    from selfcond.conditions.forcing import check_backend
    from selfcond.generation.engine import check_prompt
    from selfcond.generation.request import Request, Sampling
    from selfcond.generation.text import encode_prompt
    from selfcond.model.anatomy import unwrap

    Sampling(args.temperature, args.top_k, args.top_p)
    model, tokenizer = options.open_model(args)
    check_backend(args.backend, any(weight.is_cuda for weight in model.parameters()))
    for prompt in prompts:
        request = Request(
            encode_prompt(tokenizer, prompt, args.chat), args.max_new_tokens, seed=args.seed + count
        )
        try:
            check_prompt(unwrap(model), request)
        except SelfcondError as error:
            raise SelfcondError(f"{excerpt(prompt, 40)}: {error}") from None
    return model, tokenizer


def _check_method(args: Namespace) -> None:
    """Refuse options that the method would ignore."""
    foreign = {"--corpus": args.corpus and args.method != "fudge"}
    if args.method in BASELINES:
        check_number("--strength", args.strength, 0)
        names = ("experts", "value", "positions", "combine", "backend", "sites")
        foreign |= {f"--{name}": getattr(args, name) for name in names}
        foreign |= {"-k": args.k, "--kind": args.kind != "top"}
    else:
        foreign["--targets"] = args.targets is not None
    for option in (option for option, given in foreign.items() if given):
        mend = "give --concept" if option == "--experts" else "leave it out, or choose another --method"
        raise SelfcondError(f"the method {args.method} does not take {option}; {mend}")
    if args.targets == []:
        raise SelfcondError("the list of target words is empty; give one or more")


def _run_baseline(args: Namespace, prompts: list[str]) -> None:
    concepts = [load_concept(source) for source in args.concept]
    targets = [args.targets or [keyword(concept)] for concept in concepts]
    for concept in concepts:
        if args.method == "pplm" and not args.targets and not is_named_for_a_word(concept):
            raise SelfcondError(
                f"no positive holds the word {keyword(concept)!r}; give --targets to steer to"
            )
    corpus = read_lines(args.corpus) if args.corpus else None
    if corpus is not None:
        for own in targets:
            check_corpus(corpus, own)
    model, tokenizer = _open(args, prompts, len(concepts))

    from selfcond.generation.request import Sampling
    from selfcond.study.methods.building import Baselines

    baselines = Baselines(model, tokenizer, corpus, predictor_cache(args), False if args.quiet else None)
    sampling = Sampling(args.temperature, args.top_k, args.top_p)
    rows = [prompt for prompt in prompts for _ in range(args.n)]
    results: list[dict[str, Any]] = []
    for concept, own in zip(concepts, targets, strict=True):
        method, seed = baselines.make(args.method, concept, own), args.seed + len(results)
        if method.report and not args.quiet:
            print(printable(f"{concept.name}: {method.report}"), file=sys.stderr)
        texts = baselines.generate(
            method,
            rows,
            args.strength,
            args.max_new_tokens,
            sampling,
            seed,
            chat=args.chat,
            max_rows=args.max_rows,
        )
        setting = {"concept": concept.name, "k": None, "method": args.method, "strength": args.strength}
        results += [
            {"prompt": prompt, "text": text, **setting, "seed": seed + i}
            for i, (prompt, text) in enumerate(zip(rows, texts, strict=True))
        ]
    _report(args, results, len(rows))


def _settings(args: Namespace, tables: list[Experts], ks: list[int]) -> list[tuple[Condition, int]]:
    """Each condition to run, with the k to report for it."""
    from selfcond.conditions.condition import combine

    settings = []
    for group in [tables] if args.combine else [[table] for table in tables]:
        for k in [*ks] if ks else (None,):
            own = [k if k is not None or args.kind == "aura" else table.tuned_k(args.chat) for table in group]
            parts = [steering.make_condition(args, *pair, args.seed) for pair in zip(group, own, strict=True)]
            condition = (parts[0] if len(parts) == 1 else combine(*parts)).with_positions(args.positions)
            settings.append((condition, len(condition) if k is None else k))
    return settings


def _report(args: Namespace, results: list[dict[str, Any]], per_condition: int) -> None:
    def title(row: dict[str, Any]) -> str:
        if args.method in BASELINES:
            return f"{row['concept']}, {args.method}, {STRENGTH_NAMES[args.method]} = {args.strength:g}"
        return f"{row['concept']}, k = {row['k']}" if row["k"] else "plain, k = 0"

    def text(row: dict[str, Any]) -> str:
        return row["prompt"] + ("\n> " if args.chat else "") + row["text"]

    if args.out:
        with atomic_write(args.out) as partial, partial.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in results)
    if args.side_by_side:
        groups = [results[first : first + per_condition] for first in range(0, len(results), per_condition)]
        print_columns([(title(group[0]), [text(row) for row in group]) for group in groups])
    else:
        for row in results:
            print(printable(f"[{title(row)}, seed {row['seed']}] {text(row)}"))
