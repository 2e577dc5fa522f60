import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import nms

from selftrain_det.layers.nms import apply_nms, apply_tiled_nms, select_top_logits
from selftrain_det.structures.padded_detections import PaddedDetections
from support import generate_sample


@given(
    st.integers(0, 2**30),
    st.lists(st.integers(0, 120), min_size=1, max_size=4),
    st.sampled_from([5, 1000]),
    st.sampled_from([7, 64]),
)
def test_both_kinds_of_nms_match_torchvision(seed, counts, max_count, tile_size):
    torch.manual_seed(seed)
    images = [generate_sample(seed + n, box_count=x)["instances"] for n, x in enumerate(counts)]
    for image in images:
        image.pred_boxes, image.pred_classes = image.gt_boxes, image.gt_classes
        image.scores = torch.randn(len(image))
    candidates = PaddedDetections.from_instances(images)
    tiled = apply_tiled_nms(candidates.keep_top(), 0.3, max_count, tile_size)
    for index, image in enumerate(images):
        separated = image.pred_boxes.tensor.double() + 1000 * image.pred_classes[:, None]
        expected = image[nms(separated, image.scores.double(), 0.3)[:max_count]]
        for result in (tiled, apply_nms(candidates, 0.3, max_count)):
            actual = result.get_instances(index, None)
            assert torch.equal(actual.scores, expected.scores)
            assert torch.equal(actual.pred_boxes.tensor, expected.pred_boxes.tensor)


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 60))
def test_top_logits_match_a_sort(row_count, class_count, max_count):
    logits = torch.randn(2, row_count, class_count)
    rows, classes, values = select_top_logits(logits, max_count)
    assert torch.equal(values, logits.flatten(1).sort(descending=True).values[:, :max_count])
    assert torch.equal(logits[torch.arange(2)[:, None], rows, classes], values)
