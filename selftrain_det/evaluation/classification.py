"""Classification and retrieval metrics, on a scale of 0 to 100."""

import torch
from torch import Tensor
from torch.nn import functional as F

_QUERIES_PER_CHUNK = 256


def compute_accuracies(scores: Tensor, labels: Tensor) -> dict[str, float]:
    """Return the top-1 and top-5 accuracy of (N, C) `scores` for (N,) `labels`."""
    matches = scores.topk(min(5, scores.shape[1])).indices == labels[:, None]
    return {"top1": _to_percent(matches[:, 0]), "top5": _to_percent(matches.any(dim=1))}


def compute_calibration_error(logits: Tensor, labels: Tensor, bin_count: int = 15) -> float:
    """Return the expected calibration error (ECE) over equal-width confidence bins."""
    confidence, predicted = logits.double().softmax(dim=1).max(dim=1)
    bin_indices = (confidence * bin_count).long().clamp(max=bin_count - 1)
    gaps = torch.bincount(bin_indices, (predicted == labels).double() - confidence)
    return 100 * gaps.abs().sum().item() / len(labels)


def compute_knn_accuracy(
    bank: Tensor, bank_labels: Tensor, queries: Tensor, labels: Tensor, neighbor_count: int = 200
) -> float:
    """Return the top-1 accuracy of a cosine kNN vote in `bank`, weighted by exp(cosine / 0.1)."""
    bank, class_count = F.normalize(bank), int(bank_labels.max()) + 1
    predicted = []
    for chunk in F.normalize(queries).split(_QUERIES_PER_CHUNK):
        cosines, nearest = (chunk @ bank.T).topk(min(neighbor_count, len(bank)))
        votes = chunk.new_zeros(len(chunk), class_count)
        votes.scatter_add_(1, bank_labels[nearest], (cosines / 0.1).exp())
        predicted.append(votes.argmax(dim=1))
    return _to_percent(torch.cat(predicted) == labels)


def compute_recalls(
    features: Tensor, labels: Tensor, k_values: tuple[int, ...] = (1, 2, 5, 10)
) -> dict[str, float]:
    """Return Recall@K: the percentage of images with a same-class image among their K nearest."""
    features, matches = F.normalize(features), []
    for rows in torch.arange(len(features)).split(_QUERIES_PER_CHUNK):
        cosines = (features[rows] @ features.T).scatter_(1, rows[:, None], -torch.inf)
        nearest = cosines.topk(min(max(k_values), len(features) - 1)).indices
        matches.append(labels[nearest] == labels[rows, None])
    return {f"recall@{k}": _to_percent(torch.cat(matches)[:, :k].any(dim=1)) for k in k_values}


def _to_percent(matches: Tensor) -> float:
    return 100 * matches.double().mean().item()
