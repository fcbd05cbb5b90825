"""The measurements. Each yields a row for each task, with a `method`, a `condition` and a `value`."""

import time
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from benchmarks.labelling.calibration import create_gaussian_set
from benchmarks.labelling.labellers import LABELLERS
from benchmarks.labelling.tasks import Task
from hintaug_transforms.pseudolabel.labelling import label_pool
from hintaug_transforms.pseudolabel.suggestion import suggest_images

Row = tuple[str, str, float]

_RANDOM_DRAWS = 4


def measure_gain(task: Task, kind: str, labellers: Sequence[str]) -> Iterator[Row]:
    """Points of held-out accuracy that each labeller's additions gain over the shots alone.

    For `label_pool`, further rows give the share of the pool that is added, and of absent classes that get an image.
    """
    baseline = task.compute_accuracy(torch.full_like(task.pool.labels, -1))
    for name in labellers:
        labels = LABELLERS[name](task)
        yield name, kind, task.compute_accuracy(labels) - baseline
        if name == "label_pool":
            yield "added, %", kind, 100 * float((labels >= 0).float().mean())
            absent_classes = task.shots.labels[~torch.isin(task.shots.labels, task.pool.labels)]
            if len(absent_classes):
                yield (
                    "absent classes with additions, %",
                    kind,
                    100 * float(torch.isin(absent_classes, labels).float().mean()),
                )


def measure_confidence(task: Task, kind: str) -> Iterator[Row]:
    """Accuracy in percent of the predictions in each quartile of confidence, from the lowest."""
    result = label_pool(task.shots.features, task.shots.labels, task.pool.features)
    is_correct = (result.predictions == task.pool.labels)[result.confidence.argsort(stable=True)]
    for index, quartile in enumerate(is_correct.tensor_split(4)):
        yield f"quartile {index + 1}", kind, 100 * float(quartile.float().mean())


def measure_suggestions(task: Task, kind: str) -> Iterator[Row]:
    """Points of held-out accuracy that the labels of one suggestion per class gain over as many random images."""

    def compute_accuracy(indices: Tensor) -> float:
        return task.compute_accuracy(
            torch.full_like(task.pool.labels, -1).index_put((indices,), task.pool.labels[indices])
        )

    count, arguments = int(task.shots.labels.max()) + 1, (task.shots.features, task.shots.labels, task.pool.features)
    generator = torch.Generator().manual_seed(0)
    draws = [torch.randperm(len(task.pool), generator=generator)[:count] for _ in range(_RANDOM_DRAWS)]
    baseline = sum(map(compute_accuracy, draws)) / _RANDOM_DRAWS
    yield "suggest_images", kind, compute_accuracy(suggest_images(*arguments, count)) - baseline
    yield "least confidence", kind, compute_accuracy(label_pool(*arguments).confidence.argsort()[:count]) - baseline


def measure_scale(pool_size: int, class_count: int, device: torch.device) -> Iterator[Row]:
    """Time and peak tensor memory of `label_pool` at one shot, on separable Gaussian classes of width 384."""
    data = create_gaussian_set(0, 384, 1.0, class_count, pool_size // class_count)
    shots, pool = data.held_out[:class_count], data.train
    run = partial(label_pool, shots.features.to(device), shots.labels.to(device), pool.features.to(device))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    allocations = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    # Processor time is not inflated by other processes. `run` waits for the device before it returns.
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    start, result = clock(), run()
    seconds, condition = clock() - start, f"{pool_size} images in {class_count} classes"
    yield "seconds", condition, seconds
    yield "peak MiB", condition, int(allocations.cumsum(dim=0).max()) / 2**20
    is_correct = result.is_added.cpu() & (result.predictions.cpu() == pool.labels)
    yield "added and correct, %", condition, 100 * float(is_correct.float().mean())
