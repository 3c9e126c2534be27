"""Find a language model's expert units for a concept, and overwrite them to steer its text."""

import lazy_loader

# Importing torch takes seconds, and a mistyped command should not wait for it. `__init__.pyi` has the names.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
