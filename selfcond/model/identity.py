"""A loose, cheap identity, which follows a model to another folder, dtype or quantisation."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from selfcond.errors import SelfcondError
from selfcond.model.anatomy import embedding_weight
from selfcond.model.sites import Layout

# Stored tables and conditions depend on these three and on `_signs`: changing them is a new format.
SAMPLED_SITES = 4
EMBEDDING_SAMPLES = 64
SITE_SAMPLES = 32
# Rounding keeps a weight's sign or makes it zero; in an unrelated model half of the signs differ.
MOST_FLIPPED = 0.08


@dataclass(frozen=True)
class Identity:
    name: str  # only for messages
    shapes: str  # a hash of every linear layer's name and shape
    signs: str  # of sampled weights, two bits each, in hex; empty to accept any weights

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
        if (agreement < 0).sum() > MOST_FLIPPED * np.count_nonzero(agreement):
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
    """What merging a PEFT layer's active adapters would add to its weight, each as [width, inputs]."""
    if not hasattr(layer, "get_delta_weight") or layer.merged or layer.disable_adapters:
        return
    for adapter in layer.active_adapters:
        if any(adapter in getattr(layer, part) for part in layer.adapter_layer_names):
            change = layer.get_delta_weight(adapter)
            yield change.t() if isinstance(layer.get_base_layer(), Conv1D) else change


def _decode(signs: str) -> np.ndarray:
    positive, negative = np.unpackbits(np.frombuffer(bytes.fromhex(signs), np.uint8)).reshape(2, -1)
    return positive.astype(int) - negative
