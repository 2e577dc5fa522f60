"""The model's config keys that follow from the data."""

import math
from collections.abc import Sequence

from selftrain_det.backbones.hub_network import describe_hub_network
from selftrain_det.backbones.weights import apply_backbone_normalization
from selftrain_det.config import Config
from selftrain_det.data.tiles import list_tiles
from selftrain_det.modeling.retinanet import SparseRetinaNet
from selftrain_det.structures.dataset import COCO_DETECTION_LIMIT, DetectionDataset


def complete_config(cfg: Config, *datasets: DetectionDataset) -> Config:
    """A copy with normalization, class count, test size and limits. Training data comes first."""
    cfg = cfg.clone()
    model, inputs = cfg.MODEL, cfg.INPUT
    if not model.WEIGHTS:
        apply_backbone_normalization(cfg)
    if model.HUB.NAME and not model.HUB.DESCRIPTION:
        model.HUB.DESCRIPTION = describe_hub_network(model.HUB.NAME)
    model.RETINANET.NUM_CLASSES = model.ROI_HEADS.NUM_CLASSES = len(datasets[0].classes)
    work_size = inputs.WORK_SIZE or inputs.SIZE
    inputs.MAX_SIZE_TEST = inputs.MAX_SIZE_TEST or max(work_size, inputs.MIN_SIZE_TEST)
    inputs.MIN_SIZE_TEST = inputs.MIN_SIZE_TEST or inputs.MAX_SIZE_TEST
    if inputs.TILE_SCALE:
        tiles = (list_tiles(x, inputs.MAX_SIZE_TEST, inputs.TILE_SCALE) for x in datasets[0].sizes)
        inputs.TILE_COUNT = math.ceil(sum(map(len, tiles)) / len(datasets[0]))
    raise_detection_limit(cfg, max(dataset.compute_detection_limit() for dataset in datasets))
    if model.META_ARCHITECTURE == "RetinaNet" and model.RETINANET.NORM == "GN":
        model.META_ARCHITECTURE = SparseRetinaNet.__name__  # The upstream class cannot build this.
    return cfg


def raise_detection_limit(cfg: Config, limit: int) -> None:
    """Raise, in place, every key that would keep an image from getting `limit` detections."""
    if limit > max(cfg.TEST.DETECTIONS_PER_IMAGE, COCO_DETECTION_LIMIT):
        cfg.TEST.DETECTIONS_PER_IMAGE = limit
        retinanet, rpn = cfg.MODEL.RETINANET, cfg.MODEL.RPN
        retinanet.TOPK_CANDIDATES_TEST = max(retinanet.TOPK_CANDIDATES_TEST, 10 * limit)
        rpn.PRE_NMS_TOPK_TEST = max(rpn.PRE_NMS_TOPK_TEST, 10 * limit)
        rpn.POST_NMS_TOPK_TEST = max(rpn.POST_NMS_TOPK_TEST, 5 * limit)


def get_pyramid_overrides(levels: Sequence[int]) -> dict[str, list[str]]:
    """The keys that make any detector read these levels, where level n has a stride of 2**n."""
    return {
        "MODEL.FPN.IN_FEATURES": [f"stage{level}" for level in levels if level <= 5],
        "MODEL.RETINANET.IN_FEATURES": [f"p{level}" for level in levels],
        "MODEL.RPN.IN_FEATURES": [f"p{level}" for level in levels],
        "MODEL.ROI_HEADS.IN_FEATURES": [f"p{level}" for level in levels if level <= 5],
    }
