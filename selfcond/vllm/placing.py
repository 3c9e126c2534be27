"""Finding a transformers site in this rank's vLLM model, which merges and shards layers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase

from selfcond.model.sites import Layout, Site
from selfcond.model.skeleton import Skeleton

SAMPLED_INPUTS = 8
MAX_FLIPPED = 0.25  # Quantisation flips few signs of the weights, and another order flips half.


class UnforcibleSite(Exception):
    """vLLM's model has no place to force a site. The message completes "the site, which ..."."""


@dataclass(frozen=True)
class Place:
    module: Any
    width: int  # The width of the module's output on this rank.
    parts: list[tuple[int, int, int]]  # (first unit of the site, count, first column of the output)
    is_addend: bool = False  # Whether the ranks' outputs are summed later and another rank adds the shift.


class Placer:
    def __init__(self, model: nn.Module, skeleton: Skeleton, layout: Layout) -> None:
        self.skeleton, self.layout = skeleton, layout
        self.modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        self.merged: dict[str, list[str]] = {}  # For example, qkv_proj maps to q_proj, k_proj and v_proj.
        for module in self.modules.values():
            self.merged |= getattr(module, "packed_modules_mapping", {})
        mapper = getattr(model, "hf_to_vllm_mapper", None)
        self._rename = mapper.get_rename_mapper().map_name if mapper else lambda name: name

    def place(self, site: Site) -> Place:
        for path in self._paths(site):
            parent, _, leaf = path.rpartition(".")
            if path in self.modules:
                return (
                    _mixture(self.modules[path], site)
                    if site.kind == "mixture"
                    else _linear(self.modules[path], [site], site)
                )
            for name, leaves in self.merged.items():
                if leaf in leaves and f"{parent}.{name}" in self.modules:
                    siblings = [f"{site.name.rpartition('.')[0]}.{leaf}" for leaf in leaves]
                    sites = [self.layout.sites[name] for name in siblings if name in self.layout.sites]
                    return _linear(self.modules[f"{parent}.{name}"], sites, site)
        raise UnforcibleSite("is not a separate layer in vLLM's form of this model")

    def _paths(self, site: Site) -> Iterator[str]:
        """Yield the site's possible paths. vLLM keeps the checkpoint's names, and transformers may not."""
        for name in (self.skeleton.stored_name(site.name), site.name):
            yield (self._rename(f"{name}.weight") or "").removesuffix(".weight") or name
        yield site.name


def _mixture(module: Any, site: Site) -> Place:
    experts = getattr(module, "experts", None)
    if not isinstance(experts, MoERunner):
        raise UnforcibleSite("is not a whole routed block in vLLM's form of this model")
    config = experts.moe_config
    if config.skip_final_all_reduce and max(config.tp_size, config.ep_size) > 1:
        raise UnforcibleSite("vLLM sums over its ranks only in a later layer")
    return Place(module, site.width, [(0, site.width, 0)])


def _linear(module: Any, sites: Sequence[Site], site: Site) -> Place:
    """Place `site` among `sites`, which lie end to end in the output. Each piece is split over the ranks."""
    if not isinstance(module, LinearBase) or (module.skip_bias_add and module.bias is not None):
        raise UnforcibleSite("vLLM does not expose as the output of a linear layer")
    pieces = _pieces(module)
    if site not in sites or sum(whole for _, _, whole in pieces) != sum(one.width for one in sites):
        raise UnforcibleSite("has another width in vLLM's form of this model")
    begin = sum(one.width for one in sites[: sites.index(site)])
    columns = list(accumulate((size for _, size, _ in pieces), initial=0))
    wholes = accumulate((whole for _, _, whole in pieces), initial=0)
    parts = []
    for (offset, size, _), column, before in zip(pieces, columns, wholes, strict=False):
        first = before + offset - begin  # This is the unit at the piece's first column.
        low, high = max(first, 0), min(first + size, site.width)
        if low < high:
            parts.append((low, high - low, column + low - first))
    return Place(
        module, columns[-1], parts, not getattr(module, "reduce_results", True) and module.tp_rank > 0
    )


def _pieces(module: Any) -> list[tuple[int, int, int]]:
    """Return (this rank's offset, its size, the whole size) for each merged piece, such as q, k and v."""
    if not isinstance(module, ColumnParallelLinear) or module.gather_output:
        return [(0, module.output_size, module.output_size)]
    pieces = []
    for number, size in enumerate(module.output_partition_sizes):
        # With few key/value heads, several ranks hold copies of each.
        copies = getattr(module, "num_kv_head_replicas", 1) if number else 1
        pieces.append((module.tp_rank // copies * size, size, size * module.tp_size // copies))
    return pieces


@torch.inference_mode()
def keeps_order(place: Place, site: Site, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the units are where `place` says, as far as the checkpoint's weights tell.

    Some of vLLM's models reorder a layer's units as they load it. Running the layer shows that in any format.
    """
    if site.weight is None or not isinstance(place.module, ColumnParallelLinear):
        return True
    sampled = min(SAMPLED_INPUTS, site.inputs)
    # The last row is zero and so gives the bias.
    inputs = torch.zeros(sampled + 1, site.inputs, dtype=dtype, device=device)
    inputs[:sampled].fill_diagonal_(64)
    output = place.module(inputs)
    z = (output[0] if isinstance(output, tuple) else output).float().cpu()
    agreement = torch.cat(
        [
            (z[:-1] - z[-1])[:, column : column + count].sign()
            * site.weight[first : first + count, :sampled].T.sign()
            for first, count, column in place.parts
        ],
        dim=1,
    )
    return bool((agreement < 0).sum() <= MAX_FLIPPED * agreement.count_nonzero())
