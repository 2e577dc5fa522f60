"""The trainer, the predictor, the run directory, and the device that they use."""

import selftrain_det.config  # noqa: F401  Makes Detectron2 importable with any torch.
