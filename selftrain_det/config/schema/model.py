"""The MODEL keys. Detectron2's other MODEL keys go to its model builders unchanged."""

from typing import Annotated, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from selftrain_det.config.schema.base import (
    Fraction,
    ImageSize,
    Names,
    PositiveInt,
    Requires,
    Section,
)

IMAGENET_MEAN = [123.675, 116.28, 103.53]
IMAGENET_STD = [58.395, 57.12, 57.375]

type Norm = Literal["", "BN", "SyncBN", "GN", "FrozenBN"]
type BoxLoss = Literal["smooth_l1", "giou"]
_MASKS = Requires("MODEL.MASK_ON True", lambda cfg: cfg.MODEL.MASK_ON)
_HUB = Requires(
    "MODEL.META_ARCHITECTURE HubDetector", lambda cfg: cfg.MODEL.META_ARCHITECTURE == "HubDetector"
)


class Backbone(Section):
    NAME: str = "build_timm_fpn_backbone"
    """A name in Detectron2's `BACKBONE_REGISTRY`."""
    ARCH: str = "tf_efficientnet_b7"
    """A timm architecture with stage outputs, or a plain ViT."""
    INIT: str = "random"
    """`random`, `imagenet`, `imagenet++` (Noisy Student), a timm name with its tag, or a file."""
    FREEZE_AT: NonNegativeInt = 0
    """Stages to freeze, in a ViT or one of Detectron2's own backbones. A ViT's first is its patch
    embedding, and the other four are quarters of its blocks. With 5, its features are cached."""


class Hub(Section):
    NAME: Annotated[str, _HUB] = ""
    """The repository or directory of a `transformers` object detector."""
    SIZE: Annotated[ImageSize, _HUB] = 640
    """The longer edge of its input, unless it was trained at one fixed size."""
    FINE_TUNE: Annotated[bool, _HUB] = False
    """After its classifier is fitted, also train it for `SOLVER.MAX_ITER` steps."""
    DESCRIPTION: Annotated[str, _HUB] = ""
    """Its architecture and preprocessing as JSON. Training sets it, for loading offline."""


class Ensemble(Section):
    MEMBERS: Names = ()
    """For a saved `Ensemble`: each member's config as YAML. `FUSION` creates one."""
    WEIGHTS: tuple[PositiveFloat, ...] = ()
    """Each member's weight."""


class Fpn(Section):
    IN_FEATURES: list[str] = []
    """The backbone's stages. If empty, they follow from the levels that the detector reads."""
    OUT_CHANNELS: PositiveInt = 256
    """The width of the pyramid."""
    NORM: Norm = "BN"
    """The pyramid's normalization layer."""
    FUSE_TYPE: Literal["sum", "avg"] = "sum"
    """How lateral and top-down features are merged."""


class AnchorGenerator(Section):
    SIZES: list[list[PositiveFloat]] = [
        [size * 2 ** (third / 3) for third in range(3)] for size in (32, 64, 128, 256, 512)
    ]
    """Anchor sizes in pixels: one list for each level, or one for all."""
    OFFSET: Fraction = 0.5
    """The position of an anchor's center in its cell."""


class RetinaNet(Section):
    NUM_CLASSES: PositiveInt = 80
    """Training sets it from the data."""
    IN_FEATURES: list[str] = ["p3", "p4", "p5", "p6", "p7"]
    """The pyramid levels of RetinaNet, and by default those of a custom detector."""
    NUM_CONVS: PositiveInt = 4
    """Convolutions in each tower."""
    NORM: Norm = ""
    """The towers' normalization layer. With one, the box tower runs densely."""
    IOU_THRESHOLDS: list[Fraction] = [0.5]
    """The IoU boundaries between the entries of `IOU_LABELS`."""
    IOU_LABELS: list[Literal[-1, 0, 1]] = [0, 1]
    """For each IoU interval: 0 for background, -1 for ignored, 1 for positive."""
    FOCAL_LOSS_GAMMA: NonNegativeFloat = 1.5
    """The focal loss's exponent."""
    BBOX_REG_LOSS_TYPE: BoxLoss = "smooth_l1"
    """The box loss."""
    BOX_LOSS_WEIGHT: NonNegativeFloat = 1.25
    """The weight of the box loss."""
    QUALITY_TARGETS: bool = False
    """Train each positive anchor's score toward its box's IoU, so that scores rank boxes by fit."""
    BOX_VOTING: bool = False
    """Replace each detected box by the mean of its class's candidates that overlap it by 0.6 IoU,
    weighted by squared score. Neighboring anchors err differently, so their mean is tighter."""
    SCORE_THRESH_TEST: Fraction = 0.05
    """The minimum score of a detection."""
    NMS_THRESH_TEST: Fraction = 0.5
    """The IoU threshold of NMS."""
    TOPK_CANDIDATES_TEST: PositiveInt = 1000
    """Candidates for each level, before NMS."""


