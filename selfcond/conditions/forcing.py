"""Forcing a bank's conditions at a model's sites, by replacing each site's forward for a while."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling
from transformers.pytorch_utils import Conv1D

from selfcond.conditions.bank import Bank
from selfcond.errors import SelfcondError, check_choice
from selfcond.model.patching import call_changed, wrap_method
from selfcond_kernels.dispatch import FLOATS, load
from selfcond_kernels.overwrite import linear_overwrite, overwrite_, overwrite_reference

# "sparse" writes the forced units in a launch of their own, after the layer's matmul.
# "fused" takes no such launch. In a lean block the kernel that reads the output next applies the overwrite,
# and anywhere else a Triton matmul does, which is slower than "sparse".
# "auto", the default, is "fused" in lean blocks on CUDA and "sparse" anywhere else.
# "triton" and "reference" are "sparse" with that implementation of the write.
BACKENDS = ("auto", "sparse", "fused", "triton", "reference")


def check_backend(backend: str | None, on_cuda: bool) -> None:
    check_choice("backend", backend or "auto", BACKENDS)
    if backend in ("fused", "triton") and not on_cuda and os.environ.get("TRITON_INTERPRET") != "1":
        raise SelfcondError(f"the {backend} backend needs a model on CUDA; leave the backend out")


class Forcing:
    """Patches a model's sites so that they apply the bank's conditions.

    `slots_for(rows)` gives the slot of each token of rows [..., features], as int32 [tokens].

    If it gives None, the call is not conditioned.
    """

    def __init__(
        self, stack: ExitStack, bank: Bank, slots_for: Callable[[Tensor], Tensor | None], backend: str | None
    ) -> None:
        check_backend(backend, any(device.type == "cuda" for device in bank.tables))
        self.stack, self.bank, self.slots_for = stack, bank, slots_for
        self._write = backend if backend in ("triton", "reference") else None
        # Quantised, LoRA and offloaded layers keep their own matmul.
        self._fusable = {n for n, site in enumerate(bank.sites) if backend == "fused" and site.is_plain}
        self._forced: set[int] = set()
        self._patched: set[int] = set()
        self._cpu_overwrites: dict[int, Callable[[Tensor, Tensor], None]] = {}  # for sites on the CPU
        self._version: int | None = None

    def refresh(self, sites: set[int] | None = None) -> None:
        """Bring the model up to date with the bank. Only `sites` are forced; by default all in use."""
        self.bank.upload()
        self._forced = self.bank.in_use if sites is None else sites
        if self._version != self.bank.version:
            self._version = self.bank.version
            self._cpu_overwrites.clear()
        for number in self._forced - self._patched:
            site = self.bank.sites[number]
            if number in self._fusable:
                forward = partial(self._fused, number, site.module, isinstance(site.module, Conv1D))
            else:
                forward = partial(self._sparse if site.kind == "linear" else self._routed, number)
            wrap_method(self.stack, site.module, "forward", forward)
            self._patched.add(number)

    def _sparse(self, number: int, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        z = forward(*args, **kwargs)
        return self._force(number, z) if number in self._forced else z

    def _routed(self, number: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if number not in self._forced:
            return forward(*args, **kwargs)
        return call_changed(self.bank.sites[number], partial(self._force, number), forward, *args, **kwargs)

    def _force(self, number: int, z: Tensor) -> Tensor:
        z = z.contiguous()
        if (slots := self.slots_for(z)) is None:
            return z
        if z.dtype not in FLOATS:  # No kernel takes float64.
            return overwrite_reference(z.flatten(0, -2), *self._arguments(number, slots, z)).view_as(z)
        if is_compiling() or self._write or z.requires_grad or not (z.is_cpu and slots.is_cpu):
            overwrite_(z.view(-1, z.shape[-1]), *self._arguments(number, slots, z), backend=self._write)
            return z
        if number not in self._cpu_overwrites:
            self._cpu_overwrites[number] = load("overwrite", "numba").PreparedOverwrite(
                *self._arguments(number, slots, z)[1:]
            )
        self._cpu_overwrites[number](z, slots)
        return z

    def _fused(self, number: int, module: Any, transposed: bool, forward: Any, x: Tensor) -> Tensor:
        if (slots := self.slots_for(x)) is None:
            return forward(x)
        weight = module.weight.t() if transposed else module.weight
        rows = x.reshape(-1, x.shape[-1])
        arguments = self._arguments(number, slots, x)
        z = linear_overwrite(rows, weight, module.bias, *arguments, backend="triton")
        return z.view(*x.shape[:-1], -1)

    def _arguments(
        self, number: int, slots: Tensor, rows: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        spans, units, scale, shift = self.bank.on(rows.device)
        return slots.to(rows.device), spans[number], units, scale, shift
