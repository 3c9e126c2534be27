"""vLLM's `LLM`, in this process."""

import os
from contextlib import contextmanager
from itertools import combinations
from unittest import mock

import pytest
from vllm import LLM, SamplingParams
from vllm.distributed.parallel_state import cleanup_dist_env_and_memory

from tests.vllm.sample import KINDS, as_argument, prompt

BLOCK = 32
SMALL = {
    "dtype": "float32",
    "max_model_len": 192,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 48,  # so prompts are cut into chunks
    "block_size": BLOCK,
    "kv_cache_memory_bytes": 1 << 24,
    "enforce_eager": True,
    "kernel_config": {"enable_jit_warmup": False},
    "disable_log_stats": False,
}


@contextmanager
def started(sample, environment=(), **options):
    with mock.patch.dict(os.environ, environment, SELFCOND_EXPERTS=str(sample.folder)):
        llm = None
        try:
            llm = LLM(str(sample.path), **(SMALL | options))
            yield llm
        finally:
            if llm:
                llm.llm_engine.engine_core.shutdown()
            cleanup_dist_env_and_memory()
            print(f"largest error of a log-probability: {sample.error:.1e}")


def params(given, **options):
    arguments = None if given is None else {"condition": as_argument(given)}
    greedy = {"temperature": 0, "max_tokens": 5, "logprobs": 0, "ignore_eos": True}
    return SamplingParams(**(greedy | options), extra_args=arguments)


def logprobs_of(text):
    return [step[token].logprob for token, step in zip(text.token_ids, text.logprobs, strict=True)]


def check(sample, outputs, conditions, **options):
    for output, given in zip(outputs, conditions, strict=True):
        for text in output.outputs:
            sample.check(output.prompt_token_ids, text.token_ids, logprobs_of(text), given, **options)
    return outputs


def generate(llm, prompts, conditions, **options):
    prompts = [{"prompt_token_ids": ids} for ids in prompts]
    return llm.generate(prompts, [params(given, **options) for given in conditions], use_tqdm=False)


def run(llm, sample, prompts, conditions, **options):
    """Generate in one batch, and compare with plain hooks."""
    return check(sample, generate(llm, prompts, conditions, **options), conditions)


def run_all_kinds(llm, sample):
    """Each kind on one prompt, where each must give other numbers, and on a prompt of its own."""
    outputs = run(llm, sample, [prompt(37)] * len(KINDS), KINDS)
    for one, other in combinations(outputs, 2):
        assert logprobs_of(one.outputs[0]) != pytest.approx(logprobs_of(other.outputs[0]), abs=2e-4)
    run(llm, sample, [prompt(1 + 5 * i, i) for i in range(len(KINDS))], KINDS, max_tokens=3)


def core_of(llm):
    return llm.llm_engine.engine_core.engine_core


def forcing_of(llm):
    return llm.collective_rpc(lambda worker: worker.selfcond)[0]
