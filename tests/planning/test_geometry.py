from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from selftrain_det.config import read_config, with_overrides
from selftrain_det.data.labeled import load_labeled
from selftrain_det.modeling.build import build_detector
from selftrain_det.planning.geometry import plan_geometry
from selftrain_det.selftraining.recipe import get_pseudo_batch_size
from support import (
    NO_DOWNLOAD_OVERRIDES,
)


@given(
    st.integers(0, 2**31),
    st.floats(0.003, 0.9),
    st.integers(64, 6000),
    st.sampled_from(["cpu", "cuda"]),
)
def test_planned_model_builds_for_any_box_sizes(
    shapes_directory, seed, relative_size, image_size, device
):
    dataset, _ = load_labeled(shapes_directory / "labeled.json")
    box_sizes = (
        relative_size
        * np.random.default_rng(seed).lognormal(0, seed % 3 / 2, (len(dataset.boxes), 2))
    ).clip(max=1)
    dataset = replace(
        dataset,
        sizes=dataset.sizes * 0 + image_size,
        boxes=np.hstack([0 * box_sizes, image_size * box_sizes]),
    )
    cfg = read_config(
        "base/fit", [*NO_DOWNLOAD_OVERRIDES, "SELFTRAIN.PSEUDO_RATIO", 0.5 + seed % 2]
    )
    cfg = with_overrides(cfg, plan_geometry(dataset, cfg, device, world_size=3))
    assert cfg.INPUT.SIZE <= cfg.INPUT.WORK_SIZE
    assert cfg.SOLVER.IMS_PER_BATCH % 3 == get_pseudo_batch_size(cfg) % 3 == 0
    assert build_detector(cfg).anchors.per_location in (3, 9)


@pytest.mark.parametrize(
    "box_sizes, class_count, crop_size, finest_level",
    [((32, 40), 3, 96, "p3"), ((32, 220), 3, 192, "p2"), ((32, 220), 30, 192, "p3")],
)
def test_mixed_box_sizes_get_larger_crops_and_finer_level(
    shapes_directory, box_sizes, class_count, crop_size, finest_level
):
    dataset, _ = load_labeled(shapes_directory / "labeled.json")
    boxes = np.resize(np.float32(box_sizes), len(dataset.boxes))[:, None] * (0, 0, 1, 1)
    dataset = replace(
        dataset, sizes=dataset.sizes * 0 + 640, boxes=boxes, labels=dataset.labels * 0
    )
    dataset = replace(dataset, classes=tuple(map(str, range(class_count))))
    plan = plan_geometry(
        dataset, read_config("base/fit", NO_DOWNLOAD_OVERRIDES), "cpu", world_size=1
    )
    assert (plan["INPUT.SIZE"], plan["MODEL.RETINANET.IN_FEATURES"][0]) == (crop_size, finest_level)
