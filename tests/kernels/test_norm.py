import pytest
import torch

from selfcond_kernels.norm import add_norm
from tests.kernels.backends import (
    assert_same,
    every_backend,
    every_dtype,
    every_kernel,
    far_rows,
    home,
    randn,
)


def exact(x, weight, bias, eps, centred):
    x = x.double() - centred * x.double().mean(1, keepdim=True)
    x = x / (x.square().mean(1, keepdim=True) + eps).sqrt()
    return x * (1 if weight is None else weight) + (0 if bias is None else bias)


@every_backend
@every_dtype
@pytest.mark.parametrize(("width", "centred"), [(5, True), (64, False), (203, True), (203, False)])
def test_adds_then_normalises(backend, device, dtype, width, centred):
    buffer = randn(9, 3, width + 1, dtype=dtype, device=home(backend, device)) + 2
    weight, bias = randn(2, width, seed=1, device=buffer.device)
    expected, (x, delta, out) = buffer.clone(), buffer[..., :-1].unbind(1)
    expected[:, 0, :-1] = x.double() + 0.25 * delta.double()
    expected[:, 2, :-1] = exact(expected[:, 0, :-1], weight, bias, 0.1, centred)
    add_norm(x, delta, weight, bias, 0.1, centred, out, 0.25, backend=backend)
    torch.testing.assert_close(buffer, expected)


@every_backend
@every_dtype
def test_each_part_is_optional(backend, device, dtype):
    x, delta = randn(2, 3, 40, dtype=dtype, device=home(backend, device))
    total = x + delta
    add_norm(x, delta, None, None, 0.0, False, None, backend=backend)
    torch.testing.assert_close(x, total)
    add_norm(x, None, None, None, 1e-5, False, x, backend=backend)
    torch.testing.assert_close(x, exact(total, None, None, 1e-5, False).to(dtype))


@every_kernel
def test_a_large_mean_costs_no_precision_in_the_variance(backend, device):
    x = (8 * randn(2, 64, device=home(backend, device))).round() + 8192
    add_norm(x, None, None, None, 0.0, True, out := torch.empty_like(x), backend=backend)
    torch.testing.assert_close(out, exact(x, None, None, 0.0, True).float())


@every_kernel
def test_offsets_past_32_bits(backend, device):
    near = randn(3, 20, dtype=torch.bfloat16, device=home(backend, device))
    far = far_rows(3, 20, near.device).copy_(near)
    for x in (near, far):
        add_norm(x, x, None, None, 0.0, True, x, backend=backend)
    assert_same(far, near)


def test_bad_input_is_refused():
    x = randn(2, 4)
    for delta, weight, out, message in [
        (x[:1], None, x, "delta must"),
        (None, x[0].half(), x, "weight must"),
        (None, None, x.half(), "out must"),
    ]:
        with pytest.raises(ValueError, match=message):
            add_norm(x, delta, weight, None, 0.0, False, out)
