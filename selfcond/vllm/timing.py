"""Times batches in one start of vLLM. `selfcond bench` runs it as a program, with the plugin and without."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from vllm import LLM, SamplingParams
from vllm.platforms import current_platform

from selfcond.errors import SelfcondError
from selfcond.vllm.admission import CONDITION
from selfcond.vllm.settings import FOLDER, KEY


def time_batches(
    options: dict[str, Any], batches: list[list[str | None]], prompt_tokens: int, new_tokens: int, rounds: int
) -> dict[str, Any]:
    """Time the batches in turns, after one untimed round. Each batch lists its rows' conditions by name."""
    llm = LLM(**options)
    config = llm.llm_engine.vllm_config
    if FOLDER in os.environ and KEY not in config.additional_config:
        raise SelfcondError(
            "vLLM did not load the plugin; install selfcond, and name it in VLLM_PLUGINS if set"
        )
    rng, seconds = np.random.default_rng(0), np.zeros((len(batches), 1 + rounds))
    settings = {"temperature": 0, "max_tokens": new_tokens, "ignore_eos": True, "detokenize": False}
    for turn in range(1 + rounds):
        for number in rng.permutation(len(batches)):
            names = batches[number]
            # The prompts are new each time, so that the prefix cache favours no batch.
            ids = rng.integers(config.model_config.get_vocab_size() // 2, size=(len(names), prompt_tokens))
            prompts = [{"prompt_token_ids": row} for row in ids.tolist()]
            params = [SamplingParams(**settings, extra_args=name and {CONDITION: name}) for name in names]
            start = time.perf_counter()
            llm.generate(prompts, params, use_tqdm=False)
            seconds[number, turn] = time.perf_counter() - start
    device = "CPU" if current_platform.is_cpu() else current_platform.get_device_name()
    return {
        "seconds": seconds[:, 1:].tolist(),
        "dtype": str(config.model_config.dtype).removeprefix("torch."),
        "machine": f"{config.parallel_config.world_size} x {device}",
    }


if __name__ == "__main__":
    job, out = map(Path, sys.argv[1:])
    try:
        answer = time_batches(**json.loads(job.read_text()))
    except Exception as error:
        out.write_text(json.dumps({"error": str(error).strip().partition("\n")[0] or repr(error)}))
        raise
    out.write_text(json.dumps(answer))
