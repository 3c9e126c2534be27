"""Find a language model's expert units for a concept, and overwrite them to steer its text."""

import lazy_loader

# Importing torch takes seconds, and a mistyped command should not wait for it. `__init__.pyi` has the names.
__getattr__, _, _names = lazy_loader.attach_stub(__name__, __file__)

# These names need an optional package. They are importable, but `import *` and `help` must not load them.
_NEED_EXTRAS = ("Service", "build_ray_app", "create_app", "find_experts_on_ray")
__all__ = [name for name in _names if name not in _NEED_EXTRAS]


def __dir__() -> list[str]:
    return list(__all__)
