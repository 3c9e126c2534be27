import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from selfcond_kernels import linear as module
from selfcond_kernels.linear import HAS_KERNEL, PackingLinear, cpp, linear, merged_linear, pack
from selfcond_kernels.threads import Tape

needs_kernel = pytest.mark.skipif(not HAS_KERNEL, reason="the C++ kernels are not built")
ROOM = 1 << 30


@pytest.fixture(params=["avx512vnni", "avx512", "avxvnni", "avx2", "portable"], scope="module")
def isa(request):
    if request.param not in pytest.importorskip("selfcond_kernels._linear").builds():
        pytest.skip("this processor lacks the instructions")
    build, before = cpp.build(request.param), torch.get_num_threads()
    torch.set_num_threads(2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpp, "build", lambda: build)
        yield
    torch.set_num_threads(before)


def packed(weight, bias=None, int8=False):
    layer = PackingLinear(weight, bias)
    (layer.packed,) = pack([weight], ROOM, int8)
    return layer


@given(
    rows=st.sampled_from([1, 2, 7, 9, 33, 70, 260]),
    inputs=st.sampled_from([1, 7, 16, 129, 301, 1100]),
    widths=st.lists(st.sampled_from([1, 5, 48, 50, 257]), min_size=1, max_size=3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    transposed=st.booleans(),
)
@torch.inference_mode()
def test_equals_float64_and_keeps_its_bits_packed_or_alone(isa, rows, inputs, widths, dtype, transposed):
    torch.manual_seed(0)
    weights = [(torch.randn(w, inputs) * torch.logspace(-7, 0, inputs)).to(dtype).float() for w in widths]
    weights = [weight.t().contiguous().t() if transposed else weight for weight in weights]
    pairs = [(weight, torch.randn(len(weight)) if i % 2 else None) for i, weight in enumerate(weights)]
    x, live = torch.randn(rows, inputs + 3)[:, :inputs], torch.full((rows, sum(widths) + 2), torch.nan)
    merged_linear(x, [PackingLinear(*pair) for pair in pairs], live[:, 1:-1])
    exact = torch.cat([x.double() @ w.double().t() + (0 if b is None else b) for w, b in pairs], 1)
    torch.testing.assert_close(live[:, 1:-1].double(), exact, rtol=1e-5, atol=1e-4)
    assert live[:, [0, -1]].isnan().all()
    layers = [packed(*pair) for pair in pairs]
    assert all((layer.packed.format == "fp32") == (dtype == torch.float32) for layer in layers)
    assert torch.equal(torch.cat([layer(x) for layer in layers], 1), live[:, 1:-1])
    assert torch.equal(torch.cat([layer(x[-1]) for layer in layers]), live[-1, 1:-1])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("inputs", "width"), [(1, 2), (7, 5), (128, 48), (301, 100)])
@torch.inference_mode()
def test_int8_rounds_standardised_weights_to_a_scale_for_each_group(isa, inputs, width, transposed):
    torch.manual_seed(0)
    weight = (torch.randn(width, inputs) + 3 * torch.randn(inputs)) * torch.logspace(-2, 2, inputs)
    layer = packed(weight.t().contiguous().t() if transposed else weight, int8=True)
    mean = weight.mean(0)
    deviation = (weight - mean).abs().mean(0) + 1e-18
    errors = (layer(torch.eye(inputs)).t() - weight) / deviation
    for error, group in zip(errors.split(128, 1), ((weight - mean) / deviation).split(128, 1), strict=True):
        assert (error.abs() <= group.abs().amax(1, keepdim=True) / 254 + 1e-4).all()


