import pytest
import torch

from selfcond_kernels.overwrite import overwrite_, overwrite_op, overwrite_reference
from tests.kernels.aot import compile_launches
from tests.kernels.backends import (
    assert_same,
    captured,
    every_backend,
    every_dtype,
    every_kernel,
    far_rows,
    home,
    int32,
    needs_cuda,
    needs_triton,
    non_finite,
    randn,
)

pytestmark = non_finite


def conditions(tokens, width, device="cpu", seed=0):
    """Spans from empty to full, one of them shared by two slots, and a third of the scales 0."""
    random = torch.Generator().manual_seed(seed)
    chosen = [torch.randperm(width, generator=random)[:n].sort()[0] for n in (3, width // 2, 0, 1, width, 20)]
    ends = torch.tensor([len(units) for units in chosen]).cumsum(0).tolist()
    spans = [*zip([0, *ends[:-1]], ends, strict=True), (0, ends[0])]
    # Few significant bits keep scale * z + shift exact for 16-bit z, whether or not the two are fused.
    scale = torch.randint(-8, 9, (ends[-1],), generator=random) / 4
    scale[::3] = 0
    shift = torch.randint(-64, 64, (ends[-1],), generator=random) / 16
    slots = (torch.arange(tokens) + 2) % (len(spans) + 1) - 1
    return tuple(t.to(device) for t in (slots.int(), int32(spans), torch.cat(chosen).int(), scale, shift))


def by_rows(z, *tables):
    slots, spans, units, scale, shift = (table.cpu() for table in tables)
    result = z.cpu().clone()
    for row, slot in enumerate(slots.tolist()):
        if slot >= 0:
            span = slice(*spans[slot].tolist())
            old = result[row, units[span]].float().masked_fill(scale[span] == 0, 0)
            result[row, units[span]] = (scale[span] * old + shift[span]).to(z.dtype)
    return result


@every_backend
@every_dtype
@pytest.mark.parametrize(("tokens", "width"), [(1, 1), (19, 600), (0, 8)])
def test_matches_a_loop_over_rows(backend, device, dtype, tokens, width):
    buffer = randn(tokens, width + 3, dtype=dtype, device=home(backend, device))
    tables, expected = conditions(tokens, width, buffer.device), buffer.cpu().clone()
    expected[:, 2:-1] = by_rows(buffer[:, 2:-1], *tables)
    overwrite_(buffer[:, 2:-1], *tables, backend=backend)
    (torch.testing.assert_close if dtype == torch.float32 else assert_same)(buffer.cpu(), expected)


@every_kernel
def test_many_rows_with_dense_spans(backend, device):
    z = randn(300, 600, dtype=torch.float16, device=home(backend, device))
    tables = conditions(300, 600, z.device)
    tables[0][16:-16] = -1
    expected = by_rows(z, *tables)
    overwrite_(z, *tables, backend=backend)
    assert_same(z, expected)


@every_backend
@every_dtype
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_zero_scale_is_a_true_overwrite(backend, device, dtype, value):
    z = torch.full((8, 30), value, dtype=dtype, device=home(backend, device))
    tables = conditions(8, 30, z.device)
    expected = by_rows(z, *tables)
    overwrite_(z, *tables, backend=backend)
    assert expected.isfinite().any()
    assert_same(z, expected)


@every_kernel
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounds_as_torch_does(backend, device, dtype):
    # Every 97th value of the type, the ties between neighbours, and what lies just either side of them.
    bits = torch.cat([torch.arange(-(2**15), 2**15 - 1, 97), torch.tensor([0, 0x3FF, 0x7BFF, 0x7F7F])])
    low, high = bits.short().view(dtype).float(), (bits + 1).short().view(dtype).float()
    tie = low / 2 + high / 2
    edges = torch.tensor([65519.99, 65520, -65520, 1e5, 3.4e38, torch.nan])
    shift = torch.cat([low, tie, tie.nextafter(low), tie.nextafter(high), edges]).to(home(backend, device))
    z = shift.new_zeros(1, len(shift), dtype=dtype)
    tables = (int32(values, z.device) for values in ([0], [[0, len(shift)]], range(len(shift))))
    overwrite_(z, *tables, torch.zeros_like(shift), shift, backend=backend)
    assert_same(z[0], shift.to(dtype))


@every_backend
def test_no_entries_change_nothing(backend, device):
    z = randn(2, 5, device=home(backend, device))
    tables = (int32(values, z.device) for values in ([0, -1], [[0, 0]], []))
    overwrite_(z, *tables, z.new_empty(0), z.new_empty(0), backend=backend)
    assert_same(z, randn(2, 5))


@every_kernel
def test_offsets_past_32_bits(backend, device):
    z = far_rows(3, 8, home(backend, device)).copy_(randn(3, 8))
    tables = conditions(3, 8, z.device)
    expected = by_rows(z, *tables)
    overwrite_(z, *tables, backend=backend)
    assert_same(z, expected)


@every_kernel
def test_opcheck(backend, device):
    z = randn(8, 30, device=home(backend, device))
    torch.library.opcheck(overwrite_op, (z, *conditions(8, 30, z.device), backend))


def doubled_and_overwritten(x, *tables):
    z = 2 * x
    overwrite_(z, *tables)
    return z


def test_compiles_once_for_all_conditions(device):
    torch.compiler.reset()
    compiled = torch.compile(doubled_and_overwritten, fullgraph=True, backend="aot_eager")
    x = randn(8, 30, device=device)
    for seed, stance in enumerate(["default", "fail_on_recompile"]):
        tables = conditions(8, 30, device, seed)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(x, *tables).cpu(), by_rows(2 * x, *tables))


@pytest.mark.parametrize("compiled", [False, True])
def test_gradient_is_the_scale(device, compiled):
    run = torch.compile(doubled_and_overwritten, fullgraph=True, backend="aot_eager", disable=not compiled)
    x, tables = randn(8, 30, device=device).requires_grad_(), conditions(8, 30, device)
    z = run(x, *tables)
    z.sum().backward()
    torch.testing.assert_close(z.cpu(), by_rows(2 * x.detach(), *tables))
    assert_same(x.grad, 2 * by_rows(torch.ones(8, 30), *tables[:4], torch.zeros_like(tables[4])))


def test_autograd_notices_a_write_to_a_saved_tensor():
    z, weight = randn(8, 30), randn(8, 30).requires_grad_()
    loss = (z * weight).sum()
    overwrite_(z, *conditions(8, 30))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_reference_leaves_its_input_alone():
    z, tables = randn(8, 30), conditions(8, 30)
    assert_same(overwrite_reference(z, *tables), by_rows(z, *tables))
    assert_same(z, randn(8, 30))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slots": int32([0])}, r"slots must be contiguous torch.int32 \[2\]"),
        ({"slots": torch.tensor([0, 0])}, "slots must be"),
        ({"spans": int32([[0, 9, 1]])[:, ::2]}, "spans must be contiguous"),
        ({"shift": torch.ones(2)}, "shift must be"),
        ({"scale": torch.ones(1).half()}, "scale must be"),
        ({"units": torch.zeros(1, dtype=torch.int32, device="meta")}, "units must be"),
        ({"z": torch.zeros(2, 1, 4)}, "2-D"),
        ({"z": torch.zeros(4, 2).T}, "stride 1"),
        ({"slots": int32([0, 1])}, "out of range"),
        ({"spans": int32([[0, 2]])}, "out of range"),
        ({"units": int32([4])}, "out of range"),
    ],
)
def test_bad_input_is_refused(change, message):
    good = {"z": torch.zeros(2, 4), "slots": int32([0, 0]), "spans": int32([[0, 1]]), "units": int32([3])}
    with pytest.raises(ValueError, match=message):
        overwrite_(**{**good, "scale": torch.ones(1), "shift": torch.ones(1), **change})


@needs_cuda
def test_a_graph_follows_new_conditions():
    x, tables = randn(8, 30, device="cuda"), conditions(8, 30, "cuda")
    graph, z = captured(lambda: doubled_and_overwritten(x, *tables))
    for table, new in zip(tables, conditions(8, 30, seed=1), strict=True):
        table.copy_(new)
    graph.replay()
    torch.testing.assert_close(z.cpu(), by_rows(2 * x, *tables))


def launches():
    from selfcond_kernels.overwrite import gpu

    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        gpu.overwrite_(torch.empty(8, 4096, dtype=dtype), *conditions(8, 4096))


@needs_triton
def test_compiles_without_spills():
    kernels = compile_launches(launches)
    assert len(kernels) == 6 and not [k for k in kernels if k.spilled_bytes]
