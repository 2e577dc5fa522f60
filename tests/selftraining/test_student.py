from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from PIL import Image
from torch import nn

from selftrain_det import UserError
from selftrain_det.data.labeled import load_labeled
from selftrain_det.data.loader import iterate_batches
from selftrain_det.data.mappers import build_detection_stream
from selftrain_det.data.mixing import apply_mixup
from selftrain_det.data.pools import scan_images
from selftrain_det.engine.supervised import Supervised
from selftrain_det.modeling.build import build_detector
from selftrain_det.selftraining.guard import CollapseError, require_no_collapse
from selftrain_det.selftraining.recipe import build_offline_recipe, build_online_recipe
from selftrain_det.selftraining.student import LossWeights, Student
from selftrain_det.structures.padded_detections import PaddedDetections
from support import assert_same_tensors, build_tiny_config, generate_sample


class LinearLossModel(nn.Module):
    """A stub detector whose losses are `weight * samples[0]`."""

    box_loss_names = ("loss_box_reg",)

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, samples):
        return {"loss_cls": self.weight * samples[0], "loss_box_reg": self.weight * samples[0]}


def compute_losses(method, pseudo_box_count):
    pseudo = [generate_sample(1, box_count=pseudo_box_count), generate_sample(2, box_count=0)]
    return method(method.prepare({"human": [generate_sample(0)], "pseudo": pseudo}, 0))


@pytest.mark.parametrize("alpha", [0.25, 1, 4])
def test_normalized_loss_equals_human_loss_for_constant_losses(alpha):
    student = Student(LinearLossModel(), 0, LossWeights(alpha))
    for _ in range(3):
        total_loss = sum(student({"human": [1.5], "pseudo": [7.0]}).values())
    total_loss.backward()
    assert (total_loss.item(), student.model.weight.grad.item()) == pytest.approx((3, 3))


def test_zero_box_weight_disables_pseudo_regression_loss():
    losses = Student(LinearLossModel(), 0, LossWeights(2, 0, None))(
        {"human": [1.0], "pseudo": [7.0]}
    )
    assert [loss.item() for loss in losses.values()] == [1, 1, 14, 0]


@pytest.mark.parametrize("architecture", ["RetinaNet", "GeneralizedRCNN"])
def test_human_loss_is_independent_of_pseudo_labels(architecture):
    detector = build_detector(build_tiny_config(MODEL__META_ARCHITECTURE=architecture))
    no_box_losses, nine_box_losses = (
        compute_losses(Student(deepcopy(detector), 0, LossWeights()), count) for count in (0, 9)
    )
    assert no_box_losses["human/loss_cls"] == nine_box_losses["human/loss_cls"]
    assert no_box_losses["pseudo/loss_cls"] != nine_box_losses["pseudo/loss_cls"]
    assert all(loss.isfinite() for loss in no_box_losses.values())
    supervised_losses = compute_losses(Supervised(deepcopy(detector)), 9)
    assert_same_tensors(
        compute_losses(Student(detector, 0, LossWeights(alpha=0)), 9), supervised_losses
    )


def test_object_crops_sample_rejected_boxes_as_background(shapes_directory):
    image = load_labeled(shapes_directory / "pool.json")[0].take(np.arange(1))
    boxes = np.array([[4.0, 4, 12, 12], [50, 50, 58, 58]])
    detections = image.replace_boxes(np.zeros(2, int), boxes, np.arange(2), np.ones(2))
    cfg = build_tiny_config(
        INPUT__AUGMENT="S1", INPUT__SIZE=32, INPUT__WORK_SIZE=128, INPUT__OBJECT_CROPS=1
    )
    stream = build_detection_stream(replace(detections, weights=np.array([0.25, 0])), cfg, 40)
    samples = next(iterate_batches({"pseudo": stream}, 0, range(1)))["pseudo"]
    instances = Instances.cat([sample["instances"] for sample in samples])
    assert 10 < len(instances) < 30
    assert (set(instances.gt_weights.tolist()), set(instances.gt_classes.tolist())) == ({0.25}, {0})
    assert not any(len(sample["ignore_boxes"]) for sample in samples)


@pytest.mark.parametrize("augment", [True, False])
def test_unlabeled_augmentation_can_be_disabled(shapes_directory, augment):
    unlabeled_images, _ = load_labeled(shapes_directory / "pool.json")
    unlabeled_images = unlabeled_images.take(np.arange(1))
    cfg = build_tiny_config(
        INPUT__AUGMENT="S4",
        INPUT__SIZE=int(unlabeled_images.sizes.max()),
        INPUT__RANDOM_FLIP="none",
        INPUT__MIXUP=1,
        SELFTRAIN__AUGMENT=augment,
    )
    sample = next(
        iterate_batches(build_offline_recipe(cfg, unlabeled_images).extra_streams, 0, range(1))
    )["pseudo"][0]
    pixels = sample["image"].permute(1, 2, 0).numpy()
    assert np.array_equal(pixels, Image.open(unlabeled_images.get_path(0))) != augment


