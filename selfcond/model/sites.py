"""Sites: the places inside a model's blocks that hold units, found from the module tree alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from selfcond.errors import SelfcondError
from selfcond.model.anatomy import text_config
from selfcond.model.private_api import own_parameters, uncompiled_name

# A site is a linear layer's output, a router's logits, or the output of a mixture-of-experts layer. A "block"
# site is a whole block's output. It is only read, for the residual stream, and is in no layout.
Kind = Literal["linear", "router", "mixture", "block"]
ROUTERS = ("gate", "router")  # These are transformers' names for the module beside `experts`.


@dataclass(frozen=True)
class Site:
    name: str
    module: nn.Module
    inputs: int
    width: int  # The number of units.
    kind: Kind = "linear"

    @property
    def is_linear_layer(self) -> bool:
        """Whether the module is a linear layer, as some routers are. Only these sites enter a model's
        identity.
        """
        layer = getattr(self.module, "base_layer", self.module)
        return self.kind == "linear" or (self.kind == "router" and _linear_shape(layer) is not None)

    @property
    def bias(self) -> torch.Tensor | None:
        return None if self.kind == "mixture" else getattr(self.module, "bias", None)

    @property
    def weight(self) -> torch.Tensor | None:
        """The weight [width, inputs] without any adapter, or None if it is quantised or offloaded."""
        layer: Any = getattr(self.module, "base_layer", self.module)
        weight = getattr(layer, "weight", None)
        if self.kind == "mixture" or type(weight) not in (nn.Parameter, torch.Tensor):
            return None
        assert weight is not None
        weight = weight.t() if isinstance(layer, Conv1D) else weight
        readable = weight.is_floating_point() and weight.element_size() > 1 and not weight.is_meta
        return weight if readable and weight.shape == (self.width, self.inputs) else None

    @property
    def is_plain(self) -> bool:
        """Whether the module computes x @ weight.T + bias and nothing else, so a kernel may stand in."""
        is_unchanged = type(self.module) in (nn.Linear, Conv1D) and "forward" not in vars(self.module)
        return is_unchanged and self.weight is not None


@dataclass
class Layout:
    sites: dict[str, Site] = field(default_factory=dict)  # They are in the order of the module tree.
    # Each module comes with the reason why it holds no unit.
    skipped: dict[str, tuple[nn.Module, str]] = field(default_factory=dict)
    blocks: list[nn.Module] = field(default_factory=list)
    trunks: list[nn.Module] = field(default_factory=list)  # These modules each own a list of blocks.


def find_sites(model: PreTrainedModel) -> Layout:
    layout = Layout()
    _find_blocks(model, "", layout, getattr(text_config(model), "hidden_size", 0))
    if not layout.sites:
        raise SelfcondError(f"{type(model).__name__} has no linear layer inside a list of blocks to work on")
    return layout


def select_sites(sites: Sequence[Site], patterns: str | Sequence[str] | None) -> list[Site]:
    """Return the sites whose names match any glob. A string may hold several, separated by commas."""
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
        yield uncompiled_name(f"{path}.{name}".lstrip(".")), child


def _find_blocks(module: nn.Module, path: str, layout: Layout, hidden: int) -> None:
    for name, child in _children(module, path):
        if not isinstance(child, nn.ModuleList):
            _find_blocks(child, name, layout, hidden)
            continue
        found = len(layout.sites)
        for block_name, block in _children(child, name):
            layout.blocks.append(block)
            _search_block(block, block_name, layout, hidden)
        if len(layout.sites) > found and module not in layout.trunks:
            layout.trunks.append(module)


def _search_block(module: nn.Module, path: str, layout: Layout, hidden: int) -> None:
    if shape := _linear_shape(module):
        layout.sites[path] = Site(path, module, *shape)
        return
    if any(weight.ndim > 1 for weight in module.parameters(recurse=False)):
        layout.skipped[path] = module, "its weights are not in a linear layer"
    children = dict(_children(module, path))
    experts = children.get(f"{path}.experts")
    for name, child in children.items():
        if child is experts:
            layout.skipped[name] = child, "each expert sees only some tokens, so their joint output is ranked"
        elif experts is not None and name.rpartition(".")[2] in ROUTERS and (shape := _router_shape(child)):
            layout.sites[name] = Site(name, child, *shape, "router")
        else:
            _search_block(child, name, layout, hidden)
    if experts is not None:
        # If the experts are direct children of the block, no module holds just them and their router.
        name, mixture = (f"{path}.experts", experts) if module is layout.blocks[-1] else (path, module)
        layout.sites[name] = Site(name, mixture, hidden, hidden, "mixture")


def _router_shape(module: nn.Module) -> tuple[int, int] | None:
    """Return (inputs, experts), or None if the logits come from a linear layer, which is a site already."""
    layer: Any = getattr(module, "base_layer", module)
    if shape := _linear_shape(layer):
        return shape if hasattr(layer, "top_k") else None
    weight = own_parameters(layer).get("weight")
    has_layers = any(map(_linear_shape, layer.modules()))
    return None if has_layers or weight is None or weight.ndim != 2 else (weight.shape[1], len(weight))


def _linear_shape(module: nn.Module) -> tuple[int, int] | None:
    """Return (inputs, width). LoRA and quantised layers are not nn.Linear, but use its names for sizes."""
    names = ("nx", "nf") if isinstance(module, Conv1D) else ("in_features", "out_features")
    inputs, width = (getattr(module, name, None) for name in names)
    return (inputs, width) if isinstance(inputs, int) and isinstance(width, int) else None
