"""selfcond tune"""

from __future__ import annotations

import json
import math
import warnings
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from selfcond.cli import options, steering
from selfcond.concepts import Concept
from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.io.files import atomic_write
from selfcond.io.plotting import check_plotting
from selfcond.io.printing import print_table, printable
from selfcond.io.reading import read_lines
from selfcond.tuning.setting import Limits

if TYPE_CHECKING:
    import torch

    from selfcond.experts.table import Experts
    from selfcond.tuning.choice import Tuning

EXAMPLES = 3


def add_parser(commands: options.Commands) -> None:
    parser = options.add_command(commands, "tune", "Find and record the strongest k that stays fluent.", run)
    options.add_k_list(parser, "the values to try (default: 5 to 500, and more on a large model)")
    prompts = parser.add_mutually_exclusive_group()
    prompts.add_argument("--prompt", action="append", help="may be repeated (default: 16 neutral prompts)")
    prompts.add_argument("--prompts", type=Path, metavar="FILE", help="a prompt on each line")
    parser.add_argument("-n", type=options.whole(1), help="texts for each prompt and k (default: 32 in all)")
    parser.add_argument("--chat", action="store_true", help="treat prompts as messages to a chat model")
    parser.add_argument("--positions", choices=["all", "reply"], help="default: reply with --chat, else all")
    words = parser.add_mutually_exclusive_group()
    words.add_argument(
        "--words",
        nargs="+",
        action="extend",
        metavar="WORD",
        help="words that show the concept, such as goal,league,kick* (default: the experts read the text)",
    )
    words.add_argument("--words-file", type=Path, metavar="FILE", help="the same, with a word on each line")

    group = parser.add_argument_group("what counts as fluent, against the plain model")
    for name, about in [
        ("perplexity", "times its"),
        ("repetition", "above its"),
        ("empty", "above its share"),
    ]:
        default = getattr(Limits, name)
        group.add_argument(
            f"--max-{name}", type=float, default=default, metavar="X", help=f"{about} (default: {default})"
        )
    group.add_argument(
        "--fluent-below",
        type=float,
        default=Limits.fluent_below,
        metavar="X",
        help=f"a perplexity that always passes (default: {Limits.fluent_below})",
    )
    group = parser.add_argument_group("output")
    plot = group.add_mutually_exclusive_group()
    plot.add_argument("--plot", type=Path, metavar="FILE", help="default: NAME-tune.png, beside the table")
    plot.add_argument("--no-plot", action="store_true")
    group.add_argument("--out", type=Path, metavar="FILE.jsonl", help="write each text with its measures")
    group.add_argument("--no-record", action="store_true", help="only report")
    options.add_sampling_options(parser, 32, "every k uses the same seeds, from this one on")
    steering.add_steering_options(parser)
    options.add_model_options(parser)


def run(args: Namespace) -> None:
    if len(given := args.concept or args.experts) > 1:
        raise SelfcondError("tune takes one concept or table; run it once for each")
    if args.kind == "aura":
        raise SelfcondError("aura has no k to tune; use it as it is, or soften it with --strength")
    options.check_texts_file(args.out)
    limits = Limits(args.max_perplexity, args.max_repetition, args.max_empty, args.fluent_below)
    prompts = options.read_prompts(args.prompts) if args.prompts else args.prompt
    words = _words(args)
    (source,) = sources = steering.read_sources(args)
    plot = _plot_path(args, source)
    if plot and args.out and plot.resolve() == args.out.resolve():
        raise SelfcondError(f"the plot and the texts would both go to {plot}; choose another --out")
    for output in filter(None, (plot, args.out)):
        options.check_output(output, [args.prompts, args.words_file, *given])

    from selfcond.generation.request import Sampling
    from selfcond.tuning.plot import plot_tuning
    from selfcond.tuning.presence import WordJudge
    from selfcond.tuning.sweep import Sweep

    judge = None if words is None else WordJudge(words)
    sweep = Sweep(
        steering.setting(args),
        ks=options.k_list(args) or None,
        prompts=prompts,
        n=args.n,
        max_new_tokens=args.max_new_tokens,
        sampling=Sampling(args.temperature, args.top_k, args.top_p),
        seed=args.seed,
    )
    model, tokenizer = options.open_model(args)
    sweep.check_prompts(model, tokenizer)  # before any responses are computed
    (experts,) = steering.find_tables(args, sources, model, tokenizer, max(sweep.ks or [0]))
    tuning = sweep.run(model, tokenizer, experts, judge, limits, progress=not args.quiet)
    _report(tuning)
    records = not (args.no_record or tuning.setting.is_control)
    if records and tuning.k:
        print(f"recorded in {_record(args, model, source, tuning.k)}; `selfcond generate` uses it without -k")
    if args.out:
        _write_texts(args.out, tuning)
    if plot:
        plot_tuning(tuning, plot)
        print(f"plot: {plot}")
    if records and not tuning.k:
        raise SelfcondError(f"nothing was recorded, as {tuning.why_no_k}")
    if not tuning.k:
        print(printable(tuning.why_no_k))


