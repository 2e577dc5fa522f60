import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import selftrain_det
from selftrain_det.data.formats.coco import convert_to_coco
from selftrain_det.data.loader import iterate_batches
from selftrain_det.data.mappers import build_detection_stream
from selftrain_det.data.tiles import TILE_OVERLAP, list_tiles
from selftrain_det.modeling.tile_merging import merge_tiles
from selftrain_det.planning.geometry import plan_tile_scale
from selftrain_det.structures.dataset import Box, DetectionDataset, Detections, ImageRecord
from support import NO_DOWNLOAD_OVERRIDES, build_tiny_config, write_json


@given(st.tuples(*[st.integers(1, 9000)] * 2), st.sampled_from([0.3, 1, 1.7]))
def test_tiles_cover_the_image_with_the_stated_overlap(size, scale):
    tiles = list_tiles(size, 512, scale)
    for axis, length in enumerate(size):
        starts, ends = np.unique(tiles[:, [axis, axis + 2]], axis=0).T
        assert (starts[0], ends[-1]) == (0, length)
        assert ((ends[:-1] - starts[1:]) * scale > TILE_OVERLAP * 512 - 1.5).all()
        assert (ends - starts).max() * scale < 513


def detect_perfectly(boxes, region, min_size=0):
    """The visible parts of `boxes`, in the pixels of `region`."""
    size = region[2:] - region[:2]
    parts = (boxes - np.tile(region[:2], 2)).clip(0, np.tile(size, 2))
    parts = parts[(parts[:, 2:] - parts[:, :2]).min(axis=1) > min_size]
    return Detections(tuple(size), parts, np.full(len(parts), 0.9), np.zeros(len(parts), int))


@given(st.integers(0, 2**31))
def test_each_object_is_found_once_across_tiles(seed):
    rng, tiles = np.random.default_rng(seed), list_tiles((2000, 1500), 500, 1)
    cells = rng.permutation(np.mgrid[0:1900:100, 0:700:100].reshape(2, -1).T)[:40]
    small = np.hstack([cells, cells + rng.integers(5, 95, cells.shape)])
    boxes = np.vstack([small, [300, 800, 1400, 1400] + rng.integers(-90, 90, 4)]).astype(float)
    whole = detect_perfectly(boxes, np.array([0, 0, 2000, 1500]), min_size=40)
    merged = merge_tiles(tiles, [detect_perfectly(boxes, x) for x in tiles], whole, 100)
    assert sorted(merged.boxes.round(2).tolist()) == sorted(boxes.tolist())


def test_long_object_that_only_tiles_show_is_kept_in_parts():
    tiles, boxes = list_tiles((2000, 500), 500, 1), np.array([[50.0, 200, 1950, 204]])
    whole = detect_perfectly(boxes, np.array([0, 0, 2000, 500]), min_size=40)
    merged = merge_tiles(tiles, [detect_perfectly(boxes, x) for x in tiles], whole, 100)
    assert (merged.boxes[:, 0].min(), merged.boxes[:, 2].max()) == (50, 1950)


def build_dots(directory, size, dot_size):
    """One image with bright squares of `dot_size` pixels."""
    corners = (
        np.mgrid[20 : size[0] - dot_size : 150, 30 : size[1] - dot_size : 170].reshape(2, -1).T
    )
    pixels = np.zeros((*size[::-1], 3), np.uint8)
    for x, y in corners:
        pixels[y : y + dot_size, x : x + dot_size] = 255
    Image.fromarray(pixels).save(directory / "a.png")
    boxes = [Box(x, y, x + dot_size, y + dot_size, 0) for x, y in corners.tolist()]
    records = [ImageRecord(1, "a.png", *size, boxes)]
    return DetectionDataset.from_records("dots", directory, records, ["dot"], [1])


@pytest.mark.parametrize(
    "size, dot_size, scale",
    [((2400, 300), 12, 1), ((2400, 300), 28, 0.75), ((2400, 300), 90, 0), ((900, 300), 6, 0)],
)
def test_only_small_objects_in_large_images_are_tiled(size, dot_size, scale, tmp_path):
    assert plan_tile_scale(build_dots(tmp_path, size, dot_size)) == scale


def test_crops_keep_their_boxes_on_their_objects(tmp_path):
    overrides = {"TILE_SCALE": 0.8, "WORK_SIZE": 128, "OBJECT_CROPS": 1, "RANDOM_FLIP": "any"}
    cfg = build_tiny_config(INPUT=overrides | {"AUGMENT": "S1", "MIN_VISIBILITY": 0.99})
    stream = build_detection_stream(build_dots(tmp_path, (1200, 700), 12), cfg, 60)
    samples = next(iterate_batches({"a": stream}, 0, range(1)))["a"]
    counted = [x for x in samples if len(x["instances"]) == 1 and not len(x["ignore_boxes"])]
    assert len(counted) > 40
    for sample in counted:
        ys, xs = (sample["image"][0] > 127).nonzero().T
        expected = [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
        assert sample["instances"].gt_boxes.tensor[0].tolist() == pytest.approx(
            np.array(expected), abs=1
        )


def test_mosaic_in_tiles_scores_like_its_images(teacher_directory, shapes_directory, tmp_path):
    single = selftrain_det.check(shapes_directory / "labeled.json").labeled
    corners, mosaic = 64 * np.mgrid[0:4, 0:3].reshape(2, -1).T, Image.new("RGB", (256, 192))
    for index, corner in enumerate(corners.tolist()):
        mosaic.paste(Image.open(single.get_path(index)), tuple(corner))
    mosaic.save(tmp_path / "a.png")
    shifted = single.boxes + np.tile(corners[single.image_indices], 2)
    boxes = [Box(*box, label) for box, label in zip(shifted, single.labels, strict=True)]
    records = [ImageRecord(1, "a.png", 256, 192, boxes)]
    ground_truth = DetectionDataset.from_records(
        "", tmp_path, records, single.classes, single.category_ids
    )
    path = write_json(tmp_path / "truth.json", convert_to_coco(ground_truth))
    recalls = [
        selftrain_det.evaluate(labels, tmp_path / "out", model=teacher_directory, overrides=x)[
            "AR100"
        ]
        for labels, x in ((single.source, {}), (path, {"INPUT.TILE_SCALE": 1}), (path, {}))
    ]
    assert recalls[1] > 0.7 * recalls[0] > 3 * recalls[2]


def test_fit_plans_tiles_and_labels_in_them(tmp_path):
    labels = write_json(tmp_path / "a.json", convert_to_coco(build_dots(tmp_path, (2400, 100), 12)))
    (tmp_path / "pool").mkdir()
    build_dots(tmp_path / "pool", (2000, 130), 14)
    lengths = ["SOLVER.MAX_ITER", 2, "SELFTRAIN.MAX_ITER", 2, "SELFTRAIN.THRESHOLD", 0]
    options = ["SELFTRAIN.ROUNDS", 1, "SELFTRAIN.CONTROL", False, "SELFTRAIN.SHIFT", False]
    overrides = [*NO_DOWNLOAD_OVERRIDES, *lengths, *options]
    selftrain_det.fit(labels, tmp_path / "pool", tmp_path / "run", val=labels, overrides=overrides)
    settings = selftrain_det.load_config(tmp_path / "run").INPUT
    assert (settings.TILE_SCALE, settings.WORK_SIZE, settings.TILE_COUNT) == (1, 1024, 3)
    assert (tmp_path / "run/student/model_final.pth").exists()
