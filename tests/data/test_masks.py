import numpy as np
import pytest
import torch
import yaml
from detectron2.layers import paste_masks_in_image
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import ExifTags, Image, ImageOps
from pycocotools import mask as reference

import selftrain_det
from selftrain_det.data.labeled import load_labeled
from selftrain_det.data.mappers import build_detection_stream
from selftrain_det.data.mixing import build_mosaic
from selftrain_det.data.polygons import trace_polygon
from selftrain_det.data.segmentations import encode_segmentation
from selftrain_det.modeling.mask_head import MaskPatches
from selftrain_det.structures.masks import decode_mask, encode_region, paste_mask
from support import build_tiny_config, save_image, write_json

TRIANGLE = [10, 8, 50, 40, 10, 40]


def encode(mask):
    rle = reference.encode(np.asfortranarray(mask, np.uint8))
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def rasterize(polygon, height=48, width=64):
    return reference.decode(reference.frPyObjects([list(polygon)], height, width))[..., 0]


def compute_iou(first, second):
    return np.logical_and(first, second).sum() / np.logical_or(first, second).sum()


def write_labels(directory, segmentations, size=(64, 48), box=(10, 8, 40, 32), name="a.png"):
    annotations = [
        {"id": n, "image_id": 1, "category_id": 1, "bbox": box, "area": n, "segmentation": x}
        for n, x in enumerate(segmentations, 1)
    ]
    images = [{"id": 1, "file_name": name, "width": size[0], "height": size[1]}]
    document = {
        "images": images,
        "annotations": annotations,
        "categories": [{"id": 1, "name": "a"}],
    }
    return write_json(directory / "labels.json", document)


@given(
    arrays(bool, st.tuples(st.integers(0, 6), st.integers(0, 6))),
    st.tuples(*[st.integers(0, 2)] * 4),
)
def test_run_lengths_match_pycocotools(region, margins):
    top, bottom, left, right = margins
    if (mask := np.pad(region, [(top, bottom), (left, right)])).size:
        assert encode_region(region, left, top, mask.shape[::-1]) == encode(mask)
        assert encode_segmentation(encode(mask), *mask.shape[::-1]) == encode(mask)["counts"]


def test_pasting_matches_detectron2():
    rng = np.random.default_rng(0)
    patches = rng.random((20, 28, 28), np.float32)
    corners = np.sort(rng.uniform(0, 1, (20, 2, 2)), axis=1) * (150, 90)
    boxes = corners.reshape(-1, 4).astype(np.float32)
    expected = paste_masks_in_image(torch.tensor(patches), torch.tensor(boxes), (90, 150)).numpy()
    actual = [
        decode_mask(paste_mask(*pair, (150, 90))) for pair in zip(patches, boxes, strict=True)
    ]
    assert (actual != expected).sum() <= 2  # Rounding at the threshold.


def test_polygon_keeps_parts_and_holes():
    mask = np.zeros((48, 64), bool)
    mask[:20, :30], mask[5:15, 5:15], mask[30:, 40:], mask[40:44, 3:9] = True, False, True, True
    assert compute_iou(rasterize(trace_polygon(encode(mask)).ravel()), mask) > 0.97
    assert not len(trace_polygon(encode(mask & False)))


def test_every_encoding_gives_the_same_mask(tmp_path):
    save_image(tmp_path / "a.png")
    mask = rasterize(TRIANGLE)
    changes = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0))
    lengths = {"size": [48, 64], "counts": np.diff(changes, prepend=0, append=mask.size).tolist()}
    forms = [[TRIANGLE], TRIANGLE, [TRIANGLE, [1, 1, 2, 2]], encode(mask), lengths, [], None]
    path = write_labels(tmp_path, forms)
    dataset, issues = load_labeled(path, with_masks=True)
    assert (dataset.read_masks(0), issues) == ([encode(mask)] * 5 + [None] * 2, [])
    assert load_labeled(path)[0].masks is None


def test_yolo_polygons_are_masks(tmp_path):
    save_image(tmp_path / "images/a.png")
    (tmp_path / "labels").mkdir()
    points = " ".join(str(x) for x in (np.reshape(TRIANGLE, (3, 2)) / (64, 48)).ravel())
    (tmp_path / "labels/a.txt").write_text(f"0 0.5 0.5 0.2 0.2\n0 {points}\n")
    (tmp_path / "data.yaml").write_text(yaml.safe_dump({"train": "images", "names": ["a"]}))
    dataset, _ = load_labeled(tmp_path / "data.yaml", with_masks=True)
    assert dataset.read_masks(0) == [None, encode(rasterize(TRIANGLE))]


