"""Labels for an unlabelled pool, from the features of the pool and of a few labelled images."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hintaug_transforms.pseudolabel.embedding import Embedding, disable_grad_and_autocast, validate_features
from hintaug_transforms.pseudolabel.evidence import Evidence
from hintaug_transforms.pseudolabel.reliability import Reliability

_MIN_COMPLETE_PROBABILITY, _MIN_PRESENCE = 0.6, 0.8
# In an incomplete pool, additions to some classes bias a classifier against the others, so they must be near certain.
_MIN_CLASS_CONFIDENCE = 0.93
# The confidence that an image needs in an impure or unbalanced pool, for a class with one shot and with many.
_ONE_SHOT_THRESHOLD, _MANY_SHOT_THRESHOLD = 0.55, 0.75
# In a pool with foreign images, an image also needs this share of its class's confidence.
_FOREIGN_CONFIDENCE_RATIO = 0.95
_MAX_COPIES = 4
_BLOCK_SIZE = 2048


@dataclass(frozen=True)
class PoolLabels:
    """The labeller's result. Tensors have one element per pool image, and are on the features' device.

    Attributes:
        predictions: The int64 dense class index of every pool image.
        confidence: A float32 value in [0, 1]. Predictions with higher values are more often correct.
        is_added: True where the prediction is reliable enough to train on.
        reasons: For each class with no addition, the cause, as a clause for a warning.
    """

    predictions: Tensor
    confidence: Tensor
    is_added: Tensor
    reasons: dict[int, str]


def label_pool(
    labelled_features: Tensor, labels: Tensor, pool_features: Tensor, *, check_pool: bool = True
) -> PoolLabels:
    """Predict a class for each pool image, and select the predictions that are reliable enough to train on.

    Args:
        labelled_features: The features of the labelled images, of shape (shots, width).
        labels: Their classes, with each index from 0 to C - 1 at least once.
        pool_features: The features of the pool, of shape (images, width). The result is on their device.
        check_pool: If False, no class is rejected, and each gets at least its more confident predictions.
    """
    class_count = validate_features(labelled_features, labels, pool_features)
    shot_count, device = len(labels), pool_features.device
    # Both tensors cover the shots and then the pool, so that a copy of a shot can inherit its label.
    predictions = torch.cat(
        [labels.to(device, torch.int64), torch.zeros(len(pool_features), dtype=torch.int64, device=device)]
    )
    confidence = (torch.arange(len(predictions), device=device) < shot_count).float()
    is_added = torch.zeros_like(predictions, dtype=torch.bool)
    reasons = dict.fromkeys(range(class_count), "the pool has no image that differs from the labelled images")
    if len(pool_features):
        with disable_grad_and_autocast(device):
            embedding = Embedding(labelled_features, pool_features, class_count)
            if len(embedding.sample_indices):
                reliability = Reliability(Evidence(embedding, predictions[:shot_count]))
                pool = _predict_pool(
                    embedding, reliability, pool_features, predictions[shot_count:], confidence[shot_count:]
                )
                is_added[shot_count:], reasons = _select_additions(
                    reliability, *pool, embedding.sample_indices, check_pool
                )
        predictions, confidence = predictions[embedding.originals], confidence[embedding.originals]
        is_added = is_added[embedding.originals] & (_count_earlier_copies(embedding.originals) < _MAX_COPIES)
    added_classes = set(predictions[is_added].unique().tolist())
    reasons = {label: reason for label, reason in reasons.items() if label not in added_classes}
    return PoolLabels(predictions[shot_count:], confidence[shot_count:], is_added[shot_count:], reasons)


def _predict_pool(
    embedding: Embedding, reliability: Reliability, pool_features: Tensor, predictions: Tensor, confidence: Tensor
) -> tuple[Tensor, Tensor]:
    """Fill and return `predictions` and `confidence`: leave-one-out for the sample, and in blocks for the rest."""
    sample, assignment = embedding.sample_indices, reliability.assignment
    results = reliability.predict_classes(embedding.anchors, assignment.scores)
    predictions[sample], confidence[sample] = (values[embedding.shot_count :] for values in results)
    remaining = torch.ones_like(predictions, dtype=torch.bool).index_fill(0, sample, False).nonzero()[:, 0]
    for start in range(0, len(remaining), _BLOCK_SIZE):
        block = remaining[start : start + _BLOCK_SIZE]
        points = embedding.transform(pool_features[block])
        predictions[block], confidence[block] = reliability.predict_classes(
            points, points.smoothed @ assignment.weights
        )
    return predictions, confidence


def _select_additions(
    reliability: Reliability, predictions: Tensor, confidence: Tensor, sample: Tensor, check_pool: bool
) -> tuple[Tensor, dict[int, str]]:
    """Decide class by class and then image by image. Returns the mask, and each class's reason if it gets nothing."""
    pool, presence = reliability.pool_probabilities, reliability.presence
    membership = predictions[sample, None] == torch.arange(len(presence), device=presence.device)
    member_confidence = membership * confidence[sample, None]
    # Weighted by itself, so that the foreign images that fall to a class do not count against it.
    class_confidence = member_confidence.square().sum(dim=0) / member_confidence.sum(dim=0).clamp(min=1e-9)
    # A wrong label costs more where the shots alone classify better.
    inverse_shots = reliability.class_statistics["inverse_shot_count"]
    thresholds = _MANY_SHOT_THRESHOLD - (_MANY_SHOT_THRESHOLD - _ONE_SHOT_THRESHOLD) * inverse_shots
    thresholds *= 1 - pool["pure"] * pool["balanced"].sqrt() * inverse_shots**0.25
    thresholds = thresholds.maximum(_FOREIGN_CONFIDENCE_RATIO * (1 - pool["pure"]) * class_confidence)
    rejections = {
        "no pool image has such a prediction": ~membership.any(dim=0),
        "the pool appears to lack such images": presence < _MIN_PRESENCE,
        "the pool appears to lack many of the labelled classes, so the predictions are unreliable": (
            (pool["complete"] < _MIN_COMPLETE_PROBABILITY) & (class_confidence < _MIN_CLASS_CONFIDENCE)
        ),
    }
    if check_pool:
        thresholds = thresholds.masked_fill(torch.stack(list(rejections.values())).any(dim=0), torch.inf)
    else:
        medians = member_confidence.masked_fill(~membership, torch.nan).nanquantile(0.5, dim=0, interpolation="lower")
        thresholds = thresholds.fmin(medians)
    reasons = dict.fromkeys(range(len(presence)), "the confidence of the predictions is too low")
    for reason, is_rejected in reversed(rejections.items()):
        reasons |= dict.fromkeys(is_rejected.nonzero()[:, 0].tolist(), reason)
    return confidence >= thresholds[predictions], reasons


def _count_earlier_copies(originals: Tensor) -> Tensor:
    """For each image, the number of earlier images with the same original."""
    sorted_originals, order = originals.sort(stable=True)
    ranks = torch.arange(len(originals), device=originals.device) - torch.searchsorted(
        sorted_originals, sorted_originals
    )
    return ranks[order.argsort()]
