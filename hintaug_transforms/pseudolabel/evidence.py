"""Statistics that indicate whether the pool, a class or an image is labelled correctly."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from hintaug_transforms.pseudolabel.assignment import Assignment, assign_classes
from hintaug_transforms.pseudolabel.embedding import Embedding, Points, compute_probe_similarities

Statistics = dict[str, Tensor]

_RELAXED_BALANCE = 0.5
_COVERAGE_DRAWS = 8
_MAX_FITTED_CLASSES = 20


class Evidence:
    """Two assignments of the pool sample, with equal and with relaxed class sizes, and the statistics of each."""

    def __init__(self, embedding: Embedding, labels: Tensor) -> None:
        self.anchors, self.labels, self.targets = embedding.anchors, labels, one_hot(labels).float()
        self.shot_count, self.class_count = self.targets.shape
        self.balanced = assign_classes(self.anchors.smoothed, self.targets, 1.0)
        self.relaxed = assign_classes(self.anchors.smoothed, self.targets, _RELAXED_BALANCE)
        self._shot_averager = normalize(self.targets, p=1, dim=0).T
        self._whitened_means = self._shot_averager @ self.anchors.whitened[: self.shot_count]
        self._smoothed_means = self._shot_averager @ self.anchors.smoothed[: self.shot_count]

    def describe_pool(self) -> Statistics:
        """Scalars: the means of the class statistics under the balanced assignment, and the coverage."""
        coverage, coverage_spread = self._compute_coverage()
        return _average(self._describe_members(self.balanced)) | {
            "coverage": coverage.clamp(0.5, 1.3),
            "coverage_deficit": (1 - coverage).clamp(0, 0.5),
            "coverage_spread": coverage_spread.clamp(max=1.5),
            "log_class_count": coverage.new_tensor(math.log(min(self.class_count, _MAX_FITTED_CLASSES))),
        }

    def describe_classes(self) -> Statistics:
        """The class statistics under the relaxed assignment, in which an absent class is small, and their means."""
        statistics = self._describe_members(self.relaxed)
        return statistics | {f"mean_{name}": mean for name, mean in _average(statistics).items()}

    def describe_images(self, points: Points, scores: Tensor, predictions: Tensor) -> Statistics:
        """Statistics of shape (images,), about the class that `predictions` gives to each of `points`."""
        index = predictions[:, None]
        similarities = points.whitened @ self._whitened_means.T
        return {
            "score": scores.gather(1, index)[:, 0].clamp(-0.5, 1.5),
            "shot_similarity": (points.smoothed * self._smoothed_means[predictions]).sum(dim=1),
            "shot_margin": similarities.gather(1, index)[:, 0] - similarities.scatter(1, index, -1).amax(dim=1),
            "log_density": points.density.log(),
        }

    def _describe_members(self, assignment: Assignment) -> Statistics:
        """Statistics of shape (classes,). A class's members are the pool images that `assignment` gives to it."""
        shots, pool = slice(self.shot_count), slice(self.shot_count, None)
        points, predictions = self.anchors.whitened[pool], assignment.probabilities.argmax(dim=1)
        members = normalize(one_hot(predictions, self.class_count) * assignment.probabilities + 1e-6, p=1, dim=0)
        means = members.T @ points
        # The mean similarity between two distinct members.
        self_weight = members.square().sum(dim=0)
        cohesion = ((means.square().sum(dim=1) - self_weight) / (1 - self_weight).clamp(min=1e-3)).clamp(min=0.02)
        neighbour_labels = torch.cat([self.labels, predictions])[self.anchors.neighbours[pool]]
        return {
            "log_size": (self.relaxed.probabilities.mean(dim=0) * self.class_count + 0.05).log(),
            "shot_score": (self._shot_averager.T * assignment.scores[shots]).sum(dim=0).clamp(-0.5, 1),
            "member_score": (members * assignment.scores[pool]).sum(dim=0).clamp(-0.5, 1),
            "shot_typicality": ((self._whitened_means * means).sum(dim=1) / cohesion).clamp(0, 1),
            "neighbour_agreement": members.T @ (neighbour_labels == predictions[:, None]).float().mean(dim=1),
            "compactness": (cohesion / (members.T @ self.anchors.density[pool])).clamp(max=1),
            "inverse_shot_count": 1 / self.targets.sum(dim=0),
        }

    def _compute_coverage(self) -> tuple[Tensor, Tensor]:
        """The pool's mean similarity to the nearest of one shot per class, relative to as many random pool images.

        It exceeds 1 if the pool consists of the labelled classes, since the shots miss none and a random draw does.
        The second value is its standard deviation over the images, which foreign images raise.
        """
        shots, pool = self.anchors.whitened.tensor_split([self.shot_count])
        probes, similarities = compute_probe_similarities(pool)
        ranks = torch.linspace(0, 1, len(pool), dtype=pool.dtype, device=pool.device)
        expected = similarities @ -((1 - ranks) ** self.class_count).diff()
        counts, order = self.labels.bincount(), self.labels.argsort(stable=True)
        draws = counts.cumsum(dim=0) - counts + torch.arange(_COVERAGE_DRAWS, device=pool.device)[:, None] % counts
        observed = (pool[probes] @ shots.T)[:, order[draws]].amax(dim=2).mean(dim=1)
        scale = expected.mean().clamp(min=0.01)
        return observed.mean() / scale, (observed - expected).std(correction=0) / scale


def _average(statistics: Statistics) -> Statistics:
    return {name: values.mean() for name, values in statistics.items()}
