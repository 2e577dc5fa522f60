"""Resizing, and the inference of plain Detectron2 models, made traceable."""

from dataclasses import replace
from functools import partial

import torch
from detectron2.modeling import GeneralizedRCNN, RetinaNet
from detectron2.structures import Boxes, Instances
from torch import Tensor

from selftrain_det.config.schema.data import Input
from selftrain_det.layers.nms import select_top_logits
from selftrain_det.layers.resize import resize_axis
from selftrain_det.modeling.detector import Detector
from selftrain_det.structures.padded_detections import MaskedDetections, PaddedDetections


def trace_with_resizing(detector: Detector, image: Tensor, settings: Input) -> PaddedDetections:
    """Detect in a float RGB image of 3 x H x W as `Predictor` does, with boxes in its pixels."""
    size = new_size = torch._shape_as_tensor(image)[1:].double()
    if settings.MIN_SIZE_TEST:
        scales = settings.MIN_SIZE_TEST / size.min(), settings.MAX_SIZE_TEST / size.max()
        new_size = (
            (size * (settings.TILE_SCALE or torch.minimum(*scales)) + 0.5).long().clamp(min=1)
        )
        # Like Pillow: first the width and then the height, rounding after each.
        for axis in (1, 0):
            image = (resize_axis(image[None], 2 + axis, new_size[axis])[0] + 0.5001).floor()
    detections = detector.trace(image if settings.FORMAT == "RGB" else image.flip(0))
    scale = (size / new_size).flip(0).repeat(2).float()
    return replace(detections, boxes=detections.boxes * scale).clip(size[None]).drop_small()


def trace_upstream_model(model: RetinaNet | GeneralizedRCNN, image: Tensor) -> PaddedDetections:
    """Detect in one float image of 3 x H x W."""
    if isinstance(model, GeneralizedRCNN):
        instances = model.inference([{"image": image}], do_postprocess=False)
        if instances[0].has("pred_masks"):
            return MaskedDetections.from_upstream(instances)
        return PaddedDetections.from_instances(instances)
    # Detectron2 0.6 records the number of candidates as a constant.
    model._decode_per_level_predictions = partial(_decode_level, model)
    images = model.preprocess_image([{"image": image}])
    pyramid = model.backbone(images.tensor)
    features = [pyramid[name] for name in model.head_in_features]
    instances = model.forward_inference(images, features, model.head(features))
    return PaddedDetections.from_instances(instances)


def _decode_level(
    model: RetinaNet,
    anchors: Boxes,
    scores: Tensor,
    deltas: Tensor,
    min_score: float,
    max_count: int,
    image_size: Tensor,
) -> Instances:
    top = [column[0] for column in select_top_logits(scores[None], max_count)]
    rows, classes, scores = (column[top[2] > min_score] for column in top)
    boxes = model.box2box_transform.apply_deltas(deltas[rows], anchors.tensor[rows])
    return Instances(image_size, pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes)
