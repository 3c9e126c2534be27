"""A linear layer with a condition per row: bare matmul, matmul then sparse write, and the fused kernel.

On a GPU the shapes are Llama-3-8B's. On the CPU they are tiny and the times mean nothing; the fused kernel
takes part there only under TRITON_INTERPRET=1.
"""

import argparse
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.timing import compare
from selfcond.bench.timing import machine
from selfcond.io.printing import print_table
from selfcond_kernels.overwrite import linear_overwrite, overwrite_, overwrite_reference
from selfcond_kernels.overwrite.tiles import tiles_for

# site: (in, out)
LLAMA = {"q, o": (4096, 4096), "k, v": (4096, 1024), "gate, up": (4096, 14336), "down": (14336, 4096)}
GPT2_XL = {"c_attn": (1600, 4800), "c_proj": (1600, 1600), "c_fc": (1600, 6400), "mlp.c_proj": (6400, 1600)}
TINY = {"tiny": (32, 16)}
TOKENS = (1, 32, 256, 4096)
# The benchmark cycles through this many bytes of weights, several times any L2 cache.
ROTATED_BYTES = 400 << 20
MAX_CONDITIONS = 256

Layer = Callable[[Tensor], Tensor]  # from a weight to the layer's output


def random_conditions(tokens: int, width: int, forced: int, device: torch.device) -> tuple[Tensor, ...]:
    count, forced = min(tokens, MAX_CONDITIONS), min(forced, width)
    units = torch.rand(count, width).topk(forced).indices.sort().values.flatten().int()
    begins = torch.arange(count, dtype=torch.int32) * forced
    slots = (torch.arange(tokens) * count // tokens).int()
    spans = torch.stack([begins, begins + forced], 1)
    return tuple(
        t.to(device) for t in (slots, spans, units, torch.zeros(len(units)), torch.randn(len(units)))
    )


def microseconds(layers: dict[str, Layer], weights: Tensor) -> dict[str, float]:
    """Time per call, over a pass through all the weights that on a GPU is one CUDA graph."""

    def sweep(layer: Layer) -> None:
        for weight in weights:
            layer(weight)

    def replayable(layer: Layer) -> Callable[[], object]:
        if not weights.is_cuda:
            return functools.partial(sweep, layer)
        sweep(layer)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(repeats):
                sweep(layer)
        return graph.replay

    repeats = 4 if weights.is_cuda else 1  # so that launching the graph is a small part of its time
    times = compare({name: replayable(layer) for name, layer in layers.items()})
    return {name: 1e6 * time / (repeats * len(weights)) for name, time in times.items()}


def measure(weights: Tensor, tokens: int, forced: int, tune: bool) -> dict[str, object]:
    _, width, features = weights.shape
    x = torch.randn(tokens, features, dtype=weights.dtype, device=weights.device)
    slots, spans, units, scale, shift = random_conditions(tokens, width, forced, x.device)

    def sparse(weight: Tensor) -> Tensor:
        z = F.linear(x, weight)
        overwrite_(z, slots, spans, units, scale, shift)
        return z

    layers: dict[str, Layer] = {"sparse": sparse}
    arguments: dict[str, Any] = {
        "bias": None,
        "slots": slots,
        "spans": spans,
        "units": units,
        "scale": scale,
        "shift": shift,
    }
    if x.is_cuda or os.environ.get("TRITON_INTERPRET") == "1":
        layers["fused"] = functools.partial(linear_overwrite, x, backend="triton", **arguments)
    if tune:
        from selfcond_kernels.overwrite import fused
        from selfcond_kernels.triton_support import limits

        chosen = fused.tile_for(x, weights[0])
        # More splits than fill the device twice cannot win, and each would be compiled.
        tiles = [
            tile
            for tma in {False, chosen.tma}
            for tile in tiles_for(x.element_size(), tma)
            if tile.splits == 1 or tile.needed(tokens, width) * tile.splits <= 2 * limits(x.device)[0]
        ]
        layers |= {
            str(tile): functools.partial(fused.linear_overwrite, x, tile=tile, **arguments) for tile in tiles
        }

    expected = overwrite_reference(F.linear(x, weights[0]), slots, spans, units, scale, shift)
    for layer in layers.values():
        torch.testing.assert_close(layer(weights[0]), expected, rtol=0.02, atol=0.03)

    times = microseconds({"bare": functools.partial(F.linear, x), **layers}, weights)
    row: dict[str, object] = {"bare µs": times["bare"]}
    row |= {f"{name} / bare": times[name] / times["bare"] for name in ("sparse", "fused") if name in times}
    if tune:
        best = min(tiles, key=lambda tile: times[str(tile)])
        row |= {"chosen": tuple(chosen), "best": tuple(best), "best / bare": times[str(best)] / times["bare"]}
    return row


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--forced", type=int, default=4, help="units that each row forces at the site")
    parser.add_argument("--gpt2", action="store_true", help="GPT-2 XL's shapes, in the layout of Conv1D")
    parser.add_argument("--tune", action="store_true", help="time every tile and print the best per shape")
    args = parser.parse_args(argv)
    on_gpu = args.device.type == "cuda"
    if args.tune and not on_gpu and os.environ.get("TRITON_INTERPRET") != "1":
        parser.error("--tune needs a GPU")
    if on_gpu and args.device.index is not None:
        torch.cuda.set_device(args.device)

    torch.manual_seed(0)
    shapes = (GPT2_XL if args.gpt2 else LLAMA) if on_gpu else TINY
    rows = []
    for site, (features, width) in shapes.items():
        copies = ROTATED_BYTES // (2 * features * width) + 1 if on_gpu else 1
        weights = (
            torch.randn(copies, width, features, dtype=torch.bfloat16, device=args.device) / features**0.5
        )
        if args.gpt2:
            weights = weights.mT.contiguous().mT
        for tokens in TOKENS if on_gpu else (8,):
            shape = {"site": site, "in": features, "out": width, "tokens": tokens}
            rows.append(shape | measure(weights, tokens, args.forced, args.tune))
    print_table(rows, f"Linear layer in bf16, {args.forced} forced units per row ({machine(args.device)})")


if __name__ == "__main__":
    main()
