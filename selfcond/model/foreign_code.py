"""Finding foreign code in a model: hooks, patches and modes that are no part of the model as it is loaded.

Such code can depend on anything, so a trial of the model says nothing about its next call.
"""

import gc
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType
from typing import Any

# The packages of which a model is made as it is loaded.
OWN = {
    "torch",
    "transformers",
    "transformers_modules",
    "huggingface_hub",
    "safetensors",
    "accelerate",
    "peft",
}
OWN |= {"selfcond", "selfcond_kernels", "numba", "numpy", "triton", "typing_extensions", "packaging"}
OWN |= {"kernels", "einops", "flash_attn", "flash_attn_interface", "mamba_ssm", "causal_conv1d", "fla"}
OWN |= {"liger_kernel", "xformers", "xlstm", "timm", "torchvision", "scipy"}
OWN |= {"bitsandbytes", "torchao", "compressed_tensors", "optimum", "gptqmodel", "awq", "aqlm", "hqq"}
OWN |= sys.stdlib_module_names


def find_foreign(code: Iterable[Any]) -> str:
    """The name of the first function, class or object among `code` that is not from OWN, or else ""."""
    for value in code:
        if isinstance(value, BuiltinFunctionType):
            continue
        if isinstance(value, partial):
            found = find_foreign(filter(callable, [value.func, *value.args, *value.keywords.values()]))
        elif isinstance(value, MethodType | staticmethod | classmethod):
            found = find_foreign([value.__func__])
        elif not isinstance(value, FunctionType):
            kind = value if isinstance(value, type) else type(value)
            is_mock = kind.__module__ == "unittest.mock"  # A mock runs whatever it was given.
            found = "" if _is_own(kind.__module__) and not is_mock else kind.__qualname__
        elif not _is_own(value.__globals__.get("__name__")):  # A decorator can overwrite `__module__`.
            found = value.__code__.co_qualname
        else:
            found = find_foreign([value.__wrapped__]) if hasattr(value, "__wrapped__") else ""
        if found:
            return found
    return ""


@contextmanager
def trace_foreign() -> Iterator[list[str]]:
    """Collect the name of each Python function outside OWN that this thread calls in the block."""
    found: list[str] = []
    seen: set[CodeType] = set()

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        if (code := frame.f_code) not in seen:
            seen.add(code)
            if not _is_own(frame.f_globals.get("__name__")):
                found.append(code.co_qualname)

    with ExitStack() as stack:
        if gc.isenabled():  # The collector would run the finalisers of unrelated objects.
            gc.disable()
            stack.callback(gc.enable)
        stack.callback(sys.settrace, sys.gettrace())
        sys.settrace(on_call)
        yield found


def _is_own(module: object) -> bool:
    package = str(module).partition(".")[0]
    return package in OWN or package.startswith("namedtuple_")  # Python generates a named tuple's code.
