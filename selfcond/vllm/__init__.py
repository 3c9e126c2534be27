"""A condition for each request inside stock vLLM. No other package imports vLLM."""

import os

FOLDER = "SELFCOND_EXPERTS"


def register() -> None:
    """What vLLM calls in each of its processes. It does nothing unless SELFCOND_EXPERTS is set.

    vLLM only logs an error in importing this module and goes on unsteered, so all imports come later.
    """
    if FOLDER in os.environ:
        from importlib.metadata import version

        from selfcond.vllm.support import check_version

        check_version(version("vllm"))

        from selfcond.vllm.wrapping import install

        install()
