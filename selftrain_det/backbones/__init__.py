"""timm backbones for detectors and classifiers. Importing this registers the encoder."""

import selftrain_det.config  # noqa: F401  Makes Detectron2 importable with any torch.
from selftrain_det.backbones import encoder as encoder
