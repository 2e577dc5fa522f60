import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from data.label_fixtures import EXPECTED_BOXES, get_boxes_by_image, load_boxes, write_images
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from selftrain_det import UserError, check
from selftrain_det.data.formats.coco import convert_to_coco
from selftrain_det.data.formats.review import write_review_dataset
from selftrain_det.data.labeled import load_labeled
from selftrain_det.structures.dataset import Box, DetectionDataset, ImageRecord, merge_datasets
from selftrain_det.utils.parsers import MAX_JSON_BYTES
from support import SHARED_DIRECTORY, requires_shared_data, save_image, write_json


def build_coco(prefix=""):
    return {
        "images": [
            {"id": n, "file_name": f"{prefix}{name}.jpg", "width": 64, "height": 48}
            for n, name in enumerate(EXPECTED_BOXES)
        ],
        "categories": [{"id": 90, "name": "dog"}, {"id": 7, "name": "cat"}],
        "annotations": [
            {
                "id": 0,
                "image_id": 0,
                "category_id": 7,
                "bbox": [8, 6, 16, 24],
                "segmentation": [[1]],
            },
            {
                "id": 1,
                "image_id": 0,
                "category_id": 90,
                "bbox": [32, 12, 16, 12],
                "segmentation": [],
            },
        ],
    }


@pytest.mark.parametrize(
    ("labels", "images", "prefix"),
    [
        ("train/_annotations.coco.json", "train", ""),
        ("annotations/instances_default.json", "images/default", ""),
        ("annotations/instances_default.json", "images", ""),
        ("annotations/instances_val2017.json", "val2017", ""),
        ("result.json", "images", "images\\"),
        ("result.json", "images", "/data/upload/3/"),
    ],
)
def test_coco_image_directory_layouts(tmp_path, labels, images, prefix):
    write_images(tmp_path / images)
    (tmp_path / labels).parent.mkdir(exist_ok=True)
    assert load_boxes(write_json(tmp_path / labels, build_coco(prefix))) == EXPECTED_BOXES


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_coco_value_and_encoding_variants(tmp_path, encoding):
    write_images(tmp_path)
    document = build_coco()
    document["categories"] = [{"id": 0, "name": "pets", "supercategory": "none"}] + [
        category | {"supercategory": "pets"} for category in document["categories"]
    ]
    document["images"][0].update(width=None, height=None)
    document["annotations"][0].update(image_id="0", category_id=7.0, bbox=["8", 6.0, 1.6e1, 24])
    (path := tmp_path / "a.json").write_text(
        json.dumps(document, indent=1), encoding, newline="\r\n"
    )
    assert load_boxes(path) == EXPECTED_BOXES
    data, _ = load_labeled(path)
    assert (data.classes, data.category_ids) == (("cat", "dog"), (7, 90))


def to_voc(name, *corners, extra=""):
    edges = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    return (
        f"<name>{name}</name>{extra}<bndbox>{''.join(f'<{t}>{v}</{t}>' for t, v in edges)}</bndbox>"
    )


@pytest.mark.parametrize("filename", ["a.jpg", "a", "b.jpg", "C:\\old\\gone.png"])
def test_voc_filename_variants(tmp_path, filename):
    write_images(tmp_path / "JPEGImages")
    (directory := tmp_path / "Annotations").mkdir()
    part = f"<part>{to_voc('head', 1, 1, 5, 5)}</part>"
    (directory / "a.xml").write_text(
        f"\ufeff<annotation>\r\n<filename>{filename}</filename>"
        f"<object>{to_voc('cat', '8.0', 6, '2.4e1', 30, extra=part)}</object>"
        f"<object>{to_voc(' dog ', 32, 12, 48, 24, extra='<difficult>1</difficult>')}</object>"
        "</annotation>"
    )
    (directory / "b.xml").write_text("<annotation/>")
    (directory / "._a.xml").write_bytes(b"\0")
    (list_file := tmp_path / "ImageSets/Main/train.txt").parent.mkdir(parents=True)
    list_file.write_text("\ufeffa  1\r\n\r\nb.jpg\r\n")
    assert load_boxes(tmp_path) == load_boxes(list_file) == EXPECTED_BOXES
    assert load_labeled(list_file)[0].ignored.tolist() == [False, True]


def write_yolo_dataset(root, names="[cat, dog]", train="images/train"):
    write_images(root / "images/train")
    (labels := root / "labels/train").mkdir(parents=True)
    (labels / "a.txt").write_text("\ufeff0 .25 .375 2.5e-1 .5\r\n\r\n1.0 .5 .25 .75 .25 .6 .5\r\n")
    (labels / "classes.txt").write_text("cat\ndog\n")
    (root / "data.yaml").write_text(f"path: /gone\ntrain: {train}\nnames: {names}\n")
    return root / "data.yaml"


@pytest.mark.parametrize("names", ["[cat, dog]", "{1: dog, 0: cat}"])
@pytest.mark.parametrize("train", ["images/train", "images\\train", "../images/train", "list.txt"])
def test_yolo_path_and_names_variants(tmp_path, names, train):
    (tmp_path / "list.txt").write_text("./images/train/a.jpg\nimages\\train\\b.jpg\n")
    assert load_boxes(f"{write_yolo_dataset(tmp_path, names, train)}:train") == EXPECTED_BOXES


