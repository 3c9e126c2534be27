"""The residual stream: the blocks that carry it, and the site through which each can be shifted."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from selfcond.model.outputs import call_changed
from selfcond.model.patching import wrap_method
from selfcond.model.probing import PROBE
from selfcond.model.runner import Runner
from selfcond.model.sites import Site

TOLERANCE = 0.1  # of a nudge's size; bf16 rounds a tenth as much, and a norm behind the site bends it more


@dataclass(frozen=True)
class StreamBlock:
    output: Site  # the block itself
    writer: Site  # its last site that is as wide as the stream
    gain: float | None  # adding v at the writer adds gain * v to the output; None where a norm lies between


def find_stream(runner: Runner, sites: Collection[Site]) -> list[StreamBlock]:
    """In the order in which they run. Each runs again with a nudge at one of `sites`, to show its gain."""
    names = {module: name.replace("._orig_mod", "") for name, module in runner.model.named_modules()}
    ran: list[Site] = []
    found: dict[nn.Module, StreamBlock] = {}

    def examine(block: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        hidden = _hidden(output).clone()
        inside = [site for site in ran if site.name.startswith(f"{names[block]}.")]
        if writers := [site for site in inside if site.width == hidden.shape[-1]]:
            gain = _gain(partial(block.forward, *args, **kwargs), writers[-1], hidden)
            width = hidden.shape[-1]
            found[block] = StreamBlock(Site(names[block], block, width, width, "block"), writers[-1], gain)

    with ExitStack() as stack:
        for block in dict.fromkeys(runner.layout.blocks):
            stack.enter_context(block.register_forward_hook(examine, with_kwargs=True))
        runner.watch(torch.tensor(PROBE), sites, lambda site, output: ran.append(site))
    return list(found.values())


def _hidden(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output


def _gain(run_block: Any, writer: Site, hidden: Tensor) -> float | None:
    size = hidden.float().abs().flatten().quantile(0.9).clamp(min=1e-3)
    nudge = size * torch.arange(writer.width, device=hidden.device).float().cos()
    with ExitStack() as stack:
        wrap_method(stack, writer.module, "forward", partial(call_changed, writer, lambda z: z + nudge.to(z)))
        change = _hidden(run_block()).float() - hidden.float()
    change = change.reshape(len(PROBE), -1, writer.width)[:, 1:]  # a first token's outputs can be huge
    gain = (change @ nudge).mean() / (nudge @ nudge)
    error = (change - gain * nudge).square().mean().sqrt() / (gain * nudge).square().mean().sqrt()
    return float(f"{gain:.3g}") if error < TOLERANCE else None
