"""PPLM with a bag of words (Dathathri et al., ICLR 2020): gradient steps on the key/value cache."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from selfcond.model.anatomy import Tokenizer, input_device
from selfcond.model.patching import patch
from selfcond.model.sites import Site, find_sites
from selfcond.steering.fitting import FrozenLinear
from selfcond.study.methods.base import GrowingTexts, Stepwise, word_tokens
from selfcond_kernels.linear import linear

MIN_NORM = 1e-15


@dataclass(frozen=True)
class PplmSettings:
    iterations: int = 3
    window: int = 5  # Only this many of the latest positions are changed.
    kl_weight: float = 0.01
    norm_power: float = 1.5
    steered_share: float = 0.99  # The steered distribution's weight in its geometric mean with the plain one.


class Pplm(Stepwise):
    """The strength is the step size. Each row has its own norms, so it is as if it ran alone.

    For each token, gradient steps lower -log p(bag) + kl_weight * KL, where KL is the divergence from the
    plain distribution. Each step is scaled by the step size, and divided by the layer's largest gradient norm
    so far to the power `norm_power`. The changed cache is kept for the next token.
    """

    fast_linears = False  # `prepare` installs other fast linears, which pass gradients.

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Tokenizer,
        bag: Sequence[str],
        settings: PplmSettings = PplmSettings(),
    ) -> None:
        super().__init__(model)
        self.settings = settings
        self.bag = sorted({_first_token(tokenizer, word) for word in bag})

    @property
    def fingerprint(self) -> object:
        return ["pplm", self.bag, asdict(self.settings)]

    def prepare(self, stack: ExitStack) -> None:
        sites = list(find_sites(self.model).sites.values())
        if isinstance(head := self.model.get_output_embeddings(), nn.Linear):
            sites.append(Site("head", head, head.in_features, head.out_features))
        for site in sites:
            if site.is_plain and input_device(self.model).type == "cpu":
                patch(stack, site.module, "forward", _frozen(site))

    def steps(self, batch: GrowingTexts, strengths: Tensor) -> Iterator[Tensor]:
        plain_cache = DynamicCache()
        if batch.ids.shape[1] > 1:
            batch.logits(plain_cache, end=-1)
        cache = deepcopy(plain_cache)  # It holds all tokens but the last, with every change so far.
        norms: dict[int, Tensor] = {}  # layer -> [rows], the largest norm of its gradient so far
        share = self.settings.steered_share
        while True:
            plain = batch.logits(plain_cache).log_softmax(-1)
            for _ in range(self.settings.iterations if cache.get_seq_length() else 0):
                self._descend(batch, cache, plain, strengths, norms)
            yield share * batch.logits(cache).log_softmax(-1) + (1 - share) * plain

    def _descend(
        self,
        batch: GrowingTexts,
        cache: DynamicCache,
        plain: Tensor,
        strengths: Tensor,
        norms: dict[int, Tensor],
    ) -> None:
        layers: list[Any] = list(cache.layers)
        pasts = [(layer.keys, layer.values) for layer in layers]  # each [rows, heads, positions, dim]
        with torch.enable_grad():
            leaves = [tensor.detach().requires_grad_() for past in pasts for tensor in past]
            for number, layer in enumerate(layers):
                layer.keys, layer.values = leaves[2 * number : 2 * number + 2]
            steered = batch.logits(cache).log_softmax(-1)
            divergence = (steered.exp() * (steered - plain)).sum(-1)
            loss = self.settings.kl_weight * divergence - steered[:, self.bag].logsumexp(-1)
            gradients = torch.autograd.grad(loss.sum(), leaves)
        window = slice(-self.settings.window, None)
        for number, (layer, past) in enumerate(zip(layers, pasts, strict=True)):
            layer.keys, layer.values = past  # This drops the last token, which the pass added.
            pair = [gradient[:, :, window].float() for gradient in gradients[2 * number : 2 * number + 2]]
            norm = torch.hypot(*(torch.linalg.vector_norm(g, dim=(1, 2, 3)) for g in pair))
            norms[number] = norm.clamp(min=norms.get(number, MIN_NORM))  # type: ignore[arg-type]
            rate = strengths.to(norm.device) / norms[number] ** self.settings.norm_power
            for tensor, gradient in zip(past, pair, strict=True):
                tensor[:, :, window].sub_(rate[:, None, None, None] * gradient)


def _first_token(tokenizer: Tokenizer, word: str) -> int:
    """Return the token that stands for a word in the bag: its first one that is not just a space."""
    tokens = word_tokens(tokenizer, word)
    return next((token for token in tokens if str(tokenizer.decode([token])).strip()), tokens[0])


def _frozen(site: Site) -> Any:
    """Give the backward pass the same fast CPU matmul as the other methods' forward passes."""
    weight, bias = (t.detach() if isinstance(t, Tensor) else None for t in (site.weight, site.module.bias))
    assert weight is not None
    return partial(
        FrozenLinear.apply,
        lambda x: linear(x, weight, bias),
        lambda gradient: linear(gradient.contiguous(), weight.t()),
    )
