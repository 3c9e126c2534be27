import pytest
import torch

from selfcond_kernels.activation import KINDS, activate, gelu_tanh
from tests.kernels.backends import every_backend, every_dtype, home, non_finite, randn


def exact(x):
    return torch.nn.functional.gelu(x.double(), approximate="tanh")


@pytest.mark.parametrize("count", [0, 1, 17, 16384, 100_003])
@pytest.mark.parametrize("spread", [1e-4, 1, 30])
@torch.inference_mode()
def test_equals_float64(count, spread):
    x = torch.randn(count, generator=torch.Generator().manual_seed(count)) * spread
    torch.testing.assert_close(gelu_tanh(x).double(), exact(x), rtol=1e-6, atol=1e-7 * min(spread, 1))


@torch.inference_mode()
def test_extremes_behave_as_in_torch():
    x = torch.tensor([0.0, -0.0, 1e30, -1e30, 3e38, torch.inf, -torch.inf, torch.nan] * 9)
    torch.testing.assert_close(gelu_tanh(x), exact(x).float(), equal_nan=True)


@torch.inference_mode()
def test_a_value_does_not_depend_on_its_place():
    """Sentences that begin alike must tie, whether a vector loop or its remainder computes them."""
    x = torch.randn(301, generator=torch.Generator().manual_seed(0)) * 3
    assert gelu_tanh(x).equal(torch.cat([gelu_tanh(part) for part in x.split(3)]))


def test_other_inputs_go_to_torch():
    x = torch.randn(5, 7, generator=torch.Generator().manual_seed(0))
    with torch.inference_mode():
        for other in (x.t(), x.bfloat16(), x.double()):
            assert gelu_tanh(other).equal(torch.nn.functional.gelu(other, approximate="tanh"))
    assert torch.autograd.gradcheck(gelu_tanh, x.double().requires_grad_())
    assert gelu_tanh(x.requires_grad_()).requires_grad


FORMULAS = {
    "silu": lambda x: x / (1 + (-x).exp()),
    "gelu_tanh": exact,
    "gelu": lambda x: x * torch.erfc(-x / 2**0.5) / 2,
    "relu": lambda x: x.clamp(min=0),
    "relu2": lambda x: x.clamp(min=0) ** 2,
}
every_kind = pytest.mark.parametrize("kind", KINDS)


@non_finite
@every_backend
@every_dtype
@every_kind
def test_gates_a_merged_output_in_place(backend, device, dtype, kind):
    merged = 3 * randn(7, 2 * 1201 + 1, dtype=dtype, device=home(backend, device))
    expected, z, up = merged.clone(), merged[:, :1201], merged[:, 1201:-1]
    expected[:, :1201] = FORMULAS[kind](z.double()) * up.double()
    activate(z, kind, z, up, backend=backend)
    torch.testing.assert_close(merged, expected)


@every_kind
def test_is_accurate_to_fp32_rounding(kind):
    z = torch.linspace(-20, 20, 100_001)[None]
    activate(z, kind, out := torch.empty_like(z))
    assert ((out - FORMULAS[kind](z.double())).abs() <= 2**-22 * z.abs().maximum(out)).all()


@non_finite
@every_backend
@every_kind
def test_nan_and_large_values_pass_through(backend, device, kind):
    z = torch.tensor([[0.0, torch.nan, 1e15, -1e15, 200, -200]], device=home(backend, device))
    activate(z, kind, out := torch.empty_like(z), backend=backend)
    torch.testing.assert_close(out, FORMULAS[kind](z.double()).float(), equal_nan=True)


def test_bad_input_is_refused():
    z = randn(2, 4)
    for arguments, message in [
        (("tanh", z), "unknown activation"),
        (("relu", z[:1]), "out must"),
        (("relu", z, z.half()), "up must"),
    ]:
        with pytest.raises(ValueError, match=message):
            activate(z, *arguments)
