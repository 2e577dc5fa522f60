import pytest
from data.label_fixtures import load_boxes, load_issue_kinds, write_file, write_images

from selftrain_det import UserError
from selftrain_det.data.formats.results import read_detections
from selftrain_det.data.labeled import load_labeled

ROW = "0 .375 .5 .5 .5"
EXPECTED = {"a": [("cat", 8, 12, 40, 36)]}


def write_dataset(root, row=ROW, config="train: train/images\nnames: [cat, dog]\n"):
    write_images(root / "train/images", ["a"])
    write_file(root / "train/labels/a.txt", row)
    return write_file(root / "data.yaml", config)


@pytest.mark.parametrize(
    ("row", "extra"),
    [
        ("0 0,375 0,5 0,5 0,5", ""),
        ("0,.375,.5,.5,.5", ""),
        ("0, .375, .5, .5, .5", ""),
        ("0 .125 .25 .625 .25 .625 .75 .99", ""),
        (f"{ROW} .9 .9 .95 .95", "kpt_shape: [2, 2]"),
        (f"{ROW} .9 .9 .8 .95 .95 .7 .6", "kpt_shape: [2, 3]"),
        (f"{ROW} .9 .9 2 0 0 0", ""),
    ],
)
def test_row_types(tmp_path, row, extra):
    config = f"train: train/images\nnames: [cat]\n{extra}"
    assert load_boxes(write_dataset(tmp_path, row, config)) == EXPECTED


def test_pose_or_polygon_is_not_guessed(tmp_path):
    with pytest.raises(UserError, match="kpt_shape"):
        load_boxes(write_dataset(tmp_path, f"{ROW} .9 .9 1"))


def test_class_count_without_names(tmp_path):
    data, _ = load_labeled(write_dataset(tmp_path, config="train: train/images\nnc: 2"))
    assert (data.classes, data.category_ids) == (("class_0", "class_1"), (0, 1))


def test_parent_path_wins_as_in_ultralytics(tmp_path):
    write_dataset(tmp_path)
    config = "train: ../train/images\nnames: [cat]"
    assert load_boxes(write_dataset(tmp_path / "inner", "0 .5 .5 .1 .1", config)) == EXPECTED


@pytest.mark.parametrize(
    "paths",
    [
        "train: D:\\data\\pets\\train\\images",
        "path: /content/pets\ntrain: train/images",
        "Train: TRAIN/Images",
    ],
)
def test_paths_of_another_machine(tmp_path, paths):
    assert load_boxes(write_dataset(tmp_path, config=f"{paths}\nnames: [cat]")) == EXPECTED


def test_missing_split_does_not_resolve_to_another_one(tmp_path):
    write_images(tmp_path / "images", ["a"])
    write_file(tmp_path / "labels/a.txt", ROW)
    path = write_file(tmp_path / "data.yaml", "train: images\nval: /x/valid/images\nnames: [cat]")
    with pytest.raises(UserError, match="Cannot find the images.*/x/valid/images"):
        load_labeled(path, split="val")


def test_darknet_entry_points(tmp_path):
    write_images(tmp_path / "obj_train_data", ["a"])
    write_file(tmp_path / "obj_train_data/a.txt", ROW)
    specs = [
        write_file(
            tmp_path / "obj.data", "classes= 1\ntrain = data/train.txt\nnames=data/obj.names"
        ),
        write_file(tmp_path / "obj.names", "cat\r\n\r\n"),
        write_file(tmp_path / "train.txt", "data/obj_train_data/a.jpg"),
    ]
    assert [load_boxes(spec) for spec in (*specs, tmp_path)] == [EXPECTED] * 4
    write_file(tmp_path / "obj.names", "cat\n\ndog")
    with pytest.raises(UserError, match="no class name on line 2"):
        load_boxes(tmp_path)


def test_split_directory_uses_the_classes_of_its_dataset(tmp_path):
    path = write_dataset(tmp_path)
    assert load_boxes(tmp_path / "train") == EXPECTED
    path.unlink()
    with pytest.raises(UserError, match="no class names.*classes.txt"):
        load_boxes(tmp_path)


def test_images_without_label_files_are_reported(tmp_path):
    write_images(tmp_path / "train/images", ["b"])
    assert load_issue_kinds(write_dataset(tmp_path)) == ["images with no label file"]


def test_results_numbered_from_one(tmp_path):
    ground_truth, _ = load_labeled(write_dataset(tmp_path))
    result = {"image_id": "a", "category_id": 1, "bbox": [8, 12, 32, 24], "score": 0.9}

    def read_labels(*results):
        return read_detections(
            write_file(tmp_path / "p.json", results), ground_truth
        ).labels.tolist()

    assert read_labels(result | {"file_name": "a.jpg"}) == [0]
    assert read_labels(result, result | {"category_id": 2}) == [0, 1]
    assert read_labels(result, result | {"category_id": 0}) == [1, 0]
    with pytest.raises(UserError, match="offset by 1"):
        read_labels(result)
