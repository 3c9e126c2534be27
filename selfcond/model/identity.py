"""Identifying a model: loosely, whatever its dtype, or exactly, by a fingerprint of its weights."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from selfcond.errors import SelfcondError
from selfcond.model.anatomy import embedding_weight
from selfcond.model.sites import Layout
from selfcond_kernels.checksum import checksum

BYTES_AT_ONCE = 1 << 30  # Tensors that are loaded one by one then need not all be in memory.
# Stored tables and conditions depend on these three and on `_signs`: changing them is a new format.
SAMPLED_SITES = 4
EMBEDDING_SAMPLES = 64
SITE_SAMPLES = 32
# Rounding keeps a weight's sign or makes it zero; in an unrelated model half of the signs differ.
MAX_FLIPPED = 0.08


def fingerprint(tensors: Iterable[Tensor]) -> bytes:
    """Return 16 bytes that depend on the dtype, shape and every byte of `tensors`, but not their device.

    Stores are keyed by it, so changing it is a new format. A meta tensor counts by its dtype and shape.
    """
    layouts, sums = xxhash.xxh3_128(), xxhash.xxh3_128()
    pieces: list[Tensor] = []
    size = 0
    for tensor in chain.from_iterable(map(_plain, tensors)):
        layouts.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        if not tensor.is_contiguous():  # A transposed weight is read in its order in memory.
            order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
            layouts.update(bytes(order))
            tensor = tensor.permute(order).contiguous()
        if not tensor.is_meta and tensor.numel():
            pieces += _words(tensor)
            if (size := size + tensor.nbytes) >= BYTES_AT_ONCE:
                sums.update(_checksums(pieces))
                pieces, size = [], 0
    sums.update(_checksums(pieces))
    return xxhash.xxh3_128_digest(layouts.digest() + sums.digest())


def _checksums(pieces: list[Tensor]) -> bytes:
    started = [checksum(list(run)) for _, run in groupby(pieces, key=lambda piece: piece.device)]
    return b"".join(sums.cpu().numpy().tobytes() for sums in started)


def _plain(tensor: Tensor) -> Iterator[Tensor]:
    tensor = tensor.detach()
    if hasattr(tensor, "__tensor_flatten__"):  # This is a quantised tensor that is made of plain ones.
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain(getattr(tensor, name))
    elif tensor.is_quantized:
        yield tensor.dequantize()
    else:
        yield tensor if tensor.layout == torch.strided else tensor.to_dense()


def _words(tensor: Tensor) -> list[Tensor]:
    """Return a contiguous tensor's bytes as whole 8-byte words. The last word is padded with zeros."""
    if not tensor.is_cpu and tensor.data_ptr() % 8:
        tensor = tensor.clone()
    if not (rest := tensor.nbytes % 8):
        return [tensor]
    data = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
    return [data[:-rest], torch.nn.functional.pad(data[-rest:], (0, 8 - rest))]


@dataclass(frozen=True)
class Identity:
    """A model's loose identity: the shapes of its linear layers, and the signs of 192 sampled weights.

    Rounding does not flip signs, so the identity survives a change of dtype or quantisation. Two models
    differ if their shapes do, or if over 8% of their signs do. An active LoRA adapter counts as if it were
    merged, except on quantised layers, whose weights are not sampled.
    """

    name: str  # It is used only in messages.
    shapes: str  # A hash of every linear layer's name and shape.
    signs: str  # The signs of sampled weights, two bits each, in hex. If it is empty, any weights match.

    def __post_init__(self) -> None:
        digits = (EMBEDDING_SAMPLES + SAMPLED_SITES * SITE_SAMPLES) // 2
        if not re.fullmatch(f"([0-9a-f]{{{digits}}})?", self.signs):
            raise ValueError("the model's identity is damaged")

    @classmethod
    def of(cls, model: PreTrainedModel, layout: Layout) -> "Identity":
        sites = [site for site in layout.sites.values() if site.is_linear_layer]
        shapes = ";".join(f"{site.name}:{site.inputs}:{site.width}" for site in sites)
        sampled = [sites[i * (len(sites) - 1) // (SAMPLED_SITES - 1)] for i in range(SAMPLED_SITES)]
        signs = np.concatenate(
            [_signs(model.get_input_embeddings(), embedding_weight(model), EMBEDDING_SAMPLES)]
            + [_signs(site.module, site.weight, SITE_SAMPLES) for site in sampled]
        )
        bits = np.packbits(np.stack([signs > 0, signs < 0]))
        name = str(model.name_or_path) or type(model).__name__
        return cls(name, xxhash.xxh32_hexdigest(shapes.encode()), bits.tobytes().hex())

    def check(self, other: "Identity", what: str) -> None:
        """Refuse `other` unless it is the model that `what` was made on."""
        if self.shapes != other.shapes:
            raise SelfcondError(
                f"{what} was made on {self.name}, a different model: the layers of {other.name} have other "
                "names or shapes; find the experts on this model"
            )
        if not (self.signs and other.signs):
            return
        agreement = _decode(self.signs) * _decode(other.signs)
        if (agreement < 0).sum() > MAX_FLIPPED * np.count_nonzero(agreement):
            raise SelfcondError(
                f"{what} was made on {self.name}, a different model: {other.name} has other weights; find "
                "the experts on this model, or for a fine-tune pass --any-model (in Python, .any_model())"
            )


def _signs(layer: Any, weight: torch.Tensor | None, count: int) -> np.ndarray:
    if weight is None or weight.is_meta:
        return np.zeros(count)
    # Embeddings grow at the end when tokens are added, so only the first rows are sampled.
    steps = torch.arange(1, count + 1, device=weight.device)
    places = steps * 7919 % min(len(weight), 8192), steps * 104729 % weight.shape[1]
    sample = weight.detach()[places].float()
    for change in _unmerged_changes(layer):
        sample = sample + change.to(weight.device)[places]
    return sample.sign().cpu().numpy()


@torch.no_grad()
def _unmerged_changes(layer: Any) -> Iterator[torch.Tensor]:
    """Yield what merging each active adapter of a PEFT layer would add to its weight, as [width, inputs]."""
    if not hasattr(layer, "get_delta_weight") or layer.merged or layer.disable_adapters:
        return
    for adapter in layer.active_adapters:
        if any(adapter in getattr(layer, part) for part in layer.adapter_layer_names):
            change = layer.get_delta_weight(adapter)
            yield change.t() if isinstance(layer.get_base_layer(), Conv1D) else change


def _decode(signs: str) -> np.ndarray:
    positive, negative = np.unpackbits(np.frombuffer(bytes.fromhex(signs), np.uint8)).reshape(2, -1)
    return positive.astype(int) - negative
