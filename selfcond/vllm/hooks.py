"""The overwrite after a vLLM module: one launch, whatever the module merges."""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from selfcond.conditions.bank import Tables
from selfcond_kernels.overwrite import overwrite_merged_

_hooks: WeakValueDictionary[int, "Hook"] = WeakValueDictionary()  # by the address of their parts


class Hook:
    """A compiled graph holds only the call and `parts`, so blocks compile alike and a probe sees it run."""

    def __init__(self, module: Any, parts: Tensor, slots: Tensor, tables: Tables) -> None:
        self.parts, self.slots, self.tables = parts, slots, tables
        self.is_on = True
        self.seen: list[tuple[int, int]] | None = None  # during a probe: the shape of each output
        _hooks[parts.data_ptr()] = self
        module.selfcond_parts = parts
        module.register_forward_hook(_after_forward)

    def force(self, z: Tensor) -> None:
        if not self.is_on:
            return
        z = z.view(-1, z.shape[-1])
        if self.seen is not None:
            self.seen.append((len(z), z.shape[1]))
        elif len(z) <= len(self.slots):  # else its rows are not tokens, and the probe will turn it off
            spans, *entries = self.tables
            overwrite_merged_(z, self.slots[: len(z)], spans, self.parts, *entries)


def _after_forward(module: Any, inputs: Any, output: Any) -> None:
    z = output[0] if isinstance(output, tuple) else output
    (_force_op if torch.compiler.is_compiling() else _force)(z, module.selfcond_parts)


def _force(z: Tensor, parts: Tensor) -> None:
    _hooks[parts.data_ptr()].force(z)


_force_op = torch.library.custom_op("selfcond::force_", _force, mutates_args=("z",))
_force_op.register_fake(lambda z, parts: None)
