"""The public scoring ops: check the input, then hand it to a backend."""

from types import ModuleType

import torch

from selfcond_kernels import dispatch
from selfcond_kernels.scoring.columns import COLUMNS, Classes, split_classes
from selfcond_kernels.scoring.concepts import Concepts

BACKENDS = ("cpp", *dispatch.BACKENDS)


def score_units(responses: torch.Tensor, labels: torch.Tensor, *, backend: str | None = None) -> torch.Tensor:
    """Score responses [sentences, units] against labels [sentences]: float32 [6, units], rows as in COLUMNS.

    A unit with a NaN or infinite response gets NaN in every row. With CUDA responses and CPU labels the
    call does not wait for the device.
    """
    classes = _check(responses, labels)
    _check_dtype(responses)
    return _run(backend, responses.detach(), classes)


def score_concepts(
    responses: torch.Tensor, concepts: Concepts, *, share: bool | None = None, backend: str | None = None
) -> torch.Tensor:
    """`score_units` for each concept on its own rows of responses: float32 [concepts, 6, units].

    Where that is cheaper, each unit is sorted once for all concepts. `share` overrides the choice.
    """
    if not isinstance(responses, torch.Tensor) or responses.ndim != 2:
        raise ValueError("responses must be a tensor [sentences, units]")
    if concepts.sentences[-1] >= len(responses):
        raise ValueError(f"a concept holds sentence {concepts.sentences[-1]} of only {len(responses)}")
    _check_dtype(responses)
    device = responses.device
    module, responses = _placed(backend, responses.detach())
    if responses.shape[1] == 0:
        return torch.empty(len(concepts), len(COLUMNS), 0, dtype=torch.float32, device=device)
    return module.score_concepts(responses, concepts, share).to(device)


def average_precision(
    scores: torch.Tensor, labels: torch.Tensor, *, backend: str | None = None
) -> torch.Tensor:
    """Average precision of each column of scores [sentences, units] for labels [sentences]: float32 [units].

    Equal to scikit-learn's, ties included, for scores of any real dtype. A unit with a NaN or infinite
    score gets NaN.
    """
    classes = _check(scores, labels)
    if scores.is_complex():
        raise ValueError(f"scores must be real, not {scores.dtype}")
    return _run(backend, _in_kernel_dtype(scores.detach()), classes)[0]


def default_backend(device: torch.device | str) -> str:
    """The backend that scores tensors on this device when none is named."""
    # Other devices are scored on the CPU, since they may lack the reference's float64.
    return dispatch.fastest("cuda" if torch.device(device).type == "cuda" else "cpu", BACKENDS)


def _check(responses: torch.Tensor, labels: torch.Tensor) -> Classes:
    if not isinstance(responses, torch.Tensor):
        raise ValueError(f"scores must be a tensor, not {type(responses).__name__}; use torch.as_tensor")
    labels = torch.as_tensor(labels)
    if responses.ndim != 2 or labels.shape != responses.shape[:1]:
        raise ValueError(
            "expected scores [sentences, units] and labels [sentences], "
            f"but got {list(responses.shape)} and {list(labels.shape)}"
        )
    return split_classes(labels)


def _check_dtype(responses: torch.Tensor) -> None:
    if responses.dtype not in dispatch.FLOATS:
        raise ValueError(f"responses must be float32, float16 or bfloat16, not {responses.dtype}")


def _run(backend: str | None, responses: torch.Tensor, classes: Classes) -> torch.Tensor:
    device = responses.device
    module, responses = _placed(backend, responses)
    if responses.shape[1] == 0:
        return torch.empty(len(COLUMNS), 0, dtype=torch.float32, device=device)
    return module.score(responses, classes).to(device)


def _placed(backend: str | None, responses: torch.Tensor) -> tuple[ModuleType, torch.Tensor]:
    """Return the backend's module, and the responses on its device with each row contiguous."""
    backend = default_backend(responses.device) if backend is None else backend
    if backend in dispatch.ON_CPU:
        responses = responses.cpu()
    if responses.stride(1) != 1:
        responses = responses.clone(memory_format=torch.contiguous_format)
    return dispatch.load("scoring", dispatch.choose(backend, responses, BACKENDS)), responses


def _in_kernel_dtype(scores: torch.Tensor) -> torch.Tensor:
    """Scores with the same order and ties in each column, in a dtype that the kernels take."""
    if scores.dtype in dispatch.FLOATS:
        return scores
    narrow = scores.float()
    if scores.element_size() <= 2 or torch.equal(narrow.to(scores.dtype), scores):
        return narrow
    # float32 would merge close scores, so each score is replaced by its dense rank.
    ascending, sentence = scores.sort(dim=0)
    rises = ascending != ascending.roll(1, dims=0)
    ranks = torch.empty_like(rises, dtype=torch.int32).scatter_(
        0, sentence, rises.cumsum(0, dtype=torch.int32)
    )
    # Positive floats order as their bits do; counting from the least normal one stays exact past 2**24.
    return (ranks + (1 << 23)).view(torch.float32).masked_fill_(~scores.isfinite(), torch.nan)
