"""Compares each loss with the authors' reference values and with a loop-based implementation."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from selftrain_det.evaluation import classification
from selftrain_det.pretraining.byol import compute_byol_loss, compute_target_decay
from selftrain_det.pretraining.comatch import NetworkOutput, build_pseudo_label_graph
from selftrain_det.pretraining.losses import (
    compute_contrastive_loss,
    compute_embedding_kd_loss,
    l2_normalize,
)
from selftrain_det.pretraining.maskcon import compute_soft_targets
from selftrain_det.pretraining.queue import Queue
from support import SHARED_DIRECTORY, build_pretraining_method, read_json, requires_shared_data

seeds = st.integers(0, 2**31)


def iterate_golden_cases(name):
    entry = read_json(SHARED_DIRECTORY / "golden.json")[name]
    for case in entry["cases"]:
        inputs = {
            key: torch.tensor(value)
            if key.endswith("labels")
            else to_float64(value).requires_grad_()
            for key, value in entry["inputs"].items()
        }
        yield inputs, case["params"], case["expected"]


def to_float64(value):
    return torch.tensor(value, dtype=torch.float64)


def assert_matches(value, expected):
    torch.testing.assert_close(value, to_float64(expected), atol=1e-9, rtol=0)


def generate_unit_vectors(*shape):
    return l2_normalize(torch.randn(*shape, dtype=torch.float64))


def compute_cross_entropy(logits, targets):
    log_sum_exp = math.log(sum(math.exp(x) for x in logits))
    return -sum(float(t) * (float(x) - log_sum_exp) for x, t in zip(logits, targets, strict=True))


@requires_shared_data
def test_golden_contrastive():
    for inputs, params, expected in iterate_golden_cases("cds_contrastive"):
        embeddings = l2_normalize(torch.cat([inputs["view1_raw"], inputs["view2_raw"]]))
        labels = inputs["labels"] if params["mode"] == "supcon" else None
        (loss := compute_contrastive_loss(embeddings, params["temperature"], labels)).backward()
        assert_matches(loss, expected["loss"])
        assert_matches(inputs["view1_raw"].grad, expected["grad_view1_raw"])


@requires_shared_data
def test_golden_distillation(classification_directory):
    for inputs, params, expected in iterate_golden_cases("cds_kd"):
        overrides = {
            "SUPCON": params["mode"] == "supcon",
            "CDS.WEIGHT": params["contrastive_weight"],
            "DISTILL.EMBEDDING_WEIGHT": params["embedding_weight"],
            "DISTILL.TEMPERATURE": params["kd_temperature"],
        }
        method = build_pretraining_method("cds", classification_directory, overrides)
        for weight, bias in zip(inputs["adapter_weight"], inputs["adapter_bias"], strict=True):
            adapter = nn.Linear(4, 5).double()
            adapter.load_state_dict({"weight": weight, "bias": bias})
            method.adapters.append(adapter if params["use_adapter"] else nn.Identity())
        target_key = (
            "teacher_wide_embeddings_raw" if params["use_adapter"] else "teacher_embeddings_raw"
        )
        losses = method.compute_losses(
            (
                list(map(l2_normalize, inputs["student_embeddings_raw"])),
                inputs["student_logits"][:6],
            ),
            inputs["labels"],
            (list(map(l2_normalize, inputs[target_key])), inputs["teacher_logits"][:6]),
        )
        assert_matches(sum(losses.values()), expected["total"])


def run_comatch_step(classification_directory, inputs, params):
    overrides = {
        "QUEUE": 10,
        "EMBEDDING": 4,
        "MOMENTUM": 0.9 if "queue_probs" in inputs else 0,
        "TEMPERATURE": params["temperature"],
        "COMATCH": {
            "THRESHOLD": params["confidence_threshold"],
            "GRAPH_THRESHOLD": params["graph_threshold"],
            "UNLABELED_WEIGHT": params["lambda_u"],
            "GRAPH_WEIGHT": params["lambda_c"],
        },
    }
    method = build_pretraining_method("comatch", classification_directory, overrides).double()
    method.epoch = 100
    method.recent_means.push(inputs["previous_batch_means"])
    if params["smoothing"]:
        method.memory.push(l2_normalize(inputs["memory_embeddings_raw"]), inputs["memory_probs"])
    if method.queue:
        method.queue.push(l2_normalize(inputs["queue_embeddings_raw"]), inputs["queue_probs"])
    weak = NetworkOutput(inputs["weak_logits"], l2_normalize(inputs["weak_embeddings_raw"]))
    targets = method.compute_pseudo_labels(
        weak, l2_normalize(inputs["labeled_embeddings_raw"]), inputs["labels"]
    )
    first_strong = NetworkOutput(
        inputs["strong1_logits"], l2_normalize(inputs["strong1_embeddings_raw"])
    )
    second_strong = l2_normalize(inputs["strong2_embeddings_raw"])
    return (
        method,
        targets,
        method.compute_losses(
            inputs["labeled_logits"], inputs["labels"], targets, first_strong, second_strong
        ),
    )


@requires_shared_data
@pytest.mark.parametrize("name", ["comatch", "comatch_queue"])
def test_golden_comatch(classification_directory, name):
    for inputs, params, expected in iterate_golden_cases(name):
        method, targets, losses = run_comatch_step(classification_directory, inputs, params)
        (total := sum(losses.values())).backward()
        assert_matches(targets, expected["pseudo_labels"])
        assert_matches(total, expected["total"])
        if method.queue:
            assert_matches(method.queue.read()[1], expected["queue_probs_after"])
        else:
            assert_matches(method.memory.read()[1][:8], expected["memory_probs_after"][:8])
            for key in ("strong1_embeddings_raw", "strong1_logits"):
                assert_matches(inputs[key].grad, expected[f"grad_{key}"])


@requires_shared_data
def test_golden_maskcon(classification_directory):
    for inputs, params, expected in iterate_golden_cases("maskcon"):
        maskcon_overrides = {"MODE": params["mode"], "WEIGHT": params["w"]}
        maskcon_overrides["AFFINITY_TEMPERATURE"] = params.get("tau", 1)
        overrides = {
            "QUEUE": 10,
            "EMBEDDING": 4,
            "TEMPERATURE": params["tau0"],
            "MASKCON": maskcon_overrides,
        }
        method = build_pretraining_method("maskcon", classification_directory, overrides).double()
        method.queue.push(l2_normalize(inputs["queue_raw"]), inputs["queue_coarse_labels"][:, None])
        logits = inputs["coarse_logits"] if params["mode"] == "coins" else None
        losses = method.compute_losses(
            l2_normalize(inputs["query_raw"]),
            l2_normalize(inputs["key_raw"]),
            inputs["coarse_labels"],
            logits,
        )
        (loss := sum(losses.values())).backward()
        assert_matches(loss, expected["loss"])
        assert_matches(inputs["query_raw"].grad, expected["grad_query_raw"])


@given(seeds, st.booleans())
def test_contrastive_loss_matches_loop_reference(seed, supervised):
    torch.manual_seed(seed)
    embeddings, labels = (
        generate_unit_vectors(8, 3),
        torch.randint(2, (4,)) if supervised else torch.arange(4),
    )
    expected = 0
    for i in range(8):
        other_indices = [j for j in range(8) if j != i]
        is_positive = [float(labels[i % 4] == labels[j % 4]) for j in other_indices]
        expected += (
            compute_cross_entropy(
                [embeddings[i] @ embeddings[j] / 0.2 for j in other_indices], is_positive
            )
            / sum(is_positive)
            / 8
        )
    assert_matches(
        compute_contrastive_loss(embeddings, 0.2, labels if supervised else None), expected
    )


def test_contrastive_loss_of_identical_embeddings():
    assert_matches(
        compute_contrastive_loss(generate_unit_vectors(1, 3).repeat(8, 1), 0.1), math.log(7)
    )


def test_contrastive_loss_is_unchanged_by_autocast():
    embeddings = generate_unit_vectors(8, 16).float()
    with torch.autocast("cpu", torch.bfloat16):
        autocast_loss = compute_contrastive_loss(embeddings, 0.05)
    assert autocast_loss == compute_contrastive_loss(embeddings, 0.05)


def test_embedding_distillation_is_a_frobenius_norm():
    student, teacher = generate_unit_vectors(4, 3).requires_grad_(), generate_unit_vectors(4, 3)
    loss = compute_embedding_kd_loss(student.repeat(2, 1), teacher.repeat(2, 1))
    assert_matches(loss, math.sqrt(2 * (student - teacher).square().sum().item()))
    compute_embedding_kd_loss(student, student.detach()).backward()
    assert student.grad.isfinite().all()


@given(seeds)
def test_byol_loss_matches_loop_reference(seed):
    torch.manual_seed(seed)
    predictions, targets = torch.randn(2, 6, 4, dtype=torch.float64)
    cosines = [F.cosine_similarity(predictions[i], targets[(i + 3) % 6], dim=0) for i in range(6)]
    assert_matches(
        compute_byol_loss(predictions, targets), float(sum(2 - 2 * c for c in cosines) / 3)
    )


def test_byol_target_decay_increases_to_1():
    assert [compute_target_decay(0.9, step, 10) for step in (0, 5, 10)] == pytest.approx(
        [0.9, 0.95, 1]
    )


@pytest.mark.parametrize("threshold", [0.4, 1.0])
def test_comatch_losses_match_loop_reference(classification_directory, threshold):
    torch.manual_seed(0)
    overrides = {"EMBEDDING": 4, "COMATCH": {"THRESHOLD": threshold, "GRAPH_THRESHOLD": 0.3}}
    method = build_pretraining_method("comatch", classification_directory, overrides).double()
    weak, first_strong = (
        NetworkOutput(torch.randn(5, 3).double(), generate_unit_vectors(5, 4)) for _ in range(2)
    )
    labels, second_strong = torch.tensor([1]), generate_unit_vectors(5, 4)
    targets = method.compute_pseudo_labels(weak, generate_unit_vectors(1, 4), labels)
    probabilities = weak.logits.softmax(dim=1)
    assert_matches(targets, F.normalize(probabilities / probabilities.mean(dim=0), p=1).tolist())
    unlabeled_loss = graph_loss = 0.0
    for i, target in enumerate(targets):
        unlabeled_loss += (
            compute_cross_entropy(first_strong.logits[i], target)
            * bool(target.max() >= threshold)
            / 5
        )
        edges = [
            1 if i == j else float(target @ q) * bool(target @ q >= 0.3)
            for j, q in enumerate(targets)
        ]
        graph_loss += (
            compute_cross_entropy(second_strong @ first_strong.embeddings[i] / 0.2, edges)
            / sum(edges)
            / 5
        )
    losses = method.compute_losses(
        first_strong.logits[:1], labels, targets, first_strong, second_strong
    )
    assert_matches(losses["loss_unlabeled"], unlabeled_loss)
    assert losses["loss_graph"].item() == pytest.approx(graph_loss, rel=1e-3)


def test_pseudo_label_graph_without_edges_is_identity():
    soft_labels = torch.rand(4, 3).softmax(dim=1)
    assert torch.equal(build_pseudo_label_graph(soft_labels, soft_labels, 1.0), torch.eye(4))


@given(seeds, st.floats(0, 1))
def test_maskcon_targets_match_loop_reference(seed, weight):
    torch.manual_seed(seed)
    keys, queue = generate_unit_vectors(3, 4), generate_unit_vectors(7, 4)
    same_class = torch.arange(3)[:, None] == torch.randint(2, (7,))  # The queue lacks class 2.
    for i, row in enumerate(compute_soft_targets(keys, queue, same_class, weight, 0.05)):
        affinities = [
            math.exp(keys[i] @ entry / 0.05) * bool(same_class[i, j])
            for j, entry in enumerate(queue)
        ]
        relations = [1] + [x / (max(affinities) or 1) for x in affinities]
        expected = [weight * x / sum(relations) for x in relations]
        assert_matches(row, [expected[0] + 1 - weight, *expected[1:]])


def test_queue_columns_stay_aligned_after_wraparound():
    queue = Queue(7, 1, 1)
    for batch in torch.arange(12.0)[:, None].split(3):
        queue.push(batch, -batch)
    first, second = queue.read()
    assert sorted(first.flatten().tolist()) == list(range(5, 12))
    assert torch.equal(first, -second)


def test_calibration_error_matches_formula():
    probabilities = torch.tensor([[0.9, 0.1], [0.9, 0.1], [0.9, 0.1], [0.62, 0.38]])
    error = classification.compute_calibration_error(
        probabilities.log(), torch.tensor([0, 0, 1, 0])
    )
    assert error == pytest.approx(100 * (3 / 4 * (0.9 - 2 / 3) + 1 / 4 * 0.38), abs=1e-4)


def test_recall_and_knn_on_random_and_separable_features():
    torch.manual_seed(0)
    labels = torch.arange(1000) % 10
    noise = torch.randn(1000, 10)
    assert 6 < classification.compute_recalls(noise, labels)["recall@1"] < 14
    features = F.one_hot(labels) + 0.01 * noise
    assert classification.compute_recalls(features, labels)["recall@1"] == 100
    assert (
        classification.compute_knn_accuracy(
            features[:900], labels[:900], features[900:], labels[900:]
        )
        == 100
    )
