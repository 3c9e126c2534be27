"""A model's linear layers as the fast paths read them: packed on a CPU, and merged on a GPU."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from selfcond.errors import SelfcondError, check_choice
from selfcond.model.anatomy import input_device
from selfcond.model.identity import fingerprint
from selfcond.model.memory import free_memory
from selfcond.model.private_api import forward_pre_hooks
from selfcond.model.sites import Site
from selfcond_kernels.linear import HAS_KERNEL, Packed, PackingLinear, pack, suits_weight

WEIGHTS = ("exact", "int8")
PASSES_BEFORE_PACKING = 24  # Packing takes about as long as it saves in this many forward passes.
MEMORY_SHARE = {"exact": 0.25, "int8": 0.75}  # the fraction of free memory for the packed copies


@dataclass
class _Copies:
    passes: int = 0  # the forward passes so far
    digest: bytes = b""  # the fingerprint of the weights that were packed
    packed: dict[str, list[Packed | None]] = field(default_factory=dict)  # keyed by one of WEIGHTS


_copies: WeakKeyDictionary[nn.Module, _Copies] = WeakKeyDictionary()


class Linears:
    """Our matmul for each plain fp32 layer on the CPU, the LM head included.

    Packed copies stay with the model from one run to the next. A run uses them only after a fingerprint of
    every weight has shown them to be current, so no way of changing a weight goes unseen.
    """

    def __init__(self, model: PreTrainedModel, sites: Iterable[Site], weights: str = "exact") -> None:
        check_choice("weights", weights, WEIGHTS)
        head, sites = model.get_output_embeddings(), list(sites)
        if sites and isinstance(head, nn.Linear):
            sites.append(Site("head", head, head.in_features, head.out_features))
        # A hook that runs first may set the weight anew, as pruning and weight norm do.
        plain: list[Any] = [
            (s.module, s.weight) for s in sites if s.is_plain and not forward_pre_hooks(s.module)
        ]
        self.of = {module: PackingLinear(w, module.bias) for module, w in plain if suits_weight(w)}
        self._weights, self._is_packed = weights, False
        self._copies = _copies.setdefault(model, _Copies())
        if input_device(model).type != "cpu":
            self._copies.packed.clear()
        if weights == "int8" and not (HAS_KERNEL and self.of.keys() - {head}):
            raise SelfcondError(
                "int8 weights need an unquantised fp32 model on a CPU, and the built C++ kernels; leave "
                "the option out, or on a GPU load a quantised checkpoint"
            )

    def expect(self, passes: int) -> None:
        """Announce the coming forward passes, so that the weights are packed once that pays off."""
        copies, kind = self._copies, self._weights
        copies.passes += passes
        if (
            self._is_packed
            or not (HAS_KERNEL and self.of)
            or (kind == "exact" and copies.passes < PASSES_BEFORE_PACKING)
        ):
            return
        weights = [layer.weight for layer in self.of.values()]
        if (digest := fingerprint(weights)) != copies.digest:
            if copies.packed:  # The weights keep changing, so the count of passes starts again.
                copies.passes = passes
            copies.digest, copies.packed = digest, {}
            if kind == "exact" and copies.passes < PASSES_BEFORE_PACKING:
                return
        if kind not in copies.packed:
            packed = pack(weights, int(MEMORY_SHARE[kind] * free_memory()), kind == "int8")
            if kind == "int8" and not all(packed):
                raise SelfcondError("the weights are not finite, or an int8 copy does not fit in memory")
            copies.packed[kind] = packed
        for layer, copy in zip(self.of.values(), copies.packed[kind], strict=True):
            layer.packed = copy
        self._is_packed = True


def merged_weight(sites: Sequence[Site]) -> Tensor:
    """Return the sites' weights as one matrix [all their units, inputs].

    The layers' weights become views of it permanently, so that it takes no more memory.
    """
    weights: list[Any] = [site.weight for site in sites]
    first, width = weights[0], sum(site.width for site in sites)
    if len(sites) == 1:
        return first
    storage, offset = first.untyped_storage().data_ptr(), first.storage_offset()
    for weight in weights:
        if not weight.is_contiguous() or (weight.untyped_storage().data_ptr(), weight.storage_offset()) != (
            storage,
            offset,
        ):
            break
        offset += weight.numel()
    else:
        return first.detach().as_strided((width, sites[0].inputs), (sites[0].inputs, 1))
    with torch.inference_mode(first.is_inference()), torch.no_grad():
        merged = torch.cat(weights)
        for site, part in zip(sites, merged.split([site.width for site in sites]), strict=True):
            site.module.weight.data = part if isinstance(site.module, nn.Linear) else part.t()
    return merged
