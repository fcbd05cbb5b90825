"""Batches of preprocessed images for the feature pass."""

import multiprocessing
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, default_collate
from torchvision.datasets import ImageFolder

from hintaug_transforms.pseudolabel.images import DataError
from hintaug_transforms.pseudolabel.samples import ImageSource, LabelledSource

_MAX_DEFAULT_WORKERS = 16
_MIN_BATCHES_PER_WORKER = 4


class Record(NamedTuple):
    """What the pass learns about a sample besides its features. `error` says why the image is unreadable."""

    label: Any
    path: Path | None
    error: str | None = None


@dataclass(frozen=True)
class Batch:
    """The readable images of a batch, and a record for each of its samples."""

    images: Tensor | None
    records: list[Record]

    def pin_memory(self) -> "Batch":
        return self if self.images is None else Batch(self.images.pin_memory(), self.records)


@dataclass(frozen=True)
class PreprocessedImages(Dataset[tuple[Tensor | None, Record]]):
    """Decodes and preprocesses one image at a time, so that a batch never holds full-size images."""

    source: ImageSource
    convert: Callable[[Any], Any]
    accepts_uint8_arrays: bool = False
    accepts_any_input: bool = False
    uses_cuda: bool = False  # the images or the results of `convert` are CUDA tensors
    min_side: int | None = None
    expected_shape: torch.Size | None = None

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> tuple[Tensor | None, Record]:
        path, is_labelled = None, isinstance(self.source, LabelledSource)
        try:
            _, label, path = sample = self.source.read_sample(index)
            image = self.source.decode_sample(sample, index, self.min_side)
        except DataError as error:
            if is_labelled:
                raise
            return None, Record(None, path, str(error))
        if isinstance(label, Tensor):  # each tensor that leaves a worker holds a file descriptor
            label = label.squeeze().tolist()
        pixels = self.preprocess_image(image, index).cpu()
        return pixels, Record(label if is_labelled else None, path)

    def preprocess_image(self, image: Any, index: int) -> Tensor:
        name = f"{self.source.name}[{index}]"
        is_accepted_array = self.accepts_uint8_arrays and str(getattr(image, "dtype", "")).endswith("uint8")
        if not (isinstance(image, Image.Image) or is_accepted_array or self.accepts_any_input):
            raise TypeError(
                f"Expected PIL images or paths, but {name} gives {type(image).__name__}. "
                f"Give the transform to HintedDataset, not to `{self.source.name}`."
            )
        try:
            pixels = torch.as_tensor(self.convert(image))
        except Exception as error:
            raise ValueError(f"preprocess must convert {name} to a tensor, but it failed: {error}") from error
        if self.expected_shape not in (None, pixels.shape):
            raise ValueError(
                f"preprocess must give one shape for all images, got {self.expected_shape} for labelled[0] and "
                f"{pixels.shape} for {name}."
            )
        return pixels


def create_loader(
    images: PreprocessedImages, batch_size: int, num_workers: int | None, device: torch.device
) -> DataLoader[Any]:
    if num_workers is None:
        num_workers = count_default_workers(images, batch_size, device)
    # Without `generator`, each rank would seed its workers differently.
    return DataLoader(
        images,
        batch_size,
        num_workers=num_workers,
        collate_fn=_collate_batch,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),
    )


def count_default_workers(images: PreprocessedImages, batch_size: int, device: torch.device) -> int:
    """Only forked workers are a safe default: others need a picklable data set and a `__main__` guard."""
    start_method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    can_fork = start_method == "fork" and not multiprocessing.current_process().daemon
    if device.type != "cuda" or not can_fork or images.uses_cuda or not _is_fork_safe(images.source.data):
        return 0
    batch_count = len(images) // batch_size
    return min(_MAX_DEFAULT_WORKERS, len(os.sched_getaffinity(0)) - 1, batch_count // _MIN_BATCHES_PER_WORKER)


def _is_fork_safe(data: Any) -> bool:
    """False for a custom data set, which may hold an open archive or a connection."""
    if isinstance(data, Subset):
        return _is_fork_safe(data.dataset)
    return isinstance(data, (list, tuple)) or type(data) is ImageFolder or hasattr(data, "cast_column")


def _collate_batch(items: list[tuple[Tensor | None, Record]]) -> Batch:
    images = [image for image, _ in items if image is not None]
    return Batch(default_collate(images) if images else None, [record for _, record in items])
