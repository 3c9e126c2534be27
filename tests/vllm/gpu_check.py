"""The `vllm` stage of `make gpu-check`: vLLM with the plugin must agree with plain hooks on tiny models.

On a GPU, vLLM keeps its default compilation, CUDA graphs and asynchronous scheduling.
"""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.vllm.environment import LOCAL, ON_CPU

FAMILIES = ("llama", "qwen3_moe")
FULL_PRECISION = {"TRITON_F32_DEFAULT": "ieee", "NVIDIA_TF32_OVERRIDE": "0"}
ON_GPU = {"enforce_eager": False, "kernel_config": {}, "gpu_memory_utilization": 0.1}


def check(family: str, toy: bool) -> None:
    with TemporaryDirectory() as scratch:
        caches = {"VLLM_CACHE_ROOT": f"{scratch}/vllm", "SELFCOND_CACHE": f"{scratch}/selfcond"}
        os.environ |= LOCAL | caches | (ON_CPU if toy else FULL_PRECISION)
        # vLLM and Triton read the environment when they are imported.
        from tests.vllm.offline import run, run_all_kinds, started
        from tests.vllm.sample import KINDS, Sample, prompt

        declare_plugin(Path(scratch))
        sample = Sample.tiny(Path(scratch), family)
        with started(sample, **({} if toy else ON_GPU)) as llm:
            config = llm.llm_engine.vllm_config
            features = {
                "compilation": bool(config.compilation_config.mode),
                "CUDA graphs": config.compilation_config.cudagraph_mode.name != "NONE",
                "asynchronous scheduling": bool(config.scheduler_config.async_scheduling),
            }
            assert toy or all(features.values()), (
                f"vLLM turned off a feature that is to be checked: {features}"
            )
            run_all_kinds(llm, sample)
            if not toy:  # more requests than rows, so that rows change hands while others decode
                conditions = KINDS * 3
                run(
                    llm, sample, [prompt(1 + i, i) for i in range(len(conditions))], conditions, max_tokens=12
                )
        print(f"{family}: every greedy token matches plain hooks, with {features}")


def declare_plugin(folder: Path) -> None:
    """vLLM finds plugins by a package's metadata, which a source tree that is not installed lacks."""
    (metadata := folder / "selfcond-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: selfcond\nVersion: 0\n")
    entry_point = "[vllm.general_plugins]\nselfcond = selfcond.vllm.plugin:register\n"
    (metadata / "entry_points.txt").write_text(entry_point)
    sys.path.insert(0, str(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="check one model on the CPU, with no compilation")
    toy = parser.parse_args().toy
    families = FAMILIES[:1] if toy else FAMILIES
    # Most of the time goes to compiling on the host, so the engines start side by side.
    with ProcessPoolExecutor(len(families), get_context("spawn"), max_tasks_per_child=1) as pool:
        list(pool.map(check, families, [toy] * len(families)))


if __name__ == "__main__":
    main()
