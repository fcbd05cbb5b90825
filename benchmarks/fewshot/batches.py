"""Data sets whose items are uint8 batches. A batch depends only on the seed and the step, which pairs the arms."""

import math
import random
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from timm.data.auto_augment import rand_augment_transform
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import v2

from benchmarks.folders import Sample, open_image

Batch = tuple[Tensor, Tensor]
Policy = Callable[[Image], Image]

CROP_FRACTION = 0.875


def create_standard_policy() -> Policy:
    """The paper's baseline: RandAugment with magnitude 9 and deviation 0.5, then colour jitter of 0.4."""
    rand_augment = rand_augment_transform("rand-m9-mstd0.5-inc1", {})
    jitter = v2.ColorJitter(0.4, 0.4, 0.4)
    return lambda image: jitter(rand_augment(image))


# A recipe is the policy that follows the random crop and flip.
RECIPES: dict[str, Callable[[], Policy]] = {
    "none": v2.Identity,
    "randaugment": v2.RandAugment,
    "trivial": v2.TrivialAugmentWide,
    "standard": create_standard_policy,
}


def crop_center(image: Image, size: int) -> Tensor:
    resized = v2.functional.resize(image, [round(size / CROP_FRACTION)])
    return v2.functional.pil_to_tensor(v2.functional.center_crop(resized, [size, size]))


def compute_batch_sizes(image_count: int, max_batch_size: int) -> list[int]:
    """Split one epoch into batches whose sizes differ by at most 1."""
    return [len(part) for part in torch.arange(image_count).tensor_split(math.ceil(image_count / max_batch_size))]


class DecodedImages(Dataset[tuple[Image, int]]):
    """Samples as cached PIL images, downscaled to about twice `size`, which small crops need to stay sharp."""

    def __init__(self, samples: Sequence[Sample], size: int) -> None:
        self.samples, self.short_side = samples, 2 * round(size / CROP_FRACTION)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Image, int]:
        path, label = self.samples[index]
        return _decode_image(path, self.short_side), label


@lru_cache(maxsize=2048)
def _decode_image(path: Path, short_side: int) -> Image:
    image = open_image(path)
    return v2.Resize(short_side)(image) if min(image.size) > short_side else image


class TrainingBatches(Dataset[Batch]):
    """Item `i` is the batch of optimiser step `i`. It does not depend on `batch_sizes[i + 1:]`."""

    def __init__(self, images: Any, recipe: str, size: int, batch_sizes: list[int], seed: int) -> None:
        self.images, self.recipe, self.seed = images, recipe, seed
        self.crop = v2.Compose([v2.RandomResizedCrop(size, scale=(0.5, 1.0)), v2.RandomHorizontalFlip()])
        generator, total = torch.Generator().manual_seed(seed), sum(batch_sizes)
        epochs = [torch.randperm(len(images), generator=generator) for _ in range(math.ceil(total / len(images)))]
        self.indices = torch.cat(epochs)[:total].split(batch_sizes)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, step: int) -> Batch:
        images, labels = zip(*(self.images[index] for index in self.indices[step].tolist()), strict=True)
        seed = hash((self.seed, step)) % 2**32
        random.seed(seed)  # timm's RandAugment uses the generators of random and NumPy
        np.random.seed(seed)
        # The fork makes the model's random state independent of whether a batch was cached.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            # All crops are sampled first, so that they are identical for every recipe.
            augmented = map(RECIPES[self.recipe](), [self.crop(image) for image in images])
            return torch.stack([v2.functional.pil_to_tensor(image) for image in augmented]), torch.tensor(labels)


class EvaluationBatches(Dataset[Batch]):
    """The centre crops of `samples`, in order."""

    def __init__(self, samples: Sequence[Sample], size: int, batch_size: int) -> None:
        self.chunks = [samples[start : start + batch_size] for start in range(0, len(samples), batch_size)]
        self.size = size

    def __len__(self) -> int:
        return len(self.chunks)

    def __getitem__(self, index: int) -> Batch:
        paths, labels = zip(*self.chunks[index], strict=True)
        return torch.stack([crop_center(open_image(path), self.size) for path in paths]), torch.tensor(labels)
