import pytest
import torch

from selfcond_kernels.linear import PackingLinear, linear


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("inputs", "width"), [(7, 5), (256, 512), (301, 257)])
@torch.inference_mode()
def test_equals_float64_before_and_after_packing(inputs, width, biased, transposed):
    torch.manual_seed(0)
    weight = torch.randn(inputs, width).t() if transposed else torch.randn(width, inputs)
    bias = torch.randn(width) if biased else None
    layer = PackingLinear(weight, bias)
    for shape in [(1,), (2, 3), (0,), (6200,), (1,), (2, 3), (0,), (33,)]:
        x = torch.randn(*shape, 2 * inputs)[..., ::2]
        exact = x.double() @ weight.double().t() + (bias if biased else 0)
        for z in (layer(x), linear(x, weight, bias)):
            torch.testing.assert_close(z.double(), exact, rtol=1e-5, atol=1e-4)


def test_gradients_still_flow_after_packing():
    torch.manual_seed(0)
    weight, x = torch.randn(512, 256), torch.randn(1100, 256, requires_grad=True)
    layer = PackingLinear(weight, expected_calls=100)
    with torch.no_grad():
        layer(x)
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad, weight.sum(0).expand_as(x), rtol=1e-5, atol=1e-4)
