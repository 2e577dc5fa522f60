"""Detectron2's config with our keys: declared once, loaded safely and validated before any work."""

from selftrain_det.config.keys import get_default_config, register_keys
from selftrain_det.config.loading import Overrides, read_config, with_overrides
from selftrain_det.config.schema import Config
from selftrain_det.config.schema.base import Section
from selftrain_det.utils.torch_compat import import_detectron2

import_detectron2()

__all__ = [
    "Config",
    "Overrides",
    "Section",
    "get_default_config",
    "read_config",
    "register_keys",
    "with_overrides",
]
