"""Sites: the linear layers inside a model's blocks, found from the module tree alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from selfcond.errors import SelfcondError


@dataclass(frozen=True)
class Site:
    name: str
    module: nn.Module
    inputs: int
    width: int  # its number of units

    @property
    def weight(self) -> torch.Tensor | None:
        """[width, inputs] without any adapter, or None where it is quantised or offloaded."""
        layer: Any = getattr(self.module, "base_layer", self.module)
        weight = getattr(layer, "weight", None)
        if type(weight) not in (nn.Parameter, torch.Tensor):
            return None
        assert weight is not None
        weight = weight.t() if isinstance(layer, Conv1D) else weight
        readable = weight.is_floating_point() and weight.element_size() > 1 and not weight.is_meta
        return weight if readable and weight.shape == (self.width, self.inputs) else None

    @property
    def is_plain(self) -> bool:
        """Whether the module computes x @ weight.T + bias and nothing else, so a kernel may stand in."""
        stock = type(self.module) in (nn.Linear, Conv1D) and "forward" not in vars(self.module)
        return stock and self.weight is not None


@dataclass
class Layout:
    sites: dict[str, Site] = field(default_factory=dict)  # in the order of the module tree
    skipped: dict[str, str] = field(default_factory=dict)  # module path -> why it cannot be reached
    trunks: list[nn.Module] = field(default_factory=list)  # the modules that own a list of blocks


def find_sites(model: PreTrainedModel) -> Layout:
    layout = Layout()
    _find_blocks(model, "", layout)
    if not layout.sites:
        raise SelfcondError(f"{type(model).__name__} has no linear layer inside a list of blocks to work on")
    return layout


def select_sites(sites: Sequence[Site], patterns: str | Sequence[str] | None) -> list[Site]:
    """The sites whose names match any glob; a string may hold several, separated by commas."""
    if patterns is None:
        return list(sites)
    globs = [glob.strip() for glob in (patterns.split(",") if isinstance(patterns, str) else patterns)]
    for glob in globs or [""]:
        if not any(fnmatchcase(site.name, glob) for site in sites):
            example = sites[-1].name
            raise SelfcondError(
                f"no site matches {glob!r}; use a glob over names such as {example}, for instance "
                f"'*.{example.rpartition('.')[2]}'"
            )
    return [site for site in sites if any(fnmatchcase(site.name, glob) for glob in globs)]


def _children(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        # torch.compile's wrapper is no part of a site's name.
        yield (path if name == "_orig_mod" else f"{path}.{name}".lstrip(".")), child


def _find_blocks(module: nn.Module, path: str, layout: Layout) -> None:
    for name, child in _children(module, path):
        if not isinstance(child, nn.ModuleList):
            _find_blocks(child, name, layout)
            continue
        found = len(layout.sites)
        for block_name, block in _children(child, name):
            _search_block(block, block_name, layout)
        if len(layout.sites) > found and module not in layout.trunks:
            layout.trunks.append(module)


def _search_block(module: nn.Module, path: str, layout: Layout) -> None:
    if path.endswith(".experts"):
        layout.skipped[path] = "mixture-of-experts weights, which see only the tokens routed to them"
    elif shape := _linear_shape(module):
        layout.sites[path] = Site(path, module, *shape)
    else:
        if any(weight.ndim > 1 for weight in module.parameters(recurse=False)):
            layout.skipped[path] = "its weights are not in a linear layer"
        for name, child in _children(module, path):
            _search_block(child, name, layout)


def _linear_shape(module: nn.Module) -> tuple[int, int] | None:
    """(inputs, width). LoRA and quantised layers are not nn.Linear, but name their sizes as it does."""
    names = ("nx", "nf") if isinstance(module, Conv1D) else ("in_features", "out_features")
    inputs, width = (getattr(module, name, None) for name in names)
    return (inputs, width) if isinstance(inputs, int) and isinstance(width, int) else None