def _words(args: Namespace) -> list[str] | None:
    if not (args.words or args.words_file):
        return None
    if args.words and len(args.words) == 1 and Path(args.words[0]).suffix in (".txt", ".csv"):
        raise SelfcondError(f"--words takes the words themselves; use --words-file {args.words[0]}")
    parts = args.words or read_lines(args.words_file)
    return [word for part in parts for word in part.split(",") if word.strip()]


def _plot_path(args: Namespace, source: Concept | Experts) -> Path | None:
    if args.plot:
        check_plotting(args.plot)
    if args.plot or args.no_plot:
        return args.plot
    stem = Path(source.name) if isinstance(source, Concept) else args.experts[0].with_suffix("")
    path = stem.with_name(f"{stem.name}-tune{'-chat' * args.chat}.png")
    try:
        check_plotting(path)
    except SelfcondError as error:  # nobody asked for this plot, so it does not stop the sweep
        warnings.warn(f"no plot is drawn: {error}", SelfcondWarning, stacklevel=1)
        return None
    return path


def _report(tuning: Tuning) -> None:
    rows = []
    for trial in tuning.trials:
        faults = tuning.faults(trial)
        rows.append(
            {
                "k": trial.k,
                "presence": f"{trial.presence:.2f} ± {trial.presence_error:.2f}",
                "perplexity": f"{trial.perplexity:10.1f}",
                "repetition": f"{trial.repetition:10.2f}",
                "empty": f"{trial.empty:5.2f}",
                "fluent": f"no: {', '.join(faults)}" if faults else "yes",
            }
        )
    print_table(rows)
    if not (best := tuning.best):
        return
    print(f"\nk = {best.k} is the strongest that stays fluent, on {len(best.samples)} texts for each k:")
    for sample in best.samples[:: math.ceil(len(best.samples) / EXAMPLES)]:  # evenly spaced, not the best
        text = sample.prompt + " > " * tuning.setting.chat + sample.text
        print("  " + printable(" ".join(text.split())))
    if best is tuning.trials[-1]:
        print("it is the largest k that was tried; a larger one may be stronger")


def _record(args: Namespace, model: torch.nn.Module, source: Concept | Experts, k: int) -> str:
    """Returns where it went."""
    from selfcond.experts.files import load_experts
    from selfcond.tuning.record import record_in_table, table_digest

    cached = steering.cached_k(args, model, source)
    # A table takes only a k found on the model that it names, and only if it was not replaced meanwhile.
    if not isinstance(source, Concept) and source.identity and source.identity.signs:
        (path,) = args.experts
        unchanged = path.is_file() and table_digest(load_experts(path)) == table_digest(source)
        if unchanged and record_in_table(path, steering.setting(args), k):
            cached.path.unlink(missing_ok=True)
            return str(path)
    cached.write(k)
    return f"your cache, {cached.path.parent}"


def _write_texts(path: Path, tuning: Tuning) -> None:
    with atomic_write(path) as partial, partial.open("w", encoding="utf-8") as file:
        for trial in tuning.trials:
            for sample, presence, perplexity in zip(
                trial.samples, trial.presences, trial.perplexities, strict=True
            ):
                row: dict[str, Any] = {
                    "prompt": sample.prompt,
                    "text": sample.text,
                    "concept": tuning.concept,
                }
                row |= {"k": trial.k, "presence": presence, "repetition": sample.repetition}
                row["perplexity"] = perplexity if math.isfinite(perplexity) else None
                file.write(json.dumps(row) + "\n")