def test_yolo_class_names_are_strings(tmp_path):
    assert load_labeled(write_yolo_dataset(tmp_path, "[no, 007]"))[0].classes == ("no", "007")


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("a.txt", "5 .5 .5 .1 .1", "line 1: .*no class 5"),
        ("a.txt", "\n0 30 20 10 10", "line 2: .*pixels"),
        ("a.txt", "0 .5 .5 wide .1", "wide"),
        ("gone.txt", "0 .5 .5 .1 .1", "have no image.*gone"),
    ],
)
def test_invalid_yolo_labels_raise(tmp_path, file, text, cause):
    spec = write_yolo_dataset(tmp_path)
    (tmp_path / "labels/train" / file).write_text(text)
    with pytest.raises(UserError, match=cause):
        load_labeled(spec)


def test_registered_names(tmp_path):
    write_images(tmp_path)
    box = {"bbox": [8, 6, 16, 24], "bbox_mode": BoxMode.XYWH_ABS, "category_id": 0}
    DatasetCatalog.register(
        "pets", lambda: [{"file_name": tmp_path / "a.jpg", "annotations": [box]}]
    )
    MetadataCatalog.get("pets").thing_classes = ["cat"]
    assert load_boxes("pets") == {"a": EXPECTED_BOXES["a"][:1]}


def test_invalid_boxes_are_dropped_or_reported(tmp_path):
    write_images(tmp_path)
    document = build_coco()
    for box in (
        [5, 5, 0, 9],
        [9, 9, -4, 4],
        [70, 5, 9, 9],
        [60, 40, 9, 9],
        [1, 1, float("nan"), 2],
    ):
        document["annotations"].append({"image_id": 1, "category_id": 7, "bbox": box})
    summary = check(write_json(tmp_path / "a.json", document)).as_json()
    assert summary["boxes"] == 3
    assert sorted(problem["kind"] for problem in summary["problems"]) == [
        "box outside the image",
        "box partly outside the image",
        *["box with no area"] * 3,
        "malformed mask",
    ]


def test_exif_orientation_is_applied_and_size_mismatch_raises(tmp_path):
    write_images(tmp_path)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save_image(tmp_path / "a.jpg", exif=exif)
    assert load_boxes(write_json(tmp_path / "a.json", build_coco()))["a"][0] == (
        "cat",
        18,
        8,
        42,
        24,
    )
    save_image(tmp_path / "a.jpg", size=(48, 64))
    with pytest.raises(UserError, match=r"a\.jpg.*says 64x48.*48x64"):
        load_boxes(tmp_path / "a.json")


def test_missing_and_corrupt_images_raise(tmp_path):
    (tmp_path / "a.jpg").touch()
    with pytest.raises(UserError, match=rf"(?s)a\.jpg: it is empty.*b\.jpg.*not in {tmp_path}"):
        load_boxes(write_json(tmp_path / "a.json", build_coco()))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[" * 200_000, "nested past the limit"),
        ('{"images": [', "not valid JSON"),
        ("[]", "not a COCO label file"),
        (json.dumps(build_coco() | {"images": []}), "lists no image"),
        (json.dumps(build_coco() | {"annotations": [3]}), "malformed"),
        (
            json.dumps(build_coco() | {"images": build_coco()["images"] * 2}),
            "two images have this id",
        ),
    ],
    ids=range(6),
)
def test_invalid_coco_files_raise(tmp_path, text, cause):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(UserError, match=cause):
        load_labeled(tmp_path / "a.json")


def test_file_size_limit(tmp_path):
    with (tmp_path / "a.json").open("wb") as file:
        file.truncate(MAX_JSON_BYTES + 1)
    with pytest.raises(UserError, match="larger than the limit"):
        load_labeled(tmp_path / "a.json")


boxes = st.builds(
    lambda x, y, w, h, label: Box(x, y, x + w, y + h, label),
    *(st.integers(low, 80).map(lambda n: n / 4) for low in (0, 0, 5, 5)),
    st.integers(0, 2),
)
class_names = st.lists(st.text("ab:#'<é猫0-", min_size=1), min_size=3, max_size=3, unique=True)


@given(st.lists(st.lists(boxes, max_size=4, unique=True), min_size=2, max_size=2), class_names)
def test_round_trips(boxes_by_image, classes):
    with tempfile.TemporaryDirectory() as temporary_path:
        write_images(root := Path(temporary_path))
        records = [
            ImageRecord(n, f"{n}.jpg", 64, 48, image_boxes)
            for n, image_boxes in zip(EXPECTED_BOXES, boxes_by_image, strict=True)
        ]
        data = DetectionDataset.from_records("generated", root, records, classes, [0, 7, 90])
        write_review_dataset(data, "yolo", root / "yolo", ())
        assert load_boxes(write_json(root / "a.json", convert_to_coco(data))) == get_boxes_by_image(
            data
        )
        assert load_boxes(root / "yolo/data.yaml") == get_boxes_by_image(data)
        swapped = data.take(np.array([1, 0]))
        assert (
            get_boxes_by_image(swapped)
            == get_boxes_by_image(merge_datasets([data, swapped]))
            == get_boxes_by_image(data)
        )


@requires_shared_data
def test_bccd_is_the_same_in_every_format(tmp_path):
    data, _ = load_labeled(SHARED_DIRECTORY / "datasets/bccd/Annotations")
    assert (len(data), len(data.boxes)) == (364, 4886)
    write_review_dataset(data, "yolo", tmp_path / "yolo", ())
    assert load_boxes(
        write_json(tmp_path / "a.json", convert_to_coco(data)), images=data.root
    ) == get_boxes_by_image(data)
    assert load_boxes(tmp_path / "yolo/data.yaml") == get_boxes_by_image(data)


@requires_shared_data
def test_shared_input_cases():
    command = [sys.executable, SHARED_DIRECTORY / "scripts/check-input-cases"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
