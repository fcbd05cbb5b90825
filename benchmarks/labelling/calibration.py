"""Fit the logistic models of hintaug_transforms.pseudolabel.coefficients on tasks with known labels."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from benchmarks.labelling.features import Split
from benchmarks.labelling.tasks import FeatureSet, Task, create_task
from hintaug_transforms.pseudolabel.embedding import Embedding
from hintaug_transforms.pseudolabel.evidence import Evidence, Statistics
from hintaug_transforms.pseudolabel.reliability import Reliability

# Calibration seeds start here, so that they are disjoint from those of the measurements.
_FIRST_SEED = 1_000_000
_KIND_FREQUENCIES = {
    "clean": 4,
    "long tail": 2,
    "one class missing": 2,
    "half missing": 3,
    "half foreign": 2,
    "all foreign": 2,
    "other domain": 1,
}
# For each pool model, the weight of each kind of pool, which is negative where the model's target is false.
_POOL_TARGETS = {
    "complete": [1, 0.7, 0, -2.5, 0.15, -3, 0.3],
    "balanced": [1, -0.7, -1, -2.5, 0.15, -3, 0.3],
    "pure": [1, 0.3, 0.3, 0, -2, -0.5, -1],
}
_L2_PENALTY = 1e-3


def create_gaussian_set(seed: int, width: int, noise: float, class_count: int = 20, class_size: int = 16) -> FeatureSet:
    """Isotropic Gaussian classes around standard normal centres."""
    generator = torch.Generator().manual_seed(seed)
    centres, labels = torch.randn(class_count, width, generator=generator), torch.arange(class_count).repeat(class_size)
    train, held_out = (
        Split(centres[labels] + noise * torch.randn(len(labels), width, generator=generator), labels) for _ in range(2)
    )
    return FeatureSet(train, held_out, train[labels.new_zeros(40)], Split(train.features.flip(1), labels))


def draw_tasks(sets: Sequence[FeatureSet], count: int) -> Iterator[tuple[str, Task]]:
    """Yield pool kinds and tasks of random sizes, from `sets` and from Gaussian classes."""
    for seed in range(_FIRST_SEED, _FIRST_SEED + count):
        rng = random.Random(seed)
        index = rng.randrange(len(sets) + 1)
        gaussian = (seed, rng.choice([32, 64, 256]), rng.choice([0.2, 0.5, 0.8]))
        data = sets[index] if index < len(sets) else create_gaussian_set(*gaussian)
        kind = rng.choices(list(_KIND_FREQUENCIES), list(_KIND_FREQUENCIES.values()))[0]
        shot_count, class_count = rng.choice([1, 1, 1, 1, 2, 4]), rng.choice([2, 3, 5, 7, 10, 10, 10, 10, 15, 20])
        task = create_task(data, kind, shot_count, seed, class_count)
        size = max(6, round(len(task.pool) * rng.choice([1, 1, 1, 1, 0.8, 0.6, 0.3])))
        yield kind, replace(task, pool=task.pool[:size])


def fit_coefficients(tasks: Iterable[tuple[str, Task]]) -> dict[str, dict[str, float]]:
    """Fit the pool models, then the class model on their outputs, then the image model on the outputs of both."""
    coefficients: dict[str, dict[str, float]] = {}
    cases = []
    for kind, task in tasks:
        class_count = int(task.shots.labels.max()) + 1
        embedding = Embedding(task.shots.features, task.pool.features, class_count)
        # The statistics of a task with few classes or few images per class are noisy.
        weight = min(1, class_count / 8) ** 2 * min(1, len(task.pool) / class_count / 10)
        reliability = Reliability(Evidence(embedding, task.shots.labels), coefficients)
        cases.append((kind, reliability, task.pool.labels[embedding.sample_indices], weight))

    for name, row in _POOL_TARGETS.items():
        signed = dict(zip(_KIND_FREQUENCIES, row, strict=True))
        coefficients[name] = _fit_logistic_model(
            (reliability.pool_statistics, torch.tensor(signed[kind] > 0), weight * abs(signed[kind]))
            for kind, reliability, _, weight in cases
        )
    coefficients["present"] = _fit_logistic_model(
        (
            reliability.class_statistics,
            torch.isin(torch.arange(reliability.evidence.class_count), labels.cpu()),
            weight * (3 if kind == "one class missing" else 1),
        )
        for kind, reliability, labels, weight in cases
    )
    coefficients["correct"] = _fit_logistic_model(
        (*_describe_images(reliability, labels), 1 / len(labels)) for _, reliability, labels, _ in cases
    )
    return coefficients


def _describe_images(reliability: Reliability, labels: Tensor) -> tuple[Statistics, Tensor]:
    """The inputs and the targets of the image model, for the pool sample with the true `labels`."""
    predictions, statistics = reliability.describe_images(reliability.evidence.anchors, reliability.assignment.scores)
    pool = slice(reliability.evidence.shot_count, None)
    return {name: values.expand_as(predictions)[pool] for name, values in statistics.items()}, predictions[
        pool
    ] == labels


def _fit_logistic_model(examples: Iterable[tuple[Statistics, Tensor, float]]) -> dict[str, float]:
    """Fit on standardised inputs. Each example has statistics that broadcast to its targets, and a weight."""
    rows = []
    for statistics, targets, weight in examples:
        columns = [column.cpu().double() for column in (*statistics.values(), targets, torch.tensor(weight))]
        rows.append(torch.stack(torch.broadcast_tensors(*columns), dim=-1).reshape(-1, len(columns)))
    table = torch.cat(rows).numpy()
    inputs, weights = table[:, :-2], table[:, -1]
    mean, deviation = inputs.mean(axis=0), inputs.std(axis=0) + 1e-6
    model = LogisticRegression(C=1 / _L2_PENALTY / weights.sum(), solver="newton-cholesky")
    slopes = model.fit((inputs - mean) / deviation, table[:, -2], weights).coef_[0] / deviation
    values = [*slopes, model.intercept_[0] - slopes @ mean]
    return {name: round(float(value), 3) for name, value in zip([*statistics, "intercept"], values, strict=True)}
