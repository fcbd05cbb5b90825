"""The pool images whose labels would help most."""

import torch
from torch import Tensor

from hintaug_transforms.pseudolabel.embedding import (
    Embedding,
    disable_grad_and_autocast,
    iterate_similarities,
    validate_features,
)


def suggest_images(labelled_features: Tensor, labels: Tensor, pool_features: Tensor, count: int) -> Tensor:
    """Return `count` distinct pool indices, or all of them if the pool is smaller, with the most useful first.

    Each is the image that most raises the pool's total similarity to its nearest labelled image (greedy facility
    location). Duplicates, and the images outside a large pool's sample, come last.
    """
    class_count = validate_features(labelled_features, labels, pool_features)
    if count < 0:
        raise ValueError(f"count must be 0 or more, got {count}.")
    indices = torch.arange(len(pool_features), device=pool_features.device)
    if not count or not len(indices):
        return indices[:0]
    with disable_grad_and_autocast(pool_features.device):
        embedding = Embedding(labelled_features, pool_features, class_count)
        shots, pool = embedding.anchors.smoothed.tensor_split([len(labels)])
        selected = embedding.sample_indices[_maximise_coverage(shots, pool, min(count, len(pool)))]
    return torch.cat([selected, indices[~torch.isin(indices, selected)]])[:count]


def _maximise_coverage(shots: Tensor, pool: Tensor, count: int) -> list[int]:
    """Select `count` rows of `pool`. After each, only the gains through the rows that it covers are updated."""
    if not count:
        return []
    coverage = torch.cat([block.amax(dim=1) for _, block in iterate_similarities(pool, shots)]).clamp(min=0)
    gains = _sum_coverage_gains(pool, pool, coverage, torch.ones_like(coverage))
    selected = []
    for _ in range(count):
        selected.append(index := int(gains.argmax()))
        similarities = pool @ pool[index]
        is_covered = similarities > coverage
        gains -= _sum_coverage_gains(pool, pool[is_covered], coverage[is_covered], similarities[is_covered])
        gains[index] = -torch.inf
        coverage = coverage.maximum(similarities)
    return selected


def _sum_coverage_gains(candidates: Tensor, points: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """For each candidate, the sum over `points` of the part of its similarity between `lower` and `upper`."""
    return torch.cat(
        [(block.clamp(lower, upper) - lower).sum(dim=1) for _, block in iterate_similarities(candidates, points)]
    )
