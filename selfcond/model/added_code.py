"""Which code a forward pass runs besides the model's own, however it got there: a hook, a patch, a mode."""

import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType

import xxhash

# The packages of which a model is made as it is loaded.
OWN = {"torch", "transformers", "transformers_modules", "huggingface_hub", "kernels", "accelerate", "peft"}
OWN |= {"bitsandbytes", "torchao", "selfcond", "selfcond_kernels", "numba", "numpy", "triton"}
OWN |= sys.stdlib_module_names


@contextmanager
def added_code() -> Iterator[set[str]]:
    """Collect a name for each Python function outside OWN that this thread calls in the block."""
    found: set[str] = set()
    seen: set[CodeType] = set()

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        if (code := frame.f_code) not in seen:
            seen.add(code)
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package not in OWN and not package.startswith("namedtuple_"):  # the code that makes one
                constants = [value for value in code.co_consts if isinstance(value, int | float | str)]
                body = code.co_code + repr((code.co_names, constants)).encode()
                found.add(f"{code.co_qualname}:{xxhash.xxh32_hexdigest(body)}")

    with ExitStack() as stack:
        if gc.isenabled():  # it would run the finalisers of unrelated objects
            gc.disable()
            stack.callback(gc.enable)
        stack.callback(sys.settrace, sys.gettrace())
        sys.settrace(on_call)
        yield found
