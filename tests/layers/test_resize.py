import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from selftrain_det.layers.resize import resize_axis


@given(st.integers(1, 300), st.integers(1, 90), st.sampled_from(["bilinear", "bicubic"]))
def test_resize_matches_torch(length, new_length, mode):
    images = torch.rand(1, 2, 3, length)
    expected = F.interpolate(images, (3, new_length), mode=mode, antialias=True)
    actual = resize_axis(images, 3, torch.tensor(new_length), mode == "bicubic")
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
