"""A host-memory cache for the batches that consecutive runs share."""

from collections.abc import Hashable, Iterator
from itertools import chain

import torch
from torch.utils.data import DataLoader

from benchmarks.fewshot.batches import Batch, EvaluationBatches, TrainingBatches


class BatchCache:
    """Stores the leading batches of one sequence, until their images reach `max_bytes`."""

    def __init__(self, max_bytes: float, num_workers: int) -> None:
        self.max_bytes, self.num_workers = max_bytes, num_workers
        self.key: Hashable = None
        self.batches: list[Batch] = []

    def load_batches(self, source: TrainingBatches | EvaluationBatches, key: Hashable = None) -> Iterator[Batch]:
        """Fill the cache, and return an iterator over `source` that computes the uncached batches lazily.

        Sources with the same `key` must be equal up to the length of the shorter one. A new `key` clears the cache.
        """
        if key != self.key:
            self.key, self.batches = key, []
        remaining = self._compute_batches(source, start=len(self.batches))
        byte_count = sum(images.nbytes for images, _ in self.batches)
        while byte_count < self.max_bytes and (batch := next(remaining, None)):
            # A worker's tensor is in shared memory and keeps a file descriptor open; its clone does not.
            self.batches.append((batch[0].clone(), batch[1].clone()))
            byte_count += batch[0].nbytes
        return chain(self.batches[: len(source)], remaining)

    def _compute_batches(self, source: TrainingBatches | EvaluationBatches, start: int) -> Iterator[Batch]:
        if indices := range(start, len(source)):
            # Without its own generator, the loader would advance the global one.
            yield from DataLoader(
                source, None, sampler=indices, num_workers=self.num_workers, generator=torch.Generator()
            )