@pytest.mark.parametrize("tool", ["labelme", "cvat", "label-studio"])
def test_polygons_of_labeling_tools_are_masks(tmp_path, tool):
    save_image(tmp_path / "a.png")
    points, path = np.reshape(TRIANGLE, (3, 2)), tmp_path / "labels.json"
    if tool == "labelme":
        shapes = [
            {"label": "a", "shape_type": "rectangle", "points": [[1, 1], [5, 5]]},
            {"label": "a", "shape_type": "polygon", "points": points.tolist()},
        ]
        path = write_json(tmp_path / "a.json", {"imagePath": "a.png", "shapes": shapes})
    elif tool == "cvat":
        (path := tmp_path / "annotations.xml").write_text(
            '<annotations><version>1.1</version><image name="a.png" width="64" height="48">'
            '<box label="a" xtl="1" ytl="1" xbr="5" ybr="5"/>'
            '<polygon label="a" points="10,8;50,40;10,40"/></image></annotations>'
        )
    else:
        values = [
            {"x": 1, "y": 1, "width": 5, "height": 5, "rectanglelabels": ["a"]},
            {"points": (100 * points / (64, 48)).tolist(), "polygonlabels": ["a"]},
        ]
        annotations = [{"result": [{"value": value} for value in values]}]
        write_json(path, [{"data": {"image": "a.png"}, "annotations": annotations}])
    dataset, _ = load_labeled(path, with_masks=True)
    assert dataset.read_masks(0) == [None, encode(rasterize(TRIANGLE))]


@pytest.mark.parametrize(
    "segmentation, cause",
    [
        ([TRIANGLE[:5]], "odd number"),
        ([TRIANGLE[:4]], "three points"),
        ([[*TRIANGLE[:5], 1e12]], "far outside"),
        ([[*TRIANGLE[:5], None]], "not finite"),
        ([[0.1, 0.1, 0.4, 0.1, 0.4, 0.4]], "normalized"),
        ("polygon", "neither"),
        ({"size": [64, 48], "counts": [3072]}, "its size"),
        ({"size": [48, 64], "counts": [10, 20]}, "add up"),
        ({"size": [48, 64], "counts": "12"}, "add up"),
        ({"size": [48, 64]}, "no 'counts'"),
    ],
)
def test_malformed_mask_is_listed_and_its_box_kept(tmp_path, segmentation, cause):
    save_image(tmp_path / "a.png")
    summary = selftrain_det.check(write_labels(tmp_path, [[TRIANGLE], segmentation])).as_json()
    (problem,) = summary["problems"]
    assert (summary["boxes"], summary["masks"], problem["kind"]) == (2, 1, "malformed mask")
    assert cause in problem["message"]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_masks_follow_exif_orientation(tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(rasterize(TRIANGLE) * 255).save(tmp_path / "a.png", exif=exif)
    dataset, _ = load_labeled(write_labels(tmp_path, [[TRIANGLE]]), with_masks=True)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "a.png")))
    assert dataset.read_masks(0) == [encode(upright > 0)]


@pytest.mark.parametrize("level", ["S1", "S2", "S3", "S4", "mosaic"])
def test_masks_move_with_their_pixels(tmp_path, level):
    """The mask is the image's only red region, and the color operations keep it so."""
    mask, polygon = rasterize(np.multiply(TRIANGLE, 8), 384, 512), np.multiply(TRIANGLE, 8).tolist()
    Image.fromarray(mask[..., None] * np.uint8([255, 0, 0])).save(tmp_path / "a.png")
    path = write_labels(tmp_path, [[polygon]], (512, 384), (80, 64, 320, 256))
    settings = {"AUGMENT": level.replace("mosaic", "S1"), "SIZE": 160, "RANDOM_FLIP": "any"}
    operations = ["Rotate", "ShearX", "ShearY", "TranslateX", "TranslateY", "BoxOnlyTranslateY"]
    cfg = build_tiny_config(INPUT=settings | {"RANDAUGMENT.OPS": operations})
    mapper, outside_fractions, ious = (
        build_detection_stream(load_labeled(path, with_masks=True)[0], cfg, 1).mapper,
        [],
        [],
    )
    for seed in range(25):
        sample = mapper(0, rng := np.random.default_rng(seed))
        sample = build_mosaic([sample, mapper(0, rng)]) if level == "mosaic" else sample
        instances, (red, green, _) = sample["instances"], sample["image"].int()
        is_red, size = (red - green > 127).numpy(), instances.image_size[::-1]
        boxes = instances.gt_boxes.tensor
        patches = MaskPatches(instances.gt_mask_patches, boxes).crop_and_resize(boxes, 96)
        pairs = zip(patches.float().numpy(), boxes.numpy(), strict=True)
        moved = sum(decode_mask(paste_mask(*pair, size)) for pair in pairs)
        if is_red.sum() > 1500:
            outside_fractions.append((is_red > moved).sum() / is_red.sum())
            ious.append(compute_iou(is_red, moved))
    # Cutout hides part of an object, whose mask stays whole.
    assert max(outside_fractions) < 0.08
    assert np.median(ious) > 0.96
