"""Named kinds of responses, shared by the scoring tests and benchmark."""

from collections.abc import Callable

import torch

# Each maps standard normal noise [sentences, units] and labels [sentences, 1] to responses.
DISTRIBUTIONS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "normal": lambda noise, labels: noise,
    "expert": lambda noise, labels: noise + 2 * labels,
    "separated": lambda noise, labels: noise.tanh() + 3 * labels,
    "inverted": lambda noise, labels: noise.tanh() - 3 * labels,
    "ascending": lambda noise, labels: noise.sort(0).values,
    "few_values": lambda noise, labels: noise.round(),  # holds both zeros
    "zeros": lambda noise, labels: noise * 0,  # of either sign
    "constant": lambda noise, labels: noise[:1].expand_as(noise).clone(),
    "sparse": lambda noise, labels: (noise + labels - 2).relu(),
    "neighbours": lambda noise, labels: noise[:1].sign() * (1 + noise.mul(4).round() * 2**-23),
    "heavy_tails": lambda noise, labels: noise.sign() * (2 * noise).exp(),
    # Too wide for a key that also holds the label: down into the subnormals, and up to 1e38.
    "tiny": lambda noise, labels: noise.sign() * (-100 * noise.abs()).exp(),
    "huge": lambda noise, labels: noise.sign() * (50 * noise.abs()).clamp(max=88).exp(),
}


def make_labels(sentences: int, positives: int, seed: int = 0) -> torch.Tensor:
    return torch.randperm(sentences, generator=torch.Generator().manual_seed(seed)) < positives


def make_responses(name: str, labels: torch.Tensor, units: int, seed: int = 0) -> torch.Tensor:
    """float32 [sentences, units], on the labels' device."""
    generator = torch.Generator(labels.device).manual_seed(seed)
    noise = torch.randn(len(labels), units, generator=generator, device=labels.device)
    return DISTRIBUTIONS[name](noise, labels[:, None].float())
