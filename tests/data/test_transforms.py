from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps

from selftrain_det.data.mappers import build_training_sample
from selftrain_det.data.transforms.annotated_image import AnnotatedImage
from selftrain_det.data.transforms.detection import DetectionAugmentation
from selftrain_det.data.transforms.operations import BOX_ONLY, OPERATIONS, Magnitude
from selftrain_det.data.transforms.policies import AUTOAUGMENT_V0, AutoAugment, RandAugment
from selftrain_det.structures.dataset import Box, DetectionDataset, ImageRecord
from support import generate_image

GEOMETRIC_OPERATIONS = ["Rotate", "ShearX", "ShearY", "TranslateX", "TranslateY"]


def draw_boxes(*boxes, size=(400, 300)):
    image = np.zeros((size[1], size[0], 3), np.uint8)
    for left, top, right, bottom in boxes:
        image[top:bottom, left:right] = 255
    return AnnotatedImage.from_array(image, np.array(boxes, float).reshape(-1, 4))


def find_drawn_box(annotated_image):
    return Image.fromarray(annotated_image.image[..., 0] > 191).getbbox()


def apply_operation(name, annotated_image, level=1.0, sign=1, seed=0):
    return OPERATIONS[name](
        annotated_image, Magnitude(level, sign, 250, 100), np.random.default_rng(seed)
    )


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("name", GEOMETRIC_OPERATIONS)
def test_geometric_operations_transform_pixels_and_boxes(name, sign):
    before = draw_boxes((150, 110, 230, 170))
    after = apply_operation(name, before, 0.4, sign)
    assert np.abs(after.boxes - before.boxes).max() > 3
    assert np.allclose(find_drawn_box(after), after.boxes[0], atol=1.5)


@pytest.mark.parametrize("image_size", [330, 290, 230, 140])
def test_undistorted_resize_matches_inference_sharpness(tmp_path, image_size):
    squares = np.random.default_rng(0).integers(2, size=(80, 80), dtype=np.uint8) * 255
    image = Image.fromarray(squares).resize((400, 400), Image.Resampling.NEAREST)
    image.save(tmp_path / "a.png")
    expected = np.asarray(image.resize((image_size, image_size), Image.Resampling.BILINEAR), float)
    augmentation = DetectionAugmentation(
        96, image_size, (0.5, 2), AutoAugment(), flip="none"
    ).without_distortions()
    annotated_image = augmentation.load(
        tmp_path / "a.png", np.zeros((0, 4)), np.random.default_rng(image_size)
    )
    left, top = (-annotated_image.matrix[:2, 2]).round().astype(int)
    crops = annotated_image.image[..., 0].astype(float), expected[top : top + 96, left : left + 96]
    actual_sharpness, expected_sharpness = ((np.diff(crop) ** 2).mean() for crop in crops)
    assert actual_sharpness == pytest.approx(expected_sharpness, rel=0.08)
    assert np.abs(crops[0] - crops[1]).mean() < 8  # A 1 px offset would give over 25.


def test_geometric_operation_directions_and_fixed_points():
    annotated_image = draw_boxes((0, 0, 40, 40), (160, 130, 240, 170))
    assert apply_operation("TranslateX", annotated_image, 0.4).boxes[1].tolist() == [
        60,
        130,
        140,
        170,
    ]
    assert np.allclose(apply_operation("ShearX", annotated_image, sign=-1).boxes[0], [0, 0, 52, 40])
    rotated_box = apply_operation("Rotate", annotated_image).boxes[1]
    assert np.allclose(
        rotated_box[2:] - rotated_box[:2], [80 * 0.866 + 20, 40 + 40 * 0.866], atol=0.01
    )
    assert (apply_operation("TranslateY", annotated_image, 0.4).image[200:] == 128).all()


def test_cutout_is_a_gray_square_of_160_pixels():
    is_gray = apply_operation("Cutout", draw_boxes(size=(2000, 2000)), 0.8).image == 128
    assert is_gray.sum() == 160 * 160 * 3


