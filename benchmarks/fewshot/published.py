"""The paper's five image sets, through `torchvision.datasets`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torchvision import datasets

from benchmarks.folders import DataError, ImageSet, Sample

PREFIX = "torchvision:"

# For each data set: its class, its training splits, and a function that returns its (path, label) pairs.
# The attributes are private, but iterating over the data set would decode every image.
_DATASETS: dict[str, tuple[Callable[..., Any], str, Callable[[Any], Any]]] = {
    "food101": (datasets.Food101, "train", lambda d: zip(d._image_files, d._labels, strict=True)),
    "pets": (datasets.OxfordIIITPet, "trainval", lambda d: zip(d._images, d._labels, strict=True)),
    "cars": (datasets.StanfordCars, "train", lambda d: d._samples),
    "flowers102": (datasets.Flowers102, "train val", lambda d: zip(d._image_files, d._labels, strict=True)),
    "aircraft": (datasets.FGVCAircraft, "trainval", lambda d: zip(d._image_files, d._labels, strict=True)),
}


def read_published(name: str, root: Path) -> ImageSet:
    """Load a data set from `root`, and download it if it is missing. The test split is held out."""
    if name not in _DATASETS:
        raise DataError(f"{PREFIX} must be followed by one of {list(_DATASETS)}, got '{name}'.")
    loader, train_splits, get_files = _DATASETS[name]
    # torchvision's download URL for Stanford Cars is no longer valid.
    load = partial(loader, root, download=name != "cars")

    def list_samples(split: Any) -> list[Sample]:
        return [(Path(path), int(label)) for path, label in get_files(split)]

    try:
        test = load(split="test")
    except RuntimeError as error:
        raise DataError(f"Cannot load {name} from {root}: {error}") from error
    # Flowers-102 has 10 training images per class, so 12 and 16 shots need its validation split too.
    train = [sample for split in train_splits.split() for sample in list_samples(load(split=split))]
    classes = list(test.classes)[: max(label for _, label in train) + 1]
    return ImageSet(PREFIX + name, classes, train, list_samples(test))