def compute_weighted_losses(detector, weight):
    sample = generate_sample(0, box_count=1)
    if weight is not None:
        sample["instances"].gt_weights = torch.tensor([weight])
    return detector([sample])


def test_faster_rcnn_losses_are_linear_in_box_weight():
    detector = build_detector(build_tiny_config(MODEL__META_ARCHITECTURE="GeneralizedRCNN"))
    unweighted, full_weight, quarter_weight, zero_weight = (
        compute_weighted_losses(detector, w) for w in (None, 1.0, 0.25, 0.0)
    )
    assert_same_tensors(unweighted, full_weight)
    assert zero_weight["loss_box_reg"] == zero_weight["loss_rpn_loc"] == 0
    assert all(zero_weight[name] != full_weight[name] for name in full_weight)
    torch.testing.assert_close(
        quarter_weight,
        {name: zero_weight[name].lerp(full_weight[name], 0.25) for name in full_weight},
    )


@pytest.mark.parametrize("weight", [1.0, 0.25])
def test_retinanet_score_converges_to_box_weight(weight):
    overrides = {"MODEL__RETINANET__FOCAL_LOSS_ALPHA": -1, "MODEL__RETINANET__NUM_CLASSES": 3}
    detector, sample = (
        build_detector(build_tiny_config(**overrides)),
        generate_sample(0, box_count=1),
    )
    sample["instances"].gt_weights = torch.tensor([weight])
    batch = detector.build_targets([sample])
    anchors, _ = detector.anchors(batch.padded_size, detector.device)
    logits = torch.zeros(len(anchors), 3, requires_grad=True)
    detector._classify = lambda _: ([], [logits.T[None, :, :, None]])
    detector._regress = lambda _, indices: torch.zeros(len(indices), 4)
    optimizer = torch.optim.Rprop([logits], 0.1)
    for _ in range(60):
        optimizer.zero_grad()
        detector(batch)["loss_cls"].backward()
        optimizer.step()
    scores = logits.sigmoid()[batch.targets.labels[0] == 1, sample["instances"].gt_classes]
    assert scores.tolist() == pytest.approx([weight] * max(len(scores), 1), abs=0.01)


@pytest.mark.parametrize(
    "boxes_per_image, cause",
    [((0.1, 0.1), "fell from 2.00 to 0.20"), ((9, 9), "rose"), ((2.9, 0.1), "one class")],
)
def test_collapse_error_names_cause(boxes_per_image, cause):
    require_no_collapse(np.array([2.0, 1.0]), np.ones(2))
    with pytest.raises(CollapseError, match=cause):
        require_no_collapse(np.array(boxes_per_image), np.ones(2))


def find_bright_box(image):
    rows, columns = (image[0] > 127).nonzero().T
    if not len(rows):
        return torch.zeros(0, 4)
    return torch.tensor([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]).float()


class BrightPixelDetector(LinearLossModel):
    def build_targets(self, samples):
        return samples

    def predict(self, samples):
        assert not self.training
        results = []
        for sample in samples:
            boxes = find_bright_box(sample["image"])
            fields = {
                "scores": torch.ones(len(boxes)),
                "pred_classes": torch.zeros(len(boxes)).long(),
            }
            instances = Instances(sample["image"].shape[1:], pred_boxes=Boxes(boxes), **fields)
            results.append(instances)
        return PaddedDetections.from_instances(results)


@pytest.fixture
def labeled(shapes_directory):
    return load_labeled(shapes_directory / "labeled.json")[0]


def build_online_student(detector, labeled, directory, **overrides):
    """Return the module, and its first batch of views of the images in `directory`."""
    cfg = build_tiny_config(SELFTRAIN__PSEUDO_RATIO=12, **overrides)
    recipe = build_online_recipe(cfg, labeled, scan_images([directory]))
    batch = next(iterate_batches(recipe.extra_streams, 0, range(1)))
    return recipe.build_module(detector, 0.75).train(), batch


def test_online_teacher_boxes_map_to_strong_view(tmp_path, labeled):
    pixels = np.zeros((120, 160, 3), np.uint8)
    pixels[30:70, 20:50] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    overrides = {"INPUT__AUGMENT": "S1", "INPUT__WORK_SIZE": 96, "INPUT__RANDOM_FLIP": "any"}
    method, batch = build_online_student(BrightPixelDetector(), labeled, tmp_path, **overrides)
    samples = method.prepare(batch, 0)["pseudo"]
    visible_samples = [sample for sample in samples if (sample["image"][0] > 127).sum() > 100]
    assert len(visible_samples) > 10
    for sample in visible_samples:
        boxes = sample["instances"].gt_boxes.tensor
        torch.testing.assert_close(boxes, find_bright_box(sample["image"]), atol=1.6, rtol=0)


