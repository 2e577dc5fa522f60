"""The shape types and extensions that each labeling tool exports."""

import numpy as np
import pytest
from data.label_fixtures import load_boxes, load_issue_kinds, write_file, write_images
from PIL import ExifTags, Image
from pycocotools import mask

from selftrain_det import UserError
from selftrain_det.data.formats.results import read_detections
from selftrain_det.data.labeled import load_labeled
from support import save_image

BOX = ("cat", 8, 12, 40, 36)
RLE = {"size": [48, 64], "counts": [8 * 48 + 12, *[24, 24] * 31, 24, 24 * 48 + 12]}


@pytest.fixture(autouse=True)
def _images(tmp_path):
    write_images(tmp_path, ["a"])


def write_annotations(directory, *annotations, **extra):
    document = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 64, "height": 48}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": 1, "category_id": 1} | item for item in annotations],
    }
    return write_file(directory / "labels.json", document | extra)


@pytest.mark.parametrize(
    "annotation",
    [
        {"bbox": [8, 12, 40, 36], "bbox_mode": "BoxMode.XYXY_ABS"},
        {"bbox": [8, 12, 32, 24], "bbox_mode": 1},
        {"bbox": [24, 24, 24, 32, 90], "bbox_mode": 4},
        {"bbox": [12, 8, 24, 32], "attributes": {"rotation": 270}},
        {"bbox": [], "segmentation": [[8, 12, 9, 13, 9, 12], [40, 36, 30, 30, 35, 30]]},
        {"segmentation": RLE},
        {"segmentation": RLE | {"counts": mask.frPyObjects(RLE, 48, 64)["counts"].decode()}},
    ],
)
def test_coco_box_encodings(tmp_path, annotation):
    assert load_boxes(write_annotations(tmp_path, annotation)) == {"a": [BOX]}


@pytest.mark.parametrize(
    ("extra", "ignored"),
    [
        ({}, True),
        ({"attributes": {"occluded": False}}, False),
        ({"attributes": {"occluded": False, "is_crowd": True}}, True),
        ({"attributes": {"occluded": False}, "segmentation": []}, True),
    ],
)
def test_cvat_masks_are_objects_and_crowds_are_ignored(tmp_path, extra, ignored):
    annotation = {"bbox": [8, 12, 32, 24], "iscrowd": 1, "segmentation": RLE} | extra
    assert load_labeled(write_annotations(tmp_path, annotation))[0].ignored.tolist() == [ignored]


def test_repeated_boxes_are_dropped_unless_their_masks_differ(tmp_path):
    box = {"bbox": [8, 12, 32, 24], "area": 500}
    path = write_annotations(tmp_path, box, box | {"area": 100}, box)
    assert load_labeled(path)[0].box_areas.tolist() == [500, 100]
    assert load_issue_kinds(path) == ["duplicate box"]


def test_normalized_coco_boxes_raise(tmp_path):
    with pytest.raises(UserError, match="normalized"):
        load_labeled(write_annotations(tmp_path, {"bbox": [0.1, 0.2, 0.5, 0.5]}))


