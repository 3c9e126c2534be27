"""Pooling in plain torch."""

from torch import Tensor


def pool(z: Tensor, starts: Tensor, ends: Tensor, out: Tensor, mode: str) -> None:
    for sentence, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        rows = z[start:end].detach()
        if mode == "max":
            out[sentence] = rows.amax(0)
        elif mode == "mean":
            out[sentence] = rows.float().mean(0)
        else:
            out[sentence] = rows[-1]
