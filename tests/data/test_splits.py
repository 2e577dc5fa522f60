"""Duplicate detection, near-duplicate groups and the stratified hold-out."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw

from selftrain_det import UserError
from selftrain_det.data import duplicates
from selftrain_det.data.labeled import load_labeled
from selftrain_det.data.metadata import read_metadata
from selftrain_det.data.near_duplicates import find_near_duplicates, group_near_duplicates
from selftrain_det.data.pools import scan_images
from selftrain_det.data.splits import split_dataset
from selftrain_det.data.synthetic import generate_shapes
from selftrain_det.structures.dataset import Box, DetectionDataset, ImageRecord
from support import SHARED_DIRECTORY, requires_shared_data


def write_dataset(directory, samples, *, shuffle_names=True):
    """Write (image, boxes) samples. Shuffled names hide which frames are consecutive."""
    directory.mkdir(exist_ok=True)
    rng, records = np.random.default_rng(0), []
    for index, (image, boxes) in enumerate(samples):
        name = f"{rng.integers(10**12) if shuffle_names else index}.jpg"
        image.save(directory / name, quality=90)
        records.append(ImageRecord(index, name, *image.size, boxes))
    return DetectionDataset.from_records(directory, directory, records, "abc", (1, 2, 3))


def generate_texture(rng, size):
    coarse = rng.integers(30, 200, (size[1] // 12, size[0] // 12, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def generate_clip(seed, frame_count, step=3, label=0):
    """Yield frames of a panning camera, with sensor noise and changing exposure."""
    rng = np.random.default_rng(seed)
    scene = np.asarray(generate_texture(rng, (128 + step * frame_count, 96)))
    corners = [(x, rng.integers(70)) for x in range(rng.integers(30), scene.shape[1], 50)]
    for left in np.arange(frame_count) * step:
        pixels = scene[:, left : left + 128] * rng.uniform(0.8, 1.2) + rng.normal(
            0, 6, (96, 128, 3)
        )
        boxes = [Box(x - left, y, x - left + 20, y + 20, label) for x, y in corners]
        yield (
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)),
            [box for box in boxes if 0 <= box.left <= 108],
        )


def draw_objects(seed, background, object_count, size=12, fill=(230, 230, 230)):
    image, rng = background.copy(), np.random.default_rng(seed)
    corners = rng.integers(np.subtract(image.size, size), size=(object_count, 2)).tolist()
    for x, y in corners:
        ImageDraw.Draw(image).rectangle((x, y, x + size - 1, y + size - 1), fill)
    return image, [Box(x, y, x + size, y + size, 0) for x, y in corners]


def find_duplicate_names(directory):
    images, originals = (scan_images([directory / name]) for name in ("images", "originals"))
    matches = duplicates.find_duplicates(read_metadata(images), read_metadata(originals))
    return {images.get_name(index): originals.get_name(match) for index, match in matches.items()}


@pytest.fixture
def directories(tmp_path):
    for name in ("images", "originals"):
        (tmp_path / name).mkdir()
    return tmp_path / "images", tmp_path / "originals"


def test_small_objects_distinguish_large_images(tmp_path, directories):
    images, originals = directories
    background = Image.new("L", (8000, 6000), 110)
    for seed, directory in enumerate([images, images, originals, originals]):
        image, _ = draw_objects(seed, background, 2, fill=170)
        image.save(directory / f"{seed}.jpg", quality=90)
    image.save(images / "reencoded.jpg", quality=50)
    image.resize((2999, 2249)).save(images / "resized.jpg")
    image.resize((1600, 1200)).save(images / "small.png")
    draw_objects(9, background, 2, fill=170)[0].resize((1600, 1200)).save(images / "distinct.png")
    expected = dict.fromkeys(["reencoded.jpg", "resized.jpg", "small.png"], "3.jpg")
    assert find_duplicate_names(tmp_path) == expected


def test_copies_are_found_among_equal_signatures(tmp_path, directories, monkeypatch):
    images, originals = directories
    background, expected, decoded_paths = Image.new("RGB", (640, 480), "gray"), {}, []
    for seed in range(80):
        image, _ = draw_objects(seed, background, 2, size=6)
        image.save((images if seed % 2 else originals) / f"{seed}.jpg", quality=95)
        if seed % 16 == 0:
            image.resize((480, 360)).save(images / f"copy{seed}.jpg", quality=60)
            expected[f"copy{seed}.jpg"] = f"{seed}.jpg"
    read_image = duplicates.read_image
    monkeypatch.setattr(
        duplicates, "read_image", lambda *args: decoded_paths.append(args) or read_image(*args)
    )
    assert find_duplicate_names(tmp_path) == expected
    assert len(decoded_paths) <= 85 + 4 * len(expected)


@pytest.mark.parametrize("size", [(160, 120), (208, 208), (544, 408)])
def test_resized_copies_with_sharp_edges_are_found(tmp_path, directories, size):
    images, originals = directories
    for seed in range(5):
        image, _ = draw_objects(seed, Image.new("RGB", (320, 240)), 60, 7, fill="white")
        image.save(originals / f"{seed}.jpg", quality=95)
        image.resize(size).save(images / f"{seed}.jpg")
    assert find_duplicate_names(tmp_path) == {f"{seed}.jpg": f"{seed}.jpg" for seed in range(5)}


def test_objects_of_the_background_luminance_distinguish_images(tmp_path, directories):
    background = Image.new("RGB", (640, 480), (76, 76, 76))
    for seed, directory in enumerate(directories):
        draw_objects(seed, background, 1, fill=(255, 0, 0))[0].save(directory / "a.png")
    assert find_duplicate_names(tmp_path) == {}


@pytest.mark.parametrize("step", [0, 2, 6])
def test_video_clips_stay_on_one_side(tmp_path, step):
    frames = [frame for clip in range(10) for frame in generate_clip(clip, 12, step, clip % 2)]
    dataset, clips = write_dataset(tmp_path, frames), np.arange(120) // 12
    groups = group_near_duplicates(dataset)
    assert np.array_equal(groups[:, None] == groups, clips[:, None] == clips)
    for seed in range(5):
        train, validation = split_dataset(dataset, 0.2, seed)
        assert not set(clips[train]) & set(clips[validation])
        assert sorted(clips[validation[::12]] % 2) == [0, 1]


def test_copies_with_different_labels_share_a_group(tmp_path):
    samples = [next(generate_clip(seed, 1)) for seed in range(8)]
    samples += [(samples[0][0].resize((256, 192)), []), (samples[1][0], samples[2][1]), samples[3]]
    dataset = write_dataset(tmp_path, samples)
    shutil.copy(dataset.get_path(3), dataset.get_path(10))
    assert group_near_duplicates(dataset).tolist() == [*range(8), 0, 1, 3]


@pytest.mark.parametrize("size", [(64, 64), (640, 480)])
@pytest.mark.parametrize("object_count", [1, 3])
@pytest.mark.parametrize("is_textured", [False, True])
def test_common_background_does_not_merge_images(tmp_path, size, object_count, is_textured):
    texture = generate_texture(np.random.default_rng(0), size)
    background = texture if is_textured else Image.new("RGB", size, "gray")
    samples = (draw_objects(seed, background, object_count) for seed in range(150))
    group_sizes = np.bincount(group_near_duplicates(write_dataset(tmp_path, samples)))
    assert group_sizes.max() <= 8
    assert len(group_sizes) >= 100


def test_small_objects_that_drift_on_a_plain_background_share_a_group(tmp_path):
    samples = []
    for seed in range(8):
        image, boxes = draw_objects(seed, Image.new("RGB", (640, 480), "gray"), 3)
        for shift in (0, 5, 10, 15):
            shifted = [
                box._replace(left=box.left + shift, right=box.right + shift) for box in boxes
            ]
            samples.append((image.rotate(0, translate=(shift, 0), fillcolor="gray"), shifted))
    assert group_near_duplicates(write_dataset(tmp_path, samples)).tolist() == [
        index // 4 for index in range(32)
    ]


def test_split_is_stratified_seeded_and_complete(tmp_path):
    dataset = generate_shapes(tmp_path, "images", 200, seed=0, image_size=64)
    assert group_near_duplicates(dataset).max() >= 197
    splits = [split_dataset(dataset, 0.25, seed) for seed in (0, 0, 1)]
    for train, validation in splits:
        assert np.array_equal(train, np.setdiff1d(np.arange(200), validation))
        assert np.array_equal(validation, np.unique(validation))
        assert len(validation) == 50
        counts = dataset.take(validation).count_boxes_by_class()
        assert counts / dataset.count_boxes_by_class() == pytest.approx([0.25] * 3, abs=0.05)
    assert np.array_equal(splits[0][1], splits[1][1])
    assert not np.array_equal(splits[0][1], splits[2][1])


def write_labeled_textures(directory, labels):
    """Write one distinct image per label, with a box of that class unless the label is None."""
    images = (generate_texture(np.random.default_rng(i), (96, 96)) for i in range(len(labels)))
    boxes = [[] if label is None else [Box(8, 8, 40, 40, label)] for label in labels]
    return write_dataset(directory, zip(images, boxes, strict=True))


def test_validation_gets_a_box_and_each_class_stays_in_training(tmp_path):
    dataset = write_labeled_textures(tmp_path, [0, 0, 1] + [None] * 17)
    for seed in range(20):
        train, validation = split_dataset(dataset, 0.1, seed)
        assert dataset.take(train).count_boxes_by_class().tolist() == [1, 1, 0]
        assert 2 <= len(validation) <= 3


@pytest.mark.parametrize("labels", [[0], [0, 1, 2, None], [None] * 5])
def test_too_few_boxes_raise(tmp_path, labels):
    with pytest.raises(UserError, match="every class must keep boxes.*--val"):
        split_dataset(write_labeled_textures(tmp_path, labels), 0.2, 0)


def test_single_video_raises(tmp_path):
    dataset = write_dataset(tmp_path, generate_clip(0, 60), shuffle_names=False)
    with pytest.raises(UserError, match="60 images form 1 group.*--val"):
        split_dataset(dataset, 0.2, 0)


def test_near_duplicates_between_datasets(tmp_path):
    clips = [list(generate_clip(seed, 3)) for seed in range(9)]
    first = write_dataset(tmp_path / "first", [frame for clip in clips[:6] for frame in clip[:2]])
    second = write_dataset(tmp_path / "second", [clip[2] for clip in clips[4:]])
    assert find_near_duplicates(first, second) == {8: 0, 9: 0, 10: 1, 11: 1}
    assert find_near_duplicates(second, second) == {index: index for index in range(5)}
    assert find_near_duplicates(first, second.take(np.arange(0))) == {}


@requires_shared_data
def test_every_coco_class_stays_in_training():
    dataset, _ = load_labeled(
        SHARED_DIRECTORY / "datasets/coco/annotations/instances_train2017.json"
    )
    for seed in range(50):
        train, validation = split_dataset(dataset, 0.2, seed)
        counts = dataset.take(train).count_boxes_by_class()
        assert np.array_equal(counts > 0, dataset.count_boxes_by_class() > 0)
        assert len(validation) == 26


@requires_shared_data
@pytest.mark.parametrize(
    "name",
    [
        "deeppcb/labeled.json",
        "deeppcb/all_labels.json",
        "bccd",
        "aquarium/all_labels.json",
        "voc/all_labels.json",
    ],
)
def test_similar_real_images_stay_separate(name):
    dataset, _ = load_labeled(SHARED_DIRECTORY / "datasets" / name)
    assert group_near_duplicates(dataset).max() + 1 >= 0.97 * len(dataset)
