"""The student that a config describes, and the compute that its control must match."""

import math
from dataclasses import replace
from functools import partial

from selftrain_det.config import Config
from selftrain_det.data.image_files import ImageFiles
from selftrain_det.data.loader import Stream
from selftrain_det.data.mappers import SkipUnreadable, WholeImageMapper, build_detection_stream
from selftrain_det.data.mixing import MOSAIC_SIZE
from selftrain_det.data.transforms.detection import DetectionAugmentation
from selftrain_det.engine.stage import Recipe
from selftrain_det.modeling.tta import Tta
from selftrain_det.selftraining.ema_teacher import OnlineStudent
from selftrain_det.selftraining.student import PSEUDO_STREAM, LossWeights, Student
from selftrain_det.selftraining.view_pairs import ViewPairMapper
from selftrain_det.structures.dataset import DetectionDataset

# An EMA teacher leaves no store, so this many unlabeled images are labeled for the report.
ONLINE_SAMPLE_SIZE = 200


def build_offline_recipe(cfg: Config, pseudo_labels: DetectionDataset) -> Recipe:
    batch_size, weights = get_pseudo_batch_size(cfg), LossWeights.from_config(cfg.SELFTRAIN)
    stream = build_detection_stream(pseudo_labels, cfg, batch_size, cfg.SELFTRAIN.AUGMENT)
    is_whole = cfg.SELFTRAIN.WHOLE_IMAGES and not cfg.INPUT.TILE_SCALE
    mapper = WholeImageMapper(pseudo_labels, cfg.INPUT) if is_whole else stream.mapper
    stream = replace(stream, mapper=SkipUnreadable(mapper, stream.size))
    return Recipe(partial(Student, loss_weights=weights), {PSEUDO_STREAM: stream})


def build_online_recipe(cfg: Config, labeled: DetectionDataset, unlabeled: ImageFiles) -> Recipe:
    mapper = ViewPairMapper(
        unlabeled, DetectionAugmentation.from_config(cfg), cfg.SELFTRAIN.STRONG_VIEW
    )
    stream = Stream(
        len(unlabeled), get_pseudo_batch_size(cfg), SkipUnreadable(mapper, len(unlabeled))
    )
    return Recipe(partial(OnlineStudent, cfg=cfg, labeled=labeled), {PSEUDO_STREAM: stream})


def get_pseudo_batch_size(cfg: Config) -> int:
    return max(1, round(cfg.SOLVER.IMS_PER_BATCH * cfg.SELFTRAIN.PSEUDO_RATIO))


def get_student_batch_size(cfg: Config) -> int:
    return cfg.SOLVER.IMS_PER_BATCH + get_pseudo_batch_size(cfg)


def get_control_batch_size(cfg: Config) -> int:
    """The student's, unless that is so large that the control would get too few steps."""
    labeled_size, student_size = cfg.SOLVER.IMS_PER_BATCH, get_student_batch_size(cfg)
    return student_size if student_size <= 3 * labeled_size else 2 * labeled_size


def count_student_steps(cfg: Config) -> int:
    """The student's steps in one round."""
    return math.ceil((cfg.SELFTRAIN.MAX_ITER or cfg.SOLVER.MAX_ITER) / max(cfg.SELFTRAIN.ROUNDS, 1))


def compute_step_cost(cfg: Config) -> float:
    """A student's step, in pixels of a forward pass. Training costs three forward passes."""
    pseudo_size = cfg.INPUT.MAX_SIZE_TEST if cfg.SELFTRAIN.WHOLE_IMAGES else cfg.INPUT.SIZE
    labeled_pixels = cfg.SOLVER.IMS_PER_BATCH * cfg.INPUT.SIZE**2
    image_count = get_pseudo_batch_size(cfg)
    if "mosaic" in cfg.SELFTRAIN.STRONG_VIEW:
        image_count += math.ceil(image_count / MOSAIC_SIZE)
    return 3 * (labeled_pixels + image_count * pseudo_size**2)


def compute_labeling_cost(cfg: Config) -> float:
    """An upper bound for one image, in the same unit. An EMA teacher sees only a crop."""
    size: float = cfg.INPUT.MAX_SIZE_TEST
    if cfg.SELFTRAIN.ONLINE:
        size = min(size, cfg.INPUT.SIZE / DetectionAugmentation.from_config(cfg).scale_range[0])
    return Tta.from_config(cfg).cost * size**2 * (1 + cfg.INPUT.TILE_COUNT)


def count_control_steps(cfg: Config, unlabeled_count: int) -> int:
    """Steps that cost as much as the student's training and its teachers' labeling."""
    rounds, is_online = cfg.SELFTRAIN.ROUNDS, cfg.SELFTRAIN.ONLINE
    steps = count_student_steps(cfg) * rounds
    image_count = steps * get_pseudo_batch_size(cfg) if is_online else rounds * unlabeled_count
    steps += math.ceil(image_count * compute_labeling_cost(cfg) / compute_step_cost(cfg))
    control_step_cost = 3 * get_control_batch_size(cfg) * cfg.INPUT.SIZE**2
    return math.ceil(steps * compute_step_cost(cfg) / control_step_cost)


def get_student_name(cfg: Config, round_number: int) -> str:
    return "student" if round_number == cfg.SELFTRAIN.ROUNDS else f"student_{round_number}"
