"""A contact sheet: examples of each augmentation level on the user's images."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from selftrain_det.data.drawing import get_class_color
from selftrain_det.data.transforms.detection import DetectionAugmentation
from selftrain_det.report.pages import BoxOverlay, Figure, format_polygon, write_page
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.structures.masks import paste_mask

_MEAN_COLOR = (124, 116, 104)


def write_contact_sheet(
    path: Path,
    dataset: DetectionDataset,
    levels: Mapping[str, DetectionAugmentation],
    image_count: int,
    seed: int,
) -> None:
    indices = np.resize(np.random.default_rng(seed).permutation(len(dataset)), image_count).tolist()
    sheets = {
        name: [
            _build_figure(dataset, index, augmentation, np.random.default_rng([seed, position]))
            for position, index in enumerate(indices)
        ]
        for name, augmentation in levels.items()
    }
    write_page(path, "contact_sheet.html", source=dataset.source, sheets=sheets, levels=levels)


def _build_figure(
    dataset: DetectionDataset,
    image_index: int,
    augmentation: DetectionAugmentation,
    rng: np.random.Generator,
) -> Figure:
    rows = dataset.get_rows(image_index)
    path, masks = dataset.get_path(image_index), dataset.read_masks(image_index)
    annotated = augmentation.load(path, dataset.boxes[rows], rng, masks)
    padded = Image.new("RGB", (augmentation.crop_size, augmentation.crop_size), _MEAN_COLOR)
    padded.paste(Image.fromarray(annotated.image))
    overlays = []
    for row in np.flatnonzero(annotated.visibility):
        box, label = annotated.boxes[row].tolist(), dataset.labels[rows][row]
        overlay = BoxOverlay(box, get_class_color(label), dataset.classes[label])
        if annotated.masks is not None:
            rle = paste_mask(annotated.masks[row] / 255, annotated.boxes[row], annotated.size)
            overlay.polygon = format_polygon(rle)
        overlays.append(BoxOverlay(box) if dataset.ignored[rows][row] else overlay)
    return Figure.from_image(dataset.get_name(image_index), padded, padded.size, overlays)
