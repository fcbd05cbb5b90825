"""Execution of the runs of one task, which share batches, frozen features and pool labels."""

import gc
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torchvision.transforms import v2

from benchmarks.fewshot.arms import ARMS
from benchmarks.fewshot.backbones import Backbone
from benchmarks.fewshot.batches import (
    Batch,
    DecodedImages,
    EvaluationBatches,
    TrainingBatches,
    compute_batch_sizes,
    crop_center,
)
from benchmarks.fewshot.cache import BatchCache
from benchmarks.fewshot.runs import Result, Run
from benchmarks.fewshot.tasks import PoolBuilder, Task
from benchmarks.fewshot.training import compute_outputs, train_model
from benchmarks.measure import read_clock
from hintaug_transforms import HintedDataset

_EVALUATION_BATCH_SIZE = 32
_WARM_UP_STEP_COUNT = 2


class TaskRunner:
    def __init__(self, task: Task, backbone: Backbone, size: int, cache_bytes: float, num_workers: int) -> None:
        self.task, self.backbone, self.size, self.num_workers = task, backbone, size, num_workers
        self._training_cache, self._held_out_cache = (BatchCache(cache_bytes, num_workers) for _ in range(2))
        self._datasets: dict[PoolBuilder | None, tuple[Any, float]] = {None: (DecodedImages(task.shots, size), 0.0)}

    def execute_run(self, run: Run, step_multiplier: float = 1.0) -> Result:
        if (classifier := ARMS[run.arm].classifier) is not None:
            features, held_out_features, seconds = self._frozen_features
            labels = torch.tensor([label for _, label in self.task.shots])
            return self._score_logits(classifier(features, labels, held_out_features), seconds, step_count=0)
        if self.backbone.device.type == "cuda":
            gc.collect()  # frees the device memory of the previous run, if reference cycles hold it
        dataset, labelling_seconds = self._load_dataset(ARMS[run.arm].pool)
        epoch_length = len(compute_batch_sizes(len(self.task.shots), run.batch_size))
        step_count = max(1, round(step_multiplier * (run.fixed_steps or run.epochs * epoch_length)))
        batches = self._load_training_batches(run, dataset, step_count)
        model, seconds = train_model(run, self.backbone, self.task.num_classes, batches, step_count)
        logits = compute_outputs(model, self.backbone, self._load_held_out_batches())
        return self._score_logits(logits, labelling_seconds + seconds, step_count)

    def warm_up(self, run: Run) -> None:
        """Train a discarded model, so that `seconds` excludes one-time initialisation and kernel compilation."""
        batches = self._load_training_batches(run, self._load_dataset(ARMS[run.arm].pool)[0], _WARM_UP_STEP_COUNT)
        train_model(run, self.backbone, self.task.num_classes, batches, _WARM_UP_STEP_COUNT)

    def _load_training_batches(self, run: Run, dataset: Any, step_count: int) -> Iterator[Batch]:
        arm, shot_count = ARMS[run.arm], len(self.task.shots)
        has_full_batches = run.fixed_steps or arm.fills_batches or len(dataset) > shot_count
        sizes = [run.batch_size] if has_full_batches else compute_batch_sizes(shot_count, run.batch_size)
        recipe = arm.recipe or run.recipe
        source = TrainingBatches(dataset, recipe, self.size, list(islice(cycle(sizes), step_count)), run.seed)
        return self._training_cache.load_batches(source, key=(arm.pool, recipe, tuple(sizes), run.seed))

    def _load_held_out_batches(self) -> Iterator[Batch]:
        source = EvaluationBatches(self.task.held_out, self.size, _EVALUATION_BATCH_SIZE)
        return self._held_out_cache.load_batches(source)

    def _load_dataset(self, build_pool: PoolBuilder | None) -> tuple[Any, float]:
        """Return the shots with any model-labelled additions from the pool, and the duration of the labelling."""
        if build_pool is not None and build_pool not in self._datasets:
            backbone, start_time = self.backbone, read_clock(self.backbone.device)
            preprocess = v2.Compose(
                [
                    partial(crop_center, size=self.size),
                    v2.ToDtype(torch.float32, scale=True),
                    v2.Normalize(**backbone.normalization),
                ]
            )
            with backbone.autocast():
                dataset = HintedDataset(
                    backbone.reference,
                    self._datasets[None][0],
                    build_pool(self.task),
                    preprocess=preprocess,
                    num_workers=self.num_workers,
                )
            self._datasets[build_pool] = dataset, read_clock(backbone.device) - start_time
        return self._datasets[build_pool]

    @cached_property
    def _frozen_features(self) -> tuple[Tensor, Tensor, float]:
        """The features of the shots and of the held-out images, and the time taken by the former."""
        backbone, shots = self.backbone, EvaluationBatches(self.task.shots, self.size, _EVALUATION_BATCH_SIZE)
        held_out_features = compute_outputs(backbone.reference, backbone, self._load_held_out_batches())
        start_time = read_clock(backbone.device)
        features = compute_outputs(backbone.reference, backbone, (shots[index] for index in range(len(shots))))
        return features, held_out_features, read_clock(backbone.device) - start_time

    def _score_logits(self, logits: Tensor, seconds: float, step_count: int) -> Result:
        labels = torch.tensor([label for _, label in self.task.held_out])
        accuracy = 100 * (logits.argmax(dim=1) == labels).double().mean().item()
        return Result(round(accuracy, 3), round(cross_entropy(logits, labels).item(), 5), round(seconds, 3), step_count)
