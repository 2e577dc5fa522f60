import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

from selftrain_det.layers.box_neighborhoods import iterate_neighborhoods
from selftrain_det.modeling.box_fusion import apply_box_voting
from selftrain_det.structures.padded_detections import PaddedDetections


def generate_boxes(count, extent, max_size, seed):
    generator = torch.Generator().manual_seed(seed)
    top_left = extent * torch.rand(count, 2, generator=generator)
    sizes = max_size * (0.5 + torch.rand(count, 2, generator=generator) / 2)
    return torch.cat([top_left, top_left + sizes], dim=1)


@given(st.integers(0, 900), st.integers(0, 900), st.sampled_from([5, 50, 900]), st.booleans())
def test_blocks_cover_each_overlapping_pair_once(count, other_count, max_size, is_bounded):
    boxes = generate_boxes(count, 500, max_size, 0)
    others = generate_boxes(other_count, 500, max_size, 1)
    visits, row_visits = torch.zeros(count, other_count), torch.zeros(count)
    for rows, nearby in iterate_neighborhoods(boxes, others, 1000 if is_bounded else None):
        visits[rows[:, None], nearby] += 1
        row_visits[rows] += 1
    assert (row_visits == 1).all()
    assert (visits[box_iou(boxes, others) > 0] == 1).all()


def test_compared_pairs_grow_linearly_at_constant_density():
    def count_pairs(count):
        boxes, others = (generate_boxes(n * count, 30 * count**0.5, 20, n) for n in (1, 10))
        return sum(len(a) * len(b) for a, b in iterate_neighborhoods(boxes, others))

    assert count_pairs(16_000) / count_pairs(1000) == pytest.approx(16, rel=0.25)


def test_voting_in_blocks_matches_the_dense_formula():
    boxes, classes = generate_boxes(4000, 300, 40, 0), torch.arange(4000) % 2
    scores = torch.rand(4000, generator=torch.Generator().manual_seed(1))
    candidates = PaddedDetections(boxes[None], scores[None], classes[None])
    is_voter = (box_iou(boxes[:700], boxes) > 0.6) & (classes[:700, None] == classes)
    weights = (is_voter * scores**2).double()
    expected = weights @ boxes.double() / weights.sum(dim=1, keepdim=True)
    voted = apply_box_voting(candidates.gather(torch.arange(700)[None]), candidates, 700).boxes[0]
    torch.testing.assert_close(voted, expected.float(), atol=1e-3, rtol=0)
