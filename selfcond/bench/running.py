"""`benchmark` runs the whole benchmark. It refuses bad input before torch is imported."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from selfcond.bench.plan import ENGINES, VLLM, BenchPlan
from selfcond.bench.results import Results, check_out, save_results
from selfcond.catalog.sources import Sources
from selfcond.conditions.recipe import Recipe
from selfcond.errors import SelfcondError, check_choice
from selfcond.io.gguf_files import ControlVector
from selfcond.io.reading import PathLike
from selfcond.model.checkpoint import Checkpoint


def benchmark(
    checkpoint: Checkpoint,
    out: PathLike,
    *,
    experts: PathLike | None = None,
    condition: PathLike | None = None,
    plan: BenchPlan | None = None,
    engine: str = "selfcond",
    vllm_options: Mapping[str, Any] | None = None,
    progress: bool | None = None,
) -> Results:
    """Measure what conditions cost during generation, as `selfcond bench` does, and return the results.

    Args:
        checkpoint: The model.
        out: The .json file for the results. For selfcond's engine a plot goes beside it, as .png.
        experts: A table whose best units are forced.
        condition: A saved condition to force. With neither, units are picked at random.
        plan: The batch sizes, values of k and rounds; `BenchPlan.quick()` is a short one.
        engine: "selfcond", or "vllm" for the plugin, which has a default plan of its own.
        vllm_options: Arguments of `vllm.LLM`, such as `tensor_parallel_size`.
        progress: Whether to show a progress bar; None shows it on a terminal.

    Example:
        results = benchmark(Checkpoint("distilbert/distilgpt2"), "bench.json", plan=BenchPlan.quick())
        results["rows"][1]["step_overhead"]["percent"]
    """
    if experts and condition:
        raise SelfcondError("both a table and a condition are given; give one of them")
    _check_engine(engine, checkpoint, vllm_options)
    path = check_out(out, [experts, condition], plot=engine != "vllm")

    source: Any = None
    if experts or condition:
        sources = Sources(experts=[experts] if experts else (), conditions=[condition] if condition else ())
        (source,) = sources.read(Recipe())

    from selfcond.bench.in_vllm import measure_in_vllm
    from selfcond.bench.overhead import measure_overhead
    from selfcond.catalog.resolving import needs_model, on_model

    if isinstance(source, ControlVector):
        if engine == "vllm":
            raise needs_model(source)
    elif source is not None and not len(source):
        raise SelfcondError(
            f"{condition} forces no unit, so it has no cost to measure; give another condition"
        )
    if engine == "vllm":
        results = measure_in_vllm(checkpoint, plan or VLLM, source, vllm_options or {}, progress)
    else:
        model = checkpoint.load()[0]
        results = measure_overhead(model, plan or BenchPlan(), on_model(source, model), progress)
    save_results(results, path)
    return results


def _check_engine(engine: str, checkpoint: Checkpoint, vllm_options: object) -> None:
    check_choice("engine", engine, ENGINES)
    if engine != "vllm":
        if vllm_options is not None:
            raise SelfcondError(
                "--vllm-options applies only to vLLM; give --engine vllm, or leave that option out"
            )
    elif not isinstance(vllm_options, Mapping | None):
        raise SelfcondError(
            'vLLM\'s options are not a JSON object; give one such as {"tensor_parallel_size": 2}'
        )
    elif checkpoint.device or checkpoint.device_map:
        raise SelfcondError("vLLM chooses its own devices; leave the device out, and see --vllm-options")
    elif find_spec("vllm") is None:
        raise SelfcondError("vLLM is not installed; install selfcond in vLLM's environment and run it there")