class Rpn(Section):
    IN_FEATURES: list[str] = ["p2", "p3", "p4", "p5", "p6"]
    """The pyramid levels of the proposal network."""
    BBOX_REG_LOSS_TYPE: BoxLoss = "smooth_l1"
    """The proposals' box loss."""
    PRE_NMS_TOPK_TRAIN: PositiveInt = 2000
    """Proposals for each level before NMS, in training."""
    PRE_NMS_TOPK_TEST: PositiveInt = 1000
    """Proposals for each level before NMS, in inference."""
    POST_NMS_TOPK_TRAIN: PositiveInt = 1000
    """Proposals for each image after NMS, in training."""
    POST_NMS_TOPK_TEST: PositiveInt = 1000
    """Proposals for each image after NMS, in inference."""


class RoiHeads(Section):
    NAME: str = "StandardROIHeads"
    """A name in Detectron2's `ROI_HEADS_REGISTRY`."""
    NUM_CLASSES: PositiveInt = 80
    """Training sets it from the data."""
    IN_FEATURES: list[str] = ["p2", "p3", "p4", "p5"]
    """The pyramid levels that regions are pooled from."""
    SCORE_THRESH_TEST: Fraction = 0.05
    """The minimum score of a detection."""
    NMS_THRESH_TEST: Fraction = 0.5
    """The IoU threshold of NMS."""


class RoiBoxHead(Section):
    NAME: str = "FastRCNNConvFCHead"
    """A name in Detectron2's `ROI_BOX_HEAD_REGISTRY`."""
    NUM_FC: NonNegativeInt = 2
    """Fully connected layers."""
    POOLER_RESOLUTION: PositiveInt = 7
    """RoIAlign's output size."""
    BBOX_REG_LOSS_TYPE: BoxLoss = "smooth_l1"
    """The detections' box loss."""
    FOCAL_LOSS_GAMMA: NonNegativeFloat = 0.0
    """The exponent of a softmax focal loss; 0 gives cross-entropy."""


class RoiMaskHead(Section):
    NUM_CONV: Annotated[NonNegativeInt, _MASKS] = 4
    """Convolutions before the upsampling."""
    CONV_DIM: Annotated[PositiveInt, _MASKS] = 256
    """Their width."""
    POOLER_RESOLUTION: Annotated[PositiveInt, _MASKS] = 14
    """RoIAlign's output size. A mask has twice that."""


class Model(Section):
    META_ARCHITECTURE: str = "RetinaNet"
    """`RetinaNet`, `GeneralizedRCNN` (Faster R-CNN), `PointDetector`, `HubDetector`, or another
    name in `META_ARCH_REGISTRY`. The third and fourth read their class count, score threshold and
    NMS threshold from `MODEL.RETINANET`."""
    WEIGHTS: str = ""
    """A run directory or model file to start from. With other classes, the class layers are
    reinitialized. With `--eval-only`, the model to evaluate."""
    DEVICE: str = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    PIXEL_MEAN: list[float] = IMAGENET_MEAN
    """While this and `PIXEL_STD` have their defaults, both follow the backbone's weights."""
    PIXEL_STD: list[PositiveFloat] = IMAGENET_STD
    """The standard deviation of each channel, on a scale of 255."""
    MASK_ON: bool = False
    """Train and predict instance masks too, with `GeneralizedRCNN`."""
    KEYPOINT_ON: Literal[False] = False
    """Keypoints are not trained."""
    BACKBONE: Backbone
    HUB: Hub
    ENSEMBLE: Ensemble
    FPN: Fpn
    ANCHOR_GENERATOR: AnchorGenerator
    RETINANET: RetinaNet
    RPN: Rpn
    ROI_HEADS: RoiHeads
    ROI_BOX_HEAD: RoiBoxHead
    ROI_MASK_HEAD: RoiMaskHead
