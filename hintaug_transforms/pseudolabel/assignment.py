"""Self-training of a ridge classifier on leave-one-out predictions."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

_ITERATIONS, _BALANCING_STEPS = 12, 3
_INITIAL_LOGIT_SCALE, _LOGIT_SCALE = 4.0, 10.0
# For a class of _REFERENCE_CLASS_SIZE images, the ridge penalty is 1 and a single shot has the weight _SHOT_WEIGHT.
_REFERENCE_CLASS_SIZE, _SHOT_WEIGHT = 15, 8.0


@dataclass(frozen=True)
class Assignment:
    """A linear classifier and its soft labels.

    Attributes:
        weights: Maps points to class scores, which are near 1 for a typical member and near 0 for other images.
        bias: The per-class offset of the scores that evens out the class sizes.
        scores: The leave-one-out scores of the shots and the pool, of shape (images, classes).
        probabilities: The soft labels of the pool, of shape (pool, classes).
    """

    weights: Tensor
    bias: Tensor
    scores: Tensor
    probabilities: Tensor


def assign_classes(points: Tensor, targets: Tensor, balance: float) -> Assignment:
    """Alternate between a ridge fit to the current soft labels, and new soft labels from its predictions.

    Each prediction leaves out the image's own label, so an error cannot confirm itself.

    Args:
        points: Unit vectors of the shots, followed by those of the pool.
        targets: The one-hot labels of the shots.
        balance: 1 forces equal class sizes, as in the Sinkhorn algorithm. 0 leaves them free.
    """
    shot_count, class_count = targets.shape
    penalty = max(1.0, (len(points) - shot_count) / class_count / _REFERENCE_CLASS_SIZE)
    sample_weights = points.new_ones(len(points), 1)
    sample_weights[:shot_count, 0] = _SHOT_WEIGHT * penalty * (targets @ targets.sum(dim=0)).rsqrt()
    scatter = points.T @ (sample_weights * points)
    scatter.diagonal().add_(penalty)
    solver = torch.linalg.solve(scatter, (sample_weights * points).T)
    leverage = (solver.T * points).sum(dim=1, keepdim=True)
    # With more classes than components, a linear fit reaches only components / classes of its target.
    target_scale = max(1.0, class_count / points.shape[1]) / (1 - 1 / class_count)
    logit_scale = _LOGIT_SCALE * max(1.0, math.log10(class_count)) * (1 - 1 / class_count)

    logits = _INITIAL_LOGIT_SCALE * points[shot_count:] @ normalize(targets.T @ points[:shot_count]).T
    probabilities, bias = _balance_classes(logits, points.new_zeros(class_count), balance)
    for _ in range(_ITERATIONS):
        soft_targets = target_scale * (torch.cat([targets, probabilities]) - 1 / class_count)
        weights = solver @ soft_targets
        scores = (points @ weights - leverage * soft_targets) / (1 - leverage)
        update, bias = _balance_classes(logit_scale * scores[shot_count:], bias, balance)
        probabilities = probabilities.lerp(update, 0.5)
    return Assignment(weights, bias / logit_scale, scores, probabilities)


def _balance_classes(logits: Tensor, bias: Tensor, balance: float) -> tuple[Tensor, Tensor]:
    """Return the probabilities and the updated `bias` after a few steps of unbalanced optimal transport."""
    for _ in range(_BALANCING_STEPS):
        relative_sizes = (logits + bias).softmax(dim=1).mean(dim=0) * len(bias)
        bias = balance * (bias - (relative_sizes + 1e-6).log())
    return (logits + bias).softmax(dim=1), bias
