"""Time and memory of a function, on any device."""

import math
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hintaug_transforms.models import cpu

Job = Callable[[], object]

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
MIN_ROUND_SECONDS = 0.2  # a quicker job is repeated within a round


def describe_machine(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    return f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def has_fast_bf16(device: torch.device) -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False) if device.type == "cuda" else cpu.has_fast_bf16()


def read_clock(device: torch.device) -> float:
    """The time in seconds, after the device has finished its queued work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def time_job(job: Job, device: torch.device, repeats: int = 1) -> float:
    start = read_clock(device)
    for _ in range(repeats):
        job()
    return (read_clock(device) - start) / repeats


def time_interleaved(jobs: Mapping[str, Job], device: torch.device, rounds: int) -> dict[str, list[float]]:
    """Each job's mean seconds in each round, after a warm-up. Interleaving spreads the machine's drift evenly."""
    repeats = {name: math.ceil(MIN_ROUND_SECONDS / time_job(job, device)) for name, job in jobs.items()}
    samples = [{name: time_job(job, device, repeats[name]) for name, job in jobs.items()} for _ in range(rounds)]
    return {name: [sample[name] for sample in samples] for name in jobs}


@dataclass(frozen=True)
class Ratio:
    """The ratio of two jobs' total times, and its range over the rounds."""

    value: float
    minimum: float
    maximum: float

    @classmethod
    def from_samples(cls, numerators: list[float], denominators: list[float]) -> "Ratio":
        ratios = [numerator / denominator for numerator, denominator in zip(numerators, denominators, strict=True)]
        return cls(sum(numerators) / sum(denominators), min(ratios), max(ratios))

    def __str__(self) -> str:
        return f"{self.value:.2f}x ({self.minimum:.2f} to {self.maximum:.2f})"


def measure_peak_bytes(job: Job, device: torch.device) -> int:
    """The most memory that the tensors allocated by `job` hold at once."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        job()
        return torch.cuda.max_memory_allocated(device) - before
    with MemoryCounter() as counter:
        job()
    return counter.peak_bytes


def count_operators(job: Job) -> int:
    """Each is work for the host and, unless it only makes a view, a launch on a GPU."""
    with MemoryCounter() as counter:
        job()
    return counter.operator_count


class MemoryCounter(TorchDispatchMode):
    """Counts operators, and the bytes of the dense storages that they return, until they are freed."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live_bytes = self.peak_bytes = self.operator_count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        self.operator_count += 1
        known = {id(storage) for storage in _list_storages((args, kwargs))}
        for storage in _list_storages(output):
            if id(storage) not in known:
                known.add(id(storage))
                self.live_bytes += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return output

    def _free(self, size: int) -> None:
        self.live_bytes -= size


def _list_storages(values: Any) -> list[torch.UntypedStorage]:
    return [leaf.untyped_storage() for leaf in tree_leaves(values) if getattr(leaf, "layout", None) == torch.strided]
