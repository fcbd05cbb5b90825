"""The gradient, with respect to the logits, of the objective that the perturbation lowers.

`target` is a (B, M) label to move toward, or None for an untargeted objective.
"""

import math

from torch import Tensor
from torch.nn.functional import normalize

from hintaug_transforms import functional


def compute_margin_gradient(
    logits: Tensor, labels: Tensor, target: Tensor | None, multilabel: bool
) -> tuple[Tensor, Tensor]:
    """The (B, M) gradient of the weighted gap to the rival classes, and the (B,) margin."""
    if multilabel:
        signs = (labels - 0.5).sign()
        gaps = (signs * logits).masked_fill(signs == 0, math.inf)
        return signs * functional.rival_weights(gaps), gaps.amin(dim=1)
    weights = _remove_smoothing(labels, logits.shape[1])
    is_own = weights > 0
    if labels.ndim == 2:
        # If every class has weight, as in MixUp of two classes, the margin is that of the majority class.
        majority = functional.class_weights(weights.argmax(dim=1), logits.shape[1]) > 0
        is_own = is_own.where(~is_own.all(dim=1, keepdim=True), majority)
    gaps = functional.class_gaps(logits, is_own)
    rivals = functional.rival_weights(gaps) if target is None else normalize(target * (weights == 0), p=1)
    gradient = weights - rivals
    if labels.ndim == 2:
        # A mixed image's loss also depends on the ratio of its own classes' probabilities, so it follows that loss.
        probabilities = logits.softmax(dim=1)
        other = probabilities * (weights == 0)
        mixed = weights - probabilities + (0 if target is None else other - other.sum(dim=1, keepdim=True) * rivals)
        gradient = gradient.where((weights > 0).sum(dim=1, keepdim=True) == 1, 2 * normalize(mixed, p=1))
    return gradient, gaps.amin(dim=1)


def compute_loss_gradient(logits: Tensor, labels: Tensor, target: Tensor | None, multilabel: bool) -> Tensor:
    """A cross-entropy's gradient, as in Eq. 7, scaled to a largest entry of 1: only its signs are used."""
    if multilabel:
        return normalize((labels - logits.sigmoid()) * (labels != 0.5), p=math.inf, eps=1e-38)
    probabilities = logits.log_softmax(dim=1).exp()
    gradient = _remove_smoothing(labels, logits.shape[1]) - probabilities if target is None else probabilities - target
    # A row sums to zero. That restores the entry of the largest probability, which can round to 1.
    gradient = gradient - functional.class_weights(logits.argmax(dim=1), logits.shape[1]) * gradient.sum(1, True)
    return normalize(gradient, p=math.inf, eps=1e-38)


def _remove_smoothing(labels: Tensor, num_classes: int) -> Tensor:
    """(B, M) class weights. A minimum weight that only one class has, or that all have, comes from mixing."""
    if labels.ndim == 1:
        return functional.class_weights(labels, num_classes)
    excess = labels - labels.amin(dim=1, keepdim=True)
    is_minimum = excess <= 1e-6
    minimum_count = is_minimum.sum(dim=1, keepdim=True)
    return normalize(labels.where((minimum_count == 1) | (minimum_count == num_classes), excess * ~is_minimum), p=1)
