"""Frozen features of image directories, cached on disk."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path

import timm
import torch
from PIL import Image
from timm.data.config import resolve_model_data_config
from timm.data.transforms_factory import create_transform
from torch import Tensor, nn
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

IMAGE_SIZE = 224
BURST_LENGTH = 40
_BATCH_SIZE = 4


@dataclass(frozen=True)
class Split:
    """Features of shape (images, width), and their class indices."""

    features: Tensor
    labels: Tensor

    def __getitem__(self, index: Tensor | slice) -> "Split":
        return Split(self.features[index], self.labels[index])

    def __len__(self) -> int:
        return len(self.labels)


class FeatureExtractor:
    """Computes the features of a pretrained timm model, and caches them in `cache_directory`."""

    def __init__(self, model_name: str, cache_directory: Path, device: torch.device) -> None:
        self.model_name, self.cache_directory, self.device = model_name, cache_directory, device

    @cached_property
    def model(self) -> nn.Module:
        model = timm.create_model(self.model_name, pretrained=True, num_classes=0, img_size=IMAGE_SIZE)
        return model.eval().to(self.device)

    def load_split(self, directory: Path, class_limit: int | None = None) -> Split:
        """The features of the first `class_limit` images of each class in `directory/<class>/*`."""
        images = ImageFolder(directory)
        classes = groupby(images.samples, key=itemgetter(1))
        samples = [sample for _, members in classes for sample in islice(members, class_limit)]
        return self._encode(samples, ((images.loader(path), label) for path, label in samples))

    def load_burst(self, directory: Path) -> Split:
        """The features of BURST_LENGTH frames of the first image in `directory`, which differ in crop and exposure."""
        images = ImageFolder(directory)
        image, label = images[0]
        crop = v2.RandomCrop((round(0.95 * image.height), round(0.95 * image.width)))
        jitter = v2.Compose([crop, v2.ColorJitter(brightness=0.1)])
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            frames = [(jitter(image), label) for _ in range(BURST_LENGTH)]
        return self._encode(("burst", images.samples[0]), iter(frames))

    @torch.no_grad()
    def _encode(self, cache_key: object, samples: Iterator[tuple[Image.Image, int]]) -> Split:
        digest = hashlib.sha256(repr((self.model_name, cache_key)).encode()).hexdigest()
        path = self.cache_directory / f"{digest[:16]}.pt"
        if not path.exists():
            config = resolve_model_data_config(self.model) | {"input_size": (3, IMAGE_SIZE, IMAGE_SIZE)}
            preprocess, features, labels = create_transform(**config), [], []
            while batch := list(islice(samples, _BATCH_SIZE)):
                features.append(self.model(torch.stack([preprocess(image) for image, _ in batch]).to(self.device)))
                labels += [label for _, label in batch]
            self.cache_directory.mkdir(parents=True, exist_ok=True)
            torch.save([torch.cat(features).cpu(), torch.tensor(labels)], path)
        return Split(*torch.load(path, map_location=self.device))