def test_ground_truth_is_upright_without_validating_images(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save_image(tmp_path / "a.jpg", exif=exif)
    path = write_annotations(tmp_path, {"bbox": [8, 12, 32, 24]})
    assert load_boxes(path, open_images=False) == {"a": [("cat", 12, 8, 36, 40)]}
    (tmp_path / "a.jpg").unlink()
    assert load_boxes(path, open_images=False) == {"a": [BOX]}


def test_detections_match_ground_truth_whose_file_name_differs_in_case(tmp_path):
    (tmp_path / "a.jpg").rename(tmp_path / "A.JPG")
    path = write_annotations(tmp_path, {"bbox": [8, 12, 32, 24], "score": 0.5})
    assert read_detections(path, load_labeled(path)[0]).scores.tolist() == [0.5]


@pytest.mark.parametrize(
    "shape",
    [
        "<polygon><pt><x>8</x><y>36</y></pt><pt><x>40</x><y>12</y></pt></polygon>",
        f"<robndbox><cx>24</cx><cy>24</cy><w>24</w><h>32</h><angle>{np.pi / 2}</angle></robndbox>",
        "<bndbox><xmin>12</xmin><ymin>8</ymin><xmax>36,0</xmax><ymax>40</ymax></bndbox><attributes>"
        "<attribute><name>rotation</name><value>90.0</value></attribute></attributes>",
    ],
)
def test_voc_shapes(tmp_path, shape):
    write_file(
        tmp_path / "a.xml", f"<annotation><object><name>cat</name>{shape}</object></annotation>"
    )
    assert load_boxes(tmp_path) == {"a": [BOX]}


def test_voc_filename_selects_among_images_of_one_stem(tmp_path):
    save_image(tmp_path / "a.png")
    write_file(
        tmp_path / "a.xml",
        "<annotation><filename>a.jpg</filename><object><name>cat</name><bndbox><xmin>1</xmin>"
        "<ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox></object></annotation>",
    )
    assert load_labeled(tmp_path)[0].get_name(0) == "a.jpg"


@pytest.mark.parametrize(
    "shapes",
    [
        '<box label="cat" xtl="12" ytl="8" xbr="36" ybr="40" rotation="90.00"/><tag label="day"/>',
        '<polygon label="cat" points="8,12;40,20;20,36"/><points label="cat" points="1,1"/>',
        '<ellipse label="cat" cx="24" cy="24" rx="12" ry="16" rotation="90"/>',
        '<mask label="cat" rle="0, 768" left="8" top="12" width="32" height="24"/>',
        '<polygon label="cat" group_id="1" points="8,12;9,20;9,13"/>'
        + '<polygon label="cat" group_id="1" points="40,36;30,30;35,30"/>',
    ],
)
def test_cvat_shapes(tmp_path, shapes):
    labels = "<label><name>dog</name></label><label><name>cat</name></label>"
    path = write_file(
        tmp_path / "annotations.xml",
        f"<annotations><meta><job><labels>{labels}</labels></job></meta>"
        f'<image name="a.jpg" width="64" height="48">{shapes}</image></annotations>',
    )
    assert load_boxes(path) == {"a": [BOX]}
    assert load_labeled(path)[0].classes == ("dog", "cat")


def test_cvat_tracks(tmp_path):
    for frame in (3, 4):
        save_image(tmp_path / f"images/frame_00000{frame}.PNG", frame)
    box = '<box frame="{}" outside="{}" xtl="8" ytl="12" xbr="40" ybr="36"/>'
    track = f'<track label="cat">{box.format(3, 0)}{box.format(4, 1)}</track>'
    path = write_file(tmp_path / "annotations.xml", f"<annotations>{track}</annotations>")
    assert load_boxes(path) == {"frame_000003": [BOX], "frame_000004": []}


def test_labelme_shapes(tmp_path):
    shapes = [
        {"label": "cat", "points": [[8, 12], [9, 20], [9, 13]], "group_id": 0},
        {"label": "cat", "points": [[40, 36], [30, 30], [35, 30]], "group_id": 0},
        {"label": "ball", "points": [[20, 20], [23, 24]], "shape_type": "circle"},
        {"label": "eye", "points": [[20, 20]], "shape_type": "point"},
    ]
    path = write_file(tmp_path / "json/x.json", {"shapes": shapes, "imagePath": "..\\a.jpg"})
    assert load_boxes(path) == {"a": [BOX, ("ball", 15, 15, 25, 25)]}
    assert load_issue_kinds(path) == ["shape without a box"]


def build_task(*values, image="/data/local-files/?d=photos/a.jpg"):
    size = {"id": "r", "original_width": 64, "original_height": 48}
    return {
        "data": {"img": image},
        "annotations": [{"result": [size | {"value": v} for v in values]}],
    }


RECTANGLE = {"x": 12.5, "y": 25, "width": 50, "height": 50}


@pytest.mark.parametrize(
    "values",
    [
        [RECTANGLE, RECTANGLE | {"labels": ["cat"]}, RECTANGLE | {"choices": ["blurred"]}],
        [{"x": 62.5, "y": 25, "width": 37.5, "height": 200 / 3, "rotation": 90, "labels": ["cat"]}],
        [{"points": [[12.5, 25], [62.5, 30], [20, 75]], "polygonlabels": ["cat"]}],
        [{"x": 37.5, "y": 50, "radiusX": 25, "radiusY": 25, "ellipselabels": ["cat"]}],
    ],
)
def test_label_studio_shapes(tmp_path, values):
    assert load_boxes(write_file(tmp_path / "export.json", [build_task(*values)])) == {"a": [BOX]}


def test_label_studio_reads_only_submitted_annotations(tmp_path):
    task = build_task(RECTANGLE | {"rectanglelabels": ["cat"]})
    task["annotations"].append({"was_cancelled": True, "result": []})
    unannotated = {"data": {"image": "b.jpg"}, "annotations": [], "predictions": [{"result": []}]}
    path = write_file(tmp_path / "export.json", [task, unannotated])
    assert (load_boxes(path), load_issue_kinds(path)) == ({"a": [BOX]}, ["unannotated task"])
    with pytest.raises(UserError, match="brush"):
        load_boxes(write_file(path, [build_task({"rle": [0], "brushlabels": ["cat"]})]))


def test_label_studio_json_min(tmp_path):
    rows = [{"image": "s3://bucket/a.jpg", "label": [RECTANGLE | {"rectanglelabels": ["cat"]}]}]
    assert load_boxes(write_file(tmp_path / "export.json", rows)) == {"a": [BOX]}


def test_metadata_jsonl_numeric_classes_and_corners(tmp_path):
    row = {"file_name": "a.jpg", "objects": {"bbox": [[8, 12, 32, 24]] * 2, "categories": [10, 2]}}
    data, _ = load_labeled(path := write_file(tmp_path / "metadata.jsonl", row))
    assert (data.classes, data.category_ids) == (("2", "10"), (2, 10))
    assert data.labels.tolist() == [1, 0]
    row["objects"] = [{"bbox": [30, 20, 60, 40], "label": "cat"}]
    with pytest.raises(UserError, match="look like corners"):
        load_labeled(write_file(path, row))
