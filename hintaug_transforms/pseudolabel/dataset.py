"""A few labelled images, and the images of an unlabelled pool that a pretrained network can label."""

import operator
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from hintaug_transforms.pseudolabel.features import FeatureExtractor
from hintaug_transforms.pseudolabel.labelling import PoolLabels, label_pool
from hintaug_transforms.pseudolabel.mixing import create_item_indices
from hintaug_transforms.pseudolabel.preprocessing import Preprocess
from hintaug_transforms.pseudolabel.ranks import share_labels
from hintaug_transforms.pseudolabel.review import ReviewFormat, Status
from hintaug_transforms.pseudolabel.samples import ImageSource, LabelledSource
from hintaug_transforms.pseudolabel.suggestion import suggest_images
from hintaug_transforms.validation import IGNORE_INDEX

_MAX_LISTED_CLASSES = 10


class HintedDataset(Dataset[tuple[Any, int]]):
    """The labelled images, and the unlabelled images whose class is clear from the reference's features.

    Each item is `(transform(image), class index)`. The added labels are model-labelled. Given labels never change,
    and their images are repeated until they make up half of their class. The data set holds no model.

    Args:
        reference: Any pretrained network. Of a classifier, the input of the last linear layer is used.
        labelled: A directory with a subdirectory per class, paths in such subdirectories, or a data set of
            (image, label) pairs or dict samples. An image is a PIL image or a path, and a label an index or a name.
        unlabelled: A directory, paths or a data set. Its labels are not used, and unreadable files are skipped.
        transform: Applied to the image of each item.
        preprocess: Converts a PIL image to the reference's input. None uses the reference's own data config.
        batch_size: The batch size of the feature pass.
        num_workers: The number of loader processes in the feature pass. None is 0 on a CPU, and up to 16 on a GPU.
        check_pool: If False, images are added even if the pool does not resemble the labelled classes.

    Attributes:
        labels: For each pool image, its class in the data set, or -100 if it is not in it. Edits are applied.
        predictions: For each pool image, its most likely class, added or not. It is -100 for an unreadable image.
        confidence: For each pool image, the confidence in its prediction, from 0 to 1.
        classes: The class names by index, or None if `labelled` has none.
        paths: For each pool image, its absolute path, or None if it has none.
        labelled: The decoded labelled images, as (image, class index). It has `labels` and `paths`.
        unlabelled: The decoded pool images.
        unreadable: The error message for each unreadable image, by pool index.

    Example:
        >>> import timm
        >>> from torchvision import datasets, transforms
        >>> from hintaug_transforms import HintedDataset
        >>> labelled, unlabelled = datasets.FakeData(8, num_classes=2), datasets.FakeData(20, random_offset=8)
        >>> train = HintedDataset(timm.create_model("test_vit"), labelled, unlabelled, transform=transforms.ToTensor())
        >>> train.relabel({0: 1, 1: -100})
        >>> train.labels[:2], train.predictions.shape, train[0][0].shape
        (tensor([   1, -100]), torch.Size([20]), torch.Size([3, 224, 224]))
    """

    labels: Tensor

    def __init__(
        self,
        reference: nn.Module,
        labelled: Any,
        unlabelled: Any,
        transform: Callable[[Any], Any] | None = None,
        *,
        preprocess: Preprocess | None = None,
        batch_size: int = 32,
        num_workers: int | None = None,
        check_pool: bool = True,
    ) -> None:
        if not isinstance(batch_size, int) or batch_size < 1:
            raise ValueError(f"batch_size must be a positive int, got {batch_size!r}.")
        extractor = FeatureExtractor(reference, preprocess)
        self.transform, self._check_pool, self._device = transform, check_pool, extractor.device
        self.labelled = LabelledSource(labelled, "labelled", extractor.image_mode)
        self.unlabelled = ImageSource(unlabelled, "unlabelled", extractor.image_mode)
        if not len(self.labelled):
            raise ValueError("labelled must have at least one labelled image per class, got none.")

        extractor.trace(self.labelled)
        self._labelled_features, records = extractor.extract(self.labelled, batch_size, num_workers)
        self.labelled.set_labels([record.label for record in records])
        self._pool_features, records = extractor.extract(self.unlabelled, batch_size, num_workers)
        self.classes, self.paths = self.labelled.classes, self.unlabelled.paths
        self._class_names = {
            label: self.classes[label] if self.classes else str(label)
            for label in self.labelled.labels.unique().tolist()
        }
        self.unreadable = {index: record.error for index, record in enumerate(records) if record.error}
        if self.unreadable:
            errors = "\n".join(self.unreadable.values())
            warnings.warn(f"Skipped {len(self.unreadable)} unreadable images of unlabelled:\n{errors}", stacklevel=2)

        # An excluded image takes no part in later labelling, and keeps this first prediction.
        self._initial_predictions = torch.full((len(records),), IGNORE_INDEX)
        self._initial_confidence = torch.zeros(len(records), dtype=torch.float32)
        self._label_pool({})
        self._initial_predictions, self._initial_confidence = self.predictions.clone(), self.confidence.clone()
        self._warn_of_missing_additions({})

    def __len__(self) -> int:
        self._apply_label_edits()
        return len(self._item_indices)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        self._apply_label_edits()
        image_index = int(self._item_indices[index])
        if (pool_index := image_index - len(self.labelled)) < 0:
            image, label = self.labelled[image_index]
        else:
            image, label = self.unlabelled[pool_index], int(self.labels[pool_index])
        return image if self.transform is None else self.transform(image), label

    def __repr__(self) -> str:
        statuses = self.statuses
        counts = [
            f"{len(self.labelled)} labelled",
            f"{statuses.count(Status.ADDED)} of {len(statuses)} unlabelled added",
        ]
        counts += [f"{statuses.count(status)} {status}" for status in list(Status)[1:] if status in statuses]
        explanation = f". {self._format_reasons()}" if self.reasons else ""
        return f"HintedDataset({', '.join(counts)}, {len(self)} items{explanation})"

    @property
    def statuses(self) -> list[Status]:
        """For each pool image, "added", "left out", "corrected", "excluded" or "unreadable"."""
        self._apply_label_edits()
        statuses = [Status.LEFT_OUT if label == IGNORE_INDEX else Status.ADDED for label in self.labels.tolist()]
        for index, label in self._corrections.items():
            statuses[index] = Status.EXCLUDED if label == IGNORE_INDEX else Status.CORRECTED
        for index in self.unreadable:
            statuses[index] = Status.UNREADABLE
        return statuses

    @property
    def reasons(self) -> dict[int, str]:
        """For each class that has no pool image in the data set, the reason."""
        self._apply_label_edits()
        missing = sorted(self._class_names.keys() - set(self.labels.unique().tolist()))
        return {label: self._reasons.get(label, "its additions were removed from labels") for label in missing}

    def relabel(self, corrections: Mapping[int, int | str | None]) -> None:
        """Apply corrections, and label the other pool images again from the cached features.

        Args:
            corrections: By pool index, a class index or name that becomes a given label, -100 to exclude the image,
                or None to withdraw a correction. Earlier corrections of other images are kept.
        """
        self._apply_label_edits()
        merged, previous_reasons = self._merge_corrections(corrections), self.reasons
        self._label_pool(merged)
        self._warn_of_missing_additions(previous_reasons)

    def suggest(self, count: int) -> Tensor:
        """The pool indices of up to `count` images that are most worth labelling next, best first."""
        if not hasattr(count, "__index__") or count < 0:
            raise ValueError(f"count must be a non-negative int, got {count!r}.")
        self._apply_label_edits()
        given_features, dense_labels, candidates = self._split_features(self._corrections)
        if not (count := min(operator.index(count), len(candidates))):
            return candidates[:0]
        inputs = (given_features, dense_labels, self._pool_features[candidates])
        given_features, dense_labels, pool_features = (tensor.to(self._device) for tensor in inputs)
        return candidates[suggest_images(given_features, dense_labels, pool_features, count).cpu()]

    def save_csv(self, path: str | os.PathLike[str]) -> None:
        """Write a row with the path, the class name, the confidence and the status of each pool image."""
        statuses = self.statuses
        rows = zip(self.predictions.tolist(), self.confidence.tolist(), statuses, strict=True)
        ReviewFormat(self.paths, self._class_names).write_rows(Path(path).expanduser(), rows)

    def load_csv(self, path: str | os.PathLike[str]) -> None:
        """Apply the corrections in an edited file of `save_csv`, as `relabel` does. An error changes nothing."""
        review_format = ReviewFormat(self.paths, self._class_names)
        self.relabel(review_format.read_corrections(Path(path).expanduser(), self._initial_predictions.tolist()))

    def _merge_corrections(self, corrections: Mapping[int, Any]) -> dict[int, int]:
        """Validate `corrections`, and return them together with the earlier ones."""
        if not isinstance(corrections, Mapping):
            raise TypeError(f"corrections must map pool indices to classes, got {type(corrections).__name__}.")
        merged, labels_by_name = dict(self._corrections), {name: label for label, name in self._class_names.items()}
        for key, value in corrections.items():
            if not hasattr(key, "__index__") or not 0 <= (index := operator.index(key)) < len(self.unlabelled):
                raise ValueError(f"A pool index must be an int from 0 to {len(self.unlabelled) - 1}, got {key!r}.")
            if value is None:
                merged.pop(index, None)
                continue
            label = operator.index(value) if hasattr(value, "__index__") else labels_by_name.get(value)
            if label is None or (label != IGNORE_INDEX and label not in self._class_names):
                raise ValueError(f"Pool image {index} needs a class with labelled images, or -100, got {value!r}.")
            if index in self.unreadable and label != IGNORE_INDEX:
                raise ValueError(f"Pool image {index} cannot have a class. {self.unreadable[index]}")
            merged[index] = label
        return dict(sorted(merged.items()))

    def _split_features(self, corrections: dict[int, int]) -> tuple[Tensor, Tensor, Tensor]:
        """The features and the dense labels of all given images, and the pool indices that remain to be labelled."""
        corrected = {index: label for index, label in corrections.items() if label != IGNORE_INDEX}
        features = torch.cat([self._labelled_features, self._pool_features[list(corrected)]])
        labels = torch.tensor(self.labelled.labels.tolist() + list(corrected.values()))
        is_candidate = torch.ones(len(self.unlabelled), dtype=torch.bool)
        is_candidate[[*corrections, *self.unreadable]] = False
        return features, labels.unique(return_inverse=True)[1], is_candidate.nonzero()[:, 0]

    @torch.inference_mode(False)
    def _label_pool(self, corrections: dict[int, int]) -> None:
        given_features, dense_labels, candidates = self._split_features(corrections)
        classes = torch.tensor(list(self._class_names))
        predictions, confidence = self._initial_predictions.clone(), self._initial_confidence.clone()
        labels = torch.full_like(predictions, IGNORE_INDEX)
        if len(candidates):
            result = self._run_labeller(given_features, dense_labels, self._pool_features[candidates])
            predictions[candidates], confidence[candidates] = classes[result.predictions], result.confidence
            labels[candidates] = predictions[candidates].where(result.is_added, IGNORE_INDEX)
            reasons = {int(classes[dense_label]): reason for dense_label, reason in result.reasons.items()}
        else:
            reason = "all pool images are corrected or excluded" if corrections else "unlabelled has no readable image"
            reasons = dict.fromkeys(self._class_names, reason)
        self.predictions, self.confidence, self._reasons = predictions, confidence, reasons
        self.labels = labels
        self._set_corrections(corrections)

    def _run_labeller(self, given_features: Tensor, dense_labels: Tensor, pool_features: Tensor) -> PoolLabels:
        inputs = (tensor.to(self._device) for tensor in (given_features, dense_labels, pool_features))
        result = label_pool(*inputs, check_pool=self._check_pool)
        result = PoolLabels(result.predictions.cpu(), result.confidence.cpu(), result.is_added.cpu(), result.reasons)
        with torch.autocast("cpu", enabled=False):
            return share_labels(result, (given_features, pool_features), (dense_labels.tolist(), self._check_pool))

    def _set_corrections(self, corrections: dict[int, int]) -> None:
        """Write `corrections` into the attributes, and rebuild the items."""
        indices, labels = (torch.tensor(list(part), dtype=torch.int64) for part in (corrections, corrections.values()))
        corrected = indices[labels != IGNORE_INDEX]
        self.labels[indices] = labels
        self.predictions[corrected], self.confidence[corrected] = self.labels[corrected], 1.0
        shot_labels, self._corrections, self._applied_labels = self.labelled.labels, corrections, self.labels.clone()
        is_given = torch.arange(len(shot_labels) + len(self.labels)) < len(shot_labels)
        is_given[len(shot_labels) + corrected] = True
        self._item_indices = create_item_indices(torch.cat([shot_labels, self.labels]), is_given, shot_labels)

    def _apply_label_edits(self) -> None:
        """Record the user's edits of `labels` as corrections, without labelling the other images again."""
        labels = torch.as_tensor(self.labels, device="cpu")
        if labels.equal(self._applied_labels):
            return
        if labels.shape != self._applied_labels.shape:
            raise ValueError(
                f"labels must have the shape {tuple(self._applied_labels.shape)}, got {tuple(labels.shape)}."
            )
        indices = (labels != self._applied_labels).nonzero()[:, 0]
        corrections = self._merge_corrections(dict(zip(indices.tolist(), labels[indices].tolist(), strict=True)))
        self.labels = labels.long()
        self._set_corrections(corrections)

    def _format_reasons(self) -> str:
        names_by_reason = defaultdict(list)
        for label, reason in self.reasons.items():
            names_by_reason[reason].append(self._class_names[label])
        clauses = []
        for reason, names in names_by_reason.items():
            listed = ", ".join(names[:_MAX_LISTED_CLASSES])
            listed += f" and {len(names) - _MAX_LISTED_CLASSES} more" if len(names) > _MAX_LISTED_CLASSES else ""
            subject = (
                "any class" if len(names) == len(self._class_names) else f"class{'es' * (len(names) > 1)} {listed}"
            )
            clauses.append(f"to {subject}: {reason}")
        if len(clauses) > _MAX_LISTED_CLASSES:
            clauses[_MAX_LISTED_CLASSES:] = ["to further classes, which `reasons` lists"]
        return f"No image was added {'; '.join(clauses)}"

    def _warn_of_missing_additions(self, previous_reasons: dict[int, str]) -> None:
        if self.reasons.keys() - previous_reasons.keys():
            warnings.warn(f"{self._format_reasons()}.", stacklevel=3)
