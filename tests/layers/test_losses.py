import pytest
import torch
from fvcore.nn import sigmoid_focal_loss
from torchvision.ops import generalized_box_iou_loss

from selftrain_det.layers.losses import compute_focal_loss, compute_giou_loss
from support import (
    assert_same_with_gradients,
    generate_sample,
)


@pytest.mark.parametrize("gamma", [0, 1.5, 2])
def test_focal_loss_matches_fvcore(gamma):
    logits = (torch.randn(50, 4) * 4).requires_grad_()
    positives, classes, ignored = torch.tensor([3, 9]), torch.tensor([0, 2]), torch.tensor([49])
    targets = torch.zeros(50, 4)
    targets[positives, classes] = 1
    expected = sigmoid_focal_loss(logits[:49], targets[:49], 0.25, gamma, "sum")
    labels, all_classes = torch.zeros(50), torch.randint(4, (50,))
    labels[positives], labels[ignored], all_classes[positives] = 1, -1, classes
    actual = compute_focal_loss(logits, labels, all_classes, torch.ones(50), 0.25, gamma)
    assert_same_with_gradients(actual, expected, [logits])


def test_giou_loss_matches_torchvision():
    boxes, targets = (generate_sample(n, box_count=50)["instances"].gt_boxes.tensor for n in (0, 1))
    weights = torch.rand(50)
    expected = (weights * generalized_box_iou_loss(boxes.requires_grad_(), targets)).sum()
    assert_same_with_gradients(compute_giou_loss(boxes, targets, weights), expected, [boxes])
