"""Classification and box losses, in float32."""

from typing import Any

import torch
from detectron2.modeling.box_regression import Box2BoxTransform
from fvcore.nn import smooth_l1_loss
from torch import Tensor
from torch.nn import functional as F

from selftrain_det.layers.box_overlap import compute_paired_iou

# Logits per chunk, so that a chunk stays in the CPU cache across the elementwise passes.
_CPU_CHUNK_SIZE = 2**17
_EXCLUDED_LOGIT = -1e4


class _BackgroundFocalLoss(torch.autograd.Function):
    """The focal loss of the logits whose target is 0. The forward pass computes the gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, classes: Tensor, gamma: float) -> Tensor:
        gradient = logits.masked_fill(labels < 0, _EXCLUDED_LOGIT)
        target_logits = gradient.gather(1, classes).masked_fill(labels > 0, _EXCLUDED_LOGIT)
        gradient.scatter_(1, classes, target_logits)
        total = torch.zeros((), dtype=torch.float64, device=logits.device)
        is_chunked = logits.is_cpu and not torch.compiler.is_compiling()
        for chunk in gradient.view(-1).split(_CPU_CHUNK_SIZE) if is_chunked else [gradient]:
            # Below -20 the loss is under 1e-17, and its powers become slow denormal numbers.
            selected_logits = chunk.float().clamp(min=-20)
            prob, cross_entropy = selected_logits.sigmoid(), F.softplus(selected_logits)
            modulation = prob.sqrt().mul_(prob) if gamma == 1.5 else prob.pow(gamma)
            loss = cross_entropy.mul_(modulation)
            total += loss.sum()
            chunk.copy_(loss.mul_(gamma).lerp_(modulation, prob))
        ctx.save_for_backward(gradient)
        return total.float()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.saved_tensors[0] * grad_output, None, None, None


def compute_focal_loss(
    logits: Tensor, labels: Tensor, classes: Tensor, qualities: Tensor, alpha: float, gamma: float
) -> Tensor:
    """Return the summed sigmoid focal loss, without building one-hot targets.

    Args:
        logits: Class logits, (A, C).
        labels: 1 for a positive anchor, 0 for background, and -1 for no loss, (A,).
        classes: Class indices, (A,). Only those of the positives matter.
        qualities: The positives' target scores, (A,); 1 for the standard focal loss.
        alpha: The foreground weight; a negative value disables weighting.
        gamma: The focusing exponent.
    """
    background = _BackgroundFocalLoss.apply(logits, labels[:, None], classes[:, None], gamma)
    target_logits = logits.gather(1, classes[:, None])[:, 0].float()
    cross_entropy = F.binary_cross_entropy_with_logits(target_logits, qualities, reduction="none")
    modulation = (target_logits.sigmoid() - qualities).abs().clamp(min=1e-12) ** gamma
    foreground = (modulation * cross_entropy * (labels > 0)).sum()
    return alpha * foreground + (1 - alpha) * background if alpha >= 0 else foreground + background


def compute_box_loss(
    deltas: Tensor,
    anchors: Tensor,
    boxes: Tensor,
    weights: Tensor,
    transform: Box2BoxTransform,
    loss_type: str,
    beta: float,
) -> Tensor:
    """Return the weighted sum of the box regression losses.

    Args:
        deltas: Predicted deltas, (P, 4).
        anchors: The anchors that `deltas` apply to, (P, 4).
        boxes: Target boxes, (P, 4).
        weights: Loss weights, (P,).
        transform: The box encoding.
        loss_type: "giou"; any other value selects smooth L1.
        beta: The transition point of smooth L1.
    """
    if loss_type == "giou":
        predicted_boxes = transform.apply_deltas(deltas.float(), anchors)
        return compute_giou_loss(predicted_boxes, boxes, weights)
    # Not `transform.get_deltas`, whose assertion makes the host wait for the device.
    sizes, anchor_sizes = (x[:, 2:] - x[:, :2] for x in (boxes, anchors))
    shifts = ((boxes[:, :2] + sizes / 2) - (anchors[:, :2] + anchor_sizes / 2)) / anchor_sizes
    columns = torch.cat([shifts, (sizes / anchor_sizes).log()], dim=1).unbind(1)
    targets = torch.stack([x * n for x, n in zip(columns, transform.weights, strict=True)], dim=1)
    return (weights[:, None] * smooth_l1_loss(deltas.float(), targets, beta)).sum()


def compute_giou_loss(boxes: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return (weights * (1 - compute_paired_iou(boxes, targets, generalized=True))).sum()
