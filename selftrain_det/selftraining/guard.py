"""Detects a collapse of the pseudo-labels, relative to the first teacher's."""

import numpy as np

_MIN_BOX_COUNT_RATIO, _MAX_BOX_COUNT_RATIO = 0.2, 4.0
_MAX_CLASS_FRACTION, _MAX_CLASS_FRACTION_GROWTH = 0.8, 0.35


class CollapseError(Exception):
    """Self-training has collapsed; the message says how."""


def require_no_collapse(per_image: np.ndarray, initial_per_image: np.ndarray) -> None:
    """Both arguments hold each class's confident boxes per image."""
    total, initial_total = per_image.sum(), initial_per_image.sum()
    change = f"from {initial_total:.2f} to {total:.2f}"
    if total <= (limit := _MIN_BOX_COUNT_RATIO * initial_total):
        raise CollapseError(f"pseudo boxes per image fell {change} (limit {limit:.2f})")
    if total > (limit := _MAX_BOX_COUNT_RATIO * max(initial_total, 0.5)):
        raise CollapseError(f"pseudo boxes per image rose {change} (limit {limit:.2f})")
    label = per_image.argmax()
    fraction, initial = (
        per_image[label] / total,
        initial_per_image[label] / max(initial_total, 1e-9),
    )
    if fraction > max(_MAX_CLASS_FRACTION, initial + _MAX_CLASS_FRACTION_GROWTH):
        raise CollapseError(
            f"one class grew from {initial:.0%} to {fraction:.0%} of the pseudo boxes"
        )
