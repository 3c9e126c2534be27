"""Measures what the plugin costs in vLLM, which runs in a subprocess once without it and once with it."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from selfcond.bench.conditions import Source, distinct_conditions, possible_ks, source_name
from selfcond.bench.overhead import overhead
from selfcond.bench.plan import BenchPlan, Point
from selfcond.bench.results import Results
from selfcond.errors import SelfcondError
from selfcond.model.checkpoint import Checkpoint
from selfcond.model.loading import DTYPES
from selfcond.model.skeleton import Skeleton

ABSENT, IDLE, FORCING = "no plugin", "idle", "forcing"


def measure_in_vllm(
    checkpoint: Checkpoint, plan: BenchPlan, source: Source, options: Mapping[str, Any], progress: bool | None
) -> Results:
    model = Skeleton(
        checkpoint.name, revision=checkpoint.revision, trust_remote_code=checkpoint.trust_remote_code
    ).model
    points = plan.points(possible_ks(model, source))
    plain = [Point(batch, 0, 0) for batch in dict.fromkeys(point.batch for point in points)]
    options = {
        "model": checkpoint.name,
        "dtype": str(DTYPES.get(checkpoint.dtype or "", "auto")).removeprefix("torch."),
        "revision": checkpoint.revision,
        "trust_remote_code": checkpoint.trust_remote_code,
        "max_num_seqs": max(plan.batch),
        **options,
    }
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for k in {point.k for point in points}:
            most = max(point.conditions for point in points if point.k == k)
            for number, condition in enumerate(distinct_conditions(model, source, most, k)):
                condition.save(folder / f"{k}-{number}.parquet")
        absent = _run(options, plan, plain, folder, False, progress)
        present = _run(options, plan, [*plain, *points], folder, True, progress)

    def row(variant: str, point: Point, seconds: list[float]) -> dict[str, Any]:
        base = Point(point.batch, 0, 0)
        idle = list(zip(seconds, present["seconds"][base], strict=True))
        return point._asdict() | {
            "way": variant,
            "tokens_per_s": point.batch * plan.new_tokens / median(seconds),
            "percent_over_no_plugin": 100 * (median(seconds) / median(absent["seconds"][base]) - 1),
            "overhead_over_idle": overhead(idle) if variant == FORCING else None,
        }

    rows = [row(ABSENT, *timed) for timed in absent["seconds"].items()]
    rows += [row(FORCING if point.k else IDLE, point, own) for point, own in present["seconds"].items()]
    return {
        "engine": "vllm",
        "model": checkpoint.name,
        "dtype": present["dtype"],
        "units": source_name(source),
        "machine": f"{present['machine']}, vLLM {version('vllm')}",
        "options": options,
        "plan": asdict(plan),
        "rows": rows,
    }


def _run(
    options: Mapping[str, Any],
    plan: BenchPlan,
    points: list[Point],
    folder: Path,
    plugin: bool,
    progress: bool | None,
) -> dict[str, Any]:
    """Time the points in a vLLM subprocess, and return its report."""
    batches = [
        [f"{k}-{row % count}" if count else None for row in range(batch)] for batch, k, count in points
    ]
    sizes = {name: getattr(plan, name) for name in ("prompt_tokens", "new_tokens", "rounds")}
    job, out = folder / "job.json", folder / f"answer-{plugin}.json"
    job.write_text(json.dumps({"options": options, "batches": batches, **sizes}))
    environment = {name: value for name, value in os.environ.items() if name != "SELFCOND_EXPERTS"}
    environment |= {"SELFCOND_EXPERTS": str(folder)} if plugin else {}
    # vLLM's log serves as the progress report, so it goes to stderr.
    log = subprocess.DEVNULL if progress is False else 2
    command = [sys.executable, "-m", "selfcond.vllm.timing", str(job), str(out)]
    status = subprocess.run(command, env=environment, stdout=log, stderr=log).returncode
    answer = json.loads(out.read_text()) if out.exists() else {"error": f"it ended with status {status}"}
    if "error" in answer:
        raise SelfcondError(f"vLLM could not run the benchmark: {answer['error']}")
    return answer | {"seconds": dict(zip(points, answer["seconds"], strict=True))}
