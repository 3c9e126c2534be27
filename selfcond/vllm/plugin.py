"""The entry point. If importing it fails, vLLM only logs that and runs unsteered, so it imports little."""

import os
from importlib.metadata import version

from selfcond.vllm.settings import FOLDER, check_version


def register() -> None:
    """vLLM calls this in each of its processes. It does nothing unless SELFCOND_EXPERTS is set."""
    if FOLDER in os.environ:
        check_version(version("vllm"))

        from selfcond.vllm.wrapping import install

        install()
