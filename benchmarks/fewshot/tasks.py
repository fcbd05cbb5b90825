"""A few-shot task, and the unlabelled pools that can be built for it."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.folders import DataError, ImageSet, Sample


@dataclass(frozen=True)
class Task:
    shots: list[Sample]
    held_out: list[Sample]
    unused: list[Sample]  # the training images that are neither shots nor held out
    foreign: list[Path]  # the training images of the classes that were not sampled
    unlabelled: list[Path] | None  # the images of --unlabelled
    num_classes: int


PoolBuilder = Callable[[Task], list[Path]]


def sample_task(image_set: ImageSet, class_count: int, shot_count: int, seed: int, unlabelled: Sequence[Path]) -> Task:
    """A `class_count` of 0 selects all classes. Shots and held-out files are removed from `unlabelled`."""
    image_set, foreign = image_set.sample_classes(class_count or len(image_set.classes), seed)
    shots, held_out = image_set.sample_shots(shot_count, seed)
    used = {*shots, *held_out}
    unused = [sample for sample in image_set.train if sample not in used]
    pool = None
    if unlabelled:
        used_paths = {path.resolve() for path, _ in used}
        pool = [path for path in unlabelled if path.resolve() not in used_paths]
    return Task(shots, held_out, unused, foreign, pool, len(image_set.classes))


def build_pool(task: Task) -> list[Path]:
    """Return the images of --unlabelled if given, and otherwise the unused training images."""
    if not (pool := [path for path, _ in task.unused] if task.unlabelled is None else task.unlabelled):
        raise DataError(
            "The pool is empty: every image is a shot or held out. Pass --unlabelled with other images, or --data "
            "with a held-out directory and more training images than --shots."
        )
    return pool


def build_unbalanced_pool(task: Task) -> list[Path]:
    """The fraction of images that a class keeps decays geometrically from 1 to 0.1."""
    if task.unlabelled is not None:
        raise DataError("pool-unbalanced requires the pool's true labels, so it cannot be used with --unlabelled.")
    build_pool(task)  # raises if the pool is empty
    pool = []
    for class_index in range(task.num_classes):
        paths = [path for path, label in task.unused if label == class_index]
        pool += paths[: max(1, round(len(paths) * 0.1 ** (class_index / (task.num_classes - 1))))]
    return pool


def build_foreign_pool(task: Task) -> list[Path]:
    """Sample as many images as `build_pool` returns, from the other classes of the same data set."""
    if not task.foreign:
        raise DataError("A foreign pool requires a value of --classes below the data set's number of classes.")
    return random.Random(0).sample(task.foreign, min(len(task.foreign), len(build_pool(task))))


def build_half_foreign_pool(task: Task) -> list[Path]:
    return build_pool(task) + build_foreign_pool(task)
