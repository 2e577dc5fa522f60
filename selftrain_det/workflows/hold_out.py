"""Validation images that are held out of the labeled ones, and that no earlier round has seen."""

from pathlib import Path

import numpy as np

from selftrain_det.data.metadata import read_dataset_metadata
from selftrain_det.data.splits import split_dataset
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.file_io import compute_hash, read_json, write_json

_HISTORY_FILE, _SPLIT_FILE = "images.json", "split.json"

type History = dict[str, list[str]]
"""The keys of the `train` and `validation` images of a run and of those that it continues."""


def compute_image_keys(dataset: DetectionDataset | None) -> list[str]:
    """They stay the same when a file is moved, renamed or labeled anew."""
    if dataset is None:
        return []
    metadata = read_dataset_metadata(dataset)
    rows = zip(metadata.signatures, metadata.files.file_sizes, strict=True)
    return [compute_hash(signature.tobytes(), str(size)) for signature, size in rows]


def read_history(run: Path, labeled: DetectionDataset) -> History | None:
    """A run that has only a `split.json` is matched with `labeled` by its paths."""
    for directory in (run, run.parent):  # `run` may be a stage of a run.
        if (directory / _HISTORY_FILE).is_file():
            return read_json(directory / _HISTORY_FILE)
        if (directory / _SPLIT_FILE).is_file():
            paths = (str(labeled.get_path(index)) for index in range(len(labeled)))
            keys = dict(zip(paths, compute_image_keys(labeled), strict=True))
            split = read_json(directory / _SPLIT_FILE)
            if all(path in keys for path in split["train"]):
                return {name: [keys[x] for x in split[name] if x in keys] for name in split}
    return None


def write_history(
    directory: Path,
    labeled: DetectionDataset,
    validation: DetectionDataset | None,
    earlier: History | None,
) -> None:
    trained = sorted({*compute_image_keys(labeled), *(earlier["train"] if earlier else ())})
    history = {"train": trained, "validation": compute_image_keys(validation)}
    write_json(directory / _HISTORY_FILE, history, indent=None)


def write_split(directory: Path, labeled: DetectionDataset, validation: DetectionDataset) -> None:
    splits = {"train": labeled, "validation": validation}
    paths = {name: [str(x.get_path(i)) for i in range(len(x))] for name, x in splits.items()}
    write_json(directory / _SPLIT_FILE, paths)


def hold_out_unseen(
    labeled: DetectionDataset, history: History | None, fraction: float, seed: int
) -> np.ndarray:
    """The earlier validation images, and a `fraction` of the new ones if those lack a class."""
    if history is None:
        raise UserError(
            "The earlier run does not record its training images, so none can be held out for "
            "validation. Give validation data with --val."
        )
    keys = compute_image_keys(labeled)
    is_unseen = ~np.isin(keys, history["train"])
    is_held_out = is_unseen & np.isin(keys, history["validation"])
    kept, new = np.flatnonzero(is_held_out), np.flatnonzero(is_unseen & ~is_held_out)
    seen, scored = (
        labeled.take(x).count_boxes_by_class() > 0 for x in (np.flatnonzero(~is_unseen), kept)
    )
    new_labeled = labeled.take(new)
    has_new_class = ((new_labeled.count_boxes_by_class() > 0) & ~seen & ~scored).any()
    if scored.any() and not has_new_class:
        return kept
    try:
        return np.union1d(kept, new[split_dataset(new_labeled, fraction, seed)[1]])
    except UserError as error:
        if scored.any():
            return kept
        raise UserError(
            f"Only {len(new)} labeled images are new to the earlier run, which is too few to hold "
            "some out for validation. Give validation data with --val."
        ) from error
