"""Draft labels with their images, in the layouts that CVAT and Label Studio import."""

import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import yaml
from PIL import ExifTags, Image

from selftrain_det.data.containers import open_image_source
from selftrain_det.data.formats.coco import convert_to_coco
from selftrain_det.data.images import read_image
from selftrain_det.data.intensity import IntensityRange
from selftrain_det.data.polygons import trace_polygon
from selftrain_det.structures.dataset import DetectionDataset, list_corners
from selftrain_det.utils.file_io import (
    PARTIAL_SUFFIX,
    compute_hash,
    shorten_file_name,
    write_json,
    write_text,
)
from selftrain_det.utils.progress import track_progress

_BROWSER_SUFFIXES = {"JPEG": (".jpg", ".jpeg"), "PNG": (".png",)}


def _copy_images(
    data: DetectionDataset, directory: Path, intensity_range: IntensityRange
) -> DetectionDataset:
    """Return `data` with the copies' names. They share one directory, and differ in stem."""
    directory.mkdir(parents=True)
    stems, names = set[str](), []
    with track_progress("Copying images", len(data)) as advance:
        for index in range(len(data)):
            parts = [part for part in data.get_name(index).split("/") if part != ".."]
            stem, suffix = os.path.splitext(shorten_file_name("_".join(parts)))
            if stem.lower() in stems:  # a.jpg and a.png would share a label file.
                stem = f"{stem[:200]}-{compute_hash(data.get_name(index))}"
            stems.add(stem.lower())
            names.append(
                _copy_image(data.get_path(index), directory, stem, suffix, intensity_range)
            )
            advance()
    return replace(data, root=directory, names=pa.array(names, pa.string()))


def _copy_image(
    source: Path, directory: Path, stem: str, suffix: str, intensity_range: IntensityRange
) -> str:
    """Copy a file that every tool shows as the model saw it. Convert any other. Return its name."""
    is_lossy = True
    if not isinstance(file := open_image_source(source), Image.Image):
        with file:
            header = file.read(26)
            image_format = "JPEG" if header.startswith(b"\xff\xd8") else "PNG"
            is_lossy = image_format == "JPEG"
            if is_lossy or (header.startswith(b"\x89PNG") and header[24] <= 8):  # The bit depth.
                image, suffixes = Image.open(file), _BROWSER_SUFFIXES[image_format]
                is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
                if is_upright and image.mode != "CMYK" and not image.has_transparency_data:
                    name = stem + (suffix if suffix.lower() in suffixes else suffixes[0])
                    file.seek(0)
                    (directory / name).write_bytes(file.read())
                    return name
    name = stem + (".jpg" if is_lossy else ".png")
    pixels = np.asarray(read_image(source, None, intensity_range).image)  # Without its metadata.
    Image.fromarray(pixels).save(directory / name, quality=95)
    return name


def _write_coco(data: DetectionDataset, directory: Path) -> None:
    # CVAT reads the category id 0 as "no label".
    if not all(isinstance(x, int) and x > 0 for x in data.category_ids):
        data = replace(data, category_ids=tuple(range(1, len(data.classes) + 1)))
    document = convert_to_coco(data)
    for annotation in document["annotations"]:
        annotation.setdefault("segmentation", [])
        del annotation["score"]
    write_json(directory / "annotations/instances_default.json", document, indent=None)


def _list_polygons(data: DetectionDataset, image: int) -> list[np.ndarray]:
    """P x 2 points for each box. One with an empty mask gives its corners."""
    corners = list_corners(data.boxes[data.get_rows(image)])
    polygons = map(trace_polygon, data.read_masks(image) or ())
    return [x if len(x) > 2 else box for x, box in zip(polygons, corners, strict=True)]


def _write_yolo(data: DetectionDataset, directory: Path) -> None:
    (label_directory := directory / "labels/train").mkdir(parents=True)
    for image in range(len(data)):
        rows, size = data.get_rows(image), data.sizes[image]
        low, high = data.boxes[rows, :2] / size, data.boxes[rows, 2:] / size
        shapes = list(np.hstack([(low + high) / 2, high - low]))
        if data.masks is not None:
            shapes = [(polygon / size).ravel() for polygon in _list_polygons(data, image)]
        lines = [
            " ".join([str(label), *(f"{value:.8f}" for value in shape)]) + "\n"
            for label, shape in zip(data.labels[rows], shapes, strict=True)
        ]
        (label_directory / f"{data.get_path(image).stem}.txt").write_text("".join(lines))
    # Ultralytics requires a validation split.
    config = {
        "train": "images/train",
        "val": "images/train",
        "names": dict(enumerate(data.classes)),
    }
    write_text(directory / "data.yaml", yaml.safe_dump(config, allow_unicode=True))
    write_text(directory / "classes.txt", "".join(f"{name}\n" for name in data.classes))


def _write_label_studio(data: DetectionDataset, directory: Path) -> None:
    tasks, boxes = [], data.coco_boxes
    control_name = "RectangleLabels" if data.masks is None else "PolygonLabels"
    for image in range(len(data)):
        (width, height), rows = data.sizes[image].tolist(), data.get_rows(image)
        percentages = (100 * boxes[rows] / (width, height, width, height)).tolist()
        keys = "x", "y", "width", "height", "rotation"
        shapes = [dict(zip(keys, (*box, 0), strict=True)) for box in percentages]
        if data.masks is not None:
            polygons = (100 * x / (width, height) for x in _list_polygons(data, image))
            shapes = [{"points": polygon.tolist(), "closed": True} for polygon in polygons]
        results = [
            {
                "id": f"box{image}_{number}",
                "type": control_name.lower(),
                "from_name": "label",
                "to_name": "image",
                "original_width": width,
                "original_height": height,
                "score": float(score),
                "value": shape | {control_name.lower(): [data.classes[label]]},
            }
            for number, (shape, label, score) in enumerate(
                zip(shapes, data.labels[rows], data.confidences[rows], strict=True)
            )
        ]
        url = f"/data/local-files/?d=images/{quote(data.get_name(image))}"
        predictions = [{"model_version": "selftrain_det", "result": results}]
        tasks.append({"data": {"image": url}, "predictions": predictions})
    write_json(directory / "tasks.json", tasks, indent=None)
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name="image", value="$image")
    control = ElementTree.SubElement(view, control_name, name="label", toName="image")
    for name in data.classes:
        ElementTree.SubElement(control, "Label", value=name)
    ElementTree.indent(view)
    write_text(directory / "label_config.xml", ElementTree.tostring(view, "unicode") + "\n")


# The image directory, and the writer of the labels.
REVIEW_FORMATS: dict[str, tuple[str, Callable[[DetectionDataset, Path], None]]] = {
    "coco": ("images/default", _write_coco),
    "yolo": ("images/train", _write_yolo),
    "label-studio": ("images", _write_label_studio),
}


def write_review_dataset(
    data: DetectionDataset, label_format: str, output: Path, intensity_range: IntensityRange
) -> None:
    """Write a directory, or an archive if `output` ends in .zip. It appears only when complete."""
    image_directory, write_labels = REVIEW_FORMATS[label_format]
    output.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".", suffix=PARTIAL_SUFFIX, dir=output.parent) as parent:
        directory = Path(parent, "dataset")
        write_labels(_copy_images(data, directory / image_directory, intensity_range), directory)
        if output.suffix.lower() == ".zip":
            Path(shutil.make_archive(str(directory), "zip", directory)).replace(output)
            return
        output.mkdir(exist_ok=True)
        for entry in directory.iterdir():
            entry.replace(output / entry.name)
