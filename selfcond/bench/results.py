"""The benchmark's results as JSON, a plot and the rows of a table."""

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from selfcond.bench.plan import Point
from selfcond.errors import SelfcondWarning
from selfcond.io.outputs import results_output, write_results
from selfcond.io.plotting import can_plot, check_plotting, literal, new_figure, save_figure
from selfcond.io.reading import PathLike

KIND, VERSION = "bench", 1
AXES = {"batch": "batch size", "k": "forced units, k", "conditions": "distinct conditions"}

Results = dict[str, Any]


def check_out(out: PathLike, inputs: Iterable[PathLike | None] = (), plot: bool = True) -> Path:
    """Check that the results and their plot can be written, and return the path of the results."""
    path = results_output(KIND).check(out, inputs)
    if plot and can_plot():
        check_plotting(path.with_suffix(".png"))
    elif plot:
        message = "there will be no plot, which needs matplotlib; install selfcond with the extra `plot`"
        warnings.warn(message, SelfcondWarning, stacklevel=3)
    return path


def save_results(results: Results, path: Path) -> None:
    write_results(path, KIND, VERSION, results)
    if results.get("engine") != "vllm" and can_plot():
        _plot(results, path.with_suffix(".png"))


def title(results: Results) -> str:
    tokens = "{prompt_tokens} prompt tokens and {new_tokens} new tokens".format(**results["plan"])
    units = "random units" if results["units"] == "random" else f"the units of {results['units']}"
    return (
        f"{results['model']} ran in {results['dtype']} on {results['machine']}.\n"
        f"Each text has {tokens}, and the conditions force {units}."
    )


def table_rows(results: Results) -> list[dict[str, Any]]:
    def interval(found: dict[str, float] | None) -> str:
        return "{percent:+.1f} ({low:+.1f} to {high:+.1f})".format(**found) if found else "-"

    def costs(row: dict[str, Any]) -> dict[str, Any]:
        if results.get("engine") == "vllm":
            return {
                "% over no plugin": row["percent_over_no_plugin"],
                "% over idle": interval(row["overhead_over_idle"]),
            }
        return {
            "set-up ms": row["setup_ms"],
            "overhead %": interval(row["overhead"]),
            "decode tokens/s": row["step_ms"] and 1000 * row["batch"] / row["step_ms"],
            "step ms": row["step_ms"],
            "step overhead %": interval(row["step_overhead"]),
            "vs hooks": row["speedup_over_hooks"],
        }

    return [
        {name: row[name] for name in Point._fields}
        | {"method": row["way"], "tokens/s": row["tokens_per_s"]}
        | costs(row)
        for row in results["rows"]
    ]


def _plot(results: Results, path: Path) -> None:
    figure = new_figure(11, 6)
    speeds, overheads = figure.subplots(2, len(AXES), sharex="col", sharey="row")
    for speed, cost, (varied, label) in zip(speeds, overheads, AXES.items(), strict=True):
        along = sorted(
            (row for row in results["rows"] if varied in row["varies"]), key=lambda row: row[varied]
        )
        for number, variant in enumerate(dict.fromkeys(row["way"] for row in results["rows"])):
            own = [row for row in along if row["way"] == variant]
            style = {"color": f"C{number}", "marker": "o", "markersize": 4}
            speed.plot(
                [row[varied] for row in own], [row["tokens_per_s"] for row in own], label=variant, **style
            )
            if found := {row[varied]: row["step_overhead"] for row in own if row["step_overhead"]}:
                median, low, high = (
                    [at[name] for at in found.values()] for name in ("percent", "low", "high")
                )
                cost.plot(list(found), median, **style)
                cost.vlines(list(found), low, high, color=style["color"])
        ticks = sorted({row[varied] for row in along})
        cost.axhline(0, color="grey", linewidth=0.6)
        cost.set(xscale="log", xlabel=label)
        cost.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        cost.set_xticks([], minor=True)
    speeds[0].set(ylabel="tokens/s", ylim=(0, None))
    speeds[0].legend(fontsize="small")
    overheads[0].set(ylabel="overhead of a step, % (95% interval)")
    figure.suptitle(literal(title(results)), fontsize="medium")
    save_figure(figure, path)
