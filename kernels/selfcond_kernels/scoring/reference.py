"""The scores in plain torch, as their definitions read."""

import torch

from selfcond_kernels.scoring.columns import Classes
from selfcond_kernels.scoring.concepts import Concepts

_BLOCK_ELEMENTS = 1 << 22  # bounds the float64 and int64 temporaries


def score(responses: torch.Tensor, classes: Classes) -> torch.Tensor:
    order = torch.from_numpy(classes.order).to(responses.device)
    blocks = responses.split(max(1, _BLOCK_ELEMENTS // len(order)), dim=1)
    return torch.cat([_score_block(block[order], classes) for block in blocks], dim=1)


def score_concepts(responses: torch.Tensor, concepts: Concepts, share: bool | None) -> torch.Tensor:
    """Score each concept alone. A shared sort must give the same results."""
    return torch.stack([score(responses, classes) for classes in concepts])


def _score_block(responses: torch.Tensor, classes: Classes) -> torch.Tensor:
    values = responses.T.double().contiguous()  # [units, sentences], the positives first
    on, off = (part.sort().values for part in values.split([classes.positives, classes.negatives], dim=1))
    off_below = torch.searchsorted(off, on).double()
    off_up_to = torch.searchsorted(off, on, right=True).double()
    hits = classes.positives - torch.searchsorted(on, on).double()
    ap = (hits / (hits + classes.negatives - off_below)).mean(1)
    auroc = (off_below + off_up_to).mean(1) / (2 * classes.negatives)
    columns = torch.stack([ap, auroc, on.mean(1), on.quantile(0.5, 1), on.quantile(0.9, 1), off.mean(1)])
    return columns.masked_fill(~values.isfinite().all(1), torch.nan).float()
