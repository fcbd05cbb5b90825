"""Communication between the ranks of a distributed run."""

from dataclasses import dataclass
from typing import cast
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from hintaug_transforms.confusion import ConfusionUpdate
from hintaug_transforms.functional import class_weights

_cpu_groups: WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = WeakKeyDictionary()


def count_ranks() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def fork_generator(generator: torch.Generator) -> torch.Generator:
    """A generator that differs by rank. `generator` advances equally on all, so one rank's state resumes them all."""
    if count_ranks() == 1:
        return generator
    seed = int(torch.randint(2**31, (), generator=generator, device="cpu"))
    return torch.Generator().manual_seed(seed + dist.get_rank())


@dataclass(frozen=True)
class RankShapes:
    """The sizes of all ranks' inputs in one call."""

    row_counts: list[int]
    max_chunk_count: int
    has_soft_labels: bool

    @classmethod
    def exchange(cls, row_count: int, chunk_count: int, has_soft_labels: bool) -> "RankShapes":
        local = torch.tensor([row_count, chunk_count, has_soft_labels], device="cpu")
        gathered = [torch.empty_like(local) for _ in range(count_ranks())]
        dist.all_gather(gathered, local, group=_get_cpu_group())
        row_counts, chunk_counts, soft_flags = torch.stack(gathered).T.tolist()
        return cls(row_counts, max(chunk_counts), any(soft_flags))

    def gather_update(self, update: ConfusionUpdate) -> ConfusionUpdate:
        """All ranks' logits and labels, in rank order."""
        labels = class_weights(update.labels, update.logits.shape[1]) if self.has_soft_labels else update.labels
        logits = self._gather_rows(update.logits.where(update.is_known[:, None], torch.nan))
        return ConfusionUpdate(logits, self._gather_rows(labels), ~logits[:, 0].isnan())

    def _gather_rows(self, rows: Tensor) -> Tensor:
        padded = rows.new_zeros(max(self.row_counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        gathered = [torch.empty_like(padded) for _ in self.row_counts]
        dist.all_gather(gathered, padded, group=_get_cpu_group() if rows.is_cpu else None)
        return torch.cat([part[:count] for part, count in zip(gathered, self.row_counts, strict=True)])


def _get_cpu_group() -> dist.ProcessGroup:
    """A gloo group over all ranks. Reading sizes that were sent over NCCL would synchronise the GPU."""
    world = dist.group.WORLD
    assert world is not None
    if "gloo" in dist.get_backend():
        return world
    if world not in _cpu_groups:
        _cpu_groups[world] = cast(dist.ProcessGroup, dist.new_group(backend="gloo"))
    return _cpu_groups[world]
