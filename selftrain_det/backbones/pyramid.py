"""A feature pyramid over a timm backbone."""

import re
from collections.abc import Sequence

from detectron2.modeling import FPN, Backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool, LastLevelP6P7

from selftrain_det.backbones.stages import TimmBackbone
from selftrain_det.backbones.transformer import VitBackbone, is_vision_transformer
from selftrain_det.config.schema.model import Model
from selftrain_det.utils.errors import UserError


def get_backbone_init(model: Model) -> str:
    """If a whole detector's weights are about to be loaded, nothing needs downloading."""
    return "random" if model.WEIGHTS else model.BACKBONE.INIT


def build_stages(model: Model, names: Sequence[str]) -> Backbone:
    arch, init, freeze_at = model.BACKBONE.ARCH, get_backbone_init(model), model.BACKBONE.FREEZE_AT
    if is_vision_transformer(arch):
        return VitBackbone(arch, names, init, freeze_at)
    if freeze_at:
        raise UserError(f"{arch} trains all its stages. Set MODEL.BACKBONE.FREEZE_AT 0.")
    return TimmBackbone(arch, names, init)


def build_feature_pyramid(model: Model, level_names: Sequence[str]) -> FPN:
    """Build the stages and the top block that the levels from "p2" to "p7" need."""
    if not level_names or not all(re.fullmatch("p[2-7]", str(name)) for name in level_names):
        raise UserError(f"The detector's IN_FEATURES are {level_names}. Name levels from p2 to p7.")
    levels = sorted(int(name[1]) for name in level_names)
    stages = model.FPN.IN_FEATURES or [f"stage{n}" for n in range(min(levels[0], 5), 6)]
    channels = model.FPN.OUT_CHANNELS
    top_block = None
    if levels[-1] > 5:
        top_block = LastLevelP6P7(channels, channels, "p5") if 7 in levels else LastLevelMaxPool()
    return FPN(
        build_stages(model, stages),
        stages,
        channels,
        norm=model.FPN.NORM,
        top_block=top_block,
        fuse_type=model.FPN.FUSE_TYPE,
    )
