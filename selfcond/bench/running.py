"""The benchmark from end to end. Bad input is refused before torch is imported."""

from selfcond.bench.plan import Plan
from selfcond.bench.results import Results, check_out, save_results
from selfcond.errors import SelfcondError
from selfcond.io.reading import PathLike
from selfcond.model.checkpoint import Checkpoint


def benchmark(
    checkpoint: Checkpoint,
    out: PathLike,
    *,
    experts: PathLike | None = None,
    condition: PathLike | None = None,
    plan: Plan | None = None,
    progress: bool | None = None,
) -> Results:
    """Measure what conditions cost during generation, as `selfcond bench` does, and return the results.

    Args:
        checkpoint: The model.
        out: The .json file for the results. A plot goes beside it, as .png.
        experts: A table whose best units are forced.
        condition: A saved condition to force. With neither, units are drawn at random.
        plan: The batch sizes, values of k and rounds; `selfcond.bench.QUICK` is a short one.
        progress: Whether to draw a bar; None draws it on a terminal.

    Example:
        results = benchmark(Checkpoint("distilbert/distilgpt2"), "bench.json", plan=QUICK)
        results["rows"][1]["step_overhead"]["percent"]
    """
    if experts and condition:
        raise SelfcondError("both a table and a condition are given; give one of them")
    path = check_out(out, [experts, condition])

    from selfcond.bench.overhead import measure_overhead
    from selfcond.conditions.condition import load_condition
    from selfcond.experts.files import load_experts

    source = load_experts(experts) if experts else load_condition(condition) if condition else None
    if source is not None and not len(source):
        raise SelfcondError(f"{condition} forces no unit, so it has no cost to measure; give another")
    results = measure_overhead(checkpoint.load()[0], plan or Plan(), source, progress)
    save_results(results, path)
    return results
