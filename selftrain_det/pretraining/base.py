"""The base class of pre-training methods."""

from collections.abc import Iterator

from selftrain_det.config import Config
from selftrain_det.data.classification import ClassificationDataset
from selftrain_det.data.loader import Stream
from selftrain_det.data.mappers import ViewMapper
from selftrain_det.engine.training_module import TrainingModule
from selftrain_det.pretraining.network import Network
from selftrain_det.structures.batches import collate_views
from selftrain_det.structures.samples import Batches, ViewSample
from selftrain_det.utils.errors import UserError

LABELED, UNLABELED = "labeled", "unlabeled"


class Pretraining(TrainingModule[Network, ViewSample]):
    """A pre-training method. Subclasses attach heads to `network` before calling `__init__`."""

    view_count = 2

    def __init__(self, network: Network, cfg: Config, images: ClassificationDataset) -> None:
        super().__init__(network, cfg.SOLVER.EMA_DECAY)
        self.cfg, self.settings, self.images = cfg, cfg.PRETRAIN, images
        if len(self.settings.VIEWS) != self.view_count:
            raise UserError(
                f"{self.settings.METHOD} takes {self.view_count} views, "
                f"but PRETRAIN.VIEWS is {self.settings.VIEWS}."
            )

    def streams(self) -> dict[str, Stream[ViewSample]]:
        """Return the data streams by name; by default, all views of the labeled images."""
        return {LABELED: self.stream(self.images.select_labeled(), LABELED)}

    def stream(
        self,
        images: ClassificationDataset,
        stream_name: str,
        *,
        ratio: float = 1,
        views: slice = slice(None),
    ) -> Stream[ViewSample]:
        """Build a stream of augmented views of `images`.

        Args:
            images: The images to sample from; must not be empty.
            stream_name: LABELED or UNLABELED, for the error message.
            ratio: The batch size as a multiple of SOLVER.IMS_PER_BATCH.
            views: The entries of PRETRAIN.VIEWS to apply.
        """
        if not len(images):
            remedy = "Give DATASETS.TRAIN class directories or detection labels"
            if stream_name == UNLABELED:
                remedy = "Set DATASETS.LABEL_FRACTION below 1, or DATASETS.UNLABELED"
            raise UserError(
                f"{self.settings.METHOD} needs {stream_name} images and has none. {remedy}."
            )
        batch_size = max(1, round(self.cfg.SOLVER.IMS_PER_BATCH * ratio))
        mapper = ViewMapper(images, self.settings.VIEWS[views], self.model.image_size)
        return Stream(len(images), batch_size, mapper, collate_views)

    def initialize_state(self, batches: Iterator[Batches[ViewSample]]) -> None:
        """Initialize buffers before the first step, without gradients, from separate batches."""
