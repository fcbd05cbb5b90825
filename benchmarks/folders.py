"""Labelled image directories, their splits, and few-shot samples from them."""

import random
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from hintaug_transforms.pseudolabel.images import (
    DataError,
    find_image_files,
    list_visible_entries,
    normalize_name,
    open_image,
)

__all__ = ["DataError", "ImageSet", "Sample", "list_images", "open_image", "read_folder"]

Sample = tuple[Path, int]

# Each pattern matches a word in a directory name. The held-out patterns are in order of precedence.
_TRAIN_PATTERN = "train|training"
_HELD_OUT_PATTERNS = ("val|valid|validation|dev", "test|testing", "eval|evaluation|h[eo]ld.?out")


@dataclass(frozen=True)
class ImageSet:
    """Labelled image files. If `held_out` is None, every image that is not a shot is held out."""

    name: str
    classes: list[str]
    train: list[Sample]
    held_out: list[Sample] | None

    def sample_shots(self, shot_count: int, seed: int) -> tuple[list[Sample], list[Sample]]:
        """Return `shot_count` training images per class, and the held-out images."""
        samples_by_label = defaultdict(list)
        for sample in self.train:
            samples_by_label[sample[1]].append(sample)
        required_count = shot_count + (self.held_out is None)
        rng = random.Random(seed)
        shots, remainder = [], []
        for label, name in enumerate(self.classes):
            samples = samples_by_label[label]
            if len(samples) < required_count:
                suffix = " and one held-out image" if self.held_out is None else ""
                raise DataError(
                    f"Class '{name}' of {self.name} has {len(samples)} images, "
                    f"but {shot_count} shots{suffix} require {required_count}."
                )
            rng.shuffle(samples)
            shots += samples[:shot_count]
            remainder += samples[shot_count:]
        return shots, remainder if self.held_out is None else self.held_out

    def sample_classes(self, class_count: int, seed: int) -> tuple["ImageSet", list[Path]]:
        """Return a subset with `class_count` random classes, and the training images of the other classes."""
        if not 2 <= class_count <= len(self.classes):
            raise DataError(f"--classes must be from 2 to {len(self.classes)} for {self.name}, got {class_count}.")
        labels = sorted(random.Random(f"{self.name} {seed}").sample(range(len(self.classes)), class_count))

        def filter_samples(samples: list[Sample]) -> list[Sample]:
            return [(path, labels.index(label)) for path, label in samples if label in labels]

        held_out = None if self.held_out is None else filter_samples(self.held_out)
        subset = ImageSet(self.name, [self.classes[label] for label in labels], filter_samples(self.train), held_out)
        return subset, [path for path, label in self.train if label not in labels]


def read_folder(root: Path) -> ImageSet:
    """Read `root/<class>/*`, or `root/train/<class>/*` with an optional held-out directory beside it."""
    if not root.is_dir():
        raise DataError(f"{root} is not a directory.")
    train_root, held_out_root = _find_splits(root)
    classes = sorted(_group_class_directories(train_root))
    if len(classes) < 2:
        raise DataError(f"{train_root} must have a directory for each of at least two classes, found {classes}.")
    held_out = None if held_out_root is None else _list_samples(held_out_root, classes)
    if held_out == []:
        raise DataError(f"{held_out_root} must have class directories with images, found none.")
    return ImageSet(root.resolve().name, classes, _list_samples(train_root, classes), held_out)


def list_images(root: Path) -> list[Path]:
    """Return the image files under `root`, at any depth."""
    if not (paths := list(find_image_files(root)) if root.is_dir() else []):
        raise DataError(f"{root} must be a directory with image files.")
    return paths


def _find_splits(root: Path) -> tuple[Path, Path | None]:
    directories = _list_subdirectories(root)

    def match_directories(pattern: str) -> list[Path]:
        regex = re.compile(f"(?<![a-z])({pattern})(set|data)?(?![a-z])")
        return [path for path in directories if regex.search(path.name.lower())]

    # A directory named "train" without subdirectories is a class.
    train = [path for path in match_directories(_TRAIN_PATTERN) if _list_subdirectories(path)]
    held_out = next(filter(None, map(match_directories, _HELD_OUT_PATTERNS)), []) if train else []
    if train:
        others = [path for path in directories if path not in train and _list_subdirectories(path)]
        ambiguous = train[1:] or held_out[1:] or ([] if held_out else others)
    else:
        class_sets = [set(_group_class_directories(path)) for path in directories]
        ambiguous = directories if len(class_sets) > 1 and len(set.intersection(*class_sets)) > 1 else []
    if ambiguous:
        raise DataError(
            f"The splits in {root} are ambiguous: {[path.name for path in directories]}. "
            "Name the training directory train and the held-out directory val."
        )
    return (_unnest_split(train[0]), _unnest_split(held_out[0]) if held_out else None) if train else (root, None)


def _unnest_split(split: Path) -> Path:
    """An extracted archive often repeats its directory name: seg_train/seg_train/<class>."""
    return _unnest_split(split / split.name) if _list_subdirectories(split) == [split / split.name] else split


def _list_subdirectories(root: Path) -> list[Path]:
    return [path for path in list_visible_entries(root) if path.is_dir()]


def _group_class_directories(root: Path) -> dict[str, list[Path]]:
    directories = defaultdict(list)
    for path in _list_subdirectories(root):
        directories[normalize_name(path.name)].append(path)
    return directories


def _list_samples(root: Path, classes: list[str]) -> list[Sample]:
    samples = []
    for name, directories in sorted(_group_class_directories(root).items()):
        if name not in classes:
            raise DataError(f"Class '{name}' is in {root} but has no training directory.")
        label = classes.index(name)
        samples += [
            (path, label) for directory in directories for path in find_image_files(directory, {root.resolve()})
        ]
    return samples
