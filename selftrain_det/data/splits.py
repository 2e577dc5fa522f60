"""Holds out validation images: stratified by class, with near-duplicates on one side."""

import numpy as np
from scipy.sparse import csr_array

from selftrain_det.data.near_duplicates import group_near_duplicates
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.utils.errors import UserError

# The validation set may be this many times smaller or larger than requested.
_MAX_SIZE_RATIO = 3


def split_dataset(
    dataset: DetectionDataset, validation_fraction: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted image indices of the training set and the validation set.

    Every class that has boxes keeps some in training, and the validation set has at least one.

    Raises:
        UserError: If no split with these properties is near `validation_fraction`.
    """
    if not 0 < validation_fraction < 1:
        raise UserError(
            f"The validation fraction must be between 0 and 1, not {validation_fraction}."
        )
    groups = group_near_duplicates(dataset)
    target_size = max(1, round(validation_fraction * len(dataset)))
    selection = _Selection(dataset, groups, target_size)
    rng = np.random.default_rng(seed)
    selection.add_by_class(validation_fraction, rng)
    selection.fill(rng)
    is_validation = selection.is_selected[groups]
    if (
        not selection.has_boxes()
        or not 1 / _MAX_SIZE_RATIO <= selection.size / target_size <= _MAX_SIZE_RATIO
    ):
        raise UserError(_explain_failure(dataset, selection))
    return np.flatnonzero(~is_validation), np.flatnonzero(is_validation)


class _Selection:
    """The groups of images that are held out so far."""

    def __init__(self, dataset: DetectionDataset, groups: np.ndarray, target_size: int) -> None:
        self.sizes, self.target_size, self.size = np.bincount(groups), target_size, 0
        objects = dataset.select_boxes(~dataset.ignored)
        # Images without objects are stratified too, as one more class.
        backgrounds = np.flatnonzero(np.diff(objects.offsets) == 0)
        rows = groups[np.concatenate([objects.image_indices, backgrounds])]
        columns = np.concatenate([objects.labels, np.full(len(backgrounds), len(dataset.classes))])
        shape = len(self.sizes), len(dataset.classes) + 1
        self.counts = csr_array((np.ones(len(rows), int), (rows, columns)), shape=shape)
        self.totals, self.held_out = self.counts.sum(axis=0), np.zeros(shape[1], int)
        self.limits = np.append(self.totals[:-1] - 1, self.totals[-1])
        self.is_selected = np.zeros(len(self.sizes), bool)

    def has_boxes(self) -> bool:
        return bool(self.held_out[:-1].any())

    def try_add(self, group: int) -> bool:
        """Hold out `group`, unless it has the last training boxes of a class."""
        entries = slice(*self.counts.indptr[group : group + 2])
        labels, counts = self.counts.indices[entries], self.counts.data[entries]
        if self.is_selected[group] or (self.held_out[labels] + counts > self.limits[labels]).any():
            return False
        self.held_out[labels] += counts
        self.size += self.sizes[group]
        self.is_selected[group] = True
        return True

    def fits(self, group: int) -> bool:
        """Return whether `group` would bring the size closer to the target."""
        return self.size + self.sizes[group] / 2 < self.target_size

    def add_by_class(self, fraction: float, rng: np.random.Generator) -> None:
        """Iterative stratification: the rarest class first decides on all groups that have it."""
        by_class, is_decided = self.counts.tocsc(), np.zeros(len(self.sizes), bool)
        for label in np.argsort(np.diff(by_class.indptr), kind="stable"):
            entries = rng.permutation(np.arange(*by_class.indptr[label : label + 2]))
            entries = entries[~is_decided[by_class.indices[entries]]]
            for group, count in zip(by_class.indices[entries], by_class.data[entries], strict=True):
                is_needed = self.held_out[label] + count / 2 <= fraction * self.totals[label]
                if is_needed and self.fits(group):
                    self.try_add(group)
            is_decided[by_class.indices[entries]] = True

    def fill(self, rng: np.random.Generator) -> None:
        """Approach the target size with the groups that take the least from any class."""
        fractions = self.counts.astype(float)
        fractions.data += self.held_out[fractions.indices]
        fractions.data /= self.totals[fractions.indices]
        shuffled = rng.permutation(len(self.sizes))
        # Rounding leaves the choice among similar groups to the seed.
        costs = fractions.max(axis=1).toarray().ravel().round(1)
        order = shuffled[np.argsort(costs[shuffled], kind="stable")]
        with_boxes = order[self.counts[:, :-1].sum(axis=1)[order] > 0]
        with_boxes = with_boxes[np.argsort(self.sizes[with_boxes], kind="stable")]
        if not self.has_boxes():
            any(map(self.try_add, with_boxes))
        for group in filter(self.fits, order):
            self.try_add(group)
        if self.size * _MAX_SIZE_RATIO < self.target_size:
            any(map(self.try_add, with_boxes))


def _explain_failure(dataset: DetectionDataset, selection: _Selection) -> str:
    cause = "every class must keep boxes in training, and too few images have boxes to spare"
    if (largest := selection.sizes.max(initial=0)) > 1:
        cause = (
            f"its {len(dataset)} images form {len(selection.sizes)} group(s) of duplicates or "
            f"neighboring video frames (the largest has {largest} images). A group cannot be "
            "divided, and every class must keep boxes in training"
        )
    return (
        f"Cannot hold out about {selection.target_size} validation image(s) from {dataset.source}: "
        f"{cause}. Label more distinct images, or give a separate validation set with --val."
    )
