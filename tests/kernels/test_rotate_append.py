import pytest
import torch

from selfcond_kernels.attention import PAGE, append, rotate_append
from tests.kernels.backends import assert_same, every_backend, every_dtype, home, int32, non_finite, randn


def exact(x, weight, angles, interleaved):
    """Each pair is a complex number."""
    x, r = x.double(), angles.shape[1]
    if weight is not None:
        x = x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight
    real = torch.arange(r) * (1 + interleaved)
    imaginary = real + (1 if interleaved else r)
    turned = torch.complex(x[..., real], x[..., imaginary]) * (1j * angles[:, None].double()).exp()
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


@non_finite
@every_backend
@every_dtype
@pytest.mark.parametrize(
    ("dim", "value_dim", "r", "interleaved", "normed", "paged"),
    [
        (64, 64, 32, False, False, True),
        (80, 24, 21, True, True, False),
        (7, 300, 3, False, True, True),
        (16, 16, 0, False, True, False),
        (16, 16, 0, False, False, True),
    ],
)
def test_rotates_slices_of_a_merged_output(
    backend, device, dtype, dim, value_dim, r, interleaved, normed, paged
):
    where = home(backend, device)
    merged = randn(
        5, 3, 3 * dim + value_dim + 1, dtype=dtype, device=where
    )  # each head's q, k and v together
    q, k, v, _ = merged.split([dim, dim, value_dim, dim + 1], 2)
    k, v = k[:, :2], v[:, :2]
    keys, values = (randn(2, 3 * PAGE, size, seed=1).to(merged) for size in (dim, value_dim))
    angles, norms = (
        randn(5, r, seed=2, device=where),
        randn(2, dim, seed=3, device=where) if normed else (None, None),
    )
    places = [0, 31, 32, 5, 63]
    lie_at = [64, 95, 0, 69, 31] if paged else places
    expected = [t.clone() for t in (merged, keys, values)]
    expected[0][..., :dim] = exact(q, norms[0], angles, interleaved)
    expected[1][:, lie_at] = exact(k, norms[1], angles, interleaved).transpose(0, 1).to(dtype)
    expected[2][:, lie_at] = v.transpose(0, 1)
    rotate_append(
        *(q, k, v, keys, values, int32(places, where), *((angles.cos(), angles.sin()) if r else ())),
        interleaved=interleaved,
        q_norm=norms[0],
        k_norm=norms[1],
        eps=0.1,
        pages=int32([2, 0], where) if paged else None,
        backend=backend,
    )
    torch.testing.assert_close([merged, keys], expected[:2])
    assert_same(values, expected[2])


def test_bad_input_is_refused():
    q, cache, places, angles = randn(1, 2, 8), randn(2, PAGE, 8), int32([PAGE]), randn(1, 4)
    for options, message in [
        ({"cos": angles}, "cos and sin"),
        ({"cos": randn(1, 5), "sin": randn(1, 5)}, "at most 4"),
        ({"cos": angles, "sin": angles.half()}, "sin must"),
        ({"k_norm": randn(4)}, "k_norm must"),
        ({"pages": int32([0])}, "below 32"),
        ({"pages": int32([0, 1])}, "on pages from 0 to 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            rotate_append(q, q, q, cache, cache, places, **options)
    with pytest.raises(ValueError, match="v must have the shape"):
        append(cache, cache, q, q[..., :4], places)
