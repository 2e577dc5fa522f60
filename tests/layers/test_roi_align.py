import pytest
import torch
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes
from hypothesis import given
from hypothesis import strategies as st

from selftrain_det.layers.roi_align import apply_roi_pooler
from support import (
    assert_same_with_gradients,
)


@given(st.integers(0, 2**31), st.sampled_from([0, 2]))
def test_roi_align_matches_upstream(seed, sampling_ratio):
    torch.manual_seed(seed)
    features = [torch.randn(2, 3, 96 // s, 160 // s, requires_grad=True) for s in (4, 8, 16)]
    corners = torch.rand(9, 2) * torch.tensor([170, 100]) - 10
    boxes = torch.cat([corners, corners + 1 + torch.rand(9, 2) ** 2 * 150], dim=1)
    regions = [Boxes(boxes[:7]), Boxes(boxes[7:])]
    pooler = ROIPooler(
        7, (1 / 4, 1 / 8, 1 / 16), sampling_ratio, "ROIAlignV2", canonical_box_size=64
    )
    assert_same_with_gradients(
        apply_roi_pooler(pooler, features, regions), pooler(features, regions), features
    )


def test_roi_coordinates_keep_precision_in_bf16():
    ramp = torch.arange(300.0).sub(256).expand(1, 1, 300, 300).bfloat16()
    pooler = ROIPooler(1, (1 / 4,), 0, "ROIAlignV2")
    pooled = apply_roi_pooler(pooler, [ramp], [Boxes(torch.tensor([[1027.0, 515, 1043, 533]]))])
    assert pooled.item() == pytest.approx(1035 / 4 - 0.5 - 256, abs=0.05)
