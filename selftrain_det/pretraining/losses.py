"""Losses shared by pre-training methods. Similarities are computed in at least float32."""

import torch
from torch import Tensor
from torch.nn import functional as F


def upcast(values: Tensor) -> Tensor:
    """Convert half precision to float32; float32 and float64 are unchanged."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def l2_normalize(embeddings: Tensor) -> Tensor:
    """Scale each row of (N, D) `embeddings` to unit L2 norm, in at least float32."""
    return F.normalize(upcast(embeddings), dim=1)


def compute_similarity(first: Tensor, second: Tensor) -> Tensor:
    """Return the (N, M) dot products of `first` (N, D) and `second` (M, D), without autocast."""
    with torch.autocast(first.device.type, enabled=False):
        return first @ second.T


def compute_contrastive_loss(
    embeddings: Tensor, temperature: float, labels: Tensor | None = None
) -> Tensor:
    """Return the NT-Xent loss or, given `labels`, the SupCon loss.

    Args:
        embeddings: Normalized embeddings (2N, D): N first views, then N second views.
        temperature: The divisor of the similarities.
        labels: Class indices, (N,).
    """
    row_count, device = len(embeddings), embeddings.device
    groups = (torch.arange(row_count // 2, device=device) if labels is None else labels).repeat(2)
    diagonal = torch.eye(row_count, dtype=torch.bool, device=device)
    positives = (groups[:, None] == groups) & ~diagonal
    logits = compute_similarity(embeddings, embeddings) / temperature
    positive_logits = (logits * positives).sum(dim=1) / positives.sum(dim=1)
    return (logits.masked_fill(diagonal, -torch.inf).logsumexp(dim=1) - positive_logits).mean()


def compute_logit_kd_loss(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Return the cross-entropy between the softened predictions, without a factor of T²."""
    targets = (upcast(teacher) / temperature).softmax(dim=1)
    return F.cross_entropy(upcast(student) / temperature, targets)


def compute_embedding_kd_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the Frobenius norm of the difference, neither squared nor averaged."""
    return torch.linalg.vector_norm(upcast(student) - teacher)
