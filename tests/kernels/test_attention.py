import pytest
import torch

from selfcond_kernels.attention import append, attend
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
    variants,
)

pytestmark = non_finite
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def problem(ranges, heads, kv_heads, dim, capacity, dtype=torch.float32, device="cpu"):
    """q is a transposed slice, as a fused projection gives it, and the unseen cache is NaN."""
    q = randn(heads, len(ranges), 3 * dim, dtype=dtype, device=device)[:, :, dim : 2 * dim].transpose(0, 1)
    keys, values = cache = randn(2, kv_heads, capacity, dim, seed=1, dtype=dtype, device=device)
    unseen = [p for p in range(capacity) if not any(start <= p < end for start, end in ranges)]
    cache[:, :, unseen] = torch.nan
    return q, keys, values, *int32(ranges, device).T.contiguous()


def exact(q, keys, values, starts, ends, scale, softcap=0.0):
    keys, values = (
        t.double().nan_to_num().repeat_interleave(q.shape[1] // len(t), 0) for t in (keys, values)
    )
    scores = torch.einsum("thd,hpd->thp", q.double(), keys) * scale
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    positions = torch.arange(keys.shape[1], device=q.device)
    unseen = (positions < starts[:, None]) | (positions >= ends[:, None])
    return torch.einsum("thp,hpd->thd", scores.masked_fill(unseen[:, None], -torch.inf).softmax(-1), values)


def check(*arguments, backend):
    result, tolerance = attend(*arguments, backend=backend), TOLERANCE[arguments[0].dtype]
    assert result.dtype == arguments[0].dtype and result.is_contiguous()
    torch.testing.assert_close(result.double(), exact(*arguments), rtol=tolerance, atol=tolerance)


@every_backend
@every_dtype
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(2, 2, 64), (6, 2, 80), (19, 1, 5), (2, 1, 256)])
def test_matches_dense_attention(backend, device, dtype, heads, kv_heads, dim):
    ranges = [(3, 4), (5, 69), (5, 70), (72, 78)]
    check(
        *problem(ranges, heads, kv_heads, dim, 80, dtype, home(backend, device)), dim**-0.5, backend=backend
    )


@every_kernel
@every_dtype
def test_long_and_short_ranges_in_a_large_cache(backend, device, dtype):
    check(*problem([(1, 700), (790, 793)], 4, 2, 16, 800, dtype, home(backend, device)), 0.5, backend=backend)


def test_every_length_on_the_cpu():
    for length in range(1, 135):
        check(*problem([(1, 1 + length)] * 4, 4, 2, 40, 136), 0.3, backend="numba")


@every_backend
@pytest.mark.parametrize(("scale", "softcap"), [(1.0, 2.0), (50.0, 2.0), (1024.0, 0.0)])
def test_softcap_and_large_scores(backend, device, scale, softcap):
    q, keys, *rest = problem([(0, 70), (60, 130)], 2, 1, 16, 130, device=home(backend, device))
    check(q.round(), keys.round(), *rest, scale, softcap, backend=backend)


@every_backend
def test_nan_within_the_range_reaches_that_token_alone(backend, device):
    q, keys, *rest = problem([(0, 9), (9, 20)], 2, 1, 16, 600, device=home(backend, device))
    keys[0, 4, 2] = torch.nan
    result = attend(q, keys, *rest, 1.0, backend=backend)
    assert result[0].isnan().all() and result[1].isfinite().all()


@every_backend
@every_dtype
@pytest.mark.parametrize(("kv_heads", "dim"), [(1, 5), (9, 128)])
def test_append_writes_its_places_only(backend, device, dtype, kv_heads, dim):
    cache = randn(2, kv_heads, 9, dim, dtype=dtype, device=home(backend, device))
    k = randn(kv_heads, 3, dim, seed=1).to(cache).transpose(0, 1)
    v = randn(3, kv_heads, 2 * dim, seed=2).to(cache)[:, :, dim:]
    expected, places = cache.clone(), [8, 0, 4]
    for token, place in enumerate(places):
        expected[0, :, place], expected[1, :, place] = k[token], v[token]
    append(*cache, k, v, int32(places, cache.device), backend=backend)
    assert_same(cache, expected)


@every_kernel
def test_offsets_past_32_bits(backend, device):
    where, capacity = home(backend, device), 2**26 + 1
    q = far_rows(3, 48, where).copy_(randn(3, 48)).unflatten(1, (3, 16))
    cache = torch.empty(3, capacity, 16, dtype=q.dtype, device=where)
    places = int32([capacity - 1, 7, 0], where)
    append(cache, cache, q, q, places, backend=backend)
    assert_same(cache[2, -1], q[0, 2])
    assert_same(attend(q[:1], cache, cache, places[:1], places[:1] + 1, 1.0, backend=backend), q[:1])


def test_bad_input_is_refused():
    q, keys, values, starts, ends = problem([(0, 4)], 4, 2, 8, 4)
    for arguments, message in [
        ((q[:, :3], keys, values, starts, ends), "multiple of the kv heads"),
        ((q[..., :4], keys, values, starts, ends), "head sizes"),
        (problem([(0, 1)], 1, 1, 257, 1), "at most 256"),
        ((q, keys[:, :2], values[:, :2], starts, ends), "keys must be contiguous"),
        ((q, keys, values.half(), starts, ends), "values must be"),
        ((q, keys, values, starts, ends + 1), "start < end <= 4"),
        ((q, keys, values, ends, ends), "start < end <= 4"),
    ]:
        with pytest.raises(ValueError, match=message):
            attend(*arguments, 1.0)
    with pytest.raises(ValueError, match="below 4"):
        append(keys, values, q[:, :2], q[:, :2], ends)
    with pytest.raises(ValueError, match=r"must be \[tokens, 2, 8\]"):
        append(keys, values, q, q, starts)


@needs_cuda
def test_a_graph_follows_new_lengths():
    q, keys, values, starts, ends = problem([(0, 900), (900, 999)], 32, 8, 128, 999, device="cuda")
    places = ends - 1

    def step():
        append(keys, values, q[:, :8], q[:, 8:16], places)
        return attend(q, keys, values, starts, ends, 0.1)

    graph, result = captured(step)
    ends -= 50
    places -= 50
    graph.replay()
    torch.testing.assert_close(
        result, exact(q, keys, values, starts, ends, 0.1).float(), rtol=1e-4, atol=1e-5
    )


def launches():
    """Each padded head size. A small cache is attended to whole, and a large one is split."""
    from selfcond_kernels.attention import gpu

    modes = [(torch.bfloat16, 64, 0.0), (torch.float16, 1024, 30.0), (torch.float32, 1024, 0.0)]
    modes += [(torch.bfloat16, 1024, 0.0), (torch.float16, 64, 0.0), (torch.float32, 64, 30.0)]
    for dim, (dtype, capacity, softcap) in variants([128, 256, 64, 80, 32, 16], modes):
        q, keys, values, starts, ends = problem([(0, capacity)], 4, 2, dim, capacity, dtype)
        gpu.attend(q, keys, values, starts, ends, 1.0, softcap, q.contiguous())
        gpu.append(keys, values, q[:, :2], q[:, :2], starts)


@needs_triton
def test_compiles_without_spills():
    kernels = compile_launches(launches)
    assert {k.name for k in kernels} == {"attend_kernel", "merge_kernel", "append_kernel"}
    assert not [k for k in kernels if k.spilled_bytes or k.shared_bytes > 99 * 1024]
    assert all("cp.async" in k.ptx for k in kernels if k.name == "attend_kernel")
