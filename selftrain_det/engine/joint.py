"""Joint training: classification on the detector's backbone, added to any detection module."""

from dataclasses import replace
from typing import Any

from detectron2.modeling import Backbone
from torch import nn
from torch.nn import functional as F

from selftrain_det.config import Config
from selftrain_det.data.classification import load_classification_dataset
from selftrain_det.data.loader import Stream
from selftrain_det.data.mappers import ViewMapper
from selftrain_det.engine.supervised import Supervised
from selftrain_det.engine.training_module import TrainingModule
from selftrain_det.structures.batches import collate_views
from selftrain_det.structures.samples import Batches, ImageSample, Losses, ViewSample
from selftrain_det.utils import comm
from selftrain_det.utils.errors import UserError

CLASSIFICATION_STREAM = "classified"


class Joint(TrainingModule[Supervised, Any]):
    """L = L_detection + weight * cross-entropy. The classifier is not saved with the detector."""

    def __init__(self, detection: Supervised, class_count: int, cfg: Config) -> None:
        super().__init__(detection)
        *_, (self.stage, shape) = self._bottom_up.output_shape().items()
        self.classifier, self.weight = nn.Linear(shape.channels, class_count), cfg.JOINT.WEIGHT
        self.is_bgr = cfg.INPUT.FORMAT == "BGR"

    @property
    def _bottom_up(self) -> Backbone:
        backbone = self.model.model.backbone
        return getattr(backbone, "bottom_up", backbone)

    def prepare(self, batches: Batches[Any], step: int) -> Batches[Any]:
        detection = {name: x for name, x in batches.items() if name != CLASSIFICATION_STREAM}
        return batches | self.model.prepare(detection, step)

    def forward(self, batches: Batches[Any]) -> Losses:
        samples, detector = collate_views(batches[CLASSIFICATION_STREAM]), self.model.model
        images = samples.pixels[:, 0].flip(3) if self.is_bgr else samples.pixels[:, 0]
        inputs: list[ImageSample] = [{"image": x.permute(2, 0, 1)} for x in images]
        features = self._bottom_up(detector.preprocess_images(inputs).tensor)[self.stage]
        logits = self.classifier(features.mean(dim=(2, 3))).float()
        labels = samples.labels.to(logits.device)
        return self.model(batches) | {"loss_joint": self.weight * F.cross_entropy(logits, labels)}

    def after_update(self, step: int) -> None:
        self.model.after_update(step)


def add_classification(detection: Supervised, cfg: Config) -> tuple[Joint, Stream[ViewSample]]:
    settings = cfg.JOINT
    dataset = comm.run_main_process_first(lambda: load_classification_dataset(settings.DATA))
    if not len(dataset := dataset.select_labeled()):
        raise UserError(f"JOINT.DATA {settings.DATA} has no labels. Give class directories.")
    batch_size = max(1, round(cfg.SOLVER.IMS_PER_BATCH * settings.RATIO))
    dataset = replace(dataset, intensity_range=cfg.INPUT.INTENSITY_RANGE)
    mapper = ViewMapper(dataset, ["crop"], settings.SIZE)
    stream = Stream(len(dataset), batch_size, mapper, collate_views)
    return Joint(detection, len(dataset.classes), cfg), stream
