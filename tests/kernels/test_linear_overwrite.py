import pytest
import torch

from bench import fused_linear
from selfcond_kernels.overwrite import linear_overwrite, linear_overwrite_op
from selfcond_kernels.overwrite.tiles import FP32_TILES, HALF_TILES, choose_tile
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


@pytest.mark.parametrize("tokens", [1, 32, 64, 256, 4096])
@pytest.mark.parametrize("width", [4096, 14336])
def test_llama_shapes_fill_an_h100(tokens, width):
    tile = choose_tile(tokens, width, 2, 132)
    assert -(-tokens // tile.rows) * (width // tile.columns) > 100 and tile.rows <= max(32, tokens)


@needs_cuda
def test_a_graph_follows_new_conditions():
    inputs, tables = layer(256, 512, 4096, torch.bfloat16, "cuda"), conditions(256, 4096, "cuda")
    graph, z = captured(lambda: linear_overwrite(*inputs, *tables))
    for table, new in zip(tables, conditions(256, 4096, seed=1), strict=True):
        table.copy_(new)
    graph.replay()
    assert_same(z, exact(*inputs, *tables))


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
