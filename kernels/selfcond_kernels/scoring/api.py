"""The public scoring ops: check the input, then hand it to a backend."""

import functools
import importlib
import importlib.util
from types import ModuleType

import torch

from selfcond_kernels.scoring.columns import COLUMNS, Classes, split_classes
from selfcond_kernels.scoring.concepts import Concepts

BACKENDS = ("cpp", "numba", "triton", "reference")
_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def score_units(responses: torch.Tensor, labels: torch.Tensor, *, backend: str | None = None) -> torch.Tensor:
    """Score responses [sentences, units] against labels [sentences]: float32 [6, units], rows as in COLUMNS.

    A unit with a NaN or infinite response gets NaN in every row. With CUDA responses and CPU labels the
    call does not wait for the device.
    """
    backend, classes = _check(responses, labels, backend)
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
    backend, device = _choose(backend, responses.device), responses.device
    if responses.shape[1] == 0:
        return torch.empty(len(concepts), len(COLUMNS), 0, dtype=torch.float32, device=device)
    return _module(backend).score_concepts(_placed(backend, responses.detach()), concepts, share).to(device)


def average_precision(
    scores: torch.Tensor, labels: torch.Tensor, *, backend: str | None = None
) -> torch.Tensor:
    """Average precision of each column of scores [sentences, units] for labels [sentences]: float32 [units].

    Equal to scikit-learn's, ties included, for scores of any real dtype. A unit with a NaN or infinite
    score gets NaN.
    """
    backend, classes = _check(scores, labels, backend)
    if scores.is_complex():
        raise ValueError(f"scores must be real, not {scores.dtype}")
    return _run(backend, _in_kernel_dtype(scores.detach()), classes)[0]


def default_backend(device: torch.device | str) -> str:
    """The backend that scores tensors on this device when none is named."""
    if torch.device(device).type == "cuda":
        return "triton" if _installed("triton") else "reference"
    return "cpp" if _installed("selfcond_kernels._scoring") else "numba"


@functools.cache
def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _check(responses: torch.Tensor, labels: torch.Tensor, backend: str | None) -> tuple[str, Classes]:
    if not isinstance(responses, torch.Tensor):
        raise ValueError(f"scores must be a tensor, not {type(responses).__name__}; use torch.as_tensor")
    labels = torch.as_tensor(labels)
    if responses.ndim != 2 or labels.shape != responses.shape[:1]:
        raise ValueError(
            "expected scores [sentences, units] and labels [sentences], "
            f"but got {list(responses.shape)} and {list(labels.shape)}"
        )
    return _choose(backend, responses.device), split_classes(labels)


def _check_dtype(responses: torch.Tensor) -> None:
    if responses.dtype not in _KERNEL_DTYPES:
        raise ValueError(f"responses must be float32, float16 or bfloat16, not {responses.dtype}")


def _choose(backend: str | None, device: torch.device) -> str:
    if backend is None:
        backend = default_backend(device)
    elif backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; choose from {', '.join(BACKENDS)}")
    elif backend == "cpp" and not _installed("selfcond_kernels._scoring"):
        raise ValueError("the C++ extension is not built; reinstall with a C++ compiler, or use 'numba'")
    elif backend == "triton" and not _installed("triton"):
        raise ValueError("backend 'triton' needs the triton package, which is not installed")
    return backend


def _run(backend: str, responses: torch.Tensor, classes: Classes) -> torch.Tensor:
    device = responses.device
    if responses.shape[1] == 0:
        return torch.empty(len(COLUMNS), 0, dtype=torch.float32, device=device)
    return _module(backend).score(_placed(backend, responses), classes).to(device)


def _module(backend: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{backend}_backend")


def _placed(backend: str, responses: torch.Tensor) -> torch.Tensor:
    """On the backend's device, with each row contiguous."""
    if backend in ("cpp", "numba"):
        responses = responses.cpu()
    if responses.stride(1) != 1:
        responses = responses.clone(memory_format=torch.contiguous_format)
    return responses


def _in_kernel_dtype(scores: torch.Tensor) -> torch.Tensor:
    """Scores with the same order and ties in each column, in a dtype that the kernels take."""
    if scores.dtype in _KERNEL_DTYPES:
        return scores
    narrow = scores.float()
    if scores.element_size() <= 2 or torch.equal(narrow.to(scores.dtype), scores):
        return narrow
    # float32 would merge neighbours, so each score gives way to its dense rank.
    ascending, sentence = scores.sort(dim=0)
    rises = ascending != ascending.roll(1, dims=0)
    ranks = torch.empty_like(rises, dtype=torch.int32).scatter_(
        0, sentence, rises.cumsum(0, dtype=torch.int32)
    )
    # Positive floats order as their bits do; counting from the least normal one stays exact past 2**24.
    return (ranks + (1 << 23)).view(torch.float32).masked_fill_(~scores.isfinite(), torch.nan)
