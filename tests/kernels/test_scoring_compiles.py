"""The Triton scoring kernels as a GPU would get them."""

import re

import pytest
import torch

from selfcond_kernels.scoring import Concepts
from selfcond_kernels.scoring.columns import split_classes
from tests.kernels.aot import ARCHITECTURES, compile_launches

pytest.importorskip("triton")


def launches():
    """The shortest row, the longest of one warp and of all, one past the registers, and a shared sort."""
    from selfcond_kernels.scoring.gpu import launch, launch_shared

    for sentences, units, dtype in [
        (256, 1, torch.float16),
        (1700, 64, torch.float32),
        (16_384, 100, torch.bfloat16),
        (20_000, 2, torch.float32),
    ]:
        launch(torch.zeros(sentences, units, dtype=dtype), split_classes(torch.arange(sentences) < 100))
    launch_shared(torch.zeros(3000, 64), Concepts([(torch.arange(3000), torch.arange(3000) < 100)] * 20))


@pytest.fixture(scope="module")
def kernels():
    return compile_launches(launches)


def test_no_kernel_spills(kernels):
    names = ("keys_kernel", "score_rows_kernel", "score_sorted_kernel", "score_shared_kernel")
    assert {(k.name, k.architecture) for k in kernels} == {(n, a) for n in names for a in ARCHITECTURES}
    assert [kernel for kernel in kernels if kernel.spilled_bytes] == []


def test_a_warp_sorts_its_row_and_a_thread_walks_it_without_shared_memory(kernels):
    sorts = [
        k for k in kernels if k.name == "score_shared_kernel" or (k.name, k.warps) == ("score_rows_kernel", 1)
    ]
    assert sorts
    assert [kernel for kernel in sorts if kernel.shared_bytes] == []


def test_subnormals_are_not_flushed(kernels):
    """The key of a positive whose response is zero is a subnormal. The interpreter cannot show its loss."""
    for kernel in kernels:
        assert not re.search(r"\b(add|mul|fma|neg|min|max|setp)\S*\.ftz", kernel.ptx), kernel


def test_every_division_is_rounded_as_ieee_754_says(kernels):
    """The interpreter divides exactly whatever a GPU would do."""
    divisions = {k: set(re.findall(r"\b(?:div|rcp)\.\S*f(?:32|64)", k.ptx)) for k in kernels}
    assert all(found <= {"div.rn.f32", "div.rn.f64"} for found in divisions.values()), divisions
    assert all("div.rn.f32" in found for k, found in divisions.items() if k.name != "keys_kernel")
