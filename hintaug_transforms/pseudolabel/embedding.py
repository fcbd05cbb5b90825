"""The whitened feature space in which images are compared, and the bounded sample of the pool that defines it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

# The quadratic steps see at most this many pool images, or this many per class if that is more.
_SAMPLE_SIZE, _SAMPLE_SIZE_PER_CLASS = 2048, 10
_BLOCK_ELEMENTS, _MIN_BLOCK_ROWS = 2**20, 256
_PROBE_COUNT = 256
# The share of the total variance that is added to each principal component before whitening.
_SHRINKAGE = 0.1
_MIN_COMPONENTS, _MAX_COMPONENTS = 128, 256
_MAX_NEIGHBOURS, _NEIGHBOUR_WEIGHT = 16, 0.7
# Duplicates have a cosine distance below this share of the typical distance to a 4th nearest neighbour.
_DUPLICATE_DISTANCE_RATIO, _ROUNDING_DISTANCE = 0.15, 1e-5


@dataclass(frozen=True)
class Points:
    """Images in the whitened space.

    Attributes:
        whitened: Unit vectors, of shape (images, components).
        smoothed: Unit vectors that are moved toward their nearest neighbours.
        neighbours: Indices of those neighbours in `Embedding.anchors`, of shape (images, neighbours).
        density: The mean similarity to those neighbours.
    """

    whitened: Tensor
    smoothed: Tensor
    neighbours: Tensor
    density: Tensor


class Embedding:
    """A whitening transform and a neighbour graph, fitted to the shots and a duplicate-free sample of the pool.

    Attributes:
        anchors: The shots, followed by the sample.
        sample_indices: The pool index of each anchor that is not a shot.
        originals: For each shot and then each pool image, the first image of which it is a copy, or its own index.
    """

    def __init__(self, labelled_features: Tensor, pool_features: Tensor, class_count: int) -> None:
        self.shot_count, device = len(labelled_features), pool_features.device
        sample_size = max(_SAMPLE_SIZE, _SAMPLE_SIZE_PER_CLASS * class_count)
        sample = sample_indices(len(pool_features), sample_size, device)
        features = normalize(torch.cat([labelled_features.to(device).float(), pool_features[sample].float()]))
        indices = torch.cat([torch.arange(self.shot_count, device=device), sample + self.shot_count])
        self.originals = torch.arange(self.shot_count + len(pool_features), device=device)
        self.originals[indices] = indices[_find_originals(features, self.shot_count)]
        is_distinct = self.originals[indices] == indices
        self.sample_indices = sample[is_distinct[self.shot_count :]]

        features = features[is_distinct]
        self._mean = features.mean(dim=0)
        centred = normalize(features - self._mean)
        variances, directions = torch.linalg.eigh(centred.T @ centred / len(centred))
        component_count = min(max(2 * class_count, _MIN_COMPONENTS), _MAX_COMPONENTS)
        self._projection = (directions * (variances + _SHRINKAGE).rsqrt())[:, -component_count:]
        self._neighbour_count = min(max(round(len(features) / class_count / 4), 1), _MAX_NEIGHBOURS)
        self._keys = normalize(centred @ self._projection)
        self.anchors = self._smooth(self._keys, exclude_self=True)

    def transform(self, features: Tensor) -> Points:
        """Embed images that are not anchors."""
        return self._smooth(normalize((normalize(features.float()) - self._mean) @ self._projection))

    def _smooth(self, points: Tensor, exclude_self: bool = False) -> Points:
        parts = []
        for start, similarities in iterate_similarities(points, self._keys):
            if exclude_self:
                similarities.diagonal(start).fill_(-1)
            values, indices = similarities.topk(self._neighbour_count)
            offsets = (normalize(values.clamp(min=0), p=1)[..., None] * self._keys[indices]).sum(dim=1)
            parts.append((offsets, indices, values.mean(dim=1)))
        offsets, neighbours, density = (torch.cat(tensors) for tensors in zip(*parts, strict=True))
        return Points(points, normalize(points + _NEIGHBOUR_WEIGHT * offsets), neighbours, density.clamp(min=0.01))


@contextmanager
def disable_grad_and_autocast(device: torch.device) -> Iterator[None]:
    """Make the computation independent of the caller's grad mode and autocast state."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def validate_features(labelled_features: Tensor, labels: Tensor, pool_features: Tensor) -> int:
    """Return the number of classes, or raise a ValueError that names the invalid argument."""
    if labelled_features.ndim != 2 or labels.shape != labelled_features.shape[:1]:
        shapes = f"{tuple(labelled_features.shape)} and {tuple(labels.shape)}"
        raise ValueError(f"labelled_features and labels must have shapes (shots, width) and (shots,), got {shapes}.")
    if len(pool_features) and pool_features.shape[1:] != labelled_features.shape[1:]:
        width = labelled_features.shape[1]
        raise ValueError(f"pool_features must have shape (images, {width}), got {tuple(pool_features.shape)}.")
    for name, features in (("labelled_features", labelled_features), ("pool_features", pool_features)):
        if features.numel() and not all(bound.isfinite() for bound in features.aminmax()):
            raise ValueError(f"{name} must be finite, got NaN or infinity.")
    classes = labels.unique().tolist()
    if len(classes) < 2 or classes != list(range(len(classes))):
        raise ValueError(f"labels must contain each index from 0 to C - 1 for a C of 2 or more, got {classes}.")
    return len(classes)


def sample_indices(total: int, limit: int, device: torch.device) -> Tensor:
    """At most `limit` of the indices below `total`, sorted. The choice is pseudo-random, and equal on every call."""
    generator = torch.Generator("cpu").manual_seed(0)
    return torch.randperm(total, generator=generator, device="cpu")[:limit].sort().values.to(device)


def iterate_similarities(queries: Tensor, keys: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yield `queries @ keys.T` in blocks of rows, each with the index of its first row."""
    row_count = max(_BLOCK_ELEMENTS // max(len(keys), 1), _MIN_BLOCK_ROWS)
    for start in range(0, len(queries), row_count):
        yield start, queries[start : start + row_count] @ keys.T


def compute_probe_similarities(points: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of a bounded sample of `points`, and its similarities to the other points in descending order."""
    probes = sample_indices(len(points), _PROBE_COUNT, points.device)
    return probes, (points[probes] @ points.T).sort(descending=True).values[:, 1:]


def _find_originals(features: Tensor, shot_count: int) -> Tensor:
    """For each image, the first one that is nearly identical to it. Each shot is its own original."""
    points = normalize(features - features.mean(dim=0))
    distances = 1 - compute_probe_similarities(points)[1]
    # The rank skips exact copies, and stays within a class in a small pool.
    ranks = (distances < _ROUNDING_DISTANCE).sum(dim=1, keepdim=True) + min(len(points) // shot_count // 2, 3)
    typical_distance = distances.gather(1, ranks.clamp(max=len(points) - 2)).quantile(0.5)
    threshold = 1 - (_DUPLICATE_DISTANCE_RATIO * typical_distance).clamp(min=_ROUNDING_DISTANCE)
    parts = []
    for start, similarities in iterate_similarities(points, points):
        similarities.diagonal(start).fill_(1)
        parts.append((similarities >= threshold).byte().argmax(dim=1))
    originals = torch.cat(parts)
    originals[:shot_count] = torch.arange(shot_count, device=points.device)
    while not torch.equal(originals[originals], originals):
        originals = originals[originals]
    return originals
