import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from selftrain_det.layers import sparse_conv
from support import assert_same_with_gradients


@given(st.integers(0, 40), st.integers(1, 3), st.integers(0, 2**31))
def test_sparse_convolution_matches_dense(row_count, depth, seed):
    torch.manual_seed(seed)
    layers = [layer for _ in range(depth) for layer in (nn.Conv2d(4, 4, 3, padding=1), nn.ReLU())]
    layers.append(nn.Conv2d(4, 2, 1))
    features = [torch.randn(2, 4, *size, requires_grad=True) for size in ((24, 17), (5, 3), (1, 1))]
    expected = sparse_conv.flatten_feature_maps(
        [nn.Sequential(*layers)(level) for level in features]
    )
    rows = torch.cat(
        [
            torch.randint(len(expected), (row_count,)),
            torch.tensor([len(expected) - 1] * (row_count > 0)).long(),
        ]
    )
    assert row_count > 5 or sparse_conv._plan_gathers(layers, features, rows)
    actual = sparse_conv.compute_sparse_outputs(layers, features, rows)
    assert_same_with_gradients(actual, expected[rows], [*features, layers[0].weight])
