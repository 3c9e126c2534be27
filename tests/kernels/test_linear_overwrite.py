import os
import re

import pytest
import torch

from bench import fused_linear
from selfcond_kernels.overwrite import linear_overwrite, linear_overwrite_op
from selfcond_kernels.overwrite.tiles import FP32_TILES, HALF_TILES, TMA_TILES, choose_tile, tiles_for
from tests.kernels.aot import compile_launches
from tests.kernels.backends import (
    assert_same,
    captured,
    every_backend,
    every_dtype,
    every_kernel,
    far_rows,
    home,
    needs_cuda,
    needs_triton,
    non_finite,
    randn,
    variants,
)
from tests.kernels.test_overwrite import by_rows, conditions

pytestmark = non_finite
TILES = [(torch.bfloat16, tile) for tile in HALF_TILES] + [(torch.float32, tile) for tile in FP32_TILES]


@pytest.fixture(autouse=True)
def cublas_sums_in_fp32():
    matmul = torch.backends.cuda.matmul
    before = matmul.allow_bf16_reduced_precision_reduction
    matmul.allow_bf16_reduced_precision_reduction = False
    yield
    matmul.allow_bf16_reduced_precision_reduction = before


def layer(tokens, features, width, dtype=torch.float32, device="cpu", conv1d=False):
    """Small integers, whose products sum exactly in any order."""
    shapes = [(tokens, features), (width, features), (width,)]
    x, weight, bias = (randn(*s, seed=i).mul(3).round().to(device, dtype) for i, s in enumerate(shapes))
    return x, weight.T.contiguous().T if conv1d else weight, bias


def exact(x, weight, bias, *tables):
    z = x.double() @ weight.double().T + (0 if bias is None else bias.double())
    return by_rows(z.to(x.dtype), *tables)


@every_backend
@every_dtype
@pytest.mark.parametrize("conv1d", [False, True])
@pytest.mark.parametrize(("tokens", "features", "width"), [(1, 256, 16), (9, 300, 45), (0, 8, 8)])
def test_matches_matmul_then_overwrite(backend, device, dtype, conv1d, tokens, features, width):
    x, weight, bias = layer(tokens, features, width, dtype, home(backend, device), conv1d)
    arguments = (x, weight, bias if conv1d else None, *conditions(tokens, width, x.device))
    assert_same(linear_overwrite(*arguments, backend=backend), exact(*arguments))


@needs_triton
@pytest.mark.parametrize(("dtype", "tile"), TILES, ids=str)
def test_every_tile_with_ragged_edges(device, dtype, tile):
    from selfcond_kernels.overwrite import fused

    tokens, width = tile.rows + 7, tile.columns + 9
    arguments = (*layer(tokens, tile.depth + 16, width, dtype, device), *conditions(tokens, width, device))
    assert_same(fused.linear_overwrite(*arguments, tile), exact(*arguments))


@pytest.fixture
def tma(device):
    from selfcond_kernels.triton_support import is_hopper

    if not is_hopper(device):
        pytest.skip("needs sm_90 or the interpreter")


@needs_triton
@pytest.mark.usefixtures("tma")
@pytest.mark.parametrize("conv1d", [False, True])
@pytest.mark.parametrize("tile", TMA_TILES, ids=str)
def test_every_tma_tile_with_ragged_edges(device, tile, conv1d):
    from selfcond_kernels.overwrite import fused

    tokens, width, dtype = tile.rows + 7, tile.columns + 8, torch.float16 if conv1d else torch.bfloat16
    inputs = layer(tokens, tile.depth + 24, width, dtype, device, conv1d)
    arguments = (*inputs, *conditions(tokens, width, device))
    assert_same(fused.linear_overwrite(*arguments, tile), exact(*arguments))


@needs_triton
@pytest.mark.usefixtures("tma")
@pytest.mark.parametrize(
    ("tile", "splits", "tokens", "width"),
    [(0, 1, 150, 70), (5, 1, 130, 1000), (0, 2, 19, 261), (3, 8, 9, 45)],  # the last has empty splits
)
def test_few_programs_force_each_unit_once_after_the_sum(device, monkeypatch, tile, splits, tokens, width):
    from selfcond_kernels.overwrite import fused, fused_tma

    monkeypatch.setattr(fused_tma, "limits", lambda device: (3, None))
    inputs = layer(tokens, 24 if splits == 1 else 600, width, torch.float16, device)
    arguments = (*inputs, *conditions(tokens, width, device))
    assert_same(
        fused.linear_overwrite(*arguments, TMA_TILES[tile]._replace(splits=splits)), exact(*arguments)
    )


