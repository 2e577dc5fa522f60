import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from selftrain_det.layers import winograd
from selftrain_det.layers.cpu_kernels import CpuKernels
from selftrain_det.layers.int8_conv import is_int8_supported

requires_int8 = pytest.mark.skipif(not is_int8_supported(), reason="the CPU has no AVX2")


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@given(
    st.tuples(st.integers(1, 3), st.sampled_from([32, 48, 96]), *[st.integers(1, 30)] * 2),
    st.sampled_from([1, 2]),
    st.booleans(),
    st.sampled_from([2**15, 2**22]),
)
def test_convolution_matches_torch_in_float64(shape, stride, has_bias, chunk_size):
    torch.manual_seed(0)
    layer = nn.Conv2d(shape[1], 100, 3, stride, 1, bias=has_bias)
    features, results = torch.randn(shape, requires_grad=True), []
    for dtype in (torch.float32, torch.float64):
        with pytest.MonkeyPatch.context() as patch, CpuKernels():
            patch.setattr(winograd, "_MAX_CHUNK_SIZE", chunk_size)
            output = layer.to(dtype)(features.to(dtype)).mul_(2)
            inputs = [features, *layer.parameters()]
            results.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
    assert max(map(compute_relative_error, *results)) < 2e-5


@requires_int8
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("low, high", [(0, 5), (-300, 20), (-2, -1), (1, 2)])
def test_int8_convolution_is_close_and_independent_of_the_batch(dtype, low, high):
    torch.manual_seed(0)
    layer = nn.Conv2d(96, 128, 3, padding=1).to(dtype).requires_grad_(False)
    features = torch.empty(2, 96, 9, 7).uniform_(low, high).to(dtype)
    features[1] *= 100
    with CpuKernels(use_int8=True):
        actual, single = layer(features), layer(features[:1])
    assert torch.equal(actual[:1], single)
    assert 1e-3 < compute_relative_error(single.float(), layer(features[:1]).float()) < 0.02


@requires_int8
def test_int8_convolution_of_zeros_is_the_bias():
    layer = nn.Conv2d(96, 128, 1).requires_grad_(False)
    with CpuKernels(use_int8=True):
        output = layer(torch.zeros(1, 96, 2, 2))
    torch.testing.assert_close(output[0, :, 0, 0], layer.bias)
