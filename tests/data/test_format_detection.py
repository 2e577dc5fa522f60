import subprocess
import sys
import tempfile
import unicodedata
from pathlib import Path

import pytest
from data import label_fixtures as fixtures
from data.label_fixtures import EXPECTED_BOXES, WRITERS, load_boxes, write_file, write_images
from hypothesis import given, settings
from hypothesis import strategies as st

from selftrain_det import UserError, check

class_names = st.text("ab,;\"'<&é猫0", min_size=1, max_size=4)
boxes = st.builds(
    lambda name, x, y, width, height: (name, x, y, x + width, y + height),
    class_names,
    *(st.integers(low, 80).map(lambda n: n / 4) for low in (0, 0, 8, 8)),
)


@pytest.mark.parametrize("write_labels", WRITERS)
@settings(max_examples=12)
@given(st.lists(boxes, min_size=1, max_size=4, unique=True), st.lists(boxes, max_size=1))
def test_round_trip_by_file_and_by_directory(write_labels, first, second):
    expected = {"a": first, "b c": second}
    with tempfile.TemporaryDirectory() as temporary_path:
        write_images(root := Path(temporary_path), expected)
        assert load_boxes(write_labels(root, expected)) == load_boxes(root) == expected


@pytest.mark.parametrize("write_labels", WRITERS)
@pytest.mark.parametrize(
    ("declared", "actual"),
    [
        ("img_1", "IMG_1"),
        ("é", unicodedata.normalize("NFD", "é")),
        ("%C3%A9%201", "é 1"),
    ],
)
def test_image_names_match_across_spellings(tmp_path, write_labels, declared, actual):
    write_images(tmp_path, [actual])
    write_labels(tmp_path, {declared: EXPECTED_BOXES["a"]})
    assert load_boxes(tmp_path) == {actual: EXPECTED_BOXES["a"]}


@pytest.mark.parametrize("write_labels", WRITERS)
@pytest.mark.parametrize(("labels", "images"), [("labels", "images"), ("Labels", "IMAGES")])
def test_labels_and_images_in_sibling_directories(tmp_path, write_labels, labels, images):
    write_images(tmp_path / images)
    write_labels(tmp_path / labels, EXPECTED_BOXES)
    assert load_boxes(tmp_path) == EXPECTED_BOXES


@pytest.mark.parametrize("write_labels", WRITERS)
def test_images_option(tmp_path, write_labels):
    write_images(tmp_path / "elsewhere")
    path = write_labels(tmp_path / "export", EXPECTED_BOXES)
    assert load_boxes(path, images=tmp_path / "elsewhere") == EXPECTED_BOXES


@pytest.mark.parametrize("write_labels", WRITERS)
def test_missing_image_is_not_replaced_from_another_directory(tmp_path, write_labels):
    write_images(tmp_path, ["b", "thumbnails/a"])
    with pytest.raises(UserError, match="missing image|no image|is missing"):
        load_boxes(write_labels(tmp_path, EXPECTED_BOXES))


def test_images_in_unknown_subdirectories_must_be_unique(tmp_path):
    write_images(tmp_path, ["photos/day/a", "photos/night/b"])
    path = fixtures.write_csv(tmp_path, EXPECTED_BOXES)
    assert load_boxes(path) == EXPECTED_BOXES
    assert fixtures.load_issue_kinds(path) == ["image directory inferred"]
    write_images(tmp_path / "masks")
    with pytest.raises(UserError, match="--images"):
        load_boxes(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("export.zip", "PK", "Extract it"),
        ("train.tfrecord", "x", "TFRecord.*Convert"),
        ("labels.xlsx", "PK", "Save it as CSV"),
        ("via.json", '{"a": {"regions": [{"shape_attributes": {}}]}}', "VGG.*COCO"),
        ("a.json", '{"objects": [{"classTitle": "cat"}]}', "Supervisely"),
        ("a.json", '[{"image_id": 1, "category_id": 1, "score": 1}]', "--predictions"),
        ("a.txt", "Car 0.0 0 -1.5 5 1 6 2 1.6 1.6 3.6 -0.6 1.7 46.7 -1.5\n", "KITTI"),
        ("a.txt", "8 12 40 12 40 36 8 36 small-vehicle 0\n", "DOTA"),
        ("gt.txt", "1,1,912,484,97,109,0,7,1\n", "MOT"),
        ("notes.doc", "x", "no labels of a known format"),
    ],
)
def test_unsupported_formats_are_named(tmp_path, name, content, message):
    for spec in (write_file(tmp_path / name, content), tmp_path):
        with pytest.raises(UserError, match=message):
            load_boxes(spec)


def test_ambiguous_directories_raise(tmp_path):
    write_images(tmp_path)
    path = fixtures.write_coco(tmp_path, EXPECTED_BOXES)
    write_file(tmp_path / "second.json", path.read_text())
    with pytest.raises(UserError, match=r"several candidates.*coco\.json.*second\.json"):
        load_boxes(tmp_path)
    fixtures.write_csv(tmp_path, EXPECTED_BOXES)
    with pytest.raises(UserError, match=r"several formats.*COCO.*CSV"):
        load_boxes(tmp_path)
    fixtures.write_voc(tmp_path, EXPECTED_BOXES)
    assert fixtures.load_issue_kinds(tmp_path) == ["several label formats"]


@pytest.mark.parametrize(
    ("write_labels", "name"), [(fixtures.write_voc, "b.xml"), (fixtures.write_labelme, "b.json")]
)
def test_corrupt_label_file_is_not_skipped(tmp_path, write_labels, name):
    write_images(tmp_path)
    write_file(write_labels(tmp_path, EXPECTED_BOXES) / name, "")
    with pytest.raises(UserError, match=f"{name} is not valid"):
        load_boxes(tmp_path)


def test_all_formats_merge(tmp_path):
    expected, specs = {}, []
    for index, write_labels in enumerate(WRITERS):
        part = {f"image{index}": [("cat", 8, 6, 24, 30), (f"class{index}", 32, 12, 48, 24)]}
        write_images(tmp_path / str(index), part)
        specs.append(write_labels(tmp_path / str(index), part))
        expected |= part
    data = check([*specs, specs[0]])
    assert fixtures.get_boxes_by_image(data.labeled) == expected
    assert len(data.labeled) == len(WRITERS)
    assert data.labeled.category_ids == tuple(range(1, len(WRITERS) + 2))
    assert data.labeled.box_areas.tolist() == pytest.approx([384, 192] * len(WRITERS))


def test_check_does_not_import_torch(tmp_path):
    write_images(tmp_path)
    fixtures.write_csv(tmp_path, EXPECTED_BOXES)
    script = "import sys, selftrain_det as s; s.check(sys.argv[1]); exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
