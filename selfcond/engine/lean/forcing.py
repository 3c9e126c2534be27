"""Applies the conditions of a batch inside lean blocks."""

from functools import partial

import torch
from torch import Tensor

from selfcond.conditions.bank import Bank, Tables
from selfcond.engine.lean.execution import LeanBlocks, OutputHook
from selfcond.engine.lean.wiring import Sites
from selfcond.engine.step import Step
from selfcond_kernels.overwrite import Forced, overwrite_merged_


class LeanForcing:
    """Hooks the merged outputs that hold forced sites.

    With `is_fused`, the kernel that reads an output next applies the overwrite. On a CPU that op calls the
    overwrite kernel first, and without `is_fused` the hook does.
    """

    def __init__(self, bank: Bank, lean: LeanBlocks, is_fused: bool) -> None:
        self._bank, self._lean, self._is_fused = bank, lean, is_fused
        self._numbers = {site.name: number for number, site in enumerate(bank.sites)}
        self.sites = {self._numbers[s.name] for block in lean.blocks for sites in block.groups for s in sites}
        self._forced: set[int] = set()
        self._version = bank.version
        # Hooks are cached by the name of their first site. A CPU records each block's kernel calls to replay
        # them, and a new hook would make it record them again.
        self._hooks: dict[str, OutputHook] = {}

    def refresh(self, forced: set[int]) -> None:
        """Hook the outputs that hold any of the `forced` sites, and no others."""
        if self._version != self._bank.version:
            self._version, self._hooks = self._bank.version, {}
        elif forced == self._forced:
            return
        self._forced = set(forced)
        self._lean.set_hooks(self._hook_for)

    def _hook_for(self, sites: Sites) -> OutputHook | None:
        if not any(self._numbers[site.name] in self._forced for site in sites):
            return None
        if (name := sites[0].name) not in self._hooks:
            parts, column = [], 0
            for site in sites:
                parts.append((self._numbers[site.name], 0, site.width, column))
                column += site.width
            device = next(sites[0].module.parameters()).device
            placed = torch.tensor(parts, dtype=torch.int32).to(device, non_blocking=True)
            self._hooks[name] = partial(self._force, self._bank.on(device), placed)
        return self._hooks[name]

    def _force(self, tables: Tables, parts: Tensor, z: Tensor, step: Step) -> Forced | None:
        forced = Forced(z, step.slots, tables.spans, parts, tables.units, tables.scale, tables.shift)
        if self._is_fused:
            return forced
        overwrite_merged_(*forced)
        return None
