import pytest
import torch

from selfcond_kernels.overwrite import overwrite_merged_, overwrite_merged_op
from tests.kernels.backends import every_backend, every_dtype, home, int32, needs_triton, non_finite, randn
from tests.kernels.test_overwrite import by_rows, conditions

pytestmark = non_finite
WIDTH = 600  # of each site
PARTS = [(1, 0, WIDTH, 1), (0, 37, 290, 610), (0, 590, 10, 900), (2, 0, 21, 910), (2, 5, 0, 0)]


def bank(device="cpu"):
    """Three sites that give the same spans, from empty to full, to different slots."""
    slots, spans, *entries = conditions(8, WIDTH, device)
    return slots, torch.stack([spans.roll(site, 0) for site in range(3)]), int32(PARTS, device), *entries


def by_parts(z, slots, spans, parts, *entries):
    result = z.cpu().clone()
    for site, first, count, column in parts.tolist():
        whole = result.new_zeros(len(z), WIDTH)
        whole[:, first : first + count] = result[:, column : column + count]
        result[:, column : column + count] = by_rows(whole, slots, spans[site], *entries)[
            :, first : first + count
        ]
    return result


@every_backend
@every_dtype
def test_equals_each_site_alone(backend, device, dtype):
    z = randn(8, 950, dtype=dtype, device=home(backend, device))[:, 3:-3]
    z[:, ::7] = torch.inf
    tables = bank(z.device)
    expected = by_parts(z, *tables)
    overwrite_merged_(z, *tables, backend=backend)
    torch.testing.assert_close(z.cpu(), expected, equal_nan=True)


def test_compiles_as_a_custom_op(device):
    def doubled_and_overwritten(x, *tables):
        overwrite_merged_(z := 2 * x, *tables)
        return z

    x, tables = randn(8, 940, device=device), bank(device)
    torch.library.opcheck(overwrite_merged_op, (x.clone(), *tables, None))
    compiled = torch.compile(doubled_and_overwritten, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, *tables).cpu(), by_parts(2 * x, *tables))


OUTSIDE = [(3, 0, 4, 0), (-1, 0, 4, 0), (0, 0, 4, -4), (0, 0, 4, 8)]


@pytest.mark.parametrize("part", OUTSIDE)
def test_a_part_out_of_range_is_refused(part):
    slots, spans, _, *entries = bank()
    with pytest.raises(ValueError, match="parts must lie within"):
        overwrite_merged_(randn(8, 8), slots, spans, int32([part]), *entries)


@needs_triton
def test_triton_skips_a_part_out_of_range(device):
    (slots, spans, _, *entries), buffer = bank(device), torch.zeros(8, 16, device=device)
    overwrite_merged_(buffer[:, 4:12], slots, spans, int32(OUTSIDE, device), *entries, backend="triton")
    assert not buffer.any()
