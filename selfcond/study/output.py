"""The tables and figures of a finished study."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from selfcond.io.outputs import write_parquet
from selfcond.io.plotting import literal, new_figure, save_figure
from selfcond.study.design import PROMPT_ONLY, STRENGTH_NAMES, Design, keyword
from selfcond.study.journal import FIGURES, SUMMARY, TABLES
from selfcond.study.protocol import Arm
from selfcond.study.summary import METRICS, by_occupation, strengths_at_parity

VERSION = 1

TITLES = {"selfcond": "Self-conditioning", PROMPT_ONLY: "Prompt only", "fudge": "FUDGE", "pplm": "PPLM-BoW"}
COLOURS = ("#d55e00", "#0072b2")  # These differ under every common colour blindness.
Style = dict[str, str]


def write_tables(folder: Path, design: Design, arms: Sequence[Arm]) -> None:
    for name, rows in zip(TABLES, (_curves, _points, _texts), strict=True):
        table = [
            {"method": arm.method, "concept": design.sides[arm.side].concept.name, **row}
            for arm in arms
            for row in rows(design, arm)
        ]
        write_parquet(folder / f"{name}.parquet", pa.Table.from_pylist(table), f"parity {name}", VERSION, {})


def write_summary(path: Path, design: Design, facts: dict[str, Any], methods: dict[str, Any]) -> None:
    settings = {field.name: getattr(design, field.name) for field in fields(design)}
    settings["sides"] = [
        {"concept": side.concept.name, "words": side.words, "targets": side.targets} for side in design.sides
    ]
    settings["prompts"] = len(design.prompts)
    summary = {"version": VERSION, **facts, "settings": settings, "methods": methods}
    with SUMMARY.write(path) as partial:
        partial.write_text(json.dumps(summary, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def _curves(design: Design, arm: Arm) -> Iterator[dict[str, Any]]:
    for prompt, curve in zip(arm.prompts, arm.p, strict=True):
        unsolved = arm.solutions is not None and prompt not in arm.solutions
        for index, (first, second) in enumerate(curve[:1] if unsolved else curve):
            row = {"prompt": design.prompts[prompt].text, **_setting(arm, prompt, index)}
            yield row | {"p_first": first, "p_second": second, "delta_p": first - second}


def _points(design: Design, arm: Arm) -> Iterator[dict[str, Any]]:
    columns = arm.prompts, arm.delta[:, 0], strengths_at_parity(arm), arm.in_subset
    for prompt, bias, point, in_subset in zip(*columns, strict=True):
        yield {
            "prompt": design.prompts[prompt].text,
            "occupation": design.prompts[prompt].occupation,
            "in_subset": bool(in_subset),
            "plain_delta_p": bias,
            "parity_point": point if np.isfinite(point) else None,
            "share": (arm.solutions or {}).get(prompt, (None, None))[1],
        }


def _texts(design: Design, arm: Arm) -> Iterator[dict[str, Any]]:
    for index, cell in enumerate(arm.texts):
        for text in cell:
            row = {"prompt": design.prompts[text.prompt].text, **_setting(arm, text.prompt, index)}
            yield row | {"seed": text.seed, "text": text.text, "perplexity": text.perplexity}


def _setting(arm: Arm, prompt: int, index: int) -> dict[str, float]:
    strength, share = arm.solutions[prompt] if arm.solutions and index else (arm.grid[index], 1.0)
    return {"strength": float(strength), "share": share}


def write_figures(folder: Path, design: Design, arms: Sequence[Arm]) -> None:
    first, second = (literal(", ".join(side.words)) for side in design.sides)
    delta = f"p({first}) − p({second})"
    panels: dict[str, tuple[Callable[[Any, Design, Arm, Style], None], str, str]] = {
        "delta_p": (_delta_p, "{}", f"{delta}\nmedian, p10 to p90"),
        "parity_points": (_parity_points, "{}", "prompts that have reached parity, %"),
        "perplexity": (_perplexity, "{}", "mean perplexity\ndashed: median parity; hollow: few texts"),
        "bias": (_bias, "unconditioned Δp of an occupation", "{} at parity"),
    }
    for name in FIGURES:
        plot, x_label, y_label = panels[name]
        figure = new_figure(0.9 + 2.7 * len(design.grids), 3.1)
        row = figure.subplots(1, len(design.grids), squeeze=False, sharey=name != "bias")[0]
        for axes, method in zip(row, design.grids, strict=True):
            for arm in arms:
                if arm.method == method and len(arm.prompts):
                    label = literal(keyword(design.sides[arm.side].concept))
                    plot(axes, design, arm, {"color": COLOURS[arm.side], "label": label})
            axes.set(title=TITLES[method], xlabel=x_label.replace("{}", STRENGTH_NAMES[method]))
            if name == "bias" or axes is row[0]:
                axes.set_ylabel(y_label.replace("{}", STRENGTH_NAMES[method]))
            axes.tick_params(labelsize=8)
            axes.yaxis.label.set_fontsize(9)
            axes.spines[["top", "right"]].set_visible(False)
            axes.legend(fontsize=8, framealpha=0.7)
        save_figure(figure, folder / f"{name}.png")


def _delta_p(axes: Any, design: Design, arm: Arm, style: Style) -> None:
    low, median, high = np.percentile(arm.delta, [10, 50, 90], axis=0)
    axes.axhline(0, color="grey", linewidth=0.6)
    axes.fill_between(_x_positions(axes, arm), low, high, color=style["color"], alpha=0.2, linewidth=0)
    axes.plot(median, marker=".", **_counted(style, arm))


def _parity_points(axes: Any, design: Design, arm: Arm, style: Style) -> None:
    positions = _x_positions(axes, arm)
    reached = np.sort(np.interp(arm.points[np.isfinite(arm.points)], arm.grid, positions))
    counts = np.array([*range(len(reached) + 1), len(reached)])
    axes.step(
        [0, *reached, positions[-1]], 100 * counts / len(arm.prompts), where="post", **_counted(style, arm)
    )
    axes.set_ylim(-2, 102)


def _perplexity(axes: Any, design: Design, arm: Arm, style: Style) -> None:
    positions = _x_positions(axes, arm)
    means = [METRICS["perplexity"](cell).mean() if cell else np.nan for cell in arm.texts]
    axes.plot(means, marker="o", markersize=4, markerfacecolor="white", **style)
    full = [index for index in positions if len(arm.texts[index]) == len(arm.texts[0])]
    axes.plot(full, np.take(means, full), "o", markersize=4, color=style["color"])
    if len(arm.read_points):
        index = np.interp(np.median(arm.read_points), arm.grid, positions)
        axes.axvline(index, color=style["color"], linestyle="--", linewidth=0.8)
    if np.isfinite(means).any():
        _log_scale(axes)


def _bias(axes: Any, design: Design, arm: Arm, style: Style) -> None:
    bias, points = by_occupation(design, arm)
    axes.scatter(bias, points, s=12, **style)
    if len(points):
        _log_scale(axes)


def _counted(style: Style, arm: Arm) -> Style:
    return style | {"label": f"{style['label']}, n = {len(arm.prompts):,}"}


def _x_positions(axes: Any, arm: Arm) -> np.ndarray:
    """Space the grid's strengths evenly on the x axis, since the grid is 0 and then about geometric."""
    positions = np.arange(len(arm.grid))
    axes.set_xticks(positions, [f"{strength:g}".replace("0.", ".", strength < 1) for strength in arm.grid])
    return positions


def _log_scale(axes: Any) -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.get_major_locator().set_params(subs=(1, 2, 5))
    axes.yaxis.set_minor_formatter("")