def test_online_teacher_applies_cross_class_nms(labeled, shapes_directory):
    def detect_two_classes(samples):
        fields = {"scores": torch.tensor([0.7, 0.9]), "pred_classes": torch.arange(2)}
        boxes = Boxes(torch.tensor([[0.0, 0, 5, 5]] * 2))
        instances = Instances((8, 8), pred_boxes=boxes, **fields)
        return PaddedDetections.from_instances([instances] * len(samples))

    method, batch = build_online_student(
        LinearLossModel(), labeled, shapes_directory / "pool", SELFTRAIN__ONE_CLASS=True
    )
    method.result.predict = detect_two_classes
    assert method.label_views(batch["pseudo"]).labels.tolist() == [1] * 24


def test_online_teacher_copies_student_and_averages_buffers(labeled, shapes_directory):
    detector = build_detector(build_tiny_config())
    method, _ = build_online_student(detector, labeled, shapes_directory / "pool")
    assert_same_tensors(method.result.state_dict(), detector.state_dict())
    detector([generate_sample(0)])
    method.after_update(0)
    teacher, student = (
        model.backbone.bottom_up.body.bn1.running_mean for model in (method.result, detector)
    )
    assert student.any()
    torch.testing.assert_close(teacher, student / 4)


def test_mixup_averages_pixels_and_concatenates_boxes():
    first, second = (
        generate_sample(seed, size) | {"ignore_boxes": torch.ones(1, 4)}
        for seed, size in enumerate([(40, 60), (50, 30)])
    )
    mixed = apply_mixup(first, second)
    assert (len(mixed["instances"]), len(mixed["ignore_boxes"])) == (6, 2)
    mean = (first["image"][:, :, :30].int() + second["image"][:, :40]) // 2
    assert torch.equal(mixed["image"][:, :40, :30].int(), mean)
    assert (mixed["image"][:, 40:, 30:] == 128).all()


def test_box_loss_weight_without_a_box_loss_is_rejected():
    model = LinearLossModel()
    model.box_loss_names = ("loss_size",)
    with pytest.raises(UserError, match="BOX_LOSS_WEIGHT is 0.5.*loss_box_reg"):
        Student(model, 0, LossWeights(box_weight=0.5))({"human": [1.0], "pseudo": [1.0]})


def test_online_student_keeps_strong_views_from_batch_norm_and_its_normalizer(
    labeled, shapes_directory
):
    detector = build_detector(build_tiny_config(MODEL__RETINANET__NUM_CLASSES=3))
    method, batch = build_online_student(deepcopy(detector), labeled, shapes_directory / "pool")
    batches = method.prepare(batch | {"human": [generate_sample(0, box_count=9)]}, 0)
    assert not any(batches["pseudo"].samples.box_counts)
    assert batches["pseudo"].normalizer == batches["human"].normalizer > 9
    method(batches)
    detector(batches["human"])
    actual, expected = (x.backbone.bottom_up.body.bn1 for x in (method.model, detector))
    assert torch.equal(actual.running_mean, expected.running_mean)
    assert actual.momentum == expected.momentum


def test_online_teacher_ignores_boxes_at_cut_edges(tmp_path, labeled):
    pixels = np.zeros((128, 128, 3), np.uint8)
    pixels[50:70, 50:70] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    settings = {"AUGMENT": "S1", "WORK_SIZE": 128, "SCALE_RANGE": (1, 1), "MIN_VISIBILITY": 0.6}
    method, batch = build_online_student(BrightPixelDetector(), labeled, tmp_path, INPUT=settings)
    samples = method.prepare(batch, 0)["pseudo"]
    areas = Instances.cat([sample["instances"] for sample in samples]).gt_boxes.area()
    assert set(areas.tolist()) == {400}
    assert any(len(sample["ignore_boxes"]) for sample in samples)


def test_strong_view_distortions_change_pixels_and_add_mosaics(labeled, shapes_directory):
    def prepare_samples(*distortions):
        settings = {"ONLINE": True, "START": "teacher", "STRONG_VIEW": distortions}
        method, batch = build_online_student(
            BrightPixelDetector(),
            labeled,
            shapes_directory / "pool",
            SELFTRAIN=settings,
            SOLVER__EMA_DECAY=0.9,
        )
        return batch["pseudo"], method.prepare(batch, 0)["pseudo"]

    plain_pairs, plain = prepare_samples()
    for distortion in ("color", "erase", "mixup"):
        pairs, samples = prepare_samples(distortion)
        assert all(
            np.array_equal(a.weak.image, b.weak.image)
            for a, b in zip(pairs, plain_pairs, strict=True)
        )
        assert (
            sum(
                not torch.equal(a["image"], b["image"]) for a, b in zip(samples, plain, strict=True)
            )
            > 15
        )
    mosaics = prepare_samples("mosaic")[1][24:]
    assert len(mosaics) == 6
    assert sum(len(x["instances"]) for x in mosaics) == sum(len(x["instances"]) for x in plain)
