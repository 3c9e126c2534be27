"""The C++ SIMD kernel of kernels/csrc."""

import os
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from selfcond_kernels import _scoring
from selfcond_kernels.scoring.columns import COLUMNS, Classes
from selfcond_kernels.scoring.concepts import Concepts, Costs

ISAS = tuple(_scoring.isas())  # the builds that this processor runs, fastest first
COSTS = Costs(sort=4.5, walk=0.17, longest=_scoring.MAX_SHARING)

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
    sizes = np.array([[classes.positives, classes.negatives]], np.int64)
    rows, members = np.arange(len(responses), dtype=np.int64), classes.order.astype(np.int32)
    return _score([_bytes(responses)], responses.dtype, rows, members, sizes, None, [classes])[0]


def score_concepts(responses: torch.Tensor, concepts: Concepts, share: bool | None) -> torch.Tensor:
    return score_pieces([_bytes(responses)], responses.dtype, concepts, share)


def score_pieces(
    pieces: Sequence[np.ndarray],
    dtype: torch.dtype,
    concepts: Concepts,
    share: bool | None = None,
    threads: int | None = None,
) -> torch.Tensor:
    """`score_concepts` on responses that lie in pieces, such as read-only mappings of files, in place.

    A piece is uint8 [rows, units * item size], and row numbers run on from one piece to the next.
    """
    shares = concepts.shares(COSTS, share) and len(concepts.sentences) <= _scoring.MAX_SENTENCES
    masks = concepts.masks if shares else None
    return _score(
        pieces, dtype, concepts.sentences, concepts.members, concepts.sizes, masks, concepts, threads
    )


def _bytes(responses: torch.Tensor) -> np.ndarray:
    return responses.view(torch.uint8).numpy()


def _score(
    pieces: Sequence[np.ndarray],
    dtype: torch.dtype,
    sentences: np.ndarray,
    members: np.ndarray,
    sizes: np.ndarray,
    masks: np.ndarray | None,
    classes: Iterable[Classes],
    threads: int | None = None,
) -> torch.Tensor:
    if dtype not in _DTYPES:
        raise ValueError(f"responses must be float32, float16 or bfloat16, not {dtype}")
    units, threads = pieces[0].shape[1] // dtype.itemsize, threads or torch.get_num_threads()
    out = np.empty((len(sizes), len(COLUMNS), units), np.float32)
    if _scoring.score(list(pieces), _DTYPES[dtype], sentences, members, sizes, masks, out, isa(), threads):
        _score_declined(pieces, dtype, classes, out)
    return torch.from_numpy(out)


def _score_declined(
    pieces: Sequence[np.ndarray], dtype: torch.dtype, concepts: Iterable[Classes], out: np.ndarray
) -> None:
    """Score what the C++ declined: a concept that is too long, or magnitudes that leave no label bit."""
    from selfcond_kernels.scoring import cpu

    declined = out[:, 0] == _scoring.DECLINED
    units = np.flatnonzero(declined.any(0))
    columns = np.concatenate([piece.view(f"u{dtype.itemsize}").take(units, 1) for piece in pieces])
    responses = torch.from_numpy(columns).view(dtype)
    for scores, own, classes in zip(out, declined, concepts, strict=True):
        if own.any():
            scores[:, own] = cpu.score(responses, classes).numpy()[:, own[units]]
