"""These tests need the environment of `make test-vllm`. Everything in them stays on this machine."""

import os
from importlib.util import find_spec

import pytest

from tests.vllm.environment import LOCAL, ON_CPU

if find_spec("vllm_on_cpu") is None:
    collect_ignore_glob = ["*"]
else:
    os.environ |= LOCAL | ON_CPU


@pytest.fixture(scope="session", autouse=True)
def own_compile_cache(tmp_path_factory):
    os.environ["VLLM_CACHE_ROOT"] = str(tmp_path_factory.mktemp("vllm-cache"))
