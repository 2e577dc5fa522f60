"""Turns unlabeled images into a better object detector."""

from selftrain_det.api import *  # noqa: F403
from selftrain_det.utils.errors import UserError as UserError

__version__ = "0.7.0"
