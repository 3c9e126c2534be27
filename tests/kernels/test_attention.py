import pytest
import torch

from selfcond_kernels.attention import PAGE, append, attend, tile_tokens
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
    launching,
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


def exact(q, keys, values, starts, ends, scale, softcap=0.0, sinks=None):
    keys, values = (
        t.double().nan_to_num().repeat_interleave(q.shape[1] // len(t), 0) for t in (keys, values)
    )
    scores = torch.einsum("thd,hpd->thp", q.double(), keys) * scale
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    positions = torch.arange(keys.shape[1], device=q.device)
    unseen = (positions < starts[:, None]) | (positions >= ends[:, None])
    scores = scores.masked_fill(unseen[:, None], -torch.inf)
    total = scores.logsumexp(-1) if sinks is None else scores.logsumexp(-1).logaddexp(sinks.double())
    return torch.einsum("thp,hpd->thd", (scores - total[..., None]).exp(), values)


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


def mixed_step(rows, most):
    """Ranges and padded tiles, for rows of (base, tokens so far, new tokens, where a position sees from)."""
    ranges, tiles = [], [(0, 0)]
    for base, past, new, sees_from in rows:
        tiles += [(len(ranges) + done, min(most, new - done)) for done in range(0, new, most)]
        ranges += [(base + max(sees_from(p), 0), base + p + 1) for p in range(past, past + new)]
    return ranges, [*tiles, (-1, 0)]


def scattered(cache, pages):
    """The cache with page i moved to pages[i], among spare pages of NaN."""
    result = cache.new_full((len(cache), int(pages.max()) + 1, PAGE, cache.shape[2]), torch.nan)
    result[:, pages] = cache.unflatten(1, (-1, PAGE))
    return result.flatten(1, 2)


@every_backend
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "value_dim", "dtype", "paged", "softcap", "sinking"),
    [
        (6, 2, 64, 64, torch.float32, True, 0.0, False),
        (1, 1, 21, 70, torch.float32, False, 2.0, True),
        (2, 1, 48, 16, torch.bfloat16, True, 2.0, True),
        (5, 1, 16, 16, torch.float16, False, 0.0, False),
    ],
)
def test_a_mixed_step_in_tiles(
    backend, device, heads, kv_heads, dim, value_dim, dtype, paged, softcap, sinking
):
    """A causal prompt, a decoding row, the rest of a prompt with a window, and one with chunks."""
    where = home(backend, device)
    rows = [(0, 0, 37, lambda p: 0), (41, 40, 1, lambda p: 0), (96, 30, 35, lambda p: p - 4)]
    ranges, tiles = mixed_step(
        [*rows, (170, 3, 14, lambda p: p // 8 * 8)], tile_tokens(heads, kv_heads, where)
    )
    q, keys, _, starts, ends = problem(ranges, heads, kv_heads, dim, 6 * PAGE, dtype, where)
    values = problem(ranges, heads, kv_heads, value_dim, 6 * PAGE, dtype, where)[2]
    sinks = 3 * randn(heads, seed=4, device=where) if sinking else None
    expected = exact(q, keys, values, starts, ends, 0.2, softcap, sinks)
    pages = int32([4, 0, 6, 2, 1, 5], where) if paged else None
    if paged:
        keys, values = scattered(keys, pages), scattered(values, pages)
    buffer = q.new_zeros(len(q), heads, value_dim + 1)
    options = {"pages": pages, "tiles": int32(tiles, where), "sinks": sinks, "out": buffer[..., :-1]}
    result = attend(q, keys, values, starts, ends, 0.2, softcap, **options, backend=backend)
    assert result is options["out"] and not buffer[..., -1].any()
    torch.testing.assert_close(result.double(), expected, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype])


@every_kernel
@pytest.mark.parametrize("tiles", [None, [(0, 2), (2, 1)]])
def test_split_ranges_count_a_sink_once(backend, device, tiles):
    where = home(backend, device)
    q, keys, values, starts, ends = problem([(3, 300), (200, 301), (500, 502)], 2, 1, 16, 512, device=where)
    sinks, pages = torch.tensor([6.0, -torch.inf], device=where), int32([*range(15, -1, -1)], where)
    options = {"pages": pages, "tiles": tiles and int32(tiles, where), "sinks": sinks, "backend": backend}
    result = attend(q, scattered(keys, pages), scattered(values, pages), starts, ends, 0.3, **options)
    torch.testing.assert_close(result, exact(q, keys, values, starts, ends, 0.3, 0.0, sinks).float())


@pytest.mark.parametrize(("heads", "dim"), [(1, 16), (3, 64), (7, 17), (13, 512), (40, 8)])
def test_every_prompt_length_on_the_cpu(heads, dim):
    for length in range(1, 36):
        ranges, tiles = mixed_step([(2, 0, length, lambda p: 0)], tile_tokens(heads, 1, "cpu"))
        arguments = (*problem(ranges, heads, 1, dim, 40), dim**-0.5)
        torch.testing.assert_close(attend(*arguments, tiles=int32(tiles)), exact(*arguments).float())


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
        (problem([(0, 1)], 1, 1, 513, 1), "at most 512"),
        ((q, keys[:, :2], values[:, :2], starts, ends), "keys must be contiguous"),
        ((q, keys, values.half(), starts, ends), "values must be"),
        ((q, keys, values, starts, ends + 1), "start < end <= 4"),
        ((q, keys, values, ends, ends), "start < end <= 4"),
    ]:
        with pytest.raises(ValueError, match=message):
            attend(*arguments, 1.0)
    for options, message in [
        ({"tiles": int32([[0, 2]])}, "within the 1 tokens"),
        ({"tiles": int32([[0, -1]])}, "within the 1 tokens"),
        ({"tiles": int32([[0, 1]])[:0]}, "must cover"),
        ({"pages": int32([0])}, "on pages from"),
        ({"pages": int32([-1])}, "on pages from"),
        ({"pages": int32([])}, "end <= 0"),
        ({"sinks": randn(2)}, "sinks must be"),
        ({"out": q[:, :2]}, "out must have the shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            attend(q, keys, values, starts, ends, 1.0, **options)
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
    """Each padded head size, by token and by tile. A large cache is split."""
    modes = [(torch.bfloat16, 64, 0.0), (torch.float16, 1024, 30.0), (torch.float32, 1024, 0.0)]
    modes += [(torch.bfloat16, 1024, 0.0), (torch.float16, 64, 0.0), (torch.float32, 64, 30.0)]
    shapes = [
        (128, True),
        (256, True),
        (64, True),
        (512, False),
        (80, False),
        (16, False),
        (512, True),
        (32, False),
    ]
    for (dim, tiled), (dtype, capacity, softcap) in variants(shapes, modes):
        q, keys, values, starts, ends = problem([(0, capacity)], 4, 2, dim, capacity, dtype)
        options = {"tiles": int32([[0, 1]]), "pages": starts} if tiled else {}
        with launching():
            attend(
                q,
                keys,
                values,
                starts,
                ends,
                1.0,
                softcap,
                sinks=randn(4) if softcap else None,
                **options,
                backend="triton",
            )


@needs_triton
def test_compiles_without_spills():
    kernels = compile_launches(launches)
    assert {k.name for k in kernels} == {"attend_kernel", "merge_kernel"}
    assert not [k for k in kernels if k.spilled_bytes or k.shared_bytes > 99 * 1024]
    assert all("cp.async" in k.ptx for k in kernels if k.name == "attend_kernel")