@pytest.mark.parametrize(("rows", "inputs"), [(1, 7), (6, 16), (20, 301), (300, 130), (70, 4200)])
@torch.inference_mode()
def test_int8_is_near_despite_outliers_and_a_row_keeps_its_bits_in_any_batch(isa, rows, inputs):
    torch.manual_seed(0)
    pairs = [
        (torch.randn(width, inputs), torch.randn(width) if width > 5 else None) for width in (100, 5, 48)
    ]
    x = (torch.randn(rows, inputs + 3) * torch.logspace(-3, 6, rows)[:, None])[:, :inputs]
    x[::2, 3] *= 1000
    layers, out = [packed(*pair, int8=True) for pair in pairs], torch.full((rows, 155), torch.nan)
    merged_linear(x, layers, out[:, 1:-1])
    assert out[:, [0, -1]].isnan().all()
    exact = torch.cat([x.double() @ w.double().t() + (0 if b is None else b) for w, b in pairs], 1)
    # Rounding a normal weight to a 127th of about 2.8 deviations gives an error of 0.0064 deviations.
    assert ((out[:, 1:-1] - exact).square().mean(1).sqrt() < 0.008 * x.norm(dim=1)).all()
    for some in slice(0, 1), slice(-1, None), slice(-11, None):
        assert torch.equal(torch.cat([layer(x[some]) for layer in layers], 1), out[some, 1:-1])


@torch.inference_mode()
def test_int8_keeps_its_precision_beside_a_huge_input_or_a_huge_unit(isa):
    torch.manual_seed(0)
    weight, x = torch.randn(768, 256), torch.randn(8, 256)
    weight[:, 5], x[:, 5], weight[0] = 2 + weight[:, 5] / 300, 300, 100 * weight[0]
    weight[0, 5] = 2
    errors = packed(weight, int8=True)(x) - x @ weight.t()
    assert errors[:, 1:].std() < 0.008 * 256**0.5  # as if x had no huge input


@torch.inference_mode()
def test_int8_sums_do_not_overflow_and_zeros_stay_zero(isa):
    weight = torch.tensor([[1.0], [-1.0]]).repeat(1, 512)
    x = torch.tensor([[1e30], [-3.0], [0.0]]).repeat(1, 512)
    torch.testing.assert_close(packed(weight, int8=True)(x), x @ weight.t(), rtol=1e-5, atol=0)
    assert not packed(0 * weight, int8=True)(x).any()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("place", [0, 140, 149])
@torch.inference_mode()
def test_int8_loses_no_value_that_is_not_finite(isa, value, place):
    torch.manual_seed(0)
    weight, x = torch.randn(50, 150), torch.randn(3, 150)
    layer = packed(weight, int8=True)
    before = layer(x)
    x[1, place] = weight[49, place] = value
    assert not layer(x)[1].isfinite().any() and torch.equal(layer(x)[::2], before[::2])
    assert pack([weight], ROOM, int8=True) == [None]


@needs_kernel
def test_one_value_that_needs_more_bits_keeps_fp32_and_room_is_respected():
    weight = torch.ones(96, 200)
    odd = weight.clone().index_put_((torch.tensor(95), torch.tensor(199)), torch.tensor(1 + 2**-20))
    assert [copy and copy.format for copy in pack([weight, odd, odd], 6 * weight.numel())] == [
        "bf16",
        "fp32",
        None,
    ]


@needs_kernel
def test_a_tape_repeats_launches_on_new_values():
    layer, x, middle, out = PackingLinear(torch.randn(64, 64)), *torch.randn(3, 9, 64)
    with (tape := Tape()).recording():
        merged_linear(x, [layer], middle)
        merged_linear(middle, [layer], out)
    x.normal_()
    tape.replay()
    torch.testing.assert_close(out, x @ layer.weight.t() @ layer.weight.t(), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("has_kernel", {False, HAS_KERNEL})
def test_any_input_shape_and_gradients_with_or_without_the_kernel(has_kernel, monkeypatch):
    monkeypatch.setattr(module, "HAS_KERNEL", has_kernel)
    torch.manual_seed(0)
    weight, bias = torch.randn(512, 256), torch.randn(512)
    for shape in [(), (2, 3), (0,)]:
        x = torch.randn(*shape, 512)[..., ::2]
        with torch.no_grad():
            torch.testing.assert_close(linear(x, weight, bias), x @ weight.t() + bias, rtol=1e-5, atol=1e-4)
    x = torch.randn(9, 256, requires_grad=True)
    packed(weight)(x).sum().backward()
    torch.testing.assert_close(x.grad, weight.sum(0).expand_as(x), rtol=1e-5, atol=1e-4)
