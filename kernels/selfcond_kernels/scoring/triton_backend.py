"""Scoring on CUDA: give each unit a contiguous row, then sort and reduce the rows."""

import numpy as np
import torch
import triton

from selfcond_kernels.scoring.columns import COLUMNS, Classes
from selfcond_kernels.scoring.triton_keys import TILE, keys_kernel
from selfcond_kernels.scoring.triton_rank import score_rows_kernel
from selfcond_kernels.scoring.triton_search import score_sorted_kernel

MAX_IN_REGISTERS = 16_384  # sentences; beyond them torch sorts
SCRATCH_KEYS = 1 << 25  # the units go through in blocks of about this many responses


def score(responses: torch.Tensor, classes: Classes) -> torch.Tensor:
    if responses.is_cuda:
        with torch.cuda.device(responses.device):
            return launch(responses, classes)
    if not triton.knobs.runtime.interpret:
        raise ValueError("backend 'triton' needs CUDA tensors, or TRITON_INTERPRET=1 for CPU ones")
    with np.errstate(all="ignore"):  # the interpreter computes with NumPy, which warns of every inf
        return launch(responses, classes)


def launch(responses: torch.Tensor, classes: Classes) -> torch.Tensor:
    sentences, units = responses.shape
    order = torch.from_numpy(classes.order)
    if responses.is_cuda:
        # A copy from pageable memory would wait for the stream.
        order = order.pin_memory().to(responses.device, non_blocking=True)
    out = torch.empty(len(COLUMNS), units, dtype=torch.float32, device=responses.device)
    score_block = _sort_in_registers if sentences <= MAX_IN_REGISTERS else _sort_in_memory
    step = max(1, SCRATCH_KEYS // triton.next_power_of_2(sentences))
    for first in range(0, units, step):
        score_block(responses[:, first : first + step], order, classes, out[:, first:])
    return out


def _sort_in_registers(block: torch.Tensor, order: torch.Tensor, classes: Classes, out: torch.Tensor) -> None:
    sentences, units = block.shape
    # One warp holds a row for as long as that takes at most 64 registers a thread.
    log_size = max(8, (sentences - 1).bit_length())
    log_depth = min(6, log_size - 5)
    log_threads, row_size, tile = log_size - log_depth, 1 << log_size, TILE.value
    keys = block.new_empty(units, row_size, dtype=torch.float32)
    sums = block.new_empty(units, row_size // tile, 2, dtype=torch.float32)
    tiles = triton.cdiv(units, tile) * triton.cdiv(sentences, tile)
    keys_kernel[(tiles,)](
        block, order, keys, sums, block.stride(0), row_size, units, classes.positives, sentences
    )
    sizes = (block.stride(0), row_size, out.stride(0), classes.positives, classes.negatives)
    score_rows_kernel[(units,)](
        block, order, keys, sums, out, *sizes, log_threads, log_depth, num_warps=1 << (log_threads - 5)
    )


def _sort_in_memory(block: torch.Tensor, order: torch.Tensor, classes: Classes, out: torch.Tensor) -> None:
    on, off = (
        block.index_select(0, sentences).T.contiguous().sort().values.float()
        for sentences in (order[: classes.positives], order[classes.positives :])
    )
    sizes = (out.stride(0), classes.positives, classes.negatives)
    score_sorted_kernel[(len(on),)](on, off, out, *sizes, BLOCK=1024, num_warps=8)
