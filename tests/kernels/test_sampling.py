import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from selfcond_kernels.sampling import sample
from selfcond_kernels.sampling.reference import gumbel_noise
from tests.kernels.aot import compile_launches
from tests.kernels.backends import (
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
SETTINGS = [(1.0, 0, 1.0), (0.7, 10, 1.0), (1.5, 0, 0.8), (2.0, 20, 0.6), (3.0, 300, 0.3), (1.0, 1, 1.0)]


def settings_for(logits, temperature=1.0, top_k=0, top_p=1.0, seeds=None, steps=0):
    values = (temperature, top_k, top_p, range(len(logits)) if seeds is None else seeds, steps)
    dtypes = (torch.float32, torch.int32, torch.float32, torch.int64, torch.int32)
    return [
        torch.tensor(value, dtype=dtype, device=logits.device).expand(len(logits)).contiguous()
        for value, dtype in zip(values, dtypes, strict=True)
    ]


def draw(logits, *settings, backend=None, **named):
    return sample(logits, *settings_for(logits, *settings, **named), backend=backend).cpu()


def warped(logits, temperature, top_k, top_p):
    """transformers' scores. Its sort is made to rank equal logits by lowest index, as ours does."""
    scores = TemperatureLogitsWarper(temperature)(None, logits.cpu().double())
    if top_k:
        scores = TopKLogitsWarper(top_k)(None, scores)
    ranked, tokens = scores.sort(descending=True, stable=True)
    kept = TopPLogitsWarper(top_p)(None, ranked).sort(descending=True)[0] if top_p < 1 else ranked
    return scores.scatter(1, tokens, kept)


def assert_distributed(tokens, probabilities):
    """A chi-squared test at five standard deviations."""
    counts, expected = tokens.bincount(minlength=len(probabilities)), probabilities * len(tokens)
    possible = probabilities > 0
    assert counts[~possible].sum() == 0
    freedom = possible.sum() - 1
    assert ((counts - expected) ** 2 / expected)[possible].sum() <= freedom + 5 * (2 * freedom) ** 0.5 + 1e-9


@pytest.mark.parametrize("backend", ["numba", "reference"])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_distribution_is_that_of_transformers(backend, settings):
    logits = randn(1, 40)
    tokens = draw(logits.expand(20000, -1), *settings, backend=backend)
    assert_distributed(tokens, warped(logits, *settings).softmax(1)[0])


@every_backend
def test_min_p_acts_last_as_in_transformers(backend, device):
    cases = [(settings, least) for settings in SETTINGS[:4] for least in (0.0, 0.05, 0.5, 1.0)]
    logits = (2 * randn(len(cases), 300)).to(home(backend, device))
    tables = settings_for(logits, *zip(*(settings for settings, _ in cases), strict=True))
    min_p = torch.tensor([least for _, least in cases], device=logits.device)
    kept = [
        MinPLogitsWarper(p)(None, warped(row[None], *s)) for row, (s, p) in zip(logits, cases, strict=True)
    ]
    expected = (torch.cat(kept) + gumbel_noise(tables[3].cpu(), tables[4].cpu(), 300)).argmax(1)
    assert sample(logits, *tables, min_p=min_p, backend=backend).tolist() == expected.tolist()
    assert sample(logits, *tables, backend=backend).tolist() != expected.tolist()


@every_backend
@every_dtype
@pytest.mark.parametrize("vocab", [1, 37, 9001])
def test_draws_the_noisy_maximum_of_the_warped_scores(backend, device, dtype, vocab):
    settings = [*SETTINGS, (9.0, 5000, 0.9)]
    logits = (2 * randn(len(settings), vocab + 1)).to(home(backend, device), dtype)[:, 1:]
    seeds, steps = [-(2**63), 2**63 - 1, -1, 0, 1, 2, 2**32], [0, 1, 2, 2**31 - 1, 4, -5, 6]
    scores = torch.cat([warped(row[None], *setting) for row, setting in zip(logits, settings, strict=True)])
    expected = (scores + gumbel_noise(torch.tensor(seeds), int32(steps), vocab)).argmax(1)
    assert torch.equal(draw(logits, *zip(*settings, strict=True), seeds, steps, backend=backend), expected)


@given(
    vocab=st.integers(1, 3000),
    top_k=st.integers(0, 12) | st.integers(0, 3100),
    top_p=st.sampled_from([1.0, 0.937, 0.411, 0.013]),
    levels=st.sampled_from([1, 16, 2**20]),
)
def test_cpu_kernel_matches_the_reference_with_ties(vocab, top_k, top_p, levels):
    logits = (randn(16, vocab, seed=vocab) * levels).round() / levels
    logits[:, 1::7] = -torch.inf
    assert torch.equal(draw(logits, 4.0, top_k, top_p), draw(logits, 4.0, top_k, top_p, backend="reference"))


@every_kernel
@pytest.mark.parametrize("top_k", [2, 3, 9])
def test_top_k_is_exact_when_the_best_share_a_lane_or_block(backend, device, top_k):
    # So hot that the noise alone decides. The luckiest token ranks k-th in one row, and next in the other.
    vocab = 3 * 4096
    noise = gumbel_noise(torch.tensor([0]), int32([0]), vocab)[0]
    lucky = int(noise.argmax())
    rivals = [(lucky + offset) % vocab for offset in (4096, 8192, 1, 4097, 8193, 2, 4098, 8194, 3)]
    logits = randn(1, vocab).repeat(2, 1)
    logits[:, rivals] = 30 - torch.arange(9.0)
    logits[:, lucky] = torch.tensor([31.5, 30.5]) - top_k
    tokens = draw(logits.to(home(backend, device)), 1e9, top_k, seeds=0, backend=backend)
    assert tokens.tolist() == [lucky, rivals[noise[rivals[:top_k]].argmax()]]


@every_backend
def test_greedy_takes_the_lowest_index(backend, device):
    logits = torch.full((4, 9000), -1.0, device=home(backend, device))
    logits[0, [8999, 4100, 4099, 8195]] = 5
    logits[1, 3], logits[1, 700] = -0.0, 0.0
    logits[2, 8999] = 0
    assert draw(logits, 0.0, backend=backend).tolist() == [4099, 3, 8999, 0]
    assert draw(logits, 1.0, 0, 0.0, backend=backend).tolist() == [4099, 3, 8999, 0]


@every_backend
def test_extreme_temperatures(backend, device):
    logits = (1e4 * randn(4, 50)).to(home(backend, device))
    assert torch.equal(draw(logits, [1e-6, 1e-30, 1e-38, 1e-44], backend=backend), logits.argmax(1).cpu())
    logits[:, :48] = -torch.inf
    assert (draw(logits, [1e30, torch.inf] * 2, [0, 0, 5, 5], backend=backend) >= 48).all()


@every_backend
@every_dtype
@pytest.mark.parametrize("settings", [(0.0, 0, 1.0), (1.0, 0, 1.0), (1.0, 5, 0.9)], ids=str)
def test_broken_rows_give_minus_one(backend, device, dtype, settings):
    logits = randn(5, 300, dtype=dtype, device=home(backend, device))
    logits[0, 299], logits[1, 0], logits[2, 17], logits[3:] = torch.nan, -torch.nan, torch.inf, -torch.inf
    logits[4, 258] = -60000
    assert draw(logits, *settings, backend=backend).tolist() == [-1, -1, -1, -1, 258]


def test_a_row_depends_on_its_own_inputs_and_hardly_on_rounding():
    logits = 3 * randn(200, 2000)
    tokens = draw(logits, 1.0, 50, 0.9)
    assert torch.equal(draw(logits[90:93].flip(0), 1.0, 50, 0.9, [92, 91, 90]), tokens[90:93].flip(0))
    assert torch.equal(draw(logits + 1e-5 * randn(200, 2000, seed=1), 1.0, 50, 0.9), tokens)


@pytest.mark.parametrize(("seed_gap", "step_gap"), [(1, 0), (0, 1), (1, -1), (2**32, 0)])
def test_neighbouring_seeds_and_steps_are_independent(seed_gap, step_gap):
    logits, seeds, steps = torch.zeros(20000, 8), torch.arange(20000) // 100, torch.arange(20000) % 100 + 1
    first = draw(logits, seeds=seeds.tolist(), steps=steps.tolist())
    second = draw(logits, seeds=(seeds + seed_gap).tolist(), steps=(steps + step_gap).tolist())
    assert_distributed(8 * first + second, torch.full((64,), 1 / 64))


def test_the_tail_of_a_large_vocabulary_gets_its_share():
    logits = torch.zeros(1, 2**18)
    logits[0, 0] = torch.tensor(4.0 * (2**18 - 1)).log()
    assert_distributed((draw(logits.expand(2000, -1)) > 0).long(), torch.tensor([0.8, 0.2]))
    # With 24 bits of noise the largest values would be a few hundred, each drawn many times.
    largest = gumbel_noise(torch.arange(8), int32([0] * 8), 2**18).flatten().topk(200)[0]
    assert len(largest.unique()) > 195


@every_kernel
def test_offsets_past_32_bits(backend, device):
    logits = far_rows(3, 8, home(backend, device)).copy_(randn(3, 8))
    assert torch.equal(draw(logits, 0.0, backend=backend), logits.argmax(1).cpu())


def test_bad_input_is_refused():
    logits = randn(2, 8)
    with pytest.raises(ValueError, match=r"temperature must be contiguous torch.float32 \[1\]"):
        sample(logits[:1], *settings_for(logits))
    with pytest.raises(ValueError, match="at least one column"):
        draw(logits[:, :0])


@needs_cuda
def test_a_graph_follows_new_steps():
    logits = randn(64, 128256, dtype=torch.bfloat16, device="cuda")
    settings = settings_for(logits, 0.8, [0, 50] * 32, [0.9, 0.9, 1, 1] * 16)
    graph, tokens = captured(lambda: sample(logits, *settings))
    settings[-1] += 1
    graph.replay()
    assert torch.equal(tokens.cpu(), sample(logits.cpu(), *(setting.cpu() for setting in settings)))


def launches():
    from selfcond_kernels.sampling import gpu

    for vocab, dtype in variants([128256, 50257], [torch.bfloat16, torch.float32, torch.float16]):
        logits = torch.empty(2, vocab, dtype=dtype)
        *cuts, seeds, steps = settings_for(logits)
        gpu.sample(logits, *cuts, torch.zeros(2), seeds, steps, torch.empty(2, dtype=torch.int64))


@needs_triton
def test_compiles_without_spills():
    kernels = compile_launches(launches)
    assert len(kernels) >= 4 and not [k for k in kernels if k.spilled_bytes]
