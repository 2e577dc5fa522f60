from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances, pairwise_iou

from selftrain_det.checkpoint.model_file import SavedModel
from selftrain_det.data.images import read_image
from selftrain_det.modeling.box_fusion import fuse_detections
from selftrain_det.modeling.tta import Tta
from selftrain_det.structures.batches import get_output_size
from selftrain_det.structures.padded_detections import PaddedDetections
from support import assert_same_detections


@pytest.mark.parametrize("zoom", [False, True])
@pytest.mark.parametrize(
    "flips, shift", [("any", False), *product(["none", "horizontal", "vertical"], [False, True])]
)
def test_tta_transforms_are_inverted(flips, shift, zoom):
    def detect_bright_box(samples):
        (sample,) = samples
        ys, xs = (sample["image"][0] > 127).nonzero().T.float()
        box = torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])[None]
        height, width = sample["image"].shape[1:]
        pixel_counts.append(height * width)
        return PaddedDetections(box[None], torch.tensor([[0.8]]), torch.tensor([[1]])).resize(
            [(height, width)], [get_output_size(sample)]
        )

    image, pixel_counts = torch.zeros(3, 400, 600, dtype=torch.uint8), []
    image[:, 100:200, 100:400] = 255
    tta = Tta(flips, shift, zoom)
    detector = SimpleNamespace(predict=detect_bright_box)
    detections = tta.predict(detector, [{"image": image, "height": 80, "width": 120}])
    detections = detections.get_instances(0, (80, 120))
    torch.testing.assert_close(detections.pred_boxes.tensor, torch.tensor([[20.0, 20, 80, 40]]))
    assert detections.scores.tolist() == pytest.approx([0.8])
    assert sum(pixel_counts) / (400 * 600) == pytest.approx(tta.cost, rel=0.03)


def build_instances(*rows):
    """Each row is (left, top, right, bottom, score, class)."""
    table = torch.tensor(rows, dtype=torch.float32).reshape(-1, 6)
    return Instances(
        (100, 100),
        pred_boxes=Boxes(table[:, :4]),
        scores=table[:, 4],
        pred_classes=table[:, 5].long(),
    )


def fuse_instances(views):
    sources = [PaddedDetections.from_instances([view]) for view in views]
    return fuse_detections(sources).get_instances(0, (100, 100))


def test_fusion_averages_boxes_by_score_and_scores_over_all_views():
    views = [
        build_instances((10, 10, 30, 30, 0.9, 0), (60, 60, 80, 80, 0.4, 0)),
        # The second box overlaps the first object, but has another class.
        build_instances((14, 10, 32, 34, 0.3, 0), (10, 10, 30, 30, 1.0, 1)),
        build_instances((62, 58, 84, 80, 0.4, 0), (10, 13, 27, 30, 0.6, 0)),
        build_instances(),
    ]
    expected = build_instances(
        # Weights 1/2, 1/6 and 1/3, and the score (0.9 + 0.3 + 0.6 + 0) / 4.
        (10 + 4 / 6, 10 + 3 / 3, 30 + 2 / 6 - 3 / 3, 30 + 4 / 6, 0.45, 0),
        (10, 10, 30, 30, 0.25, 1),
        (61, 59, 82, 80, 0.2, 0),
    )
    fused = fuse_instances(views)
    assert_same_detections(fused, expected, 1e-4, 1e-6)
    assert fused.scores.tolist() == pytest.approx([0.45, 0.25, 0.2])


def test_fusion_counts_only_the_highest_score_of_each_view():
    views = [
        build_instances((0, 0, 20, 20, 0.6, 0), (5, 0, 25, 20, 0.2, 0)),
        build_instances((0, 5, 20, 25, 0.2, 0)),
    ]
    expected = build_instances((1, 1, 21, 21, (0.6 + 0.2) / 2, 0))
    assert_same_detections(fuse_instances(views), expected, 1e-4, 1e-6)


def test_fusion_of_empty_views_is_empty():
    assert len(fuse_instances([build_instances(), build_instances()])) == 0


def test_box_voting_averages_overlapping_candidates(
    teacher_directory, voting_model_directory, shapes_directory
):
    nms_model, voting_model, no_nms_model = (
        SavedModel.read(run_directory).build()
        for run_directory in (teacher_directory, voting_model_directory, teacher_directory)
    )
    no_nms_model.max_detections = 10_000
    no_nms_model.apply_nms = lambda candidates: candidates
    image = torch.tensor(np.array(read_image(shapes_directory / "labeled/0000.jpg").image)).permute(
        2, 0, 1
    )
    # Padding prevents box clipping.
    sample = {"image": torch.nn.functional.pad(image, (64,) * 4, "replicate")}
    with torch.no_grad():
        nms_instances, voted_instances, candidates = (
            model([sample])[0]["instances"] for model in (nms_model, voting_model, no_nms_model)
        )
    assert torch.equal(voted_instances.scores, nms_instances.scores)
    assert not torch.allclose(
        voted_instances.pred_boxes.tensor[0], nms_instances.pred_boxes.tensor[0], atol=0.01
    )
    is_overlapping = pairwise_iou(nms_instances.pred_boxes[0], candidates.pred_boxes)[0] > 0.6
    voters = candidates[is_overlapping & (candidates.pred_classes == nms_instances.pred_classes[0])]
    mean = np.average(voters.pred_boxes.tensor, axis=0, weights=voters.scores**2)
    assert voted_instances.pred_boxes.tensor[0].tolist() == pytest.approx(mean, abs=1e-3)


def test_batch_has_the_detections_of_its_single_images(voting_model_directory, shapes_directory):
    detector, tta = SavedModel.read(voting_model_directory).build(0.01), Tta("horizontal", True)
    images = [np.array(read_image(x).image) for x in sorted((shapes_directory / "val").iterdir())]
    samples = [
        {"image": torch.tensor(image[: 48 - n % 2, : 41 + n]).permute(2, 0, 1), "height": 90 + n}
        for n, image in enumerate(images[:4])
    ]
    with torch.no_grad():
        batch = tta.predict(detector, samples)
        for index, sample in enumerate(samples):
            single = tta.predict(detector, [sample]).get_instances(0, None)
            assert_same_detections(batch.get_instances(index, None), single)