def test_box_only_translation_applies_to_20_percent_of_boxes():
    boxes = [(x, 0, x + 1, 100) for x in range(1000)]
    policy = AutoAugment([AUTOAUGMENT_V0[3][1:]])
    before = draw_boxes(*boxes, size=(1000, 100))
    after = policy(before, np.random.default_rng(0))
    gray_pixel_counts = (after.image[..., 0] == 128).sum(axis=0)
    assert set(gray_pixel_counts) == {0, 72}
    assert (gray_pixel_counts > 0).mean() == pytest.approx(0.2, abs=0.04)
    assert np.array_equal(after.boxes, before.boxes)
    assert (apply_operation(BOX_ONLY, before, 0.2).image[76:] == 128).all()


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("Equalize", ImageOps.equalize),
        ("AutoContrast", ImageOps.autocontrast),
        ("Invert", ImageOps.invert),
        ("Posterize", lambda image: ImageOps.posterize(image, 3)),
        ("Solarize", lambda image: ImageOps.solarize(image, 204)),
        ("SolarizeAdd", lambda image: image.point(lambda v: v + 88 * (v < 128))),
        ("Color", lambda image: ImageEnhance.Color(image).enhance(1.54)),
        ("Contrast", lambda image: ImageEnhance.Contrast(image).enhance(1.54)),
        ("Brightness", lambda image: ImageEnhance.Brightness(image).enhance(1.54)),
        ("Sharpness", lambda image: ImageEnhance.Sharpness(image).enhance(1.54)),
    ],
)
def test_color_operations_match_pillow(name, reference):
    image = generate_image(1, (90, 70)).point(lambda v: 20 + v * 0.8)
    actual = apply_operation(
        name, AnnotatedImage.from_array(np.asarray(image), np.zeros((0, 4))), 0.8
    ).image
    assert np.abs(actual.astype(int) - np.asarray(reference(image))).max() <= 1


@given(
    st.integers(60, 500),
    st.integers(60, 500),
    st.floats(0.5, 2),
    st.sampled_from(["horizontal", "any"]),
    st.integers(0, 2**31),
)
def test_scale_is_relative_to_crop_size_and_applies_to_boxes(width, height, scale, flip, seed):
    annotated_image = draw_boxes(
        (width // 4, height // 3, width // 2, height - 9), size=(width, height)
    )
    long_edge = round(160 * scale)
    result = DetectionAugmentation(160, 160, (scale, scale), flip=flip).apply(
        annotated_image, long_edge, np.random.default_rng(seed)
    )
    assert max(result.size) == min(long_edge, 160)
    assert np.abs(result.matrix[:2, :2] @ [width, height]).max() == pytest.approx(long_edge)
    if result.visibility[0] > 0.3:
        assert np.allclose(
            find_drawn_box(result), result.boxes[0], atol=1 + long_edge / max(width, height) / 2
        )


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_magnitudes_are_independent_of_reduced_decoding(tmp_path, suffix):
    annotated_image = draw_boxes((600, 400, 1000, 800), size=(1600, 1200))
    Image.fromarray(annotated_image.image).save(path := tmp_path / f"a{suffix}")
    augmentation = DetectionAugmentation(
        160, 160, (1, 1), RandAugment(["TranslateX"], count=1), flip="none"
    )
    result = augmentation.load(path, annotated_image.boxes, np.random.default_rng(0))
    assert abs(result.boxes[0, 0] - 60) == pytest.approx(10)
    assert np.allclose(find_drawn_box(result), result.boxes[0], atol=1)


def test_classes_stay_aligned_with_boxes():
    boxes = [Box(0, 0, 1, 1, label, ignored=label == 9) for label in (4, 7, 9)]
    dataset = DetectionDataset.from_records("", Path(), [ImageRecord(1, "a", boxes=boxes)], (), ())
    annotated_image = apply_operation(
        "TranslateX", draw_boxes((10, 10, 60, 60), (200, 10, 260, 60), (300, 9, 330, 30)), 0.4
    )
    sample = build_training_sample(annotated_image, dataset, 0, 0, 0)
    assert sample["instances"].gt_classes.tolist() == [7]
    assert sample["instances"].gt_boxes.tensor.tolist() == [[100, 10, 160, 60]]
    assert sample["ignore_boxes"].tolist() == [[200, 9, 230, 30]]


@pytest.mark.parametrize("policy", [AutoAugment(), RandAugment()])
def test_policies_accept_images_without_boxes(policy):
    for seed in range(40):
        result = DetectionAugmentation(64, 64, (1, 1), policy).apply(
            draw_boxes(), 64, np.random.default_rng(seed)
        )
        assert (result.size, result.boxes.shape) == ((64, 48), (0, 4))


def test_object_crops_keep_full_resolution():
    augmentation = DetectionAugmentation(64, 400, (1, 1), object_crop_probability=1)
    for seed in range(10):
        result = augmentation.apply(
            draw_boxes((300, 200, 310, 208)), 400, np.random.default_rng(seed)
        )
        assert result.size == (64, 64)
        assert (result.boxes[0, 2:] - result.boxes[0, :2]).tolist() == [10, 8]
