"""An exact digest of tensors, taken where they lie and at the speed of that memory."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby

import torch
import xxhash
from torch import Tensor

from selfcond_kernels.checksum import checksum

BYTES_AT_ONCE = 1 << 30  # so that tensors which are loaded one by one need not all be held


def fingerprint(tensors: Iterable[Tensor]) -> bytes:
    """16 bytes that depend on the dtype, shape and every byte of `tensors`, and not on their device.

    Stores are keyed by it, so changing it is a new format. A meta tensor counts by its dtype and shape.
    """
    layouts, sums = xxhash.xxh3_128(), xxhash.xxh3_128()
    pieces: list[Tensor] = []
    size = 0
    for tensor in chain.from_iterable(map(_plain, tensors)):
        layouts.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        if not tensor.is_contiguous():  # a transposed weight is read as it lies
            order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
            layouts.update(bytes(order))
            tensor = tensor.permute(order).contiguous()
        if not tensor.is_meta and tensor.numel():
            pieces += _words(tensor)
            if (size := size + tensor.nbytes) >= BYTES_AT_ONCE:
                sums.update(_checksums(pieces))
                pieces, size = [], 0
    sums.update(_checksums(pieces))
    return xxhash.xxh3_128_digest(layouts.digest() + sums.digest())


def _checksums(pieces: list[Tensor]) -> bytes:
    started = [checksum(list(run)) for _, run in groupby(pieces, key=lambda piece: piece.device)]
    return b"".join(sums.cpu().numpy().tobytes() for sums in started)


def _plain(tensor: Tensor) -> Iterator[Tensor]:
    tensor = tensor.detach()
    if hasattr(tensor, "__tensor_flatten__"):  # a quantised tensor made of plain ones
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain(getattr(tensor, name))
    elif tensor.is_quantized:
        yield tensor.dequantize()
    else:
        yield tensor if tensor.layout == torch.strided else tensor.to_dense()


def _words(tensor: Tensor) -> list[Tensor]:
    """The bytes of a contiguous tensor in whole words of 8, the last filled up with zeros."""
    if not tensor.is_cpu and tensor.data_ptr() % 8:
        tensor = tensor.clone()
    if not (rest := tensor.nbytes % 8):
        return [tensor]
    data = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
    return [data[:-rest], torch.nn.functional.pad(data[-rest:], (0, 8 - rest))]
