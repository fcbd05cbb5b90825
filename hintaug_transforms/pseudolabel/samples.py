"""Reads images, labels and paths from each accepted form of `labelled` and `unlabelled`."""

import bisect
import io
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageFile
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset
from torchvision.datasets.folder import DatasetFolder, default_loader, pil_loader

from hintaug_transforms.pseudolabel.images import (
    DataError,
    find_image_files,
    is_image_file,
    list_visible_entries,
    normalize_name,
    open_image,
)

_IMAGE_KEYS = ("image", "img", "pixel_values", "path", "image_path", "file", "file_name")
_LABEL_KEYS = ("label", "labels", "target", "class")


class Sample(NamedTuple):
    """One sample before decoding. `image` is a `Path`, a binary file, a PIL image or an array."""

    image: Any
    label: Any = None
    path: Path | None = None


class ImageSource(Dataset[Any]):
    """The decoded images of one argument of `HintedDataset`.

    Attributes:
        name: The argument's name, for messages.
        mode: The PIL mode of the images.
        paths: Each image's absolute path, or None. The feature pass fills it.
    """

    def __init__(self, data: Any, name: str, mode: str = "RGB") -> None:
        self.name, self.mode, self._working_directory = name, mode, Path.cwd()
        if isinstance(data, (str, os.PathLike)):
            if not self._resolve_path(data).is_dir():
                raise DataError(f"{name} must be a directory or a data set, but {data} is not a directory.")
            data = self._list_directory(self._resolve_path(data))
        elif isinstance(data, Iterator) or getattr(data, "ndim", None) == 1:  # a pandas Series is not indexed by row
            data = list(data)
        elif isinstance(data, Mapping) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
            raise TypeError(
                f"{name} must be a directory, a sequence of samples or a map-style data set, got {type(data).__name__}."
            )
        self.data = _disable_decoding(data)
        self.paths: list[Path | None] = [None] * len(data)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        return self.decode_sample(self.read_sample(index), index)

    def read_sample(self, index: int) -> Sample:
        try:
            return self._read_sample(self.data, index)
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:  # the data set has decoded the file
            raise DataError(f"Cannot read the image {self.name}[{index}]: {error}") from error

    def decode_sample(self, sample: Sample, index: int, min_side: int | None = None) -> Any:
        """The sample's PIL image. An array or a tensor is returned unchanged."""
        if not isinstance(sample.image, (Path, io.BytesIO, Image.Image)):
            return sample.image
        return open_image(sample.image, self.mode, min_side=min_side, name=str(sample.path or f"{self.name}[{index}]"))

    def _list_directory(self, directory: Path) -> list[Any]:
        return list(find_image_files(directory))

    def _resolve_path(self, path: Any) -> Path:
        return self._working_directory / os.path.expanduser(path)

    def _read_sample(self, data: Any, index: int) -> Sample:
        if type(data) is Subset:
            return self._read_sample(data.dataset, int(data.indices[index]))
        if type(data) is ConcatDataset:
            part = bisect.bisect_right(data.cumulative_sizes, index)
            return self._read_sample(data.datasets[part], index - [0, *data.cumulative_sizes][part])
        if type(data).__getitem__ is not DatasetFolder.__getitem__:
            return self._parse_item(data[index])
        path, label = self._resolve_path(data.samples[index][0]), data.samples[index][1]
        if data.loader not in (default_loader, pil_loader):
            return self._parse_item(data[index])._replace(path=path)
        # torchvision's loader ignores the EXIF orientation, drops the alpha channel and clips 16-bit values.
        image = path if data.transform is None else data.transform(open_image(path, self.mode))
        return Sample(image, label if data.target_transform is None else data.target_transform(label), path)

    def _parse_item(self, item: Any) -> Sample:
        image, label = item, None
        if isinstance(item, (tuple, list)):
            image, label = (*item, None)[:2]
        elif isinstance(item, Mapping) and "bytes" not in item:
            keys = [key for key in _IMAGE_KEYS if key in item]
            if not keys:
                keys = [key for key, value in item.items() if isinstance(value, Image.Image) or _is_encoded(value)]
            if not keys:
                raise TypeError(f"A sample of {self.name} needs one of the keys {_IMAGE_KEYS}, got {list(item)}.")
            image, label = item[keys[0]], next((item[key] for key in _LABEL_KEYS if key in item), None)
        if _is_encoded(image):
            image = image["bytes"] or image.get("path")
        if image is None or isinstance(image, bytes):
            return Sample(io.BytesIO(image or b""), label)
        if isinstance(image, (str, os.PathLike)):
            return Sample(path := self._resolve_path(image), label, path)
        if isinstance(image, ImageFile.ImageFile) and os.path.isfile(image.filename) and not image.tell():
            path = self._resolve_path(os.fsdecode(image.filename))
            # Loading a lazy image would keep its pixels in the user's list, and move a file offset that workers share.
            return Sample(path if image.tile else image, label, path)
        return Sample(image, label)


