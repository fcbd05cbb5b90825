"""How often each image occurs among the items of the data set."""

import bisect

import torch
from torch import Tensor

from hintaug_transforms.inputs import IGNORED

MAX_ITEMS_PER_IMAGE = 4


def create_item_indices(labels: Tensor, is_given: Tensor, shot_labels: Tensor) -> Tensor:
    """Sorted indices into `labels`, in which each image with a label occurs at least once.

    Given labels make up at least half of their class. All classes grow by one factor from their counts in
    `shot_labels`, as far as `MAX_ITEMS_PER_IMAGE` allows.
    """
    classes, shot_counts = shot_labels.unique(return_counts=True)
    given, added = (_group_by_class(labels, mask, classes) for mask in (is_given, ~is_given & (labels != IGNORED)))
    given_counts, added_counts = (torch.tensor([len(group) for group in groups]) for groups in (given, added))
    min_sizes = added_counts + given_counts.maximum(added_counts)

    def compute_sizes(factor: int) -> Tensor:
        return min_sizes.maximum(factor * shot_counts)

    # The last factor is the smallest one that keeps the class proportions exactly.
    factors = range(1, int(((min_sizes + shot_counts - 1) // shot_counts).max()) + 1)
    max_length = MAX_ITEMS_PER_IMAGE * int((labels != IGNORED).sum())
    factor = bisect.bisect_right(factors, max_length, key=lambda factor: int(compute_sizes(factor).sum()))
    sizes = compute_sizes(factor)
    # Where a class has fewer additions than given labels, an addition is repeated no more often than a given label.
    weights = added_counts.minimum(given_counts)
    added_sizes = added_counts.maximum(sizes * weights // (weights + given_counts))
    groups = zip(given + added, torch.cat([sizes - added_sizes, added_sizes]).tolist(), strict=True)
    return torch.cat([group[torch.arange(size) % len(group)] for group, size in groups if size]).sort().values


def _group_by_class(labels: Tensor, mask: Tensor, classes: Tensor) -> tuple[Tensor, ...]:
    """For each of `classes`, the indices of its images within `mask`."""
    indices = mask.nonzero()[:, 0]
    dense_labels = torch.searchsorted(classes, labels[indices])
    return indices[dense_labels.argsort(stable=True)].split(dense_labels.bincount(minlength=len(classes)).tolist())
