"""All but test_parts.py need the environment of `make test-vllm`. They stay on this machine."""

import os
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.vllm.environment import LOCAL, ON_CPU

if find_spec("vllm_on_cpu") is None:
    collect_ignore = [path for path in Path(__file__).parent.iterdir() if path.name != "test_parts.py"]
else:
    os.environ |= LOCAL | ON_CPU


@pytest.fixture(scope="session", autouse=True)
def own_compile_cache(tmp_path_factory):
    os.environ["VLLM_CACHE_ROOT"] = str(tmp_path_factory.mktemp("vllm-cache"))
