"""Few-shot tasks with pools of several kinds, and the classifier that scores a labeller's additions."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from benchmarks.labelling.features import Split

POOL_KINDS = (
    "clean",
    "long tail",
    "one class missing",
    "half missing",
    "half foreign",
    "all foreign",
    "other domain",
    "duplicates",
    "burst",
    "shots in pool",
)
FOREIGN_LABEL = -1
_RIDGE_PENALTY = 0.1
_TAIL_RATIO = 20


@dataclass(frozen=True)
class FeatureSet:
    """The splits of one image set. If `pool` is None, the training images that are not shots are the pool.

    `burst` holds near-identical frames of one training image, and `other_domain` the images of an unrelated set.
    """

    train: Split
    held_out: Split
    burst: Split
    other_domain: Split
    pool: Split | None = None


@dataclass(frozen=True)
class Task:
    """Labels are dense class indices, and FOREIGN_LABEL for pool images of any other class."""

    shots: Split
    pool: Split
    held_out: Split

    def compute_accuracy(self, added_labels: Tensor) -> float:
        """Held-out accuracy in percent of a class-balanced ridge classifier on the shots and the pool's additions.

        `added_labels` has a label for each pool image, and is negative where the image is not added.
        """
        train = concatenate(self.shots, Split(self.pool.features, added_labels)[added_labels >= 0])
        features, targets = normalize(train.features), one_hot(train.labels).float()
        weights = 1 / targets.sum(dim=0)[train.labels, None]
        mean = (weights * features).sum(dim=0) / weights.sum()
        centred = features - mean
        scatter = centred.T @ (weights * centred)
        scatter.diagonal().add_(_RIDGE_PENALTY)
        coefficients = torch.linalg.solve(scatter, centred.T @ (weights * targets))
        predictions = ((normalize(self.held_out.features) - mean) @ coefficients).argmax(dim=1)
        return 100 * float((predictions == self.held_out.labels).float().mean())


def concatenate(*splits: Split) -> Split:
    return Split(torch.cat([split.features for split in splits]), torch.cat([split.labels for split in splits]))


def create_task(data: FeatureSet, kind: str, shot_count: int, seed: int, class_count: int = 10) -> Task:
    """Draw up to `class_count` classes, `shot_count` shots of each, and a pool of `kind`, one of POOL_KINDS.

    Foreign images are the set's remaining classes, so a task with a foreign pool has at most half of the classes.
    """
    generator, device = torch.Generator().manual_seed(seed), data.train.labels.device

    def permute(count: int) -> Tensor:
        return torch.randperm(count, generator=generator).to(device)

    total_classes = int(data.train.labels.max()) + 1
    class_count = min(class_count, total_classes // 2 if "foreign" in kind else total_classes)
    class_map = permute(total_classes)
    class_map[class_map >= class_count] = FOREIGN_LABEL

    def remap(split: Split) -> Split:
        return Split(split.features, class_map[split.labels])

    train, held_out = remap(data.train)[permute(len(data.train))], remap(data.held_out)
    is_shot = (train.labels >= 0) & (_rank_within_class(train.labels) < shot_count)
    shots = train[is_shot]
    candidates = train[~is_shot] if data.pool is None else remap(data.pool)[permute(len(data.pool))]
    pool, foreign = candidates[candidates.labels >= 0], candidates[candidates.labels < 0]
    match kind:
        case "long tail":
            limits = (pool.labels.bincount()[pool.labels] * _TAIL_RATIO ** (-pool.labels / (class_count - 1))).round()
            pool = pool[_rank_within_class(pool.labels) < limits.clamp(min=1)]
        case "one class missing":
            pool = pool[pool.labels > 0]
        case "half missing":
            pool = pool[pool.labels < class_count // 2]
        case "half foreign":
            pool = concatenate(pool, foreign[permute(len(foreign))[: len(pool)]])
        case "all foreign":
            pool = foreign[permute(len(foreign))[: len(pool)]]
        case "other domain":
            extra = data.other_domain[permute(len(data.other_domain))[: len(pool)]]
            pool = concatenate(pool, Split(extra.features, torch.full_like(extra.labels, FOREIGN_LABEL)))
        case "duplicates":
            pool = concatenate(pool, pool)
        case "burst":
            pool = concatenate(pool, remap(data.burst))
        case "shots in pool":
            pool = concatenate(pool, shots)
    return Task(shots, pool[permute(len(pool))], held_out[held_out.labels >= 0])


def _rank_within_class(labels: Tensor) -> Tensor:
    """For each image, the number of earlier images with the same label."""
    membership = one_hot(labels - FOREIGN_LABEL)
    return (membership.cumsum(dim=0) * membership).sum(dim=1) - 1
