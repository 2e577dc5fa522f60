"""Model files, and migrations of every stored format."""

import selftrain_det.config  # noqa: F401  Makes Detectron2 importable with any torch.
