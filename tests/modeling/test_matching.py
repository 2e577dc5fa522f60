import torch
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.sampling import subsample_labels
from detectron2.structures import pairwise_iou
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from selftrain_det.modeling.matching import Matches, match_candidates, sample_matches
from selftrain_det.structures.batches import collate_samples
from support import generate_sample


@given(st.integers(0, 2**31), st.lists(st.integers(0, 5), min_size=1), st.sampled_from([400, 9000]))
def test_anchor_matching_matches_upstream(seed, box_counts, anchor_count):
    samples = [generate_sample(seed + n, box_count=count) for n, count in enumerate(box_counts)]
    anchors = generate_sample(1, box_count=anchor_count)["instances"].gt_boxes
    matcher = Matcher([0.4, 0.5], [0, -1, 1], allow_low_quality_matches=True)
    actual = match_candidates(anchors.tensor[None], collate_samples(samples), matcher)
    for sample, labels, indices in zip(samples, actual.labels, actual.box_indices, strict=True):
        box_indices, match_labels = matcher(pairwise_iou(sample["instances"].gt_boxes, anchors))
        assert torch.equal(labels, match_labels)
        assert torch.equal(indices[labels == 1], box_indices[labels == 1])


def test_anchors_in_crowd_regions_are_ignored():
    sample = generate_sample(0, box_count=0)
    samples = [sample, sample | {"ignore_boxes": torch.tensor([[0.0, 0, 100, 100]])}]
    anchors = torch.tensor([[[10.0, 10, 30, 30], [0, 0, 100, 100], [95, 95, 130, 130]]])
    matches = match_candidates(anchors, collate_samples(samples), Matcher([0.5], [0, 1]))
    assert matches.labels.tolist() == [[0, 0, 0], [-1, -1, 0]]


@given(st.lists(st.sampled_from([-1, 0, 1]), min_size=1, max_size=40), st.integers(0, 2**31))
def test_sample_has_the_counts_of_upstream(values, seed):
    labels = torch.tensor([values])
    sampled = sample_matches(Matches(labels, labels), torch.tensor([seed]), 16, 0.25)
    expected = subsample_labels(labels[0], 16, 0.25, bg_label=0)
    assert [(sampled.labels == n).sum() for n in (1, 0)] == list(map(len, expected))
    is_valid = sampled.labels >= 0
    assert torch.equal(labels.gather(1, sampled.indices)[is_valid], sampled.labels[is_valid])
    assert len(sampled.indices.unique()) == sampled.indices.numel()


def test_sample_is_uniform_over_seeds():
    labels = torch.zeros(4000, 50, dtype=torch.int8)
    indices = sample_matches(Matches(labels, labels), torch.arange(4000), 10, 0).indices
    assert chisquare(indices.flatten().bincount()).pvalue > 0.001
