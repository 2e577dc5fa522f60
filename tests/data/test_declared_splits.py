import pytest
from data import label_fixtures as fixtures
from data.label_fixtures import EXPECTED_BOXES, WRITERS, load_boxes, write_file, write_images

from selftrain_det import UserError, check
from selftrain_det.data.validation import validate_data

BOXES = EXPECTED_BOXES["a"]
STEMS = {"train": ["a", "b"], "valid": ["c"], "test": ["d"]}


def list_stems(files):
    return [files.get_path(index).stem for index in range(len(files))]


def write_splits(root, write_labels, images="{}", labels="{}"):
    for split, stems in STEMS.items():
        write_images(root / images.format(split), stems)
        write_labels(root / labels.format(split), dict.fromkeys(stems, BOXES))


def assert_splits_are_used(spec, root):
    write_images(root / "pool", ["e"])
    data = check(spec, unlabeled=root)
    assert not [issue for issue in data.problems if issue.fatal]
    actual = [list_stems(part) for part in (data.labeled, data.validation, data.unlabeled)]
    assert actual == [["a", "b"], ["c"], ["e"]]
    assert list(load_boxes(spec, split="val")) == ["c"]
    assert list(load_boxes(f"{spec}:test")) == ["d"]


@pytest.mark.parametrize("write_labels", WRITERS)
@pytest.mark.parametrize(
    "layout", [("{}", "{}"), ("{}/images", "{}/labels"), ("images/{}", "labels/{}")]
)
def test_split_directories(tmp_path, write_labels, layout):
    write_splits(tmp_path, write_labels, *layout)
    assert_splits_are_used(tmp_path, tmp_path)


def test_coco_root(tmp_path):
    for split, stems in STEMS.items():
        write_images(tmp_path / f"{split}2017", stems)
        path = fixtures.write_coco(tmp_path / "annotations", dict.fromkeys(stems, BOXES))
        write_file(path.with_name(f"captions_{split}2017.json"), path.read_text())
        path.rename(path.with_name(f"instances_{split}2017.json"))
    assert_splits_are_used(tmp_path, tmp_path)


def write_data_yaml(root, validation="valid"):
    write_splits(root, fixtures.write_yolo_labels, "images/{}", "labels/{}")
    splits = f"train: images/train\nval: images/{validation}\ntest: images/test\n"
    return write_file(root / "data.yaml", f"{splits}names: [cat, dog]")


def test_data_yaml(tmp_path):
    assert_splits_are_used(path := write_data_yaml(tmp_path), tmp_path)
    (tmp_path / "labels/test/d.txt").unlink()
    data = validate_data([path], use_own_validation=False)
    assert (data.validation, list_stems(data.test_images)) == (None, ["d"])
    assert list_stems(check(path, val=f"{path}:train").validation) == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "kinds"), [("train", []), ("gone", ["validation split not found"])]
)
def test_repeated_or_absent_validation_split_is_not_used(tmp_path, name, kinds):
    data = check(write_data_yaml(tmp_path, name))
    assert (data.validation, [issue.kind for issue in data.problems]) == (None, kinds)


def test_one_image_directory_for_all_yolo_splits(tmp_path):
    path = write_data_yaml(tmp_path / "dataset")
    write_images(tmp_path / "photos", "abcd")
    data = check(path, images=tmp_path / "photos")
    assert (list_stems(data.labeled), list_stems(data.validation)) == (["a", "b"], ["c"])


def test_splits_given_for_training_are_trained_on(tmp_path):
    path = write_data_yaml(tmp_path)
    data = check([path, f"{path}:val", f"{path}:test"])
    assert (list_stems(data.labeled), data.validation) == (list("abcd"), None)


@pytest.mark.parametrize(
    "lists",
    [
        {"train": "a\nb", "val": "c", "trainval": "a\nb\nc", "test": "d", "cat_train": "a 1"},
        {"trainval": "a\nb\nc", "val": "c", "test": "d"},
        {"Validation": "C.jpg", "Test": "/old/JPEGImages/d.jpg", "train": ""},
    ],
)
@pytest.mark.parametrize("subdirectory", ["", "VOCdevkit/VOC2007"])
def test_voc_image_sets(tmp_path, lists, subdirectory):
    root = tmp_path / subdirectory
    write_splits(root, fixtures.write_voc, "JPEGImages", "Annotations")
    for name, text in lists.items():
        write_file(root / f"ImageSets/Main/{name}.txt", text)
    assert_splits_are_used(tmp_path, tmp_path)
    assert list(load_boxes(root / "Annotations")) == list("abcd")


def test_splits_within_a_file(tmp_path):
    rows = [f"{stem}.jpg,cat,8,6,24,30,{split}" for split in STEMS for stem in STEMS[split]]
    path = write_file(tmp_path / "all.csv", "\n".join(["image,class,x1,y1,x2,y2,split", *rows]))
    for split, stems in STEMS.items():
        write_images(tmp_path / "images" / split, stems)
    assert_splits_are_used(path, tmp_path)
    box = '<box label="cat" xtl="8" ytl="6" xbr="24" ybr="30"/>'
    images = [f'<image name="{x}.jpg" subset="{s}">{box}</image>' for s in STEMS for x in STEMS[s]]
    path = write_file(tmp_path / "all.xml", f"<annotations>{''.join(images)}</annotations>")
    assert_splits_are_used(path, tmp_path)


def test_copies_of_test_images_are_not_trained_on(tmp_path):
    write_splits(tmp_path, fixtures.write_voc)
    write_images(tmp_path / "test", ["b"])
    assert list_stems(check(tmp_path).labeled) == ["a"]


def test_lone_test_split_must_be_named_for_training(tmp_path):
    write_images(tmp_path / "test")
    fixtures.write_voc(tmp_path / "test", EXPECTED_BOXES)
    assert load_boxes(tmp_path, split="val") == EXPECTED_BOXES
    with pytest.raises(UserError, match=f"no split `train`.*{tmp_path}:test"):
        check(tmp_path)


def test_class_that_only_the_validation_split_has(tmp_path):
    write_splits(tmp_path, fixtures.write_voc)
    fixtures.write_voc(tmp_path / "valid", {"c": [("ant", 8, 6, 24, 30)]})
    data = check(tmp_path)
    assert (data.labeled.classes, data.labeled.category_ids) == (("cat", "dog", "ant"), (1, 2, 3))


def test_validation_without_boxes_is_fatal(tmp_path):
    path = write_data_yaml(tmp_path)
    write_file(tmp_path / "labels/valid/c.txt", "0 .5 .5 0 0")
    for data in (check(path), check(path, val=path)):
        assert [issue.kind for issue in data.problems if issue.fatal] == ["no validation boxes"]
