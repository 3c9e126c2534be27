"""Plotting a sweep over k."""

import os

import numpy as np

from selfcond.io.plotting import literal, new_figure, save_figure
from selfcond.tuning.sweep import Tuning

BLUE, ORANGE, RED, GREEN = "#0072b2", "#e69f00", "#d55e00", "#009e73"


def plot_tuning(tuning: Tuning, path: str | os.PathLike[str]) -> None:
    """Plot presence, perplexity, repetition, empty texts and right answers over k, with the limits dashed.

    Args:
        tuning: The result of `tune`.
        path: The figure's file. Its suffix chooses the format.

    Example:
        plot_tuning(selfcond.tune(model, tokenizer, experts), "football.png")
    """
    figure = new_figure(7, 6.5)
    presence, perplexity, shares = panels = figure.subplots(3, sharex=True)
    columns = {name: np.array([row[name] for row in tuning.rows]) for name in tuning.rows[0]}
    x = np.arange(
        len(tuning.trials)
    )  # The values of k are roughly geometric but include 0, so space them evenly.

    presence.errorbar(x, columns["presence"], columns["presence_error"], color=BLUE, marker="o", capsize=3)
    broken = np.array([bool(tuning.exceeded_limits(trial)) for trial in tuning.trials])
    if broken.any():
        style = {"color": RED, "markersize": 10, "zorder": 3}
        presence.plot(x[broken], columns["presence"][broken], "X", label="past a limit", **style)
    presence.set(ylabel="presence ± s.e.", ylim=(-0.05, 1.05))

    answers = [(shares, "answers", GREEN)] if "answers" in columns else []
    for panel, name, colour in [
        (perplexity, "perplexity", BLUE),
        (shares, "repetition", BLUE),
        (shares, "empty", ORANGE),
        *answers,
    ]:
        panel.plot(x, columns[name], color=colour, marker="o", label=name)
        panel.axhline(tuning.bounds[name], color=colour, linestyle="--", linewidth=1)
    perplexity.set(ylabel="perplexity", yscale="log")
    if np.nanmax(columns["perplexity"]) < 20 * np.nanmin(columns["perplexity"]):
        perplexity.set(yscale="linear", ylim=(0, None))
    shares.set(ylabel="share", xlabel="forced units, k (dashed: the limits)")
    shares.set_xticks(x, [str(trial.k) for trial in tuning.trials], rotation=90 * (len(x) > 16))
    shares.legend()

    for panel in panels:
        panel.grid(alpha=0.25)
        if best := tuning.best:
            panel.axvline(tuning.trials.index(best), color=GREEN, zorder=0, label=f"tuned: k = {best.k}")
    if broken.any() or tuning.best:
        presence.legend()
    title = f"{tuning.concept} ({tuning.setting.key}), {len(tuning.plain.samples)} texts for each k"
    figure.suptitle(literal(title))
    save_figure(figure, path)
