"""The exports for review, and their way back as labels."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import selftrain_det
from selftrain_det.data.formats.coco import convert_to_coco
from selftrain_det.data.images import read_image
from selftrain_det.structures.dataset import Box, DetectionDataset, ImageRecord
from support import generate_image, read_json, save_image, write_json

CLASSES = ("cat & <dog>", "bird")
NAMES = ["a b/ü.jpg", "a.jpg", "a.png", "c.tif", "turned.jpg"]


@pytest.fixture
def drafts(tmp_path):
    """Boxes with the category id 0, in images that no tool shows as they are."""
    for seed, name in enumerate(NAMES[:-1]):
        save_image(tmp_path / "pool" / name, seed)
    exif = Image.Exif()
    exif[0x0112] = 6
    generate_image(9, (48, 64)).save(tmp_path / "pool/turned.jpg", exif=exif)
    boxes = [[Box(4 + n, 6, 30, 20 + n, n % 2, score=0.9)] * (n != 1) for n in range(len(NAMES))]
    records = [ImageRecord(n, name, 64, 48, boxes[n]) for n, name in enumerate(NAMES)]
    dataset = DetectionDataset.from_records("", tmp_path / "pool", records, CLASSES, [0, 7])
    path = write_json(tmp_path / "drafts.json", convert_to_coco(dataset))
    selftrain_det.import_labels(path, tmp_path / "pool", tmp_path / "store")
    return replace(dataset, scores=None)


def export_drafts(tmp_path, label_format, name="review"):
    selftrain_det.export_labels(tmp_path / "store", tmp_path / name, format=label_format)
    return tmp_path / name


def list_boxes(dataset):
    names = (dataset.classes[label] for label in dataset.labels)
    return sorted(zip(names, dataset.boxes.round(2).tolist(), strict=True))


@pytest.mark.parametrize("label_format", ["coco", "yolo", "label-studio"])
def test_export_comes_back_as_labels(drafts, tmp_path, label_format):
    shutil.unpack_archive(export_drafts(tmp_path, label_format, "a.zip"), review := tmp_path / "b")
    if label_format == "label-studio":
        tasks = read_json(review / "tasks.json")
        submitted = [{"data": x["data"], "annotations": x["predictions"]} for x in tasks]
        review = write_json(review / "corrected.json", submitted)
    labeled = selftrain_det.check(review).labeled
    assert (len(labeled), list_boxes(labeled)) == (len(NAMES), list_boxes(drafts))
    originals = [np.asarray(read_image(drafts.get_path(n)).image, float) for n in range(len(NAMES))]
    for path in map(labeled.get_path, range(len(labeled))):
        assert path.suffix in (".jpg", ".png")
        assert min(np.abs(np.asarray(Image.open(path)) - x).mean() for x in originals) < 3
    assert 0 not in labeled.category_ids or label_format != "coco"


@pytest.mark.parametrize("label_format, importer", [("coco", "coco_instances"), ("yolo", "yolo")])
def test_datumaro_reads_the_export(drafts, tmp_path, label_format, importer):
    """CVAT imports datasets through Datumaro."""
    datumaro = pytest.importorskip("datumaro")
    dataset = datumaro.Dataset.import_from(str(export_drafts(tmp_path, label_format)), importer)
    labels = dataset.categories()[datumaro.AnnotationType.label]
    items = {item.id: item for item in dataset}.values()
    assert [item.media.data.shape for item in items] == [(48, 64, 3)] * len(NAMES)
    boxes = [
        (labels[x.label].name, np.round(x.points, 2).tolist()) for y in items for x in y.annotations
    ]
    assert sorted(boxes) == list_boxes(drafts)


def test_label_studio_validates_the_export(drafts, tmp_path):
    interface = pytest.importorskip("label_studio_sdk.label_interface")
    review = export_drafts(tmp_path, "label-studio")
    config = interface.LabelInterface((review / "label_config.xml").read_text())
    config.validate()
    for task in read_json(review / "tasks.json"):
        assert config.validate_task({"data": task["data"]})
        assert config.validate_prediction(task["predictions"][0])
