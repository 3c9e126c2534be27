import pytest
import torch

from selfcond_kernels.activation import gelu_tanh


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
