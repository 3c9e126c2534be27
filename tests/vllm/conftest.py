"""These tests need the environment of `make test-vllm`. Everything in them stays on this machine."""

import os
from importlib.util import find_spec

import pytest

if find_spec("vllm_on_cpu") is None:
    collect_ignore_glob = ["*"]
else:
    os.environ |= {
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_TARGET_DEVICE": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "1",
        "OMP_NUM_THREADS": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # one process imports vLLM once for all its engines
        "SELFCOND_EXPERTS": ".",  # vLLM loads its plugins once; each engine is then given a folder of its own
    }


@pytest.fixture(scope="session", autouse=True)
def own_compile_cache(tmp_path_factory):
    os.environ["VLLM_CACHE_ROOT"] = str(tmp_path_factory.mktemp("vllm-cache"))
