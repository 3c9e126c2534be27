"""What a search for experts leaves out of a model, and how much of the model that is."""

import re
from collections.abc import Collection, Sequence

from torch import nn

from selfcond.model.sites import Layout, Site

IDLE = "it does not run once on every token"


def find_skipped(
    layout: Layout, chosen: Sequence[Site], running: Collection[Site]
) -> tuple[dict[str, str], float]:
    """Module path -> why it holds no unit, and the share of the blocks' weights that lie in those modules.

    Blocks that a text never enters, such as a vision tower's, are no part of either.
    """
    modules = {site.module for site in running}
    blocks = [block for block in layout.blocks if not modules.isdisjoint(block.modules())]
    inside = {module for block in blocks for module in block.modules()}
    idle = {site.name: (site.module, IDLE) for site in chosen if site not in running}
    skipped = {name: entry for name, entry in (layout.skipped | idle).items() if entry[0] in inside}
    # A convolution or a router may hold layers that are sites.
    reached = _weights([site.module for site in running if site.kind != "mixture"])
    unseen = _weights([module for module, _ in skipped.values()])
    count = sum(size for weight, size in unseen.items() if weight not in reached)
    return {name: why for name, (_, why) in skipped.items()}, count / max(1, sum(_weights(blocks).values()))


def describe_skipped(skipped: dict[str, str], share: float) -> str:
    reasons = {re.sub(r"\.\d+(?=\.|$)", ".*", name): reason for name, reason in skipped.items()}
    amount = f"{share:.0%}" if share >= 0.01 else "under 1%"
    listed = "; ".join(f"{name} ({why})" for name, why in reasons.items())
    layers = f"{len(skipped)} layer" + "s" * (len(skipped) > 1)
    return f"skipped {layers} with {amount} of the blocks' weights: {listed}"


def _weights(modules: Sequence[nn.Module]) -> dict[int, int]:
    return {id(weight): weight.numel() for module in modules for weight in module.parameters()}