@needs_triton
@pytest.mark.usefixtures("tma")
def test_strides_that_tma_refuses_take_the_general_kernel(device):
    from selfcond_kernels.overwrite.fused import tile_for

    x, weight, bias = layer(8, 64, 16, torch.bfloat16, device)
    narrow = x[:, :32].contiguous()
    cases = [
        (True, narrow, weight[:, 8:40]),
        (True, narrow, weight.view(32, 32)[:, 8:24].T),
        (False, narrow, weight[:, 1:33]),
        (False, narrow, weight[:, ::2]),
        (False, narrow, weight[:1, :32].expand(16, 32)),
        (False, x.view(-1)[1:257].view(8, 32), weight[:, :32]),
        (False, x[:, :12].contiguous(), weight[:, :12]),
    ]
    for expected, rows, matrix in cases:
        arguments = (rows, matrix, bias, *conditions(8, 16, device))
        assert tile_for(rows, matrix).tma == expected
        assert_same(linear_overwrite(*arguments, backend="triton"), exact(*arguments))


@needs_triton
def test_several_bands_of_tiles(device):
    arguments = (*layer(330, 8, 40, device=device), *conditions(330, 40, device))
    assert_same(linear_overwrite(*arguments, backend="triton"), exact(*arguments))


@every_kernel
def test_fp32_is_not_rounded_to_tf32(backend, device):
    x, weight = (randn(n, 64, seed=n, device=home(backend, device)) for n in (8, 30))
    arguments = (x, weight, None, *conditions(8, 30, x.device))
    result = linear_overwrite(*arguments, backend=backend).cpu()
    torch.testing.assert_close(result, exact(*arguments), rtol=1e-5, atol=2e-5)


@every_kernel
def test_overflow_is_overwritten(backend, device):
    x = torch.full((8, 16), 300, dtype=torch.float16, device=home(backend, device))
    arguments = (x, x, None, *conditions(8, 8, x.device))
    expected = exact(*arguments)
    assert expected.isinf().any() and expected.isfinite().any()
    assert_same(linear_overwrite(*arguments, backend=backend), expected)


@needs_triton
@pytest.mark.parametrize("conv1d", [False, True])
def test_offsets_past_32_bits(device, conv1d):
    x, weight, bias = layer(2, 3, 3, torch.bfloat16, device)
    far = far_rows(3, 3, device).copy_(weight)
    arguments = (x, far.T if conv1d else far, bias, *conditions(2, 3, device))
    assert_same(linear_overwrite(*arguments, backend="triton"), exact(*arguments))


@every_kernel
def test_opcheck(backend, device):
    x, weight, bias = layer(8, 16, 30, device=home(backend, device), conv1d=True)
    torch.library.opcheck(linear_overwrite_op, (x, weight, bias, *conditions(8, 30, x.device), backend))


@every_kernel
@pytest.mark.parametrize("compiled", [False, True])
def test_with_and_without_gradients(backend, device, compiled):
    torch.compiler.reset()
    run = torch.compile(linear_overwrite, fullgraph=True, backend="aot_eager", disable=not compiled)
    x, weight, bias = (t.requires_grad_() for t in layer(8, 16, 30, device=home(backend, device)))
    tables = conditions(8, 30, x.device)
    with torch.no_grad():
        expected = exact(x, weight, bias, *tables)
        assert_same(run(x, weight, bias, *tables, backend=backend), expected)
    z = run(x, weight, bias, *tables, backend=backend)
    z.sum().backward()
    slope = by_rows(torch.ones(8, 30), *tables[:4], torch.zeros_like(tables[4]))
    assert_same(z, expected)
    assert_same(x.grad, slope @ weight.cpu())
    assert_same(weight.grad, slope.T @ x.cpu())
    assert_same(bias.grad, slope.sum(0))


@every_kernel
def test_follows_autocast(backend, device):
    x, weight, bias = layer(8, 16, 30, device=home(backend, device))
    tables = conditions(8, 30, x.device)
    with torch.autocast(x.device.type, torch.bfloat16):
        z = linear_overwrite(x, weight, bias, *tables, backend=backend)
    assert_same(z, exact(x.bfloat16(), weight, bias, *tables))


def test_a_layer_that_does_not_fit_is_refused():
    x, weight, bias = layer(8, 16, 30)
    with pytest.raises(ValueError, match=r"weight must be torch.float32 \[out, 16\]"):
        linear_overwrite(x, weight.T, bias, *conditions(8, 30))
    with pytest.raises(ValueError, match="bias must be"):
        linear_overwrite(x, weight, bias[1:], *conditions(8, 30))


@pytest.mark.parametrize("tma", [False, True])
@pytest.mark.parametrize("tokens", [1, 32, 64, 256, 4096])
@pytest.mark.parametrize(("features", "width"), [(4096, 4096), (4096, 14336), (14336, 4096)])
def test_llama_shapes_fill_an_h100(tokens, features, width, tma):
    tile = choose_tile(tokens, width, features, 2, 132, tma)
    assert tile.needed(tokens, width) * tile.splits > 100 and tile.rows <= max(32, tokens)
    assert tile.splits == 1 or tokens < 4096