class LabelledSource(ImageSource):
    """An `ImageSource` whose items are (image, class index).

    Attributes:
        labels: Each image's class index, once `set_labels` has run.
        classes: The class names by index, or None if the data has none.
    """

    labels: Tensor
    classes: list[str] | None

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return super().__getitem__(index), int(self.labels[index])

    def set_labels(self, labels: Sequence[Any]) -> None:
        """Validate the samples' labels: class indices, class names, or None for a file in its class's directory."""
        if all(label is None for label in labels) and isinstance(self.read_sample(0).image, Path):
            labels = [path and normalize_name(path.parent.name) for path in self.paths]
        self.classes = _find_class_names(self.data)
        if all(isinstance(label, str) for label in labels):
            self.classes = [str(name) for name in sorted(set(labels))]
            indices = {name: index for index, name in enumerate(self.classes)}
            labels = [indices[label] for label in labels]
        self.labels = torch.tensor([_check_label(label, index) for index, label in enumerate(labels)], device="cpu")
        if self.classes is not None and self.labels.max() >= len(self.classes):
            self.classes = None
        if len(self.labels.unique()) < 2:
            name = self.classes[labels[0]] if self.classes else int(self.labels[0])
            raise DataError(f"labelled must have images of at least two classes, got only class {name!r}.")

    def _list_directory(self, directory: Path) -> list[Any]:
        samples = []
        for entry in list_visible_entries(directory):
            if is_image_file(entry):
                raise DataError(f"labelled must have a subdirectory per class, but the image {entry} is in none.")
            if entry.is_dir():
                paths = list(find_image_files(entry, {directory.resolve()}))
                if not paths:
                    raise DataError(f"The class directory {entry} has no image file.")
                if entry.name.lower() == "train" and len({path.parent for path in paths} - {entry}) > 1:
                    raise DataError(f"labelled must have a subdirectory per class, not per split. Pass {entry}.")
                samples += [(path, normalize_name(entry.name)) for path in paths]
        return samples


def _check_label(label: Any, index: int) -> int:
    try:
        class_index = operator.index(label)
    except TypeError:
        raise TypeError(
            f"labelled[{index}] has the label {label!r}. Each sample needs a class index, or each a class name, "
            f"as in (image, label) or under one of the keys {_LABEL_KEYS}."
        ) from None
    if class_index < 0:
        raise DataError(f"labelled[{index}] has the negative label {class_index}. Put such images in the pool.")
    return class_index


def _is_encoded(value: Any) -> bool:
    """Whether `value` is an undecoded image of Hugging Face `datasets`."""
    return isinstance(value, Mapping) and "bytes" in value


def _disable_decoding(data: Any) -> Any:
    """A view of a Hugging Face data set that gives encoded images. Any other data is returned unchanged."""
    if hasattr(data, "cast_column") and data.format["type"] is None:
        for column, feature in data.features.items():
            if type(feature).__name__ == "Image":
                data = data.cast_column(column, type(feature)(decode=False))
    return data


def _find_class_names(data: Any) -> list[str] | None:
    if isinstance(data, Subset):
        return _find_class_names(data.dataset)
    if isinstance(data, ConcatDataset):
        first, *others = map(_find_class_names, data.datasets)
        return first if all(names == first for names in others) else None
    if getattr(data, "target_transform", None) is not None:  # the indices no longer refer to `classes`
        return None
    names = getattr(data, "classes", None)
    if isinstance(features := getattr(data, "features", None), Mapping):
        names = next((getattr(features[key], "names", None) for key in _LABEL_KEYS if key in features), None)
    return [str(name) for name in names] if isinstance(names, (list, tuple)) else None
