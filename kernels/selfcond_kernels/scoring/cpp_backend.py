"""The C++ SIMD kernel of kernels/csrc."""

import os

import torch

from selfcond_kernels import _scoring
from selfcond_kernels.scoring.columns import COLUMNS, Classes

ISAS = tuple(_scoring.isas())  # the builds that this processor runs, fastest first

_DTYPES = {
    torch.float32: _scoring.Dtype.float32,
    torch.float16: _scoring.Dtype.float16,
    torch.bfloat16: _scoring.Dtype.bfloat16,
}


def isa() -> str:
    """The build in use: the fastest, unless SELFCOND_ISA names another."""
    name = os.environ.get("SELFCOND_ISA") or ISAS[0]
    if name not in ISAS:
        raise ValueError(f"SELFCOND_ISA is {name!r}, but this processor runs only {', '.join(ISAS)}")
    return name


def score(responses: torch.Tensor, classes: Classes) -> torch.Tensor:
    if len(responses) > _scoring.MAX_SENTENCES:
        return _score_with_numba(responses, classes)
    out = torch.empty(len(COLUMNS), responses.shape[1], dtype=torch.float32, device="cpu")
    raw, dtype = responses.view(torch.uint8).numpy(), _DTYPES[responses.dtype]
    if _scoring.score(
        raw, dtype, classes.order, classes.positives, out.numpy(), isa(), torch.get_num_threads()
    ):
        # These units hold a magnitude too large or too small to share 32 bits with the label.
        declined = out[0] == _scoring.DECLINED
        out[:, declined] = _score_with_numba(responses[:, declined], classes)
    return out


def _score_with_numba(responses: torch.Tensor, classes: Classes) -> torch.Tensor:
    from selfcond_kernels.scoring import numba_backend

    return numba_backend.score(responses, classes)