@pytest.mark.parametrize("features", [64, 4096])
def test_a_graph_follows_new_conditions(request, device, features):
    if device.type != "cuda":
        request.getfixturevalue("pretend_gpu")
    from selfcond_kernels.overwrite import fused, fused_tma

    inputs, tables = layer(8, features, 72, torch.bfloat16, "cuda"), conditions(8, 72, "cuda")
    assert (fused.tile_for(*inputs[:2]).splits > 1) == (features > 64 and fused_tma.takes(*inputs[:2]))
    graph, z = captured(lambda: linear_overwrite(*inputs, *tables))
    for table, new in zip(tables, conditions(8, 72, seed=1), strict=True):
        table.copy_(new)
    graph.replay()
    assert_same(z, exact(*inputs, *tables))


@needs_cuda
@pytest.mark.parametrize(("tokens", "width"), [(1, 1024), (256, 4096), (2000, 14336)])
def test_large_layers_are_right_and_repeat_bit_for_bit(tokens, width):
    x, weight, bias = layer(tokens, 4096, width, torch.bfloat16, "cuda")
    rest = weight, bias, *conditions(tokens, width, "cuda")
    assert_same(linear_overwrite(x, *rest), exact(x, *rest))
    x = torch.randn_like(x)
    assert torch.equal(linear_overwrite(x, *rest), linear_overwrite(x, *rest))


def test_the_benchmark_runs(capsys):
    fused_linear.main(["--device", "cpu"])
    assert "sparse / bare" in capsys.readouterr().out


# Whether it is a Conv1D with a bias, the 16-bit type, and input features.
LAYERS = [
    (False, torch.bfloat16, 1024),
    (True, torch.float16, 1600),
    (False, torch.float16, 1024),
    (True, torch.bfloat16, 1024),
]


SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}


def launches():
    import triton

    from selfcond_kernels.overwrite import fused

    shared_memory = SHARED_MEMORY[triton.runtime.driver.active.get_current_target().arch]
    for (dtype, tile), (conv1d, half, features) in variants(TILES, LAYERS):
        x, weight, bias = layer(8, features, 256, half if dtype.itemsize == 2 else dtype, conv1d=conv1d)
        fitted = tile.fitted(dtype.itemsize, shared_memory)
        fused.linear_overwrite(x, weight, bias if conv1d else None, *conditions(8, 256), fitted)


@needs_triton
def test_every_tile_compiles_without_spills():
    kernels = compile_launches(launches)
    assert len(kernels) >= 2 * len(TILES) and not [k for k in kernels if k.spilled_bytes]
    assert all(k.shared_bytes <= SHARED_MEMORY[k.architecture] and "cp.async" in k.ptx for k in kernels)


def tma_launches():
    from selfcond_kernels.overwrite import fused

    tiles = [tile for tile in tiles_for(2, True) if tile.splits in (1, 4)]
    if os.environ.get("ALL_VARIANTS") != "1":  # each tile once, split or not in turn
        tiles = [tile._replace(splits=1 + 3 * (i % 2)) for i, tile in enumerate(TMA_TILES[::-1])]
    for tile, (conv1d, dtype, features) in variants(tiles, LAYERS):
        x, weight, bias = layer(8, 4 * features, 256, dtype, conv1d=conv1d)
        fused.linear_overwrite(x, weight, bias if conv1d else None, *conditions(8, 256), tile)


def test_every_tma_tile_leaves_shared_memory_for_its_output():
    for rows, columns, depth, _, stages, _, splits in tiles_for(2, True):
        output = rows * columns * (2 if splits == 1 else 4)
        assert stages * (rows + columns) * depth * 2 + output + 1024 <= SHARED_MEMORY[90]


@needs_triton
def test_every_tma_tile_compiles_to_a_pipeline_of_tma_and_wgmma_without_spills():
    kernels = compile_launches(tma_launches, [90])
    assert not [k for k in kernels if k.spilled_bytes or k.shared_bytes > SHARED_MEMORY[90]]
    assert not [k for k in kernels if re.search(r"\s(atom|red)\.", k.ptx)]
    products = [k for k in kernels if k.name == "persistent_kernel"]
    assert len(TMA_TILES) <= len(products) < len(kernels)
    for kernel in products:
        assert "cp.async.bulk.tensor" in kernel.ptx and "wgmma.mma_async" in kernel.ptx, kernel
        assert "mma.sync" not in kernel.ptx and kernel.shared_bytes > 128 * 1024, kernel  # several stages
