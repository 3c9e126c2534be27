"""The plugin's entry point. It imports little, since vLLM only logs a failed import and runs unsteered."""

import os
from importlib.metadata import version

from selfcond.vllm.settings import FOLDER, check_version


def register() -> None:
    """vLLM calls this in each of its processes. It does nothing unless SELFCOND_EXPERTS is set."""
    if FOLDER in os.environ:
        check_version(version("vllm"))

        from selfcond.vllm.wrapping import install

        install()
